"""The tensors that a user's `transform=` works on. They hold no data, and record what is done to them as a recipe.

Each is a meta tensor underneath. An operation is first tried on that, so torch itself parses the arguments, works out
the shape and refuses what makes no sense.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from relight._base.boxes import row_major
from relight._base.text import shorten
from relight._base.tree import walk
from relight._source import recipes
from relight._source.recipes import Clone, Given, RealValues, Recipe, Zeros
from relight._torch import dtypes, tensors

ALLOWED = (
    "A transform's tensors hold no data. They have .shape and .dtype, and allow torch.cat, torch.stack, split, chunk, "
    "unbind, slices, .T, transpose, permute, reshape, view and .to(dtype). Real tensors may be mixed in."
)

_clone_numbers = itertools.count()


class LazyError(ValueError):
    """An operation on lazy tensors failed. It is no `TypeError`, because torch's operators swallow those."""


class LazyTensor(torch.Tensor):
    """A tensor that is only a recipe. `lazy` makes one."""

    recipe: Recipe

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        if name == "__get__":
            name = func.__self__.__name__
        if name not in _OPERATIONS:
            raise LazyError(f"`{name}` can't be used on {_named(args, kwargs)}. {ALLOWED}")
        try:
            return _OPERATIONS[name](func, *args, **(kwargs or {}))
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise LazyError(f"`{name}` failed on {_named(args, kwargs)}: {error}") from None

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<lazy {self.recipe.dtype}{list(self.recipe.shape)}>"


def lazy(recipe: Recipe) -> LazyTensor:
    tensor = _meta(recipe).as_subclass(LazyTensor)
    tensor.recipe = recipe
    return tensor


def recipe_of(tensor: Any) -> Recipe:
    """The recipe of a lazy tensor, or one that gives the values which a real tensor has now."""
    if isinstance(tensor, LazyTensor):
        return tensor.recipe
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"a {type(tensor).__name__} is not a tensor")
    if tensor.is_meta:  # `torch.tensor` makes one of a lazy tensor, without asking it.
        raise ValueError(f"it is on the meta device, or comes of an operation that can't be used. {ALLOWED}")
    if not tensors.is_dense(tensor):
        raise ValueError("a real tensor has to be whole and dense")
    return Given(tuple(tensor.shape), dtypes.NAMES[tensor.dtype], RealValues(tensor))


