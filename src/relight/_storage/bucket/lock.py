"""The lock on a folder in a bucket. No store can tell that a holder died, so the newest writer wins."""

import contextlib

from relight._base.errors import CheckpointNotFoundError, RunConflictError, StorageError
from relight._storage.interface import LOCK, Folder
from relight._storage.lock_owner import NamedLock, is_alive


class BucketLock(NamedLock):
    def __init__(self, folder: Folder, key: str) -> None:
        super().__init__(folder.location)
        self._place = folder
        # With its place, so that a lock that was copied along with a live run doesn't hold the copy.
        self._content = f"{self._holder}\n{key}".encode()
        try:
            found = self._read()
            if found is not None and found.endswith(f"\n{key}".encode()) and is_alive(_holder_in(found)):
                raise self._conflict(_holder_in(found), "is being written by")
            folder.publish(LOCK, self._content, found)
        except BaseException:
            self._forget()
            raise

    def check(self) -> None:
        # A lock that is gone counts too: another writer may have come, written and left.
        if (found := self._read()) != self._content:
            raise self._conflict(_holder_in(found or b""), "has been taken over by")

    def close(self) -> None:
        if self._held:
            self._forget()
            with contextlib.suppress(RunConflictError, StorageError):  # a lock that stays behind blocks nobody for long
                self.check()
                self._place.delete([LOCK])

    def _read(self) -> bytes | None:
        try:
            return self._place.read(LOCK, 1 << 16)
        except CheckpointNotFoundError:
            return None


def _holder_in(content: bytes) -> str:
    return content.partition(b"\n")[0].decode(errors="replace")
