"""Recipes: plain data that says how a tensor is put together from stored ones, by moving and casting elements.

A recipe is a tree of the classes here. Equal recipes give equal tensors. One that holds no `Given` can be stored with
msgspec, and decoded with `type=Recipe`. Each class checks its fields, since they may come from a file. The functions
are the usual way to make a recipe: they work out its shape, and leave out the steps that would do nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from msgspec import Struct

from relight._base.boxes import Box, Shape
from relight._torch import dtypes


class _BaseRecipe(Struct, frozen=True, cache_hash=True, tag_field="step", tag=str.lower):
    shape: Shape
    dtype: str  # The name that torch prints, such as "bfloat16".

    def __post_init__(self) -> None:
        if self.dtype not in dtypes.BY_NAME or min(self.shape, default=0) < 0 or not self._is_consistent():
            raise ValueError(f"a {type(self).__name__} can't give a tensor of {self.dtype}{list(self.shape)}")

    def _is_consistent(self) -> bool:
        return True


class Stored(_BaseRecipe, frozen=True):
    """The stored tensor that has this key."""

    key: str


class Zeros(_BaseRecipe, frozen=True):
    """Zeros, or a tensor with no elements."""


class RealValues:
    """A copy of a tensor that the user mixed in. Two are equal if they were taken from one tensor, unchanged."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._original = tensor
        # The original may be a part of the live state, which a restore overwrites.
        self.copy = tensor.detach().to("cpu", copy=True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RealValues) or other._original is not self._original:
            return False
        return torch.equal(self.copy, other.copy)

    def __hash__(self) -> int:
        return id(self._original)


class Given(_BaseRecipe, frozen=True):
    """A real tensor."""

    values: Any  # It is a `RealValues`, which msgspec can't describe.

    def _is_consistent(self) -> bool:
        return isinstance(self.values, RealValues)


class Narrow(_BaseRecipe, frozen=True):
    """The box of another tensor that begins at `offset`."""

    of: "Recipe"
    offset: Shape

    def _is_consistent(self) -> bool:
        return self.dtype == self.of.dtype and Box(self.offset, self.shape).fits(self.of.shape)


class Permute(_BaseRecipe, frozen=True):
    of: "Recipe"
    dims: Shape

    def _is_consistent(self) -> bool:
        if sorted(self.dims) != list(range(len(self.of.shape))):
            return False
        return self.dtype == self.of.dtype and self.shape == tuple(self.of.shape[dim] for dim in self.dims)


class Reshape(_BaseRecipe, frozen=True):
    of: "Recipe"

    def _is_consistent(self) -> bool:
        return self.dtype == self.of.dtype and math.prod(self.shape) == math.prod(self.of.shape)


class Cast(_BaseRecipe, frozen=True):
    of: "Recipe"

    def _is_consistent(self) -> bool:
        return self.shape == self.of.shape


class Clone(_BaseRecipe, frozen=True):
    """The values of another tensor, but not tied to it. `number` tells one clone from another."""

    of: "Recipe"
    number: int

    def _is_consistent(self) -> bool:
        return self.shape == self.of.shape and self.dtype == self.of.dtype


class Cat(_BaseRecipe, frozen=True):
    parts: tuple["Recipe", ...]
    dim: int

    def _is_consistent(self) -> bool:
        if not 0 <= self.dim < len(self.shape):
            return False
        for part in self.parts:
            if part.dtype != self.dtype or len(part.shape) != len(self.shape):
                return False
            if with_length(part.shape, self.dim, self.shape[self.dim]) != self.shape:
                return False
        return sum(part.shape[self.dim] for part in self.parts) == self.shape[self.dim]


Leaf: TypeAlias = Stored | Zeros | Given
Recipe: TypeAlias = Stored | Zeros | Given | Narrow | Permute | Reshape | Cast | Clone | Cat


