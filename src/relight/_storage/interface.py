"""What a store must offer for checkpoints to be committed on it. A new kind of store implements these classes.

A missing file is a `CheckpointNotFoundError`. Every other failure is a `StorageError`.
"""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from relight._base.cores import transfers_for
from relight._base.errors import RunConflictError, StorageError

LOCK = ".relight-lock"  # The name of the file that says who may write in a folder.
SUPERSEDED = ".relight-superseded"  # The name of the file that lists the writers whose lock was taken from them.
HOLDS = ".relight-holds"  # The name of the folder in which readers say what must not be pruned yet.
# The name of the file that says which snapshots in memory belong to a run. With no dot, `rm -r run/*` takes it too.
SNAPSHOTS = "_relight-memory"
PENDING = ".relight-pending"  # Ends the name of a file that has yet to be renamed into its place.


def pending_name(name: str) -> str:
    """A temporary name for a file that will be renamed to `name`. No other writer can come to use it."""
    return f"{name}.{secrets.token_hex(6)}{PENDING}"


class LockGoneError(RunConflictError):
    """The lock file has vanished, or is nobody's. Another writer may have come and gone."""


class Note(NamedTuple):
    """Something that a lock's owner wants its successors to know. The lock only carries it."""

    kind: str
    folder: str
    attempt: str = ""
    by_rival: bool = False  # whether its writer was superseded, and may still be running


class Entry(NamedTuple):
    """A file or folder in a listing. `size` is in bytes, and means nothing for a folder.

    A symbolic link has the entry of what it leads to.
    """

    is_folder: bool
    size: int
    is_dangling: bool = False  # a link that leads nowhere, which only a listing shows


class _Closing(ABC):
    """Something that a `with` statement closes."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class FileReader(_Closing):
    """Reads parts of one file, from any number of threads."""

    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fills `buffer`, or as much of it as the file has, and returns the count.

        It is fastest when the offset, the address and the length are multiples of `memory.ALIGNMENT`.
        """

    def mapped(self) -> memoryview | None:
        """The whole file, if it is in memory and is quicker to use there than to read. Don't write to it."""
        return None

    def read(self, offset: int, size: int) -> bytes:
        """Returns `size` bytes from `offset` on, or fewer if the file ends first."""
        available = min(size, self.size - offset)
        if available <= 0:
            return b""
        buffer = bytearray(available)
        count = self.read_into(offset, memoryview(buffer))
        return bytes(buffer[:count])


class FileWriter(_Closing):
    """Writes one new file. Closing it before `finish` abandons the file.

    Many threads may call `write` at once. One thread calls `finish` and `close`, after all writes have returned.
    """

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None:
        """Takes one part, after which `data` may be reused.

        Together the parts cover the file, with no gap or overlap.
        They come from any number of threads, which start them in ascending order.
        """

    @abstractmethod
    def finish(self) -> None:
        """Makes the content durable. The name is durable after the folder's `sync`."""


class Lock(_Closing):
    """The right to write in a folder. A dead owner never blocks the next one.

    Attributes:
        token: A random name for this owner.
        rival: The token of the owner that it was taken from, if that may still be running where we can't look.
        inherited: The notes that the last owner left. They stay in the lock until `set_notes` is called.
    """

    token: str
    rival: str | None
    inherited: tuple[Note, ...]

    @abstractmethod
    def check(self) -> None:
        """Raises `RunConflictError` if another writer has taken over, or `LockGoneError` if the lock has vanished."""

    @abstractmethod
    def set_notes(self, notes: Sequence[Note]) -> None:
        """Replaces the notes. It raises as `check` does, unless whoever takes the lock over is sure to see them."""

    @abstractmethod
    def close(self, lasting: Sequence[Note] = ()) -> None:
        """Frees the lock. Its file stays only if there are `lasting` notes for later owners."""


