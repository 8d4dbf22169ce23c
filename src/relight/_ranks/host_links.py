"""Connects the ranks of one host to each other, so that bytes which one of them has read needn't be read again.

The links are Unix sockets with no file behind them, so a kill leaves nothing to clear away. They are only a short cut.
If anything goes wrong, a rank closes all of its links, its neighbours notice that and do likewise, and each goes on
alone.
"""

import contextlib
import os
import socket
import struct
import sys
import threading
from collections.abc import Iterator

from relight._base import processes
from relight._ranks.world import Meeting, group_ranks

_PATIENCE = 30.0  # seconds. A neighbour that is silent for longer is done without.
_NUMBER = struct.Struct("<Q")
_CREDENTIALS = struct.Struct("iII")  # the process, the user and the group at the other end of a socket
_BUFFER_SIZE = 4 << 20  # bytes. The system cuts it down to what it allows.


class HostLinks:
    """This rank's links to the other ranks of its host. Once they are closed, every call raises `OSError`.

    Any thread may call `send` and `close`. Only one thread at a time may receive from each rank.
    """

    def __init__(self, rank: int, sockets: dict[int, socket.socket]) -> None:
        self.rank = rank
        self.is_open = True
        self._sockets = sockets
        self._sending = {other: threading.Lock() for other in sockets}

    def exchange(self, message: bytes) -> dict[int, bytes]:
        """Returns the message of each rank of the host, in the order of the ranks. All of them have to call it."""
        messages = {}
        for speaker in sorted([self.rank, *self._sockets]):  # They take turns, so that no two wait for each other.
            if speaker == self.rank:
                for other in self._sockets:
                    self.send(other, len(message), memoryview(message))
                messages[speaker] = message
            else:
                buffer = bytearray(self.receive_number(speaker))
                self.receive_into(speaker, memoryview(buffer))
                messages[speaker] = bytes(buffer)
        return messages

    def send(self, rank: int, number: int, data: memoryview) -> None:
        """Sends a number, and then bytes whose length the receiver can tell from that number."""
        with self._sending[rank]:
            self._sockets[rank].sendall(_NUMBER.pack(number), socket.MSG_NOSIGNAL)
            self._sockets[rank].sendall(data, socket.MSG_NOSIGNAL)

    def receive_number(self, rank: int) -> int:
        return _receive_number(self._sockets[rank])

    def receive_into(self, rank: int, buffer: memoryview) -> None:
        _receive_into(self._sockets[rank], buffer)

    def close(self) -> None:
        """Wakes every thread, here or in another rank, that is waiting on one of these links."""
        self.is_open = False
        for link in self._sockets.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def linked(meeting: Meeting) -> Iterator[HostLinks | None]:
    """Collective. Links the ranks of each host, for the block. A rank with no neighbour gets None."""
    world = meeting.world
    if world.size == 1:
        yield None
        return
    prefix = f"\0relight/{meeting.key}/{meeting.round}"
    with contextlib.ExitStack() as stack:
        host = None
        listener = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(f"{prefix}/{world.rank}")
                listener.listen(world.size)
                host = _socket_namespace()
        hosts = meeting.decide(host, _group_by_host)
        ranks = next((ranks for ranks in hosts if world.rank in ranks), None)
        links = None
        if listener and ranks:
            sockets: dict[int, socket.socket] = {}
            try:
                for rank, link in _connect(listener, prefix, world.rank, ranks, min(_PATIENCE, world.timeout / 4)):
                    sockets[rank] = stack.enter_context(link)
                links = HostLinks(world.rank, sockets)
                stack.callback(links.close)
            except OSError:
                stack.close()
        yield links


def _socket_namespace() -> str:
    """Is the same in the processes that can reach each other's sockets, and trust each other."""
    boot = processes.identity().rpartition(":")[2]
    return f"{boot} {os.readlink('/proc/self/ns/net')} {os.geteuid()}" if boot else ""


def _group_by_host(hosts: list[str | None]) -> list[list[int]]:
    return [ranks for ranks in group_ranks(hosts) if len(ranks) > 1 and hosts[ranks[0]]]


def _connect(
    listener: socket.socket, prefix: str, rank: int, ranks: list[int], patience: float
) -> Iterator[tuple[int, socket.socket]]:
    """Yields a link to each other rank. Each rank calls those before it, and is called by those after it."""
    listener.settimeout(patience)
    for other in ranks:
        if other == rank:
            continue
        link = socket.socket(socket.AF_UNIX) if other < rank else listener.accept()[0]
        try:
            _configure(link, patience)
            if other < rank:
                link.connect(f"{prefix}/{other}")
                link.sendall(_NUMBER.pack(rank), socket.MSG_NOSIGNAL)
            _require_same_user(link)
            neighbour = other if other < rank else _receive_number(link)
        except BaseException:
            link.close()
            raise
        yield neighbour, link


def _configure(link: socket.socket, patience: float) -> None:
    # With Python's own timeout, a large message would take many calls, each of which needs the GIL.
    link.setblocking(True)
    limit = struct.pack("ll", *divmod(max(1, round(patience * 1e6)), 1_000_000))
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_SIZE)


def _require_same_user(link: socket.socket) -> None:
    """Such a socket has no permissions of its own, so any user of the host could call it."""
    _, user, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        raise PermissionError("the other end belongs to another user")


def _receive_number(link: socket.socket) -> int:
    buffer = bytearray(_NUMBER.size)
    _receive_into(link, memoryview(buffer))
    return int(_NUMBER.unpack(buffer)[0])


def _receive_into(link: socket.socket, buffer: memoryview) -> None:
    done = 0
    while done < len(buffer):
        count = link.recv_into(buffer[done:], 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionResetError("the link has been closed")
        done += count
