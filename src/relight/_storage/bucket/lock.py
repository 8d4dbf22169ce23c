"""The lock on a folder in a bucket. No store can tell that a holder died, so the newest writer wins."""

import contextlib

from relight._base.errors import CheckpointNotFoundError, RunConflictError, StorageError
from relight._storage.interface import LOCK, Folder
from relight._storage.lock_owner import NamedLock, is_alive


class BucketLock(NamedLock):
    """Takes the lock when it is made, unless a live process on this host has it.

    A holder on another host is displaced, and learns of that from its next `check`.
    """

    def __init__(self, folder: Folder, key: str) -> None:
        super().__init__(folder.location)
        self._place = folder
        # The lock names its own place, so that one which was copied along with a live run doesn't hold the copy.
        place_line = f"\n{key}".encode()
        self._content = self._holder.encode() + place_line
        try:
            found = self._read()
            if found is not None and found.endswith(place_line):
                holder = _holder_in(found)
                if is_alive(holder):
                    raise self._conflict(holder, "is being written by")
            folder.publish(LOCK, self._content, found)
        except BaseException:
            self._forget()
            raise

    def check(self) -> None:
        # A lock that is gone counts too: another writer may have come, written and left.
        found = self._read()
        if found != self._content:
            raise self._conflict(_holder_in(found or b""), "has been taken over by")

    def close(self) -> None:
        if self._held:
            self._forget()
            # A lock that stays behind blocks nobody, since its holder no longer counts as alive.
            with contextlib.suppress(RunConflictError, StorageError):
                self.check()
                self._place.delete([LOCK])

    def _read(self) -> bytes | None:
        try:
            return self._place.read(LOCK, 1 << 16)
        except CheckpointNotFoundError:
            return None


def _holder_in(content: bytes) -> str:
    return content.partition(b"\n")[0].decode(errors="replace")
