"""Recognises the parts of an engine that keeps the real weights and optimizer state elsewhere, as DeepSpeed does.

Such an engine trains master copies of its own. What a module shows is a cast of those, or an empty placeholder, and
whatever is loaded into it is overwritten at the next step.
"""

import sys
from typing import Any

import torch

from relight._torch import instances
from relight._torch.wrappers import Anatomy

ADVICE = "Use the engine's own save_checkpoint and load_checkpoint, or restore the model before deepspeed.initialize"

_CLASSES = {"DeepSpeedEngine", "DeepSpeedOptimizer"}
_PLACEHOLDER_MARK = "ds_id"  # ZeRO's third stage leaves this on each parameter that it has emptied.
_MARKS = {_PLACEHOLDER_MARK, "_hp_mapping"}  # The other stages link each parameter to its master copy.


def is_engine(value: Any) -> bool:
    """Whether `value` is an engine, or the optimizer that an engine has made."""
    return _is_class_of_engine(type(value))


def _is_class_of_engine(cls: type) -> bool:
    return any(base.__name__ in _CLASSES for base in cls.__mro__)


def manages(anatomy: Anatomy) -> bool:
    """Whether a module is an engine, holds one, or has parameters that one trains."""
    # This runs at every save. Few parameters have attributes and few classes differ, so there is little to look at.
    if any(map(_is_class_of_engine, anatomy.classes)):
        return True
    return any(not _MARKS.isdisjoint(vars(parameter)) for parameter in anatomy.parameters_with_attributes())


def placeholders(anatomy: Anatomy) -> set[str]:
    """The keys of the parameters whose values are elsewhere."""
    return {key for key, parameter in anatomy.parameters() if _PLACEHOLDER_MARK in vars(parameter)}


def is_held_by(value: Any) -> bool:
    """Whether an object is an engine, or has one, or a module that one manages, among its attributes."""
    held = getattr(value, "__dict__", {}).values()
    if any(map(is_engine, (value, *held))):
        return True
    return "deepspeed" in sys.modules and any(manages(Anatomy(item)) for item in held if _is_module(item))


def steps(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an engine has taken over a plain optimizer, and given it master copies in place of its parameters."""
    wrapper = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "DeepSpeedOptimizer", None)
    if wrapper is None:
        return False
    return any(vars(candidate).get("optimizer") is optimizer for candidate in instances.of(wrapper))


def _is_module(value: Any) -> bool:
    return isinstance(value, torch.nn.Module)
