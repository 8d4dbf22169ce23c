"""A local folder whose content only its owner can read, since every user of a host shares `/dev/shm`."""

import contextlib
import math
import mmap
import os
import stat
import threading

from relight._base.errors import StorageError
from relight._storage import LOCK, FileReader, FileWriter, Lock
from relight._storage.local import LocalFolder
from relight._storage.local_files import LocalReader
from relight._storage.system_calls import translated

_SECTOR = 512  # the unit of `st_blocks`


class _MappingReader(LocalReader):
    """Can map its file, which is safe here: no slot is written or cut short while a reader has it open."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._mapping_turn = threading.Lock()
        self._mapping: memoryview | None = None

    def mapped(self) -> memoryview | None:
        with self._mapping_turn, contextlib.suppress(OSError, ValueError):
            # Reading a hole would need a page, for which a full tmpfs gives SIGBUS.
            if self._mapping is None and os.fstat(self._plain_fd).st_blocks * _SECTOR >= self.size:
                self._mapping = memoryview(mmap.mmap(self._plain_fd, self.size, access=mmap.ACCESS_COPY))
        return self._mapping

    def close(self) -> None:
        self._mapping = None
        super().close()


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

    def reader(self, name: str) -> FileReader:
        with translated("read", self.path_of(name)):
            return _MappingReader(self._at(name))

    def writer(self, name: str, size: int) -> FileWriter:
        writer = super().writer(name, size)
        self._hide(name)
        return writer

    def lock(self, yields_after: float = math.inf) -> Lock:
        lock = super().lock(yields_after)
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
