"""The bytes of a save that takes no snapshot."""

from collections.abc import Sequence

import torch

from relight._base.checksums import BLOCK_SIZE
from relight._base.memory import allocate
from relight._native.file_packer import PackedFile
from relight._source.byte_ranges import copy_range
from relight._source.source import SLAB, Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._torch import devices, streams, transfers, xla


class StreamedPayload:
    """The bytes of files, gathered as they are asked for from live tensors, or from another checkpoint's.

    It is a `Payload`. Each writing thread has one buffer here, so no tensor is ever copied whole. The buffers are
    pinned if tensors are on an accelerator, which then fills some of them while the others are written.
    """

    def __init__(self, parts: Sequence[torch.Tensor | StoredTensor], source: Source | None = None) -> None:
        self._parts = parts
        self._source = source
        self._buffers: dict[int, memoryview] = {}
        self._pins: dict[int, streams.Pin] = {}
        self._host_copies = xla.HostCopies()
        self.window = BLOCK_SIZE
        self.threads: int | None = None
        if source:  # A source starts threads of its own, so fewer of ours ask it for more at once.
            self.window = SLAB
            self.threads = 2
        in_use = {part.device for part in parts if isinstance(part, torch.Tensor)}
        self._accelerators = list(filter(streams.has_streams, in_use))
        devices.synchronize(in_use)

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        buffer = self._buffer_of(thread, stop - start)
        requests = []
        header = file.header[start:stop]
        buffer[: len(header)] = header
        with transfers.queued(self._accelerators):
            for part, position, size, _ in file.slots_in(start, stop):
                first = max(position, start)
                last = min(position + size, stop)
                if first < last:
                    requests += self._copy(part, first - position, buffer[first - start : last - start])
        if self._source:
            self._source.fill(requests)
        return buffer

    def _buffer_of(self, thread: int, size: int) -> memoryview:
        if len(self._buffers.get(thread, b"")) < size:
            self._buffers[thread] = allocate(size)
            self._pins[thread] = streams.Pin(self._buffers[thread], self._accelerators)
        return self._buffers[thread][:size]

    def _copy(self, part: int, start: int, into: memoryview) -> list[Request]:
        """Works like `copy_range`, but only queues a copy from an accelerator."""
        data = self._sliceable(part)
        if self._accelerators and isinstance(data, torch.Tensor) and data.device in self._accelerators:
            transfers.queue_range(data, start // data.itemsize, torch.frombuffer(into, dtype=data.dtype))
            return []
        return copy_range(data, start, into)

    def _sliceable(self, part: int) -> torch.Tensor | StoredTensor:
        data = self._parts[part]
        if isinstance(data, torch.Tensor) and data.device.type == "xla":
            return self._host_copies.of(data)  # Each slice of an XLA tensor would compile a program.
        return data

    def finish(self) -> None:
        self._pins.clear()
        self._buffers.clear()
        if self._source:
            self._source.finish()
