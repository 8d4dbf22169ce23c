"""Keeps what an optimizer holds in attributes of its own, outside its state dict.

That is the optimizer that it wraps, as SAM does, and counters and tensors. torch's own optimizers have none of these.
Numbers are stored among the node's facts, and the rest under a key of the state dict that the optimizer never sees.
"""

import collections
from typing import Any

import numpy as np
import torch

from relight._state import held_values, values
from relight._state.adapter_interface import Planner
from relight._state.adapters.hyperparameters import are_different, readable
from relight._state.thunks import Action, Thunk
from relight._torch import optimizers

KEY = "__attributes__"
FACT = "attributes"
_BY_PARAMETER = "[parameter]"  # Ends the name of a dict whose keys are parameters. It is stored by their positions.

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
    for name, value in (attributes | _nested_optimizers(attributes)).items():
        if isinstance(value, torch.optim.Optimizer):
            if not _is_covered(value, optimizer, taken):
                held[name] = value
        elif name not in state_dict and (type(value) in held_values.GENERATORS or _is_numpy(value)):
            held[name] = value
        elif name not in state_dict and (by_position := _by_position(value, optimizer, taken)):
            held[name + _BY_PARAMETER] = by_position
        elif name not in state_dict and _is_data(value, taken):
            has_tensors = any(values.tensors_in(value))
            (held if has_tensors else numbers)[name] = value
    return numbers, held


def plan(optimizer: torch.optim.Optimizer, numbers: Any, held: Any, path: str, planner: Planner) -> Action:
    """Plans to set the stored attributes. One that is named as an argument of the constructor stays the live one."""
    inner = _nested_optimizers(vars(optimizer))
    live = vars(optimizer) | inner
    stored = (numbers if isinstance(numbers, dict) else {}) | (held if isinstance(held, dict) else {})
    if not stored:
        _report_unstored_inner(optimizer, path, planner)
    arguments = held_values.constructor_arguments(type(optimizer)) if stored else set()
    planned: dict[str, Thunk] = {}
    for name, value in stored.items():
        current = live.get(name)
        if isinstance(current, torch.optim.Optimizer) or getattr(value, "kind", None) == "optimizer":
            planned[name] = planner.plan_value(value, f"{path}/{name}", like=current)
        elif _table_for(optimizer, name) is not None and isinstance(value, dict):
            planned[name] = planner.plan_value(value, f"{path}/{name}")
        elif not _may_be_set(optimizer, name) or planner.stored.rank is None:
            continue  # On another number of ranks, an attribute may say something about the rank that saved it.
        elif name.lstrip("_") not in arguments:
            planned[name] = planner.plan_value(value, f"{path}/{name}", like=current)
        elif name in live and are_different(value, current):
            difference = f"{path}/{name}: stored {readable(value)!r}, live {current!r}"
            planner.findings.inexact(f"{difference}; the live value is kept")

    def load() -> None:
        for name, thunk in planned.items():
            value = thunk()
            table = _table_for(optimizer, name)
            if table is not None:
                parameters = dict(enumerate(optimizers.parameters(optimizer)))
                table.clear()
                table.update({parameters[position]: entry for position, entry in value.items()})
            elif name not in inner:
                vars(optimizer)[name] = value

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

    attributes = optimizers.own_attributes(optimizer)
    if _nested_optimizers(attributes) or any(isinstance(value, torch.optim.Optimizer) for value in attributes.values()):
        planner.afterwards(check)


def _nested_optimizers(attributes: dict[str, Any]) -> dict[str, torch.optim.Optimizer]:
    """The optimizers that are kept in a list or a dict, as by one that combines Muon and AdamW."""
    found = {}
    for name, value in attributes.items():
        if type(value) in (list, tuple, dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, torch.optim.Optimizer) and type(key) in (int, str):
                    found[f"{name}[{key}]"] = item
    return found


def _by_position(value: Any, optimizer: torch.optim.Optimizer, taken: set[int]) -> dict[int, Any]:
    """A dict from parameters to tensors of their own, with positions for keys. It is empty for any other value."""
    if not isinstance(value, dict) or not isinstance(next(iter(value), None), torch.Tensor):
        return {}
    positions = {id(parameter): position for position, parameter in enumerate(optimizers.parameters(optimizer))}
    is_state = all(id(key) in positions and _is_data(entry, taken) for key, entry in value.items())
    if not is_state or not any(values.tensors_in(list(value.values()))):
        return {}
    return {positions[id(key)]: entry for key, entry in value.items()}


def _table_for(optimizer: torch.optim.Optimizer, name: Any) -> dict[Any, Any] | None:
    """The live dict that takes what `_by_position` stored under this name, if there is one."""
    if not isinstance(name, str) or not name.endswith(_BY_PARAMETER):
        return None
    table = optimizers.own_attributes(optimizer).get(name.removesuffix(_BY_PARAMETER))
    return table if isinstance(table, dict) else None


def _is_numpy(value: Any) -> bool:
    return (type(value) is np.ndarray or isinstance(value, np.number)) and not value.dtype.hasobject


def _may_be_set(optimizer: torch.optim.Optimizer, name: Any) -> bool:
    """A checkpoint may fill an attribute with data, but never replace an object, a method or torch's machinery."""
    if not isinstance(name, str) or optimizers.is_machinery(name):
        return False
    live = vars(optimizer).get(name)
    holds_data = type(live) in (*_NUMBERS, *_SEQUENCES, dict, torch.Tensor, *held_values.GENERATORS)
    return (holds_data or _is_numpy(live)) and not callable(getattr(type(optimizer), name, None))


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
        return value not in taken  # The `id` of a parameter means nothing in another process.
    if type(value) is torch.Tensor:
        return id(value) not in taken and not value.requires_grad and not value.is_meta
    if type(value) is dict and all(type(key) is str for key in value):  # A number may be the `id` of a parameter.
        value = list(value.values())
    return type(value) in _SEQUENCES and depth < 8 and all(_is_data(item, taken, depth + 1) for item in value)
