"""Writes docs/reference.md from the docstrings of everything public. `make reference` runs it."""

import enum
import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = [
    "relight",
    "relight.distributed",
    "relight.accelerate",
    "relight.dcp",
    "relight.lightning",
    "relight.transformers",
]
INTRODUCTION = """\
# Reference

This is everything that is public, as `help()` shows it. `make reference` writes this page from the docstrings. Names
that start with `_` may change in any release. A wrong argument is a `ValueError` or a `TypeError`.

A program written against a release keeps working in every later one, and a checkpoint written by a release opens in
every later one. "Exact" assumes the same hardware, software and layout, and deterministic kernels.
"""
_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)
_COLUMNS = {"Args": "argument", "Attributes": "attribute", "Raises": "raises"}
_MADE_BY_RELIGHT = ("Checkpoint", "Converted", "Restored")


def public_objects():
    """Each public function and class, by its full name: functions and classes first, and then errors."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__, key=str.lower):
            if callable(value := getattr(module, name)):
                found[f"{module.__name__}.{name}"] = value
    return dict(sorted(found.items(), key=lambda item: is_error(item[1])))


def is_error(value):
    return inspect.isclass(value) and issubclass(value, BaseException)


def members(cls):
    """The public methods and properties of a class, less those that only another library calls."""
    if not inspect.isclass(cls):
        return {}
    ours = [base for base in cls.__mro__ if base.__module__.startswith("relight")]
    theirs = [base for base in cls.__mro__ if base not in ours]
    found = {}
    for base in ours:
        for name, value in vars(base).items():
            is_ours = not name.startswith("_") and not any(hasattr(other, name) for other in theirs)
            if is_ours and (inspect.isfunction(value) or isinstance(value, property)):
                found.setdefault(name, value)
    return found


def parameters(value):
    """What a user passes to it. Errors, results and properties take nothing."""
    if isinstance(value, property) or is_error(value) or value.__name__ in _MADE_BY_RELIGHT:
        return None
    return [parameter for parameter in inspect.signature(value).parameters.values() if parameter.name != "self"]


def sections(value):
    """A docstring as its opening text under "", and the text under each of its headings."""
    opening, *rest = _HEADING.split((inspect.getdoc(value) or "") + "\n")
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return {"": opening.strip(), **dict(zip(rest[::2], bodies, strict=True))}


def entries(body):
    """The names and descriptions in a section such as `Args`."""
    items = re.split(r"\n(?=\S)", body)
    return {name: " ".join(text.split()) for name, _, text in (item.partition(":") for item in items)}


class _Spelled:
    """A default value that shows as a user would type it."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        if isinstance(self.value, enum.Enum):
            return self.value.name
        if isinstance(self.value, tuple):
            return repr(tuple(map(_Spelled, self.value)))
        return "..." if type(self.value) is object else repr(self.value)


def _signature(name, value):
    plain = []
    for parameter in parameters(value):
        default = parameter.default if parameter.default is parameter.empty else _Spelled(parameter.default)
        plain.append(parameter.replace(annotation=parameter.empty, default=default))
    text = f"{name}{inspect.Signature(plain)}"
    return f"```\n{textwrap.fill(text, 112, subsequent_indent='    ')}\n```"


def _describe(name, value, level):
    yield f"{'#' * level} `{name}`"
    if parameters(value) is not None:
        yield _signature(name, value)
    for heading, body in sections(value).items():
        if heading in _COLUMNS:
            rows = [f"| `{key}` | {text.replace('|', '&#124;')} |" for key, text in entries(body).items()]
            yield "\n".join([f"| {_COLUMNS[heading]} | |", "|---|---|", *rows])
        elif heading == "Example":
            yield f"```py\n{body}\n```"
        else:
            yield f"**{heading}:** {body}" if heading else body


def render():
    blocks = []
    for name, value in public_objects().items():
        blocks += _describe(name, value, level=2)
        for member_name, member in members(value).items():
            blocks += _describe(f"{value.__name__}.{member_name}", member, level=3)
    return "\n".join([INTRODUCTION, "\n\n".join(blocks), ""])


if __name__ == "__main__":
    PAGE.write_text(render())
