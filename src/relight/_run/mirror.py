"""Copies a run's checkpoints to a second place, behind training."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from relight._base.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    RunConflictError,
    StorageError,
)
from relight._native import commits, schema
from relight._native.commits import Commit, Scan
from relight._native.copier import Copier
from relight._run import retention
from relight._run.common_step import CommonStep
from relight._run.departed_nodes import DepartedNodes
from relight._run.place import Place
from relight._run.run_view import ANYWHERE, RunView
from relight._run.worker import Worker, warn_from_worker

LOCAL = 0  # The numbers of the two places in the run's view.
MIRROR = 1

_FAILURES_IN_A_ROW = 3  # After so many, it is the mirror that has failed, and not one checkpoint.


class Mirror:
    """Copies checkpoints from the run's folder to the mirror's, on a thread of its own, and prunes the mirror.

    Whenever that thread is free, it takes the newest checkpoint that the mirror lacks. One that has been pruned by
    then is skipped. One that can't be copied gives a warning, and is an error only if it is the newest whole one.

    Its `Run` calls the public methods. `_mutex` guards `_copying`, which both sides use. The other fields that change
    belong to the mirror's thread, and `drain` reads them after waiting for it.
    """

    def __init__(self, place: Place, view: RunView, policies: Sequence[retention.Policy] | None, links: bool) -> None:
        self.place = place
        self._view = view
        self._policies = policies
        self._worker = Worker(self._try_to_catch_up, "relight-mirror")
        self._newest_expected = 0  # a sequence number
        self._resumed_at = 0.0
        self._common: CommonStep | None = None
        self._departed: DepartedNodes | None = None

        self._mutex = threading.Lock()
        self._copying: str | None = None  # an attempt

        self._copier = Copier(links)
        self._failed: set[str] = set()  # attempts
        self._reported: set[str] = set()
        self._damaged: set[str] = set()
        self._has_spared = False  # whether pruning has passed over a checkpoint that other nodes count on
        self._error: CheckpointError | None = None

    def go_on(self, sequence: int, common: CommonStep | None) -> None:
        """Says how far the run had come at its resume. Another's later commit in the mirror is never touched.

        With several nodes, `common` says what to copy first and what to keep, so that they have a step in common.
        """
        self._common = common
        self._newest_expected = sequence
        self._resumed_at = time.time()

    def open(self) -> Scan:
        """Takes the mirror over at once, so that an earlier job that wakes up can no longer write there."""
        self._worker.wait()
        self.place.folder.entries()  # A mirror that can't be reached should fail once, and not at each step below.
        try:
            return self.place.open()
        except (StorageError, RunConflictError):  # It may still be readable. The first copy tries the lock again.
            found = self.place.scan()
            self._view.reset(MIRROR, found.commits)
            return found

    def look_after(self, departed: DepartedNodes) -> None:
        """After `open`, has their folders pruned along with this node's."""
        self._departed = departed

    def record_for_departed(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Adds `metrics` to a step that only other jobs' nodes have mirrored. Returns whether there is one."""
        return self._departed is not None and self._departed.record(step, metrics, self._view)

    def claim(self) -> None:
        """Locks the mirror, if it was away when the run resumed."""
        if not self.place.is_open:
            self._refuse_another_run(self.place.scan())  # First without the lock, which that run may be using.
            # A job that began later may hold the lock, though it has copied nothing yet.
            self.place.open(self._refuse_another_run, yields_after=self._resumed_at)

    @contextlib.contextmanager
    def paused(self) -> Iterator[frozenset[str]]:
        """Keeps another copy from starting inside the `with`. It yields the attempts that it can't do without."""
        with self._mutex:
            needed = [self._copying]
            if self._common and self._common.goal in {each.root.attempt for each in self._view.lacking(MIRROR)}:
                needed.append(self._common.goal)
            yield frozenset(filter(None, needed))

    def wake(self) -> None:
        """Has the mirror's thread look for checkpoints to copy, and returns at once."""
        self._worker.wake()

    def drain(self) -> None:
        """Waits for the mirror to catch up. After a failure it tries once more, and then raises."""
        self._worker.wait()
        if self._error or self._failed:
            self._worker.wake()
            self._worker.wait()
        self._failed = set()
        if error := self._error:
            self._error = None
            kind = RunConflictError if isinstance(error, RunConflictError) else StorageError
            raise kind(f"The mirror {self.place.folder} is behind the run's own folder: {error}") from error

    def prune_spared(self) -> None:
        """After `drain`, prunes what was kept only for the other nodes' sake, unless they still count on it."""
        if self._has_spared or (self._departed and self._departed.has_leftovers and self.place.is_open):
            self._tidy({commit.root.attempt for commit in self._view.stored(LOCAL)})

    def _refuse_another_run(self, found: Scan) -> None:
        for commit in found.commits:
            if commit.root.sequence > self._newest_expected and not self._view.stands(commit):
                raise RunConflictError(f"{self.place.folder} holds checkpoints that this run didn't resume from.")

    def _try_to_catch_up(self) -> None:
        self._error = None
        try:
            self._catch_up()
        except CheckpointError as error:
            self._error = error
            if self._common and self._common.last:
                self._common.give_up(self._common.last)
            warn_from_worker(f"Could not copy to the mirror {self.place.folder}: {error}")

    def _catch_up(self) -> None:
        self.claim()
        self.place.check()
        newest = retention.newest(self._view, ANYWHERE)
        local_attempts = {commit.root.attempt for commit in self._view.stored(LOCAL)}
        failures_in_a_row = 0
        for number, commit in enumerate(self._wanted()):
            try:
                self._copy_unless_pruned(commit, local_attempts)
                failures_in_a_row = 0
            except RunConflictError:
                raise
            except CheckpointError as error:
                self._note_failure(commit, error, is_newest=bool(newest and newest.root.attempt == commit.root.attempt))
                if not isinstance(error, CorruptCheckpointError):
                    failures_in_a_row += 1
            if self._worker.is_woken or failures_in_a_row == _FAILURES_IN_A_ROW:
                break
            if number == 0:  # What the newest has displaced may be taking the room that the rest need.
                self._tidy(local_attempts)
        self._tidy(local_attempts)

    def _wanted(self) -> list[Commit]:
        """What to copy: the nodes' goal, whole checkpoints before partial ones, newest first, and failed ones last."""
        unwanted = {commit.root.attempt for commit in retention.judge(self._view, ANYWHERE, self._policies).unwanted}
        condemned = {attempt for _, attempt in self.place.ledger.condemned}
        goal = self._common.goal if self._common else None
        skipped = (unwanted - {goal}) | condemned | self._damaged
        wanted = [commit for commit in self._view.lacking(MIRROR) if commit.root.attempt not in skipped]
        wanted.sort(key=lambda each: (each.root.attempt == goal, not each.root.partial, each.order()), reverse=True)
        return wanted[:1] + sorted(wanted[1:], key=lambda commit: commit.root.attempt in self._failed)

    def _note_failure(self, commit: Commit, error: CheckpointError, is_newest: bool) -> None:
        attempt = commit.root.attempt
        if self._common:
            self._common.give_up(attempt)
        if is_newest:
            self._error = error
        elif isinstance(error, CorruptCheckpointError):
            self._damaged.add(attempt)
        if attempt not in self._failed:
            self._failed.add(attempt)
            warn_from_worker(f"Could not copy {commit.folder} to the mirror {self.place.folder}: {error}")

    def _tidy(self, spared: set[str]) -> None:
        with contextlib.suppress(CheckpointWarning):  # A filter may have made it an error, which nobody would catch.
            kept = self._common.kept if self._common else frozenset()
            self._has_spared = self.place.tidy(self._policies, in_use=kept, spared=spared | kept)
            has_common_step = self._common is None or self._common.marks.anchor is not None
            if self._departed and self._policies and has_common_step:
                self._departed.prune(self._view, MIRROR, self._policies, kept)

    def _copy_unless_pruned(self, commit: Commit, local_attempts: set[str]) -> None:
        attempt = commit.root.attempt
        there = [copy for copy in self._view.copies_of(commit.root.step or 0, MIRROR) if copy.root.attempt == attempt]
        if there:  # Only its metrics are missing.
            self.place.set_metrics(there[0], commit.root.metrics, commit.root.revision)
            return
        with self._mutex:
            local = self._view.stored_in(LOCAL, commit.folder.name)
            if local is None or local.root.attempt != attempt:
                return
            self._copying = attempt
        try:
            self._copy(commit, local_attempts)
            self._failed.discard(attempt)
        except CheckpointError as error:
            if isinstance(error, RunConflictError) or commit.is_current():  # Otherwise its successor is next.
                raise
        finally:
            with self._mutex:
                self._copying = None

    def _copy(self, commit: Commit, local_attempts: set[str]) -> None:
        name = commit.folder.name
        attempt = commit.root.attempt
        folder = self.place.folder_for(
            schema.step_of(name) or 0, commit.root.partial, schema.is_beside_whole(name), schema.is_trainer_folder(name)
        )
        self.place.prepare(folder, attempt, spared=local_attempts)
        try:
            self._copier.copy_files(commit, folder)
            if self._common:
                commits.keep_replaced_root(folder)
            self.place.committed(commits.publish_as_owner(folder, commit.root, self.place.check))
        except BaseException:
            self.place.failed(folder)
            raise
        if self._common and attempt not in self._reported:
            self._reported.add(attempt)
            self._common.report(attempt)
