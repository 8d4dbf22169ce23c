"""Tells whether an optimizer's step may be replayed from a captured graph.

A replay runs no Python, so it calls no hook and moves no version counter. Nothing can make it wait for a copy.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from relight._torch import optimizers

# For each optimizer that a hook has seen step, whether any of those steps was being captured.
_was_captured: weakref.WeakKeyDictionary[torch.optim.Optimizer, bool] = weakref.WeakKeyDictionary()


def before_each_step(action: Callable[[], None]) -> RemovableHandle:
    """Calls `action` before every optimizer's step, and notes the steps that are captured, until it is removed."""
    for optimizer, was_captured in list(_was_captured.items()):
        if not was_captured:  # It may have been since, with no hook to see it.
            del _was_captured[optimizer]

    def hook(optimizer: torch.optim.Optimizer, *_: object) -> None:
        action()
        module = _graph_module(optimizer)
        if module is not None and not _was_captured.get(optimizer):
            _was_captured[optimizer] = module.is_current_stream_capturing()

    return register_optimizer_step_pre_hook(hook)


def may_be_replayed(optimizer: torch.optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    if any(group.get("capturable") for group in groups):
        return True
    if _graph_module(optimizer) is None:
        return False
    refuses_capture = optimizers.has_torchs_step(optimizer) and "capturable" in optimizer.defaults
    # The others, such as SGD, can be captured without saying so. They are trusted once they have stepped by hand.
    return _was_captured.get(optimizer, not refuses_capture)


def _graph_module(optimizer: torch.optim.Optimizer) -> Any:
    """The module of the accelerator that the optimizer works on, if that can capture graphs."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if not parameter.is_cpu:
                module = getattr(torch, parameter.device.type, None)
                return module if hasattr(module, "is_current_stream_capturing") else None
    return None
