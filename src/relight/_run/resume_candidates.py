"""Decides, from what each node holds, which checkpoints a resume tries and which it leaves behind.

These are pure functions. Throughout, a node goes by the rank of its leader.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from relight._base.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from relight._base.text import shorten
from relight._native import schema
from relight._native.commits import Commit
from relight._native.lineage import Lineage


class RootLocation(NamedTuple):
    """Where a checkpoint's root is on a node. The nearest place sorts first."""

    place: int
    folder: str
    name: str


class Held(NamedTuple):
    """What rank 0 needs to know about one copy of a checkpoint. They sort in the order of commits."""

    sequence: int
    time: float
    attempt: str
    start: str
    step: int | None
    partial: bool
    is_healthy: bool
    location: RootLocation

    @classmethod
    def of(cls, commit: Commit, place: int) -> "Held":
        root = commit.root
        location = RootLocation(place, commit.folder.name, commit.name)
        return cls(*commit.order(), root.attempt, root.start, root.step, root.partial, not root.non_finite, location)

    def is_excluded_by(self, lineage: Lineage) -> bool:
        return lineage.excludes(self.attempt, self.start, self.sequence)


class Holdings(msgspec.Struct):
    """What one node has, in all of its places.

    Attributes:
        lineage: That of its newest checkpoint.
        unreadable: What is wrong with each damaged root, by its folder's path.
        rootless: If it has no root at all, the step of each folder that has files of ours, by its path.
        is_complete: Whether every place could be read.
        has_rival: Whether a lock was taken from a writer that may still be running.
    """

    held: list[Held]
    lineage: Lineage
    unreadable: dict[str, str]
    rootless: dict[str, int]
    is_complete: bool
    has_rival: bool


class Candidate(NamedTuple):
    """A checkpoint to try, and where each node should read it from."""

    attempt: str
    locations: dict[int, RootLocation]


def candidates(by_node: Mapping[int, Holdings], step: int | None, where: str) -> list[Candidate]:
    """The checkpoints that every node has: the newest first, and a local copy before the mirror's.

    The list is empty only for a new run. If there is a run but nothing to resume from, this raises.
    """
    if step is None:
        lineage = _newest_lineage(by_node)
        wanted = [held for held in _all_held(by_node) if not held.partial and not held.is_excluded_by(lineage)]
    else:
        wanted = [held for held in _all_held(by_node) if held.step == step]
    wanted.sort(key=lambda held: (not held.partial, held.sequence, held.time), reverse=True)

    copies: dict[str, dict[int, list[RootLocation]]] = {held.attempt: {} for held in wanted}
    for node, holdings in by_node.items():
        for held in holdings.held:
            if held.attempt in copies:
                copies[held.attempt].setdefault(node, []).append(held.location)

    found = []
    for attempt, on_nodes in copies.items():
        if len(on_nodes) == len(by_node):
            for turn in range(max(map(len, on_nodes.values()))):
                # A node with fewer copies than another reads its last one again.
                locations = {node: sorted(own)[min(turn, len(own) - 1)] for node, own in on_nodes.items()}
                found.append(Candidate(attempt, locations))
    if not found:
        _refuse_to_start_afresh(by_node, bool(wanted), step, where)
    return found


def check_rootless(by_node: Mapping[int, Holdings], where: str, error: type[CheckpointError]) -> str | None:
    """Judges step folders in a run that has no root at all. Returns a warning for one, and raises for several."""
    if any(holdings.held or holdings.unreadable for holdings in by_node.values()):
        return None
    rootless = {path: step for holdings in by_node.values() for path, step in holdings.rootless.items()}
    if len(set(rootless.values())) > 1:
        raise error(looks_like_a_run(where, list(rootless)))
    if rootless:
        return (
            f"{next(iter(rootless))} has no {schema.ROOT}, as after a kill in a run's first save. The run starts "
            "afresh, and its first save deletes that folder's files."
        )
    return None


def looks_like_a_run(where: str, rootless: Sequence[str]) -> str:
    return (
        f"{where} looks like a run, but none of its step folders has a {schema.ROOT}: {shorten(rootless, 3)}. It has "
        f"been left as it is. If it was copied, copy the {schema.ROOT} files too. To start again, use another folder."
    )


