"""Decides, from what each node holds, which checkpoints a resume tries and which it leaves behind.

These are pure functions. Throughout, a node goes by the rank of its leader.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from relight._base.errors import CheckpointNotFoundError, CorruptCheckpointError
from relight._base.text import shorten
from relight._native import schema
from relight._native.commits import Commit


class RootLocation(NamedTuple):
    """Where a checkpoint's root is on a node. Local ones sort first."""

    in_mirror: bool
    folder: str
    name: str


class Held(NamedTuple):
    """What rank 0 needs to know about one copy of a checkpoint. They sort in the order of commits."""

    sequence: int
    attempt: str
    step: int | None
    partial: bool
    set_aside: tuple[str, ...]
    location: RootLocation

    @classmethod
    def of(cls, commit: Commit, in_mirror: bool) -> "Held":
        root = commit.root
        location = RootLocation(in_mirror, commit.folder.name, commit.name)
        return cls(root.sequence, root.attempt, root.step, root.partial, root.set_aside, location)


class Holdings(msgspec.Struct):
    """What one node has, in its folder and its mirror."""

    held: list[Held]
    unreadable: dict[str, str]  # what is wrong with each damaged root, by its folder's path

    @property
    def set_aside(self) -> tuple[str, ...]:
        """The attempts that the node's newest checkpoint says were left behind."""
        return max(self.held).set_aside if self.held else ()


class Candidate(NamedTuple):
    """A checkpoint to try, and where each node should read it from."""

    attempt: str
    locations: dict[int, RootLocation]


def candidates(by_node: Mapping[int, Holdings], step: int | None, where: str) -> list[Candidate]:
    """The checkpoints that every node has: the newest first, and a local copy before the mirror's.

    The list is empty only for a new run. If there is a run but nothing to resume from, this raises.
    """
    every_held = [held for holdings in by_node.values() for held in holdings.held]
    if step is None:
        left_behind = {attempt for holdings in by_node.values() for attempt in holdings.set_aside}
        wanted = [held for held in every_held if not held.partial and held.attempt not in left_behind]
    else:
        wanted = [held for held in every_held if held.step == step]
    wanted.sort(key=lambda held: (not held.partial, held.sequence), reverse=True)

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
        _refuse_to_start_afresh(list(by_node.values()), bool(wanted), step, where)
    return found


def _refuse_to_start_afresh(nodes: Sequence[Holdings], is_on_some: bool, step: int | None, where: str) -> None:
    """Raises unless the run is really new."""
    damaged = {path: problem for holdings in nodes for path, problem in holdings.unreadable.items()}
    if step is not None:
        damaged = {path: problem for path, problem in damaged.items() if schema.step_folder(step) in path}
    if damaged:
        raise all_corrupt(where, list(damaged.values()))
    if is_on_some:
        raise CheckpointNotFoundError(
            f"No checkpoint in {where} is on every node. Copy a step's folder to the nodes that lack it, or empty the "
            "folders to start again."
        )
    every_held = [held for holdings in nodes for held in holdings.held]
    if step is not None:
        steps = sorted({held.step for held in every_held if held.step is not None}, reverse=True)
        raise CheckpointNotFoundError(
            f"{where} has no checkpoint of step {step}. Its steps, from the last, are: {shorten(steps, 10) or 'none'}."
        )
    if any(not held.partial for held in every_held):
        raise CheckpointNotFoundError(f"{where} has only checkpoints that were set aside. Pass step= to take one.")


def all_corrupt(where: str, problems: Sequence[str]) -> CorruptCheckpointError:
    """The error for a run in which every candidate has turned out to be damaged."""
    listed = shorten(problems, 10, separator="\n  ")
    return CorruptCheckpointError(
        f"Every checkpoint that {where} could resume from is corrupt, and has been left as it is:\n  {listed}\n"
        "Repair one from a copy, or use another folder to start again."
    )


def set_aside(by_node: Mapping[int, Holdings], resumed: str, rolled_back: bool) -> list[str]:
    """The attempts that are no part of a run which goes on from the attempt `resumed`."""
    by_attempt = {held.attempt: held for holdings in by_node.values() for held in holdings.held}
    start = by_attempt[resumed]
    left_behind = set(start.set_aside)
    for attempt, held in by_attempt.items():
        # An ordinary resume passes over newer partial checkpoints, which still belong to the run.
        if held.sequence > start.sequence and (rolled_back or not held.partial):
            left_behind.add(attempt)
    if not rolled_back:
        for holdings in by_node.values():
            left_behind.update(holdings.set_aside)
    return sorted(left_behind.intersection(by_attempt) - {resumed})
