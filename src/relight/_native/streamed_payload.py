"""The bytes of a save that takes no snapshot."""

from collections.abc import Sequence

import torch

from relight._base.checksums import BLOCK_SIZE
from relight._base.memory import allocate
from relight._native.file_packer import PackedFile
from relight._source.byte_ranges import copy_range
from relight._source.source import SLAB, Source
from relight._source.stored_tensors import StoredTensor
from relight._torch import devices, xla


class StreamedPayload:
    """The bytes of files, gathered as they are asked for from live tensors, or from another checkpoint's.

    It is a `Payload`. Each writing thread has one buffer here, so no tensor is ever copied whole.
    """

    def __init__(self, parts: Sequence[torch.Tensor | StoredTensor], source: Source | None = None) -> None:
        self._parts = parts
        self._source = source
        self._buffers: dict[int, memoryview] = {}
        self._host_copies = xla.HostCopies()
        self.window = BLOCK_SIZE
        self.threads: int | None = None
        if source:  # A source starts threads of its own, so fewer of ours ask it for more at once.
            self.window = SLAB
            self.threads = 2
        devices.synchronize({part.device for part in parts if isinstance(part, torch.Tensor)})

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        if len(self._buffers.get(thread, b"")) < stop - start:
            self._buffers[thread] = allocate(stop - start)
        buffer = self._buffers[thread][: stop - start]
        requests = []
        header = file.header[start:stop]
        buffer[: len(header)] = header
        for part, position, size, _ in file.slots_in(start, stop):
            first = max(position, start)
            last = min(position + size, stop)
            if first < last:
                requests += copy_range(self._sliceable(part), first - position, buffer[first - start : last - start])
        if self._source:
            self._source.fill(requests)
        return buffer

    def _sliceable(self, part: int) -> torch.Tensor | StoredTensor:
        data = self._parts[part]
        if isinstance(data, torch.Tensor) and data.device.type == "xla":
            return self._host_copies.of(data)  # Each slice of an XLA tensor would compile a program.
        return data

    def finish(self) -> None:
        if self._source:
            self._source.finish()
