"""A private copy of the state, in one reused arena that is laid out as the files are.

Page faults, not copying, are what make a snapshot slow, and an arena that is reused takes none.
"""

import bisect
import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from relight._base.checksums import BLOCK_SIZE
from relight._base.errors import CheckpointError
from relight._base.memory import round_up
from relight._base.parallel import Task
from relight._native.file_packer import PackedFile
from relight._native.file_writer import Payload
from relight._torch import devices
from relight._torch.streams import Pin
from relight._torch.transfers import Download


class Arena:
    """Host memory that holds the bytes of a rank's data files. It is a `Payload`.

    The training thread fills it, and the writing threads then read it. Whoever hands it to a save must not hand it to
    another until the first has been written.

    Args:
        buffers: Page-aligned, writable memory: a buffer for each file, in the files' order, or a single one for all.
        on: The devices that will copy into it. It is pinned for them for as long as the arena lives.
    """

    window = BLOCK_SIZE
    threads = None

    def __init__(self, buffers: Sequence[memoryview], on: Collection[torch.device]) -> None:
        self._buffers = list(buffers)
        self._files: Sequence[PackedFile] = ()
        self._places: dict[PackedFile, memoryview] = {}
        self._views: list[torch.Tensor] = []
        self._pins = [Pin(buffer, on) for buffer in buffers]

    @staticmethod
    def size_for(files: Sequence[PackedFile]) -> int:
        """How large a single buffer for all of `files` has to be."""
        return sum(round_up(file.size) for file in files)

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
                    # A file has no gaps, so one call cuts up all that is of one dtype.
                    for dtype, run in itertools.groupby(file.slots, key=lambda slot: parts[slot.part].dtype):
                        slots = list(run)
                        whole = flat[slots[0].position : slots[-1].position + slots[-1].size].view(dtype)
                        pieces = whole.split_with_sizes([slot.size // dtype.itemsize for slot in slots])
                        for slot, piece in zip(slots, pieces, strict=True):
                            views[slot.part] = piece.view(parts[slot.part].shape)
            self._views = views
            self._files = files
        return self._views

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        return self._places[file][start:stop]

    def finish(self) -> None:
        pass

    def _divide_among(self, files: Sequence[PackedFile]) -> list[memoryview]:
        if len(self._buffers) == len(files):
            return self._buffers
        [memory] = self._buffers
        starts = itertools.accumulate((round_up(file.size) for file in files), initial=0)
        return [memory[start:stop] for start, stop in itertools.pairwise(starts)]


# Gives a save the arena for its files, whose tensors are on those devices. With None, the save takes no snapshot.
ArenaSupplier = Callable[[Sequence[PackedFile], Collection[torch.device]], Arena | None]


class SnapshotCopy:
    """Tensors on their way into the arena.

    On an accelerator, the copy sees the work that was queued before this object was made, and none of the later work.
    """

    def __init__(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], on_host: bool) -> None:
        self._pairs = targets, sources
        self._download = None if on_host else Download({source.device for source in sources})
        self.on_host = on_host

    def run(self, arrived: Callable[[int], None] = lambda count: None) -> None:
        """Copies, and lets go of the live tensors. Any thread may call it, once. See `Download.copy` for `arrived`."""
        pairs, self._pairs = self._pairs, ((), ())
        if self._download:
            self._download.copy(*pairs, arrived)
        else:
            devices.copy_on_host(*pairs)


class Overlap:
    """A copy that goes on behind training, of tensors that nothing should change until someone has waited for it.

    The save thread calls `run` or `running`, and then `check`. The training thread calls `wait` before it changes the
    tensors.

    Args:
        parts: The numbers of the parts that `copy` copies, in rising order.
    """

    def __init__(self, copy: SnapshotCopy, parts: Sequence[int], watched: list[torch.Tensor]) -> None:
        self._copy = copy
        self._parts = parts
        self._watched = watched
        self._versions = devices.versions(watched)
        self._progress = threading.Condition()
        self._arrived = 0  # How many of the parts are in the arena.
        self._copied = threading.Event()  # It is set after a failure too.
        self._checking = threading.Lock()
        self._changed: list[torch.Tensor] = []

    def run(self) -> None:
        try:
            self._copy.run(self._report)
            self._report(len(self._parts))
        finally:
            self._copied.set()
            self._report(self._arrived)

    @contextlib.contextmanager
    def running(self, arena: Payload) -> Iterator[Payload]:
        """Runs the copy, and gives a payload from which each block can be read as soon as it has arrived."""
        if self._copy.on_host:  # The writing would take cores from the copy, which the next step has to wait for.
            self.run()
            yield arena
            return
        task = Task(self.run, "relight-copy")
        try:
            task.start()
            yield _Arriving(arena, self)
        finally:
            task.wait()

    def wait_for_part(self, part: int) -> None:
        """Returns once that part and all before it are in the arena. Any thread may call it."""
        count = bisect.bisect_right(self._parts, part)
        with self._progress:
            self._progress.wait_for(lambda: self._arrived >= count or self._copied.is_set())
            if self._arrived < count:
                raise CheckpointError("The state could not be copied from its device, so nothing was saved.")

    def _report(self, count: int) -> None:
        with self._progress:
            self._arrived = count
            self._progress.notify_all()

    def wait(self) -> None:
        """Returns once the copy is done, so that the tensors may change. It notes any that changed too early."""
        self._copied.wait()
        with self._checking:
            watched, self._watched = self._watched, []
            has_changed = map(operator.ne, self._versions, devices.versions(watched))
            self._changed += itertools.compress(watched, has_changed)

    def check(self) -> None:
        """Raises if a tensor changed while it was being copied.

        Call it as late as possible. torch moves a tensor's version counter after it writes, so a write that was in
        progress when the copy ended would be missed by a check at that moment.
        """
        self.wait()
        self.wait_for_part(max(self._parts, default=-1))  # It raises if the copy has failed.
        if changed := self._changed:
            raise CheckpointError(
                f"{len(changed)} parameters or optimizer tensors, the first of shape {list(changed[0].shape)}, were "
                "changed in place while overlap=True was copying them, so nothing was saved. Call "
                "checkpointer.wait_snapshot() before changing them outside an optimizer's step."
            )


class _Arriving:
    """An arena that an `Overlap` is still filling. It is a `Payload`."""

    def __init__(self, arena: Payload, overlap: Overlap) -> None:
        self._arena = arena
        self._overlap = overlap
        self.window = arena.window
        self.threads = arena.threads

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        self._overlap.wait_for_part(max((slot.part for slot in file.slots_in(start, stop)), default=-1))
        return self._arena.read(file, start, stop, thread)

    def finish(self) -> None:
        self._arena.finish()
