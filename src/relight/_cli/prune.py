"""`relight prune`: deletes the checkpoints of a run that no policy keeps, and the debris of unfinished saves."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from relight._base.errors import CheckpointNotFoundError, RunConflictError, StorageError
from relight._base.text import shorten
from relight._cli import listing, terminal, units
from relight._cli.terminal import Exit
from relight._native import commits, deleter, schema
from relight._native.commits import Commit, Scan
from relight._native.deletion_planner import Deletion, plan_deletions
from relight._native.holds import HoldWatcher, held_folders
from relight._native.ledger import Ledger
from relight._native.lineage import Lineage
from relight._run import retention
from relight._run.resume_candidates import looks_like_a_run
from relight._run.run_view import RunView
from relight._storage import LOCK, Folder, locate


class PruneRequest(NamedTuple):
    """What to keep. With no policies, every checkpoint that counts is kept."""

    policies: Sequence[retention.Policy]
    drop_set_aside: bool = False


class PrunePlan(NamedTuple):
    """What a prune deletes from a run. Its properties follow from `deletions`, also if some of those are taken out."""

    deletions: list[Deletion]
    commits: list[Commit]
    paths: list[str]  # of all checkpoints, corrupt ones too
    debris_by_folder: dict[str, dict[str, int]]

    @property
    def removed(self) -> list[Commit]:
        going = {deletion.folder for deletion in self.deletions if deletion.root}
        return [commit for commit in self.commits if commit.folder.name in going]

    @property
    def kept(self) -> list[str]:
        removed = {commit.folder.location for commit in self.removed}
        return [path for path in self.paths if path not in removed]

    @property
    def debris(self) -> dict[str, int]:
        """The size of each file that goes and belongs to no checkpoint, by its path."""
        sizes = {}
        for deletion in self.deletions:
            sizes.update(self.debris_by_folder[deletion.folder])
        return sizes

    @property
    def size(self) -> int:
        return sum(commit.root.size for commit in self.removed) + sum(self.debris.values())


def policies_of(last: int | None, best: Sequence[str], every: Sequence[int]) -> list[retention.Policy]:
    """Turns the values of `--keep`, `--best` and `--every` into retention policies."""
    policies: list[retention.Policy] = []
    policies += [parse_best(text) for text in best]
    policies += [retention.Every(steps) for steps in every]
    if last:
        policies.append(retention.Last(last))
    return policies


def parse_best(text: str) -> retention.Best:
    """Parses METRIC[:min|:max][:COUNT]. Any text fits, since a metric's name may itself have colons."""
    match = re.fullmatch(r"(?s)(?P<metric>.*?)(?::(?P<mode>min|max))?(?::(?P<count>[0-9]+))?", text)
    assert match
    count = int(match["count"] or 1)
    if count == 0:
        raise ValueError(f"--best {text} asks for no checkpoint. Give a count of at least 1, as in loss:min:3.")
    return retention.Best(match["metric"], "max" if match["mode"] == "max" else "min", count)


def require_metric(run: Folder, checkpoints: Sequence[Commit], metric: str) -> None:
    """Refuses a metric that none of a run's `checkpoints` has, and says which they do have."""
    metrics = {name for commit in checkpoints for name in commit.metrics}
    if metric not in metrics:
        known = ", ".join(sorted(metrics)) or "none"
        raise ValueError(f"No checkpoint of {run} has the metric {metric!r}; they have {known}.")


def prune(run: Folder, request: PruneRequest, dry_run: bool) -> PrunePlan:
    """Plans a prune and, unless it is a dry run, carries it out under the run's lock."""
    scan = commits.scan(run)
    _check_is_run(run, scan)
    if dry_run:
        if run.stat(LOCK):
            terminal.complain("warning", f"{run} has a lock file. If its writer is alive, prune will refuse.")
        return _plan(run, scan, request, held_folders(HoldWatcher(run, tidies=False).claims(), scan.current))
    ledger = Ledger(run, run.child, lambda: _refuse_lost_lock(run))
    try:
        holds = HoldWatcher(run)
        claims = holds.claims()
        scan = commits.scan(run)  # A writer may have changed the run before the lock was taken.
        plan = _plan(run, scan, request, held_folders(claims, scan.current), ledger.condemned)
        done: list[Deletion] = []
        with terminal.counting("Deleting", len(plan.deletions)) as move_to:

            def note_done(deletion: Deletion) -> None:
                done.append(deletion)
                move_to(len(done))

            failures = deleter.carry_out(
                plan.deletions, ledger, note_done, lambda: held_folders(holds.claims(), scan.current)
            )
    finally:
        ledger.close()
    if failures:
        raise StorageError(f"The rest was pruned, but not all: {shorten(failures.values(), 3, ' ')}")
    # A follower may have taken hold of a checkpoint since the plan was made, and that one has stayed.
    return plan._replace(deletions=done)


