"""Decides, from what each node holds, which checkpoints a resume tries and which it leaves behind.

These are pure functions. Throughout, a node goes by the rank of its leader.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import msgspec

from relight._base.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, StorageError
from relight._base.text import shorten
from relight._native import parts, schema
from relight._native.commits import Commit
from relight._native.lineage import Lineage
from relight._ranks.wording import name_ranks

_MORE_COPIES = "A higher copies= lets a run lose more nodes."


class RootLocation(NamedTuple):
    """Where a root is."""

    place: int  # The places are numbered from the nearest.
    leader: int  # of the node that has it
    path: tuple[str, ...]  # from the place's folder to the root's
    name: str


class Portion(NamedTuple):
    """A root, and whose parts lie beside it. In a checkpoint that one node wrote, both lists are left empty."""

    location: RootLocation
    node: tuple[int, ...]  # the ranks that the root lists
    writers: tuple[int, ...]  # those of them whose parts are there


class Held(NamedTuple):
    """What rank 0 needs to know about one root. They sort in the order of commits."""

    sequence: int
    time: float
    attempt: str
    start: str
    step: int | None
    partial: bool
    is_healthy: bool
    is_durable: bool
    world_size: int
    portion: Portion

    @classmethod
    def of(cls, commit: Commit, location: RootLocation, is_durable: bool) -> "Held":
        root = commit.root
        portion = Portion(location, (), ())
        if root.spans_nodes:
            portion = Portion(location, tuple(root.indexes), tuple(commit.writers))
        sequence, time = commit.order()
        return cls(
            sequence=sequence,
            time=time,
            attempt=root.attempt,
            start=root.start,
            step=root.step,
            partial=root.partial,
            is_healthy=not root.non_finite,
            is_durable=is_durable,
            world_size=root.world_size,
            portion=portion,
        )

    def is_excluded_by(self, lineage: Lineage) -> bool:
        return lineage.excludes(self.attempt, self.start, self.sequence)


class Holdings(msgspec.Struct):
    """What one node has, in all of its places.

    Attributes:
        lineage: That of its newest checkpoint.
        unreadable: What is wrong with each damaged root, by its folder's path.
        rootless: If it has no root at all, the step of each folder that has files of ours, by its path.
        placeholder: The path of the file that says that the run's checkpoints are on other nodes, if it has one.
        is_complete: Whether every place could be read.
        has_rival: Whether a lock was taken from a writer that may still be running.
        mirror_problem: Why the mirror couldn't be read, in a run on several nodes.
    """

    held: list[Held]
    lineage: Lineage
    unreadable: dict[str, str]
    rootless: dict[str, int]
    placeholder: str | None = None
    is_complete: bool = True
    has_rival: bool = False
    mirror_problem: str | None = None


class Candidate(NamedTuple):
    """A checkpoint to try, and everywhere that some of its parts are."""

    attempt: str
    step: int | None
    order: tuple[int, float]
    is_durable: bool
    world_size: int
    portions: list[Portion]

    def lost_ranks(self, places: Container[int] | None = None) -> list[int]:
        """The ranks whose parts are nowhere, or in none of these places."""
        portions = [each for each in self.portions if places is None or each.location.place in places]
        if any(not portion.node for portion in portions):
            return []
        return parts.lost_ranks(self.world_size, ((portion.node, portion.writers) for portion in portions))


class Start(msgspec.Struct):
    """What every rank has to know to go on with a run.

    Attributes:
        incomplete: The attempts that lack some rank's part, and so can't stand in for a checkpoint that is pruned.
        whole_on_nodes: The newest attempt that has all of its parts in the run's folders.
        whole_in_mirror: The newest that has them in the mirror.
        newcomers: If the run has durable checkpoints, the nodes that have none in the run's folder.
    """

    lineage: Lineage
    incomplete: frozenset[str] = frozenset()
    whole_on_nodes: str | None = None
    whole_in_mirror: str | None = None
    newcomers: frozenset[int] = frozenset()


class Explanation(NamedTuple):
    """Why a resume has passed over a newer checkpoint."""

    text: str
    is_worth_a_warning: bool


def candidates(by_node: Mapping[int, Holdings], step: int | None, where: str) -> list[Candidate]:
    """The checkpoints to try, newest first.

    Those that lack some rank's part come last. They can be restored if other nodes held replicas, but not exactly.
    The list is empty only for a new run. If there is a run but nothing to resume from, this raises.
    """
    if step is None:
        wanted = _standing(by_node, _newest_lineage(by_node))
    else:
        wanted = [held for held in _all_held(by_node) if held.step == step]
    found = sorted(_group(wanted), key=lambda candidate: bool(candidate.lost_ranks()))
    if not found:
        refuse_to_start_afresh(by_node, [], step, where)
    return found


def require_mirror_or_whole_checkpoint(by_node: Mapping[int, Holdings]) -> None:
    """Raises if some node couldn't read the mirror, and the nodes can't do without it."""
    if problem := next(filter(None, (holdings.mirror_problem for holdings in by_node.values())), None):
        durable = _group([held for held in _standing(by_node, _newest_lineage(by_node)) if held.is_durable])
        if all(candidate.lost_ranks() for candidate in durable):
            raise StorageError(problem)


def without_cut_first_save(by_node: Mapping[int, Holdings]) -> dict[int, Holdings]:
    """Leaves out a run's first checkpoint if a kill kept some node from publishing it. It was never durable."""
    unpublished = {step for holdings in by_node.values() for step in holdings.rootless.values()}
    durable = _group([held for held in _all_held(by_node) if held.is_durable])
    if len(durable) != 1:
        return dict(by_node)
    (only,) = durable
    sequence, _ = only.order
    was_cut_short = sequence == 1 and only.step in unpublished and only.lost_ranks()
    if not was_cut_short:
        return dict(by_node)
    return {
        leader: msgspec.structs.replace(holdings, held=[held for held in holdings.held if not held.is_durable])
        for leader, holdings in by_node.items()
    }


