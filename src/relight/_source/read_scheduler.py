"""Runs the reads that `read_planner` plans, on a few threads that share a ring of buffers."""

import contextlib
import ctypes
import os
import resource
from collections.abc import Collection, Iterator, Sequence

import torch

from relight._base import progress
from relight._base.memory import address_of, round_up
from relight._base.parallel import run_each
from relight._source.read_planner import Read, plan_copies, plan_reads
from relight._source.stored_tensors import DataFile, Request
from relight._storage import FileReader
from relight._torch.devices import synchronize
from relight._torch.transfers import PinnedRing

_MOST_OPEN_FILES = 64
_BUFFER_BUDGET = 128 << 20  # Bytes, for the buffers of all threads together.
_SMALL_COPY = 1 << 16  # Up to this many bytes, handing the GIL over costs more than the copy does.

_memmove_holding_gil = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.CDLL(None))
)


def read_requests(requests: Sequence[Request]) -> set[DataFile]:
    """Fills the target of every request, and returns the files that were read."""
    direct = []
    on_xla = []
    for request in requests:
        if request.target.device.type == "xla":
            on_xla.append(request)
        else:
            direct.append(request)
    files = _read_in_place(direct)
    # XLA compiles a program for each slice that is written to, so its tensors are put together on the host.
    for batch in _batches(on_xla):
        files |= _read_through_host(batch)
    return files


def _batches(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Groups requests so that each group ends with the one that takes its targets up to the budget."""
    batch = []
    size = 0
    for request in requests:
        batch.append(request)
        size += request.target.nbytes
        if size >= _BUFFER_BUDGET:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _read_through_host(requests: Sequence[Request]) -> set[DataFile]:
    """Reads into tensors in host memory, and then copies each to its target whole."""
    on_host = [
        Request(stored, box, torch.empty(target.shape, dtype=target.dtype, device="cpu"))
        for stored, box, target in requests
    ]
    files = _read_in_place(on_host)
    with torch.no_grad():
        for request, filled in zip(requests, on_host, strict=True):
            request.target.copy_(filled.target)
    synchronize({request.target.device for request in requests})
    return files


def _read_in_place(requests: Sequence[Request]) -> set[DataFile]:
    """Reads straight into the targets, from a limited number of files at a time."""
    copies = plan_copies(requests)
    devices = {request.target.device for request in requests}
    synchronize(devices)  # The targets may still be in use on a stream that the reading threads don't share.
    files = list(copies)
    at_once = _files_at_once() if len(files) > 1 else 1
    for first in range(0, len(files), at_once):
        reads = []
        for file in files[first : first + at_once]:
            reads += plan_reads(file, copies[file])
        _run(reads, devices)
    return set(files)


def _files_at_once() -> int:
    """Returns how many files may be open together. Many are better, since an open file outlives being pruned."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return _MOST_OPEN_FILES
    try:
        free = limit - len(os.listdir("/dev/fd"))
    except OSError:  # The system has no such list, or no descriptor is left with which to read it.
        free = limit // 4
    # A file takes up to two descriptors, and half of the free ones are left for the program's other threads.
    return max(1, min(_MOST_OPEN_FILES, free // 4))


def _run(reads: list[Read], devices: Collection[torch.device]) -> None:
    """Opens the files and makes the reads, on as many threads as the store wants and the budget has buffers for."""
    if not reads:
        return
    buffer_size = max(round_up(read.stop - read.start) for read in reads)
    wanted_threads = reads[0].file.folder.threads
    threads = max(1, min(wanted_threads, _BUFFER_BUDGET // buffer_size, len(reads)))
    readers: dict[DataFile, FileReader] = {}

    def run(read: Read, thread: int) -> None:
        size = read.stop - read.start
        with ring.buffer() as buffer:
            read.file.read(readers[read.file], read.start, read.stop, buffer[: round_up(size)])
            _make_copies(read, buffer)
        progress.advance(size)

    with PinnedRing(threads, buffer_size, devices) as ring, contextlib.ExitStack() as stack:
        for read in reads:
            if read.file not in readers:
                readers[read.file] = stack.enter_context(read.file.open())
        run_each(run, reads, threads)


def _make_copies(read: Read, buffer: memoryview) -> None:
    """Moves the bytes of a read from `buffer` to their targets. Raw addresses spare a torch call for each tensor."""
    position_to_address = address_of(buffer) - read.start
    for start, stop, target in read.copies:
        if not isinstance(target, int):
            target(buffer[start - read.start : stop - read.start])
        elif stop - start > _SMALL_COPY:
            ctypes.memmove(target, start + position_to_address, stop - start)
        else:
            _memmove_holding_gil(target, start + position_to_address, stop - start)
