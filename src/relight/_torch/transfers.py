"""Copies between accelerators and host memory. They are queued on side streams, and waited for in bulk."""

import contextlib
import mmap
import queue
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch

from relight._base.memory import allocate, round_up
from relight._torch import streams, xla
from relight._torch.devices import copy_on_host, is_plain
from relight._torch.tensors import as_boxes

_BATCH = 32 << 20  # About this many bytes of a snapshot are queued, and later reported to have arrived, at a time.
_LARGEST_TEMPORARY = 16 << 20  # bytes of device memory, in which torch rearranges what isn't contiguous


class Download:
    """Copies tensors from wherever they are to the host.

    Make it on the training thread: it sees the work that this thread has queued so far. Any thread may then call
    `copy`. Nothing here keeps later work from changing a tensor before it is copied.
    """

    def __init__(self, devices: Collection[torch.device]) -> None:
        self._devices = list(filter(streams.has_streams, devices))
        for device in devices:
            if device in self._devices:
                streams.follow_current_stream(device)
            elif device.type == "xla":
                xla.run_pending(device)  # Otherwise each copy would run the pending graph again.

    def copy(
        self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], arrived: Callable[[int], None]
    ) -> None:
        """Copies each source into its contiguous target, and tells `arrived` now and then how many are done.

        No copy is under way once it has returned or raised.
        """
        unqueued = _Pairs()
        try:
            with torch.no_grad(), streams.on_side_streams(self._devices):
                marks = [(count, streams.Mark(self._devices)) for count in self._queue(targets, sources, unqueued)]
            _copy_now(unqueued)
            for count, mark in marks:
                mark.wait()
                arrived(count)
        except BaseException:
            for device in self._devices:  # The caller is about to free or reuse the memory at both ends.
                streams.wait_for_side_stream(device)
            raise

    def _queue(
        self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], unqueued: "_Pairs"
    ) -> Iterator[int]:
        """Queues a batch at a time, and yields how many sources it has got through. The rest go to `unqueued`."""
        batch = _Pairs()
        for count, (target, source) in enumerate(zip(targets, sources, strict=True), 1):
            if source.device not in self._devices:
                unqueued.add(target, source)
            elif is_plain(source):
                batch.add(target, source)
            else:
                queue_range(source, 0, target.view(-1))
            if batch.size >= _BATCH or count == len(sources):
                if batch.targets:  # One call for them all takes the GIL from training only once.
                    torch._foreach_copy_(batch.targets, batch.sources, non_blocking=True)
                batch = _Pairs()
                yield count


class _Pairs:
    """Targets, and the sources to copy into them."""

    def __init__(self) -> None:
        self.targets: list[torch.Tensor] = []
        self.sources: list[torch.Tensor] = []
        self.size = 0

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self.targets.append(target)
        self.sources.append(source)
        self.size += target.nbytes


def _copy_now(pairs: _Pairs) -> None:
    """Copies from the host, and from devices that have no streams."""
    on_host = _Pairs()
    for target, source in zip(pairs.targets, pairs.sources, strict=True):
        if source.is_cpu:
            on_host.add(target, source)
        elif source.device.type == "xla":
            target.copy_(source.detach().cpu())
        else:
            target.copy_(source.detach())
    copy_on_host(on_host.targets, on_host.sources)


@contextlib.contextmanager
def queued(devices: Collection[torch.device]) -> Iterator[None]:
    """Puts the block's copies on the devices' side streams, and waits once for all of them, even after an error."""
    try:
        with streams.on_side_streams(devices):
            yield
    finally:
        streams.Mark(devices).wait()


def queue_range(source: torch.Tensor, first: int, target: torch.Tensor) -> None:
    """Queues the copy of a device tensor's elements, from number `first` in row-major order, into a flat host tensor.

    Call it inside `queued`, or on the side streams in some other way.
    """
    if is_plain(source):
        target.copy_(source.view(-1)[first : first + len(target)], non_blocking=True)
        return
    step = _LARGEST_TEMPORARY // source.itemsize
    for done in range(0, len(target), step):
        for box, view in as_boxes(target[done : done + step], source.shape, first + done):
            # torch would flip the signs on the host, and do so before the values had arrived.
            values = source[box.slices()].resolve_conj().resolve_neg()
            view.copy_(values, non_blocking=True)


class PinnedRing:
    """Host buffers that threads take in turn, to copy from them to devices. With no such device, plain buffers.

    Any thread may call `buffer`. Leaving the ring's `with` waits for every copy.
    """

    def __init__(self, threads: int, size: int, devices: Iterable[torch.device]) -> None:
        self._devices = list(filter(streams.has_streams, devices))
        # With buffers to spare, a thread seldom gets one whose copies are still under way.
        count = threads + 2 * bool(self._devices)
        size = round_up(size, mmap.PAGESIZE)  # Each is pinned by itself, and no page can be pinned twice.
        memory = allocate(count * size)
        self._pins: dict[int, streams.Pin] = {}  # By the `id` of the buffer.
        self._free: queue.SimpleQueue[tuple[memoryview, streams.Mark]] = queue.SimpleQueue()
        for start in range(0, len(memory), size):
            self._free.put((memory[start : start + size], streams.Mark(())))

    def __enter__(self) -> "PinnedRing":
        return self

    def __exit__(self, *_: object) -> None:
        for device in self._devices:
            streams.wait_for_side_stream(device)
        for pin in self._pins.values():
            pin.release()

    @contextlib.contextmanager
    def buffer(self) -> Iterator[memoryview]:
        """Lends the buffer that has been free for longest. Copies from it that are queued in the block needn't end."""
        memory, last_use = self._free.get()
        try:
            if id(memory) not in self._pins:  # Pinning is slow, and here it goes on while other threads read.
                self._pins[id(memory)] = streams.Pin(memory, self._devices)
            last_use.wait()
            with streams.on_side_streams(self._devices):
                yield memory
        finally:
            try:
                last_use = streams.Mark(self._devices)
            finally:  # Other threads may be waiting for it, even if the device has failed.
                self._free.put((memory, last_use))
