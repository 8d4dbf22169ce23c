"""Tells which stored weight each parameter of a stored optimizer is, where the checkpoint doesn't say.

Other tools key an optimizer's state by position, or by names with no word of whose they are.
"""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from relight._base.boxes import Shape
from relight._source.stored_tensors import StoredTensor
from relight._state.adapters.optimizer_shapes import shape_of_parameter
from relight._state.adapters.optimizer_slots import Key, without_wrapper_names

Weights = Mapping[str, StoredTensor]

_BUFFERS = ("running_mean", "running_var")


class Naming(NamedTuple):
    """How the parameters of an optimizer can be those of one model."""

    names: dict[Key, str]  # The model's key for each parameter of which that is known.
    uncertain: frozenset[str] = frozenset()  # The model's keys that the other parameters may have.
    is_inferred: bool = False  # Whether it rests on each group being in the model's order.


def may_train(key: str, dtype: Any) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and not key.endswith(_BUFFERS)


def shapes_of(optimizer: dict[str, Any], recorded: Mapping[Key, Shape | None]) -> dict[Key, Shape | None]:
    """The shape of each parameter, or None where neither the checkpoint nor the parameter's state tells it."""
    keys = [key for group in optimizer["param_groups"] for key in group["params"]]
    return {key: recorded.get(key) or shape_of_parameter(optimizer["state"].get(key)) for key in keys}


def find_naming(
    optimizer: dict[str, Any], shapes: dict[Key, Shape | None], weights: Weights, is_in_order: bool
) -> Naming | None:
    """Pairs the parameters with a model's weights, or returns None if the optimizer can't be that model's.

    `is_in_order` says that each group can be taken to be in the order of `weights`.
    """
    for labels in _labels(optimizer):
        names = {key: label for key, label in labels.items() if label in weights}
        if names and all(fits(shapes[key], weights[label]) for key, label in names.items()):
            return Naming(names)
    if any(isinstance(key, str) for key in shapes):
        return None
    first_names: dict[StoredTensor, str] = {}
    for key, weight in weights.items():
        if may_train(key, weight.dtype):
            first_names.setdefault(weight, key)
    trainable = {key: weight for weight, key in first_names.items()}
    naming = None
    if is_in_order:
        naming = _by_order([group["params"] for group in optimizer["param_groups"]], shapes, trainable)
    return naming or _by_shape(shapes, trainable)


def _labels(optimizer: dict[str, Any]) -> list[dict[Key, str]]:
    """The names that the optimizer has for its parameters, as they are and as an unwrapped model would have them."""
    labels: dict[Key, str] = {}
    for group in optimizer["param_groups"]:
        if isinstance(group.get("param_names"), list):
            labels.update(zip(group["params"], map(str, group["param_names"]), strict=False))
        labels.update({key: key for key in group["params"] if isinstance(key, str)})
    return [labels, {key: without_wrapper_names(label) for key, label in labels.items()}]


def fits(shape: Shape | None, weight: StoredTensor) -> bool:
    return shape is None or tuple(shape) == tuple(weight.shape)


def is_sorted(weights: Weights) -> bool:
    """Whether the weights may have lost their order to the safetensors library, which sorts by name within a dtype."""
    floats = [key for key, weight in weights.items() if weight.dtype.is_floating_point]
    return all(weights[a].dtype != weights[b].dtype or a < b for a, b in itertools.pairwise(floats))


def _by_order(groups: list[list[Key]], shapes: dict[Key, Shape | None], weights: Weights) -> Naming | None:
    """Takes each group to be in the model's order. A name is known if the earliest and the latest match agree on it."""
    keys = list(weights)
    tensors = list(weights.values())
    names: dict[Key, str] = {}
    uncertain: set[str] = set()
    for group in groups:
        wanted = [shapes[key] for key in group]
        earliest = _earliest_match(wanted, tensors)
        from_the_end = _earliest_match(wanted[::-1], tensors[::-1])
        if earliest is None or from_the_end is None:
            return None
        for key, first, distance in zip(group, earliest, reversed(from_the_end), strict=True):
            possible = [at for at in range(first, len(keys) - distance) if fits(shapes[key], tensors[at])]
            if len(possible) == 1:
                names[key] = keys[first]
            else:
                uncertain.update(keys[at] for at in possible)
    if len(set(names.values())) < len(names):
        return None
    return Naming(names, frozenset(uncertain - set(names.values())), is_inferred=True)


def _earliest_match(shapes: Sequence[Shape | None], weights: Sequence[StoredTensor]) -> list[int] | None:
    """The positions of the first weights that have these shapes, in this order."""
    remaining = enumerate(weights)
    positions = []
    for shape in shapes:
        position = next((at for at, weight in remaining if fits(shape, weight)), None)
        if position is None:
            return None
        positions.append(position)
    return positions


def _by_shape(shapes: dict[Key, Shape | None], weights: Weights) -> Naming | None:
    """Goes by no order, so a name is known only if a single weight has the parameter's shape."""
    keys_by_shape = collections.defaultdict(list)
    for key, weight in weights.items():
        keys_by_shape[tuple(weight.shape)].append(key)
    known = {key: tuple(shape) for key, shape in shapes.items() if shape is not None}
    counts = collections.Counter(known.values())
    if len(shapes) > len(weights) or any(count > len(keys_by_shape[shape]) for shape, count in counts.items()):
        return None
    names = {key: keys_by_shape[shape][0] for key, shape in known.items() if len(keys_by_shape[shape]) == 1}
    possible = [key for key, weight in weights.items() if len(known) < len(shapes) or tuple(weight.shape) in counts]
    return Naming(names, frozenset(possible) - set(names.values()))