class Folder(ABC):
    """A folder on a disk or a key prefix in a bucket, which need not exist. Any thread may call its methods.

    Each `name` that a method takes is a single path segment.

    Attributes:
        location: The path or URL, for messages and for `Checkpoint.path`. It holds no secret.
        name: The last segment of the location.
        read_size: How many bytes each read should ask for.
    """

    location: str
    name: str
    read_size: int

    def __str__(self) -> str:
        return self.location

    @property
    def threads(self) -> int:
        """How many transfers to keep going at once."""
        return transfers_for(self.latency)

    @property
    def latency(self) -> float:
        """About how many seconds the store takes to begin its answer to a request."""
        return 0.0

    def identity_of(self, name: str) -> str | None:
        """Names a file so that another process of this host gets the same name for that file, and for no other.

        It is None if that can't be done, or if reading the file is as quick as being sent its bytes.
        """
        return None

    def path_of(self, name: str) -> str:
        """Returns the location of something inside the folder, for messages."""
        return f"{self.location.rstrip('/')}/{name}"

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abstractmethod
    def parent(self) -> "Folder": ...

    @abstractmethod
    def entries(self) -> dict[str, Entry]:
        """Lists what is directly inside, by name. A folder that doesn't exist has no entries."""

    @abstractmethod
    def stat(self, name: str) -> Entry | None:
        """Looks up one entry, and returns None if there is none of that name."""

    @abstractmethod
    def reader(self, name: str) -> FileReader: ...

    @abstractmethod
    def writer(self, name: str, size: int) -> FileWriter:
        """Starts a file of at most `size` bytes. The folder must have been created, and the name must be free."""

    @abstractmethod
    def create(self) -> None:
        """Makes the folder and its parents, durably."""

    @abstractmethod
    def sync(self) -> None:
        """Makes the names that were added or removed durable."""

    @abstractmethod
    def publish(self, name: str, data: bytes, replacing: bytes | None) -> None:
        """Sets a small file atomically and durably.

        `replacing` is the content that the caller last saw, or None for no file. If that isn't what is there,
        another writer is at work, and `RunConflictError` is raised.
        """

    @abstractmethod
    def link(self, name: str, source: "Folder", source_name: str) -> bool:
        """Adds a file with another's content without moving its bytes. Returns False if that can't be done."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Deletes files. One that is gone already is no error."""

    @abstractmethod
    def delete_if_empty(self) -> None:
        """Removes the folder itself if nothing is in it. Failing to is no error."""

    @abstractmethod
    def lock(self, yields_after: float = math.inf) -> Lock:
        """Creates the folder and locks it, or raises `RunConflictError`. It may add the file `LOCK`.

        A writer on another host is displaced, unless it took the lock later than the time `yields_after`.
        """

    @abstractmethod
    def overwriter(self, name: str, size: int) -> FileWriter:
        """Starts a file that atomically replaces any of that name when it finishes."""

    def own_entry(self) -> Entry | None:
        """What is at the folder's own location, which may turn out to be a file, or None if nothing is."""
        if not self.name:  # The top of a bucket has no parent to ask.
            return Entry(is_folder=True, size=0)
        return self.parent().stat(self.name)

    def is_link(self) -> bool:
        """Whether the folder itself is a symbolic link."""
        return False

    def leads_nowhere(self) -> bool:
        """Whether its path goes through a symbolic link whose target is missing, as when that isn't mounted."""
        return False

    def link_if_sized(self, name: str, source: "Folder", source_name: str, size: int) -> bool:
        """Like `link`, but a source that has been cut short or added to is passed over."""
        try:
            entry = source.stat(source_name)
        except StorageError:  # The source may be in a mirror that is away.
            return False
        return entry is not None and entry.size == size and self.link(name, source, source_name)

    def read(self, name: str, limit: int) -> bytes:
        """Returns a small file whole, or its first `limit` bytes."""
        with self.reader(name) as reader:
            return reader.read(0, limit)

    def write(self, name: str, data: bytes) -> None:
        """Writes a small new file. Its content is durable on return, and its name after `sync`."""
        with self.writer(name, len(data)) as writer:
            writer.write(0, memoryview(data))
            writer.finish()

    def overwrite(self, name: str, data: bytes) -> None:
        """Like `write`, but atomically replaces any file of that name."""
        with self.overwriter(name, len(data)) as writer:
            if data:
                writer.write(0, memoryview(data))
            writer.finish()
