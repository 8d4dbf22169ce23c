"""Keeps what an optimizer holds in attributes of its own, outside its state dict.

That is the optimizer that it wraps, as SAM does, and counters and tensors. torch's own optimizers have none of these.
Numbers are stored among the node's facts, and the rest under a key of the state dict that the optimizer never sees.
"""

import collections
from typing import Any

import torch

from relight._state import held_values, values
from relight._state.adapter_interface import Planner
from relight._state.adapters.hyperparameters import are_different
from relight._state.thunks import Action, Thunk
from relight._torch import optimizers

KEY = "__attributes__"
FACT = "attributes"

_NUMBERS = (int, float, bool, type(None))
_SEQUENCES = (list, tuple, collections.deque)


def capture(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the attributes that hold only numbers, and those that hold tensors, generators or optimizers."""
    attributes = optimizers.own_attributes(optimizer)
    if not attributes:
        return {}, {}
    # A tensor that is a parameter, or is in the state dict, is restored there. This reference to it can't be.
    elsewhere = [*optimizers.parameters(optimizer), *(tensor for _, tensor in values.tensors_in(state_dict))]
    taken = {id(tensor) for tensor in elsewhere}
    numbers: dict[str, Any] = {}
    held: dict[str, Any] = {}
    for name, value in attributes.items():
        if isinstance(value, torch.optim.Optimizer):
            if not _is_covered(value, optimizer, taken):
                held[name] = value
        elif name not in state_dict and type(value) in held_values.GENERATORS:
            held[name] = value
        elif name not in state_dict and _is_data(value, taken):
            has_tensors = any(values.tensors_in(value))
            (held if has_tensors else numbers)[name] = value
    return numbers, held


def plan(optimizer: torch.optim.Optimizer, numbers: Any, held: Any, path: str, planner: Planner) -> Action:
    """Plans to set the stored attributes. One that is named as an argument of the constructor stays the live one."""
    live = vars(optimizer)
    stored = (numbers if isinstance(numbers, dict) else {}) | (held if isinstance(held, dict) else {})
    if not stored:
        _report_unstored_inner(optimizer, path, planner)
    arguments = held_values.constructor_arguments(type(optimizer)) if stored else set()
    planned: dict[str, Thunk] = {}
    for name, value in stored.items():
        current = live.get(name)
        if isinstance(current, torch.optim.Optimizer) or getattr(value, "kind", None) == "optimizer":
            planned[name] = planner.plan_value(value, f"{path}/{name}", like=current)
        elif not _may_be_set(optimizer, name) or planner.stored.rank is None:
            continue  # On another number of ranks, an attribute may say something about the rank that saved it.
        elif name.lstrip("_") not in arguments:
            planned[name] = planner.plan_value(value, f"{path}/{name}", like=current)
        elif name in live and are_different(value, current):
            planner.findings.inexact(f"{path}/{name}: stored {value!r}, live {current!r}; the live value is kept")

    def load() -> None:
        for name, thunk in planned.items():
            vars(optimizer)[name] = thunk()

    return load


def without_tensors(held: Any, path: str, planner: Planner) -> dict[str, Any]:
    """Leaves out the tensors of an optimizer whose parameters have changed. They may go by the parameters' order."""
    kept = {}
    for name, value in held.items() if isinstance(held, dict) else ():
        if getattr(value, "kind", None) in values.STATEFUL:
            kept[name] = value
        else:
            planner.findings.inexact(f"{path}/{name} stays as it is, since the optimizer has other parameters now")
    return kept


def _report_unstored_inner(optimizer: torch.optim.Optimizer, path: str, planner: Planner) -> None:
    """Reports a wrapped optimizer that is left with moments of its own, for which the checkpoint has nothing."""

    def check() -> None:
        _, held = capture(optimizer, optimizers.state_dict(optimizer))
        for name, inner in held.items():
            if isinstance(inner, torch.optim.Optimizer) and any(inner.state.values()):
                planner.findings.inexact(f"{path}/{name} keeps its live state, since the checkpoint has none for it")

    if any(isinstance(value, torch.optim.Optimizer) for value in optimizers.own_attributes(optimizer).values()):
        planner.afterwards(check)


def _may_be_set(optimizer: torch.optim.Optimizer, name: Any) -> bool:
    """A checkpoint may fill an attribute with data, but never replace an object, a method or torch's machinery."""
    if not isinstance(name, str) or optimizers.is_machinery(name):
        return False
    live = vars(optimizer).get(name)
    holds_data = type(live) in (*_NUMBERS, *_SEQUENCES, dict, torch.Tensor, *held_values.GENERATORS)
    return holds_data and not callable(getattr(type(optimizer), name, None))


def _is_covered(inner: torch.optim.Optimizer, outer: torch.optim.Optimizer, taken: set[int]) -> bool:
    """Whether the outer optimizer's state dict has all of the inner one's state."""
    state = getattr(inner, "state", None)
    if state is None or state is getattr(outer, "state", None):
        return True
    wraps_outer = any(value is outer for value in vars(inner).values())
    return wraps_outer or all(id(tensor) in taken for _, tensor in values.tensors_in(list(state.values())))


def _is_data(value: Any, taken: set[int], depth: int = 0) -> bool:
    """Whether a value is made of numbers, and of tensors that nothing else holds."""
    if type(value) in _NUMBERS:
        return True
    if type(value) is torch.Tensor:
        return id(value) not in taken and not value.requires_grad and not value.is_meta
    if type(value) is dict and all(type(key) is str for key in value):  # A number may be the `id` of a parameter.
        value = list(value.values())
    return type(value) in _SEQUENCES and depth < 8 and all(_is_data(item, taken, depth + 1) for item in value)
