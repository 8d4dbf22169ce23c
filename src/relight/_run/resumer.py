"""Restores the newest checkpoint of a run that turns out to be sound."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

import msgspec

from relight._api import labels
from relight._api.adapter_table import ADAPTERS
from relight._api.broadcast import broadcast_source
from relight._api.checkpoint import StorageOptions
from relight._api.restore import restore_from
from relight._base.errors import CheckpointWarning, CorruptCheckpointError
from relight._base.text import shorten
from relight._native.reader import NativeSource
from relight._ranks.wording import name_ranks, sendable_text
from relight._ranks.world import Meeting
from relight._run import resume_candidates
from relight._run.fetcher import Fetcher
from relight._run.resume_candidates import Candidate, Start
from relight._run.run import Run
from relight._run.sites import Opened
from relight._source.source import Source
from relight._state import restorer
from relight._state.report import Restored
from relight._state.restore_options import RestoreOptions
from relight._storage import Location

_NAMED_COPIES = 3  # A report names only the first few copies that have failed.


class ResumeRequest(NamedTuple):
    """What the user passed to `Checkpointer.resume`."""

    step: int | None  # None for the newest
    options: RestoreOptions
    broadcast: bool
    start_from: Location | None = None
    storage_options: StorageOptions = None


class Resumed(NamedTuple):
    """What a resume has done."""

    report: Restored
    source: Source | None = None  # None in a new run
    is_fork: bool = False  # whether the source is another run's
    lacks_copies: bool = False  # whether the newest checkpoint on the nodes has lost some with a node


def resume(run: Run, state: MutableMapping[str, Any], request: ResumeRequest, meeting: Meeting) -> Resumed:
    """Collective. Restores the run's own newest checkpoint, or if it has none, the one to start from."""
    if request.start_from is None:
        return _resume_own(run, state, request, meeting)
    # What fits the parent to this script must not be applied again to the checkpoints that the script has written.
    options = request.options
    plain = RestoreOptions(rng=options.rng, device=options.device, resuming=True)
    resumed = _resume_own(run, state, request._replace(options=plain), meeting)
    if resumed.source:
        return resumed
    # A fork may freeze other layers than its parent did, or take only some of its components.
    for_parent = dataclasses.replace(options, resuming=False)
    report, parent = restore_from(
        request.start_from, request.storage_options, state, for_parent, request.broadcast, meeting
    )
    return Resumed(report, parent, is_fork=True)


def history_after(resumed: Resumed, entry: dict[str, Any]) -> list[dict[str, Any]]:
    """The run's history, with `entry` for this start at its end."""
    source = resumed.source
    if source is None:
        return [entry]
    if resumed.is_fork:
        entry = {**entry, "parent": source.path}
    earlier = source.history if source.can_resume_exactly else ()  # Another tool's history isn't a list of starts.
    return [*map(dict, earlier), entry]


def final_report(resumed: Resumed, config: Any, warns: bool) -> Restored:
    """Adds the changes in the config to the notes. It warns of those, and of a resume that isn't exact."""
    report, source = resumed.report, resumed.source
    changes = []
    if source and source.config is not None and config is not None:
        changes = list(labels.config_differences(source.config, config))
    report = dataclasses.replace(report, notes=report.notes + changes)
    if warns and (changes or not report.exact):
        summary = "with another config" if report.exact else "but not exactly"
        warnings.warn(f"Resumed {report.path}, {summary}: {'; '.join(report.notes)}", CheckpointWarning, stacklevel=4)
    return report


def _resume_own(run: Run, state: MutableMapping[str, Any], request: ResumeRequest, meeting: Meeting) -> Resumed:
    opened = run.open(meeting)
    by_node = opened.by_node
    found: list[Candidate] = []  # Like `by_node`, these two are filled only on rank 0.
    untried: list[Candidate] = []

    def list_candidates() -> list[str]:
        warning = resume_candidates.check_rootless(by_node, str(run), CorruptCheckpointError)
        found.extend(resume_candidates.candidates(by_node, request.step, str(run)))
        untried.extend(found)
        if warning:
            warnings.warn(warning, CheckpointWarning, stacklevel=1)
        return [problem for holdings in by_node.values() for problem in holdings.unreadable.values()]

    def next_candidate() -> bytes | None:
        return msgspec.msgpack.encode(untried.pop(0)) if untried else None

    problems = meeting.ask_first(list_candidates)
    notes = [_warn_of_corrupt(problem) for problem in problems]
    with Fetcher(opened.sites, meeting) as fetcher, meeting:
        while encoded := meeting.ask_first(next_candidate):
            if not request.broadcast:
                run.find_leaders(meeting)  # It raises if the ranks don't see the folder that rank 0 has read.
            candidate = msgspec.msgpack.decode(encoded, type=Candidate)
            copies = fetcher.copies_of(candidate)
            # It is opened on first use, so that its errors arise inside the restore.
            open_source = functools.cache(functools.partial(NativeSource, copies))
            if copies.lost and not meeting.ask_first(functools.partial(_has_every_tensor, open_source)):
                continue
            try:
                restored, source = _restore(open_source, state, request, meeting)
            except CorruptCheckpointError as error:
                problems.append(str(error))
                notes.append(_warn_of_corrupt(str(error).removesuffix(restorer.PARTLY_LOADED)))
                continue
            conclude = functools.partial(_conclude, opened, found, candidate, open_source, request.step is not None)
            failed_copies = [sendable_text(problem) for problem in copies.problems()[:_NAMED_COPIES]]
            conclusion = msgspec.msgpack.decode(meeting.decide(failed_copies, conclude), type=_Conclusion)
            notes += _adopt(run, opened, conclusion, meeting)
            path = copies.nearest_sound() or restored.path
            report = dataclasses.replace(restored, path=path, notes=restored.notes + notes)
            return Resumed(report, source, lacks_copies=conclusion.lacks_copies)

    if problems:
        raise resume_candidates.all_corrupt(str(run), problems)
    afresh = meeting.ask_first(lambda: _conclude_afresh(opened, found, request.step, str(run)))
    conclusion = msgspec.msgpack.decode(afresh, type=_Conclusion)
    return Resumed(Restored(notes=_adopt(run, opened, conclusion, meeting)))


