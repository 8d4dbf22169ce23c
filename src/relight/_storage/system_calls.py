"""How local storage makes a system call: which failures it retries, and what it says about the others."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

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
_ADVICE = {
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
