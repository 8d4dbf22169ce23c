"""Turns requests for boxes into merged, aligned reads, and runs them through a few reused buffers."""

import collections
import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from relight._base import progress
from relight._base.boxes import Box, Shape, row_major, tiles
from relight._base.errors import CorruptCheckpointError
from relight._base.memory import address_of, allocate, round_up
from relight._base.parallel import run_each
from relight._source.stored_tensors import DataFile, Piece, Request, StoredTensor
from relight._storage import FileReader
from relight._torch.devices import is_raw, synchronize

_OPEN_FILES = 64
_BUFFERS = 128 << 20


class _Copy(NamedTuple):
    """Bytes `start` to `stop` of a file, all in one window, and where they go."""

    start: int
    stop: int
    target: "int | Callable[[memoryview], None]"  # an address, or a function that places them


class _Read(NamedTuple):
    file: DataFile
    start: int
    stop: int
    copies: list[_Copy]


def read_requests(requests: Sequence[Request]) -> set[DataFile]:
    """Fills every target, and returns the files that were read."""
    files = _read_in_place([request for request in requests if request.target.device.type != "xla"])
    # XLA compiles a program for each slice that is written to, so its tensors are put together on the host.
    batch: list[Request] = []
    size = 0
    for request in (request for request in requests if request.target.device.type == "xla"):
        if size >= _BUFFERS:
            files |= _read_through_host(batch)
            batch, size = [], 0
        batch.append(request)
        size += request.target.nbytes
    return files | _read_through_host(batch) if batch else files


def _read_through_host(requests: Sequence[Request]) -> set[DataFile]:
    staged = [torch.empty(target.shape, dtype=target.dtype, device="cpu") for _, _, target in requests]
    files = _read_in_place(
        [Request(stored, box, host) for (stored, box, _), host in zip(requests, staged, strict=True)]
    )
    with torch.no_grad():
        for request, host in zip(requests, staged, strict=True):
            request.target.copy_(host)
    synchronize({request.target.device for request in requests})
    return files


def _read_in_place(requests: Sequence[Request]) -> set[DataFile]:
    copies: dict[DataFile, list[_Copy]] = collections.defaultdict(list)
    for stored, box, target in requests:
        if not target.numel():
            continue
        pieces = stored.pieces(box)
        if len(pieces) == 1 and pieces[0].box == box:
            copies[pieces[0].file] += _copies(stored, pieces[0], box, target)
        else:
            for piece, part in _cover(stored, pieces, box):
                copies[piece.file] += _copies(stored, piece, part, target[part.slices(box)])
    devices = {request.target.device for request in requests}
    synchronize(devices)  # the targets may still be in use on a stream that the reading threads don't share
    files = list(copies)
    for first in range(0, len(files), _OPEN_FILES):
        _run([read for file in files[first : first + _OPEN_FILES] for read in _reads(file, copies[file])])
    synchronize(devices)
    return set(files)


def _cover(stored: StoredTensor, pieces: Sequence[Piece], box: Box) -> list[tuple[Piece, Box]]:
    found = [(piece, part) for piece in pieces if (part := piece.box.overlap(box))]
    if not tiles([part for _, part in found], box):
        where = pieces[0].file.folder if pieces else "the checkpoint"
        raise CorruptCheckpointError(f"The pieces of {stored} in {where} leave gaps or overlap. Use another copy.")
    return found


