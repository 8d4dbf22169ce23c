"""Reads the many small records of a file in few requests."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from relight._base.errors import CheckpointNotFoundError
from relight._base.parallel import run_each
from relight._foreign.limits import damaged
from relight._source.stored_tensors import DataFile
from relight._storage import FileReader

R = TypeVar("R")

NEARBY = 64 << 10  # bytes that cost less to read through than to skip
_MARGIN = 8 << 10


def reopen(file: DataFile) -> FileReader:
    """Opens a file again, and makes sure that it could still be the one whose layout we know."""
    reader = file.folder.reader(file.name)
    if reader.size == file.size:
        return reader
    reader.close()
    if reader.size < file.size:
        raise damaged(file.path, f"it has been cut short, from {file.size} bytes to {reader.size}")
    raise CheckpointNotFoundError(f"{file.path} was replaced while it was being read. Open it again.")


class Buffered:
    """Keeps the bytes around its last read. For one thread."""

    def __init__(self, reader: FileReader) -> None:
        self.reader = reader
        self._start, self._data = 0, b""

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self.reader.size:
            raise ValueError(f"it is cut short, before byte {offset + size}")
        if not self._start <= offset <= self._start + len(self._data) - size:
            self._start = max(0, offset - _MARGIN)
            self._data = self.reader.read(self._start, size + 2 * _MARGIN)
        data = self._data[offset - self._start : offset - self._start + size]
        if len(data) < size:
            raise ValueError("it was cut short while it was being read")
        return data


def visit_spans(
    file: DataFile, reader: FileReader, spans: Sequence[tuple[int, int]], work: Callable[[Buffered, int], R]
) -> list[R]:
    """Calls `work(bytes, index)` for each (offset, size), in parallel, with that span already fetched."""
    runs: list[list[int]] = []
    start = stop = 0
    for index in sorted(range(len(spans)), key=spans.__getitem__):
        offset, size = spans[index]
        if not runs or offset > stop + NEARBY or offset + size > start + file.folder.read_size:
            runs.append([])
            start = offset
        runs[-1].append(index)
        stop = offset + size
    results: dict[int, R] = {}

    def visit(run: list[int], thread: int) -> None:
        buffered, first = Buffered(reader), spans[run[0]][0]
        buffered.read(first, max(sum(spans[index]) for index in run) - first)
        for index in run:
            results[index] = work(buffered, index)

    run_each(visit, runs, file.folder.threads)
    return [results[index] for index in range(len(spans))]
