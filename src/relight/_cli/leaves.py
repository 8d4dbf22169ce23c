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
Tensor = StoredTensor | torch.Tensor  # a pickle's NumPy arrays are read along with it

_SCALARS = (bool, int, float, complex, str, type(None))


class Leaf(NamedTuple):
    keys: Keys
    value: Any
    per_rank: bool = False  # other ranks have other values

    @property
    def path(self) -> str:
        return "/".join(key if isinstance(key, str) else canonical(key) for key in self.keys)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, Tensor)


def trees_of(source: Source, rank: int | None) -> dict[str, Any]:
    trees = {name: source.tree(name, rank) for name in source.components}
    if gradients := source.gradients(rank):
        trees[GRADIENTS] = gradients
    return trees


def leaves_of(value: Any, keys: Keys, per_rank: bool = False) -> Iterator[Leaf]:
    """A list of numbers or strings is one leaf. Unlike `nodes.walk`, it visits what is shared under each name."""
    if isinstance(value, np.ndarray):
        value = values.lower(value, "")
    if isinstance(value, Node) and value.kind in ("npscalar", "npdtype"):
        value = values.build(value, None, str(keys[0]))
    if isinstance(value, list | tuple | collections.deque) and all(isinstance(item, _SCALARS) for item in value):
        yield Leaf(keys, list(value), per_rank)
        return
    below = list(_children(value)) if len(keys) <= MAX_DEPTH else []
    if not below:
        yield Leaf(keys, {} if isinstance(value, dict) else value, per_rank)
    for key, child in below:
        yield from leaves_of(child, keys if key is None else (*keys, key), per_rank or isinstance(value, PerRank))


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from (("None" if key is None else key, child) for key, child in value.items())
    elif isinstance(value, Opaque):
        yield from [("args", value.args)] if value.args else []
        yield from [] if value.state is None else [(None, value.state)]
    else:
        yield from children(value)
    # What the parts of a tensor or an array don't say about it. A plain array's one part says it all.
    if isinstance(value, Node) and value.info.get("shape", ()) != getattr(value.state, "shape", None):
        yield from ((key, value.info[key]) for key in ("shape", "axis") if key in value.info)


def describe(value: Any, limit: int = 60) -> str:
    if isinstance(value, Tensor):
        return f"{dtypes.NAMES[value.dtype]} {list(value.shape)}"
    text = canonical(value)
    if len(text) <= limit:
        return text
    count = f" ({len(value):,} in all)" if isinstance(value, list | set | frozenset | bytes) else ""
    return f"{text[: limit - len(count) - 3]}...{count}"


def canonical(value: Any) -> str:
    """Text that is the same just for equal values. NaN equals itself, and 1 doesn't equal True."""
    if isinstance(value, list):
        return f"[{', '.join(map(canonical, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(canonical, value)))}}}"
    if isinstance(value, int) and value.bit_length() > 1024:
        return hex(value)  # repr() refuses a huge one
    if isinstance(value, Node):
        return f"{value.name}({canonical(value.state)})"
    return repr(value)
