"""Works out the state dict of a module, optimizer or scheduler that was pickled whole."""

import collections
from typing import Any, NamedTuple

from relight._base.tree import MAX_DEPTH
from relight._foreign.limits import MAX_REPEATS
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.pickles.stand_ins import Instance


class _PendingModule(NamedTuple):
    """A module whose tensors are still to be listed."""

    prefix: str  # of its tensors' names, such as "encoder.0."
    module: Instance
    depth: int


def state_of(value: Any) -> Any:
    """Returns what `state_dict()` would for a pickled module, optimizer or scheduler. Any other value is unwrapped.

    Their classes are never imported, so they are recognised by their attributes.
    """
    if isinstance(value, Instance):
        attributes = value.attributes
        is_module = all(isinstance(attributes.get(key), dict) for key in ("_parameters", "_buffers", "_modules"))
        if is_module:
            return _module_state_dict(value)
        is_optimizer = {"defaults", "state", "param_groups"} <= attributes.keys()
        if is_optimizer:
            return _optimizer_state_dict(attributes)
        is_scheduler = {"optimizer", "last_epoch"} <= attributes.keys()
        if is_scheduler:
            return {key: item for key, item in attributes.items() if key != "optimizer"}
    return unwrapped(value)


def _module_state_dict(root: Instance) -> dict[str, Any]:
    """Lists the parameters and persistent buffers of a module and its descendants, in torch's order."""
    state: dict[str, Any] = collections.OrderedDict()
    pending = [_PendingModule("", root, 0)]
    work = 0
    while pending:
        prefix, module, depth = pending.pop()
        attributes = module.attributes
        tensors = [*attributes["_parameters"].items(), *attributes["_buffers"].items()]
        children = attributes["_modules"].items()
        cost_per_name = 1 + len(prefix) // 256  # Each name repeats the prefix, which a file can make very long.
        work += (len(attributes) + len(tensors) + len(children)) * cost_per_name
        if depth > MAX_DEPTH or work > MAX_REPEATS:
            raise ValueError("a module contains itself, or repeats its children without end")
        non_persistent = attributes.get("_non_persistent_buffers_set", ())
        for name, tensor in tensors:
            if tensor is not None and name not in non_persistent:
                state[prefix + name] = tensor
        for name, child in reversed(children):  # The last one to be pushed is the first to be listed.
            if child is not None:
                pending.append(_PendingModule(prefix + name + ".", child, depth + 1))
    return state


def _optimizer_state_dict(attributes: dict[str, Any]) -> dict[str, Any]:
    """Replaces the parameters, by which a live optimizer keys its state, with their positions."""
    positions: dict[Any, int] = {}
    groups = []
    for group in attributes["param_groups"]:
        numbers = [positions.setdefault(parameter, len(positions)) for parameter in group["params"]]
        groups.append({**group, "params": numbers})
    state = {positions[key]: entry for key, entry in attributes["state"].items() if key in positions}
    return {"state": state, "param_groups": groups}
