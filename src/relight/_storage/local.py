"""A folder on a local or network file system."""

import contextlib
import math
import os
import stat
import warnings
from collections.abc import Iterable

from relight._base.errors import CheckpointWarning, RunConflictError, StorageError
from relight._storage.interface import LOCK, PENDING, Entry, FileReader, FileWriter, Folder, Lock, pending_name
from relight._storage.local_files import LocalReader, LocalWriter, takes_only_whole_files
from relight._storage.local_lock import LocalLock
from relight._storage.system_calls import UNSUPPORTED, fsync, mount_type, retried, translated

_PUBLISH_TRIES = 3
# How the names of network file systems begin. Their clients' caches would fool a measurement of the latency.
_ON_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "weka", "panfs", "fuse")
_NETWORK_LATENCY = 0.005  # seconds
_IN_MEMORY = ("tmpfs", "ramfs")


class _ReplacingWriter(LocalWriter):
    """Writes under a temporary name, and renames the file into its place once it is durable."""

    def __init__(self, path: str, size: int) -> None:
        self._final_path = path
        self._pending_path = pending_name(path)
        super().__init__(self._pending_path, size)

    def finish(self) -> None:
        super().finish()
        with translated("write", self._final_path):
            retried(os.replace, self._pending_path, self._final_path)


class LocalFolder(Folder):
    """A folder on a file system. It holds nothing open, so any thread may use it.

    `location` is the path as the user spelled it, for messages. `path` is absolute and is what system calls get, so
    that a later `chdir` doesn't move a run.
    """

    read_size = 8 << 20

    def __init__(self, location: str, path: str | None = None) -> None:
        self.location = location.rstrip("/") or "/"
        self.path = path or os.path.abspath(location)
        self.name = os.path.basename(self.path)

    @property
    def latency(self) -> float:
        return _NETWORK_LATENCY if _file_system_of(self.path).startswith(_ON_NETWORK) else 0.0

    def identity_of(self, name: str) -> str | None:
        if _file_system_of(self.path) in _IN_MEMORY:
            return None
        try:
            status = os.stat(self._at(name))
        except OSError:
            return None
        # Processes may have different mounts under one path, and some mounts make up their inode numbers.
        return f"{self._at(name)!a} {status.st_dev} {status.st_ino} {status.st_mtime_ns}"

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
            if entry is not None:
                entries[name] = entry
            elif os.path.islink(self._at(name)):  # Otherwise it has been deleted since the listing.
                entries[name] = Entry(is_folder=False, size=0, is_dangling=True)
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

    def overwriter(self, name: str, size: int) -> FileWriter:
        with translated("write", self.path_of(name)):
            return _ReplacingWriter(self._at(name), size)

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def leads_nowhere(self) -> bool:
        nearest = self.path
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        return os.path.islink(nearest) and not os.path.exists(nearest)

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
        # File systems have no compare-and-set. Each writer stages its file, removes those that others have staged,
        # and only then compares. Of two that race, one either loses its staged file or sees the other's result.
        for _ in range(_PUBLISH_TRIES):
            pending = pending_name(name)
            self.write(pending, data)
            try:
                self.delete(other for other in self._staged_for(name) if other != pending)
                if not self._has_content(name, replacing):
                    break
                if self._rename(pending, name, data):
                    self.sync()
                    return
            finally:
                with contextlib.suppress(StorageError):
                    self.delete([pending])
        raise RunConflictError(f"Another process wrote {self.path_of(name)}. Give each run its own folder.")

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

    def lock(self, yields_after: float = math.inf) -> Lock:
        self.create()
        with translated("lock", self.location):
            if takes_only_whole_files(pending_name(self._at(LOCK))):
                # This lock is only ever replaced whole. It is imported here because its package loads obstore.
                from relight._storage.bucket.lock import BucketLock

                return BucketLock(self, self.path, yields_after)
            if mount_type(self.path) == "fuse.rclone":  # It takes any write only with its cache on.
                message = (
                    f"{self} is on an rclone mount with a write cache, which ignores fsync and uploads later, in any "
                    "order. Losing this node can lose every checkpoint. Use the bucket's URL, or --vfs-cache-mode off."
                )
                warnings.warn(message, CheckpointWarning, stacklevel=1)
            return retried(LocalLock, self._at(LOCK), self.location, yields_after)

    def _has_content(self, name: str, content: bytes | None) -> bool:
        """Tells whether the file has exactly this content, where None stands for no file."""
        if self.stat(name) is None:
            return content is None
        # One byte more shows whether the file is longer.
        return self.read(name, len(content or b"") + 1) == content

    def _staged_for(self, name: str) -> list[str]:
        with translated("list", self.location):
            names = retried(os.listdir, self.path)
        return [other for other in names if other.startswith(name + ".") and other.endswith(PENDING)]

    def _rename(self, pending: str, name: str, content: bytes) -> bool:
        """Returns False if another writer has removed the staged file."""
        with translated("publish", self.path_of(name)):
            try:
                retried(os.replace, self._at(pending), self._at(name))
            except FileNotFoundError:
                # When a server's reply is lost, the retry finds that the rename has been done.
                return self._has_content(name, content)
        return True

    def _at(self, name: str) -> str:
        return os.path.join(self.path, name)


_FILE_SYSTEMS: dict[int, str] = {}  # The kind of each device that has been looked up, since that takes a while.


def _file_system_of(path: str) -> str:
    """The kind of file system that a folder is on, such as "ext4". It is empty if the folder isn't there."""
    try:
        device = os.stat(path).st_dev
    except OSError:
        return ""
    if device not in _FILE_SYSTEMS:
        _FILE_SYSTEMS[device] = mount_type(path)
    return _FILE_SYSTEMS[device]
