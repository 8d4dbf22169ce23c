"""What a restore finds as it compares a checkpoint with the live state, and how it tells the user."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from relight._base.errors import StateMismatchError
from relight._base.tree import Node, Opaque
from relight._source.stored_tensors import StoredTensor

Thunk = Callable[[], Any]  # gives a value, once tensors have been read


@dataclasses.dataclass(frozen=True)
class Restored:
    """What a restore did."""

    step: int = 0
    epoch: int = 0
    path: str | None = None  # None in a new run
    missing: list[str] = dataclasses.field(default_factory=list)  # live paths that nothing filled
    unexpected: list[str] = dataclasses.field(default_factory=list)  # stored paths that nothing took
    exact: bool = True
    notes: list[str] = dataclasses.field(default_factory=list)


Restored.__module__ = "relight"


class Findings:
    def __init__(self) -> None:
        self.problems: list[tuple[str, str]] = []  # each fails a strict restore
        self.missing: list[str] = []
        self.unexpected: list[str] = []  # a problem only if no other rank takes it either
        self.left_over: list[str] = []  # stored components that weren't asked for, where that is worth a note
        self.notes: list[str] = []
        self.advice: list[str] = []
        self.exact = True
        self.fitted = 0

    def mismatch(self, path: str, problem: str) -> Callable[[], None]:
        """The live value stays as it is. Returns the action for that."""
        self.problems.append((path, problem))
        self.missing.append(path)
        return _nothing

    def differs(self, path: str, stored: Any, live: str) -> Callable[[], None]:
        return self.mismatch(path, f"stored {summary(stored)}, live {live}")

    def absent(self, path: str) -> None:
        self.mismatch(path, "not in the checkpoint")

    def unused(self, path: str) -> None:
        self.unexpected.append(path)

    def unfilled(self, path: str) -> None:
        self.missing.append(path)
        self.inexact(f"{path} is a non-persistent buffer on the meta device, which nothing filled: initialise it")

    def inexact(self, note: str) -> None:
        self.exact = False
        self.notes.append(note)

    def error(self, checkpoint: str, strict: bool) -> StateMismatchError:
        lines = self.problems + [(path, "not in the live state") for path in self.unexpected]
        width = min(max((len(path) for path, _ in lines), default=0), 60)
        last = "Pass strict=False to load what fits, or rename= if a module has moved."
        return StateMismatchError(
            "\n".join(
                [
                    f"{checkpoint} does not fit the live state. Nothing was changed.",
                    *(f"  {path:{width}}  {problem}" for path, problem in lines),
                    *self.advice,
                    last if strict else "Nothing at all fits. Check the path, or pass rename= if names have changed.",
                ]
            )
        )


def given(value: Any) -> Thunk:
    """For a loop, where a lambda would see only the last value."""
    return lambda: value


def summary(value: Any) -> str:
    if isinstance(value, StoredTensor | torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor"
    if isinstance(value, Node):
        return f"a {value.name} tensor" if value.kind in ("sparse", "quantized", "nested") else value.name
    if isinstance(value, Opaque):
        return f"a pickled {value.name}"
    return "None" if value is None else f"a {type(value).__name__}"


def _nothing() -> None:
    pass
