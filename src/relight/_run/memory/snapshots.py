"""What `memory=` adds to a `Checkpointer`: when to take a snapshot, and durable saves that are written from one."""

import contextlib
import dataclasses
import functools
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from relight._api.saver import Saver, SaveRequest
from relight._base.checksums import digest
from relight._base.errors import CheckpointError, CheckpointWarning, RankError, StorageError
from relight._native import partitioner
from relight._native.committer import alike_trees
from relight._native.stager import SaveSettings, Staged
from relight._ranks.world import Meeting, World
from relight._run.memory.node_memory import NodeMemory
from relight._run.memory.target import NoRoomError, Snapshot, SnapshotTarget
from relight._run.run import Run
from relight._run.schedule import Schedule
from relight._run.signals import Signals
from relight._run.trigger import Trigger

_LONGEST_PAUSE = 256  # After it has found no room, a run passes over at most so many snapshots before it tries again.


class Snapshots:
    """Owns the `Saver`, the `Trigger` and the `SnapshotTarget` of a run's snapshots. The training thread calls it.

    A snapshot that the memory has no room for, or fails to store, gives a warning. Training goes on without it.

    Args:
        durable: The `Saver` of the durable checkpoints, and `settings` are its settings.
    """

    def __init__(
        self,
        memory: NodeMemory,
        schedule: Schedule,
        copies: int,
        run: Run,
        durable: Saver,
        settings: SaveSettings,
        world: World,
    ) -> None:
        self._memory = memory
        self._copies = copies
        self._run = run
        self._durable = durable
        self._world = world
        self._lends_slots = settings.snapshot  # whether durable saves are written from them
        self.saver = Saver(dataclasses.replace(settings, snapshot=True, compress=False, is_durable=False))
        self._trigger = Trigger(schedule, Signals(()), world, self.saver, "snapshots")
        self._target: SnapshotTarget | None = None
        self._start = 0  # the one for which `_target` was made
        self._durable_leaders: Sequence[int] | None = None  # It is None unless saves are written from slots.
        self._pause = 0
        self._left_of_pause = 0
        self._warned_of: set[type] = set()

    def resumed(self, step: int | None, first_start: Mapping[str, Any], meeting: Meeting) -> tuple[int, float]:
        """Collective. Returns the step of the last durable checkpoint, or else of the run's start, and its age."""
        with meeting:
            self._begin(meeting)
        self._trigger.begin_votes(meeting)
        self._trigger.restart(step)

        def last_durable() -> tuple[int, float]:
            if base := self._memory.base:
                return base.root.step or 0, time.time() - base.root.time
            return first_start.get("step", 0), time.time() - first_start.get("time", 0)

        saved_step, age = meeting.ask_first(last_durable)
        return saved_step, age

    def notes(self) -> list[str]:
        """What the report of the last resume should say of the snapshots."""
        return [self._memory.problem] if self._memory.problem else []

    def is_due(self, step: int) -> bool:
        """Every rank has to ask at every new step."""
        previous = self._trigger.advance(step)
        return step != previous and self._trigger.is_due(previous, step)

    def take(self, request: SaveRequest) -> None:
        """Collective. Takes a snapshot, unless there is no slot for it."""
        if meeting := self._meet(request):
            self._take(request, meeting)

    def save_durably(self, request: SaveRequest, meeting: Meeting) -> None:
        """Collective. Makes a whole, durable checkpoint and a snapshot, from one copy of the state where it can.

        The snapshot comes second in the order of commits, so that a resume prefers it.
        """
        with meeting:
            self._begin(meeting)
        if self._durable_leaders is None:
            self._durable.save(request, self._run, meeting)
            self.take(request)
        elif not self._save_from_slot(request, meeting):
            self._durable.save(request, self._run, meeting)

    def wait(self) -> None:
        """Returns once the last snapshot has been committed, and its copies have had a moment to arrive."""
        self._settle()
        if self._target:
            self._target.wait_briefly()

    def forget_failure(self) -> None:
        """Waits for the last snapshot, and drops its error."""
        with contextlib.suppress(CheckpointError):
            self.saver.wait()

    def close(self, frees: bool) -> None:
        """Lets go of the slots and the lock, after `wait`. With `frees`, the snapshots are deleted too."""
        target, self._target = self._target, None
        if target:
            target.close()
        self.saver.release()
        self._memory.release(frees)

    def _begin(self, meeting: Meeting) -> SnapshotTarget:
        """Collective. Makes sure that the run is this writer's, and that the target is that of its latest start."""
        self._run.claim(meeting)
        if self._target is None or self._start != self._memory.starts:
            old, self._target = self._target, None
            if old:
                old.close()
            self.saver.release()
            self._target = SnapshotTarget(self._memory, self._run, self._copies, meeting)
            self._start = self._memory.starts
            # A slot has all that its rank has to write durably, unless ranks that share memory don't share the folder.
            leaders = self._run.find_leaders(meeting)
            is_nested = all(leaders[rank] == leaders[first] for rank, first in enumerate(self._memory.leaders))
            self._durable_leaders = leaders if is_nested and self._lends_slots else None
        return self._target

    def _meet(self, request: SaveRequest) -> Meeting | None:
        """Collective. The meeting for a snapshot, if one can be taken now."""
        if self._left_of_pause:
            self._left_of_pause -= 1
            return None
        with self._world.meet(f"take a snapshot of step {request.label.step}") as meeting:
            self._settle()
            if self._begin(meeting).is_ready(meeting):
                return meeting
        return None

    def _take(self, request: SaveRequest, meeting: Meeting) -> Staged | None:
        target = self._target
        assert target
        if not self._durable.is_writing:
            target.lent = None
        request = dataclasses.replace(
            request,
            label=dataclasses.replace(request.label, plain_files=None),
            arena_for=functools.partial(target.arena_for, meeting),
            later_leaders=self._durable_leaders,
        )
        try:
            staged = self.saver.save(request, target, meeting)
        except NoRoomError as error:
            self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
            self._left_of_pause = self._pause
            if self._world.rank == 0:
                self._warn_once(error, str(error))
            return None
        self._pause = 0
        assert target.latest
        # Making a slot costs many snapshots but is done once, so a share of the time, as in "3%", isn't charged for it.
        self._trigger.note_save(request.label.step or 0, request.began + target.latest.setup_seconds)
        return staged

    def _save_from_slot(self, request: SaveRequest, meeting: Meeting) -> bool:
        """Collective. Returns False, with `meeting` still usable, if there is no slot."""
        with meeting:
            own_meeting = self._meet(request)
            if own_meeting is None:
                return False
            with own_meeting:
                destination = self._run.reserve(request.label, meeting)
            staged = None
            try:
                staged = self._take(request, own_meeting)
            finally:
                if staged is None:
                    self._run.abort()
        if staged is None:
            return False

        assert self._target and self._target.latest
        snapshot = self._target.latest
        self._target.lent = snapshot.folder.slot
        self._durable.release()  # It has an arena of its own only if an earlier save found no slot.
        is_regrouped = destination.leaders != self._memory.leaders
        narrow = functools.partial(_for_durable_save, staged, snapshot, meeting, destination.leaders, is_regrouped)
        self._durable.save_staged(narrow, request, self._run, destination, meeting)
        return True

    def _settle(self) -> None:
        """Waits for the last snapshot. A rank that has died is left for the next meeting to find."""
        try:
            self.saver.wait()
        except StorageError as error:
            self._warn_once(error, f"A snapshot in memory has failed, and training goes on without it: {error}")
        except RankError:
            pass

    def _warn_once(self, error: Exception, message: str) -> None:
        if type(error) not in self._warned_of:
            self._warned_of.add(type(error))
            warnings.warn(message, CheckpointWarning, stacklevel=1)


def _for_durable_save(
    staged: Staged, snapshot: Snapshot, meeting: Meeting, leaders: Sequence[int], is_regrouped: bool
) -> Staged:
    """Collective. What this rank writes from its slot. The slot is good even if the snapshot couldn't be committed."""
    snapshot.ended.wait()
    if staged.overlap:
        staged.overlap.check()
    staged = staged._replace(files=[file for file in staged.files if file not in staged.surplus], overlap=None)
    if not is_regrouped:
        return staged
    # In memory each node has stored its trees. In a folder that nodes share, equal trees are stored once.
    stored = {name: digest(tree) for name, tree in staged.trees.items()}
    holders = meeting.decide(stored, lambda everyones: alike_trees(staged.holders, everyones, leaders))
    rank = meeting.world.rank
    trees = {name: tree for name, tree in staged.trees.items() if partitioner.holder_for(holders[name], rank) == rank}
    return staged._replace(holders=holders, trees=trees)
