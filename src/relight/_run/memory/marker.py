"""The file in a run's own folder that says which snapshots in memory belong to the run.

Memory can't know by itself that the run has been deleted, or has gone on elsewhere. So a snapshot counts only while
this file vouches for it, and each start of the run writes the file anew.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec

from relight._base.errors import CheckpointNotFoundError
from relight._native.commits import Commit
from relight._native.lineage import Lineage
from relight._storage import SNAPSHOTS, Folder
from relight._storage.local import LocalFolder

_NAME = r"relight-[0-9a-f]{16}"
_LONGEST = 16 << 20  # bytes


class Marker(msgspec.Struct, frozen=True, kw_only=True):
    """What the file says.

    Attributes:
        run: Where the run's folder was. A copy of that folder is another run, and has no claim on the snapshots.
        memory: The `Memory` folder.
        name: The run's folder inside that one. It is the same on every node.
        generation: How many starts have written the file. Where nodes' copies differ, the highest counts.
        lineage: That of the latest start.
        seen: The highest sequence number that was durable when that start began.
        floor: The sequence number from which that start counts on.
        durable: That of the newest whole checkpoint beside this file, on which the snapshots build, or 0.
        durable_step: That checkpoint's step.
    """

    run: str
    memory: str
    name: Annotated[str, msgspec.Meta(pattern=rf"\A{_NAME}\Z")]
    generation: int = 0
    lineage: Lineage = Lineage()
    seen: int = 0
    floor: int = 0
    durable: int = 0
    durable_step: int | None = None

    @property
    def path(self) -> str:
        return os.path.join(self.memory, self.name)


class Durable(NamedTuple):
    """What `is_in_force` needs to know of a whole checkpoint in the run's folder or its mirror."""

    attempt: str
    start: str
    sequence: int

    @classmethod
    def of(cls, commit: Commit) -> "Durable":
        return cls(commit.root.attempt, commit.root.start, commit.root.sequence)


def new_name() -> str:
    return f"relight-{secrets.token_hex(8)}"


def is_name(folder_name: str) -> bool:
    return re.fullmatch(_NAME, folder_name) is not None


def identity_of(run: Folder) -> str:
    """The run's location, spelled alike from any working directory."""
    if isinstance(run, LocalFolder):
        return os.path.realpath(run.path)
    return run.location


def read_bytes(run: Folder) -> bytes | None:
    try:
        return run.read(SNAPSHOTS, _LONGEST)
    except CheckpointNotFoundError:
        return None


def decode(data: bytes | None, run: Folder) -> Marker | None:
    """The marker in `data`. It is None if that is damaged, or was written for a run in another place."""
    with contextlib.suppress(msgspec.DecodeError, ValueError):
        marker = msgspec.json.decode(data or b"", type=Marker)
        if marker.run == identity_of(run):
            return marker
    return None


def read(run: Folder) -> Marker | None:
    return decode(read_bytes(run), run)


def is_in_force(marker: Marker, checkpoints: Iterable[Durable], damaged_steps: Iterable[int | None]) -> bool:
    """Whether the run's durable checkpoints are still those that the snapshots build on.

    They aren't if the newest has been deleted, which rolls the run back, or if a start without `memory=` has added one.
    """
    lineage = marker.lineage
    has_base = marker.durable == 0 or marker.durable_step in damaged_steps
    for attempt, start, sequence in checkpoints:
        is_known = start == lineage.start or start in lineage.ancestors
        if sequence > marker.seen and not is_known:
            return False
        if sequence >= marker.durable and not lineage.excludes(attempt, start, sequence):
            has_base = True
    return has_base


def vouched_for(marker: Marker, found: Iterable[Commit]) -> list[Commit]:
    """Those of the snapshots that are on the run's present line of descent."""
    return [commit for commit in found if not marker.lineage.excludes_root(commit.root)]
