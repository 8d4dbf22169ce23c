"""A local folder whose content only its owner can read, since every user of a host shares `/dev/shm`."""

import contextlib
import os
import stat

from relight._base.errors import StorageError
from relight._storage import LOCK, FileWriter, Lock
from relight._storage.local import LocalFolder
from relight._storage.system_calls import translated


class PrivateFolder(LocalFolder):
    """Nothing in it is durable, so it doesn't sync folders."""

    def child(self, name: str) -> "PrivateFolder":
        return PrivateFolder(self.path_of(name), self._at(name))

    def create(self) -> None:
        with translated("create the folder", self.location):
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            if not is_own_folder(self.path):
                raise StorageError(f"{self} is a link, or belongs to another user. Give Memory another folder.")

    def writer(self, name: str, size: int) -> FileWriter:
        writer = super().writer(name, size)
        self._hide(name)
        return writer

    def lock(self) -> Lock:
        lock = super().lock()
        self._hide(LOCK)
        return lock

    def sync(self) -> None:
        pass

    def _hide(self, name: str) -> None:
        with contextlib.suppress(OSError):  # The folder's own mode already keeps other users out.
            os.chmod(self._at(name), 0o600)


def is_own_folder(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