def with_length(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def narrow(of: Recipe, box: Box) -> Recipe:
    if box.size == of.shape:
        return of
    if isinstance(of, Narrow):
        return narrow(of.of, box.shifted(of.offset))
    return Narrow(box.size, of.dtype, of, box.offset)


def every(of: Recipe, dim: int, start: int, count: int, step: int) -> Recipe:
    """Takes `count` slices along `dim`, from `start` on and `step` apart."""
    if step == 1 or count == 1:
        return _along(of, dim, start, count)
    if count * step > of.shape[dim]:
        last = _along(of, dim, start + (count - 1) * step, 1)
        return cat([every(of, dim, start, count - 1, step), last], dim)
    # Each slice is then at the same place in a group of `step`.
    first = min(start, of.shape[dim] - count * step)
    before = of.shape[:dim]
    after = of.shape[dim + 1 :]
    grouped = reshape(_along(of, dim, first, count * step), (*before, count, step, *after))
    return reshape(_along(grouped, dim + 1, start - first, 1), (*before, count, *after))


def _along(of: Recipe, dim: int, start: int, length: int) -> Recipe:
    offset = with_length((0,) * len(of.shape), dim, start)
    return narrow(of, Box(offset, with_length(of.shape, dim, length)))


def permute(of: Recipe, dims: Sequence[int]) -> Recipe:
    if isinstance(of, Permute):
        return permute(of.of, [of.dims[dim] for dim in dims])
    if list(dims) == sorted(dims):
        return of
    return Permute(tuple(of.shape[dim] for dim in dims), of.dtype, of, tuple(dims))


def reshape(of: Recipe, shape: Shape) -> Recipe:
    if isinstance(of, Reshape):
        of = of.of
    return of if shape == of.shape else Reshape(shape, of.dtype, of)


def cast(of: Recipe, dtype: str) -> Recipe:
    return of if dtype == of.dtype else Cast(of.shape, dtype, of)


def cat(parts: Sequence[Recipe], dim: int) -> Recipe:
    """Joins tensors of one dtype along a dimension that isn't negative."""
    flat: list[Recipe] = []
    for part in parts:  # A loop that appends to a tensor would otherwise nest as deep as it is long.
        if isinstance(part, Cat) and part.dim == dim:
            flat += part.parts
        else:
            flat.append(part)
    if len(flat) == 1:
        return flat[0]
    shape = with_length(flat[0].shape, dim, sum(part.shape[dim] for part in flat))
    return Cat(shape, flat[0].dtype, tuple(flat), dim)


def leaves(recipe: Recipe) -> Iterator[Leaf]:
    if isinstance(recipe, Stored | Zeros | Given):
        yield recipe
    elif isinstance(recipe, Cat):
        for part in recipe.parts:
            yield from leaves(part)
    else:
        yield from leaves(recipe.of)


def keys_in(recipe: Recipe) -> list[str]:
    """The keys of the stored tensors that a recipe takes from, each once."""
    return list(dict.fromkeys(leaf.key for leaf in leaves(recipe) if isinstance(leaf, Stored)))


def copied_key(recipe: Recipe) -> str | None:
    """The key of the stored tensor that a recipe gives just as it is, or None if it does more."""
    while isinstance(recipe, Clone):
        recipe = recipe.of
    return recipe.key if isinstance(recipe, Stored) else None


def rebuilt(recipe: Recipe, replace: Callable[[Leaf], Recipe], casts: bool = True) -> Recipe:
    """Makes the same moves on other tensors, which `replace` gives in the shape of each leaf.

    Without `casts`, they all have to be of one dtype, which the result keeps.
    """
    if isinstance(recipe, Stored | Zeros | Given):
        return replace(recipe)
    if isinstance(recipe, Cat):
        return cat([rebuilt(part, replace, casts) for part in recipe.parts], recipe.dim)
    of = rebuilt(recipe.of, replace, casts)
    if isinstance(recipe, Narrow):
        return narrow(of, Box(recipe.offset, recipe.shape))
    if isinstance(recipe, Permute):
        return permute(of, recipe.dims)
    if isinstance(recipe, Reshape):
        return reshape(of, recipe.shape)
    if isinstance(recipe, Clone):
        return Clone(of.shape, of.dtype, of, recipe.number)
    return cast(of, recipe.dtype) if casts else of
