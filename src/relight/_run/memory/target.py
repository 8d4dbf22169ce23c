"""Where snapshots go: the slots in a node's memory, in turn."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Collection, Sequence

import torch

from relight._base.errors import StorageError
from relight._native import schema
from relight._native.commits import Commit
from relight._native.committer import Destination, Label
from relight._native.file_packer import PackedFile
from relight._native.snapshot import Arena
from relight._ranks.world import Meeting
from relight._run.memory import salvage
from relight._run.memory.copies import Copies
from relight._run.memory.node_memory import NodeMemory
from relight._run.memory.slots import CopyFiles, Slot, SlotFolder, Slots
from relight._run.peers import Peers, usable_copies
from relight._run.run import Run


class NoRoomError(StorageError):
    """Some rank has no room for a slot. Every rank raises it alike."""


@dataclasses.dataclass(eq=False)
class Snapshot:
    """One that this start has begun to take.

    Attributes:
        ended: It is set once the snapshot has been committed, or has failed.
        setup_seconds: How long training waited for a new slot, which later snapshots will reuse.
    """

    folder: SlotFolder
    attempt: str
    ended: threading.Event = dataclasses.field(default_factory=threading.Event)
    setup_seconds: float = 0.0


class SnapshotTarget:
    """The `SaveTarget` for the snapshots of one start of a run. Making one is collective.

    It keeps the last snapshot that every node has committed, and reuses the slot of any other. So the caller must not
    begin a snapshot until the last one has ended, and `is_ready` has said yes. Until then the save thread owns it.

    Attributes:
        latest: The snapshot that was begun last.
        lent: The slot that a durable save is being written from, which the caller keeps up to date.
    """

    def __init__(self, memory: NodeMemory, run: Run, copies: int, meeting: Meeting) -> None:
        self.latest: Snapshot | None = None
        self.lent: Slot | None = None
        self._memory = memory
        self._run = run
        self._slots = Slots(memory.folder.path)
        self._taken: list[Snapshot] = []
        self._committed: Snapshot | None = None
        self._inherited = memory.inherited
        self._third_slots = 0  # how often one has had to be made
        self._copies: Copies | None = None
        copies = usable_copies(copies, memory.leaders, "the Memory folder", warns=meeting.world.rank == 0)
        if copies > 1:
            self._copies = Copies(Peers(meeting, memory.folder, memory.leaders, copies), CopyFiles(memory.folder.path))

    @property
    def location(self) -> str:
        return self._memory.folder.location

    def is_ready(self, meeting: Meeting) -> bool:
        """Collective. Whether the last snapshot is on every node that needs it."""
        return self._copies is None or self._copies.have_ended(meeting)

    def wait_briefly(self) -> None:
        """Gives the copies of the last snapshot a moment to end."""
        if self._copies:
            self._copies.wait_briefly()

    def reserve(self, label: Label, meeting: Meeting) -> Destination:
        memory = self._memory
        if self._committed:  # It is on every node that needs it by now.
            self._inherited = None
        in_the_way: list[str] = []
        if meeting.world.rank in memory.leaders:
            memory.hold()
            if self.latest is None:
                memory.offer_loose_files()
            memory.sweep(self._needed_folders())
            if len(self._slots) > 1:
                salvage.discard(memory.folder.path)
            in_the_way = self._needed_folders()
        name, attempt = meeting.decide(in_the_way, lambda names: (_free_name(label, names), schema.new_attempt()))
        sequence = self._run.next_sequence()

        for snapshot in list(self._taken):
            if snapshot is not self._committed:
                self._retire(snapshot)
        folder = SlotFolder(memory.folder.path_of(name))
        self.latest = Snapshot(folder, attempt)
        self._taken.append(self.latest)
        return Destination(
            folder=folder,
            leaders=memory.leaders,
            ledger=memory.ledger,
            attempt=attempt,
            sequence=sequence,
            lineage=self._run.lineage,
        )

    def arena_for(self, meeting: Meeting, files: Sequence[PackedFile], on: Collection[torch.device]) -> Arena | None:
        """Collective. Gives the snapshot that has just been reserved a slot, or raises `NoRoomError`."""
        assert self.latest
        sizes = [file.size for file in files]
        in_use = [snapshot.folder.slot for snapshot in self._taken]
        slots_before = len(self._slots)
        began = time.perf_counter()
        problem = None
        try:
            self.latest.folder.slot = self._slots.take(sizes, on, busy=[*in_use, self.lent])
        except OSError as error:
            problem = _no_room(self._memory.folder.parent().location, sum(sizes), meeting.world.rank, error)
        if problem := meeting.decide(problem, lambda problems: next(filter(None, problems), None)):
            self._slots.delete_all_but([*in_use, self.lent])
            raise NoRoomError(problem)

        slot = self.latest.folder.slot
        assert slot
        if len(self._slots) > slots_before:
            self.latest.setup_seconds = time.perf_counter() - began
            if len(self._slots) == 3:
                self._third_slots += 1
        if self._third_slots < 2:  # One that is needed again and again stays, since making it costs many snapshots.
            self._slots.delete_all_but([*in_use, self.lent, slot])
        return slot.arena

    def finish(self, published: Commit | None) -> None:
        snapshot = self.latest
        assert snapshot
        try:
            if published:
                self._memory.sweep(self._needed_folders())
        finally:
            self._committed = snapshot
            snapshot.ended.set()
            if self._copies:
                self._copies.start(snapshot.folder, snapshot.attempt)

    def abort(self) -> None:
        assert self.latest
        self.latest.ended.set()

    def close(self) -> None:
        """Unmaps the slots, and leaves their files."""
        if self._copies:
            self._copies.close()
        self._slots.close()

    def _needed_folders(self) -> list[str]:
        """Those in which ranks have files, and that of an earlier start's snapshot until this one has its own."""
        names = [snapshot.folder.name for snapshot in self._taken]
        if self._inherited:
            names.append(self._inherited)
        return names

    def _retire(self, snapshot: Snapshot) -> None:
        """Takes this rank's files out of its folder, which the leader deletes once every rank has done so."""
        snapshot.folder.delete([schema.ROOT])  # Each rank does this, so that none has to wait for another.
        if snapshot.folder.slot:
            self._slots.withdraw(snapshot.folder.slot)
        if self._copies:
            self._copies.files.withdraw(snapshot.folder)
        self._taken.remove(snapshot)


def _free_name(label: Label, taken: list[list[str]]) -> str:
    """A snapshot never replaces another in its folder, not even one of the same step."""
    assert label.step is not None
    used = set(itertools.chain.from_iterable(taken))
    names = (schema.step_folder(label.step, extra_zeros=zeros) for zeros in itertools.count())
    return next(name for name in names if name not in used)


def _no_room(folder: str, size: int, rank: int, error: OSError) -> str:
    return (
        f"Rank {rank} has no room in {folder} for a snapshot of {size / 1e6:,.1f} MB ({error.strerror}). Each rank "
        "needs room for two, and for a third during a durable save. Until there is room, a crash loses all steps "
        "since the last snapshot or durable checkpoint. Make the folder larger (Docker gives /dev/shm only 64 MB "
        "unless it is run with --shm-size), or give Memory another one."
    )
