"""Boxes: the rectangular parts of a tensor that ranks hold and files store."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor. Rows 2 to 4 of a tensor with 8 columns are `Box((2, 0), (3, 8))`.

    Attributes:
        offset: The index of the box's first element, for each dimension of the tensor.
        size: The box's length along each dimension.
    """

    offset: Shape
    size: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        """Returns the box that covers all of a tensor of this shape."""
        return _whole(tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: "Box") -> "Box | None":
        """Returns the box of the elements that both boxes hold, or None if there are none."""
        offset = []
        size = []
        for own_start, own_length, other_start, other_length in zip(
            self.offset, self.size, other.offset, other.size, strict=True
        ):
            start = max(own_start, other_start)
            stop = min(own_start + own_length, other_start + other_length)
            if start >= stop:
                return None
            offset.append(start)
            size.append(stop - start)
        return Box(tuple(offset), tuple(size))

    def slices(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """Returns the index that picks this box out of a tensor which holds the box `within`, or else everything."""
        origin = within.offset if within else (0,) * len(self.offset)
        return tuple(
            slice(start - base, start - base + length)
            for start, length, base in zip(self.offset, self.size, origin, strict=True)
        )

    def shifted(self, by: Sequence[int]) -> "Box":
        offset = tuple(start + shift for start, shift in zip(self.offset, by, strict=True))
        return Box(offset, self.size)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the box lies inside a tensor of this shape. It assumes nothing, since a box may come from a file."""
        if not len(self.offset) == len(self.size) == len(shape):
            return False
        return all(
            start >= 0 and length >= 0 and start + length <= limit
            for start, length, limit in zip(self.offset, self.size, shape, strict=True)
        )


# This is cached because a model has thousands of tensors, but few shapes.
@functools.lru_cache(maxsize=1024)
def _whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def row_major(shape: Sequence[int]) -> Shape:
    """Returns the strides, in elements, of a contiguous tensor of this shape."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yields the boxes that hold `tensor.flatten()[start:stop]`, in order. Each of them is contiguous in memory.

    In a matrix, these are at most the end of one row, some whole rows, and the beginning of another.
    """
    if not shape and start < stop:
        yield Box((), ())
        return
    strides = row_major(shape)
    while start < stop:
        remaining = stop - start
        # Find the outermost dimension along which at least one whole slice can be taken from here.
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and stride <= remaining)
        offset = tuple(start // stride % length for stride, length in zip(strides, shape, strict=True))
        slice_count = min(remaining // strides[dim], shape[dim] - offset[dim])
        yield Box(offset, (1,) * dim + (slice_count,) + shape[dim + 1 :])
        start += slice_count * strides[dim]


def slabs(box: Box, limit: int) -> Iterator[Box]:
    """Cuts `box` into boxes of at most `limit` elements, and yields them in row-major order."""
    if not box.numel:
        return
    # Cutting between whole rows, or whole planes if they fit, gives the fewest boxes.
    unit = next((stride for stride in row_major(box.size) if stride <= limit), 1)
    step = limit // unit * unit
    for start in range(0, box.numel, step):
        stop = min(start + step, box.numel)
        for part in boxes_of_range(box.size, start, stop):
            yield part.shifted(box.offset)


def tiles(parts: Sequence[Box], box: Box) -> bool:
    """Whether `parts`, each of which lies inside `box`, hold every element of it exactly once."""
    if sum(part.numel for part in parts) != box.numel:
        return False
    # The volume is right, so it is enough that no two parts overlap.
    return len(parts) < 2 or not _any_overlap(parts, len(box.size))


def _any_overlap(parts: Sequence[Box], ndim: int) -> bool:
    """Sweeps along the most finely cut dimension, so that each part is compared only with those beside it."""

    def count_cuts(dim: int) -> int:
        return len({part.offset[dim] for part in parts})

    dim = max(range(ndim), key=count_cuts, default=0)
    nonempty = [part for part in parts if part.numel]
    nonempty.sort(key=lambda part: part.offset[dim : dim + 1])  # A slice, because a scalar has no dimension.
    still_open: list[Box] = []
    for part in nonempty:
        still_open = [other for other in still_open if other.offset[dim] + other.size[dim] > part.offset[dim]]
        if any(part.overlap(other) for other in still_open):
            return True
        still_open.append(part)
    return False
