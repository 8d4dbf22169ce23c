"""What a store must do for the one commit protocol to work on it.

A missing file is a `CheckpointNotFoundError`. Every other failure is a `StorageError`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self


class Entry(NamedTuple):
    is_folder: bool
    size: int


class _Closing(ABC):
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

    def read(self, offset: int, size: int) -> bytes:
        buffer = bytearray(max(0, min(size, self.size - offset)))
        return bytes(buffer[: self.read_into(offset, memoryview(buffer))]) if buffer else b""


class FileWriter(_Closing):
    """Writes one new file. Closing it before `finish` abandons it."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None:
        """Takes one part, after which `data` may be reused.

        Parts tile the file. They come from any number of threads, which start them in ascending order.
        """

    @abstractmethod
    def finish(self) -> None:
        """Makes the content durable. The name is durable after the folder's `sync`."""


class Lock(_Closing):
    """The right to write in a folder. A dead holder never blocks the next one."""

    @abstractmethod
    def check(self) -> None:
        """Raises `RunConflictError` if another writer has taken over."""


class Folder(ABC):
    """A folder or key prefix, which need not exist. Names are single path segments."""

    location: str  # for messages and for `Checkpoint.path`; holds no secret
    name: str  # the last segment
    threads: int  # how many transfers to keep going at once
    read_size: int  # how many bytes each read should ask for

    def __str__(self) -> str:
        return self.location

    def path_of(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abstractmethod
    def parent(self) -> "Folder": ...

    @abstractmethod
    def entries(self) -> dict[str, Entry]:
        """What is directly inside. Empty if there is no such folder."""

    @abstractmethod
    def stat(self, name: str) -> Entry | None: ...

    @abstractmethod
    def reader(self, name: str) -> FileReader: ...

    @abstractmethod
    def writer(self, name: str, size: int) -> FileWriter:
        """Starts a file of at most `size` bytes, in a folder that has been created."""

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
        another writer is at work: `RunConflictError`.
        """

    @abstractmethod
    def link(self, name: str, source: "Folder", source_name: str) -> bool:
        """Adds a file with another's content without moving its bytes. False if that can't be done."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Deletes files. One that is gone already is no error."""

    @abstractmethod
    def delete_if_empty(self) -> None: ...

    @abstractmethod
    def lock(self) -> Lock:
        """Creates the folder and locks it, or raises `RunConflictError`. It may add the file `LOCK`."""

    def overwriter(self, name: str, size: int) -> FileWriter:
        """As `writer`, but replaces any file of that name when it finishes. For stores that can't rename."""
        raise NotImplementedError

    def read(self, name: str, limit: int) -> bytes:
        """A small file, or its first `limit` bytes."""
        with self.reader(name) as reader:
            return reader.read(0, limit)

    def write(self, name: str, data: bytes) -> None:
        with self.writer(name, len(data)) as writer:
            writer.write(0, memoryview(data))
            writer.finish()


LOCK = ".relight-lock"
PENDING = ".relight-pending"  # ends the name of a file that `publish` hasn't renamed yet