class _Conclusion(msgspec.Struct):
    """What rank 0 tells all ranks at the end of a resume."""

    start: Start
    failed_copies: list[str] = []  # Every rank warns of these.
    warnings: list[str] = []  # Rank 0 warns of these.
    notes: list[str] = []
    lacks_copies: bool = False


def _has_every_tensor(open_source: Callable[[], NativeSource]) -> bool:
    """Whether the nodes that are left held replicas of all that the lost ranks shared with them."""
    try:
        return not open_source().gaps().shared
    except CorruptCheckpointError:
        return True  # The restore runs into the same, and deals with it.


def _conclude(
    opened: Opened,
    found: list[Candidate],
    resumed: Candidate,
    open_source: Callable[[], NativeSource],
    is_rolled_back: bool,
    failed_by_rank: list[list[str]],
) -> bytes:
    root = open_source().commit.root
    lineage = resume_candidates.lineage_after(opened.by_node, root, is_rolled_back)
    conclusion = _Conclusion(opened.start_with(lineage))
    failed = dict.fromkeys(problem for problems in failed_by_rank for problem in problems)
    conclusion.failed_copies = list(failed)[:_NAMED_COPIES]
    if advice := resume_candidates.advice_on_health(opened.by_node, root, lineage):
        conclusion.warnings.append(advice)
    if lost := resumed.lost_ranks():
        conclusion.notes.append(f"what {name_ranks(lost)} saved is lost, so other nodes' replicas stand in for it")
        if not root.alike:
            conclusion.warnings.append(_unknown_differences(lost, open_source().components))
    place = opened.folder_place
    on_nodes = next((each for each in found if each.attempt == conclusion.start.whole_on_nodes), resumed)
    if bare := resume_candidates.nodes_without_copies(on_nodes, place, opened.sites[place].leaders):
        conclusion.lacks_copies = True
        conclusion.notes.append(
            f"step {on_nodes.step} has fewer copies than before, since the node of {name_ranks(bare)} has none of its "
            "parts, so the next save is due at once"
        )
    if reason := resume_candidates.why_not_newest(found, resumed):
        if reason.is_worth_a_warning:
            conclusion.warnings.append(reason.text)
        else:
            conclusion.notes.append(reason.text)
    return msgspec.msgpack.encode(conclusion)


def _unknown_differences(lost: Sequence[int], components: Sequence[str]) -> str:
    return (
        "This checkpoint is from an earlier release, which didn't record which values differed between nodes. If any "
        f"plain value in {shorten(components)} was a rank's own, such as a place in a stream, then {name_ranks(lost)} "
        "now has another rank's in its place. Set it anew, or bring back the lost node and resume again."
    )


def _conclude_afresh(opened: Opened, found: list[Candidate], step: int | None, where: str) -> bytes:
    resume_candidates.refuse_to_start_afresh(opened.by_node, found, step, where)
    conclusion = _Conclusion(Start(resume_candidates.fresh_lineage(opened.by_node)))
    if reason := resume_candidates.why_not_newest(found, None):
        conclusion.warnings.append(reason.text)
    return msgspec.msgpack.encode(conclusion)


def _adopt(run: Run, opened: Opened, conclusion: _Conclusion, meeting: Meeting) -> list[str]:
    """Collective. Has the run go on as rank 0 has concluded. Returns the notes for the report."""
    run.adopt(opened.newest, conclusion.start, meeting)
    passed_over = [
        f"Passed over a copy that is corrupt or can't be read, and is left in place: {problem}"
        for problem in conclusion.failed_copies
    ]
    for message in passed_over + (conclusion.warnings if meeting.world.rank == 0 else []):
        warnings.warn(message, CheckpointWarning, stacklevel=6)
    return passed_over + conclusion.warnings + conclusion.notes


def _restore(
    open_source: Callable[[], Source], state: MutableMapping[str, Any], request: ResumeRequest, meeting: Meeting
) -> tuple[Restored, Source]:
    world = meeting.world
    if not request.broadcast or world.size == 1:
        return restorer.restore(state, ADAPTERS, open_source, request.options, meeting), open_source()
    # A failed broadcast ends its meeting, and the outer meeting has to go on to the next candidate.
    with world.meet("resume by broadcast") as inner:
        source = broadcast_source(open_source, inner)
        return restorer.restore(state, ADAPTERS, lambda: source, request.options, inner), source


def _warn_of_corrupt(problem: str) -> str:
    """Warns, and returns the same words as a note for the report."""
    note = f"Passed over a corrupt checkpoint, which is left in place: {problem.strip()}"
    warnings.warn(note, CheckpointWarning, stacklevel=6)
    return note
