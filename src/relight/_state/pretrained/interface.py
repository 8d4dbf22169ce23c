"""What the module for each library offers."""

import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

import torch

Weights = Mapping[str, torch.Tensor]  # The tensors are lazy.


class Loaded(NamedTuple):
    """What a library makes of the weights in a file.

    Attributes:
        weights: The tensors under the live model's keys. One that belongs to none of those keeps its stored key.
        not_saved: The live keys that the library never writes into such a file.
        ignored: The stored keys that the library passes over, and that aren't in `weights`.
    """

    weights: Weights
    not_saved: Collection[str] = ()
    ignored: Collection[str] = ()


class Library(Protocol):
    """One library's rules. Each `model` is a bare copy, whose attributes may be set. Any function may raise."""

    NAME: str
    STEM: str  # The name of its file of weights, less the ending.

    def matches(self, model: Any) -> bool:
        """Whether the model is one of the library's."""

    def from_disk(self, model: Any, weights: Weights, live_keys: Collection[str]) -> Loaded:
        """Does to the stored weights what `from_pretrained` would."""

    def to_disk(self, model: Any, weights: Weights, live: Weights) -> Weights:
        """Does to the stored `weights` what `save_pretrained` would. `live` has those that weren't stored too."""

    def files(self, model: Any) -> dict[str, str]:
        """Returns the texts that `save_pretrained` writes beside the weights, by the names of their files."""


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Tests for another library's class, which has no instances unless its module has been imported."""
    cls = getattr(sys.modules.get(module_name), class_name, None)
    return isinstance(cls, type) and isinstance(value, cls)
