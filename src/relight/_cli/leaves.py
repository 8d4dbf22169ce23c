"""A stored tree as a flat list of its values, which is the same whatever format holds it."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from relight._base.tree import MAX_DEPTH, Node, Opaque, PerRank, children
from relight._source.metadata import GRADIENTS
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state import values
from relight._torch import dtypes

Keys = tuple[Any, ...]
Tensor = StoredTensor | torch.Tensor  # A pickle's NumPy arrays are read along with it, and so are in memory.

_SCALARS = (bool, int, float, complex, str, type(None))


class Leaf(NamedTuple):
    """One value in a tree: a tensor, a scalar, a list of scalars or an empty container."""

    keys: Keys  # the way to it, starting with the name of its component
    value: Any
    per_rank: bool = False  # whether other ranks have other values

    @property
    def path(self) -> str:
        return "/".join(map(key_text, self.keys))

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, Tensor)


def key_text(key: object) -> str:
    """Spells a key as it appears in a path."""
    return key if isinstance(key, str) else canonical(key)


def trees_of(source: Source, rank: int | None) -> dict[str, Any]:
    """Returns a checkpoint's components by name, with its gradients as one more if it has any."""
    trees = {name: source.tree(name, rank) for name in source.components}
    if gradients := source.gradients(rank):
        trees[GRADIENTS] = gradients
    return trees


def leaves_of(value: Any, keys: Keys, per_rank: bool = False) -> Iterator[Leaf]:
    """Yields the leaves of `value`, which itself lies at `keys`.

    Unlike `tree.walk`, it visits a shared value under each of its names.
    """
    if isinstance(value, np.ndarray):
        value = values.lower(value, "")
    value = _built_if_numpy(value)
    if isinstance(value, list | tuple | collections.deque):
        items = [_built_if_numpy(item) for item in value]
        if all(isinstance(item, _SCALARS) for item in items):
            yield Leaf(keys, items, per_rank)
            return
    below = list(_children(value)) if len(keys) <= MAX_DEPTH else []
    if not below:
        # Formats differ in which class of dict they keep, so an empty one of any class is shown as {}.
        yield Leaf(keys, {} if isinstance(value, dict) else value, per_rank)
    per_rank = per_rank or isinstance(value, PerRank)
    for key, child in below:
        child_keys = keys if key is None else (*keys, key)
        yield from leaves_of(child, child_keys, per_rank)


def _built_if_numpy(value: Any) -> Any:
    """Our format takes NumPy's scalars and dtypes apart, and a pickle's come whole."""
    if isinstance(value, Node) and value.kind in ("npscalar", "npdtype"):
        return values.build(value, None, "A checkpoint")
    return value


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each child with its key. The key is None for a child that has the same path as its parent."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield "None" if key is None else key, child
    elif isinstance(value, Opaque):
        if value.args:
            yield "args", value.args
        if value.state is not None:
            yield None, value.state
    else:
        yield from children(value)
    # A sparse or quantized tensor has a shape or an axis that the tensors it is made of don't show. A plain array is
    # made of one tensor of its own shape, and needs neither.
    if isinstance(value, Node) and value.info.get("shape", ()) != getattr(value.state, "shape", None):
        for key in ("shape", "axis"):
            if key in value.info:
                yield key, value.info[key]


def describe(value: object, limit: int = 60) -> str:
    """Returns a tensor's dtype and shape, or any other value as text of at most `limit` characters."""
    if isinstance(value, Tensor):
        return f"{dtypes.NAMES[value.dtype]} {list(value.shape)}"
    text = canonical(value)
    if len(text) <= limit:
        return text
    ending = "..."
    if isinstance(value, list | set | frozenset | bytes):
        ending += f" ({len(value):,} in all)"
    return text[: limit - len(ending)] + ending


def canonical(value: object) -> str:
    """Returns text that two values share only if they are equal. NaN equals itself, and 1 doesn't equal True."""
    value = _built_if_numpy(value)
    if type(value) is tuple:
        items = ", ".join(map(canonical, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, list):
        return f"[{', '.join(map(canonical, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(canonical, value)))}}}"
    if isinstance(value, int) and value.bit_length() > 1024:
        return hex(value)  # repr() refuses a huge one
    if isinstance(value, Node):
        return f"{value.name}({canonical(value.state)})"
    return repr(value)
