"""A private copy of the state, in one reused arena that is laid out as the files are.

Page faults, not copying, are what make a snapshot slow, and an arena that is reused takes none.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence

import torch

from relight._base.checksums import BLOCK_SIZE
from relight._base.errors import CheckpointError
from relight._base.memory import round_up
from relight._native.file_packer import PackedFile
from relight._torch import devices


class Arena:
    """Host memory that holds the bytes of a rank's data files. It is a `Payload`.

    The training thread fills it, and the writing threads then read it. Whoever hands it to a save must not hand it to
    another until the first has been written.

    Args:
        buffers: Page-aligned, writable memory: a buffer for each file, in the files' order, or a single one for all.
        on: The devices that will copy into it. It is pinned for them here, once.
    """

    window = BLOCK_SIZE
    threads = None

    def __init__(self, buffers: Sequence[memoryview], on: Collection[torch.device]) -> None:
        self._buffers = list(buffers)
        self._files: Sequence[PackedFile] = ()
        self._places: dict[PackedFile, memoryview] = {}
        self._views: list[torch.Tensor] = []
        unpins = [devices.pin(buffer, on) for buffer in buffers]
        self._unpin = weakref.finalize(self, _release, unpins, self._buffers)
        self._unpin.atexit = False  # At exit a save may still be reading it.

    @staticmethod
    def size_for(files: Sequence[PackedFile]) -> int:
        """How large a single buffer for all of `files` has to be."""
        return sum(round_up(file.size) for file in files)

    def holds(self, files: Sequence[PackedFile]) -> bool:
        if len(self._buffers) == len(files):
            return all(file.size <= len(buffer) for file, buffer in zip(files, self._buffers, strict=True))
        return len(self._buffers) == 1 and self.size_for(files) <= len(self._buffers[0])

    def views(self, files: Sequence[PackedFile], parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """For each part, a tensor of its dtype and shape that lies where its file wants it."""
        if files is not self._files:
            self._files = ()  # If this is interrupted, the next call must start again.
            self._places = dict(zip(files, self._divide_among(files), strict=True))
            views = list(parts)
            with torch.inference_mode(False):
                for file, memory in self._places.items():
                    memory[: len(file.header)] = file.header
                    flat = torch.frombuffer(memory, dtype=torch.uint8)
                    for part, position, size, _ in file.slots:
                        views[part] = flat[position : position + size].view(parts[part].dtype).view(parts[part].shape)
            self._views = views
            self._files = files
        return self._views

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        return self._places[file][start:stop]

    def finish(self) -> None:
        pass

    def close(self) -> None:
        """Unpins the buffers and lets go of them, so that their owner can unmap them. Dropping the arena does too."""
        self._unpin()
        self._buffers = []
        self._files = ()
        self._places = {}
        self._views = []

    def _divide_among(self, files: Sequence[PackedFile]) -> list[memoryview]:
        if len(self._buffers) == len(files):
            return self._buffers
        [memory] = self._buffers
        starts = itertools.accumulate((round_up(file.size) for file in files), initial=0)
        return [memory[start:stop] for start, stop in itertools.pairwise(starts)]


# Gives a save the arena for its files, whose tensors are on those devices. With None, the save takes no snapshot.
ArenaSupplier = Callable[[Sequence[PackedFile], Collection[torch.device]], Arena | None]


def _release(unpins: list[Callable[[], None]], buffers: list[memoryview]) -> None:
    """`buffers` is passed only so that they stay alive until they have been unpinned."""
    for unpin in unpins:
        unpin()


class SnapshotCopy:
    """Tensors on their way into the arena.

    On an accelerator, the copy sees the work that was queued before this object was made, and none of the later work.
    """

    def __init__(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], on_host: bool) -> None:
        self._pairs = targets, sources
        self._transfer = None if on_host else devices.Transfer({source.device for source in sources})

    def run(self) -> None:
        """Copies, and lets go of the live tensors. Any thread may call it, once."""
        pairs, self._pairs = self._pairs, ((), ())
        if self._transfer:
            self._transfer.copy(*pairs)
        else:
            devices.copy_on_host(*pairs)


class Overlap:
    """A copy that goes on behind training, of tensors that nothing should change until someone has waited for it.

    The save thread calls `run` and then `check`. The training thread calls `wait` before it changes the tensors.
    """

    def __init__(self, copy: SnapshotCopy, watched: list[torch.Tensor]) -> None:
        self._copy = copy
        self._watched = watched
        self._versions = devices.versions(watched)
        self._copied = threading.Event()
        self._checking = threading.Lock()
        self._changed: list[torch.Tensor] = []

    def run(self) -> None:
        try:
            self._copy.run()
        finally:
            self._copied.set()

    def wait(self) -> None:
        """Returns once the copy is done, so that the tensors may change. It notes any that changed too early."""
        self._copied.wait()
        with self._checking:
            watched, self._watched = self._watched, []
            now = devices.versions(watched)
            self._changed += [t for t, old, new in zip(watched, self._versions, now, strict=False) if old != new]

    def check(self) -> None:
        """Raises if a tensor changed while it was being copied.

        Call it as late as possible. torch moves a tensor's version counter after it writes, so a write that was in
        progress when the copy ended would be missed by a check at that moment.
        """
        self.wait()
        if changed := self._changed:
            raise CheckpointError(
                f"{len(changed)} parameters or optimizer tensors, the first of shape {list(changed[0].shape)}, were "
                "changed in place while overlap=True was copying them, so nothing was saved. Call "
                "checkpointer.wait_snapshot() before changing them outside an optimizer's step."
            )
