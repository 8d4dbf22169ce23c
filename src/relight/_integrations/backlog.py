"""Saves and removals that run behind training, in the order in which they were asked for."""

import logging
import queue
from collections.abc import Callable

from relight._base.parallel import Task
from relight._native.stager import SaveSettings, Stager

logger = logging.getLogger("relight")

# `ModelCheckpoint` saves "last" straight after the best, and shouldn't have to wait for the disk in between.
_SNAPSHOTS = 2


class Backlog:
    """Each task waits for the one before and passes its error on, so only the last needs watching."""

    def __init__(self, compress: bool) -> None:
        self._stagers = [Stager(SaveSettings(snapshot=True, compress=compress)) for _ in range(_SNAPSHOTS)]
        # Last in, first out: the second takes no memory unless the first is busy.
        self._free: queue.LifoQueue[Stager] = queue.LifoQueue()
        for stager in self._stagers:
            self._free.put(stager)
        self._last: Task | None = None
        self._paths: list[str] = []  # of the tasks that haven't ended

    def save(self, path: str, stage: Callable[[Stager], Callable[[], None]]) -> None:
        self._collect()
        if path in self._paths:  # staging takes the folder's lock
            self.wait()
        stager = self._free.get()
        try:
            write = stage(stager)
        except BaseException:
            self._free.put(stager)
            raise
        before = self._last

        def work() -> None:
            try:
                if before:
                    before.wait()
            finally:
                try:
                    write()
                except BaseException as error:  # the next call raises it, but there may be none
                    logger.error("Saving %s failed: %s", path, error)
                    raise
                finally:
                    self._paths.remove(path)
                    self._free.put(stager)

        self._start(path, work)

    def remove(self, path: str, remove: Callable[[], None]) -> None:
        """Only once every earlier save is durable. If one of them fails, nothing is removed."""
        self._collect()
        if (before := self._last) is None:
            remove()
            return

        def work() -> None:
            try:
                before.wait()
                remove()
            finally:
                self._paths.remove(path)

        self._start(path, work)

    def wait(self) -> None:
        if self._last:
            try:
                self._last.wait()
            finally:
                if self._last.done:
                    self._last = None

    def close(self) -> None:
        try:
            self.wait()
        finally:
            for stager in self._stagers:
                stager.release()

    def _collect(self) -> None:
        if self._last and self._last.done:
            self.wait()

    def _start(self, path: str, work: Callable[[], None]) -> None:
        self._paths.append(path)
        self._last = Task(work, "relight-save")
        self._last.start()
