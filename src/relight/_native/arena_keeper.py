"""The arena that a `Stager` has of its own, which can be made ready in the background before the first save."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Collection, Sequence

import torch

from relight._base.available_memory import available_memory
from relight._base.cores import local_ranks
from relight._base.errors import CheckpointWarning
from relight._base.memory import allocate, touch
from relight._base.parallel import Task
from relight._native.file_packer import PackedFile
from relight._native.snapshot import Arena
from relight._torch import streams

_ALWAYS_FITS = 16 << 20  # Streaming would need as much for its buffers.
_MOST_SLACK = 64 << 20  # for what a forecast misses, such as side files
_TOUCHED_AT_ONCE = 16 << 20


def fits_in_memory(size: int) -> bool:
    """Whether there is room for a copy of that many bytes."""
    return size <= _ALWAYS_FITS or size <= available_memory()


class ArenaKeeper:
    """Owns one arena and its memory.

    The training thread calls every method. From `prepare` until the next `arena_for` or `release`, the memory and the
    arena belong to the thread that prepares them.
    """

    def __init__(self) -> None:
        self._memory: memoryview | None = None
        self._arena: Arena | None = None
        self._is_pinned = False
        self._preparing: Task | None = None
        self._hurry = threading.Event()
        self._pid = os.getpid()

    def prepare(self, size: int, on: Collection[torch.device], then: Callable[[Arena], object]) -> None:
        """In the background, allocates, touches and pins about `size` bytes, and calls `then` with the arena."""
        self._forget_parents()
        previous = self._preparing

        def work() -> None:
            if previous:
                previous.join()
            with contextlib.suppress(Exception):  # The save tries again, and can tell the user.
                if not self._suits(size):
                    self._free()
                    self._memory = self._touched(size + min(size // 8, _MOST_SLACK))
                if self._memory is not None and not self._hurry.is_set():
                    then(self._arena_on(self._memory, on))

        self._preparing = Task(work, "relight-arena")
        self._preparing.start()

    def arena_for(self, files: Sequence[PackedFile], on: Collection[torch.device]) -> Arena | None:
        """An arena that is large enough, or None, with a warning, if there isn't the memory for one."""
        size = Arena.size_for(files)
        was_forecast = self._take_over()
        # Later on, a small save may be a partial one, and says nothing about the next.
        if size > self._capacity() or (was_forecast and not self._suits(size)):
            self._free()  # The old one goes first, so that there are never two.
        if self._memory is None:
            with contextlib.suppress(MemoryError, OSError):
                if fits_in_memory(size):
                    self._memory = allocate(size)
        if self._memory is None:
            message = (
                f"A snapshot of {size / 1e6:,.0f} MB doesn't fit in memory, so training waits while the state is "
                "written. Give the job more memory, or pass background=False to do so without this warning."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=5)
            return None
        return self._arena_on(self._memory, on)

    def release(self) -> None:
        self._take_over()
        self._free()

    def _take_over(self) -> bool:
        """Cuts the preparation short and waits for it. Returns whether there was one."""
        self._forget_parents()
        if self._preparing is None:
            return False
        self._hurry.set()
        self._preparing.join()
        self._preparing = None
        self._hurry.clear()
        return True

    def _forget_parents(self) -> None:
        """A forked child has neither its parent's thread nor the contents of the memory."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._preparing = None
            self._free()

    def _free(self) -> None:
        self._arena = None
        self._memory = None

    def _capacity(self) -> int:
        return 0 if self._memory is None else len(self._memory)

    def _suits(self, size: int) -> bool:
        return size <= self._capacity() <= 2 * size + _MOST_SLACK

    def _touched(self, size: int) -> memoryview | None:
        """New memory whose pages are mapped, unless a save comes first. It is None where memory may get short."""
        # The host's other ranks are doing the same, and loaders may have yet to start their workers.
        if size > _ALWAYS_FITS and size * local_ranks() > available_memory() // 2:
            return None
        memory = allocate(size)
        for start in range(0, size, _TOUCHED_AT_ONCE):
            if self._hurry.is_set():
                break
            touch(memory[start : start + _TOUCHED_AT_ONCE])
        return memory

    def _arena_on(self, memory: memoryview, on: Collection[torch.device]) -> Arena:
        wants_pinning = any(map(streams.can_pin, on))
        if self._arena is None or (wants_pinning and not self._is_pinned):  # The model may have moved since.
            self._arena = Arena([memory], on)
            self._is_pinned = wants_pinning
        return self._arena
