"""Statistics of stored tensors, and of the differences between them, in bounded memory."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch

from relight._base.boxes import Box, slabs
from relight._cli.leaves import Tensor
from relight._source.source import SLAB, Source
from relight._source.stored_tensors import Request, StoredTensor

_CHUNK = 1 << 18  # elements to widen at once
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclasses.dataclass
class Stats:
    """All but the counts are of the finite values. For complex numbers they are of the magnitudes."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float = 0.0
    nan: int = 0
    inf: int = 0


@dataclasses.dataclass
class Distance:
    elements: int
    differing: int = 0
    max_abs: float | None = 0.0  # inf where only one side is finite; None for a dtype that has no arithmetic
    relative: float | None = 0.0  # the norm of the difference over that of the first tensor, if that isn't 0


def stats_of(source: Source, tensors: Sequence[Tensor]) -> list[Stats | None]:
    """None for a dtype that has no arithmetic."""
    found: list[Stats | None] = [Stats() for _ in tensors]
    counts = [0] * len(tensors)
    for n, (chunk,) in _chunks([source], [(tensor,) for tensor in tensors]):
        if (stats := found[n]) is None or (values := _widened(chunk)) is None:
            found[n] = None
            continue
        if not (finite := values.isfinite()).all():
            nan = int(values.isnan().sum())
            stats.nan, stats.inf = stats.nan + nan, stats.inf + len(values) - int(finite.sum()) - nan
            values = values[finite]
        if len(values):
            values = values.abs() if values.is_complex() else values
            low, high = map(float, values.aminmax())
            stats.min = low if stats.min is None else min(stats.min, low)
            stats.max = high if stats.max is None else max(stats.max, high)
            counts[n] += len(values)
            mean = stats.mean or 0.0
            stats.mean = mean + (float(values.mean()) - mean) * (len(values) / counts[n])
            stats.norm = math.hypot(stats.norm, float(values.norm()))
    return found


def distances(a: Source, b: Source, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Distance]:
    """Between tensors of one shape. Where the dtype is the same, it is the bits that have to be."""
    found = [Distance(math.prod(x.shape)) for x, _ in pairs]
    norms = [(0.0, 0.0)] * len(pairs)  # of the first tensor, and of the difference
    for n, (x, y) in _chunks([a, b], pairs):
        distance, (base, apart) = found[n], norms[n]
        left = _widened(x)
        if left is not None:
            norms[n] = (base := math.hypot(base, _finite_norm(left))), apart
        if x.dtype == y.dtype and torch.equal(_bits(x), _bits(y)):
            continue
        right = _widened(y)
        if x.dtype == y.dtype:
            differs = (_bits(x) != _bits(y)).any(dim=1)
        elif left is not None and right is not None:
            differs = (left != right) & ~(left.isnan() & right.isnan())
        else:
            differs = torch.ones(len(x), dtype=torch.bool, device="cpu")
        count = int(differs.count_nonzero())
        distance.differing += count
        if left is None or right is None or distance.max_abs is None:
            distance.max_abs = None
        elif count:
            gaps = (left - right).abs().nan_to_num_(math.inf, math.inf).mul_(differs).nan_to_num_(0.0, math.inf)
            distance.max_abs = max(distance.max_abs, float(gaps.max()))
            norms[n] = base, math.hypot(apart, float(gaps.norm()))
    for distance, (base, apart) in zip(found, norms, strict=True):
        if distance.differing:
            distance.relative = apart / base if base else None
    return found


def _finite_norm(values: torch.Tensor) -> float:
    norm = float(values.norm())
    return norm if math.isfinite(norm) else float(values[values.isfinite()].norm())


def _bits(values: torch.Tensor) -> torch.Tensor:
    """A row of integers for each element."""
    return values.view(_BITS.get(values.itemsize, torch.int64)).reshape(len(values), -1)


def _widened(values: torch.Tensor) -> torch.Tensor | None:
    try:
        return values.to(torch.complex128 if values.is_complex() else torch.float64)
    except RuntimeError:  # packed dtypes, such as two float4 in a byte
        return None


def _chunks(
    sources: Sequence[Source], groups: Sequence[Sequence[Tensor]]
) -> Iterator[tuple[int, Sequence[torch.Tensor]]]:
    """The same flat run of elements from each tensor of a group, with the group's number.

    Not `Source.stream`: small tensors are asked for together here, or each would read a whole block of its file.
    """
    requests: list[list[Request]] = [[] for _ in sources]
    waiting: list[tuple[int, list[torch.Tensor]]] = []

    def read() -> Iterator[tuple[int, Sequence[torch.Tensor]]]:
        for source, own in zip(sources, requests, strict=True):
            source.fill(own)
            own.clear()
        for n, parts in waiting:
            yield from ((n, run) for run in zip(*(part.reshape(-1).split(_CHUNK) for part in parts), strict=True))
        waiting.clear()

    held = 0
    for n, group in enumerate(groups):
        itemsize = sum(tensor.dtype.itemsize for tensor in group)
        for slab in slabs(Box.whole(group[0].shape), SLAB // itemsize):
            if held + slab.numel * itemsize > SLAB:
                yield from read()
                held = 0
            held += slab.numel * itemsize
            waiting.append((n, [_part(tensor, slab, own) for tensor, own in zip(group, requests, strict=True)]))
    yield from read()
    for source in sources:
        source.finish()


def _part(tensor: Tensor, slab: Box, requests: list[Request]) -> torch.Tensor:
    part = torch.empty(slab.size, dtype=tensor.dtype, device="cpu")
    if isinstance(tensor, StoredTensor):
        requests.append(Request(tensor, slab, part))
        return part
    return part.copy_(tensor[slab.slices()])
