"""`relight prune`: deletes the checkpoints of a run that no policy keeps, and the debris of unfinished saves."""

import itertools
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
    """What a prune removes from a run, and the paths of the checkpoints that it leaves."""

    deletions: list[Deletion]
    removed: list[Commit]
    kept: list[str]
    debris: dict[str, int]  # sizes by path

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
    return retention.Best(match["metric"], "max" if match["mode"] == "max" else "min", int(match["count"] or 1))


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
        with terminal.counting("Deleting", len(plan.deletions)) as move_to:
            done = itertools.count(1)
            failures = deleter.carry_out(
                plan.deletions,
                ledger,
                lambda _: move_to(next(done)),
                lambda: held_folders(holds.claims(), scan.current),
            )
    finally:
        ledger.close()
    if failures:
        raise StorageError(f"The rest was pruned, but not all: {shorten(failures.values(), 3, ' ')}")
    return plan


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
    _check_metrics(run, scan, request.policies)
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
    going = {deletion.folder for deletion in deletions if deletion.root}
    removed = [commit for commit in scan.commits if commit.folder.name in going]
    removed_paths = {commit.folder.location for commit in removed}
    kept = [item.path for item in listed if item.path not in removed_paths]
    return PrunePlan(deletions, removed, kept, _debris_sizes(run, deletions))


def _check_metrics(run: Folder, scan: Scan, policies: Sequence[retention.Policy]) -> None:
    """Refuses a metric that no checkpoint has. A typo would otherwise delete the checkpoint that was meant to stay."""
    if not scan.current:
        return
    metrics = {name for commit in scan.current for name in commit.metrics}
    for policy in policies:
        if isinstance(policy, retention.Best) and policy.metric not in metrics:
            known = ", ".join(sorted(metrics)) or "none"
            raise ValueError(f"No checkpoint of {run} has the metric {policy.metric!r}; they have {known}.")


def _debris_sizes(run: Folder, deletions: Sequence[Deletion]) -> dict[str, int]:
    """Returns the size of each file that is to go and belongs to no checkpoint, by its path."""
    sizes = {}
    for deletion in deletions:
        folder = run.child(deletion.folder)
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
