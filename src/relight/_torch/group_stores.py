"""Finds the key-value store (c10d's `Store`) through which the ranks of a process group first found each other.

A connection to a store serves one call at a time, and torch's own calls block. `new_group()`, for one, holds the
group's connection until every rank has called it. So we make connections of our own, and never use torch's.
"""

import threading
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from relight._base.sockets import limiting_silence

# A `dist.Store`. That name is missing from builds of torch without distributed support.
Store = Any


class Connection(NamedTuple):
    """Our connection to a group's store. Keep all of it for as long as `store` is in use."""

    store: Store
    # torch's own connection. It may own the server, which has to outlive the group while a save is still running.
    original: Store


_CONNECTIONS: weakref.WeakKeyDictionary[dist.ProcessGroup, Connection] = weakref.WeakKeyDictionary()


def of_group(group: dist.ProcessGroup) -> Connection:
    """Returns this process's connection to the store of `group`, which the first call makes."""
    if group not in _CONNECTIONS:
        original = dist.distributed_c10d._get_process_group_store(group)
        # A new connection to a dead server is tried for many minutes, whereas the old one fails at once. Another
        # thread can't ask the old one, since the main thread may be blocking it.
        if threading.current_thread() is threading.main_thread():
            original.check(["relight"])
        _CONNECTIONS[group] = Connection(cloned(original), original)
    return _CONNECTIONS[group]


def of_default_group() -> Connection:
    return of_group(dist.distributed_c10d._get_default_group())


def cloned(store: Store) -> Store:
    """Returns a new connection to the same keys, for calls that block. A store that can't make one is shared."""
    try:
        with limiting_silence(_port_of(store)):
            return store.clone()
    except dist.DistError:
        raise
    except RuntimeError:  # A store that is written in Python need not implement `clone`.
        return store


def _port_of(store: Store) -> int | None:
    """The port of the store's server, if it has one."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "port", None)


def prefixed(store: Store, prefix: str) -> Store:
    """Returns a view of `store` that puts `prefix` before every key."""
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
