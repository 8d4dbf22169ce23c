"""A folder that holds one checkpoint, with no run around it."""

import contextlib

from relight._base.errors import RunConflictError, StorageError
from relight._native import commits, schema
from relight._native.commits import Commit
from relight._native.committer import Destination, Label
from relight._native.topology import find_leaders
from relight._ranks.world import Meeting
from relight._storage import Folder, Lock


class SingleFolder:
    """The `SaveTarget` of one save. Rank 0 owns the folder's lock from `reserve` until `finish` or `abort`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock: Lock | None = None
        self._cleanup = contextlib.ExitStack()

    @property
    def location(self) -> str:
        return self._folder.location

    def reserve(self, label: Label, meeting: Meeting) -> Destination:
        try:
            attempt, sequence = meeting.ask_first(self._claim)
            leaders = find_leaders(self._folder, meeting, each_node=False)
        except BaseException:
            self.abort()
            raise
        return Destination(folder=self._folder, leaders=leaders, lock=self._lock, attempt=attempt, sequence=sequence)

    def finish(self, published: Commit | None) -> None:
        with self._cleanup:
            if published:
                with contextlib.suppress(StorageError):  # The checkpoint is durable, and the next save tries again.
                    commits.clear(self._folder, [published.root.attempt])

    def abort(self) -> None:
        self._cleanup.close()

    def _claim(self) -> tuple[str, int]:
        """Locks the folder and clears its debris. Returns the attempt and the sequence number for its next commit."""
        folder = self._folder
        entry = folder.parent().stat(folder.name) if folder.name else None
        _refuse_if_occupied(folder, is_file=entry is not None and not entry.is_folder)
        if entry is None:  # Locking makes the folder, and a failed save shouldn't leave it behind.
            self._cleanup.callback(folder.delete_if_empty)
        self._lock = self._cleanup.enter_context(folder.lock())

        earlier = []
        old = commits.find_commit(folder)
        if old is None:
            commits.clear(folder)
        elif isinstance(old, Commit):
            commits.clear_around(old)  # Otherwise each killed overwrite would take more of the disk.
            earlier.append(old)
        if schema.step_of(folder.name) is not None:  # A folder that is named as a step follows its neighbours.
            earlier += commits.scan(folder.parent()).commits
        return schema.new_attempt(), 1 + max((commit.root.sequence for commit in earlier), default=0)


def _refuse_if_occupied(folder: Folder, is_file: bool) -> None:
    if is_file:
        problem = "is a file"
    elif commits.is_checkpoint(folder) or commits.holds_only_ours(folder):
        return
    elif commits.scan(folder).commits:
        problem = "holds a run, which only a Checkpointer adds to"
    else:
        problem = "holds files that aren't a relight checkpoint"
    raise RunConflictError(f"{folder} {problem}, so nothing was written. Name a new or empty folder.")
