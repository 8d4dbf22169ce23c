"""Reads and writes one file on a file system, with direct I/O where that is possible."""

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Callable
from typing import TypeVar

from relight._base.errors import CheckpointNotFoundError
from relight._base.memory import ALIGNMENT, address_of
from relight._storage.interface import FileReader, FileWriter
from relight._storage.system_calls import UNSUPPORTED, can_preallocate, fsync, is_on_fuse, retried, translated

T = TypeVar("T")

_SMALL = 1 << 18  # Below this many bytes, direct I/O and preallocation cost more than they save.
_TURN_SECONDS = 5.0  # How long a part waits for those before it, before it is set aside in memory.


class _OpenFile:
    """A file opened twice: for direct I/O of aligned parts where the system allows, and plainly for the rest.

    It owns both descriptors. Any number of threads may transfer at once, and `close` comes after they have all ended.
    """

    def __init__(self, path: str, flags: int) -> None:
        self._path = path
        self._plain_fd = retried(os.open, path, flags, 0o666)
        self._direct_fd: int | None = None
        self._open_fds = [self._plain_fd]

    def _open_direct(self, flags: int, size: int) -> None:
        """Opens the second descriptor, if the file is large enough to gain by it and the system allows it."""
        if size < _SMALL or not hasattr(os, "O_DIRECT"):
            return
        with contextlib.suppress(OSError):
            fd = os.open(self._path, flags | os.O_DIRECT)
            self._open_fds.append(fd)
            # Another process may have replaced the file since it was first opened.
            if os.path.sameopenfile(self._plain_fd, fd):
                self._direct_fd = fd

    def _transfer(self, offset: int, data: memoryview, writing: bool) -> int:
        """Reads or writes once, and returns the number of bytes moved, which may be only a part of `data`."""
        direct_fd = self._direct_fd  # Read once, because another thread may clear it.
        if direct_fd is not None and _suits_direct_io(offset, data):
            whole_pages = data[: len(data) // ALIGNMENT * ALIGNMENT]
            try:
                return _read_or_write(direct_fd, offset, whole_pages, writing)
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                self._direct_fd = None  # Some file systems accept the flag and then refuse the transfer.
        return _read_or_write(self._plain_fd, offset, data, writing)

    def close(self) -> None:
        while self._open_fds:
            with contextlib.suppress(OSError):  # Whatever mattered has been reported by fsync.
                os.close(self._open_fds.pop())


def _suits_direct_io(offset: int, data: memoryview) -> bool:
    if len(data) < ALIGNMENT or data.readonly:  # `address_of` can't take read-only memory.
        return False
    return offset % ALIGNMENT == 0 and address_of(data) % ALIGNMENT == 0


def _read_or_write(fd: int, offset: int, data: memoryview, writing: bool) -> int:
    if writing:
        return os.pwrite(fd, data, offset)
    return os.preadv(fd, [data], offset)


class LocalReader(_OpenFile, FileReader):
    """Reads the regular file that a path led to when it was opened, and never a mix of it and its replacement."""

    def __init__(self, path: str) -> None:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        super().__init__(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = retried(os.fstat, self._plain_fd)
            if not stat.S_ISREG(status.st_mode):
                raise CheckpointNotFoundError(f"{path} is not a regular file.")
        except BaseException:
            self.close()
            raise
        self.size = status.st_size
        self._version = (status.st_ino, status.st_size, status.st_mtime_ns)
        self._open_direct(os.O_RDONLY, self.size)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = min(len(buffer), self.size - offset)
        done = 0
        with translated("read", self._path):
            while done < wanted:
                count = retried(self._read_some, offset + done, buffer[done:])
                if not count:
                    break
                done += count
        return done

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        try:
            return self._transfer(offset, buffer, writing=False)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        # A stale NFS handle never recovers. Opening the name again leads to the same file, or shows that another
        # host has replaced it.
        with LocalReader(self._path) as fresh:
            if fresh._version != self._version:
                raise CheckpointNotFoundError(f"{self._path} was replaced while being read.")
            return fresh._transfer(offset, buffer, writing=False)


def takes_only_whole_files(probe: str) -> bool:
    """Whether a file can only be written once, from start to end, as on some mounted buckets.

    `probe` is an unused path in the folder in question. A file is made there for a moment, but only on FUSE.
    """
    with contextlib.ExitStack() as cleanup:
        folder_fd = retried(os.open, os.path.dirname(probe), os.O_RDONLY)
        cleanup.callback(_quietly, os.close, folder_fd)
        if not is_on_fuse(folder_fd):
            return False
        cleanup.callback(_quietly, os.unlink, probe)
        try:
            fd = os.open(probe, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            cleanup.callback(_quietly, os.close, fd)
            os.pwrite(fd, b"?", 0)
            os.pread(fd, 1, 0)
        except OSError as error:
            return error.errno in (errno.EPERM, errno.EBADF, *UNSUPPORTED)
        return False


def _quietly(call: Callable[[T], None], argument: T) -> None:
    with contextlib.suppress(OSError):
        call(argument)


class _InOrder:
    """Passes the parts of a file on from first to last, whichever threads they come from."""

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._next = 0  # The offset of the part whose turn it is.
        self._set_aside: dict[int, bytes] = {}
        self._error: BaseException | None = None

    def write(self, offset: int, data: memoryview, write: Callable[[int, memoryview], None]) -> None:
        with self._turn:
            self._turn.wait_for(lambda: offset <= self._next or self._error, _TURN_SECONDS)
            if self._error:
                raise self._error
            if offset > self._next:
                # The thread with the missing part may have failed, and its caller is then waiting for this one.
                self._set_aside[offset] = bytes(data)
                return
            try:
                write(offset, data)
                self._next = max(self._next, offset + len(data))
                while self._next in self._set_aside:
                    part = self._set_aside.pop(self._next)
                    write(self._next, memoryview(part))
                    self._next += len(part)
            except BaseException as error:
                self._error = error
                raise
            finally:
                self._turn.notify_all()

    @property
    def has_gap(self) -> bool:
        return bool(self._set_aside)


class LocalWriter(_OpenFile, FileWriter):
    """Writes a file that didn't exist, and deletes it again if it is closed before `finish`."""

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self._size = size
        self._part_ends = [0]  # Threads can append to a list without a lock, which a running maximum would need.
        self._finished = False
        self._is_on_fuse = is_on_fuse(self._plain_fd)
        self._in_order: _InOrder | None = None
        self._is_preallocated = size >= _SMALL and can_preallocate(self._plain_fd)
        if self._is_preallocated:
            self._preallocate()
        if self._is_on_fuse and not self._is_preallocated:
            # Mounted buckets often take only one stream from start to end, and some drop the file at the first write
            # out of turn. Others lose little by this, since FUSE lets only one write at a time extend a file.
            self._in_order = _InOrder()
        else:
            self._open_direct(os.O_WRONLY, size)

    def _preallocate(self) -> None:
        try:
            retried(os.posix_fallocate, self._plain_fd, 0, self._size)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                self.close()
                raise

    def write(self, offset: int, data: memoryview) -> None:
        if self._in_order:
            self._in_order.write(offset, data, self._write)
        else:
            self._write(offset, data)

    def _write(self, offset: int, data: memoryview) -> None:
        done = 0
        with translated("write", self._path):
            while done < len(data):
                count = retried(self._transfer, offset + done, data[done:], writing=True)
                if not count:
                    raise OSError(errno.EIO, "the file system took no bytes")
                done += count
        self._part_ends.append(offset + done)

    def finish(self) -> None:
        if self._in_order and self._in_order.has_gap:
            raise ValueError(f"the parts written to {self._path} leave a gap")
        written = max(self._part_ends)
        with translated("write", self._path):
            if (
                self._is_preallocated and written < self._size
            ):  # Preallocation has made the file longer than its content.
                retried(os.ftruncate, self._plain_fd, written)
            fsync(self._plain_fd)
            if self._is_on_fuse:
                # A mounted bucket may ignore fsync, and upload the file when a descriptor is closed.
                os.close(os.dup(self._plain_fd))
        self._finished = True

    def close(self) -> None:
        is_abandoned = bool(self._open_fds) and not self._finished
        super().close()
        if is_abandoned:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
