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
from relight._source.derived_tensors import fill_derived
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._storage import FileWriter

TENSOR_ALIGNMENT = 64  # Every format starts a tensor at a multiple of its element's size, so no window cuts one.
_WINDOW = 16 << 20  # the bytes of the file that a thread handles at a time
_THREADS = 3  # so that reading, hashing and writing overlap


@dataclasses.dataclass(eq=False, slots=True)
class Summed:
    """A tensor whose CRC-32 is worked out as it is written. `crc` is final once its last byte has passed."""

    tensor: StoredTensor
    crc: int = 0


class Late(NamedTuple):
    """Bytes of a known size that can be made only once everything before them has passed, since they hold a CRC."""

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
    """Writes a file, reading its tensors from `source`, and finishes it only if they pass the source's checks.

    Threads read and write their windows in any order. A CRC has to be summed from front to back, so they take turns
    at that: only the thread whose turn it is touches a `Summed` or makes a `Late`.
    """
    starts = list(itertools.accumulate(map(size_of, segments), initial=0))
    size = starts[-1]
    windows = range(0, size, _WINDOW)
    buffers = [allocate(min(size, _WINDOW)) for _ in windows[:_THREADS]]
    summed = {start: threading.Event() for start in windows}

    def write_window(start: int, thread: int) -> None:
        buffer = buffers[thread][: min(_WINDOW, size - start)]
        try:
            cuts = _cuts(segments, starts, start, buffer)
            _read_tensors(cuts, source)
            if start > 0:
                summed[start - _WINDOW].wait()
            _complete(cuts)
        finally:  # Even after a failure, the next window must not wait for ever.
            summed[start].set()
        writer.write(start, buffer)

    run_each(write_window, windows, _THREADS)
    source.finish()
    writer.finish()


class _Cut(NamedTuple):
    """The part of a segment that lies in one window."""

    segment: Segment
    offset: int  # where the part begins in the segment
    into: memoryview  # its place in the window's buffer


def _cuts(segments: Sequence[Segment], starts: Sequence[int], window_start: int, buffer: memoryview) -> list[_Cut]:
    """Divides a window's buffer among the segments in it. `starts` has each one's offset, and then the file's size."""
    window_stop = window_start + len(buffer)
    first = bisect.bisect_right(starts, window_start) - 1
    cuts = []
    for index in range(first, bisect.bisect_left(starts, window_stop)):
        start = max(starts[index], window_start)
        stop = min(starts[index + 1], window_stop)
        if start < stop:
            into = buffer[start - window_start : stop - window_start]
            cuts.append(_Cut(segments[index], start - starts[index], into))
    return cuts


def _read_tensors(cuts: Sequence[_Cut], source: Source) -> None:
    requests = []
    for segment, offset, into in cuts:
        if isinstance(segment, Summed):
            requests += copy_range(segment.tensor, offset, into)
        elif not isinstance(segment, bytes | Late):
            requests += copy_range(segment, offset, into)
    fill_derived(requests, source.fill)


def _complete(cuts: Sequence[_Cut]) -> None:
    """Adds the tensors that were read to their CRCs, and fills in the bytes between them, one window after another."""
    for segment, offset, into in cuts:
        if isinstance(segment, Summed):
            so_far = segment.crc if offset else 0  # An earlier try at the file may have left a sum.
            segment.crc = zlib.crc32(into, so_far)
        elif isinstance(segment, bytes | Late):
            data = segment.make() if isinstance(segment, Late) else segment
            into[:] = data[offset : offset + len(into)]
