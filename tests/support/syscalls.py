"""Stands between local storage and the system calls that it makes."""

import contextlib
import fcntl
import os

import pytest

from relight._storage import local, local_files, local_lock, system_calls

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
        for module in (local, local_files, local_lock, system_calls):
            patch.setattr(module, "os", _Module(os, handle))
        for module in (local_lock, system_calls):
            patch.setattr(module, "fcntl", _Module(fcntl, handle))
        yield


def count_reads(monkeypatch):
    """Returns a list that gets the size of each read from a disk."""
    sizes = []
    preadv = os.preadv

    def counted(*args):
        size = preadv(*args)
        sizes.append(size)
        return size

    monkeypatch.setattr(os, "preadv", counted)
    return sizes


def path_of(fd):
    return os.readlink(f"/proc/self/fd/{fd}")
