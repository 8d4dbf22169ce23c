"""A file as a list of segments, and writing one through a few windows of memory."""

import bisect
import dataclasses
import itertools
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from relight._base.memory import allocate
from relight._base.parallel import run_each
from relight._source.byte_ranges import copy_range
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._storage import FileWriter

TENSOR_ALIGNMENT = 64  # tensors start at a multiple of their element's size at least, so no window cuts an element
_WINDOW = 16 << 20
_THREADS = 3  # so that reading, hashing and writing overlap


@dataclasses.dataclass(eq=False, slots=True)
class Summed:
    """A tensor whose CRC-32 is worked out as it passes."""

    tensor: StoredTensor
    crc: int = 0


class Late(NamedTuple):
    """Bytes that can be made only once everything before them has passed."""

    size: int
    make: Callable[[], bytes]


Segment = bytes | StoredTensor | Summed | Late


def size_of(segment: Segment) -> int:
    if isinstance(segment, bytes):
        return len(segment)
    if isinstance(segment, Late):
        return segment.size
    return segment.tensor.nbytes if isinstance(segment, Summed) else segment.nbytes


def total_size(segments: Sequence[Segment]) -> int:
    return sum(map(size_of, segments))


def write_segments(segments: Sequence[Segment], source: Source, writer: FileWriter) -> None:
    """Finishes the file only if all that was read for it has passed the source's checks."""
    starts = list(itertools.accumulate(map(size_of, segments), initial=0))
    size = starts[-1]
    windows = range(0, size, _WINDOW)
    buffers = [allocate(min(size, _WINDOW)) for _ in windows[:_THREADS]]
    summed = {start: threading.Event() for start in windows}

    def write(start: int, thread: int) -> None:
        stop = min(start + _WINDOW, size)
        buffer, cuts = buffers[thread][: stop - start], []
        try:
            for number in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
                first, last = max(starts[number], start), min(starts[number + 1], stop)
                if first < last:
                    cuts.append(_Cut(segments[number], first - starts[number], buffer[first - start : last - start]))
            _read_tensors(cuts, source)
            if start:
                summed[start - _WINDOW].wait()
            _complete(cuts)
        finally:
            summed[start].set()
        writer.write(start, buffer)

    run_each(write, windows, _THREADS)
    source.finish()
    writer.finish()


class _Cut(NamedTuple):
    """The part of a segment that lies in one window."""

    segment: Segment
    offset: int
    into: memoryview


def _read_tensors(cuts: Sequence[_Cut], source: Source) -> None:
    requests = []
    for segment, offset, into in cuts:
        if not isinstance(segment, bytes | Late):
            requests += copy_range(segment.tensor if isinstance(segment, Summed) else segment, offset, into)
    source.fill(requests)


def _complete(cuts: Sequence[_Cut]) -> None:
    for segment, offset, into in cuts:
        if isinstance(segment, Summed):
            segment.crc = zlib.crc32(into, segment.crc)
        elif isinstance(segment, bytes | Late):
            data = segment.make() if isinstance(segment, Late) else segment
            into[:] = data[offset : offset + len(into)]
