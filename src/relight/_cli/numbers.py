"""Statistics of stored tensors, and of the differences between them, in bounded memory."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from relight._base.boxes import Box, slabs
from relight._cli.leaves import Tensor
from relight._source.source import SLAB, Source
from relight._source.stored_tensors import Request, StoredTensor

_CHUNK = 1 << 18  # elements to widen at once
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclasses.dataclass
class Stats:
    """The statistics of one tensor. `relight inspect --json` prints the fields under these names.

    `nan` and `inf` count elements. The rest are of the finite elements, and of magnitudes if those are complex.
    """

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float = 0.0
    nan: int = 0
    inf: int = 0


@dataclasses.dataclass
class Distance:
    """How far apart two tensors of one shape are. `relight diff --json` prints the fields under these names."""

    elements: int
    differing: int = 0
    max_abs: float | None = 0.0  # inf where only one side is finite; None for a dtype that has no arithmetic
    relative: float | None = 0.0  # the norm of the difference over that of the first tensor, if that isn't 0


def stats_of(source: Source, tensors: Sequence[Tensor]) -> list[Stats | None]:
    """Reads the tensors and returns the statistics of each, or None for one whose dtype has no arithmetic."""
    running = [_RunningStats() for _ in tensors]
    for index, (chunk,) in _chunks([source], [(tensor,) for tensor in tensors]):
        running[index].add(chunk)
    return [each.stats for each in running]


def distances(a: Source, b: Source, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Distance]:
    """Reads pairs of tensors of one shape, the first from `a` and the second from `b`, and measures each pair."""
    running = [_RunningDistance(math.prod(first.shape)) for first, _ in pairs]
    for index, (first, second) in _chunks([a, b], pairs):
        running[index].add(first, second)
    return [each.result() for each in running]


class _RunningStats:
    """Gathers the statistics of one tensor from its chunks."""

    def __init__(self) -> None:
        self.stats: Stats | None = Stats()
        self._count = 0  # of the finite elements so far

    def add(self, chunk: torch.Tensor) -> None:
        stats = self.stats
        values = _widened(chunk)
        if stats is None or values is None:
            self.stats = None
            return
        finite = values.isfinite()
        if not finite.all():
            nan = int(values.isnan().sum())
            stats.nan += nan
            stats.inf += len(values) - int(finite.sum()) - nan
            values = values[finite]
        if len(values) == 0:
            return
        if values.is_complex():
            values = values.abs()
        low, high = map(float, values.aminmax())
        stats.min = low if stats.min is None else min(stats.min, low)
        stats.max = high if stats.max is None else max(stats.max, high)
        self._count += len(values)
        mean = stats.mean or 0.0
        stats.mean = mean + (float(values.mean()) - mean) * (len(values) / self._count)
        stats.norm = math.hypot(stats.norm, float(values.norm()))


class _RunningDistance:
    """Gathers the distance between two tensors from their chunks.

    Elements of one dtype are equal if their bits are. Elements of two dtypes are equal if their values are.
    """

    def __init__(self, elements: int) -> None:
        self._distance = Distance(elements)
        self._first_norm = 0.0
        self._difference_norm = 0.0

    def add(self, first: torch.Tensor, second: torch.Tensor) -> None:
        distance = self._distance
        left = _widened(first)
        if left is not None:
            self._first_norm = math.hypot(self._first_norm, _finite_norm(left))
        same_dtype = first.dtype == second.dtype
        if same_dtype and torch.equal(_bits(first), _bits(second)):
            return
        right = _widened(second)
        if same_dtype:
            differs = (_bits(first) != _bits(second)).any(dim=1)
        elif left is not None and right is not None:
            differs = (left != right) & ~(left.isnan() & right.isnan())
        else:
            differs = torch.ones(len(first), dtype=torch.bool, device="cpu")
        count = int(differs.count_nonzero())
        distance.differing += count
        if left is None or right is None or distance.max_abs is None:
            distance.max_abs = None
        elif count:
            gaps = _gaps(left, right, differs)
            distance.max_abs = max(distance.max_abs, float(gaps.max()))
            self._difference_norm = math.hypot(self._difference_norm, float(gaps.norm()))

    def result(self) -> Distance:
        if not self._distance.differing:
            return self._distance
        relative = self._difference_norm / self._first_norm if self._first_norm else None
        return dataclasses.replace(self._distance, relative=relative)


def _gaps(left: torch.Tensor, right: torch.Tensor, differs: torch.Tensor) -> torch.Tensor:
    """Returns the absolute differences: 0 where the elements are the same, and inf where a NaN meets anything else."""
    gaps = (left - right).abs().nan_to_num_(nan=math.inf, posinf=math.inf)
    # Where both sides have the same NaN or infinity, this makes inf * 0, which is NaN again.
    gaps.mul_(differs)
    return gaps.nan_to_num_(nan=0.0, posinf=math.inf)


def _finite_norm(values: torch.Tensor) -> float:
    """Returns the norm of the finite elements. It picks them out, which is slow, only if it has to."""
    norm = float(values.norm())
    if math.isfinite(norm):
        return norm
    return float(values[values.isfinite()].norm())


def _bits(values: torch.Tensor) -> torch.Tensor:
    """Views a flat tensor's bits as integers, with a row for each element."""
    integers = _INTEGERS_BY_SIZE.get(values.itemsize, torch.int64)
    return values.view(integers).reshape(len(values), -1)


