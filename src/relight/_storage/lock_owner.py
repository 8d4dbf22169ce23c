"""Who holds a lock, written as "host pid start-time token", and whether they still live."""

import os
import secrets
import socket
import weakref
from typing import NamedTuple

from relight._base.errors import RunConflictError
from relight._base.processes import start_time
from relight._storage.interface import Lock

# The locks that this process holds, by their holder's name.
_HELD: "weakref.WeakValueDictionary[str, NamedLock]" = weakref.WeakValueDictionary()


class _Holder(NamedTuple):
    """The words of a holder's name."""

    host: str
    pid: str
    start_time: str  # Tells the process from a later one with the same pid.
    token: str  # Tells the locks of one process apart.


def _parse(holder: str) -> _Holder | None:
    words = holder.split()
    if len(words) != len(_Holder._fields):
        return None
    return _Holder(*words)


class NamedLock(Lock):
    """A lock that writes its holder's name where the next writer can read it. Subclasses say where that is."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._holder = f"{socket.gethostname()} {os.getpid()} {start_time(os.getpid())} {secrets.token_hex(8)}"
        _HELD[self._holder] = self

    @property
    def _held(self) -> bool:
        return self._holder in _HELD

    def _forget(self) -> None:
        """Lets go without touching what is stored."""
        _HELD.pop(self._holder, None)

    def _conflict(self, holder: str, verb: str) -> RunConflictError:
        named = _parse(holder)
        who = f"process {named.pid} on {named.host}" if named else "another process"
        return RunConflictError(
            f"{self._folder} {verb} {who}. Stop that run or close its Checkpointer, or give each run its own folder."
        )


def is_alive(holder: str) -> bool:
    """Tells whether the process that a lock names is known to be running.

    A process on another host can't be asked. It is taken for dead, and its own `check` stops it if it isn't.
    """
    named = _parse(holder)
    if named is None or named.host != socket.gethostname() or not named.pid.isdigit():
        return False
    pid = int(named.pid)
    if pid == os.getpid():
        return holder in _HELD
    try:
        os.kill(pid, 0)  # Signal 0 only asks whether the process exists.
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # It exists, and belongs to another user.
    return start_time(pid) == named.start_time


def _forget_in_child() -> None:
    # A forked loader worker must neither release the trainer's lock nor hold it after the trainer died.
    for lock in list(_HELD.values()):
        lock._forget()


os.register_at_fork(after_in_child=_forget_in_child)
