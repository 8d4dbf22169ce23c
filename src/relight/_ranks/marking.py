"""Finds out, with the other ranks of a group, where each one's piece of a tensor lies in the whole."""

import operator
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from relight._base.boxes import Shape
from relight._ranks import collectives
from relight._ranks.world import as_process_group
from relight._torch import marks, tensors
from relight._torch.sharding import family_of


class _Piece(NamedTuple):
    """What a rank tells the others."""

    length: int
    rest: int  # A hash of what has to be the same on all: the dimension, the other lengths and the dtype.
    family: int


def mark_sharded(tensor: Any, dim: int, group: Any) -> None:
    """Collective. See `relight.distributed.mark_sharded`."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor) or not tensors.is_dense(tensor):
        raise TypeError(f"mark_sharded takes a plain parameter or buffer, not a {type(tensor).__name__}")
    size = tuple(tensor.shape)
    if not -len(size) <= operator.index(dim) < len(size):
        raise ValueError(f"a tensor of shape {list(size)} has no dimension {dim} to be cut along")
    dim = operator.index(dim) % len(size)
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return
    group = as_process_group(group)
    if group.size() == 1:
        return

    # A cut along another dimension adds to those that the tensor has. One along the same starts over.
    earlier = marks.of(tensor)
    if earlier is None or earlier.size != size or dim in earlier.dims:
        earlier = marks.Mark(size, (0,) * len(size), size, family_of(group), ())
    rest = (dim, _with(size, dim, 0), _with(earlier.shape, dim, 0), earlier.offset, tensor.dtype)
    own = _Piece(size[dim], zlib.crc32(repr(rest).encode()), earlier.family)
    pieces = [_Piece(*numbers) for numbers in collectives.gather_numbers(own, group)]
    if any(piece.rest != own.rest for piece in pieces):
        raise ValueError(
            f"This rank's piece, {tensor.dtype} {list(size)} along dimension {dim}, doesn't make one tensor with those "
            "of the other ranks. They may differ only in their length, and all have to mark them in the same order."
        )
    start = sum(piece.length for piece in pieces[: group.rank()])
    shape = _with(earlier.shape, dim, sum(piece.length for piece in pieces))
    family = min(piece.family for piece in pieces)
    marks.add(tensor, marks.Mark(shape, _with(earlier.offset, dim, start), size, family, (*earlier.dims, dim)))


def _with(numbers: Shape, dim: int, number: int) -> Shape:
    return (*numbers[:dim], number, *numbers[dim + 1 :])
