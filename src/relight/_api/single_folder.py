"""A folder that holds one checkpoint, with no run around it."""

import contextlib

from relight._base.errors import RunConflictError, StorageError
from relight._native import commits, deleter, schema
from relight._native.commits import Commit
from relight._native.committer import Destination, Label
from relight._native.copier import Copier
from relight._native.deletion_planner import plan_deletions
from relight._native.ledger import Ledger
from relight._native.topology import find_leaders
from relight._ranks.world import Meeting
from relight._storage import Folder


class SingleFolder:
    """The `SaveTarget` of one save. Rank 0 owns the folder's lock from `reserve` until `finish` or `abort`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._ledger: Ledger | None = None
        self._root: bytes | None = None  # as this writer last saw it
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
        return Destination(
            folder=self._folder, leaders=leaders, ledger=self._ledger, attempt=attempt, sequence=sequence
        )

    def finish(self, published: Commit | None) -> None:
        with self._cleanup:
            if published:
                self._root = published.data
                # The checkpoint is durable. If the old files can't be cleared, the next writer here tries again.
                with contextlib.suppress(StorageError, RunConflictError):
                    self._clear()

    def abort(self) -> None:
        self._cleanup.close()

    def remove(self) -> None:
        """Deletes the checkpoint, unless its root is damaged."""
        with self._cleanup:
            self._cleanup.callback(self._folder.delete_if_empty)
            self._lock()
            self._clear(root_too=True)

    def remove_debris(self) -> None:
        """Deletes what killed saves have left, and the folder too if there is nothing else in it."""
        with self._cleanup:
            self._cleanup.callback(self._folder.delete_if_empty)
            self._lock()
            self._clear()

    def receive(self, commit: Commit, copier: Copier) -> None:
        """Puts a copy of a checkpoint here. What was here before stays whole until the copy is."""
        with self._cleanup:
            self._claim(commit.root.attempt)
            assert self._ledger
            copier.copy_files(commit, self._folder)
            self.finish(commits.publish_as_owner(self._folder, commit.root, self._ledger.check))

    def _claim(self, attempt: str | None = None) -> tuple[str, int]:
        """Locks the folder and clears its debris. Returns the attempt and the sequence number for its next commit."""
        folder = self._folder
        entry = folder.own_entry()
        _refuse_if_occupied(folder, is_file=entry is not None and not entry.is_folder)
        if entry is None:  # Locking makes the folder, and a failed save shouldn't leave it behind.
            self._cleanup.callback(folder.delete_if_empty)
        ledger = self._lock()
        self._clear()  # Otherwise each killed overwrite would take more of the disk.

        attempt = attempt or schema.new_attempt()
        earlier = []
        if self._root is not None:
            ledger.announce_replacement(folder.name, attempt)
            if isinstance(old := commits.find_commit(folder), Commit):
                earlier.append(old)
        if commits.is_step_of_run(folder):  # A folder that is named as a step follows its neighbours.
            earlier += commits.scan(folder.parent()).commits
        return attempt, 1 + max((commit.root.sequence for commit in earlier), default=0)

    def _lock(self) -> Ledger:
        self._ledger = Ledger(self._folder, lambda _: self._folder, self._require_undisturbed)
        self._cleanup.callback(self._unlock)
        self._root = commits.root_bytes(self._folder)
        return self._ledger

    def _unlock(self) -> None:
        assert self._ledger
        # The ledger refers back to this object. If it were kept, only the garbage collector could free the two.
        ledger, self._ledger = self._ledger, None
        ledger.close()

    def _require_undisturbed(self) -> None:
        if commits.root_bytes(self._folder) != self._root:
            raise RunConflictError(f"Another process wrote {self._folder} meanwhile. Give each its own folder.")

    def _clear(self, root_too: bool = False) -> None:
        assert self._ledger
        listing = deleter.look_at(self._folder, is_step=False)
        unwanted = [(listing.name, listing.attempt)] if root_too and listing.attempt else []
        plan = plan_deletions([listing], unwanted=unwanted, failed=self._ledger.unfinished)
        plan = [deletion for deletion in plan if deletion.files or deletion.root]  # The lock keeps the folder in use.
        for error in deleter.carry_out(plan, self._ledger).values():
            raise error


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
