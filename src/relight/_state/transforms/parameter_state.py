"""Puts what belongs to a weight, which is its optimizer state and its gradient, through the weight's own moves."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from relight._base.boxes import Box
from relight._base.tree import Node, PerRank, differences, map_tree
from relight._source import recipes
from relight._source.derived_tensors import DerivedTensor
from relight._source.recipes import Leaf, Recipe, Stored, Zeros
from relight._source.source import Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._state.adapters.optimizer_scalars import TORCH_SCALARS
from relight._state.transforms.moves import bare, derive
from relight._torch import dtypes

Numbers = Mapping[StoredTensor, Any]  # The value of each stored tensor that is one number.

_ADAM = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}  # State that starts as zeros.


class CannotFollowError(Exception):
    """The state of a parameter can't be worked out from that of its parts. The message says why."""


def is_moved(recipe: Recipe) -> bool:
    """Whether a recipe does more than to copy or cast one stored tensor."""
    while isinstance(recipe, recipes.Clone | recipes.Cast):
        recipe = recipe.of
    return not isinstance(recipe, Stored)


def read_numbers(source: Source, states: Iterable[Any]) -> Numbers:
    """Reads the scalars of these parameters' states, all at once."""
    found = [value for state in states if isinstance(state, dict) for value in state.values() if _is_number(value)]
    targets = {stored: torch.empty(stored.shape, dtype=stored.dtype, device="cpu") for stored in found}
    source.fill([Request(stored, Box.whole(stored.shape), target) for stored, target in targets.items()])
    return {stored: target.item() for stored, target in targets.items()}


def followed_state(recipe: Recipe, states: Mapping[str, Any], numbers: Numbers) -> Any:
    """The optimizer state of the weight that `recipe` makes, given that of each of its parts.

    No tensor in it is shared with another parameter's, or the optimizer would count one step several times.
    """
    if not any(states.values()):
        return None
    first = next(iter(states.values()))
    if isinstance(first, PerRank) and not is_moved(recipe):
        return first
    if not all(isinstance(state, dict) and state for state in states.values()):
        raise CannotFollowError("not all of its parts have state")
    if any(state.keys() != first.keys() for state in states.values()):
        raise CannotFollowError("its parts have different kinds of state")
    leaves = {leaf.key: leaf for leaf in recipes.leaves(recipe) if isinstance(leaf, Stored)}
    followed = {}
    for name in first:
        values = {key: state[name] for key, state in states.items()}
        if all(_is_elementwise(name, value, leaves[key]) for key, value in values.items()):
            followed[name] = _moved(recipe, values, leaves)
        elif is_moved(recipe) and not all(map(_is_scalar, values.values())):
            raise CannotFollowError(f"its {name} is no scalar, and doesn't have the parameter's shape")
        elif len(values) > 1 and not _agree(values.values(), numbers):
            raise CannotFollowError(f"its parts have different values of {name}")
        else:
            followed[name] = map_tree(_unshared, first[name])
    return followed


def initial_state(recipe: Recipe, example: Any) -> Any:
    """The state of a weight that is all new: zeros if `example` is Adam's, and else none, for the optimizer to make."""
    if not isinstance(example, dict) or not {"step"} < example.keys() <= _ADAM:
        return None
    state: dict[str, Any] = {}
    for name, value in example.items():
        if name != "step":
            state[name] = DerivedTensor(Zeros(recipe.shape, recipe.dtype), {})
        elif isinstance(value, StoredTensor):
            state[name] = DerivedTensor(Zeros(value.shape, dtypes.NAMES[value.dtype]), {})
        else:
            state[name] = 0
    return state


def followed_gradient(recipe: Recipe, gradients: Mapping[str, Any]) -> Any:
    """The pending gradient of the weight that `recipe` makes, given those that its parts have."""
    if isinstance(recipe, Stored):
        return gradients[recipe.key]

    def gradient(leaf: Leaf) -> Recipe:
        if not isinstance(leaf, Stored) or leaf.key not in gradients:
            return Zeros(leaf.shape, leaf.dtype)
        stored = bare(gradients[leaf.key])
        if not isinstance(stored, StoredTensor) or stored.shape != leaf.shape:
            raise CannotFollowError("it is not dense")
        return recipes.cast(Stored(leaf.shape, dtypes.NAMES[stored.dtype], leaf.key), leaf.dtype)

    return derive(recipes.rebuilt(recipe, gradient), gradients)


def _moved(recipe: Recipe, values: Mapping[str, Any], weights: Mapping[str, Stored]) -> Any:
    """One kind of state, put through the moves. It follows a cast only if it had its parameter's dtype."""
    own_dtypes = {key: dtypes.NAMES[bare(value).dtype] for key, value in values.items()}
    follows_casts = all(dtype == weights[key].dtype for key, dtype in own_dtypes.items())
    if not follows_casts and len(set(own_dtypes.values())) > 1:
        raise CannotFollowError("its parts have state of different dtypes")
    own_dtype = next(iter(own_dtypes.values()))

    def state(leaf: Leaf) -> Recipe:
        dtype = leaf.dtype if follows_casts else own_dtype
        return Stored(leaf.shape, dtype, leaf.key) if isinstance(leaf, Stored) else Zeros(leaf.shape, dtype)

    return derive(recipes.rebuilt(recipe, state, casts=follows_casts), values)


def _is_elementwise(name: Any, value: Any, weight: Stored) -> bool:
    is_counter = name in TORCH_SCALARS and not weight.shape
    return isinstance(bare(value), StoredTensor) and bare(value).shape == weight.shape and not is_counter


def _is_number(value: Any) -> bool:
    return isinstance(value, StoredTensor) and value.shape in ((), (1,))


def _is_scalar(value: Any) -> bool:
    is_numpy = (isinstance(value, Node) and value.kind == "npscalar") or getattr(value, "ndim", None) == 0
    return _is_number(value) or is_numpy or isinstance(value, bool | int | float | str | None)


def _agree(values: Iterable[Any], numbers: Numbers) -> bool:
    def plain(value: Any) -> Any:
        if isinstance(value, StoredTensor):
            return numbers[value]
        return value.item() if hasattr(value, "item") else value

    first, *others = map(plain, values)
    return not any(any(differences(first, other)) for other in others)


def _unshared(value: Any) -> Any:
    if not isinstance(value, StoredTensor):
        return value
    return DerivedTensor(Stored(tuple(value.shape), dtypes.NAMES[value.dtype], ""), {"": value})
