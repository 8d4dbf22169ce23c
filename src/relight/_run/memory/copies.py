"""Copies each snapshot's parts from other nodes into this node's memory, behind training."""

import logging
import threading
import time
import warnings

from relight._base.errors import CheckpointWarning
from relight._base.parallel import Task
from relight._ranks.wording import sendable_text
from relight._ranks.world import Meeting
from relight._run.memory.slots import CopyFiles
from relight._run.peers import Peers
from relight._storage import Folder

logger = logging.getLogger("relight")

_PATIENCE = 2.0  # How many seconds after a copy has begun training may still wait for it.


class Copies:
    """Runs one copy at a time, on a thread of its own, which owns `files` until it ends.

    A snapshot's save thread calls `start`. The training thread calls the rest, once that save has ended.
    """

    def __init__(self, peers: Peers, files: CopyFiles) -> None:
        self.files = files
        self._peers = peers
        self._task: Task | None = None
        self._ended = threading.Event()
        self._ended.set()
        self._started = 0
        self._deadline = 0.0
        self._was_slow = False
        self._failure: str | None = None
        self._has_logged = False
        self._has_warned = False

    def start(self, folder: Folder, attempt: str) -> None:
        """Takes a snapshot that every node has committed, and returns at once."""
        self._started += 1
        self._ended.clear()
        # Where copies are known to take longer, waiting for a part of each would only slow training down.
        self._deadline = time.monotonic() + (0 if self._was_slow else _PATIENCE)
        self._task = Task(lambda: self._copy(folder, attempt), "relight-copies")
        self._task.start()

    def wait_briefly(self) -> bool:
        """Returns whether this rank has made its copies, and its peers theirs of its part. It waits only a moment."""
        return self._ended.wait(max(0.0, self._deadline - time.monotonic()))

    def have_ended(self, meeting: Meeting) -> bool:
        """Collective. Whether no rank is still copying the last snapshot, so that the one before it can go."""

        def judge(messages: list[tuple[bool, str | None]]) -> tuple[bool, str | None]:
            return all(ended for ended, _ in messages), next((why for _, why in messages if why), None)

        have_ended, failure = meeting.decide((self.wait_briefly(), self._failure), judge)
        if meeting.world.rank == 0:
            self._tell_of(have_ended, failure)
        return have_ended

    def close(self) -> None:
        """Cuts off a copy that is under way."""
        self._peers.close()
        if self._task:
            self._task.join()
        self.files.close()

    def _tell_of(self, have_ended: bool, failure: str | None) -> None:
        if not have_ended and not self._has_logged:
            self._has_logged = True
            logger.warning("Copies to other nodes take longer than the time between snapshots, so some are left out.")
        if failure and not self._has_warned:
            self._has_warned = True
            message = f"The snapshots in memory may not survive the loss of a node, since a copy has failed: {failure}"
            warnings.warn(message, CheckpointWarning, stacklevel=1)

    def _copy(self, folder: Folder, attempt: str) -> None:
        began = time.monotonic()
        try:
            try:
                self._peers.copy(folder, attempt, lambda name, size: self.files.writer(folder, name, size))
                self.files.delete_spares()
            finally:
                self._peers.thank()
            self._peers.wait_for_thanks(self._started)
        except Exception as error:  # It is told at the next snapshot, since a peer that ends its job cuts a copy off.
            self._failure = sendable_text(error)
        finally:
            self._was_slow = time.monotonic() - began > _PATIENCE
            self._ended.set()
