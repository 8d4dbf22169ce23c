"""Tensors that a recipe makes of stored ones, and how to read a box of one.

A request for a box is passed down the recipe, and becomes requests for boxes of the stored tensors, with views of the
same target. Where no view will do, the values pass through a buffer, a slab at a time.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from relight._base.boxes import Box, Shape, boxes_of_range, row_major, slabs
from relight._source import recipes
from relight._source.recipes import Cast, Cat, Clone, Given, Narrow, Permute, Recipe, Reshape, Stored, Zeros
from relight._source.stored_tensors import Piece, Request, StoredTensor
from relight._torch import dtypes

_BUFFER = 16 << 20  # The most bytes in one buffer. Reading starts once the buffers that wait hold as many.
_MOST_REQUESTS = 1 << 14  # How many requests may wait.
_SHORT_ROW = 64 << 10  # Reading the whole of a row with this many bytes is quicker than asking for a part of it.

Inputs = Mapping[str, StoredTensor]


class DerivedTensor(StoredTensor):
    """What `recipe` makes of `inputs`, which has a tensor for each of its keys. Only `fill_derived` can read it."""

    def __init__(self, recipe: Recipe, inputs: Inputs) -> None:
        self.recipe = recipe
        self.inputs = {key: inputs[key] for key in recipes.keys_in(recipe)}
        self.dtype = dtypes.BY_NAME[recipe.dtype]
        self.shape = recipe.shape
        self.device = next((tensor.device for tensor in self.inputs.values()), "cpu")

    def boxes(self) -> Sequence[Box]:
        return [Box.whole(self.shape)]

    def pieces(self, box: Box) -> Sequence[Piece]:
        return ()  # It lies in no file.


def original_part(stored: StoredTensor, box: Box) -> tuple[StoredTensor, Box] | None:
    """The box of a tensor in a file that `box` is a plain copy of, or None if more has been done to it."""
    while isinstance(stored, DerivedTensor):
        recipe = stored.recipe
        if isinstance(recipe, Narrow):
            box = box.shifted(recipe.offset)
            recipe = recipe.of
        key = recipes.copied_key(recipe)
        if key is None:
            return None
        stored = stored.inputs[key]
    return stored, box


def fill_derived(requests: Sequence[Request], fill: Callable[[Sequence[Request]], None]) -> None:
    """Fills requests for tensors of any kind, given the `fill` of the source that has the stored ones."""
    reader = _Reader(fill, [request for request in requests if not isinstance(request.stored, DerivedTensor)])
    for stored, box, target in requests:
        if not isinstance(stored, DerivedTensor):
            continue
        if target.device.type == "xla":  # XLA compiles a program for each view that is written to.
            on_host = torch.empty(box.size, dtype=target.dtype, device="cpu")
            reader.read(stored.recipe, stored.inputs, box, on_host)
            reader.copy_later(on_host, target)
        else:
            reader.read(stored.recipe, stored.inputs, box, target.detach())
    reader.flush()


class _Reader:
    """Gathers the requests of one fill, and the copies out of buffers that have to follow them."""

    def __init__(self, fill: Callable[[Sequence[Request]], None], requests: list[Request]) -> None:
        self._fill = fill
        self._requests = requests
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._buffered_bytes = 0

    def read(self, recipe: Recipe, inputs: Inputs, box: Box, target: torch.Tensor) -> None:
        """Sees to it that `target` holds `box` of the recipe's tensor after the next `flush`."""
        if not box.numel:
            return
        match recipe:
            case Stored() if isinstance(stored := inputs[recipe.key], DerivedTensor):
                self.read(stored.recipe, stored.inputs, box, target)
            case Stored():
                self._requests.append(Request(inputs[recipe.key], box, target))
                if len(self._requests) >= _MOST_REQUESTS:
                    self.flush()
            case Zeros():
                _copy_into(torch.zeros((), dtype=target.dtype, device="cpu"), target)
            case Given():
                _copy_into(recipe.values.copy[box.slices()], target)
            case Clone():
                self.read(recipe.of, inputs, box, target)
            case Narrow():
                self.read(recipe.of, inputs, box.shifted(recipe.offset), target)
            case Permute():
                back = sorted(range(len(recipe.dims)), key=recipe.dims.__getitem__)
                before = Box(tuple(box.offset[dim] for dim in back), tuple(box.size[dim] for dim in back))
                self.read(recipe.of, inputs, before, target.permute(back))
            case Cast() if target.dtype == dtypes.BY_NAME[recipe.dtype]:
                self.read(recipe.of, inputs, box, target)
            case Cast():  # The values are rounded to the recipe's dtype first, and then to the target's.
                for slab, buffer in self._buffers(recipe, box, box, target):
                    self.read(recipe.of, inputs, slab, buffer)
            case Cat():
                self._read_cat(recipe, inputs, box, target)
            case Reshape():
                self._read_reshape(recipe, inputs, box, target)

    def copy_later(self, buffer: torch.Tensor, target: torch.Tensor) -> None:
        """Copies a buffer to its target once the reads that have been asked for are done."""
        self._copies.append((buffer, target))
        self._buffered_bytes += buffer.untyped_storage().nbytes()
        if self._buffered_bytes >= _BUFFER:
            self.flush()

    def flush(self) -> None:
        if self._requests:
            self._fill(self._requests)
        for buffer, target in self._copies:
            _copy_into(buffer, target)
        self._requests = []
        self._copies = []
        self._buffered_bytes = 0

    def _buffers(
        self, recipe: Recipe, around: Box, box: Box, target: torch.Tensor
    ) -> Iterator[tuple[Box, torch.Tensor]]:
        """Yields the slabs of `around`, each with a buffer to read it into. What lies in `box` goes on to `target`."""
        dtype = dtypes.BY_NAME[recipe.dtype]
        for slab in slabs(around, _BUFFER // dtype.itemsize):
            part = slab.overlap(box)
            if part is not None:
                buffer = torch.empty(slab.size, dtype=dtype, device="cpu")
                yield slab, buffer
                self.copy_later(buffer[part.slices(slab)], target[part.slices(box)])

    def _read_cat(self, recipe: Cat, inputs: Inputs, box: Box, target: torch.Tensor) -> None:
        dim = recipe.dim
        part_start = 0
        for part in recipe.parts:
            start = max(box.offset[dim], part_start)
            stop = min(box.offset[dim] + box.size[dim], part_start + part.shape[dim])
            if start < stop:
                offset = recipes.with_length(box.offset, dim, start - part_start)
                view = target.narrow(dim, start - box.offset[dim], stop - start)
                self.read(part, inputs, Box(offset, tuple(view.shape)), view)
            part_start += part.shape[dim]

    def _read_reshape(self, recipe: Reshape, inputs: Inputs, box: Box, target: torch.Tensor) -> None:
        groups = _dimension_groups(recipe.shape, recipe.of.shape)
        widened = _with_short_rows_whole(recipe, groups, box)
        if widened == box and _can_merge(target, groups):
            self._read_stretches(recipe, inputs, groups, box, target)
            return
        for slab, buffer in self._buffers(recipe, widened, box, target):
            self._read_stretches(recipe, inputs, groups, slab, buffer)

    def _read_stretches(
        self, recipe: Reshape, inputs: Inputs, groups: list["_Group"], box: Box, target: torch.Tensor
    ) -> None:
        merged = target.view([math.prod(box.size[group.after]) for group in groups])
        for stretches in itertools.product(*(_stretches(recipe, group, box) for group in groups)):
            offset = tuple(start for stretch in stretches for start in stretch.before.offset)
            size = tuple(length for stretch in stretches for length in stretch.before.size)
            view = merged[tuple(stretch.in_target for stretch in stretches)].view(size)
            self.read(recipe.of, inputs, Box(offset, size), view)


class _Group(NamedTuple):
    """Neighbouring dimensions that a reshape splits or merges, independently of the others."""

    after: slice
    before: slice


class _Stretch(NamedTuple):
    """Elements of a group that follow each other both before and after a reshape."""

    before: Box
    in_target: slice  # Where they go, once the group's dimensions are merged into one.


def _dimension_groups(after: Shape, before: Shape) -> list[_Group]:
    """Divides the dimensions of two shapes wherever both have the same number of elements on each side."""
    cuts_after = {math.prod(after[:dim]): dim for dim in range(len(after) + 1)}
    cuts_before = {math.prod(before[:dim]): dim for dim in range(len(before) + 1)}
    inner = [(dim, cuts_before[count]) for count, dim in cuts_after.items() if count in cuts_before][1:-1]
    cuts = [(0, 0), *inner, (len(after), len(before))]
    return [_Group(slice(start[0], stop[0]), slice(start[1], stop[1])) for start, stop in itertools.pairwise(cuts)]


def _with_short_rows_whole(recipe: Reshape, groups: list[_Group], box: Box) -> Box:
    """Widens a box that would otherwise be very many short stretches, as one column of a matrix is."""
    offset = list(box.offset)
    size = list(box.size)
    itemsize = dtypes.BY_NAME[recipe.dtype].itemsize
    for group in groups:
        for dim in range(group.after.start, group.after.stop):
            has_many_rows = math.prod(box.size[group.after.start : dim]) > 1
            if has_many_rows and math.prod(recipe.shape[dim:]) * itemsize <= _SHORT_ROW:
                offset[dim] = 0
                size[dim] = recipe.shape[dim]
    return Box(tuple(offset), tuple(size))


def _can_merge(target: torch.Tensor, groups: list[_Group]) -> bool:
    """Whether the strides of `target` allow a view with one dimension for each group."""
    for group in groups:
        dims = zip(target.shape[group.after], target.stride()[group.after], strict=True)
        long_dims = [(length, stride) for length, stride in dims if length > 1]
        for (_, outer_stride), (length, stride) in itertools.pairwise(long_dims):
            if outer_stride != length * stride:
                return False
    return True


def _stretches(recipe: Reshape, group: _Group, box: Box) -> list[_Stretch]:
    """The boxes, in the group's dimensions before the reshape, that hold the elements of `box` in their order."""
    shape = recipe.shape[group.after]
    offset = box.offset[group.after]
    size = box.size[group.after]
    strides = row_major(shape)
    # Elements follow each other from the last dimension of which the box has only a part.
    last_partial = max((dim for dim in range(len(shape)) if size[dim] != shape[dim]), default=0)
    length = math.prod(size[last_partial:])
    first = sum(start * stride for start, stride in zip(offset, strides, strict=True))
    stretches = []
    done = 0
    for index in itertools.product(*map(range, size[:last_partial])):
        start = first + sum(at * stride for at, stride in zip(index, strides, strict=False))
        for before in boxes_of_range(recipe.of.shape[group.before], start, start + length):
            stretches.append(_Stretch(before, slice(done, done + before.numel)))
            done += before.numel
    return stretches


def _copy_into(values: torch.Tensor, target: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(values)
