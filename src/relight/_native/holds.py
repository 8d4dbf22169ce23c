"""How a reader keeps a run's writer from pruning the checkpoints that it is working on.

A reader writes its hold, and then looks whether the writer has announced that checkpoint's deletion. The writer
announces a deletion, and then looks at the holds. So at least one of them sees the other.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec

from relight._base.errors import CheckpointError, CheckpointNotFoundError
from relight._native.commits import Commit
from relight._native.ledger import announced_deletions
from relight._storage import HOLDS, PENDING, Folder
from relight._storage.lock_owner import LockRecord, own_record

_RENEWAL_SECONDS = 30.0
_LAPSE_SECONDS = 180.0
_LONGEST_HOLD = 1 << 16  # bytes


class Claim(NamedTuple):
    """What a reader holds: the first `count_held` checkpoints whose sequence number is `first` or more."""

    first: int
    count_held: int
    attempt: str = ""  # the one in its hand


class _Content(msgspec.Struct):
    owner: str
    machine: str
    time: float
    claim: Claim


class Hold:
    """One reader's file in the run's folder. It owns a thread that renews the file, so that other hosts see it live.

    A reader that can't write there holds nothing, and no method raises for that.

    Attributes:
        is_written: Whether the last try at writing the file succeeded.
    """

    def __init__(self, run: Folder) -> None:
        self._folder = run.child(HOLDS)
        self._name = secrets.token_hex(8)
        self._owner = own_record()
        self._claim: Claim | None = None
        self.is_written = False
        self._mutex = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_alive, name="relight-hold", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._owner.owner != own_record().owner:  # A forked child leaves its parent's hold alone.
            return
        self._closed.set()
        with self._mutex, contextlib.suppress(CheckpointError):
            self._folder.delete([self._name])
            self._folder.delete_if_empty()

    def set(self, claim: Claim) -> None:
        self._claim = claim
        self._write()

    def take(self, commit: Commit, ahead: int = 0) -> bool:
        """Holds `commit` and as many as `ahead` after it. Returns False if it has been or is being pruned."""
        self.set(Claim(commit.root.sequence, 1 + ahead, commit.root.attempt))
        return all(map(_stays, [commit, *commit.others]))

    def _keep_alive(self) -> None:
        while not self._closed.wait(_RENEWAL_SECONDS):
            self._write()

    def _write(self) -> None:
        with self._mutex:
            if self._claim is None or self._closed.is_set():
                return
            data = msgspec.json.encode(_Content(self._owner.owner, self._owner.machine, time.time(), self._claim))
            for _ in range(2):  # Another reader that is leaving may remove the folder just after we have made it.
                with contextlib.suppress(CheckpointError):
                    self._folder.create()
                    self._folder.overwrite(self._name, data)
                    self.is_written = True
                    return
            self.is_written = False


class HoldWatcher:
    """Reads the holds on a run for its writer, and if it `tidies`, removes those of readers that have died."""

    def __init__(self, run: Folder, tidies: bool = True) -> None:
        self._tidies = tidies
        self._folder = run.child(HOLDS)
        self._first_seen: dict[bytes, float] = {}  # each file's content, by our own clock

    def claims(self) -> list[Claim]:
        """What the living readers hold."""
        now = time.monotonic()
        seen = {}
        claims = []
        for name, entry in self._folder.entries().items():
            if entry.is_folder or name.endswith(PENDING):
                continue
            with contextlib.suppress(CheckpointNotFoundError, msgspec.DecodeError, ValueError):
                data = self._folder.read(name, _LONGEST_HOLD)
                content = msgspec.json.decode(data, type=_Content)
                seen[data] = self._first_seen.get(data, now)
                if _is_alive(content, unchanged_for=now - seen[data]):
                    claims.append(content.claim)
                elif self._tidies and not self._folder.is_link():
                    with contextlib.suppress(CheckpointError):  # A reader that was only slow writes it again.
                        self._folder.delete([name])
                        self._folder.delete_if_empty()
        self._first_seen = seen
        return claims


def held_folders(claims: Sequence[Claim], commits: Sequence[Commit]) -> set[str]:
    """The names of the folders that `claims` cover, among `commits`, which are in their order."""
    held: set[str] = set()
    for claim in claims:
        covered = [commit for commit in commits if commit.root.sequence >= claim.first]
        held.update(commit.folder.name for commit in covered[: claim.count_held])
    return held


def _stays(commit: Commit) -> bool:
    is_going = (commit.folder.name, commit.root.attempt) in announced_deletions(commit.folder.parent())
    return not is_going and commit.is_current()


def _is_alive(content: _Content, unchanged_for: float) -> bool:
    record = LockRecord(content.owner, content.machine)
    if not record.is_from_elsewhere:
        return record.is_running
    # Its clock may be ahead of ours, so a file that we have watched stand still has lapsed too.
    return max(time.time() - content.time, unchanged_for) < _LAPSE_SECONDS
