"""interface.txt has a line for each public name, argument and flag. Lines may be added, and never changed."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer.main

import relight
from relight._cli.app import app

RECORD = Path(__file__).with_name("interface.txt")
MODULES = [
    "relight",
    "relight.accelerate",
    "relight.dcp",
    "relight.distributed",
    "relight.lightning",
    "relight.transformers",
]


def describe_call(name, function):
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name.lower()
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        default = re.sub(r" at 0x\w+|: \d+(?=>)", "", default)  # a sentinel's address, and a signal's number
        yield f"{name}({place}: {parameter.name}{default})"


def describe_class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("relight")]
    if issubclass(cls, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in cls.__bases__)
    elif cls in (relight.Checkpoint, relight.Converted, relight.Restored):  # only relight makes them
        yield name
    else:
        yield from describe_call(name, cls)
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
    for member in {member for base in ours for member in vars(base) if not member.startswith("_")}:
        value = getattr(cls, member)
        yield from describe_call(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]


def interface(checkpoint):
    lines = {f"relight.Checkpoint.{name}" for name in vars(checkpoint) if not name.startswith("_")}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            describe = describe_class if inspect.isclass(value) else describe_call
            lines.update(describe(path, value) if callable(value) else [path])
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        lines.update(f"$ relight {name} {flag}" for parameter in command.params for flag in parameter.opts)
    return lines


def test_the_public_interface_is_what_is_recorded():
    found = interface(relight.open(RECORD.with_name("format-1") / "plain"))
    recorded = set(RECORD.read_text().splitlines())
    assert sorted(recorded - found) == [], "programs that use these would break"
    assert sorted(found - recorded) == [], "record these only if they are to be kept for good"
