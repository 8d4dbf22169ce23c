"""The table of libraries."""

from typing import Any

from relight._state.pretrained import diffusers_rules, peft_rules, transformers_rules
from relight._state.pretrained.interface import Library
from relight._torch.wrappers import Anatomy

# A model may belong to two, as one with an adapter does. The first is the one whose `save_pretrained` it follows.
_LIBRARIES: tuple[Library, ...] = (diffusers_rules, peft_rules, transformers_rules)


def main_module(anatomy: Anatomy) -> Any:
    """The module whose class decides the rules: the model inside its wrappers, or the first of several stages."""
    return next((module for _, module in anatomy.modules), None)


def libraries_of(model: Any) -> list[Library]:
    return [library for library in _LIBRARIES if library.matches(model)]
