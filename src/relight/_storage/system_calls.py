"""How local storage makes a system call: which failures it retries, and what it says about the others."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

import psutil

from relight._base.errors import CheckpointError, CheckpointNotFoundError, StorageError
from relight._storage.retry import Backoff

P = ParamSpec("P")
T = TypeVar("T")

# The ways in which a file system says that it lacks a feature.
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
# What a network file system reports while its server is busy or restarting.
_TRANSIENT = {
    errno.EAGAIN, errno.EBUSY, errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EINTR,
    errno.EIO, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.ESTALE, errno.ETIMEDOUT,
}  # fmt: skip
_NO_SUCH_FILE = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR}
_PATIENCE = 2.0  # Seconds for which a transient failure is retried.
_FUSE = 0x65735546  # The type that `statfs` gives for any file system in user space.
_USE_THE_URL = (
    "This file system can't do that. If it is a mounted bucket, give relight the bucket's URL instead, such as "
    "s3://bucket/run."
)
_ADVICE = {
    errno.ESPIPE: _USE_THE_URL,
    errno.EPERM: "Check the permissions. If this is a mounted bucket, give relight its URL, such as s3://bucket/run.",
    **dict.fromkeys(UNSUPPORTED, _USE_THE_URL),
    errno.ENOSPC: "Free some space or keep fewer checkpoints; those already saved are unharmed.",
    errno.EDQUOT: "Free some space or raise the quota; checkpoints already saved are unharmed.",
    errno.EACCES: "Check the permissions, or use another folder.",
    errno.EROFS: "Use a folder that can be written.",
    errno.ENOTDIR: "Part of that path is a file: choose another.",
}


@contextlib.contextmanager
def translated(doing: str, path: str) -> Iterator[None]:
    """Turns an `OSError` into a `StorageError` that starts with "Could not {doing} {path}" and gives advice.

    When `doing` is "read", a missing file becomes a `CheckpointNotFoundError` instead.
    """
    try:
        yield
    except CheckpointError:  # `CheckpointNotFoundError` is an `OSError` too, and is worded already.
        raise
    except OSError as error:
        if doing == "read" and error.errno in _NO_SUCH_FILE:
            raise CheckpointNotFoundError(f"There is no file {path}.") from None
        advice = _ADVICE.get(error.errno or 0, "Check the disk or the mount, and try again.")
        raise StorageError(f"Could not {doing} {path}: {error.strerror or error}. {advice}") from error


def retried(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Makes the call, and repeats it for a short while if it fails in a way that may pass."""
    backoff = None
    while True:
        try:
            return call(*args, **kwargs)
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
            backoff = backoff or Backoff()
            if not backoff.pause(_PATIENCE):
                raise


def can_preallocate(fd: int) -> bool:
    """Whether the file system can reserve space by itself. Finding out reserves the first byte of the file.

    Where it can't, glibc's `posix_fallocate` doesn't fail, but writes to every page, which is far slower than the save.
    """
    if sys.platform != "linux" or not hasattr(os, "posix_fallocate"):
        return False
    libc = _libc()
    fallocate = getattr(libc, "fallocate64", None) or libc.fallocate
    failed = fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(1))
    return not failed or ctypes.get_errno() not in UNSUPPORTED


def is_on_fuse(fd: int) -> bool:
    """Whether a program serves the file, as it does on a mounted bucket."""
    if sys.platform != "linux":
        return False
    status = (ctypes.c_long * 32)()  # This has room for a `struct statfs`, whose first field is the type.
    return bool(_libc().fstatfs(fd, status) == 0 and status[0] == _FUSE)


def mount_type(path: str) -> str:
    """The kind of file system that `path` is on, such as "ext4" or "fuse.rclone". It is empty if that can't be told."""
    real = Path(path).resolve()
    try:
        mounts = psutil.disk_partitions(all=True)
    except OSError:
        return ""
    # Of two mounts at one place, the later hides the earlier.
    above = [mount for mount in reversed(mounts) if real.is_relative_to(mount.mountpoint)]
    return str(max(above, key=lambda mount: len(mount.mountpoint)).fstype) if above else ""


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def fsync(fd: int) -> None:
    """Makes a file or folder durable.

    This must never be retried: the kernel drops the pages that it failed to write, and a second call reports success.
    """
    # On macOS, a plain fsync leaves the data in the drive's cache.
    full_fsync = getattr(fcntl, "F_FULLFSYNC", None)
    if full_fsync:
        try:
            fcntl.fcntl(fd, full_fsync)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
        else:
            return
    os.fsync(fd)
