"""What a lock file says: who owns the lock, and the notes that the owner has left for whoever comes next."""

import contextlib
import os
import secrets
import socket
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from relight._base.errors import CheckpointNotFoundError, RunConflictError
from relight._base.processes import start_time
from relight._storage.interface import LOCK, Folder, Lock, LockGoneError, Note

LONGEST_RECORD = 1 << 20  # bytes

# The locks that this process holds, by their owner's name.
_HELD: "weakref.WeakValueDictionary[str, NamedLock]" = weakref.WeakValueDictionary()


class _Owner(NamedTuple):
    """The words of an owner's name."""

    host: str
    pid: str
    start_time: str  # Tells the process from a later one with the same pid.
    token: str  # Tells the locks of one process apart.


class _Details(msgspec.Struct):
    machine: str = ""
    notes: list[Note] = []
    since: float = 0.0


class LockRecord(NamedTuple):
    """The content of a lock file. `owner` is empty if the lock is free, and the file stays only for its notes."""

    owner: str = ""
    machine: str = ""
    notes: tuple[Note, ...] = ()
    since: float = 0.0  # when its owner took it

    @classmethod
    def decode(cls, data: bytes) -> "LockRecord":
        """A record that a full disk or a crash has cut short gives what is left of it."""
        owner, _, rest = data.partition(b"\n")
        details = _Details()
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            details = msgspec.json.decode(rest.partition(b"\n")[0], type=_Details)
        return cls(owner.decode(errors="replace"), details.machine, tuple(details.notes), details.since)

    def encode(self) -> bytes:
        details = _Details(self.machine, list(self.notes), self.since)
        return b"%s\n%s\n" % (self.owner.encode(), msgspec.json.encode(details))

    @property
    def has_owner(self) -> bool:
        return _parse(self.owner) is not None

    @property
    def is_from_elsewhere(self) -> bool:
        """Whether its owner is a process that we can't ask about, and that may therefore be frozen and not dead."""
        named = _parse(self.owner)
        if named is None:
            return False
        return named.host != socket.gethostname() or self.machine not in ("", _machine())

    @property
    def is_alive(self) -> bool:
        """Whether its owner is known to hold it still. One from elsewhere isn't, and its own `check` will stop it."""
        named = _parse(self.owner)
        if named is not None and named.pid == str(os.getpid()) and self.is_running:
            return self.owner in _HELD
        return self.is_running

    @property
    def is_running(self) -> bool:
        """Whether its owner's process is running on this host."""
        named = _parse(self.owner)
        if named is None or named.host != socket.gethostname() or not named.pid.isdigit():
            return False
        pid = int(named.pid)
        try:
            os.kill(pid, 0)  # Signal 0 only asks whether the process exists.
        except ProcessLookupError:
            return False
        except PermissionError:
            pass  # It exists, and belongs to another user.
        return start_time(pid) == named.start_time


class NamedLock(Lock):
    """A lock that writes a `LockRecord` where the next writer can read it. Subclasses say where that is."""

    def __init__(self, folder: str, yields_after: float) -> None:
        self._folder = folder
        self._yields_after = yields_after
        self.token = secrets.token_hex(8)
        self._owner = own_record(self.token).owner
        self._since = time.time()
        _HELD[self._owner] = self

    @property
    def _held(self) -> bool:
        return self._owner in _HELD

    def _forget(self) -> None:
        """Lets go without touching what is stored."""
        _HELD.pop(self._owner, None)

    def _yield_to_later_writer(self, found: LockRecord) -> None:
        """Call it on the very record that is about to be replaced, or a writer could come between the two."""
        if found.is_from_elsewhere and found.since > self._yields_after:
            raise RunConflictError(f"{self._folder} has been taken over by a job that began after this one.")

    def _inherit(self, found: LockRecord) -> None:
        self.rival = found.owner.split()[-1] if found.is_from_elsewhere else None
        self.inherited = tuple(note._replace(by_rival=note.by_rival or found.is_from_elsewhere) for note in found.notes)

    def _record(self, notes: Sequence[Note]) -> bytes:
        return LockRecord(self._owner, _machine(), tuple(notes), self._since).encode()

    def _busy(self, found: LockRecord) -> RunConflictError:
        return RunConflictError(self._conflict(found, "is being written by"))

    def _lost(self, found: LockRecord) -> RunConflictError:
        """The error for a lock file that is no longer ours."""
        if found.has_owner:
            return RunConflictError(self._conflict(found, "has been taken over by"))
        return LockGoneError(self._conflict(found, "has been taken over by"))

    def _conflict(self, found: LockRecord, verb: str) -> str:
        named = _parse(found.owner)
        who = f"process {named.pid} on {named.host}" if named else "another process"
        return f"{self._folder} {verb} {who}. Stop that run or close its Checkpointer, or give each run its own folder."


def own_record(token: str = "0") -> LockRecord:
    """A record that names this process."""
    return LockRecord(f"{socket.gethostname()} {os.getpid()} {start_time(os.getpid())} {token}", _machine())


def read_record(folder: Folder) -> LockRecord:
    """What the folder's lock says. It is empty if there is no lock."""
    try:
        return LockRecord.decode(folder.read(LOCK, LONGEST_RECORD))
    except CheckpointNotFoundError:
        return LockRecord()


def _parse(owner: str) -> _Owner | None:
    words = owner.split()
    if len(words) != len(_Owner._fields):
        return None
    return _Owner(*words)


def _machine() -> str:
    """Names the set of processes that this one can see. Containers on different hosts may share a host name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _forget_in_child() -> None:
    # A forked loader worker must neither release the trainer's lock nor hold it after the trainer died.
    for lock in list(_HELD.values()):
        lock._forget()


os.register_at_fork(after_in_child=_forget_in_child)
