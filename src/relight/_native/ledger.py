"""What a writer is about to do, written into its lock, so that it can't harm a successor however late it does it.

A writer can freeze between any check and the act that follows, and wake after another has taken over. Two acts could
then hurt: deleting a checkpoint, and replacing a root. So a writer announces each in the lock, which succeeds only
while it still owns the lock. A successor therefore inherits every act that may still come, and defends itself:

- It treats a checkpoint that was to be deleted as gone, and never again uses its folder if the root is still there.
- It rewrites a root that was to be replaced, so that the old writer's compare-and-set fails.
- It adds the old writer to a list of superseded ones, which outlasts the lock. A lock that has been deleted can be
  taken again, and on MinIO even brought back by a late conditional write, but never by a writer on that list.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence

import msgspec

from relight._base.errors import CheckpointNotFoundError, RunConflictError, StorageError
from relight._native import commits
from relight._native.commits import Commit
from relight._native.deletion_planner import Deletion
from relight._storage import SUPERSEDED, Folder, LockGoneError, Note
from relight._storage.lock_owner import read_record

_DELETING = "deleting"
_REPLACING = "replacing"
_UNSAFE = "unsafe"

_REMEMBERED = 1000  # superseded writers
_LONGEST_LIST = 1 << 20  # bytes
_TRIES = 5


def announced_deletions(folder: Folder) -> set[tuple[str, str]]:
    """The folder and the attempt of everything that the writer of a run has last said that it will delete."""
    return {(note.folder, note.attempt) for note in read_record(folder).notes if note.kind == _DELETING}


class Ledger:
    """Owns the lock of a run's folder, or of a checkpoint that stands alone. One thread at a time may use it.

    Args:
        folder_named: Gives the checkpoint's folder that a name in a note or in a plan stands for.
        require_undisturbed: Called if the lock file vanishes, as when a superseded writer closes late. It raises
            unless the folder is as this writer left it, and the lock is then taken again.
        yields_after: As for `Folder.lock`.

    Attributes:
        has_rival: Whether the lock was taken from a writer that may still be running.
        condemned: The folder and the attempt of everything that such a writer may yet delete.
        unsafe_folders: The folders whose root it may yet delete, whoever has written that root.
        unfinished: For each attempt that was to replace a root and may have been killed, its folder.
        was_retaken: Whether the lock has been out of our hands.
    """

    def __init__(
        self,
        folder: Folder,
        folder_named: Callable[[str], Folder],
        require_undisturbed: Callable[[], None],
        yields_after: float = math.inf,
    ) -> None:
        self.folder_named = folder_named
        self.condemned: set[tuple[str, str]] = set()
        self.unsafe_folders: set[str] = set()
        self.unfinished: dict[str, str] = {}
        self.was_retaken = False
        self._folder = folder
        self._require_undisturbed = require_undisturbed
        self._deleting: list[Note] = []
        self._replacing: list[Note] = []
        self._lock = folder.lock(yields_after)
        self.has_rival = self._lock.rival is not None
        self._is_superseded = False
        try:
            self._defend()
        except BaseException:
            self._lock.close(self._lock.inherited)
            raise

    def check(self) -> None:
        """Raises `RunConflictError` if another writer has taken over."""
        self._refuse_if_superseded(read_list=False)
        try:
            self._lock.check()
        except LockGoneError:
            self._retake()

    def announce_deletions(self, deletions: Sequence[Deletion]) -> None:
        """Returns only if this writer still owns the lock, and every successor will know of these deletions."""
        self._deleting = [Note(_DELETING, each.folder, attempt) for each in deletions for attempt in each.attempts]
        if self._deleting:
            self._announce()
        else:
            self.check()

    def retract_deletions(self, folders: Collection[str]) -> None:
        """Takes back what was announced for these folders."""
        self._deleting = [note for note in self._deleting if note.folder not in folders]
        self._announce()

    def announce_replacement(self, folder: str, attempt: str) -> None:
        """Call it before `attempt` writes into a folder that has a root. It returns only if the lock is still ours."""
        self._replacing = [Note(_REPLACING, folder, attempt)]
        self._announce()

    def close(self) -> None:
        """Gives up the lock. Its file stays if it has to warn later writers of an unsafe folder."""
        self._lock.close(self._notes_for_successors(only_unsafe=True))

    def _superseded(self) -> bytes | None:
        try:
            return self._folder.read(SUPERSEDED, _LONGEST_LIST)
        except CheckpointNotFoundError:
            return None

    def _refuse_if_superseded(self, read_list: bool) -> None:
        if read_list and self._lock.token.encode() in (self._superseded() or b""):
            self._is_superseded = True
        if self._is_superseded:
            raise RunConflictError(
                f"{self._folder} has been taken over by another process. Stop this run, or give each its own folder."
            )

    def _list_as_superseded(self, token: str) -> None:
        for _ in range(_TRIES):
            listed = self._superseded()
            tokens = [*(listed or b"").split()[-_REMEMBERED:], token.encode()]
            with contextlib.suppress(RunConflictError):  # A writer before us may be adding its own rival.
                self._folder.publish(SUPERSEDED, b"\n".join(tokens) + b"\n", listed)
                return

    def _defend(self) -> None:
        if self._lock.rival:
            with contextlib.suppress(StorageError):  # A run on a full disk must still be able to start.
                self._list_as_superseded(self._lock.rival)
        for kind, name, attempt, by_rival in self._lock.inherited:
            if kind == _UNSAFE:
                self.unsafe_folders.add(name)
            elif kind == _REPLACING:
                self.unfinished[attempt] = name
                if by_rival:
                    self._fence_root(name, attempt)
            elif kind == _DELETING and by_rival:
                self.condemned.add((name, attempt))
                found = commits.find_commit(self.folder_named(name))
                if isinstance(found, Commit) and found.root.attempt == attempt:
                    self.unsafe_folders.add(name)

    def _fence_root(self, name: str, rivals_attempt: str) -> None:
        found = commits.find_commit(self.folder_named(name))
        if isinstance(found, Commit) and found.root.attempt != rivals_attempt:
            root = msgspec.structs.replace(found.root, revision=found.root.revision + 1)
            with contextlib.suppress(RunConflictError):  # The rival got there first, with all of its files whole.
                commits.publish(found.folder, root, found.data)

    def _notes_for_successors(self, only_unsafe: bool) -> list[Note]:
        """What later writers need to know about earlier ones."""
        notes = [Note(_UNSAFE, name) for name in sorted(self.unsafe_folders)]
        for name, attempt in sorted(self.condemned):
            if name in self.unsafe_folders or not only_unsafe:
                notes.append(Note(_DELETING, name, attempt, by_rival=True))
        return notes

    def _announce(self) -> None:
        self._refuse_if_superseded(read_list=False)
        notes = [*self._notes_for_successors(only_unsafe=False), *self._deleting, *self._replacing]
        try:
            self._lock.set_notes(notes)
        except LockGoneError:
            self._retake()
            self._lock.set_notes(notes)
        self._refuse_if_superseded(read_list=True)

    def _retake(self) -> None:
        self._refuse_if_superseded(read_list=True)
        self._require_undisturbed()
        self._lock.close()
        self._lock = self._folder.lock()
        self.was_retaken = True
        try:
            self._require_undisturbed()
            self._defend()
        except BaseException:
            self._lock.close(self._lock.inherited)
            raise
        self._lock.set_notes([*self._notes_for_successors(only_unsafe=False), *self._replacing])
