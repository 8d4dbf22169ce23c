"""A run's folder in the memory of a node, as a place to resume from, and the marker that vouches for it."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Collection, Sequence

import msgspec

from relight._base.errors import CheckpointError, CheckpointWarning, RunConflictError, StorageError
from relight._native import commits, parts, schema
from relight._native.commits import Commit, Scan
from relight._native.ledger import Ledger
from relight._native.lineage import Lineage
from relight._native.topology import find_leaders
from relight._ranks.world import Meeting
from relight._run.memory import leftovers, marker, salvage
from relight._run.memory.marker import Durable, Marker
from relight._run.memory.private_folder import PrivateFolder
from relight._run.sites import Site
from relight._storage import LOCK, SNAPSHOTS, Folder
from relight._storage.system_calls import translated


class _Report(msgspec.Struct):
    """What a leader of the run's own folder has found there and in the mirror."""

    marker: Marker | None
    checkpoints: list[Durable]
    damaged_steps: list[int | None]


class _Verdict(msgspec.Struct):
    """What rank 0 makes of the reports."""

    name: str
    marker: Marker | None  # the newest
    is_in_force: bool
    seen: int


class NodeMemory:
    """The `NearPlace` of a run with `memory=`. It owns the lock of the run's folder in memory, and the marker.

    Two kinds of leader act here. Those of the run's own folder keep the marker, and those of the memory keep the lock.
    The training thread calls every method but `note_durable`, which a durable save calls, and `sweep`.

    Attributes:
        folder: The run's folder in this node's memory. It and `leaders` are known after `open`.
        leaders: For each rank, the first that sees the same `folder`.
        ledger: What holds the lock, on those leaders.
        starts: How often a lineage has been adopted.
        inherited: On a leader, the folder of the newest snapshot that the latest start goes on from.
        base: On a leader of the run's own folder, the newest durable checkpoint that it goes on from.
        problem: Why the last `open` found no snapshots to offer, if an earlier job may have taken some.
    """

    def __init__(self, memory: str, run: Folder) -> None:
        self._memory = os.path.abspath(os.path.expanduser(memory))
        self._run = run
        self.folder = PrivateFolder(self._memory)
        self.leaders: Sequence[int] = ()
        self.ledger: Ledger | None = None
        self.starts = 0
        self.inherited: str | None = None
        self.base: Commit | None = None
        self.problem: str | None = None
        self._has_begun = False
        self._verdict: _Verdict | None = None
        self._snapshots: list[Commit] = []
        self._durable: list[Commit] | None = None  # It is None on a rank that doesn't keep a marker.
        self._stored_marker: bytes | None = None
        self._marker: Marker | None = None  # as this start has made it

    def open(self, meeting: Meeting, scans: Sequence[Scan]) -> tuple[Site, Sequence[Commit]]:
        """Collective. See `NearPlace`."""
        encoded = meeting.decide(self._report(scans), _judge)
        verdict = self._verdict = msgspec.msgpack.decode(encoded, type=_Verdict)
        if not self.leaders or self.folder.name != verdict.name:
            self.release(frees=False)
            self.folder = PrivateFolder(os.path.join(self._memory, verdict.name))
            self._create_parent()
            self.leaders = find_leaders(self.folder, meeting, each_node=True)

        self._snapshots = []
        if meeting.world.rank in self.leaders:
            self.hold()
            leftovers.free_unwanted(self.folder.path, marker.identity_of(self._run))
            if verdict.marker and verdict.is_in_force:
                self._snapshots = marker.vouched_for(verdict.marker, _roots_in(self.folder))
        self.problem = self._explain(verdict, has_any=meeting.decide(bool(self._snapshots), any))
        return Site(self.folder, self.leaders, is_durable=False), self._snapshots

    def adopt(self, lineage: Lineage, sequence: int) -> int:
        """See `NearPlace`. From here on, no snapshot that `lineage` leaves behind can return."""
        verdict = self._verdict
        assert verdict
        if verdict.marker:
            # The last start's snapshots have used up numbers, and a checkpoint of its own may yet turn up with one.
            sequence = max(sequence, verdict.marker.floor) + schema.SEQUENCE_GAP
        self.starts += 1
        self._has_begun = True
        newest = _newest_standing(self._snapshots, lineage)
        self.inherited = newest.folder.name if newest else None
        if self._durable is not None:
            self.base = _newest_standing(self._durable, lineage)
            self._marker = Marker(
                run=marker.identity_of(self._run),
                memory=self._memory,
                name=verdict.name,
                generation=verdict.marker.generation + 1 if verdict.marker else 0,
                lineage=lineage,
                seen=verdict.seen,
                floor=sequence,
            )
            self._publish_marker(self.base)
        return sequence

    def note_durable(self, commit: Commit) -> None:
        """From here on the snapshots build on this checkpoint, and deleting it rolls them back too."""
        if not commit.root.partial:
            self._publish_marker(commit)

    def hold(self) -> None:
        """On a leader, takes the lock. It does so again if the folder was emptied, as systemd does at a logout."""
        if self.ledger and self.folder.stat(leftovers.OWNER):
            return
        if self.ledger:
            self.ledger.close()
            self.ledger = None
        self._create_parent()
        self.ledger = Ledger(self.folder, self.folder.child, lambda: None)
        self.folder.delete([leftovers.OWNER])
        self.folder.write(leftovers.OWNER, os.fsencode(marker.identity_of(self._run)))

    def sweep(self, spared: Collection[str]) -> None:
        """On a leader, deletes every snapshot but those in the `spared` folders. Their data files may serve again."""
        for name in self.folder.entries():
            if schema.step_of(name) is not None and name not in spared:
                snapshot = self.folder.child(name)
                snapshot.delete([schema.ROOT])
                for file_name in snapshot.entries():
                    if file_name.endswith(".safetensors"):
                        salvage.offer(snapshot.path_of(file_name), self.folder.path)
                shutil.rmtree(snapshot.path, ignore_errors=True)

    def offer_loose_files(self) -> None:
        """On a leader, does the same for the spare files of an earlier start. This one must not have any yet."""
        for name, entry in self.folder.entries().items():
            if not entry.is_folder and name not in (LOCK, leftovers.OWNER):
                salvage.offer(self.folder.path_of(name), self.folder.path)

    def release(self, frees: bool) -> None:
        """Gives up the lock. With `frees`, it first deletes the marker and the snapshots of a start that has begun."""
        ledger, self.ledger = self.ledger, None
        frees = frees and self._has_begun
        if frees and self._marker:
            with contextlib.suppress(CheckpointError):
                if marker.read_bytes(self._run) == self._stored_marker:  # Otherwise it is a successor's.
                    self._run.delete([SNAPSHOTS])
        if ledger:
            with contextlib.suppress(CheckpointError, OSError):
                is_empty = all(schema.step_of(name) is None for name in self.folder.entries())
                if frees or is_empty:
                    leftovers.delete(self.folder.path)
            ledger.close()
        self.leaders = ()
        self._marker = None
        self._has_begun = False

    def _report(self, scans: Sequence[Scan]) -> bytes | None:
        if not scans:
            self._durable = None
            return None
        self._durable = [commit for scan in scans for commit in scan.commits if not commit.root.partial]
        self._stored_marker = marker.read_bytes(self._run)
        damaged = [schema.step_of(each.folder.name) for scan in scans for each in scan.unreadable]
        found = marker.decode(self._stored_marker, self._run)
        return msgspec.msgpack.encode(_Report(found, list(map(Durable.of, self._durable)), damaged))

    def _explain(self, verdict: _Verdict, has_any: bool) -> str | None:
        if verdict.marker is None or has_any:
            return None
        if not verdict.is_in_force:
            return (
                "The snapshots in memory were dropped, because the checkpoint that they built on has been deleted, or "
                "the run has gone on without them."
            )
        return (
            f"No snapshot of this run is in memory in {self._memory}: the nodes that had them have been lost or "
            "restarted, or the last job ended before its first snapshot."
        )

    def _publish_marker(self, base: Commit | None) -> None:
        if self._marker is None:
            return
        if base:
            root = base.root
            self._marker = msgspec.structs.replace(self._marker, durable=root.sequence, durable_step=root.step)
        data = msgspec.json.encode(self._marker)
        try:
            # The content that was last seen may be out of date after a failure, or if the file has been deleted.
            found = marker.read_bytes(self._run)
            stored = marker.decode(found, self._run)
            if found != self._stored_marker and stored and stored.lineage.start != self._marker.lineage.start:
                return  # It is a successor's, and the run's lock is about to say so.
            self._run.publish(SNAPSHOTS, data, found)
        except (StorageError, RunConflictError) as error:  # A run on a full disk can still resume and prune.
            message = f"A resume may pass over the snapshots that are taken before the next durable save: {error}"
            warnings.warn(message, CheckpointWarning, stacklevel=1)
        else:
            self._stored_marker = data

    def _create_parent(self) -> None:
        with translated("create the Memory folder", self._memory):
            os.makedirs(self._memory, exist_ok=True)


