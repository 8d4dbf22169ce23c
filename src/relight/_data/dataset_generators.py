"""The generators that a map-style dataset, its transforms and a `collate_fn` keep for themselves."""

import random
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch

from relight._data.generators import GENERATOR_TYPES, AnyGenerator, check_state, read_state, write_state

# The attributes in which datasets, transforms and collators keep the ones that they wrap.
_LINKS = ("dataset", "datasets", "transform", "transforms", "target_transform", "data_collator", "__self__")
# An attribute with one of these in its name may hold None until its generator is first needed.
_TELLING_WORDS = ("generator", "rng", "random_state")
# Code may keep a reference to a global generator, whose state is saved with the run.
_GLOBAL = (torch.default_generator, vars(random)["random"].__self__, vars(np.random)["rand"].__self__)


class DatasetGenerators:
    """Knows the attributes that hold such generators, by paths like `dataset.transform.rng`.

    It looks at the attributes each time, since a dataset may replace its generator, as in `set_epoch`.
    """

    def __init__(self, dataset: object = None, collate: object = None) -> None:
        seen: set[int] = set()
        self._attributes: dict[str, tuple[object, str]] = {}
        for path, owner in (*_owners("dataset", dataset, seen), *_owners("collate_fn", collate, seen)):
            for name, value in _attributes_of(owner).items():
                may_be_made_later = value is None and any(word in name for word in _TELLING_WORDS)
                if may_be_made_later or _is_own_generator(value):
                    self._attributes[f"{path}.{name}"] = (owner, name)

    def live(self) -> dict[str, AnyGenerator]:
        """Returns the generators that exist now."""
        values = {path: _attributes_of(owner).get(name) for path, (owner, name) in self._attributes.items()}
        found: dict[str, Any] = {path: value for path, value in values.items() if _is_own_generator(value)}
        return found

    def get(self) -> dict[str, bytes]:
        return {path: read_state(generator) for path, generator in self.live().items()}

    def set(self, states: Mapping[str, bytes]) -> None:
        """Puts back what `get` returned, for those of the generators that exist."""
        for path, generator in self.live().items():
            if path in states:
                write_state(generator, states[path])

    def check(self, states: Mapping[str, bytes]) -> None:
        """Raises `ValueError` unless `set` can take these states, which come from a checkpoint."""
        for path, generator in self.live().items():
            if path in states:
                check_state(generator, states[path])


def _owners(path: str, value: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yields `value` and all that it wraps, each once."""
    if value is None or id(value) in seen:
        return
    seen.add(id(value))
    yield path, value
    attributes = _attributes_of(value)
    if isinstance(value, MethodType):
        attributes = {"__self__": value.__self__}
    for link in _LINKS:
        inner = attributes.get(link)
        if not isinstance(inner, list | tuple):
            yield from _owners(f"{path}.{link}", inner, seen)
        elif link in ("datasets", "transforms"):  # Any other list holds samples.
            for index, item in enumerate(inner):
                yield from _owners(f"{path}.{link}[{index}]", item, seen)


def _attributes_of(value: object) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})


def _is_own_generator(value: object) -> bool:
    if not isinstance(value, GENERATOR_TYPES) or isinstance(value, random.SystemRandom):
        return False
    is_on_accelerator = isinstance(value, torch.Generator) and value.device.type != "cpu"
    return not is_on_accelerator and not any(value is each for each in _GLOBAL)
