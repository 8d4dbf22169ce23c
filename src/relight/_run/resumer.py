"""Restores the newest checkpoint of a run that turns out to be sound."""

import functools
import warnings
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from relight._api.adapter_table import ADAPTERS
from relight._api.broadcast import broadcast_source
from relight._base.errors import CheckpointWarning, CorruptCheckpointError
from relight._native.reader import NativeSource
from relight._ranks.world import Meeting
from relight._run import lineage
from relight._run.lineage import Candidate, RootLocation
from relight._run.run import Run
from relight._source.source import Source
from relight._state import restorer
from relight._state.report import Restored
from relight._state.restore_options import RestoreOptions


class ResumeRequest(NamedTuple):
    """What the user passed to `Checkpointer.resume`."""

    step: int | None  # None for the newest
    options: RestoreOptions
    broadcast: bool


def resume(
    run: Run, state: MutableMapping[str, Any], request: ResumeRequest, meeting: Meeting
) -> tuple[Restored, Source | None]:
    """Collective. Returns the report and the checkpoint that was restored, which is None in a new run."""
    by_node = run.gather_holdings(meeting)
    untried: list[Candidate] = []  # Like `by_node`, it is filled only on rank 0.

    def list_candidates() -> list[str]:
        untried.extend(lineage.candidates(by_node, request.step, str(run)))
        return [problem for holdings in by_node.values() for problem in holdings.unreadable.values()]

    def next_candidate() -> Candidate | None:
        return untried.pop(0) if untried else None

    problems = meeting.ask_first(list_candidates)
    passed_over = [_warn_of_corrupt(problem) for problem in problems]
    while candidate := meeting.ask_first(next_candidate):
        attempt, locations = candidate
        node = 0 if request.broadcast else run.leaders(meeting)[meeting.world.rank]
        try:
            restored, source = _restore(run, state, RootLocation(*locations[node]), request, meeting)
        except CorruptCheckpointError as error:
            problems.append(str(error))
            passed_over.append(_warn_of_corrupt(str(error).removesuffix(restorer.PARTLY_LOADED)))
            continue
        rolled_back = request.step is not None
        run.adopt(meeting.ask_first(functools.partial(lineage.set_aside, by_node, attempt, rolled_back)))
        restored.notes.extend(passed_over)
        return restored, source

    if problems:
        raise lineage.all_corrupt(str(run), problems)
    run.adopt()
    return Restored(), None


def _restore(
    run: Run, state: MutableMapping[str, Any], location: RootLocation, request: ResumeRequest, meeting: Meeting
) -> tuple[Restored, Source]:
    world = meeting.world

    @functools.cache
    def open_source() -> Source:
        return NativeSource(run.read(location, world.rank))

    if not request.broadcast or world.size == 1:
        return restorer.restore(state, ADAPTERS, open_source, request.options, meeting), open_source()
    # A failed broadcast ends its meeting, and the outer meeting has to go on to the next candidate.
    with world.meet("resume by broadcast") as inner:
        source = broadcast_source(open_source, inner)
        return restorer.restore(state, ADAPTERS, lambda: source, request.options, inner), source


def _warn_of_corrupt(problem: str) -> str:
    """Warns, and returns the same words as a note for the report."""
    note = f"Passed over a corrupt checkpoint, which is left in place: {problem.strip()}"
    warnings.warn(note, CheckpointWarning, stacklevel=4)
    return note
