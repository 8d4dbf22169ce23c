import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.manual import code_of

PROJECT = Path(__file__).parents[1]
SCRIPT = """
import sys, relight
assert relight.__file__.startswith(sys.prefix), relight.__file__
from manual import what_examples_assume
for _ in ("a new run", "its resume"):
    names = what_examples_assume()
    exec(open("example.py").read(), names)
    assert names["step"] == 20
assert names["optimizer"].state_dict()["state"][0]["step"] == 20
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--message=test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_the_readme_runs_when_it_is_installed_outside_the_checkout(tmp_path, package):
    shutil.copytree(PROJECT / "src", tmp_path / "source" / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, tmp_path / "source")
    # A new environment that borrows this one's dependencies, but not its editable relight.
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python, options = tmp_path / "env/bin/python", ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, package(tmp_path / "source"), cwd=tmp_path)
    shutil.copy(PROJECT / "tests/support/manual.py", tmp_path)
    (tmp_path / "example.py").write_text("".join(code_of(PROJECT / "README.md")))
    run(python, "-c", SCRIPT, cwd=tmp_path)
    assert "step-00000020" in run(tmp_path / "env/bin/relight", "ls", "runs/gpt", "--json", cwd=tmp_path)
    assert (packages / "relight" / "py.typed").exists()


def test_importing_relight_and_listing_a_run_import_no_torch(tmp_path):
    script = "import sys, relight; relight.list_checkpoints('.'), relight.Last(1); assert 'torch' not in sys.modules"
    run(sys.executable, "-c", script, cwd=tmp_path)
