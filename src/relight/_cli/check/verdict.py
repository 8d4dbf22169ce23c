"""Decides which runs of the script a check needs, and what they show.

The script runs unbroken to the `end` step. It runs again from nothing and is killed at the `stop` step, which shows
whether it is repeatable at all. A third run resumes from there, and must equal the unbroken one.
"""

import dataclasses
import signal
from collections.abc import Callable, Sequence
from typing import Literal

from relight._check.protocol import Phase
from relight._cli.check import causes
from relight._cli.check.divergence import Divergence, find_divergences, unseeded_generators
from relight._cli.check.trace import Trace

DEFAULT_STOP = 7  # a prime, and so seldom the end of an epoch, where least can go wrong
DEFAULT_END = 20

Launch = Callable[[Phase, int, int], Trace]  # Runs the script once, given the steps of the stop and of the end.


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The outcome of a check. Its result is "failed" if the script couldn't be judged."""

    result: Literal["exact", "loses-state", "not-repeatable", "failed"]
    summary: str
    stopped_at: int | None = None
    compared_to: int | None = None
    divergences: Sequence[Divergence] = ()
    causes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    output: str = ""  # the last that a failed run printed


class _Failed(Exception):
    """Ends a check that can't judge the script, and carries the verdict that says why."""

    def __init__(self, summary: str, trace: Trace) -> None:
        self.verdict = Verdict("failed", summary, output=trace.output)


def check(launch: Launch, at: int | None, steps: int | None, ignore: Sequence[str]) -> Verdict:
    """Runs the script as often as it takes to judge it. `at`, `steps` and `ignore` are the flags of those names."""
    planned_stop, planned_end = _planned(at, steps)
    try:
        unbroken = _run(launch, Phase.UNBROKEN, planned_stop, planned_end)
        stop, end = _settled(unbroken, planned_stop, at, steps)
        # A run records attributes only around its stop, so it is repeated if a short script has moved the stop.
        if stop < planned_stop:
            unbroken = _run(launch, Phase.UNBROKEN, stop, end)
        return _compare(launch, unbroken, stop, end, ignore)
    except _Failed as failure:
        return failure.verdict


