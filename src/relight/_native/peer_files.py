"""Lets a rank read the files that another node has, through a rank of that node."""

import contextlib
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec

from relight._base import errors
from relight._base.checksums import BLOCK_SIZE
from relight._base.errors import CheckpointError, RankError, StorageError
from relight._base.memory import allocate
from relight._ranks.lines import Line, Switchboard
from relight._ranks.wording import sendable_text
from relight._ranks.world import Meeting, public_class_name
from relight._storage import FileReader, Folder


class PeerFiles:
    """Serves what is in this node's `folders` to other ranks, for reading, and asks those ranks for what is in theirs.

    Any thread may use it. The other arguments are the `Switchboard`'s, which says when to make one.
    """

    def __init__(self, meeting: Meeting, name: str, folders: Sequence[Folder], calls: int | None = None) -> None:
        self._folders = folders
        self._timeout = meeting.world.timeout
        self._clients: dict[int, _Client] = {}
        self._calling = threading.Lock()
        self._servers: list[_Server] = []
        self._switchboard = Switchboard(meeting, name, self._serve, calls)

    def folder(self, rank: int, number: int) -> Folder:
        """The folder of that number, as `rank` sees it."""
        return _PeerFolder(self._client(rank), number, (), self._folders[number].location)

    def thank(self, rank: int) -> None:
        """Tells `rank` that this rank has finished one more piece of work with its files."""
        self._client(rank).ask("thanks")

    def wait_for_thanks(self, count: int) -> None:
        """Waits until each caller has thanked that often, has gone, or has asked for nothing for the timeout."""
        for server in list(self._servers):
            server.wait_for_thanks(count, self._timeout)

    def close(self) -> None:
        self._switchboard.close()
        self._clients.clear()

    def _client(self, rank: int) -> "_Client":
        with self._calling:
            if rank not in self._clients:
                client = _Client(self._switchboard.call(rank))
                client.ask("hello")  # From here on the other rank knows of this one.
                self._clients[rank] = client
            return self._clients[rank]

    def _serve(self, line: Line) -> None:
        server = _Server(line, self._folders)
        self._servers.append(server)
        server.run()


class _Server:
    """Answers one caller. Only its own thread changes it, and any thread may wait for thanks."""

    def __init__(self, line: Line, folders: Sequence[Folder]) -> None:
        self._changed = threading.Condition()
        self._thanks = 0
        self._has_ended = False
        self._last_asked = 0.0
        self._line = line
        self._folders = folders
        self._readers: dict[int, FileReader] = {}
        self._handles = itertools.count()
        self._buffer = memoryview(b"")

    def run(self) -> None:
        try:
            while True:
                kind, *arguments = msgspec.msgpack.decode(self._line.receive(is_patient=True))
                self._last_asked = time.monotonic()
                try:
                    result = self._do(kind, arguments)
                except CheckpointError as error:
                    self._line.send(msgspec.msgpack.encode([public_class_name(error), sendable_text(error)]))
                    continue
                is_data = isinstance(result, memoryview)
                self._line.send(msgspec.msgpack.encode([None, None if is_data else result]))
                if is_data:
                    self._line.send(result)
                if kind == "thanks":  # Only now may this rank hang up without failing the caller.
                    with self._changed:
                        self._thanks += 1
                        self._changed.notify_all()
        finally:
            for reader in self._readers.values():
                reader.close()
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def wait_for_thanks(self, count: int, timeout: float) -> None:
        began = time.monotonic()
        with self._changed:
            while self._thanks < count and not self._has_ended:
                left = max(began, self._last_asked) + timeout - time.monotonic()
                if left <= 0:
                    return
                self._changed.wait(min(left, threading.TIMEOUT_MAX))

    def _do(self, kind: str, arguments: list[Any]) -> Any:
        if kind == "open":
            reader = self._open(*arguments)
            handle = next(self._handles)
            self._readers[handle] = reader
            return handle, reader.size
        if kind == "read":
            handle, offset, size = arguments
            if len(self._buffer) < size:
                self._buffer = allocate(size)
            return self._buffer[: self._readers[handle].read_into(offset, self._buffer[:size])]
        if kind == "close":
            self._readers.pop(*arguments).close()
        return None

    def _open(self, number: int, path: list[str]) -> FileReader:
        if any(name in ("", ".", "..") or "/" in name for name in path):
            raise StorageError(f"{'/'.join(path)} is not a path inside {self._folders[number]}.")
        folder = self._folders[number]
        for name in path[:-1]:
            folder = folder.child(name)
        return folder.reader(path[-1])


class _Client:
    """Asks one other rank. Threads take turns."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._turn = threading.Lock()

    def ask(self, *question: Any, into: memoryview | None = None) -> Any:
        """Returns the answer, or with `into`, how many bytes have been put there."""
        with self._turn:
            try:
                self._line.send(msgspec.msgpack.encode(question))
                error_class, result = msgspec.msgpack.decode(self._line.receive())
                if into is not None and not error_class:
                    return self._line.receive_into(into)
            except BaseException:  # After an interrupt, the next answer would be taken for another question's.
                self._line.hang_up()
                raise
        if error_class:
            raise getattr(errors, error_class)(f"{result} (On rank {self._line.peer}.)")
        return result


class _PeerReader(FileReader):
    def __init__(self, client: _Client, number: int, path: Sequence[str]) -> None:
        self._client = client
        self._handle, self.size = client.ask("open", number, path)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = min(len(buffer), self.size - offset)
        done = 0
        while done < wanted:
            block = buffer[done : min(done + BLOCK_SIZE, wanted)]
            count = self._client.ask("read", self._handle, offset + done, len(block), into=block)
            if not count:
                break
            done += count
        return done

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            with contextlib.suppress(RankError):  # The other rank closes its files when the line fails.
                self._client.ask("close", handle)


class _PeerFolder(Folder):
    """A folder on another node, whose files can be read by name. Nothing else can be done with it."""

    threads = 2  # One checks a block while the other receives the next.
    read_size = BLOCK_SIZE

    def __init__(self, client: _Client, number: int, path: tuple[str, ...], location: str) -> None:
        self.location = location
        self.name = location.rpartition("/")[2]
        self._client = client
        self._number = number
        self._path = path

    def child(self, name: str) -> Folder:
        return _PeerFolder(self._client, self._number, (*self._path, name), self.path_of(name))

    def reader(self, name: str) -> FileReader:
        return _PeerReader(self._client, self._number, (*self._path, name))

    def identity_of(self, name: str) -> str:
        return self.path_of(name)  # The name of a data file says which save and which rank wrote it.

    def link(self, name: str, source: Folder, source_name: str) -> bool:
        return False

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise StorageError(f"{self} is on another node, from which files can only be read.")

    parent = entries = stat = writer = overwriter = create = sync = publish = delete = delete_if_empty = lock = _refuse
