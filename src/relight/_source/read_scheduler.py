"""Runs the reads that `read_planner` plans, on a few threads that share a ring of buffers."""

import contextlib
import ctypes
import itertools
import os
import resource
from collections.abc import Collection, Iterator, Sequence

import torch

from relight._base import progress
from relight._base.memory import address_of, round_up
from relight._base.parallel import run_each
from relight._ranks.host_links import HostLinks
from relight._source.read_planner import Read, plan_copies, plan_reads
from relight._source.shared_reads import Placer, SharedReads
from relight._source.stored_tensors import DataFile, Request
from relight._storage import FileReader
from relight._torch.devices import synchronize
from relight._torch.transfers import PinnedRing

_MOST_OPEN_FILES = 64
_BUFFER_BUDGET = 256 << 20  # Bytes, for the buffers of all threads together. Only a distant store takes so many.
_XLA_BATCH = 128 << 20  # bytes
_SMALL_COPY = 1 << 16  # Up to this many bytes, handing the GIL over costs more than the copy does.

_memmove_holding_gil = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.CDLL(None))
)


def read_requests(requests: Sequence[Request], links: HostLinks | None = None) -> set[DataFile]:
    """Fills the target of every request, and returns the files that were read.

    With `links`, the other ranks of this host make such a call too, and what several of them want is read once.
    """
    devices = {target.device for _, _, target in requests}
    if all(device.type != "xla" for device in devices):
        return _read_in_place(requests, devices, links)
    on_xla = [request for request in requests if request.target.device.type == "xla"]
    direct = [request for request in requests if request.target.device.type != "xla"]
    files = _read_in_place(direct, {device for device in devices if device.type != "xla"}, links)
    # XLA compiles a program for each slice that is written to, so its tensors are put together on the host.
    for batch in _xla_batches(on_xla):
        files |= _read_through_host(batch, links)
    return files


def _xla_batches(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Groups requests so that each group ends with the one that takes its targets up to the budget."""
    batch = []
    size = 0
    for request in requests:
        batch.append(request)
        size += request.target.nbytes
        if size >= _XLA_BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _read_through_host(requests: Sequence[Request], links: HostLinks | None) -> set[DataFile]:
    """Reads into tensors in host memory, and then copies each to its target whole."""
    on_host = [
        Request(stored, box, torch.empty(target.shape, dtype=target.dtype, device="cpu"))
        for stored, box, target in requests
    ]
    files = _read_in_place(on_host, (), links)
    with torch.no_grad():
        for request, filled in zip(requests, on_host, strict=True):
            request.target.copy_(filled.target)
    synchronize({request.target.device for request in requests})
    return files


def _read_in_place(
    requests: Sequence[Request], devices: Collection[torch.device], links: HostLinks | None
) -> set[DataFile]:
    """Reads straight into the targets, which are on the host or on `devices`."""
    copies = plan_copies(requests)
    synchronize(devices)  # The targets may still be in use on a stream that the reading threads don't share.
    reads = [read for file in copies for read in plan_reads(file, copies[file])]
    if links and links.is_open:
        shared = SharedReads(reads, links)

        def place_and_pass_on(read: Read, buffer: memoryview) -> None:
            _make_copies(read, buffer)
            shared.pass_on(read, buffer)

        with shared.receiving(_make_copies, devices):
            _run_by_files(shared.errands, place_and_pass_on, devices)
        reads = shared.unread()
    _run_by_files(reads, _make_copies, devices)
    return set(copies)


def _run_by_files(reads: list[Read], place: Placer, devices: Collection[torch.device]) -> None:
    """Makes the reads, from a limited number of files at a time."""
    by_file = [list(group) for _, group in itertools.groupby(reads, key=lambda read: read.file)]
    at_once = _files_at_once() if len(by_file) > 1 else 1
    for first in range(0, len(by_file), at_once):
        _run_together([read for group in by_file[first : first + at_once] for read in group], place, devices)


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


def _run_together(reads: list[Read], place: Placer, devices: Collection[torch.device]) -> None:
    """Opens the files and makes the reads, on as many threads as the store wants and the budget has buffers for."""
    buffer_size = max(round_up(read.stop - read.start) for read in reads)
    wanted_threads = reads[0].file.folder.threads
    threads = max(1, min(wanted_threads, _BUFFER_BUDGET // buffer_size, len(reads)))
    readers: dict[DataFile, FileReader] = {}
    all_on_host = all(device.type == "cpu" for device in devices)  # Other devices are quicker from pinned buffers.

    def run(read: Read, thread: int) -> None:
        size = read.stop - read.start
        reader = readers[read.file]
        if all_on_host and (content := read.file.in_place(reader, read.start, read.stop)):
            place(read, content)
        else:
            with ring.buffer() as buffer:
                read.file.read(reader, read.start, read.stop, buffer[: round_up(size)])
                place(read, buffer)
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