def _copies(stored: StoredTensor, piece: Piece, part: Box, target: torch.Tensor) -> Iterator[_Copy]:
    """Cuts the copy of `part` at the file's windows, so that each read can be placed by itself."""
    size, window = stored.dtype.itemsize, piece.file.window
    if piece.strides is None and part == piece.box:
        start, contiguous = piece.offset, True
    else:
        strides = piece.strides or row_major(piece.box.size)
        start = piece.offset + size * _distance(part.offset, piece.box.offset, strides)
        contiguous = all(n == 1 or a == b for n, a, b in zip(part.size, strides, row_major(part.size), strict=True))
    if contiguous and target.dtype == stored.dtype and not (stored.conjugate or stored.negative) and is_raw(target):
        shift, stop = target.data_ptr() - start, start + target.nbytes
        while start < stop:
            end = min(stop, (start // window + 1) * window)
            yield _Copy(start, end, start + shift)
            start = end
    else:
        strides = piece.strides or row_major(piece.box.size)
        yield from _strided_copies(stored, start, strides, target.detach(), window)


def _distance(index: Shape, origin: Shape, strides: Shape) -> int:
    return sum((i - o) * stride for i, o, stride in zip(index, origin, strides, strict=True))


def _strided_copies(
    stored: StoredTensor, start: int, strides: Shape, target: torch.Tensor, window: int
) -> Iterator[_Copy]:
    size = stored.dtype.itemsize
    extents = [(n - 1) * stride for n, stride in zip(target.shape, strides, strict=True)]
    stop = start + (sum(extents) + 1) * size
    room = (start // window + 1) * window - start
    # A lone element may straddle two windows in a file that doesn't align its tensors.
    if stop - start <= room or not any(extents):
        yield _Copy(start, stop, lambda data: _place(stored, data, strides, target))
        return
    dim = max((d for d, extent in enumerate(extents) if extent), key=strides.__getitem__)
    step, inner = strides[dim] * size, (sum(extents) - extents[dim] + 1) * size
    done = 0
    while done < target.shape[dim]:
        room = (start // window + 1) * window - start
        count = max(1, min((room - inner) // step + 1, target.shape[dim] - done))
        yield from _strided_copies(stored, start, strides, target.narrow(dim, done, count), window)
        start, done = start + count * step, done + count


def _place(stored: StoredTensor, data: memoryview, strides: Shape, target: torch.Tensor) -> None:
    if address_of(data) % stored.dtype.itemsize:
        data = memoryview(bytearray(data))
    values = torch.frombuffer(data, dtype=torch.uint8).view(stored.dtype).as_strided(target.shape, strides)
    if stored.conjugate:
        values = values.conj()
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(-values if stored.negative else values)


def _reads(file: DataFile, copies: list[_Copy]) -> list[_Read]:
    """One read for each window that holds anything wanted, trimmed to the blocks that do."""
    window, unit = file.window, file.block_size
    by_window: dict[int, list[_Copy]] = collections.defaultdict(list)
    for copy in copies:
        by_window[copy.start // window].append(copy)
    reads = []
    for _, group in sorted(by_window.items()):
        start, stop = min(copy.start for copy in group), max(copy.stop for copy in group)
        if start < 0 or stop > file.size:
            raise CorruptCheckpointError(f"A tensor lies outside {file.path}, which has {file.size} bytes.")
        reads.append(_Read(file, start // unit * unit, min(round_up(stop, unit), file.size), group))
    return reads


def _run(reads: list[_Read]) -> None:
    if not reads:
        return
    largest = max(round_up(read.stop - read.start) for read in reads)
    threads = max(1, min(reads[0].file.folder.threads, _BUFFERS // largest, len(reads)))
    buffers = [allocate(largest) for _ in range(threads)]
    readers: dict[DataFile, FileReader] = {}

    def run(read: _Read, thread: int) -> None:
        buffer = buffers[thread][: round_up(read.stop - read.start)]
        read.file.read(readers[read.file], read.start, read.stop, buffer)
        origin = address_of(buffer) - read.start
        for start, stop, target in read.copies:
            if not isinstance(target, int):
                target(buffer[start - read.start : stop - read.start])
            else:
                (ctypes.memmove if stop - start > 1 << 16 else _memmove_holding_gil)(
                    target, origin + start, stop - start
                )
        progress.advance(read.stop - read.start)

    with contextlib.ExitStack() as stack:
        for read in reads:
            if read.file not in readers:
                readers[read.file] = stack.enter_context(read.file.open())
        run_each(run, reads, threads)


# Handing the GIL over costs more than a small copy does.
_memmove_holding_gil = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.CDLL(None))
)
