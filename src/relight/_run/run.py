"""A run's folder, as its one writer sees it: the lock, the order of commits, pruning and the mirror."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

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
from relight._native.topology import find_nodes
from relight._ranks.world import Meeting
from relight._run import retention
from relight._run.lineage import Copy, Held, Holdings
from relight._run.mirror import Mirror
from relight._storage import Folder, Lock


class Run:
    """Every rank has one. The first rank of each node, its leader, holds the lock and does the work."""

    def __init__(
        self,
        folder: Folder,
        mirror: Folder | None,
        policies: Sequence[retention.Policy] | None,
        *,
        each_node: bool,
        links: bool,
    ) -> None:
        if mirror and mirror.location == folder.location:
            raise ValueError("mirror must be another place than the run's own folder")
        self.folder, self._mirror_folder, self._policies = folder, mirror, policies
        self._each_node, self._links = each_node, links
        self.nodes: list[int] | None = None
        self.lock: Lock | None = None
        self.mirror: Mirror | None = None
        self.sequence = 0
        self.set_aside: tuple[str, ...] = ()
        self.needs_sweep = True
        self._claimed = False
        self._own = 0  # the sequence when the run was last given up; a resume that failed doesn't make it ours

    def survey(self, meeting: Meeting) -> dict[int, Holdings]:
        """Takes the lock. Rank 0 gets what each node holds."""
        if self._each_node:
            self.find_nodes(meeting)
        nodes: dict[int, Holdings] = {}

        def judge(answers: dict[int, Any]) -> int:
            nodes.update({node: msgspec.msgpack.decode(data, type=Holdings) for node, data in answers.items()})
            return max((held.sequence for holdings in nodes.values() for held in holdings.held), default=0)

        newest = self.on_leaders(meeting, lambda: msgspec.msgpack.encode(self._holdings(meeting)), judge)
        self.sequence = max(self.sequence, newest)
        if self.mirror:
            self.mirror.sequence = self.sequence
        return nodes

    def accept(self) -> None:
        """What is in the folder is this run's own past."""
        self._claimed = True

    def claim(self, meeting: Meeting) -> list[int]:
        """Makes sure that saving here harms no other run."""
        if not self._claimed:
            known = self.sequence = self._own
            found = self.survey(meeting)

            def judge() -> None:
                if self.sequence > known or (not known and any(holdings.unreadable for holdings in found.values())):
                    places = f"{self.folder} or its mirror" if self._mirror_folder else self.folder
                    raise RunConflictError(f"{places} already holds a run. Call resume() first, or use another folder.")

            try:
                meeting.ask_first(judge)
            except RunConflictError:
                self.release()
                raise
            self.accept()
        return self.find_nodes(meeting)

    def find_nodes(self, meeting: Meeting) -> list[int]:
        self.nodes = self.nodes or find_nodes(self.folder, meeting, self._each_node)
        return self.nodes

    def on_leaders(self, meeting: Meeting, work: Callable[[], Any], judge: Callable[[dict[int, Any]], Any]) -> Any:
        """Gives `judge` each leader's result, by node. A leader's `CheckpointError` is raised on every rank."""
        world = meeting.world
        if world.size == 1:
            return judge({0: work()})
        message = None
        if world.rank == self.node_of(world.rank):
            try:
                message = [None, work()]
            except CheckpointError as error:
                message = [type(error).__name__, f"{error} (On rank {world.rank}.)"]

        def collect(messages: list[Any]) -> Any:
            for kind, text in filter(None, messages):
                if kind:
                    raise getattr(errors, kind, CheckpointError)(text)
            return judge({node: message[1] for node, message in enumerate(messages) if message})

        return meeting.decide(message, collect, (CheckpointError,))

    def node_of(self, rank: int) -> int:
        return self.nodes[rank] if self.nodes else 0

    def read(self, copy: Copy, rank: int) -> Commit:
        place = self._mirror_of(rank) if copy.in_mirror else self.folder
        assert place
        return commits.read_commit(place.child(copy.folder), copy.name)

    def reserve(self, meeting: Meeting, step: int, partial: bool) -> tuple[str, str, dict[str, float]]:
        """For a new checkpoint: its folder's name, its attempt, and the metrics that it inherits."""

        def judge(places: dict[int, Any]) -> tuple[str, str, dict[str, float]]:
            # The longer name is the one beside a whole checkpoint, which some node has.
            return max(name for name, _ in places.values()), schema.new_attempt(), places[0][1]

        reserved: tuple[str, str, dict[str, float]] = self.on_leaders(
            meeting, lambda: self._place(step, partial), judge
        )
        self.sequence += 1
        return reserved

    def _place(self, step: int, partial: bool) -> tuple[str, dict[str, float]]:
        assert self.lock
        self.lock.check()
        name = schema.step_folder(step)
        old = commits.find_commit(self.folder.child(name))
        if partial and old and not (isinstance(old, Commit) and old.root.partial):
            name = schema.step_folder(step, beside_whole=True)
            old = commits.find_commit(self.folder.child(name))
        if isinstance(old, commits.Unreadable) and not commits.is_checkpoint(old.folder):
            raise RunConflictError(f"{old.folder} holds a {schema.ROOT} that isn't relight's. Move it away.")
        if self.needs_sweep:  # before writing, since it may be debris that has filled the disk
            with contextlib.suppress(StorageError):  # `tidy` tries again, and warns
                commits.sweep(commits.scan(self.folder), spare_replaced=True)
                self.folder.delete(filter(schema.is_probe, self.folder.entries()))
        return name, old.metrics if isinstance(old, Commit) and old.root.attempt not in self.set_aside else {}

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        assert self.lock
        found = [commits.find_commit(self.folder.child(schema.step_folder(step, beside))) for beside in (False, True)]
        if not any(found):
            raise CheckpointNotFoundError(
                f"{self.folder} has no checkpoint of step {step}: it was pruned, or never saved."
            )
        self.lock.check()
        for commit in filter(None, found):
            if not isinstance(commit, Commit):
                raise commit.error
            root = msgspec.structs.replace(commit.root, metrics=commits.stored_metrics({**commit.metrics, **metrics}))
            commits.publish(commit.folder, root, commit.data)
        self.tidy(None)

    def tidy(self, commit: Commit | None) -> None:
        """After a commit, and only then: clears debris, prunes, and wakes the mirror."""
        try:
            with self._tolerating():
                if commit:
                    commits.clear(commit.folder, [commit.root.attempt])
                if commit and self.needs_sweep and not commit.root.partial:
                    commits.sweep(commits.scan(self.folder))
                    self.needs_sweep = False
                self._prune()
        finally:
            if self.mirror:
                self.mirror.nudge()

    def scan(self, rank: int) -> Scan:
        """The run's checkpoints on both sides, as this writer counts them."""
        found = {commit.root.attempt: commit for commit in self._scan_mirror(rank, needed=False).commits}
        found |= {commit.root.attempt: commit for commit in commits.scan(self.folder).commits}
        ordered = sorted(found.values(), key=lambda commit: commit.root.sequence)
        if self._claimed:
            return Scan(ordered, [], [], frozenset(self.set_aside))
        return Scan(ordered, [], [], frozenset(ordered[-1].root.set_aside if ordered else ()))

    def drain(self) -> None:
        if self.mirror:
            self.mirror.drain()
            if self.mirror.spared:
                with self._tolerating():
                    self._prune()

    def release(self) -> None:
        if self._claimed:
            self._claimed, self._own = False, self.sequence
        lock, self.lock = self.lock, None
        with lock or contextlib.nullcontext():
            if self.mirror:
                self.mirror.close()

    def _prune(self) -> None:
        if self._policies and self.lock:
            with self.mirror.held() if self.mirror else contextlib.nullcontext() as copying:
                self.lock.check()
                found = commits.scan(self.folder)._replace(set_aside=frozenset(self.set_aside))
                for commit in retention.unwanted(found, self._policies):
                    if self.mirror and commit.root.attempt == copying:
                        self.mirror.spared = True
                    else:
                        commits.remove(commit)

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self.needs_sweep = True
            warnings.warn(
                f"The checkpoint is saved, but older ones could not be cleared: {error}", CheckpointWarning, 1
            )

    def _mirror_of(self, rank: int) -> Folder | None:
        if self._mirror_folder and self.nodes and any(self.nodes):
            return self._mirror_folder.child(f"node-{self.nodes[rank]}")
        return self._mirror_folder

    def _scan_mirror(self, rank: int, needed: bool) -> Scan:
        try:
            if folder := self._mirror_of(rank):
                return commits.scan(folder)
        except StorageError as error:
            if needed:
                raise
            warnings.warn(f"Going on without the mirror, which can't be read: {error}", CheckpointWarning, 1)
        return Scan([], [], [], frozenset())

    def _holdings(self, meeting: Meeting) -> Holdings:
        rank = meeting.world.rank
        if commits.is_checkpoint(self.folder):
            raise RunConflictError(
                f"{self.folder} is one checkpoint, not a run. Use relight.restore, or name its parent."
            )
        self.lock = self.lock or self.folder.lock()
        if not self.mirror and (folder := self._mirror_of(rank)):
            self.mirror = Mirror(self.folder, folder, self._policies, self._links)
        local = commits.scan(self.folder)
        # With nothing here, an unreadable mirror must not be taken for a new run.
        mirrored = self._scan_mirror(rank, needed=not local.commits)
        found = [(False, commit) for commit in local.commits] + [(True, commit) for commit in mirrored.commits]
        if self._each_node:
            found += [(False, old) for commit in local.commits for old in commits.replaced_by(commit)]
        held = [
            Held(
                c.root.sequence,
                c.root.attempt,
                c.root.step,
                c.root.partial,
                c.root.set_aside,
                Copy(side, c.folder.name, c.name),
            )
            for side, c in found
        ]
        damaged = {str(folder): str(error) for folder, error in (*local.unreadable, *mirrored.unreadable)}
        return Holdings(held, damaged)
