"""The lock on a local folder: `flock` where there is one, and otherwise the owner's name in a file."""

import contextlib
import errno
import fcntl
import os
import time
import weakref
from collections.abc import Callable, Sequence

from relight._storage.interface import Note, pending_name
from relight._storage.lock_owner import LONGEST_RECORD, LockRecord, NamedLock
from relight._storage.system_calls import fsync, retried, translated

# A network file system keeps a crashed host's `flock` until that host's lease ends, which on NFS takes 90 seconds.
_LEASE_SECONDS = 100.0
_POLL_SECONDS = 0.25


class LocalLock(NamedLock):
    """Takes the lock when it is made, and owns the lock file's descriptor, which the system closes if we die.

    An owner writes only to the file that it opened. A writer that takes over from another host puts a new file in its
    place, and then reads the old one's notes. So whatever the old owner writes later, nobody sees it.
    """

    def __init__(self, path: str, folder: str, yields_after: float) -> None:
        self._path = path
        self._fd = -1
        self._close_fd: Callable[[], object] = lambda: None
        self._size = 0
        super().__init__(folder, yields_after)
        deadline = time.monotonic() + _LEASE_SECONDS
        try:
            while not self._take(deadline):
                self._close_fd()
        except BaseException:
            self._forget()
            raise

    def check(self) -> None:
        with translated("check the lock of", self._folder):
            try:
                fd = retried(os.open, self._path, os.O_RDONLY)  # Unlike `stat`, this makes NFS ask the server.
            except (FileNotFoundError, NotADirectoryError):
                raise self._lost(LockRecord()) from None
            try:
                found = _read(fd)
                is_our_file = self._held and os.path.sameopenfile(fd, self._fd)
            finally:
                _close_quietly(fd)
        # On a full disk, little or nothing of our name may have been written.
        is_ours = found.owner == self._owner or (is_our_file and self._is_unsigned(found))
        if not is_ours:
            raise self._lost(found)

    def set_notes(self, notes: Sequence[Note]) -> None:
        with translated("write the lock of", self._folder):
            try:
                self._write(self._record(notes))
                fsync(self._fd)  # Another host can see the notes only once they have reached the server.
            except OSError as error:
                if error.errno == errno.ESTALE:  # Another host has replaced the file.
                    self.check()
                if not _is_full(error):
                    raise
        self.check()

    def close(self, lasting: Sequence[Note] = ()) -> None:
        if self._held:
            with contextlib.suppress(Exception):  # A lock file that stays behind blocks nobody.
                self.check()
                if lasting:
                    self._write(LockRecord(notes=tuple(lasting)).encode())
                else:
                    os.unlink(self._path)
        self._forget()

    def _is_unsigned(self, found: LockRecord) -> bool:
        return not found.has_owner or self._owner.startswith(found.owner)

    def _take(self, deadline: float) -> bool:
        """Tries once to take the lock. It returns False if it is worth trying again."""
        try:
            fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            is_writable = True
        except PermissionError:
            if not os.path.exists(self._path):
                raise
            fd = os.open(self._path, os.O_RDONLY)  # A colleague's file, in a folder that we may both write.
            is_writable = False
        self._own(fd)

        if not _try_to_lock(fd):
            found = _read(fd)
            self._yield_to_later_writer(found)
            if not found.is_from_elsewhere or time.monotonic() > deadline:
                raise self._busy(found)
            time.sleep(_POLL_SECONDS)
            return False
        if not self._is_lock_file(fd):  # The last owner unlinked it as we opened it.
            return False

        found = _read(fd)
        self._yield_to_later_writer(found)
        self._inherit(found)
        if is_writable and self.rival is None:
            os.ftruncate(fd, min(os.fstat(fd).st_size, LONGEST_RECORD))
            self._size = os.fstat(fd).st_size
            self._write(self._record(self.inherited))
            return True
        try:
            self._replace_file(fd, found)
        except FileNotFoundError:  # The old owner took our new file for debris.
            return False
        return True

    def _replace_file(self, old_fd: int, found: LockRecord) -> None:
        close_old = self._close_fd
        new_path = pending_name(self._path)
        try:
            self._own(os.open(new_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))
            _try_to_lock(self._fd)
            self._write(self._record(self.inherited))
            os.replace(new_path, self._path)
            with contextlib.suppress(OSError):
                latest = _read(old_fd)
                if latest.owner == found.owner and latest.notes and latest != found:
                    self._inherit(latest)
                    self._write(self._record(self.inherited))
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(new_path)
            raise
        finally:
            close_old()

    def _own(self, fd: int) -> None:
        finalizer = weakref.finalize(self, _close_quietly, fd)
        finalizer.atexit = False  # A background save may still need the lock while the interpreter exits.
        self._fd = fd
        self._close_fd = finalizer
        self._size = 0

    def _is_lock_file(self, fd: int) -> bool:
        try:
            return os.path.samestat(os.fstat(fd), os.stat(self._path))
        except FileNotFoundError:
            return False

    def _write(self, record: bytes) -> None:
        """Writes over the file's content. Padding and not truncating it leaves no moment at which it is empty."""
        record = record.ljust(self._size)
        self._size = len(record)
        done = 0
        try:
            while done < len(record):
                done += retried(os.pwrite, self._fd, record[done:], done)
        except OSError as error:
            if not _is_full(error):  # A run on a full disk can still resume and prune.
                raise

    def _forget(self) -> None:
        self._close_fd()
        self._fd = -1
        super()._forget()


def _read(fd: int) -> LockRecord:
    size = min(retried(os.fstat, fd).st_size, LONGEST_RECORD)
    return LockRecord.decode(retried(os.pread, fd, size, 0))


def _is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _close_quietly(fd: int) -> None:
    with contextlib.suppress(OSError):  # The descriptor and its lock are gone even if closing reports an error.
        os.close(fd)


def _try_to_lock(fd: int) -> bool:
    """Tells whether the lock is ours to take."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        return not _read(fd).is_alive  # This file system has no `flock`, so the name decides.
    return True