def start_with(by_node: Mapping[int, Holdings], lineage: Lineage, folder_place: int) -> Start:
    """The start that follows `lineage`. `folder_place` is the number of the run's folder, and the mirror's is next."""
    durable = _group([held for held in _standing(by_node, lineage) if held.is_durable])

    def newest_in(place: int) -> str | None:
        return next((each.attempt for each in durable if not each.lost_ranks([place])), None)

    locations = [portion.location for each in durable for portion in each.portions]
    holders = {location.leader for location in locations if location.place == folder_place}
    return Start(
        lineage,
        incomplete=frozenset(each.attempt for each in durable if each.lost_ranks()),
        whole_on_nodes=newest_in(folder_place),
        whole_in_mirror=newest_in(folder_place + 1),
        newcomers=frozenset(by_node.keys() - holders if durable else ()),
    )


def why_not_newest(tried: Sequence[Candidate], resumed: Candidate | None) -> Explanation | None:
    """Says why a newer checkpoint that lacks parts was passed over.

    That is worth no warning if the one before it is whole in the same place, as after any kill in the middle of a save.
    """
    newer = [each for each in tried if (resumed is None or each.order > resumed.order) and each.lost_ranks()]
    if not newer:
        return None
    newest = max(newer, key=lambda candidate: candidate.order)
    kind = "checkpoint" if newest.is_durable else "snapshot in memory"
    cause = f"The {kind} of step {newest.step} lacks what {name_ranks(newest.lost_ranks())} wrote"
    if resumed is None:
        text = f"{cause}, and there is no durable checkpoint, so the run starts afresh. {_MORE_COPIES}"
        return Explanation(text, is_worth_a_warning=True)
    nearest = min(portion.location.place for portion in newest.portions)
    if not resumed.lost_ranks(range(nearest + 1)):
        text = f"{cause}, as after a kill while saving, so the run goes on from step {resumed.step}."
        return Explanation(text, is_worth_a_warning=False)
    outcome = f"the run goes back to the {'durable checkpoint' if resumed.is_durable else 'snapshot'} of step"
    text = f"{cause}: too many nodes have been lost. So {outcome} {resumed.step}. {_MORE_COPIES}"
    return Explanation(text, is_worth_a_warning=True)


def nodes_without_copies(resumed: Candidate, place: int, leaders: Sequence[int]) -> list[int]:
    """If a checkpoint had peer copies in that place, the nodes that have nothing of it, as after being replaced."""
    locations = [portion.location for portion in resumed.portions if portion.location.place == place]
    if all(schema.peer_of(location.name) is None for location in locations):
        return []
    return sorted(set(leaders).difference(location.leader for location in locations))


