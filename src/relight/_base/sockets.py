"""Makes a connection that a library opens fail soon if the host at its other end dies."""

import contextlib
import ctypes
import os
import socket
import sys
from collections.abc import Iterator

# A switch that restarts must not end the job. TCP sends lost data again after about 13 and 26 seconds.
_SECONDS_OF_SILENCE = 28
_SECONDS_BETWEEN_PROBES = 3


@contextlib.contextmanager
def limiting_silence(port: int | None) -> Iterator[None]:
    """Connections to `port` that are made inside the block fail once the other host has been silent for a while.

    They would otherwise wait for many minutes. A server that is only slow isn't affected, since its kernel answers.
    """
    if port is None or sys.platform != "linux":
        yield
        return
    before = _sockets()
    yield
    # Python's own sockets won't do, since wrapping a descriptor in one may switch it to non-blocking.
    libc = ctypes.CDLL(None)
    options = [
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SECONDS_BETWEEN_PROBES),
        (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _SECONDS_BETWEEN_PROBES),
        (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SECONDS_OF_SILENCE),
    ]
    for descriptor, _ in _sockets() - before:
        address = ctypes.create_string_buffer(128)
        has_peer = libc.getpeername(descriptor, address, ctypes.byref(ctypes.c_uint(len(address)))) == 0
        if has_peer and int.from_bytes(address.raw[2:4], "big") == port:
            for level, option, number in options:
                value = ctypes.c_int(number)
                libc.setsockopt(descriptor, level, option, ctypes.byref(value), ctypes.sizeof(value))


def _sockets() -> set[tuple[int, str]]:
    """Each open socket's descriptor, and a name that no other socket has."""
    found = set()
    with contextlib.suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/self/fd/{name}")
                if target.startswith("socket:"):
                    found.add((int(name), target))
    return found
