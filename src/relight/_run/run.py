"""A run, as its one writer sees it: the order of commits, its lineage, and the places where it is kept."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from relight._base.errors import CheckpointNotFoundError, CheckpointWarning, RunConflictError, StorageError
from relight._native import commits, parts, schema
from relight._native.commits import Commit, Scan
from relight._native.committer import Destination, Label
from relight._native.lineage import Lineage
from relight._native.topology import find_leaders, on_leaders
from relight._ranks.world import Meeting
from relight._run import resume_candidates, retention, sites
from relight._run.common_step import Marks
from relight._run.departed_nodes import DepartedNodes
from relight._run.mirror import LOCAL, MIRROR, Mirror
from relight._run.place import Place
from relight._run.resume_candidates import Holdings, Start
from relight._run.run_view import ANYWHERE, RunView
from relight._run.sites import NearPlace, Opened, Site
from relight._run.spread import Spread
from relight._storage import Folder


class _Placement(NamedTuple):
    """Where one node would put a new checkpoint."""

    folder_name: str
    inherited_metrics: dict[str, float]


class _Writing(NamedTuple):
    """The save that was reserved last."""

    folder: Folder
    attempt: str
    is_whole: bool


class Run:
    """The `SaveTarget` of a `Checkpointer`. Every rank has one, but only the leaders lock and change folders.

    It owns the sequence number, the lineage, the `RunView`, the local `Place`, the `Mirror` and the `Spread`. The
    thread that writes a save calls `finish` or `abort`, and `on_commit` may call `view` and `record` from there. Any
    other call comes after the pending save has ended, so two threads never use a `Run` at the same time.

    Args:
        policies: What to keep, or None for everything.
        each_node: Whether each node may have a folder of its own under that path.
        copies: How many of those nodes hold each byte.
        near_places: Those that a resume prefers to the run's folder, nearest first.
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
        copies: int,
        near_places: Sequence[NearPlace],
        links: bool,
        on_commit: Callable[[Commit], object],
    ) -> None:
        if mirror and mirror.location == folder.location:
            raise ValueError("mirror must be another place than the run's own folder")
        self._folder = folder
        self._mirror_folder = mirror
        self._policies = policies
        self._each_node = each_node
        self._copies = copies
        self._near_places = near_places
        self._links = links
        self._on_commit = on_commit
        self._leaders: list[int] | None = None

        self._lineage = Lineage(schema.new_attempt())
        self._view = RunView(1 if mirror is None else 2, self._lineage)
        self._place = Place(folder, LOCAL, self._view)
        self._mirror: Mirror | None = None
        self._mirror_problem: str | None = None  # why one of several nodes couldn't open it
        self._sequence = 0  # of the last commit that this writer made, or found and took for its own past
        self._last_number = 0  # the last sequence number that it has given out or skipped, also for snapshots
        self._next_gap = 0  # how many numbers the next start skips, to stay ahead of a rival
        self._is_claimed = False
        self._writing: _Writing | None = None
        self._spread = Spread()
        self._has_spared = False  # whether pruning has passed over a checkpoint that was still needed for copies

    @property
    def location(self) -> str:
        return self._folder.location

    @property
    def lineage(self) -> Lineage:
        return self._lineage

    def __str__(self) -> str:
        return str(self._folder)

    def open(self, meeting: Meeting) -> Opened:
        """Collective. Takes the locks and reads every place. Call `adopt` next to go on with what is there."""
        self._spread.drain()
        world = meeting.world
        leaders = self.find_leaders(meeting) if self._each_node else [0] * world.size
        scans: list[list[Scan]] = []  # For each place that this rank has read, the folders that it has found there.
        sharers = sites.find_sharers(meeting, self._mirror_folder, leaders)
        on_leaders(meeting, leaders, lambda: scans.extend(self._open_places(world.rank, sharers)), lambda _: None)

        near = [place.open(meeting, [scan for found in scans for scan in found]) for place in self._near_places]
        places = [*(site for site, _ in near), Site(self._folder, leaders)]
        if self._mirror_folder:
            places.append(Site(self._mirror_folder, leaders, may_be_shared=True))
        opened = sites.survey(
            meeting, places, [found for _, found in near], scans, self._has_rival(), self._mirror_problem
        )
        if opened.has_rival:
            self._next_gap = schema.SEQUENCE_GAP
        return opened

    def adopt(self, newest: int, start: Start, meeting: Meeting) -> None:
        """Collective. Takes what `open` found for this run's own past, as far as the start's lineage includes it."""
        self._spread.close()
        if self._each_node:
            leaders = self.find_leaders(meeting)
            has_mirror = self._mirror_folder is not None
            self._spread = Spread.begin(meeting, self._folder, leaders, self._copies, has_mirror, start)
        self._sequence = max(self._sequence, newest)
        self._last_number = max(self._last_number, newest) + self._next_gap
        self._next_gap = 0
        for place in self._near_places:
            self._last_number = place.adopt(start.lineage, self._last_number)
        self._lineage = start.lineage
        self._view.follow(start.lineage, start.incomplete)
        self._is_claimed = True
        if self._mirror:
            self._mirror.go_on(newest, self._spread.in_mirror)

    def find_leaders(self, meeting: Meeting) -> list[int]:
        """For each rank, the first rank that shares its folder. The first call is collective, and probes the folder."""
        if self._leaders is None:
            self._leaders = find_leaders(self._folder, meeting, self._each_node)
        return self._leaders

    def next_sequence(self) -> int:
        """Gives out a place in the order of commits. The training thread may call it while a save is pending."""
        self._last_number += 1
        return self._last_number

    def reserve(self, label: Label, meeting: Meeting) -> Destination:
        """Refuses a folder that holds another run, clears debris, and gives the save its folder and its number."""
        assert label.step is not None
        step = label.step
        leaders = self.claim(meeting)

        def choose(answers: dict[int, Any]) -> tuple[str, str, dict[str, float], list[Marks]]:
            placements = {leader: _Placement(*answer) for leader, answer in answers.items()}
            # A longer name is one that some node needs, because the usual one is taken or unsafe there.
            name = max((placement.folder_name for placement in placements.values()), key=len)
            attempt = schema.new_attempt()
            marks = [] if label.partial else self._spread.choose_marks(attempt, lambda old: self._stays(old, name))
            # A node that has been replaced knows nothing of the checkpoint that the others are about to replace.
            metrics = {key: value for each in placements.values() for key, value in each.inherited_metrics.items()}
            return name, attempt, metrics | placements[0].inherited_metrics, marks

        name, attempt, metrics, marks = on_leaders(meeting, leaders, lambda: self._propose(step, label), choose)
        self._spread.take_marks(marks)
        folder = self._folder.child(name)
        self._writing = _Writing(folder, attempt, is_whole=not label.partial)
        if self._place.is_open:
            self._place.prepare(folder, attempt)
        self._sequence = self.next_sequence()
        return Destination(
            folder=folder,
            leaders=leaders,
            ledger=self._place.ledger if self._place.is_open else None,
            attempt=attempt,
            sequence=self._sequence,
            lineage=self._lineage,
            inherited_metrics=metrics,
        )

    def finish(self, published: Commit | None) -> None:
        assert self._writing
        self._spread.committed(*self._writing)
        if published:
            self._place.committed(published)
            try:
                for place in self._near_places:
                    place.note_durable(published)
                self._on_commit(published)
            finally:
                self._tidy(is_whole=not published.root.partial)
            if published.root.non_finite and 0 in published.root.indexes:
                healthy = retention.newest_healthy(self._view.standing(ANYWHERE, partial=False))
                message = resume_candidates.non_finite_warning(published.root, healthy.step if healthy else None)
                warnings.warn(message, CheckpointWarning, stacklevel=1)

    def abort(self) -> None:
        if self._writing:
            self._place.failed(self._writing.folder)

    def record(self, step: int, metrics: Mapping[str, float], meeting: Meeting) -> None:
        """Collective. Adds rank 0's `metrics` to the checkpoints of `step`."""
        leaders = self.claim(meeting)
        agreed = meeting.ask_first(lambda: metrics)

        def add() -> str | None:
            try:
                self._add_metrics(step, agreed)
            except CheckpointNotFoundError as error:  # A node that has been replaced lacks the older steps.
                return str(error)
            return None

        def require_some(problems: dict[int, str | None]) -> None:
            if all(problems.values()):
                raise CheckpointNotFoundError(problems[0])

        on_leaders(meeting, leaders, add, require_some)

    def record_alone(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds `metrics` without meeting the other ranks. It does nothing on a rank that isn't a leader."""
        if not self._is_claimed:
            raise RunConflictError(f"This Checkpointer isn't writing {self._folder}. Call resume() first.")
        if self._place.is_open:
            self._add_metrics(step, metrics)

    def view(self, rank: int) -> RunView:
        """What the places of that rank's node hold at this moment. It needs no lock."""
        folder, *mirrors = self._folders_of(rank)
        found = [parts.arrived(parts.scan(folder).commits)]
        for mirror in mirrors:
            try:
                found.append(parts.arrived(parts.scan(mirror).commits))
            except StorageError as error:
                _warn_of_mirror(error)
        return RunView.of(found, self._lineage if self._is_claimed else None)

    def drain(self) -> None:
        """Waits for the copies on peers and for the mirror to catch up, and raises if the mirror can't."""
        self._spread.drain()
        if self._mirror:
            if self._is_claimed and self._place.take_in_recorded_metrics():
                self._mirror.wake()
            self._mirror.drain()
        if self._is_claimed and self._place.is_open:
            self._spread.settle()
            if self._mirror:
                self._mirror.prune_spared()
            if self._has_spared:
                self._prune(is_whole=False)

    def release(self) -> None:
        """Gives up the locks. This writer can go on later, unless another has added to the run in between."""
        self._is_claimed = False
        spread, self._spread = self._spread, Spread()
        try:
            spread.close()
            if self._mirror:
                self._mirror.place.close()
        finally:
            self._place.close()

    def claim(self, meeting: Meeting) -> list[int]:
        """Makes sure that writing here harms no other run. Returns the leaders."""
        if not self._is_claimed:
            opened = self.open(meeting)
            try:
                meeting.ask_first(lambda: self._refuse_another_run(opened.by_node))
            except RunConflictError:
                self.release()
                raise
            # Each rank has made up a name for this start, and rank 0's is the one that counts.
            agreed = meeting.ask_first(lambda: msgspec.msgpack.encode(opened.start_with(self._lineage)))
            self.adopt(opened.newest, msgspec.msgpack.decode(agreed, type=Start), meeting)
        return self.find_leaders(meeting)

    def _refuse_another_run(self, by_leader: dict[int, Holdings]) -> None:
        others = (held for each in by_leader.values() for held in each.held if held.start != self._lineage.start)
        newest = max((held.sequence for held in others), default=0)
        is_new_writer = self._sequence == 0
        has_damaged = any(holdings.unreadable for holdings in by_leader.values())
        if newest > self._sequence or (is_new_writer and has_damaged):
            places = f"{self._folder} or its mirror" if self._mirror_folder else self._folder
            raise RunConflictError(f"{places} already holds a run. Call resume() first, or use another folder.")
        warning = resume_candidates.check_rootless(by_leader, str(self), RunConflictError)
        if warning and is_new_writer:
            warnings.warn(warning, CheckpointWarning, stacklevel=1)

    def _open_places(self, rank: int, sharers: Sequence[int]) -> list[list[Scan]]:
        """Locks this node's folder and its mirror, and lists what they hold. A mirror that is away is left out."""
        if commits.is_checkpoint(self._folder):
            raise RunConflictError(
                f"{self._folder} is one checkpoint, not a run. Use relight.restore, or name its parent."
            )
        self._mirror_problem = None
        local = self._place.open()
        scans = [[local, *sites.scan_node_folders(local.nodes)]]  # The run's folder may once have been a mirror.
        if self._mirror_folder:
            if self._mirror is None:
                place = Place(self._folders_of(rank)[MIRROR], MIRROR, self._view, self._mirror_folder)
                self._mirror = Mirror(place, self._view, self._policies, self._links)
            leaders = self._leaders or [0]
            try:
                own = self._mirror.open()
                others = sites.scan_rest_of_mirror(self._mirror_folder, own, leaders, rank, sharers)
                if rank == 0:
                    self._mirror.look_after(DepartedNodes(self._mirror_folder, others, leaders))
                scans.append([own, *others])
            except StorageError as error:
                # An unreadable mirror must not be taken for a new run. Of several nodes, none can tell that alone.
                if any(leaders):
                    self._mirror_problem = str(error)
                elif all(commit.root.partial for commit in local.current):
                    raise
                _warn_of_mirror(error)
        return scans

    def _has_rival(self) -> bool:
        places = [self._place, self._mirror.place] if self._mirror else [self._place]
        return any(place.is_open and place.ledger.has_rival for place in places)

    def _stays(self, attempt: str, overwritten: str) -> bool:
        """Whether this node has a checkpoint, and not in the folder of that name."""
        return any(
            each.root.attempt == attempt and each.folder.name != overwritten for each in self._view.stored(LOCAL)
        )

    def _propose(self, step: int, label: Label) -> _Placement:
        self._place.check()
        folder = self._place.folder_for(step, label.partial, for_trainer=label.plain_files is not None)
        replaced = self._view.newest(step, label.partial)
        return _Placement(folder.name, replaced.metrics if replaced else {})

    def _add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._place.check()
        if not self._view.copies_of(step, LOCAL):
            self._place.refresh()
        copies = [(self._place, commit) for commit in self._view.copies_of(step, LOCAL)]
        if self._mirror:
            # The mirror's thread passes on what the local folder has, so only the rest is written there now.
            local_kinds = {commit.root.partial for _, commit in copies if self._view.stands(commit)}
            for commit in self._view.copies_of(step, MIRROR):
                if self._view.stands(commit) and commit.root.partial not in local_kinds:
                    self._mirror.claim()
                    copies.append((self._mirror.place, commit))
        if not copies:
            if self._mirror and self._mirror.record_for_departed(step, metrics):
                return
            if isinstance(found := commits.find_commit(self._place.folder_for(step, False)), commits.Unreadable):
                raise found.error
            raise CheckpointNotFoundError(
                f"{self._folder} has no checkpoint of step {step}: it was pruned, or never saved."
            )
        for place, commit in copies:
            everywhere = self._view.copies_of(step, LOCAL) + self._view.copies_of(step, MIRROR)
            revision = 1 + max(copy.root.revision for copy in [commit, *everywhere])
            place.set_metrics(commit, commits.stored_metrics(metrics), revision)
        self._tidy(is_whole=False)

    def _tidy(self, is_whole: bool) -> None:
        try:
            self._prune(is_whole)
        finally:
            if self._mirror:
                self._mirror.wake()

    def _prune(self, is_whole: bool) -> None:
        """`is_whole` says that every node has just committed a whole checkpoint, and so needs no replaced one."""
        kept = self._spread.kept_on_nodes
        with self._mirror.paused() if self._mirror else contextlib.nullcontext(frozenset[str]()) as needed:
            self._has_spared = self._place.tidy(
                self._policies, in_use=kept | needed, spared=kept, spare_replaced=not is_whole
            )

    def _folders_of(self, rank: int) -> list[Folder]:
        """The places of that rank's node, nearest first."""
        if self._mirror_folder is None:
            return [self._folder]
        if self._leaders and any(self._leaders):  # Each of several nodes has a folder of its own in the mirror.
            return [self._folder, self._mirror_folder.child(schema.node_folder(self._leaders[rank]))]
        return [self._folder, self._mirror_folder]


def _warn_of_mirror(error: StorageError) -> None:
    warnings.warn(f"Going on without the mirror, which can't be read: {error}", CheckpointWarning, stacklevel=1)
