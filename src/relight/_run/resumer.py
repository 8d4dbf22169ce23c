"""Restores the newest checkpoint of a run that turns out to be sound."""

import functools
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

from relight._api.adapter_table import ADAPTERS
from relight._api.broadcast import broadcast_source
from relight._base.errors import CheckpointWarning, CorruptCheckpointError
from relight._native.reader import NativeSource
from relight._ranks.world import Meeting
from relight._run import lineage
from relight._run.lineage import Candidate, Copy
from relight._run.run import Run
from relight._source.source import Source
from relight._state import restorer
from relight._state.report import Restored
from relight._state.restore_options import RestoreOptions


class Choice(NamedTuple):
    step: int | None
    options: RestoreOptions
    broadcast: bool


def resume(
    run: Run, state: MutableMapping[str, Any], choice: Choice, meeting: Meeting
) -> tuple[Restored, Source | None]:
    nodes, where, step = run.survey(meeting), str(run.folder), choice.step
    queue: list[Candidate] = []

    def begin() -> list[str]:
        queue.extend(lineage.candidates(nodes, step, where))
        return [problem for holdings in nodes.values() for problem in holdings.unreadable.values()]

    problems = meeting.ask_first(begin)
    passed_over = [_pass_over(problem) for problem in problems]
    while candidate := meeting.ask_first(lambda: queue.pop(0) if queue else None):
        attempt, copies = candidate
        copy = Copy(*copies[0 if choice.broadcast else run.find_nodes(meeting)[meeting.world.rank]])
        try:
            restored, source = _restore(run, state, copy, choice, meeting)
        except CorruptCheckpointError as error:
            problems.append(str(error))
            passed_over.append(_pass_over(str(error).removesuffix(restorer.PARTLY_LOADED)))
            continue
        run.set_aside = tuple(meeting.ask_first(functools.partial(lineage.set_aside, nodes, attempt, step is not None)))
        restored.notes.extend(passed_over)
        return restored, source
    if problems:
        raise lineage.all_corrupt(where, problems)
    return Restored(), None


def _restore(
    run: Run, state: MutableMapping[str, Any], copy: Copy, choice: Choice, meeting: Meeting
) -> tuple[Restored, Source]:
    @functools.cache
    def open_source() -> Source:
        return NativeSource(run.read(copy, meeting.world.rank))

    if not (choice.broadcast and meeting.world.size > 1):
        return _from(open_source, state, choice.options, meeting)
    # A failed broadcast ends its meeting, and this one has to go on to the next candidate.
    with meeting.world.meet("resume by broadcast") as inner:
        source = broadcast_source(open_source, inner)
        return _from(lambda: source, state, choice.options, inner)


def _from(
    open_source: Callable[[], Source], state: MutableMapping[str, Any], options: RestoreOptions, meeting: Meeting
) -> tuple[Restored, Source]:
    return restorer.restore(state, ADAPTERS, open_source, options, meeting), open_source()


def _pass_over(problem: str) -> str:
    note = f"Passed over a corrupt checkpoint, which is left in place: {problem.strip()}"
    warnings.warn(note, CheckpointWarning, stacklevel=4)
    return note
