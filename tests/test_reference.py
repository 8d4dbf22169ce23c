"""`help()` is enough for everything public, and the reference page says the same."""

import inspect
import re

import pytest
import reference
from support.manual import what_examples_assume

import relight

PUBLIC = reference.public_objects()
MEMBERS = {
    f"{name}.{key}": member for name, value in PUBLIC.items() for key, member in reference.members(value).items()
}
NEED_EXAMPLES = [name for name, value in PUBLIC.items() if not reference.is_error(value)]


def test_the_page_is_what_the_docstrings_give():
    assert reference.PAGE.read_text() == reference.render(), "run `make reference`"


def test_each_public_name_has_a_heading_of_its_own():
    headings = set(re.findall(r"^#+ `(.*)`$", reference.PAGE.read_text(), re.MULTILINE))
    names = {f"relight.{name}" for name in relight.__all__}
    names |= {f"Checkpointer.{name}" for name in dir(relight.Checkpointer) if not name.startswith("_")}
    assert names - headings == {"relight.__version__"}


@pytest.mark.parametrize("name", [*PUBLIC, *MEMBERS])
def test_a_docstring_describes_every_argument_and_no_other(name):
    value = (PUBLIC | MEMBERS)[name]
    sections = reference.sections(value)
    assert sections[""]
    arguments = {parameter.name for parameter in reference.parameters(value) or ()}
    listed = {key.lstrip("*") for key in reference.entries(sections["Args"])} if "Args" in sections else set()
    if inspect.isclass(value) and "Attributes" in sections:
        listed |= reference.entries(sections["Attributes"]).keys() & arguments
    in_prose = set(re.findall(r"`(\w+)[`=]", sections[""]))
    assert arguments - listed - in_prose == set()
    assert listed - arguments == set() or reference.is_error(value)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", NEED_EXAMPLES)
def test_the_example_in_a_docstring_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(reference.sections(PUBLIC[name])["Example"], name, "exec"), what_examples_assume())