def _refuse_lost_lock(run: Folder) -> None:
    raise RunConflictError(f"Another process has been writing {run}, so the prune stopped. Run it again.")


def _check_is_run(run: Folder, scan: Scan) -> None:
    """Raises unless the folder shows some sign of being a run, or is empty."""
    if not (scan.commits or scan.unreadable) and len(rootless := commits.with_our_files(scan.rootless)) > 1:
        raise RunConflictError(looks_like_a_run(str(run), [str(folder) for folder in rootless]))
    if scan.commits or scan.unreadable or scan.rootless or run.stat(LOCK):
        return
    if commits.is_checkpoint(run):
        raise ValueError(f"{run} is one checkpoint, not a run. Name the folder that holds it.")
    if not listing.is_folder(run) or run.entries():
        raise CheckpointNotFoundError(f"There is no run of relight's at {run}. Check the path.")


def _plan(
    run: Folder, scan: Scan, request: PruneRequest, held: Collection[str], condemned: Collection[tuple[str, str]] = ()
) -> PrunePlan:
    """`held` are the folders that followers hold, and `condemned` is what a superseded writer may yet delete."""
    for policy in request.policies:
        if isinstance(policy, retention.Best) and scan.current:
            # A typo would otherwise delete the checkpoint that was meant to stay.
            require_metric(run, scan.current, policy.metric)
    listed = listing.of_run(run, scan)
    # Policies see only sound checkpoints, so that one that lacks files is never kept in place of one that is whole.
    sound = [item.found for item in listed if isinstance(item.found, Commit) and not item.problem]
    sound = [commit for commit in sound if (commit.folder.name, commit.root.attempt) not in condemned]
    view = RunView.of([sound], Lineage(set_aside=scan.set_aside))
    going_commits = retention.judge(view, 0, request.policies or None).unwanted
    if request.drop_set_aside:
        if scan.set_aside and retention.newest(view, 0) is None:
            raise RunConflictError(f"{run} has no whole checkpoint but those that are set aside, so they were kept.")
        going_commits += [commit for commit in scan.commits if commit.root.attempt in scan.set_aside]
    unwanted = {(commit.folder.name, commit.root.attempt) for commit in going_commits if commit.folder.name not in held}

    folders = [*scan.rootless, *(commit.folder for commit in scan.commits)]
    deletions = plan_deletions(map(deleter.look_at, folders), unwanted=unwanted)
    debris = {deletion.folder: _debris_sizes(run.child(deletion.folder), deletion) for deletion in deletions}
    return PrunePlan(deletions, list(scan.commits), [item.path for item in listed], debris)


def _debris_sizes(folder: Folder, deletion: Deletion) -> dict[str, int]:
    """Returns the size of each file that is to go from `folder` and belongs to no checkpoint, by its path."""
    sizes = {}
    for name in deletion.files:
        is_debris = deletion.root is None or schema.attempt_of(name) != deletion.root
        if is_debris and (entry := folder.stat(name)):
            sizes[folder.path_of(name)] = entry.size
    return sizes


def run(path: str, request: PruneRequest, dry_run: bool, as_json: bool) -> Exit:
    if not (request.policies or request.drop_set_aside):
        raise ValueError("Say what to keep, with --keep, --best or --every, or pass --set-aside.")
    plan = prune(locate(path), request, dry_run)
    removed = [commit.folder.location for commit in plan.removed]
    if as_json:
        outcome = {"removed": removed, "kept": plan.kept, "debris": list(plan.debris), "size": plan.size}
        terminal.print_json({"dry_run": dry_run, **outcome})
        return Exit.FINE
    verb = "Would remove" if dry_run else "Removed"
    for location in (*removed, *plan.debris):
        terminal.say(f"{verb} {location}")
    debris = f" and {units.counted(len(plan.debris), 'file')} of debris" if plan.debris else ""
    total = f"{verb} {units.counted(len(removed), 'checkpoint')}{debris} ({units.size(plan.size)})"
    terminal.say(f"{total}, leaving {len(plan.kept):,}.", "bold")
    return Exit.FINE
