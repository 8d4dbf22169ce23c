"""A file of a slot: reserved in full, mapped into this process, and written again only when nobody else has it."""

import contextlib
import ctypes
import errno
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

from relight._base.memory import ALIGNMENT, HUGE_PAGE, address_of, round_up
from relight._torch.streams import Pin

logger = logging.getLogger("relight")

_MAP_FAILED = ctypes.c_void_p(-1).value
_MAP_FIXED = 0x10
# These are Linux's. An older kernel refuses the last two, which costs only speed.
_MADV_DONTFORK = 10
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25

_OPEN: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


class FileInUseError(Exception):
    """A reader or a hard link has the file, or a rank of an earlier job that has yet to end."""


class MappedFile:
    """Creates a private file of `size` bytes, maps it, and pins it for the devices `on`.

    It raises `OSError` if there is no room. A page that had none would otherwise end the process with SIGBUS. One
    thread at a time may use it.

    Args:
        exists: Whether to take over the file that is at `path`. That raises `FileInUseError` if it can't be rewritten.

    Attributes:
        memory: The content, rounded up to whole pages. It stays mapped for as long as anything refers to it.
        path: The file's present name.
    """

    def __init__(self, path: str, size: int, on: Collection[torch.device], exists: bool = False) -> None:
        self.path = path
        self.size = size
        self._fd = os.open(path, os.O_RDWR | (os.O_NOFOLLOW if exists else os.O_CREAT | os.O_EXCL), 0o600)
        self._close_fd = weakref.finalize(self, os.close, self._fd)
        self._pin: Pin | None = None
        _OPEN.add(self)
        try:
            if not exists:
                _require_room(self._fd, size)
                os.ftruncate(self._fd, size)
            elif not self.can_be_rewritten():
                raise FileInUseError(path)
            self.memory = _map(self._fd, round_up(size))
            _reserve(self._fd, size, self.memory)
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


def _require_room(fd: int, size: int) -> None:
    """Reserving would find this out too, but only by filling the folder for a moment, which others may need."""
    status = os.fstatvfs(fd)
    has_limit = status.f_blocks > 0
    if has_limit and size > status.f_bavail * status.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _reserve(fd: int, size: int, memory: memoryview) -> None:
    """Gives the mapped file all of its pages, so that a copy into it can neither fail nor take a fault."""
    if sys.platform != "linux":
        zeros = bytes(HUGE_PAGE)
        done = 0
        while done < size:
            done += os.pwrite(fd, zeros[: size - done], done)
        return
    # On small pages, reading a snapshot back costs several times the copy. A tmpfs rarely has huge pages turned on,
    # but makes them on request, of ranges that have at least one page.
    in_huge_pages = size // HUGE_PAGE * HUGE_PAGE
    for start in range(0, in_huge_pages, HUGE_PAGE):
        os.posix_fallocate(fd, start, ALIGNMENT)
    _libc().madvise(address_of(memory), in_huge_pages, _MADV_COLLAPSE)
    os.posix_fallocate(fd, 0, size)
    _libc().madvise(address_of(memory), len(memory), _MADV_POPULATE_WRITE)


def _map(fd: int, size: int) -> memoryview:
    """Maps a file at the start of a huge page.

    Python's own `mmap` can't, and keeps a second descriptor, which a forked child would have no way to close.
    """
    span = size + HUGE_PAGE
    start = _call_mmap(None, span, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    address = round_up(start, HUGE_PAGE)
    content = (ctypes.c_char * size).from_address(address)
    weakref.finalize(content, _unmap, start, span, os.getpid()).atexit = False
    _call_mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)
    if sys.platform == "linux":
        _libc().madvise(start, span, _MADV_DONTFORK)
    return memoryview(content).cast("B")


def _call_mmap(address: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc().mmap(address, size, protection, flags, fd, 0)
    if mapped == _MAP_FAILED:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return mapped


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
