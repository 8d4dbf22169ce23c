"""Who holds a lock, written as "host pid start-time token", and whether they still live."""

import os
import secrets
import socket
import weakref

from relight._base.errors import RunConflictError
from relight._base.processes import start_time
from relight._storage.interface import Lock

_HELD: "weakref.WeakValueDictionary[str, NamedLock]" = weakref.WeakValueDictionary()


class NamedLock(Lock):
    """A lock that writes its holder's name where the next writer can read it."""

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
        words = holder.split()
        who = f"process {words[1]} on {words[0]}" if len(words) == 4 else "another process"
        return RunConflictError(
            f"{self._folder} {verb} {who}. Stop that run or close its Checkpointer, or give each run its own folder."
        )


def is_alive(holder: str) -> bool:
    """A process on another host can't be asked. It is taken for dead, and its own `check` stops it if it isn't."""
    words = holder.split()
    if len(words) != 4 or words[0] != socket.gethostname() or not words[1].isdigit():
        return False
    pid = int(words[1])
    if pid == os.getpid():
        return holder in _HELD
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return start_time(pid) == words[2]


def _forget_in_child() -> None:
    # A forked loader worker must neither release the trainer's lock nor hold it after the trainer died.
    for lock in list(_HELD.values()):
        lock._forget()


os.register_at_fork(after_in_child=_forget_in_child)
