"""Prints each of relight's requirements, those of its extras too, pinned to the lowest version that it allows."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project.get("optional-dependencies", {}).values()):
    for requirement in requirements:
        bound = re.match(r"([\w.\[\],-]+)\s*>=\s*([\w.]+)", requirement)
        if bound is None:
            sys.exit(f"{requirement} has no lowest version in pyproject.toml. Give it one with >=.")
        name, version = bound.groups()
        # The environment has a CPU build of the oldest torch already, and pip would fetch gigabytes of CUDA.
        if name != "torch":
            print(f"{name}=={version}")
