"""Says where each parameter lies in the flat vectors of ZeRO's ranks, and joins its fragments without reading them.

A *flat group* is some parameters that ZeRO flattens together: an optimizer's group in stages 1 and 2, and a part of
one in stage 3. Each rank has one vector of the group's master weights, and one for each of its moments.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from relight._base.boxes import Box, Shape, boxes_of_range, row_major
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.pickles.tensors import View
from relight._source.stored_tensors import Piece, StoredTensor


class _Fragment(NamedTuple):
    """A run of a flattened parameter's elements, and where one rank has them."""

    rank: int
    position: int  # in the rank's vector
    start: int  # in the flattened parameter, as `stop` is
    stop: int


# Yields a parameter's fragments. They are worked out anew for each read, since there can be millions in all.
_Fragments = Callable[[], Iterator[_Fragment]]
# Makes each parameter of a flat group, by name, out of the ranks' vectors.
Join = Callable[[Sequence[View]], dict[str, StoredTensor]]


def as_vectors(values: Sequence[Any]) -> list[View] | None:
    """Returns the ranks' values if they are dense vectors of one dtype, and otherwise None."""
    vectors = [unwrapped(value) for value in values]
    for vector in vectors:
        is_plain = type(vector) is View and not (vector.strides or vector.negative or vector.conjugate)
        if not is_plain or len(vector.shape) != 1 or vector.dtype != vectors[0].dtype:
            return None
    return vectors


def join_cut_group(
    shapes: Mapping[str, Shape], paddings: Sequence[int], vectors: Sequence[View]
) -> dict[str, StoredTensor]:
    """Joins a group of stage 1 or 2: its parameters lie end to end, each with its padding, and that is cut in ranks."""
    lengths = [vector.shape[0] for vector in vectors]
    tensors: dict[str, StoredTensor] = {}
    offset = 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        if type(padding) is not int or padding < 0:
            raise ValueError(f"{name} has an impossible padding")
        count = math.prod(shape)
        tensors[name] = _JoinedTensor(shape, vectors, functools.partial(_cut_fragments, lengths, offset, count))
        offset += count + padding
    # The end is padded so that each rank gets a whole number of 4-byte words, which is fewer than 4 elements for each.
    if not offset <= sum(lengths) < offset + 4 * len(lengths):
        raise ValueError(f"its ranks hold {sum(lengths)} values for a group of parameters that has {offset}")
    return tensors


def join_dealt_group(shapes: Mapping[str, Shape], vectors: Sequence[View]) -> dict[str, StoredTensor]:
    """Joins a group of stage 3: each rank has an equal share of every parameter, and its shares lie end to end."""
    ranks = len(vectors)
    tensors: dict[str, StoredTensor] = {}
    offset = 0
    for name, shape in shapes.items():
        count = math.prod(shape)
        share = (count + ranks - 1) // ranks
        tensors[name] = _JoinedTensor(shape, vectors, functools.partial(_dealt_fragments, share, offset, count))
        offset += share
    for rank, vector in enumerate(vectors):
        if vector.shape != (offset,):
            raise ValueError(f"rank {rank} holds {vector.shape[0]} values for parameters of which it needs {offset}")
    return tensors


def _cut_fragments(lengths: Sequence[int], offset: int, count: int) -> Iterator[_Fragment]:
    rank_start = 0
    for rank, length in enumerate(lengths):
        start = max(offset, rank_start)
        stop = min(offset + count, rank_start + length)
        if start < stop:
            yield _Fragment(rank, start - rank_start, start - offset, stop - offset)
        rank_start += length


def _dealt_fragments(share: int, offset: int, count: int) -> Iterator[_Fragment]:
    for rank, start in enumerate(range(0, count, share or 1)):
        yield _Fragment(rank, offset, start, min(start + share, count))


class _JoinedTensor(StoredTensor):
    """A tensor whose flattened elements lie in runs in the vectors of several ranks."""

    def __init__(self, shape: Shape, vectors: Sequence[View], fragments: _Fragments) -> None:
        self.dtype = vectors[0].dtype
        self.shape = shape
        self._vectors = vectors
        self._fragments = fragments

    def boxes(self) -> Sequence[Box]:
        # The fragments start in the middle of rows, which is no way to cut it for another format.
        return (Box.whole(self.shape),)

    def pieces(self, box: Box) -> Sequence[Piece]:
        strides = row_major(self.shape)
        first = sum(start * stride for start, stride in zip(box.offset, strides, strict=True))
        last = first + sum((length - 1) * stride for length, stride in zip(box.size, strides, strict=True))
        pieces = []
        for fragment in self._fragments():
            # Asking a vector for its place has all of it checked, so those of the other ranks are left alone.
            if fragment.stop <= first or fragment.start > last:
                continue
            vector = self._vectors[fragment.rank]
            (whole,) = vector.pieces(Box.whole(vector.shape))
            offset = whole.offset + fragment.position * self.dtype.itemsize
            for part in boxes_of_range(self.shape, fragment.start, fragment.stop):
                pieces.append(Piece(part, whole.file, offset))
                offset += part.numel * self.dtype.itemsize
        return pieces
