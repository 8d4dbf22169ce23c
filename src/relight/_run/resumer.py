"""Restores the newest checkpoint of a run that turns out to be sound."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import msgspec

from relight._api import labels
from relight._api.adapter_table import ADAPTERS
from relight._api.broadcast import broadcast_source
from relight._api.checkpoint import StorageOptions
from relight._api.restore import restore_from
from relight._base.errors import CheckpointWarning, CorruptCheckpointError
from relight._native.lineage import Lineage
from relight._native.reader import NativeSource
from relight._ranks.world import Meeting
from relight._run import resume_candidates
from relight._run.resume_candidates import Candidate, RootLocation
from relight._run.run import Run
from relight._source.source import Source
from relight._state import restorer
from relight._state.report import Restored
from relight._state.restore_options import RestoreOptions
from relight._storage import Location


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
    report, source, _ = resumed
    changes = []
    if source and source.config is not None and config is not None:
        changes = list(labels.config_differences(source.config, config))
    report = dataclasses.replace(report, notes=report.notes + changes)
    if warns and (changes or not report.exact):
        summary = "with another config" if report.exact else "but not exactly"
        warnings.warn(f"Resumed {report.path}, {summary}: {'; '.join(report.notes)}", CheckpointWarning, stacklevel=4)
    return report


def _resume_own(run: Run, state: MutableMapping[str, Any], request: ResumeRequest, meeting: Meeting) -> Resumed:
    by_node, newest = run.open(meeting)
    untried: list[Candidate] = []  # Like `by_node`, it is filled only on rank 0.

    def list_candidates() -> list[str]:
        warning = resume_candidates.check_rootless(by_node, str(run), CorruptCheckpointError)
        untried.extend(resume_candidates.candidates(by_node, request.step, str(run)))
        if warning:
            warnings.warn(warning, CheckpointWarning, stacklevel=1)
        return [problem for holdings in by_node.values() for problem in holdings.unreadable.values()]

    def next_locations() -> dict[int, RootLocation] | None:
        return untried.pop(0).locations if untried else None

    def decide_lineage(source: NativeSource) -> tuple[bytes, str | None]:
        root = source.commit.root
        lineage = resume_candidates.lineage_after(by_node, root, rolled_back=request.step is not None)
        return msgspec.msgpack.encode(lineage), resume_candidates.advice_on_health(by_node, root, lineage)

    problems = meeting.ask_first(list_candidates)
    notes = [_warn_of_corrupt(problem) for problem in problems]
    while locations := meeting.ask_first(next_locations):
        node = 0 if request.broadcast else run.find_leaders(meeting)[meeting.world.rank]
        open_source = _opener(run, RootLocation(*locations[node]), meeting.world.rank)
        try:
            restored, source = _restore(open_source, state, request, meeting)
        except CorruptCheckpointError as error:
            problems.append(str(error))
            notes.append(_warn_of_corrupt(str(error).removesuffix(restorer.PARTLY_LOADED)))
            continue
        lineage, advice = meeting.ask_first(lambda: decide_lineage(open_source()))  # noqa: B023 - it is called at once
        run.adopt(newest, msgspec.msgpack.decode(lineage, type=Lineage))
        if advice:
            notes.append(advice)
            if meeting.world.rank == 0:
                warnings.warn(advice, CheckpointWarning, stacklevel=5)
        restored.notes.extend(notes)
        return Resumed(restored, source)

    if problems:
        raise resume_candidates.all_corrupt(str(run), problems)
    fresh = meeting.ask_first(lambda: msgspec.msgpack.encode(resume_candidates.fresh_lineage(by_node)))
    run.adopt(newest, msgspec.msgpack.decode(fresh, type=Lineage))
    return Resumed(Restored())


def _opener(run: Run, location: RootLocation, rank: int) -> Callable[[], NativeSource]:
    """A function that opens the checkpoint when it is first called, so that its errors arise inside the restore."""
    return functools.cache(lambda: NativeSource(run.read(location, rank)))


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
