"""One of the folders where a run is kept, as the run's writer sees it."""

import contextlib
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from relight._base.errors import CheckpointWarning, RunConflictError, StorageError
from relight._base.text import shorten
from relight._native import commits, deleter, schema
from relight._native.commits import Commit, Scan, Unreadable
from relight._native.deletion_planner import Deletion, plan_deletions
from relight._native.holds import Claim, HoldWatcher, held_folders
from relight._native.ledger import Ledger
from relight._run import retention
from relight._run.run_view import RunView
from relight._storage import LOCK, PENDING, SUPERSEDED, Folder

# What one save may spend, so that it costs the same in a run of any length. A run that has more checkpoints than this
# is read again only every few saves, and searched for old debris over several.
_ROOTS_PER_SAVE = 100
_SWEEPS_PER_SAVE = 16


class Place:
    """Owns the lock of a run's folder or of its mirror, and tells the `RunView` what the folder holds.

    Any thread may call it. A mutex makes the calls take turns.

    Args:
        number: Its number in `view`.
        whole: The mirror of which `folder` may be one node's share. Readers of that have their holds there.
    """

    def __init__(self, folder: Folder, number: int, view: RunView, whole: Folder | None = None) -> None:
        self.folder = folder
        self._number = number
        self._view = view
        self._mutex = threading.RLock()
        self._ledger: Ledger | None = None
        self._holds = [HoldWatcher(folder)]
        if whole and whole.location != folder.location:
            self._holds.append(HoldWatcher(whole))
        self._condemned: list[Commit] = []  # They are kept out of the view, since a rival may delete them at any time.
        # The newest root that was here when we took the lock, or that we wrote. The view won't do for that, since
        # `refresh` needs no lock and so may take in a successor's roots.
        self._newest_owned: Commit | None = None
        self._rootless: set[str] = set()
        self._unswept: dict[str, None] = {}  # the folders that may have debris beside their root, in order
        self._has_loose_debris = False
        self._just_written: str | None = None  # an attempt
        self._is_stale = False
        self._scan_credit = 0
        self._reported: set[str] = set()

    @property
    def is_open(self) -> bool:
        return self._ledger is not None

    @property
    def ledger(self) -> Ledger:
        assert self._ledger
        return self._ledger

    def scan(self) -> Scan:
        """Reads what the folder holds. It needs no lock."""
        self._refuse_dangling_link()
        return commits.scan(self.folder)

    def open(self, accept: Callable[[Scan], None] = lambda _: None, yields_after: float = math.inf) -> Scan:
        """Takes the lock and reads the folder. `accept` may raise to leave the folder alone. See also `Folder.lock`."""
        with self._mutex:
            if self._ledger:
                try:
                    self._ledger.check()
                except (RunConflictError, StorageError):
                    self.close()
            self._refuse_dangling_link()
            if self._ledger is None:
                self._ledger = Ledger(self.folder, self.folder.child, self._require_undisturbed, yields_after)
            try:
                found = self.scan()
                accept(found)
            except BaseException:
                self.close()
                raise
            self._newest_owned = max(found.commits, key=Commit.order, default=None)
            self._has_loose_debris = True
            self._unswept = dict.fromkeys(commit.folder.name for commit in reversed(found.commits))
            return self._take_in(found)

    def close(self) -> None:
        with self._mutex:
            ledger, self._ledger = self._ledger, None
            if ledger:
                ledger.close()

    def check(self) -> None:
        """Raises if this writer has been superseded, or the folder has been moved."""
        with self._mutex:
            self.ledger.check()
            if self._is_stale:
                self.refresh()

    def refresh(self) -> None:
        """Reads every root again."""
        with self._mutex:
            self._take_in(self.scan())

    def take_in_recorded_metrics(self) -> bool:
        """Reads every root again, if the folder can be read. Returns whether any has changed."""
        with self._mutex:
            before = {commit.data for commit in self._view.stored(self._number)}
            with contextlib.suppress(StorageError, RunConflictError):
                self.ledger.check()
                self.refresh()
            return before != {commit.data for commit in self._view.stored(self._number)}

    def folder_for(self, step: int, partial: bool, beside_whole: bool = False, for_trainer: bool = False) -> Folder:
        """Where a checkpoint of `step` goes. A partial one never replaces a whole one."""
        with self._mutex:
            names = (schema.step_folder(step, beside_whole, zeros) for zeros in itertools.count())
            if for_trainer:
                names = (schema.trainer_folder(step, zeros) for zeros in itertools.count())
            folders = (self.folder.child(name) for name in names if name not in self.ledger.unsafe_folders)
            folder = next(folder for folder in folders if not folder.is_link())
            old = commits.find_commit(folder)
            if isinstance(old, Commit) and self._view.stored_in(self._number, folder.name):
                self._view.put(self._number, old)  # Another process may have recorded metrics there.
            holds_partial = isinstance(old, Commit) and old.root.partial
            if partial and old and not holds_partial and not beside_whole:
                return self.folder_for(step, partial, beside_whole=True)
            if isinstance(old, Unreadable) and not commits.is_checkpoint(folder):
                raise RunConflictError(f"{folder} holds a {schema.ROOT} that isn't relight's. Move it away.")
            return folder

    def prepare(self, folder: Folder, attempt: str, spared: Collection[str] = ()) -> None:
        """Gets ready for `attempt` to write into `folder`. Debris goes first, since it may be what fills the disk."""
        with self._mutex:
            self.check()
            has_root = folder.stat(schema.ROOT) is not None
            unfinished = self.ledger.unfinished
            names = set(self._rootless)
            if self._has_loose_debris:  # This is the first write since the place was opened.
                names.update(unfinished.values())
            if has_root:
                names.add(folder.name)
            failed = [earlier for earlier, name in unfinished.items() if name == folder.name]
            with contextlib.suppress(StorageError):  # `tidy` tries again, and warns.
                self._delete(names, failed=failed, spared=spared, spare_replaced=True)
                self._delete_loose_debris()
            if has_root:
                self.ledger.announce_replacement(folder.name, attempt)
                self._unswept = {folder.name: None} | self._unswept

    def committed(self, commit: Commit) -> None:
        """Notes a checkpoint that this writer has written."""
        with self._mutex:
            self._just_written = commit.root.attempt
            self._view.put(self._number, commit)
            self._newest_owned = max(filter(None, [self._newest_owned, commit]), key=Commit.order)
            self._rootless.discard(commit.folder.name)

    def failed(self, folder: Folder) -> None:
        """Notes a write that has failed. It may have left debris, or have published its root after all."""
        with self._mutex:
            self._unswept[folder.name] = None
            self._is_stale = True

    def set_metrics(self, commit: Commit, metrics: Mapping[str, Any], revision: int) -> None:
        """Adds stored `metrics` to a checkpoint's root, and gives it at least that `revision`."""
        with self._mutex:
            if commit.folder.is_link():
                raise RunConflictError(f"{commit.folder} is a link to another run's checkpoint, so it was left alone.")
            try:
                self._view.put(self._number, commits.add_metrics(commit, metrics, revision, self.ledger.check))
            except BaseException:
                self.failed(commit.folder)
                raise

    def tidy(
        self,
        policies: Sequence[retention.Policy] | None,
        *,
        in_use: Collection[str] = (),
        spared: Collection[str] = (),
        spare_replaced: bool = False,
    ) -> bool:
        """Prunes and clears debris, after a commit. What can't be deleted gives a warning.

        Args:
            in_use: Attempts that must stay for now, because they are being read or other nodes count on them.
            spared: Attempts whose files are no debris, because they are yet to be copied here.
            spare_replaced: Whether other nodes may still depend on checkpoints that were replaced here.

        Returns:
            Whether any of `in_use` would have been pruned.
        """
        with self._mutex:
            unwanted: list[Commit] = []
            try:
                # The holds are read before the roots, since a follower records its metrics before it lets go.
                claims = self._claims()
                unwanted = self._unwanted(policies)
                held = self._held(claims) if unwanted else set()
                unwanted = [commit for commit in unwanted if commit.folder.name not in held] + self._condemned
                going = [commit for commit in unwanted if commit.root.attempt not in in_use]
                spared = {*spared, *(claim.attempt for claim in claims)}
                names = [*self._rootless, *itertools.islice(self._unswept, _SWEEPS_PER_SAVE)]
                failures = self._delete(names, unwanted=going, spared=spared, spare_replaced=spare_replaced)
            except StorageError as error:
                self._is_stale = True
                failures = {"": error}
            self._warn_of(failures)
            return any(commit.root.attempt in in_use for commit in unwanted)

    def discard(self, unwanted: Sequence[Commit]) -> None:
        """Deletes these checkpoints, but for any that a reader holds."""
        with self._mutex:
            held = self._held(self._claims())
            self._warn_of(self._delete([], unwanted=[each for each in unwanted if each.folder.name not in held]))

    def _claims(self) -> list[Claim]:
        return [claim for watcher in self._holds for claim in watcher.claims()]

    def _held(self, claims: Sequence[Claim]) -> set[str]:
        if not claims:
            return set()
        standing = filter(self._view.stands, self._view.stored(self._number))
        return held_folders(claims, sorted(standing, key=Commit.order))

    def _refuse_dangling_link(self) -> None:
        if self.folder.leads_nowhere():
            raise StorageError(
                f"{self.folder} lies behind a symbolic link that leads nowhere. Mount what the link points to, or, "
                "if the run is new, create that folder."
            )

    def _take_in(self, found: Scan) -> Scan:
        condemned = self.ledger.condemned
        self._condemned = [commit for commit in found.commits if (commit.folder.name, commit.root.attempt) in condemned]
        found = found._replace(commits=[commit for commit in found.commits if commit not in self._condemned])
        self._view.reset(self._number, found.commits)
        self._rootless = {folder.name for folder in found.rootless}
        self._is_stale = False
        self._scan_credit = 0
        return found

    def _require_undisturbed(self) -> None:
        found = self.scan().commits
        newest = self._newest_owned
        for commit in found:
            is_newer = newest is None or commit.order() > newest.order()
            if is_newer and not self._view.stands(commit):
                raise RunConflictError(
                    f"{self.folder} has been taken over by another process, which wrote {commit.folder.name}. Stop "
                    "that run, or give each run its own folder."
                )
        if newest and not any(commit.order() >= newest.order() for commit in found):
            raise StorageError(
                f"{self.folder} has been moved, deleted or unmounted while the run was writing to it. Put it back, or "
                "restart the job with the run's new path."
            )
        self._is_stale = True

    def _unwanted(self, policies: Sequence[retention.Policy] | None) -> list[Commit]:
        """What the policies let go. The verdict rests on roots that are still as the view has them."""
        if policies is None and self._view.place_count == 1 and not self._is_stale:
            return []  # There is nothing to prune, and no mirror to pass metrics on to that others have recorded.
        self._scan_credit += _ROOTS_PER_SAVE
        if not self._is_stale and self._scan_credit < self._view.count(self._number):
            verdict = self._judge(policies)
            if all(map(_is_unchanged, [*verdict.unwanted, *verdict.witnesses])):
                return verdict.unwanted
        self.refresh()
        return self._judge(policies).unwanted

    def _judge(self, policies: Sequence[retention.Policy] | None) -> retention.Verdict:
        """A checkpoint that lacks some of its bytes is left in place, and is no reason to delete another."""
        broken: set[str] = set()
        while True:
            verdict = retention.judge(self._view, self._number, policies, ignored=broken)
            found = {commit.folder.location for commit in verdict.witnesses if not self._has_all_bytes(commit)}
            if not found:
                return verdict
            broken |= found

    def _has_all_bytes(self, commit: Commit) -> bool:
        if self._just_written == commit.root.attempt:  # NFS may not show the sizes of other hosts' new files yet.
            return True
        return commits.size_of_files(commit.folder, commit.root.attempt) == commit.root.size

    def _delete(
        self,
        names: Iterable[str],
        *,
        unwanted: Sequence[Commit] = (),
        failed: Collection[str] = (),
        spared: Collection[str] = (),
        spare_replaced: bool = False,
    ) -> dict[str, StorageError]:
        """Deletes the debris in the named folders, and the `unwanted` checkpoints."""
        listings = []
        failures = {}
        for name in dict.fromkeys([*names, *(commit.folder.name for commit in unwanted)]):
            try:
                listings.append(deleter.look_at(self.folder.child(name)))
            except StorageError as error:
                failures[name] = error
        plan = plan_deletions(
            listings,
            unwanted={(commit.folder.name, commit.root.attempt) for commit in unwanted},
            failed=failed,
            spared=spared,
            spare_replaced=spare_replaced,
        )
        failures |= deleter.carry_out(plan, self.ledger, self._deleted, lambda: self._held(self._claims()))

        deleted = {(deletion.folder, name) for deletion in plan for name in deletion.files}
        for listing in listings:
            left = {schema.attempt_of(name) for name in listing.files if (listing.name, name) not in deleted}
            if listing.has_damaged_root or not left - {None, listing.attempt}:
                self._unswept.pop(listing.name, None)
                self._rootless.discard(listing.name)
        for name in failures:  # It goes to the back of the queue, and its root may or may not be left.
            self._unswept.pop(name, None)
            self._unswept[name] = None
            self._is_stale = True
        return failures

    def _deleted(self, deletion: Deletion) -> None:
        if deletion.root:
            self._view.remove(self._number, deletion.folder)
            self._condemned = [commit for commit in self._condemned if commit.folder.name != deletion.folder]

    def _delete_loose_debris(self) -> None:
        """Deletes what killed writers left beside the step folders. Each of those names has a random part."""
        if self._has_loose_debris:
            names = self.folder.entries()
            pending = [name for name in names if name.startswith((LOCK, SUPERSEDED)) and name.endswith(PENDING)]
            loose = [*pending, *filter(schema.is_probe, names)]
            deleter.carry_out([Deletion("", tuple(loose))] if loose else [], self.ledger)
            self._has_loose_debris = False

    def _warn_of(self, failures: Mapping[str, StorageError]) -> None:
        new = [error for name, error in failures.items() if name not in self._reported]
        self._reported = set(failures)
        if new:
            message = f"The checkpoint is saved, but older ones could not be cleared: {shorten(new, 3, ' ')}"
            warnings.warn(message, CheckpointWarning, stacklevel=1)


def _is_unchanged(commit: Commit) -> bool:
    return commits.root_bytes(commit.folder) == commit.data
