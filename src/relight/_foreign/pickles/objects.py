"""The state dict of a module, optimizer or scheduler that was pickled whole."""

import collections
from typing import Any

from relight._base.tree import MAX_DEPTH
from relight._foreign.limits import MAX_REPEATS
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.pickles.stand_ins import Instance


def state_of(value: Any) -> Any:
    """Anything else is only unwrapped."""
    if isinstance(value, Instance):
        attributes = value.attributes
        if all(isinstance(attributes.get(key), dict) for key in ("_parameters", "_buffers", "_modules")):
            return _module_state(value)
        if {"defaults", "state", "param_groups"} <= attributes.keys():
            return _optimizer_state(attributes)
        if {"optimizer", "last_epoch"} <= attributes.keys():
            return {key: item for key, item in attributes.items() if key != "optimizer"}
    return unwrapped(value)


def _module_state(root: Instance) -> dict[str, Any]:
    state: dict[str, Any] = collections.OrderedDict()
    stack = [("", root, 0)]
    work = 0
    while stack:
        prefix, module, depth = stack.pop()
        attributes = module.attributes
        own = [*attributes["_parameters"].items(), *attributes["_buffers"].items()]
        children = attributes["_modules"].items()
        work += (len(attributes) + len(own) + len(children)) * (1 + len(prefix) // 256)
        if depth > MAX_DEPTH or work > MAX_REPEATS:
            raise ValueError("a module contains itself, or repeats its children without end")
        transient = attributes.get("_non_persistent_buffers_set", ())
        state.update((prefix + name, tensor) for name, tensor in own if tensor is not None and name not in transient)
        stack += [(prefix + name + ".", child, depth + 1) for name, child in reversed(children) if child is not None]
    return state


def _optimizer_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """A live optimizer keys its state by the parameters themselves."""
    positions: dict[Any, int] = {}
    groups = [
        {**group, "params": [positions.setdefault(parameter, len(positions)) for parameter in group["params"]]}
        for group in attributes["param_groups"]
    ]
    state = {positions[key]: entry for key, entry in attributes["state"].items() if key in positions}
    return {"state": state, "param_groups": groups}
