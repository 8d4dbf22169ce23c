"""A folder on a local or network file system."""

import contextlib
import os
import stat
from collections.abc import Iterable

from relight._base.errors import RunConflictError
from relight._storage.interface import LOCK, PENDING, Entry, FileReader, FileWriter, Folder, Lock
from relight._storage.local_files import LocalReader, LocalWriter
from relight._storage.local_lock import LocalLock
from relight._storage.system_calls import UNSUPPORTED, fsync, retried, translated


class LocalFolder(Folder):
    """A folder on a file system. It holds nothing open, so any thread may use it.

    `location` is the path as the user spelled it, for messages. `path` is absolute and is what system calls get, so
    that a later `chdir` doesn't move a run.
    """

    threads = 6
    read_size = 8 << 20

    def __init__(self, location: str, path: str | None = None) -> None:
        self.location = location.rstrip("/") or "/"
        self.path = path or os.path.abspath(location)
        self.name = os.path.basename(self.path)

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path_of(name), self._at(name))

    def parent(self) -> "LocalFolder":
        above, last = os.path.split(self.location)
        path = os.path.dirname(self.path)
        if last != self.name:  # The location ends in "." or "..", so dropping that wouldn't name the parent.
            return LocalFolder(path, path)
        return LocalFolder(above or ".", path)

    def entries(self) -> dict[str, Entry]:
        with translated("list", self.location):
            try:
                names = retried(os.listdir, self.path)
            except (FileNotFoundError, NotADirectoryError):
                return {}
        entries = {}
        for name in names:
            entry = self.stat(name)
            if entry is not None:  # It may have been deleted since the listing.
                entries[name] = entry
        return entries

    def stat(self, name: str) -> Entry | None:
        with translated("look at", self.path_of(name)):
            try:
                status = retried(os.stat, self._at(name))
            except (FileNotFoundError, NotADirectoryError):
                return None
        return Entry(stat.S_ISDIR(status.st_mode), status.st_size)

    def reader(self, name: str) -> FileReader:
        with translated("read", self.path_of(name)):
            return LocalReader(self._at(name))

    def writer(self, name: str, size: int) -> FileWriter:
        with translated("write", self.path_of(name)):
            return LocalWriter(self._at(name), size)

    def create(self) -> None:
        parent = self.parent()
        if not os.path.exists(parent.path):
            parent.create()
        with translated("create the folder", self.location):
            retried(os.makedirs, self.path, exist_ok=True)
        # Sync even if the folder was there already: a process that was killed may have made it and not synced.
        if os.access(parent.path, os.R_OK | os.W_OK):
            parent.sync()

    def sync(self) -> None:
        with translated("sync", self.location):
            fd = retried(os.open, self.path, os.O_RDONLY)
            try:
                fsync(fd)
            except OSError as error:
                if error.errno not in UNSUPPORTED:  # Some network file systems can't sync a folder.
                    raise
            finally:
                os.close(fd)

    def publish(self, name: str, data: bytes, replacing: bytes | None) -> None:
        pending = name + PENDING
        self.delete([pending])
        self.write(pending, data)
        try:
            if not self._holds(name, replacing):
                raise RunConflictError(f"Another process wrote {self.path_of(name)}. Give each run its own folder.")
            self._rename(pending, name, data)
        except BaseException:
            self.delete([pending])
            raise
        self.sync()

    def link(self, name: str, source: Folder, source_name: str) -> bool:
        if not isinstance(source, LocalFolder):
            return False
        try:
            os.link(source._at(source_name), self._at(name))
        except OSError:  # There are no hard links here or too many, or the source is on another device or gone.
            return False
        return True

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with translated("delete", self.path_of(name)), contextlib.suppress(FileNotFoundError):
                retried(os.unlink, self._at(name))

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def lock(self) -> Lock:
        self.create()
        with translated("lock", self.location):
            return retried(LocalLock, self._at(LOCK), self.location)

    def _holds(self, name: str, content: bytes | None) -> bool:
        """Tells whether the file has exactly this content, where None stands for no file."""
        if self.stat(name) is None:
            return content is None
        # One byte more shows whether the file is longer.
        return self.read(name, len(content or b"") + 1) == content

    def _rename(self, pending: str, name: str, content: bytes) -> None:
        with translated("publish", self.path_of(name)):
            try:
                retried(os.replace, self._at(pending), self._at(name))
            except FileNotFoundError:
                # When a server's reply is lost, the retry finds that the rename has been done.
                if not self._holds(name, content):
                    raise

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)
