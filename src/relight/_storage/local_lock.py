"""The lock on a local folder: `flock` where there is one, and otherwise the holder's name in a file."""

import contextlib
import errno
import fcntl
import os
import weakref
from collections.abc import Callable

from relight._storage.lock_owner import NamedLock, is_alive


class LocalLock(NamedLock):
    def __init__(self, path: str, folder: str) -> None:
        self._path = path
        self._close: Callable[[], object] = lambda: None
        super().__init__(folder)
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            self._close = finalizer = weakref.finalize(self, os.close, fd)
            finalizer.atexit = False  # a write may still be finishing then
            try:
                if self._take(fd):
                    break
            except BaseException:
                self._forget()
                raise
            self._close()

    def _take(self, fd: int) -> bool:
        """False if the last holder unlinked this file while we opened it."""
        holder = os.pread(fd, 1024, 0).decode(errors="replace")
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            busy = False
        except OSError as error:
            busy = error.errno in (errno.EAGAIN, errno.EACCES) or is_alive(holder)
        if busy:
            raise self._conflict(holder, "is being written by")
        try:
            if not os.path.samestat(os.fstat(fd), os.stat(self._path)):
                return False
        except FileNotFoundError:
            return False
        os.ftruncate(fd, 0)
        data = self._holder.encode()
        try:
            while data:
                data = data[os.write(fd, data) :]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a run on a full disk can still resume and prune
                raise
        return True

    def check(self) -> None:
        if holder := self._other_holder():
            raise self._conflict(holder, "has been taken over by")

    def close(self) -> None:
        if self._held and not self._other_holder():
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._forget()

    def _forget(self) -> None:
        with contextlib.suppress(OSError):  # the descriptor and its lock are gone even if closing reports an error
            self._close()
        super()._forget()

    def _other_holder(self) -> str | None:
        try:
            with open(self._path, errors="replace") as file:
                holder = file.read(1024)
        except OSError:
            return None
        return None if self._holder.startswith(holder) else holder
