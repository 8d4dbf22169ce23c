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
    """The bytes of files, gathered as they are asked for from live tensors, or from another checkpoint's."""

    def __init__(self, parts: Sequence[torch.Tensor | StoredTensor], source: Source | None = None) -> None:
        self._parts, self._source = parts, source
        self._buffers: dict[int, memoryview] = {}
        self._host_copies = xla.HostCopies()
        # Reading a source starts threads of its own, so it is asked for more at once by fewer.
        self.window = SLAB if source else BLOCK_SIZE
        self.threads = 2 if source else None
        devices.synchronize({part.device for part in parts if isinstance(part, torch.Tensor)})

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        if len(self._buffers.get(thread, b"")) < stop - start:
            self._buffers[thread] = allocate(stop - start)
        buffer, requests = self._buffers[thread][: stop - start], []
        header = file.header[start:stop]
        buffer[: len(header)] = header
        for part, position, size, _ in file.slots_in(start, stop):
            first, last = max(position, start), min(position + size, stop)
            if first < last:
                requests += copy_range(self._sliceable(part), first - position, buffer[first - start : last - start])
        if self._source:
            self._source.fill(requests)
        return buffer

    def _sliceable(self, part: int) -> torch.Tensor | StoredTensor:
        data = self._parts[part]
        return self._host_copies.of(data) if isinstance(data, torch.Tensor) and data.device.type == "xla" else data

    def finish(self) -> None:
        if self._source:
            self._source.finish()
