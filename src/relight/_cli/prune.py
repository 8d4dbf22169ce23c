"""`relight prune`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from relight._base.errors import CheckpointNotFoundError
from relight._cli import listing, terminal, units
from relight._cli.terminal import Exit
from relight._native import commits
from relight._native.commits import Commit, Scan
from relight._run import retention
from relight._storage import LOCK, Folder, locate


class PrunePlan(NamedTuple):
    removed: list[Commit]
    kept: list[str]
    debris: dict[str, int]  # sizes by path

    @property
    def size(self) -> int:
        return sum(commit.root.size for commit in self.removed) + sum(self.debris.values())


def policies_of(last: int | None, best: Sequence[str], every: Sequence[int]) -> list[retention.Policy]:
    policies: list[retention.Policy] = [
        *map(_best, best),
        *map(retention.Every, every),
        *([retention.Last(last)] if last else []),
    ]
    if not policies:
        raise ValueError("Say what to keep, with --keep, --best or --every.")
    return policies


def _best(text: str) -> retention.Best:
    match = re.fullmatch(r"(?s)(.*?)(?::(min|max))?(?::([0-9]+))?", text)
    assert match
    return retention.Best(match[1], "max" if match[2] == "max" else "min", int(match[3] or 1))


def prune(run: Folder, policies: Sequence[retention.Policy], dry_run: bool) -> PrunePlan:
    found = commits.scan(run)
    if not (found.commits or found.unreadable or found.rootless or run.stat(LOCK)):
        if commits.is_checkpoint(run):
            raise ValueError(f"{run} is one checkpoint, not a run. Name the folder that holds it.")
        if not listing.is_folder(run) or run.entries():
            raise CheckpointNotFoundError(f"There is no run of relight's at {run}. Check the path.")
    if dry_run:
        if run.stat(LOCK):
            terminal.complain("warning", f"{run} has a lock file. If its writer is alive, prune will refuse.")
        return _plan(run, found, policies)
    with run.lock() as lock:
        found = commits.scan(run)
        plan = _plan(run, found, policies)
        with terminal.counting("Deleting", len(plan.removed)) as move_to:
            commits.sweep(found)
            for done, commit in enumerate(plan.removed, 1):
                lock.check()
                commits.remove(commit)
                move_to(done)
    return plan


def _plan(run: Folder, found: Scan, policies: Sequence[retention.Policy]) -> PrunePlan:
    metrics = {name for commit in found.current for name in commit.metrics}
    for policy in policies:  # a slip of the finger would otherwise delete the very checkpoint that was meant to stay
        if isinstance(policy, retention.Best) and found.current and policy.metric not in metrics:
            known = ", ".join(sorted(metrics)) or "none"
            raise ValueError(f"No checkpoint of {run} has the metric {policy.metric!r}; they have {known}.")
    # One that lacks files must not count as kept, in place of one that is whole.
    listed = listing.of_run(run, found)
    sound = [item.found for item in listed if isinstance(item.found, Commit) and not item.problem]
    removed = retention.unwanted(found._replace(commits=sound), policies)
    gone = {commit.folder.location for commit in removed}
    places = [(folder, ()) for folder in found.rootless] + [(c.folder, (c.root.attempt,)) for c in found.commits]
    debris = {
        folder.path_of(name): entry.size
        for folder, attempts in places
        for name in commits.debris(folder, attempts)
        if (entry := folder.stat(name))
    }
    return PrunePlan(removed, [item.path for item in listed if item.path not in gone], debris)


def run(path: str, policies: Sequence[retention.Policy], dry_run: bool, as_json: bool) -> Exit:
    plan = prune(locate(path), policies, dry_run)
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
