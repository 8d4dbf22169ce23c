"""Copies the durable checkpoints of `each_node` between the nodes, behind training."""

import atexit
import contextlib
import os
import threading

from relight._base.errors import CheckpointError
from relight._native import commits
from relight._native.commits import Commit
from relight._run.common_step import CommonStep
from relight._run.peers import Peers
from relight._run.worker import Worker, warn_from_worker
from relight._storage import Folder


class PeerQueue:
    """Has this rank's `Peers` copy each checkpoint, on a thread of its own. No save waits for it.

    It takes the goal of `common` first, and then the newest. One that has been pruned by then is skipped, and one that
    can't be copied gives a warning. Its `Run` calls the public methods, and `_mutex` guards `_waiting`.
    """

    def __init__(self, peers: Peers, common: CommonStep) -> None:
        self.common = common
        self._peers = peers
        self._added = 0
        self._worker = Worker(self._copy_waiting, "relight-copies")
        self._pid = os.getpid()
        self._mutex = threading.Lock()
        self._waiting: dict[str, Folder] = {}  # by attempt, oldest first
        atexit.register(self._close_at_exit)

    def add(self, folder: Folder, attempt: str) -> None:
        """Takes a checkpoint that every node has committed, and returns at once."""
        self._added += 1
        with self._mutex:
            self._waiting[attempt] = folder
        self._worker.wake()

    def drain(self) -> None:
        """Waits until this rank has made its copies, and its peers have made theirs of its part."""
        self._worker.wait()
        self._peers.wait_for_thanks(self._added)

    def close(self) -> None:
        atexit.unregister(self._close_at_exit)
        self._peers.close()
        self._worker.join()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._peers.wait_for_thanks(self._added)

    def _copy_waiting(self) -> None:
        while taken := self._take():
            attempt, folder = taken
            try:
                self._copy(folder, attempt)
            finally:
                self._peers.thank()

    def _take(self) -> tuple[str, Folder] | None:
        with self._mutex:
            goal = self.common.goal
            if goal in self._waiting:
                return goal, self._waiting.pop(goal)
            return self._waiting.popitem() if self._waiting else None

    def _copy(self, folder: Folder, attempt: str) -> None:
        try:
            if not _is_committed_in(folder, attempt):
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
            if not _is_committed_in(folder, attempt):
                return
        warn_from_worker(
            f"{folder} is saved, but has fewer copies than it should, since one could not be made: {error}"
        )


def _is_committed_in(folder: Folder, attempt: str) -> bool:
    found = commits.find_commit(folder)
    return isinstance(found, Commit) and found.root.attempt == attempt
