"""The objects that decide a loader's order: its samplers, the samplers inside those, and the loaders it wraps."""

import copy
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch.utils.data

from relight._data.generators import GENERATOR_TYPES, Generators

_LINKS = ("base_dataloader", "dataloader", "_dataloader", "loader", "_loader", "batch_sampler", "sampler")


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def tell_epoch(value: Any, epoch: int) -> None:
    if hasattr(value, "set_epoch"):
        value.set_epoch(epoch)


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, without those that a wrapper forwards."""
    return getattr(value, "__dict__", {})


class OrderSources:
    """Everything reachable from one sampler or loader, outermost first, and how it stood when the pass opened."""

    def __init__(self, root: Any, dataset: Any = None) -> None:
        self.all = list({id(part): part for part in _walk(root)}.values())
        owned = (value for part in self.all for value in attributes(part).values() if _is_generator(value))
        self.generators = Generators({id(generator): generator for generator in owned}.values())
        # Asking a torch loader for its state would start it.
        self._stateful = [
            part for part in self.all if has_state(part) and not isinstance(part, torch.utils.data.DataLoader)
        ]
        self._with_epoch = [part for part in (*self.all, dataset) if hasattr(part, "set_epoch")]
        self._at_opening: dict[str, Any] | None = None

    def describe(self) -> str:
        counts = len(self.generators.own), len(self._stateful), len(self._with_epoch)
        return "{} generators, {} with state_dict, {} with set_epoch".format(*counts)

    def set_epoch(self, epoch: int) -> None:
        for part in self._with_epoch:
            part.set_epoch(epoch)

    def open(self) -> None:
        """A pass is always drawn from its start, so one that was open before needs the parts as they were then."""
        if self._at_opening is None:
            self._at_opening = self.state_dict()
        else:
            self._apply(self._at_opening)

    def close(self) -> None:
        self._at_opening = None

    def state_dict(self) -> dict[str, Any]:
        return self._at_opening or {
            "states": [copy.deepcopy(part.state_dict()) for part in self._stateful],
            "epochs": [_epoch_of(part) for part in self._with_epoch],
        }

    def load_state_dict(self, state: dict[str, Any], *, opened: bool) -> None:
        self._apply(state)
        self._at_opening = state if opened else None

    def _apply(self, state: dict[str, Any]) -> None:
        epochs: Sequence[int | None] = state["epochs"]
        for part, epoch in zip(self._with_epoch, epochs, strict=True):
            if epoch is not None:
                part.set_epoch(epoch)
        for part, stored in zip(self._stateful, state["states"], strict=True):
            part.load_state_dict(copy.deepcopy(stored))


def _walk(part: Any) -> Iterator[Any]:
    if part is not None:
        yield part
        for link in _LINKS:
            yield from _walk(attributes(part).get(link))


def _is_generator(value: Any) -> bool:
    return isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def _epoch_of(part: Any) -> int | None:
    # Accelerate's loaders call it `iteration`.
    found = (getattr(part, name, None) for name in ("epoch", "_epoch", "iteration"))
    return next((epoch for epoch in found if isinstance(epoch, int)), None)
