"""Optimizer state by position, as `load_state_dict` has it, or by parameter name, as DCP's `get_state_dict` has it."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from relight._base.tree import map_tree
from relight._foreign.component_names import is_keyed_optimizer, keys_of, rekeyed
from relight._source.stored_tensors import StoredTensor
from relight._state.adapters.flat_optimizer import unflattened

_BUFFERS = ("running_mean", "running_var")  # the floating-point entries of a state dict that are known not to train


def with_names(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Records an optimizer's keys as its `param_names`, which outlast being numbered."""
    groups = [group | {"param_names": list(map(str, group["params"]))} for group in optimizer["param_groups"]]
    return optimizer | {"param_groups": groups}


def by_position(tree: Any) -> Any:
    """Numbers an optimizer's parameters in the order of its groups. Any other state keeps its keys."""
    tree = unflattened(tree)
    if not is_keyed_optimizer(tree):
        return tree
    keys = keys_of(tree)
    if all(type(key) is int for key in keys):
        return rekeyed(tree, {})
    return rekeyed(tree, {key: position for position, key in enumerate(keys)})


def for_a_tool(tree: Any) -> Any:
    """Returns an optimizer's or a scheduler's state by position, and without the NumPy numbers that tools refuse."""

    def as_python(leaf: Any) -> Any:
        return leaf.item() if isinstance(leaf, np.number | np.bool_) else leaf

    return map_tree(as_python, by_position(tree))


def recorded_names(optimizer: dict[str, Any]) -> list[str] | None:
    """Returns the names that an optimizer keeps if it was built from `named_parameters()`, or else None."""
    names = [name for group in optimizer["param_groups"] for name in group.get("param_names", ())]
    return names if len(set(names)) == len(keys_of(optimizer)) else None


def inferred_names(optimizer: dict[str, Any], model: Any, may_be_sorted: bool) -> list[str] | None:
    """Names an optimizer's parameters on the assumption that it was built from `model.parameters()`.

    It returns None unless there is one group, with as many parameters as the model has weights and with state of
    their shapes. `may_be_sorted` says that the model may have passed through the safetensors library. That sorts
    names, after which nothing tells two weights of one shape apart.
    """
    if len(optimizer["param_groups"]) != 1 or not isinstance(model, dict):
        return None
    weights = _trainable_weights(model)
    keys = keys_of(optimizer)
    if len(keys) != len(weights):
        return None
    shapes_repeat = len({weight.shape for weight in weights}) < len(weights)
    if may_be_sorted and shapes_repeat and _is_sorted(weights):
        return None
    for key, weight in zip(keys, weights, strict=True):
        if not _could_belong_to(weight, optimizer.get("state", {}).get(key)):
            return None
    return list(weights.values())


def _trainable_weights(model: dict[Any, Any]) -> dict[StoredTensor, str]:
    """Returns the first name of each tensor that is probably a parameter, in the model's order."""
    weights: dict[StoredTensor, str] = {}
    for name, value in model.items():
        is_trainable = isinstance(value, StoredTensor) and (value.dtype.is_floating_point or value.dtype.is_complex)
        if is_trainable and not str(name).endswith(_BUFFERS):
            weights.setdefault(value, name)
    return weights


def _could_belong_to(weight: StoredTensor, state: Any) -> bool:
    """Whether one parameter's optimizer state has a tensor of the weight's shape, or nothing but scalars."""
    if not isinstance(state, dict):
        return True
    shapes = {tuple(value.shape) for value in state.values() if isinstance(value, StoredTensor)} - {()}
    return not shapes or tuple(weight.shape) in shapes


def _is_sorted(names: Mapping[StoredTensor, str]) -> bool:
    """Whether the tensors could be in the order of the safetensors library, which sorts by name within each dtype."""
    return all(a.dtype != b.dtype or str(names[a]) < str(names[b]) for a, b in itertools.pairwise(names))