def _planned(at: int | None, steps: int | None) -> tuple[int, int]:
    """Chooses the steps of the stop and of the end from the flags, before anything is known about the script."""
    if steps is None:
        if at is None:
            return DEFAULT_STOP, DEFAULT_END
        return at, max(DEFAULT_END, 2 * at)
    if at is None:
        odd_half = (steps // 2) | 1  # An odd step is less often the end of an epoch.
        return min(odd_half, steps - 1), steps
    if at >= steps:
        raise ValueError(f"--at ({at}) must be less than --steps ({steps}), to leave some steps to compare.")
    return at, steps


def _settled(unbroken: Trace, stop: int, at: int | None, steps: int | None) -> tuple[int, int]:
    """Returns the steps of the stop and of the end, moved to steps at which the script calls its Checkpointer."""
    seen = unbroken.steps
    if not seen:
        raise _Failed("The script ended without calling maybe_save() or save() with a step above 0.", unbroken)
    end = max(seen)
    needed = steps or (at or 0) + 1
    earlier = sorted(step for step in seen if 0 < step < end)
    if end < needed:
        raise _Failed(
            f"The script ended early: the last step that it gave its Checkpointer was {end}, and the check needs "
            f"{needed}. Lower --at and --steps, or let it train for longer.",
            unbroken,
        )
    if not earlier:
        raise _Failed(
            f"The script ended early: it called its Checkpointer only at step {end}, which leaves nothing to compare "
            "after a resume. Call maybe_save() at every step.",
            unbroken,
        )
    for step in earlier:
        if step >= stop:
            return step, end
    # No step is as late as planned. Stay as near as possible to a stop that was asked for, or else take the middle.
    if at:
        return earlier[-1], end
    return earlier[len(earlier) // 2], end


def _run(launch: Launch, phase: Phase, stop: int, end: int) -> Trace:
    """Runs the script once, and fails the check if the script fails or makes no Checkpointer."""
    trace = launch(phase, stop, end)
    if trace.exit_code:
        if trace.exit_code < 0:
            how = f"was killed by a signal ({signal.strsignal(-trace.exit_code)})"
        else:
            how = f"failed with exit code {trace.exit_code}"
        when = f", after step {trace.steps[-1]}" if trace.steps else ""
        raise _Failed(f"The script {how} in the {phase} run{when}.", trace)
    if not trace.tracks:
        raise _Failed(f"The script ended without making a relight.Checkpointer, in the {phase} run.", trace)
    return trace


def _compare(launch: Launch, unbroken: Trace, stop: int, end: int, ignore: Sequence[str]) -> Verdict:
    """Makes the stopped run and the resumed one, and compares each with the unbroken run."""
    stopped = _run(launch, Phase.STOPPED, stop, end)
    verdict = _unrepeatable(unbroken, stopped, stop, end, ignore)
    if verdict:
        return verdict
    if stop not in stopped.steps:
        raise _Failed(
            f"The script's second run didn't come to step {stop}, as its first did. Does it go by files that the "
            "first left behind?",
            stopped,
        )
    resumed = _run(launch, Phase.RESUMED, stop, end)
    if not any(track.start for track in resumed.tracks.values()):
        raise _Failed(
            "The script doesn't call resume() before it trains, so it would start again from nothing. Call it always: "
            "in a new run it gives step 0. If a flag turns it on, add that flag to the command. With Hugging Face's "
            "Trainer, call train(resume_from_checkpoint=True).",
            resumed,
        )
    verdict = _judge(unbroken, stopped, resumed, stop, end, ignore)
    if verdict.result != "loses-state":
        return verdict
    first_resumed_step = min(resumed.steps, default=0)
    agreed_at_first = stop < first_resumed_step < verdict.divergences[0].step
    if agreed_at_first:
        # The cause may be randomness that only sets in after the stop, which a second unbroken run would show.
        second_unbroken = _run(launch, Phase.UNBROKEN, stop, end)
        return _unrepeatable(unbroken, second_unbroken, stop, end, ignore) or verdict
    return verdict


def _unrepeatable(a: Trace, b: Trace, stop: int, end: int, ignore: Sequence[str]) -> Verdict | None:
    """Returns the verdict on two fresh runs that differ, or None if they agree."""
    divergences = find_divergences(a, b, ignore, unseeded_generators(a, b))
    if not divergences:
        return None
    summary = (
        f"The script is not repeatable: two fresh runs differ at step {divergences[0].step}, with no resume in either. "
        "Until they agree, a resume can't be judged."
    )
    return Verdict("not-repeatable", summary, stop, end, divergences, causes.of_unrepeatable(a, b, stop, ignore))


def _judge(unbroken: Trace, stopped: Trace, resumed: Trace, stop: int, end: int, ignore: Sequence[str]) -> Verdict:
    """Returns the verdict on the resume of a script whose two fresh runs agree up to the stop."""
    seen = resumed.steps
    if seen and seen[0] < stop:
        following = next(step for step in unbroken.steps if step > stop)
        summary = f"The resume is not exact: stopped at step {stop}, the script goes on with step {seen[0]}."
        cause = f"It loses its count of steps, and should be at {following}. Start from resume().step."
        return Verdict("loses-state", summary, stop, end, [Divergence("step", following, ranks=[], paths=[])], [cause])

    unseeded = unseeded_generators(unbroken, stopped)
    divergences = find_divergences(unbroken, resumed, ignore, unseeded)
    if divergences:
        summary = (
            f"The resume is not exact: the script loses state. Stopped at step {stop} and resumed, it parts from the "
            f"unbroken run at step {divergences[0].step}."
        )
        likely_causes = causes.of_lost_state(unbroken, stopped, resumed, stop, unseeded, ignore)
        return Verdict("loses-state", summary, stop, end, divergences, likely_causes)

    if end not in seen:
        how = f"its last was {seen[-1]}" if seen else "it took none"
        raise _Failed(
            f"The resumed run ended early or passed over step {end}, unlike the unbroken one: {how}.", resumed
        )
    summary = f"The resume is exact: stopped at step {stop} and resumed, the run equals the unbroken one to step {end}."
    warnings = causes.of_later_trouble(unbroken, stopped, resumed, stop) + _changing_folders(stopped, resumed)
    return Verdict("exact", summary, stop, end, warnings=warnings)


def _changing_folders(stopped: Trace, resumed: Trace) -> list[str]:
    """Warns of each folder that the script names anew in every run. The check's own folder hides that fault."""
    folders = [
        track.opened.directory
        for owner, track in resumed.tracks.items()
        if owner in stopped.tracks and stopped.tracks[owner].opened.directory != track.opened.directory
    ]
    return [
        f"The folder's name changes from run to run ({folder}), so a real restart would not find it."
        for folder in dict.fromkeys(folders)
    ]
