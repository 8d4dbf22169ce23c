"""A private copy of the state, in one reused arena that is laid out as the files are.

Page faults, not copying, are what make a snapshot slow, and an arena that is reused takes none.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence

import torch

from relight._base.checksums import BLOCK_SIZE
from relight._base.errors import CheckpointError
from relight._base.memory import allocate, round_up
from relight._native.file_packer import PackedFile
from relight._torch import devices


class Arena:
    window, threads = BLOCK_SIZE, None

    def __init__(self, size: int, on: Collection[torch.device]) -> None:
        self._memory = allocate(size)
        self._files: Sequence[PackedFile] = ()
        self._starts: dict[PackedFile, int] = {}
        self._views: list[torch.Tensor] = []
        weakref.finalize(self, _release, devices.pin(self._memory, on), self._memory).atexit = False

    @staticmethod
    def size_for(files: Sequence[PackedFile]) -> int:
        return sum(round_up(file.size) for file in files)

    def holds(self, files: Sequence[PackedFile]) -> bool:
        return self.size_for(files) <= len(self._memory)

    def views(self, files: Sequence[PackedFile], parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """For each part, its place in its file."""
        if files is not self._files:
            self._files, self._starts = (), {}
            views, start = list(parts), 0
            with torch.inference_mode(False):
                flat = torch.frombuffer(self._memory, dtype=torch.uint8)
                for file in files:
                    self._starts[file] = start
                    self._memory[start : start + len(file.header)] = file.header
                    for part, position, size, _ in file.slots:
                        place = flat[start + position : start + position + size]
                        views[part] = place.view(parts[part].dtype).view(parts[part].shape)
                    start += round_up(file.size)
            self._files, self._views = files, views
        return self._views

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        return self._memory[self._starts[file] + start : self._starts[file] + stop]

    def finish(self) -> None:
        pass


def _release(unpin: Callable[[], None], memory: memoryview) -> None:
    """Holds `memory` until it is unpinned."""
    unpin()


class SnapshotCopy:
    """Tensors on their way into the arena, as they are when this is made."""

    def __init__(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], on_host: bool) -> None:
        self._pairs = targets, sources
        self._transfer = None if on_host else devices.Transfer({source.device for source in sources})

    def run(self) -> None:
        pairs, self._pairs = self._pairs, ((), ())
        (self._transfer.copy if self._transfer else devices.copy_on_host)(*pairs)


class Overlap:
    """A copy that goes on behind training, of tensors that nothing should change until someone has waited for it."""

    def __init__(self, copy: SnapshotCopy, watched: list[torch.Tensor]) -> None:
        self._copy, self._watched = copy, watched
        self._versions = devices.versions(watched)
        self._copied, self._checking = threading.Event(), threading.Lock()
        self._changed: list[torch.Tensor] = []

    def run(self) -> None:
        try:
            self._copy.run()
        finally:
            self._copied.set()

    def wait(self) -> None:
        """After this the tensors may change."""
        self._copied.wait()
        with self._checking:
            watched, self._watched = self._watched, []
            now = devices.versions(watched)
            self._changed += [t for t, old, new in zip(watched, self._versions, now, strict=False) if old != new]

    def check(self) -> None:
        # Not when the copy ends: torch moves a counter after the write, so one in progress then would be missed.
        self.wait()
        if changed := self._changed:
            raise CheckpointError(
                f"{len(changed)} parameters or optimizer tensors, the first of shape {list(changed[0].shape)}, were "
                "changed in place while overlap=True was copying them, so nothing was saved. Call "
                "checkpointer.wait_snapshot() before changing them outside an optimizer's step."
            )