def _widened(values: torch.Tensor) -> torch.Tensor | None:
    """Converts to double precision, or returns None for a dtype that has no arithmetic."""
    try:
        return values.to(torch.complex128 if values.is_complex() else torch.float64)
    except RuntimeError:  # packed dtypes, such as two float4 in a byte
        return None


class _Pieces(NamedTuple):
    """The same elements of each tensor in a group."""

    group: int  # the position of the group
    tensors: Sequence[torch.Tensor]


def _chunks(sources: Sequence[Source], groups: Sequence[Sequence[Tensor]]) -> Iterator[_Pieces]:
    """Reads groups of tensors, and yields them in flat chunks. A group has a tensor of one shape from each source.

    It holds about `SLAB` bytes at a time. Unlike `Source.stream`, it asks for many small tensors at once, since each
    would otherwise read a whole block of its file.
    """
    requests: list[list[Request]] = [[] for _ in sources]
    waiting: list[_Pieces] = []

    def read_waiting() -> Iterator[_Pieces]:
        for source, pending in zip(sources, requests, strict=True):
            source.fill(pending)
            pending.clear()
        for index, buffers in waiting:
            splits = [buffer.reshape(-1).split(_CHUNK) for buffer in buffers]
            for chunks in zip(*splits, strict=True):
                yield _Pieces(index, chunks)
        waiting.clear()

    held = 0
    for index, group in enumerate(groups):
        itemsize = sum(tensor.dtype.itemsize for tensor in group)
        for slab in slabs(Box.whole(group[0].shape), SLAB // itemsize):
            size = slab.numel * itemsize
            if held + size > SLAB:
                yield from read_waiting()
                held = 0
            held += size
            sides = zip(group, requests, strict=True)
            waiting.append(_Pieces(index, [_request(tensor, slab, pending) for tensor, pending in sides]))
    yield from read_waiting()
    for source in sources:
        source.finish()


def _request(tensor: Tensor, slab: Box, requests: list[Request]) -> torch.Tensor:
    """Returns a buffer that holds the slab of `tensor` once `requests`, to which this may add one, are filled."""
    buffer = torch.empty(slab.size, dtype=tensor.dtype, device="cpu")
    if isinstance(tensor, StoredTensor):
        requests.append(Request(tensor, slab, buffer))
    else:
        buffer.copy_(tensor[slab.slices()])
    return buffer
