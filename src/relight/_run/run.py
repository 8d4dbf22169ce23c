"""A run's folder, as its one writer sees it: the lock, the order of commits, pruning and the mirror."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from relight._base import errors
from relight._base.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    RunConflictError,
    StorageError,
)
from relight._native import commits, schema
from relight._native.commits import Commit, Scan
from relight._native.committer import Destination, Label
from relight._native.topology import find_leaders
from relight._ranks.world import Meeting
from relight._run import retention
from relight._run.lineage import Held, Holdings, RootLocation
from relight._run.mirror import Mirror
from relight._storage import Folder, Lock

R = TypeVar("R")


class _Placement(NamedTuple):
    """Where one node would put a new checkpoint."""

    folder_name: str
    inherited_metrics: dict[str, float]


class Run:
    """The `SaveTarget` of a `Checkpointer`. Every rank has one, but only the leaders lock and change folders.

    It owns the lock, the sequence number, the list of what is set aside, and the `Mirror`. The save thread calls
    `finish` and `abort`, and `on_commit` may call `scan` and `record` from there. The training thread calls the rest,
    and only after it has waited for the pending save, so the two threads never use a `Run` at the same time.

    Args:
        policies: What to keep, or None for everything.
        each_node: Whether each node may have a folder of its own under that path.
        links: Whether the mirror links files that haven't changed.
        on_commit: Called on a leader with each new checkpoint, before older ones are pruned.
    """

    def __init__(
        self,
        folder: Folder,
        mirror: Folder | None,
        policies: Sequence[retention.Policy] | None,
        *,
        each_node: bool,
        links: bool,
        on_commit: Callable[[Commit], object],
    ) -> None:
        if mirror and mirror.location == folder.location:
            raise ValueError("mirror must be another place than the run's own folder")
        self._folder = folder
        self._mirror_folder = mirror
        self._policies = policies
        self._each_node = each_node
        self._links = links
        self._on_commit = on_commit
        self._leaders: list[int] | None = None
        self._lock: Lock | None = None
        self._mirror: Mirror | None = None
        self._sequence = 0  # of the newest commit
        self._own_sequence = 0  # the same, as it was when this writer last gave the run up
        self._set_aside: tuple[str, ...] = ()
        self._is_claimed = False
        self._needs_sweep = True
        self._has_spared = False  # whether pruning has passed over a checkpoint that the mirror was copying

    @property
    def location(self) -> str:
        return self._folder.location

    def __str__(self) -> str:
        return str(self._folder)

    def gather_holdings(self, meeting: Meeting) -> dict[int, Holdings]:
        """Collective. Takes the lock. Rank 0 gets what each node holds, by the rank of that node's leader."""
        if self._each_node:
            self.leaders(meeting)
        by_leader: dict[int, Holdings] = {}

        def own_holdings() -> bytes:
            return msgspec.msgpack.encode(self._open(meeting.world.rank))

        def newest_sequence(answers: dict[int, bytes]) -> int:
            for leader, answer in answers.items():
                by_leader[leader] = msgspec.msgpack.decode(answer, type=Holdings)
            return max((held.sequence for holdings in by_leader.values() for held in holdings.held), default=0)

        self._sequence = max(self._sequence, self._on_leaders(meeting, own_holdings, newest_sequence))
        if self._mirror:
            self._mirror.expect_up_to(self._sequence)
        return by_leader

    def adopt(self, set_aside: Sequence[str] | None = None) -> None:
        """Takes what is in the folder for this run's own past, less the attempts in `set_aside`."""
        if set_aside is not None:
            self._set_aside = tuple(set_aside)
        self._is_claimed = True

    def leaders(self, meeting: Meeting) -> list[int]:
        """For each rank, the first rank that shares its folder. It is collective the first time."""
        if self._leaders is None:
            self._leaders = find_leaders(self._folder, meeting, self._each_node)
        return self._leaders

    def read(self, location: RootLocation, rank: int) -> Commit:
        """The checkpoint at a location that `gather_holdings` gave for the node of `rank`."""
        place = self._mirror_of(rank) if location.in_mirror else self._folder
        assert place
        return commits.read_commit(place.child(location.folder), location.name)

    def reserve(self, label: Label, meeting: Meeting) -> Destination:
        assert label.step is not None
        step = label.step
        leaders = self._claim(meeting)

        def choose(answers: dict[int, Any]) -> tuple[str, str, dict[str, float]]:
            placements = {leader: _Placement(*answer) for leader, answer in answers.items()}
            # The longer name is the one beside a whole checkpoint, which some node has.
            name = max(placement.folder_name for placement in placements.values())
            return name, schema.new_attempt(), placements[0].inherited_metrics

        name, attempt, inherited_metrics = self._on_leaders(meeting, lambda: self._place(step, label.partial), choose)
        self._sequence += 1
        return Destination(
            folder=self._folder.child(name),
            leaders=leaders,
            lock=self._lock,
            attempt=attempt,
            sequence=self._sequence,
            set_aside=self._set_aside,
            inherited_metrics=inherited_metrics,
        )

    def finish(self, published: Commit | None) -> None:
        if published:
            try:
                self._on_commit(published)
            finally:
                self._tidy(published)

    def abort(self) -> None:
        self._needs_sweep = True

    def record(self, step: int, metrics: Mapping[str, float], meeting: Meeting) -> None:
        """Collective. Adds rank 0's `metrics` to the checkpoints of `step`."""
        self._claim(meeting)
        agreed = meeting.ask_first(lambda: metrics)
        self._on_leaders(meeting, lambda: self._add_metrics(step, agreed), lambda _: None)

    def scan(self, rank: int) -> Scan:
        """The run's checkpoints in the folder and in the mirror, as this writer counts them."""
        by_attempt = {}
        for commit in (*self._scan_mirror(rank, needed=False).commits, *commits.scan(self._folder).commits):
            by_attempt[commit.root.attempt] = commit  # The local copy comes later, and wins.
        ordered = sorted(by_attempt.values(), key=lambda commit: commit.root.sequence)
        set_aside: tuple[str, ...] = ()
        if self._is_claimed:
            set_aside = self._set_aside
        elif ordered:
            set_aside = ordered[-1].root.set_aside
        return Scan(ordered, [], [], frozenset(set_aside))

    def drain(self) -> None:
        """Waits for the mirror to catch up, and raises if it can't."""
        if self._mirror:
            self._mirror.drain()
            if self._has_spared:
                with self._warning_of_failure():
                    self._prune()

    def release(self) -> None:
        """Gives up the locks. This writer can go on later, unless another has added to the run in between."""
        if self._is_claimed:  # A resume that failed doesn't make the run ours.
            self._is_claimed = False
            self._own_sequence = self._sequence
        lock, self._lock = self._lock, None
        with lock or contextlib.nullcontext():
            if self._mirror:
                self._mirror.close()

    def _claim(self, meeting: Meeting) -> list[int]:
        """Makes sure that writing here harms no other run. Returns the leaders."""
        if not self._is_claimed:
            self._sequence = self._own_sequence
            by_leader = self.gather_holdings(meeting)
            try:
                meeting.ask_first(lambda: self._refuse_another_run(by_leader))
            except RunConflictError:
                self.release()
                raise
            self.adopt()
        return self.leaders(meeting)

    def _refuse_another_run(self, by_leader: dict[int, Holdings]) -> None:
        has_newer = self._sequence > self._own_sequence
        has_damaged = not self._own_sequence and any(holdings.unreadable for holdings in by_leader.values())
        if has_newer or has_damaged:
            places = f"{self._folder} or its mirror" if self._mirror_folder else self._folder
            raise RunConflictError(f"{places} already holds a run. Call resume() first, or use another folder.")

    def _on_leaders(self, meeting: Meeting, work: Callable[[], Any], judge: Callable[[dict[int, Any]], R]) -> R:
        """Runs `work` on each leader, and `judge` on their results. A leader's error is raised on every rank."""
        rank = meeting.world.rank
        if meeting.world.size == 1:
            return judge({0: work()})
        message = None
        if rank == (self._leaders[rank] if self._leaders else 0):
            try:
                message = [None, work()]
            except CheckpointError as error:
                message = [type(error).__name__, f"{error} (On rank {rank}.)"]

        def collect(messages: list[Any]) -> R:
            results = {}
            for leader, sent in enumerate(messages):
                if sent:
                    error_class, result = sent
                    if error_class:
                        raise getattr(errors, error_class, CheckpointError)(result)
                    results[leader] = result
            return judge(results)

        return meeting.decide(message, collect, (CheckpointError,))

    def _open(self, rank: int) -> Holdings:
        """Locks this node's folder, and lists what it and its mirror hold."""
        if commits.is_checkpoint(self._folder):
            raise RunConflictError(
                f"{self._folder} is one checkpoint, not a run. Use relight.restore, or name its parent."
            )
        self._lock = self._lock or self._folder.lock()
        if not self._mirror and (mirror_folder := self._mirror_of(rank)):
            self._mirror = Mirror(self._folder, mirror_folder, self._policies, self._links)

        local = commits.scan(self._folder)
        # With nothing here, an unreadable mirror must not be taken for a new run.
        mirrored = self._scan_mirror(rank, needed=not local.commits)
        held = [Held.of(commit, in_mirror=False) for commit in local.commits]
        held += [Held.of(commit, in_mirror=True) for commit in mirrored.commits]
        if self._each_node:
            held += [Held.of(old, in_mirror=False) for commit in local.commits for old in commits.replaced_by(commit)]
        damaged = {str(folder): str(error) for folder, error in (*local.unreadable, *mirrored.unreadable)}
        return Holdings(held, damaged)

    def _place(self, step: int, partial: bool) -> _Placement:
        assert self._lock
        self._lock.check()
        name = schema.step_folder(step)
        old = commits.find_commit(self._folder.child(name))
        old_is_partial = isinstance(old, Commit) and old.root.partial
        if partial and old and not old_is_partial:
            name = schema.step_folder(step, beside_whole=True)
            old = commits.find_commit(self._folder.child(name))
        if isinstance(old, commits.Unreadable) and not commits.is_checkpoint(old.folder):
            raise RunConflictError(f"{old.folder} holds a {schema.ROOT} that isn't relight's. Move it away.")

        if self._needs_sweep:  # It comes before the write, since it may be debris that has filled the disk.
            with contextlib.suppress(StorageError):  # `_tidy` tries again, and warns.
                commits.sweep(commits.scan(self._folder), spare_replaced=True)
                self._folder.delete(filter(schema.is_probe, self._folder.entries()))
        if isinstance(old, Commit) and old.root.attempt not in self._set_aside:
            return _Placement(name, old.metrics)
        return _Placement(name, {})

    def _add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        assert self._lock
        names = [schema.step_folder(step), schema.step_folder(step, beside_whole=True)]
        found = [commit for name in names if (commit := commits.find_commit(self._folder.child(name)))]
        if not found:
            raise CheckpointNotFoundError(
                f"{self._folder} has no checkpoint of step {step}: it was pruned, or never saved."
            )
        self._lock.check()
        for commit in found:
            if not isinstance(commit, Commit):
                raise commit.error
            root = msgspec.structs.replace(commit.root, metrics=commits.stored_metrics({**commit.metrics, **metrics}))
            commits.publish(commit.folder, root, commit.data)
        self._tidy(None)

    def _tidy(self, published: Commit | None) -> None:
        """Clears debris, prunes, and wakes the mirror. It runs only after a root has been published."""
        try:
            with self._warning_of_failure():
                if published:
                    commits.clear(published.folder, [published.root.attempt])
                    if self._needs_sweep and not published.root.partial:
                        commits.sweep(commits.scan(self._folder))
                        self._needs_sweep = False
                self._prune()
        finally:
            if self._mirror:
                self._mirror.wake()

    def _prune(self) -> None:
        if not (self._policies and self._lock):
            return
        with self._mirror.paused() if self._mirror else contextlib.nullcontext() as being_copied:
            self._lock.check()
            found = commits.scan(self._folder)._replace(set_aside=frozenset(self._set_aside))
            for commit in retention.unwanted(found, self._policies):
                if commit.root.attempt == being_copied:
                    self._has_spared = True
                else:
                    commits.remove(commit)

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self._needs_sweep = True
            message = f"The checkpoint is saved, but older ones could not be cleared: {error}"
            warnings.warn(message, CheckpointWarning, stacklevel=1)

    def _mirror_of(self, rank: int) -> Folder | None:
        if self._mirror_folder and self._leaders and any(self._leaders):
            return self._mirror_folder.child(f"node-{self._leaders[rank]}")
        return self._mirror_folder

    def _scan_mirror(self, rank: int, needed: bool) -> Scan:
        """A mirror that can't be read counts as empty, with a warning, unless it is `needed`."""
        try:
            if folder := self._mirror_of(rank):
                return commits.scan(folder)
        except StorageError as error:
            if needed:
                raise
            warnings.warn(f"Going on without the mirror, which can't be read: {error}", CheckpointWarning, 1)
        return Scan([], [], [], frozenset())