def all_corrupt(where: str, problems: Sequence[str]) -> CorruptCheckpointError:
    """The error for a run in which every candidate has turned out to be damaged."""
    listed = shorten(problems, 10, separator="\n  ")
    return CorruptCheckpointError(
        f"Every checkpoint that {where} could resume from is corrupt, and has been left as it is:\n  {listed}\n"
        "Repair one from a copy, or use another folder to start again."
    )


def lineage_after(by_node: Mapping[int, Holdings], resumed: schema.Root, rolled_back: bool) -> Lineage:
    """The lineage of a new start that goes on from the checkpoint `resumed`."""
    its_own = Lineage.of(resumed)
    newest = _newest_lineage(by_node)

    def is_left_behind(held: Held) -> bool:
        if held.attempt == resumed.attempt:
            return False
        if not rolled_back and held.is_excluded_by(newest):
            return True
        if held.sequence > resumed.sequence:
            # An ordinary resume passes over newer partial checkpoints, which still belong to the run.
            return rolled_back or not held.partial
        return held.is_excluded_by(its_own)

    ancestors = {**its_own.ancestors, resumed.start: resumed.sequence}
    set_aside = set()
    for held in _all_held(by_node):
        if is_left_behind(held):
            set_aside.add(held.attempt)
        else:
            ancestors[held.start] = max(held.sequence, ancestors.get(held.start, 0))
    if not all(holdings.is_complete for holdings in by_node.values()):  # What we can't see may still be there.
        earlier = its_own.set_aside if rolled_back else its_own.set_aside | newest.set_aside
        set_aside |= earlier.difference(held.attempt for held in _all_held(by_node))
    return Lineage(schema.new_attempt(), ancestors, frozenset(set_aside))


def fresh_lineage(by_node: Mapping[int, Holdings]) -> Lineage:
    """The lineage of a start that has nothing to resume from. Any partial checkpoints still belong to the run."""
    ancestors = {held.start: held.sequence for held in sorted(_all_held(by_node), key=lambda held: held.sequence)}
    return Lineage(schema.new_attempt(), ancestors)


def advice_on_health(by_node: Mapping[int, Holdings], resumed: schema.Root, lineage: Lineage) -> str | None:
    """What to tell the user who has resumed from a checkpoint with non-finite parameters."""
    if not resumed.non_finite:
        return None
    whole = [held for held in _all_held(by_node) if not held.partial and not held.is_excluded_by(lineage)]
    healthy = max((held for held in whole if held.is_healthy), default=None)
    return non_finite_warning(resumed, healthy.step if healthy else None)


def non_finite_warning(root: schema.Root, healthy_step: int | None) -> str:
    advice = "The run has no healthy checkpoint."
    if healthy_step is not None:
        advice = f"Step {healthy_step} is the newest healthy one, and is kept: resume(step={healthy_step}) goes back."
    return (
        f"The checkpoint of step {root.step} has non-finite parameters (NaN or infinite), such as "
        f"{', '.join(root.non_finite)}. {advice}"
    )


def _all_held(by_node: Mapping[int, Holdings]) -> list[Held]:
    return [held for holdings in by_node.values() for held in holdings.held]


def _newest_lineage(by_node: Mapping[int, Holdings]) -> Lineage:
    nodes = [holdings for holdings in by_node.values() if holdings.held]
    if not nodes:
        return Lineage()
    return max(nodes, key=lambda holdings: max(held[:2] for held in holdings.held)).lineage


def _refuse_to_start_afresh(by_node: Mapping[int, Holdings], is_on_some: bool, step: int | None, where: str) -> None:
    """Raises unless the run is really new."""
    damaged = {path: problem for holdings in by_node.values() for path, problem in holdings.unreadable.items()}
    if step is not None:
        damaged = {path: problem for path, problem in damaged.items() if schema.step_of(path.split("/")[-1]) == step}
    if damaged:
        raise all_corrupt(where, list(damaged.values()))
    if is_on_some:
        raise CheckpointNotFoundError(
            f"No checkpoint in {where} is on every node. Copy a step's folder to the nodes that lack it, or empty the "
            "folders to start again."
        )
    every_held = _all_held(by_node)
    if step is not None:
        steps = sorted({held.step for held in every_held if held.step is not None}, reverse=True)
        raise CheckpointNotFoundError(
            f"{where} has no checkpoint of step {step}. Its steps, from the last, are: {shorten(steps, 10) or 'none'}."
        )
    if any(not held.partial for held in every_held):
        raise CheckpointNotFoundError(f"{where} has only checkpoints that were set aside. Pass step= to take one.")
