"""The lock on a local folder: `flock` where there is one, and otherwise the holder's name in a file."""

import contextlib
import errno
import fcntl
import os
import weakref
from collections.abc import Callable

from relight._storage.lock_owner import NamedLock, is_alive

_LONGEST_HOLDER = 1024  # Bytes of the lock file that are read.


class LocalLock(NamedLock):
    """Takes the lock when it is made, and owns the lock file's descriptor, which the system closes if we die."""

    def __init__(self, path: str, folder: str) -> None:
        self._path = path
        self._close_fd: Callable[[], object] = lambda: None
        super().__init__(folder)
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            finalizer = weakref.finalize(self, os.close, fd)
            finalizer.atexit = False  # A background save may still need the lock while the interpreter exits.
            self._close_fd = finalizer
            try:
                if self._take(fd):
                    break
            except BaseException:
                self._forget()
                raise
            self._close_fd()

    def _take(self, fd: int) -> bool:
        """Locks the open file and signs it, or raises `RunConflictError`.

        Returns False if the last holder unlinked this file as we opened it, so that it has to be opened again.
        """
        holder = os.pread(fd, _LONGEST_HOLDER, 0).decode(errors="replace")
        if not _try_to_lock(fd, holder):
            raise self._conflict(holder, "is being written by")
        if not self._is_lock_file(fd):
            return False
        self._sign(fd)
        return True

    def _is_lock_file(self, fd: int) -> bool:
        try:
            return os.path.samestat(os.fstat(fd), os.stat(self._path))
        except FileNotFoundError:
            return False

    def _sign(self, fd: int) -> None:
        """Replaces the file's content with our name."""
        os.ftruncate(fd, 0)
        unwritten = self._holder.encode()
        try:
            while unwritten:
                count = os.write(fd, unwritten)
                unwritten = unwritten[count:]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A run on a full disk can still resume and prune.
                raise

    def check(self) -> None:
        holder = self._other_holder()
        if holder:
            raise self._conflict(holder, "has been taken over by")

    def close(self) -> None:
        if self._held and not self._other_holder():
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._forget()

    def _forget(self) -> None:
        with contextlib.suppress(OSError):  # The descriptor and its lock are gone even if closing reports an error.
            self._close_fd()
        super()._forget()

    def _other_holder(self) -> str | None:
        """Returns the name in the lock file, if it has one that isn't ours."""
        try:
            with open(self._path, errors="replace") as file:
                holder = file.read(_LONGEST_HOLDER)
        except OSError:
            return None
        if self._holder.startswith(holder):  # On a full disk, only a part of our name may have been written.
            return None
        return holder


def _try_to_lock(fd: int, holder: str) -> bool:
    """Tells whether the lock is ours to take. `holder` is the name that the file had in it."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        return not is_alive(holder)  # This file system has no `flock`, so the name decides.
    return True