def _named(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> str:
    """Names the stored tensors behind the arguments of an operation."""
    found = [value.recipe for _, value in walk([args, kwargs]) if isinstance(value, LazyTensor)]
    keys = dict.fromkeys(key for recipe in found for key in recipes.keys_in(recipe))
    return shorten(keys) or "a lazy tensor"


def _meta(recipe: Recipe) -> torch.Tensor:
    return torch.empty(recipe.shape, dtype=dtypes.BY_NAME[recipe.dtype], device="meta")


def _call_on_meta(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a torch function with a contiguous meta tensor in the place of each lazy one."""

    def plain(value: Any) -> Any:
        return _meta(value.recipe) if isinstance(value, LazyTensor) else value

    return func(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})


def _subject(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recipe:
    """The recipe of the tensor that an operation works on."""
    return recipe_of(args[0] if args else kwargs["input"])


def _view(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An operation that picks slices or reorders dimensions, with one result or several."""
    of = _subject(args, kwargs)
    result = _call_on_meta(func, *args, **kwargs)
    if isinstance(result, torch.Tensor):
        return lazy(_viewed(of, result))
    return tuple(lazy(_viewed(of, part)) for part in result)


def _viewed(of: Recipe, view: torch.Tensor) -> Recipe:
    """Reads from the offset and the strides of a view of `_meta(of)` which elements it has, and in what order."""
    if not view.numel():
        return Zeros(tuple(view.shape), of.dtype)
    strides = row_major(of.shape)
    counts = [1] * len(of.shape)
    steps = {}  # For each dimension of which the view has more than one slice, in the view's order.
    for length, view_stride in zip(view.shape, view.stride(), strict=True):
        if length > 1:
            dim = next(dim for dim, stride in enumerate(strides) if stride <= view_stride and of.shape[dim] > 1)
            counts[dim] = length
            steps[dim] = view_stride // strides[dim]
    recipe = of
    for dim, stride in enumerate(strides):
        start = int(view.storage_offset()) // stride % of.shape[dim]
        recipe = recipes.every(recipe, dim, start, counts[dim], steps.get(dim, 1))
    reordered = iter(steps)
    order = [next(reordered) if dim in steps else dim for dim in range(len(of.shape))]
    return recipes.reshape(recipes.permute(recipe, order), tuple(view.shape))


def _index(func: Any, /, tensor: Any, index: Any) -> Any:
    for item in index if isinstance(index, tuple) else (index,):
        is_number = (
            hasattr(item, "__index__") and not isinstance(item, bool | torch.Tensor) and not hasattr(item, "__len__")
        )
        if not (is_number or item is None or item is Ellipsis or isinstance(item, slice)):
            raise TypeError(f"a {type(item).__name__} can't be an index. {ALLOWED}")
    return _view(func, tensor, index)


def _reshape(func: Any, /, *args: Any, **kwargs: Any) -> LazyTensor:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        raise TypeError(f"a tensor can't be viewed as another dtype. {ALLOWED}")
    return lazy(recipes.reshape(_subject(args, kwargs), tuple(_call_on_meta(func, *args, **kwargs).shape)))


def _to_dtype(func: Any, /, tensor: Any, *args: Any, **kwargs: Any) -> LazyTensor:
    """A cast, which is tried on one real element. A device is passed over, since the live tensor decides that."""

    def element(value: Any) -> Any:
        if not isinstance(value, LazyTensor):
            return value
        return torch.empty((1,) * len(value.recipe.shape), dtype=dtypes.BY_NAME[value.recipe.dtype], device="cpu")

    of = recipe_of(tensor)
    result = func(element(tensor), *map(element, args), **{name: element(value) for name, value in kwargs.items()})
    if not isinstance(result, torch.Tensor):
        raise TypeError("it needs a dtype")
    converted = lazy(recipes.cast(of, dtypes.NAMES[result.dtype]))
    return _clone(func, converted) if kwargs.get("copy") else converted


def _clone(func: Any, /, *args: Any, **kwargs: Any) -> LazyTensor:
    of = _subject(args, kwargs)
    return lazy(Clone(of.shape, of.dtype, of, next(_clone_numbers)))


def _cat(func: Any, /, tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> LazyTensor:
    parts = _of_one_dtype(tensors)
    parts = [part for part in parts if part.shape != (0,)] or parts  # torch passes over these, whatever the shape.
    dim = _from_front(dim if axis is None else axis, len(parts[0].shape))
    other_lengths = {(len(part.shape), recipes.with_length(part.shape, dim, 0)) for part in parts}
    if len(other_lengths) > 1:
        raise ValueError(f"the shapes {_shapes(parts)} differ in more than dimension {dim}")
    return lazy(recipes.cat(parts, dim))


def _stack(func: Any, /, tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> LazyTensor:
    parts = _of_one_dtype(tensors)
    shape = parts[0].shape
    dim = _from_front(dim if axis is None else axis, len(shape) + 1)
    if any(part.shape != shape for part in parts):
        raise ValueError(f"the shapes {_shapes(parts)} differ")
    return lazy(recipes.cat([recipes.reshape(part, (*shape[:dim], 1, *shape[dim:])) for part in parts], dim))


def _of_one_dtype(parts: Sequence[Any]) -> list[Recipe]:
    found = [recipe_of(part) for part in parts]
    dtype = functools.reduce(torch.promote_types, {dtypes.BY_NAME[part.dtype] for part in found})
    return [recipes.cast(part, dtypes.NAMES[dtype]) for part in found]


def _from_front(dim: int, count: int) -> int:
    if not -count <= dim < count:
        raise IndexError(f"there is no dimension {dim} among {count}")
    return dim % count


def _shapes(parts: Sequence[Recipe]) -> str:
    return shorten(dict.fromkeys(str(list(part.shape)) for part in parts))


# What each of torch's functions, methods and properties does to lazy tensors, by its name.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"], _call_on_meta),
    **dict.fromkeys(["dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "nbytes"], _call_on_meta),
    **dict.fromkeys(["requires_grad", "layout", "is_contiguous", "is_sparse", "is_quantized"], _call_on_meta),
    **dict.fromkeys(["split", "split_with_sizes", "tensor_split", "chunk", "unbind", "narrow", "select"], _view),
    **dict.fromkeys(["T", "mT", "t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis"], _view),
    **dict.fromkeys(["reshape", "reshape_as", "view", "view_as", "flatten", "unflatten", "ravel"], _reshape),
    **dict.fromkeys(["squeeze", "unsqueeze", "detach", "data"], _reshape),
    **dict.fromkeys(["to", "type", "type_as", "cpu", "contiguous", "float", "double", "half", "bfloat16"], _to_dtype),
    **dict.fromkeys(["long", "int", "short", "char", "byte", "bool"], _to_dtype),
    **dict.fromkeys(["cat", "concat", "concatenate"], _cat),
    **dict.fromkeys(["clone", "__deepcopy__"], _clone),
    "stack": _stack,
    "__getitem__": _index,
    "device": lambda func, tensor: torch.device("cpu"),  # Real tensors that are to be mixed in can be made there.
    "__format__": lambda func, tensor, spec: format(repr(tensor), spec),
}