def check_rootless(by_node: Mapping[int, Holdings], where: str, error: type[CheckpointError]) -> str | None:
    """Judges step folders in a run that has no root at all. Returns a warning for one, and raises for several."""
    has_damaged = any(holdings.unreadable for holdings in by_node.values())
    if has_damaged or any(held.is_durable for held in _all_held(by_node)):
        return None
    rootless = {path: step for holdings in by_node.values() for path, step in holdings.rootless.items()}
    if len(set(rootless.values())) > 1:
        raise error(looks_like_a_run(where, list(rootless)))
    if rootless and not _all_held(by_node):  # With a snapshot, the run goes on.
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
    every_held = sorted(_all_held(by_node), key=lambda held: held.sequence)
    ancestors = {held.start: held.sequence for held in every_held if held.partial}
    return Lineage(schema.new_attempt(), ancestors, frozenset(held.attempt for held in every_held if not held.partial))


def advice_on_health(by_node: Mapping[int, Holdings], resumed: schema.Root, lineage: Lineage) -> str | None:
    """What to tell the user who has resumed from a checkpoint with non-finite parameters."""
    if not resumed.non_finite:
        return None
    healthy = max((held for held in _standing(by_node, lineage) if held.is_healthy and held.is_durable), default=None)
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


def _standing(by_node: Mapping[int, Holdings], lineage: Lineage) -> list[Held]:
    return [held for held in _all_held(by_node) if not held.partial and not held.is_excluded_by(lineage)]


def _group(roots: Sequence[Held]) -> list[Candidate]:
    """A candidate for each attempt: whole ones before partial ones, and the newest first."""
    found: dict[str, Candidate] = {}
    for held in sorted(roots, key=lambda held: (not held.partial, held.sequence, held.time), reverse=True):
        if held.attempt not in found:
            order = (held.sequence, held.time)
            found[held.attempt] = Candidate(held.attempt, held.step, order, held.is_durable, held.world_size, [])
        found[held.attempt].portions.append(held.portion)
    return list(found.values())


def _newest_lineage(by_node: Mapping[int, Holdings]) -> Lineage:
    nodes = [holdings for holdings in by_node.values() if holdings.held]
    if not nodes:
        return Lineage()
    return max(nodes, key=lambda holdings: max((held.sequence, held.time) for held in holdings.held)).lineage


def refuse_to_start_afresh(
    by_node: Mapping[int, Holdings], incomplete: Sequence[Candidate], step: int | None, where: str
) -> None:
    """Raises unless the run has nothing durable to go on from. The `incomplete` candidates can't be restored."""
    damaged = {path: problem for holdings in by_node.values() for path, problem in holdings.unreadable.items()}
    if step is not None:
        damaged = {path: problem for path, problem in damaged.items() if schema.step_of(path.split("/")[-1]) == step}
    if damaged:
        raise all_corrupt(where, list(damaged.values()))
    if lacking := next((each for each in incomplete if each.is_durable or step is not None), None):
        raise CheckpointNotFoundError(
            f"No checkpoint of {where} has all of its parts, though they were looked for on every node and in any "
            f"mirror. Step {lacking.step} lacks what {name_ranks(lacking.lost_ranks())} wrote. Bring back the node "
            "that has it, under any rank, or empty the folders to start again. With copies=2 or a mirror, a run "
            "survives the loss of a node."
        )
    every_held = _all_held(by_node)
    if step is not None:
        steps = sorted({held.step for held in every_held if held.step is not None}, reverse=True)
        raise CheckpointNotFoundError(
            f"{where} has no checkpoint of step {step}. Its steps, from the last, are: {shorten(steps, 10) or 'none'}."
        )
    if any(held.is_durable and not held.partial for held in every_held):
        raise CheckpointNotFoundError(f"{where} has only checkpoints that were set aside. Pass step= to take one.")
    placeholders = {leader: holdings.placeholder for leader, holdings in by_node.items() if holdings.placeholder}
    if placeholders:
        raise CheckpointNotFoundError(
            f"{where} is not a new run, but the nodes that had its checkpoints are gone: they were lost before their "
            "replacements had saved. Bring back one of them, under any rank. To start again, delete "
            f"{next(iter(placeholders.values()))} on the node of {name_ranks(list(placeholders))}."
        )
