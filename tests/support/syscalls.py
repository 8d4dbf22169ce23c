"""Stands between local storage and the system calls that it makes."""

import contextlib
import fcntl
import os

import pytest

from relight._storage import local, local_lock

CALLS = frozenset(
    {"close", "flock", "fstat", "fsync", "ftruncate", "link", "listdir", "makedirs", "open", "posix_fallocate", "pread"}
    | {"preadv", "pwrite", "replace", "rmdir", "stat", "unlink", "write"}
)


class _Module:
    def __init__(self, module, handle):
        self._module, self._handle = module, handle

    def __getattr__(self, name):
        found = getattr(self._module, name)
        if name not in CALLS:
            return found
        return lambda *args, **kwargs: self._handle(name, lambda *args: found(*args, **kwargs), args)


@contextlib.contextmanager
def intercepted(handle):
    """Each call becomes `handle(name, call, args)`. One thread makes them at a time, so their order repeats."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local.LocalFolder, "threads", 1)
        for module in (local, local_lock):
            patch.setattr(module, "os", _Module(os, handle))
            patch.setattr(module, "fcntl", _Module(fcntl, handle))
        yield


def path_of(fd):
    return os.readlink(f"/proc/self/fd/{fd}")
