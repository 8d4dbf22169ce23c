"""Reads the many small records of a file in few requests."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from relight._base.errors import CheckpointNotFoundError
from relight._base.parallel import run_each
from relight._foreign.limits import damaged
from relight._source.stored_tensors import DataFile
from relight._storage import FileReader

R = TypeVar("R")

NEARBY = 64 << 10  # A gap of up to this many bytes costs less to read through than to skip.
_MARGIN = 8 << 10  # bytes that are fetched on each side of a read, since the next one is usually close by


class ByteSpan(NamedTuple):
    offset: int
    size: int


def reopen(file: DataFile) -> FileReader:
    """Opens a file again, and raises if its size has changed since its metadata was read."""
    reader = file.folder.reader(file.name)
    if reader.size == file.size:
        return reader
    reader.close()
    if reader.size < file.size:
        raise damaged(file.path, f"it has been cut short, from {file.size} bytes to {reader.size}")
    raise CheckpointNotFoundError(f"{file.path} was replaced while it was being read. Open it again.")


class BufferedFile:
    """Reads from an open file, and keeps the bytes around its last request. Only one thread may use it."""

    def __init__(self, reader: FileReader) -> None:
        self._reader = reader
        self._start = 0  # where in the file `_buffer` starts
        self._buffer = b""

    def read(self, offset: int, size: int) -> bytes:
        """Returns exactly `size` bytes, or raises ValueError if the file doesn't have them."""
        stop = offset + size
        if offset < 0 or stop > self._reader.size:
            raise ValueError(f"it is cut short, before byte {stop}")
        is_buffered = self._start <= offset and stop <= self._start + len(self._buffer)
        if not is_buffered:
            self._start = max(0, offset - _MARGIN)
            self._buffer = self._reader.read(self._start, size + 2 * _MARGIN)
        data = self._buffer[offset - self._start : stop - self._start]
        if len(data) < size:
            raise ValueError("it was cut short while it was being read")
        return data


def visit_spans(
    file: DataFile, reader: FileReader, spans: Sequence[ByteSpan], work: Callable[[BufferedFile, int], R]
) -> list[R]:
    """Calls `work(source, index)` for each span, and returns the results in the order of `spans`.

    `source` has already fetched `spans[index]`, and can read the rest of the file too. Spans that lie close together
    share one request, and `work` is called from several threads at once.
    """
    results: dict[int, R] = {}

    def visit(group: list[int], thread: int) -> None:
        start = spans[group[0]].offset
        stop = max(spans[index].offset + spans[index].size for index in group)
        source = BufferedFile(reader)
        source.read(start, stop - start)
        for index in group:
            results[index] = work(source, index)

    run_each(visit, _group_nearby(spans, file.folder.read_size), file.folder.threads)
    return [results[index] for index in range(len(spans))]


def _group_nearby(spans: Sequence[ByteSpan], read_size: int) -> list[list[int]]:
    """Sorts the indexes of `spans` by offset, and cuts them into groups that one request each can fetch."""
    groups: list[list[int]] = []
    group_start = group_stop = 0
    for index in sorted(range(len(spans)), key=spans.__getitem__):
        offset, size = spans[index]
        is_far = offset > group_stop + NEARBY
        would_overflow = offset + size > group_start + read_size
        if not groups or is_far or would_overflow:
            groups.append([])
            group_start = offset
        groups[-1].append(index)
        group_stop = offset + size
    return groups
