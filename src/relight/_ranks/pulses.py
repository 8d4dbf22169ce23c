"""Tells whether a rank on another host is alive, by asking that host's kernel and never the rank itself.

Each rank listens on a port, and accepts nothing. Its kernel completes connections and answers keep-alive probes even
while the process is stopped or holds the GIL. It resets them when the process ends, and is silent if the host is dead.
"""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import sys
import threading
import time
import weakref

_SECONDS_TO_CONNECT = 3.0
_UNANSWERED_PROBES = 14  # One is sent each second. A network that is away for less than this ends no job.
_SECONDS_TO_REMEMBER = 20.0  # that a connection couldn't be made, so that those who ask needn't each wait for that
_BACKLOG = 4096  # Connections stay in the queue, since none is accepted.
_SIOCGIFADDR = 0x8915

_SOCKETS: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def host_name() -> str:
    """A name without spaces that is the same for processes that see one another, and one network."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()}:{os.stat('/proc/self/ns/net').st_ino}:{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


def shares_network(host: str, other: str) -> bool:
    """Whether a loopback address means the same on two hosts, as in the containers of one pod."""
    return host.rpartition(":")[0] == other.rpartition(":")[0]


class Listener:
    """This process's pulse.

    Attributes:
        address: Where other hosts find it, as "host port". It is empty if there is no way to listen.
    """

    def __init__(self) -> None:
        self.address = ""
        if sys.platform != "linux":
            return
        with contextlib.suppress(OSError):
            family, host = _own_address()
            listener = socket.create_server((host, 0), family=family, backlog=_BACKLOG)
            _SOCKETS.add(listener)
            weakref.finalize(self, listener.close)
            self.address = f"{host} {listener.getsockname()[1]}"


class Watch:
    """A connection to another rank's `Listener`. Any thread may use it.

    If the first try to connect fails, as behind a firewall, the rank is never taken for dead. That try is made on a
    thread of its own, since a firewall may leave it waiting.
    """

    def __init__(self, address: str, is_same_network: bool) -> None:
        host, port = address.split()
        self._address = (host, int(port))
        self._lock = threading.Lock()
        self._connections: list[socket.socket] = []  # at most one
        weakref.finalize(self, _close_all, self._connections)
        self._was_reached = False
        self._next_try = 0.0
        if is_same_network or not ipaddress.ip_address(host).is_loopback:
            threading.Thread(target=self._reach, name="relight-pulse", daemon=True).start()

    def has_stopped(self) -> bool:
        """It takes a few seconds to answer True, and no time otherwise."""
        if not self._was_reached:
            return False
        with self._lock:
            if any(map(_is_up, self._connections)):
                return False
            _close_all(self._connections)
            if time.monotonic() < self._next_try:
                return True
            if self._connect():  # The network has been away, and has come back.
                return False
            self._next_try = time.monotonic() + _SECONDS_TO_REMEMBER
            return True

    def _reach(self) -> None:
        self._was_reached = self._connect()

    def _connect(self) -> bool:
        try:
            connection = socket.create_connection(self._address, _SECONDS_TO_CONNECT)
        except OSError:
            return False
        _SOCKETS.add(connection)
        self._connections.append(connection)
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _UNANSWERED_PROBES)
        return True


def _is_up(connection: socket.socket) -> bool:
    try:
        connection.recv(1)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False


def _close_all(connections: list[socket.socket]) -> None:
    while connections:
        connections.pop().close()


def _own_address() -> tuple[socket.AddressFamily, str]:
    """The address on gloo's interface if one is named, and otherwise the one from which the job's store is reached."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
            return socket.AF_INET, socket.inet_ntoa(answer[20:24])
    master = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, *_, destination = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(destination)  # This only chooses a route, and sends nothing.
        return family, probe.getsockname()[0]


def _close_in_child() -> None:
    # A loader's worker that outlives its rank would otherwise keep the pulse beating.
    for inherited in list(_SOCKETS):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)
