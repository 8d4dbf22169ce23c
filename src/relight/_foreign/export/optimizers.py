"""Optimizer state by position, as `load_state_dict` has it, or by parameter name, as DCP's `get_state_dict` has it."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from relight._base.tree import map_tree
from relight._foreign.component_names import is_optimizer_state
from relight._source.stored_tensors import StoredTensor
from relight._state.adapters.flat_optimizer import unflattened

_BUFFERS = ("running_mean", "running_var")


def is_optimizer(tree: Any) -> bool:
    return is_optimizer_state(tree) and all(
        isinstance(group, dict) and isinstance(group.get("params"), list) for group in tree["param_groups"]
    )


def keys_of(optimizer: dict[str, Any]) -> list[Any]:
    return [key for group in optimizer["param_groups"] for key in group["params"]]


def rekeyed(optimizer: dict[str, Any], new: Mapping[Any, Any]) -> dict[str, Any]:
    state = {new.get(key, key): entry for key, entry in optimizer.get("state", {}).items()}
    groups = [group | {"params": [new.get(key, key) for key in group["params"]]} for group in optimizer["param_groups"]]
    return optimizer | {"state": state, "param_groups": groups}


def by_position(tree: Any) -> Any:
    """Numbered in the order of its groups. What isn't an optimizer's state is left as it is."""
    if not is_optimizer(tree := unflattened(tree)):
        return tree
    keys = keys_of(tree)
    return rekeyed(tree, {} if all(type(key) is int for key in keys) else {key: n for n, key in enumerate(keys)})


def for_a_tool(tree: Any) -> Any:
    """An optimizer's or scheduler's state for a loader that uses `weights_only`, which refuses NumPy's numbers."""
    return map_tree(lambda leaf: leaf.item() if isinstance(leaf, np.number | np.bool_) else leaf, by_position(tree))


def recorded_names(optimizer: dict[str, Any]) -> list[str] | None:
    """An optimizer that was built from `named_parameters()` keeps the names."""
    names = [name for group in optimizer["param_groups"] for name in group.get("param_names", ())]
    return names if len(set(names)) == len(keys_of(optimizer)) else None


def inferred_names(optimizer: dict[str, Any], model: Any, may_be_sorted: bool) -> list[str] | None:
    """The model's weights in order, if one group has as many parameters and their state has the same shapes.

    The safetensors library sorts names, after which nothing tells two weights of one shape apart.
    """
    if len(optimizer["param_groups"]) != 1 or not isinstance(model, dict):
        return None
    weights: dict[StoredTensor, str] = {}
    for name, value in model.items():
        is_trainable = isinstance(value, StoredTensor) and (value.dtype.is_floating_point or value.dtype.is_complex)
        if is_trainable and not str(name).endswith(_BUFFERS):
            weights.setdefault(value, name)
    keys = keys_of(optimizer)
    is_ambiguous = may_be_sorted and _is_sorted(weights) and len({weight.shape for weight in weights}) < len(weights)
    if len(keys) != len(weights) or is_ambiguous:
        return None
    for key, weight in zip(keys, weights, strict=True):
        state = optimizer.get("state", {}).get(key)
        entries = state.values() if isinstance(state, dict) else ()
        shapes = {tuple(value.shape) for value in entries if isinstance(value, StoredTensor)} - {()}
        if shapes and tuple(weight.shape) not in shapes:
            return None
    return list(weights.values())


def _is_sorted(names: Mapping[StoredTensor, str]) -> bool:
    return all(a.dtype != b.dtype or str(names[a]) < str(names[b]) for a, b in itertools.pairwise(names))