def _judge(messages: list[bytes | None]) -> bytes:
    reports = [msgspec.msgpack.decode(message, type=_Report) for message in messages if message]
    checkpoints = {checkpoint for report in reports for checkpoint in report.checkpoints}
    seen = max((checkpoint.sequence for checkpoint in checkpoints), default=0)
    markers = [report.marker for report in reports if report.marker]
    verdict = _Verdict(marker.new_name(), None, False, seen)
    if markers:
        newest = max(markers, key=lambda each: (each.generation, each.durable))
        damaged_steps = [step for report in reports for step in report.damaged_steps]
        verdict = _Verdict(newest.name, newest, marker.is_in_force(newest, checkpoints, damaged_steps), seen)
    return msgspec.msgpack.encode(verdict)


def _roots_in(folder: Folder) -> list[Commit]:
    """The snapshots in a run's folder in memory. Damage to a root doesn't spoil the copies of other nodes' parts."""
    scan = commits.scan(folder)
    found = list(scan.commits)
    for damaged, error in scan.unreadable:
        warnings.warn(f"Passed over a corrupt snapshot in memory: {error}", CheckpointWarning, stacklevel=1)
        found += parts.roots_in(damaged)
    return found


def _newest_standing(found: Sequence[Commit], lineage: Lineage) -> Commit | None:
    standing = [commit for commit in found if not lineage.excludes_root(commit.root)]
    return max(standing, key=Commit.order, default=None)
