"""Copies the durable checkpoints of `each_node` between the nodes, behind training."""

import atexit
import contextlib
import os
import threading
import warnings

from relight._base.errors import CheckpointError, CheckpointWarning
from relight._base.parallel import Task
from relight._native import commits
from relight._native.commits import Commit
from relight._run.common_step import CommonStep
from relight._run.peers import Peers
from relight._storage import Folder


class PeerQueue:
    """Has this rank's `Peers` copy each checkpoint, on a thread of its own. No save waits for it.

    It takes the goal of `common` first, and then the newest. One that has been pruned by then is skipped, and one that
    can't be copied gives a warning. Its `Run` calls the public methods, and `_mutex` guards what both sides use.
    """

    def __init__(self, peers: Peers, common: CommonStep) -> None:
        self.common = common
        self._peers = peers
        self._added = 0
        self._task: Task | None = None
        self._pid = os.getpid()
        self._mutex = threading.Lock()
        self._waiting: dict[str, Folder] = {}  # by attempt, oldest first
        self._is_running = False
        atexit.register(self._close_at_exit)

    def add(self, folder: Folder, attempt: str) -> None:
        """Takes a checkpoint that every node has committed, and returns at once."""
        self._added += 1
        with self._mutex:
            self._waiting[attempt] = folder
            was_running = self._is_running
            self._is_running = True
        if not was_running:
            self._task = Task(self._run, "relight-copies")
            self._task.start()

    def drain(self) -> None:
        """Waits until this rank has made its copies, and its peers have made theirs of its part."""
        if self._task:
            self._task.wait()
        self._peers.wait_for_thanks(self._added)

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        self._peers.close()
        if self._task:
            self._task.join()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._peers.wait_for_thanks(self._added)

    def _run(self) -> None:
        try:
            while taken := self._take():
                attempt, folder = taken
                try:
                    self._copy(folder, attempt)
                finally:
                    self._peers.thank()
        except BaseException:
            with self._mutex:
                self._is_running = False
            raise

    def _take(self) -> tuple[str, Folder] | None:
        with self._mutex:
            goal = self.common.goal
            if goal in self._waiting:
                return goal, self._waiting.pop(goal)
            self._is_running = bool(self._waiting)
            return self._waiting.popitem() if self._waiting else None

    def _copy(self, folder: Folder, attempt: str) -> None:
        try:
            if not _holds(folder, attempt):
                return
            self._peers.copy(folder, attempt)
        except CheckpointError as error:
            self.common.give_up(attempt)
            is_wanted = attempt in (self.common.goal, self.common.last)
            if is_wanted or not isinstance(error, FileNotFoundError):  # The peer may only have pruned it sooner.
                self._warn_unless_pruned(folder, attempt, error)
        else:
            self.common.report(attempt)

    def _warn_unless_pruned(self, folder: Folder, attempt: str, error: CheckpointError) -> None:
        with contextlib.suppress(CheckpointError):
            if not _holds(folder, attempt):
                return
        message = f"{folder} is saved, but has fewer copies than it should, since one could not be made: {error}"
        with contextlib.suppress(CheckpointWarning):  # A filter may have made it an error, which nobody would catch.
            warnings.warn(message, CheckpointWarning, stacklevel=1)


def _holds(folder: Folder, attempt: str) -> bool:
    found = commits.find_commit(folder)
    return isinstance(found, Commit) and found.root.attempt == attempt
