"""A file of a slot: reserved in full, mapped into this process, and written again only when nobody else has it."""

import contextlib
import ctypes
import fcntl
import functools
import logging
import mmap
import os
import signal
import sys
import weakref
from collections.abc import Collection

import torch

from relight._base.memory import address_of, round_up
from relight._torch.streams import Pin

logger = logging.getLogger("relight")

_MAP_FAILED = ctypes.c_void_p(-1).value
_MAP_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
_MADV_DONTFORK: int | None = getattr(mmap, "MADV_DONTFORK", None)

_OPEN: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


class MappedFile:
    """Creates a private file of `size` bytes, maps it, and pins it for the devices `on`.

    It raises `OSError` if there is no room. A page that had none would otherwise end the process with SIGBUS. One
    thread at a time may use it.

    Attributes:
        memory: The content, rounded up to whole pages. It stays mapped for as long as anything refers to it.
        path: The file's present name.
    """

    def __init__(self, path: str, size: int, on: Collection[torch.device]) -> None:
        self.path = path
        self.size = size
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._close_fd = weakref.finalize(self, os.close, self._fd)
        self._pin: Pin | None = None
        _OPEN.add(self)
        try:
            _reserve(self._fd, size)
            self.memory = _map(self._fd, round_up(size))
            self._pin = Pin(self.memory, on)
        except BaseException:
            self.delete()
            raise
        self.address = address_of(self.memory)

    def rename(self, path: str) -> None:
        os.rename(self.path, path)
        self.path = path

    def can_be_rewritten(self) -> bool:
        """Whether the file is as we left it, has no other name, and is open nowhere else.

        Give it a name that no reader knows first, so that none can come afterwards.
        """
        try:
            status = os.fstat(self._fd)
            is_in_place = os.path.samestat(status, os.stat(self.path))
        except OSError:
            return False
        return is_in_place and status.st_nlink == 1 and status.st_size == self.size and _is_only_opener(self._fd)

    def close(self) -> None:
        """Lets go of the file, and leaves it where it is."""
        if self._pin:
            self._pin.release()
        self._close_fd()
        self.memory = memoryview(b"")

    def delete(self) -> None:
        """Its memory is freed once every reader has closed it, and every other name is gone."""
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        self.close()


def _reserve(fd: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size)
        return
    zeros = bytes(1 << 20)
    while (written := os.fstat(fd).st_size) < size:
        os.write(fd, zeros[: size - written])


def _map(fd: int, size: int) -> memoryview:
    """Python's own `mmap` won't do: it keeps a second descriptor, which a forked child would have no way to close."""
    libc = _libc()
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_POPULATE, fd, 0)
    if address == _MAP_FAILED:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    if _MADV_DONTFORK is not None:
        libc.madvise(address, size, _MADV_DONTFORK)
    content = (ctypes.c_char * size).from_address(address)
    weakref.finalize(content, _unmap, address, size, os.getpid()).atexit = False
    return memoryview(content).cast("B")


def _unmap(address: int, size: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child never had the mapping, and may have something else at that address.
        _libc().munmap(address, size)


def _is_only_opener(fd: int) -> bool:
    """Linux grants a write lease only if no other descriptor or mapping of the file exists, in any process."""
    if sys.platform != "linux":
        _warn_of_no_leases()
        return False
    try:
        # Someone who opens the file during the lease sets off a signal. The default one would end this process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return False
    except OSError:
        _warn_of_no_leases()
        return False
    return True


@functools.cache
def _warn_of_no_leases() -> None:
    logger.warning("This system can't tell whether a file is being read, so each snapshot takes new files, slowly.")


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, length, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = pointer
    libc.mmap.argtypes = (pointer, length, number, number, number, ctypes.c_int64)
    libc.munmap.argtypes = (pointer, length)
    libc.madvise.argtypes = (pointer, length, number)
    return libc


def _close_in_child() -> None:
    # A loader's worker would otherwise keep the memory of files that have been deleted.
    for file in list(_OPEN):
        file._close_fd()


os.register_at_fork(after_in_child=_close_in_child)
