"""Local and network file systems."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

from relight._base.errors import CheckpointError, CheckpointNotFoundError, RunConflictError, StorageError
from relight._base.memory import ALIGNMENT, address_of
from relight._storage.interface import LOCK, PENDING, Entry, FileReader, FileWriter, Folder, Lock
from relight._storage.local_lock import LocalLock
from relight._storage.retry import Backoff

P = ParamSpec("P")
T = TypeVar("T")

_SMALL = 1 << 18  # below this, direct I/O and preallocation cost more than they save
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
# What a network file system reports while its server is busy or restarting.
_PASSING = {
    errno.EAGAIN, errno.EBUSY, errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EINTR,
    errno.EIO, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.ESTALE, errno.ETIMEDOUT,
}  # fmt: skip
_PATIENCE = 2.0  # seconds
_ADVICE = {
    errno.ENOSPC: "Free some space or keep fewer checkpoints; those already saved are unharmed.",
    errno.EDQUOT: "Free some space or raise the quota; checkpoints already saved are unharmed.",
    errno.EACCES: "Check the permissions, or use another folder.",
    errno.EROFS: "Use a folder that can be written.",
    errno.ENOTDIR: "Part of that path is a file: choose another.",
}


@contextlib.contextmanager
def _translated(doing: str, path: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        if doing == "read" and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
            raise CheckpointNotFoundError(f"There is no file {path}.") from None
        advice = _ADVICE.get(error.errno or 0, "Check the disk or the mount, and try again.")
        raise StorageError(f"Could not {doing} {path}: {error.strerror or error}. {advice}") from error


def _retried(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    backoff = None
    while True:
        try:
            return call(*args, **kwargs)
        except OSError as error:
            backoff = backoff or Backoff()
            if error.errno not in _PASSING or not backoff.pause(_PATIENCE):
                raise


def _fsync(fd: int) -> None:
    """Never retried: the kernel drops the pages that it failed to write, and a second call reports success."""
    if full := getattr(fcntl, "F_FULLFSYNC", None):  # macOS, whose fsync leaves the data in the drive's cache
        try:
            fcntl.fcntl(fd, full)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        else:
            return
    os.fsync(fd)


class _File:
    """A file opened twice: for direct I/O of aligned parts where the system allows, and plainly for the rest."""

    def __init__(self, path: str, flags: int) -> None:
        self._path = path
        self._plain = _retried(os.open, path, flags, 0o666)
        self._open = [self._plain]
        self._direct: int | None = None

    def _open_direct(self, flags: int, size: int) -> None:
        if size >= _SMALL and hasattr(os, "O_DIRECT"):
            with contextlib.suppress(OSError):
                self._open.append(os.open(self._path, flags | os.O_DIRECT))
                if os.path.sameopenfile(*self._open):
                    self._direct = self._open[-1]

    def _transfer(self, offset: int, data: memoryview, writing: bool) -> int:
        """One system call, which may move only a part of `data`."""
        direct, aligned = self._direct, len(data) // ALIGNMENT * ALIGNMENT
        if direct is not None and aligned and not data.readonly and (offset | address_of(data)) % ALIGNMENT == 0:
            try:
                part = data[:aligned]
                return os.pwrite(direct, part, offset) if writing else os.preadv(direct, [part], offset)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                self._direct = None  # some file systems accept the flag and then refuse the transfer
        return os.pwrite(self._plain, data, offset) if writing else os.preadv(self._plain, [data], offset)

    def close(self) -> None:
        while self._open:
            with contextlib.suppress(OSError):  # whatever mattered has been reported by fsync
                os.close(self._open.pop())


class _Reader(_File, FileReader):
    def __init__(self, path: str) -> None:
        super().__init__(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang us
        try:
            status = _retried(os.fstat, self._plain)
            if not stat.S_ISREG(status.st_mode):
                raise CheckpointNotFoundError(f"{path} is not a regular file.")
        except BaseException:
            self.close()
            raise
        self.size = status.st_size
        self._version = (status.st_ino, status.st_size, status.st_mtime_ns)
        self._open_direct(os.O_RDONLY, self.size)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done, wanted = 0, min(len(buffer), self.size - offset)
        with _translated("read", self._path):
            while done < wanted and (count := _retried(self._read_some, offset + done, buffer[done:])):
                done += count
        return done

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        try:
            return self._transfer(offset, buffer, writing=False)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        # A stale handle stays stale. The name leads to the same file, or shows that another host removed it.
        with _Reader(self._path) as fresh:
            if fresh._version != self._version:
                raise CheckpointNotFoundError(f"{self._path} was replaced while being read.")
            return fresh._transfer(offset, buffer, writing=False)


class _Writer(_File, FileWriter):
    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self._size = size
        self._ends = [0]
        self._finished = False
        self._open_direct(os.O_WRONLY, size)
        try:
            if size >= _SMALL and hasattr(os, "posix_fallocate"):
                _retried(os.posix_fallocate, self._plain, 0, size)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                self.close()
                raise

    def write(self, offset: int, data: memoryview) -> None:
        done = 0
        with _translated("write", self._path):
            while done < len(data):
                count = _retried(self._transfer, offset + done, data[done:], writing=True)
                if not count:
                    raise OSError(errno.EIO, "the file system took no bytes")
                done += count
        self._ends.append(offset + done)

    def finish(self) -> None:
        with _translated("write", self._path):
            if max(self._ends) < self._size:
                _retried(os.ftruncate, self._plain, max(self._ends))
            _fsync(self._plain)
        self._finished = True

    def close(self) -> None:
        abandoned = self._open and not self._finished
        super().close()
        if abandoned:
            with contextlib.suppress(OSError):
                os.unlink(self._path)


class LocalFolder(Folder):
    threads = 6
    read_size = 8 << 20

    def __init__(self, location: str, path: str | None = None) -> None:
        self.location = location.rstrip("/") or "/"
        self.path = path or os.path.abspath(location)  # so that a later chdir doesn't move a run
        self.name = os.path.basename(self.path)

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path_of(name), self._at(name))

    def parent(self) -> "LocalFolder":
        above, last = os.path.split(self.location)
        path = os.path.dirname(self.path)
        return LocalFolder((above or ".") if last == self.name else path, path)

    def entries(self) -> dict[str, Entry]:
        with _translated("list", self.location):
            try:
                names = _retried(os.listdir, self.path)
            except (FileNotFoundError, NotADirectoryError):
                return {}
        return {name: entry for name in names if (entry := self.stat(name))}

    def stat(self, name: str) -> Entry | None:
        with _translated("look at", self.path_of(name)):
            try:
                status = _retried(os.stat, self._at(name))
            except (FileNotFoundError, NotADirectoryError):
                return None
        return Entry(stat.S_ISDIR(status.st_mode), status.st_size)

    def reader(self, name: str) -> FileReader:
        with _translated("read", self.path_of(name)):
            return _Reader(self._at(name))

    def writer(self, name: str, size: int) -> FileWriter:
        with _translated("write", self.path_of(name)):
            return _Writer(self._at(name), size)

    def create(self) -> None:
        parent = self.parent()
        if not os.path.exists(parent.path):
            parent.create()
        with _translated("create the folder", self.location):
            _retried(os.makedirs, self.path, exist_ok=True)
        # Even if it was there: a process that was killed may have made it and not synced.
        if os.access(parent.path, os.R_OK | os.W_OK):
            parent.sync()

    def sync(self) -> None:
        with _translated("sync", self.location):
            fd = _retried(os.open, self.path, os.O_RDONLY)
            try:
                _fsync(fd)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:  # some network file systems can't sync a folder
                    raise
            finally:
                os.close(fd)

    def publish(self, name: str, data: bytes, replacing: bytes | None) -> None:
        pending = name + PENDING
        self.delete([pending])
        self.write(pending, data)
        try:
            found = self.read(name, len(replacing or b"") + 1) if self.stat(name) else None
            if found != replacing:
                raise RunConflictError(f"Another process wrote {self.path_of(name)}. Give each run its own folder.")
            with _translated("publish", self.path_of(name)):
                try:
                    _retried(os.replace, self._at(pending), self._at(name))
                except FileNotFoundError:  # when a server's reply is lost, the retry finds the rename done
                    if not self.stat(name) or self.read(name, len(data) + 1) != data:
                        raise
        except BaseException:
            self.delete([pending])
            raise
        self.sync()

    def link(self, name: str, source: Folder, source_name: str) -> bool:
        if not isinstance(source, LocalFolder):
            return False
        try:
            os.link(source._at(source_name), self._at(name))
        except OSError:  # no hard links here, another device, too many links, or the source is gone
            return False
        return True

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with _translated("delete", self.path_of(name)), contextlib.suppress(FileNotFoundError):
                _retried(os.unlink, self._at(name))

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def lock(self) -> Lock:
        self.create()
        with _translated("lock", self.location):
            return _retried(LocalLock, self._at(LOCK), self.location)

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)
