"""The lock on a folder in a bucket. No store can tell that an owner died, so the newest writer wins."""

import contextlib
from collections.abc import Sequence

from relight._base.errors import CheckpointNotFoundError, RunConflictError, StorageError
from relight._storage.interface import LOCK, Folder, Note
from relight._storage.lock_owner import LONGEST_RECORD, LockRecord, NamedLock

_TRIES = 5


class BucketLock(NamedLock):
    """Takes the lock when it is made, unless a live process on this host has it.

    An owner on another host is displaced, and learns of that from its next `check`. Every change of the lock is a
    compare-and-set, so a successor sees exactly the notes that were accepted before it came.
    """

    def __init__(self, folder: Folder, key: str, yields_after: float) -> None:
        super().__init__(folder.location, yields_after)
        self._place = folder
        # The lock ends with its own place, so that one which was copied along with a live run doesn't hold the copy.
        self._key = key.encode()
        self._content = b""
        try:
            self._take()
        except BaseException:
            self._forget()
            raise

    def check(self) -> None:
        found = self._read() or b""
        record = LockRecord.decode(found)
        if record.owner != self._owner:
            raise self._lost(record)
        self._content = found  # A change whose reply was lost may have arrived after all.

    def set_notes(self, notes: Sequence[Note]) -> None:
        content = self._record(notes) + self._key
        try:
            self._place.publish(LOCK, content, self._content)
        except RunConflictError:
            self.check()
            self._place.publish(LOCK, content, self._content)
        self._content = content

    def close(self, lasting: Sequence[Note] = ()) -> None:
        if self._held:
            self._forget()
            # A lock that stays behind blocks nobody, since its owner no longer counts as alive.
            with contextlib.suppress(RunConflictError, StorageError):
                self.check()
                if lasting:
                    self._place.publish(LOCK, LockRecord(notes=tuple(lasting)).encode() + self._key, self._content)
                else:
                    self._place.delete([LOCK])

    def _take(self) -> None:
        for tries_left in reversed(range(_TRIES)):
            found = self._read()
            record = LockRecord()
            if found is not None and found.endswith(b"\n" + self._key):
                record = LockRecord.decode(found)
            self._yield_to_later_writer(record)
            if record.is_alive:
                raise self._busy(record)
            self._inherit(record)
            self._content = self._record(self.inherited) + self._key
            try:
                self._place.publish(LOCK, self._content, found)
                return
            except RunConflictError:
                # The old owner may have changed its notes or left just now. Anyone else has beaten us to the lock.
                if not tries_left or LockRecord.decode(self._read() or b"").owner not in (record.owner, ""):
                    raise

    def _read(self) -> bytes | None:
        try:
            return self._place.read(LOCK, LONGEST_RECORD)
        except CheckpointNotFoundError:
            return None
