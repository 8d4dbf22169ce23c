"""The runs of a check, and what they show."""

import dataclasses
import signal
from collections.abc import Callable, Sequence
from typing import Literal

from relight._check.protocol import Phase
from relight._cli.check import causes
from relight._cli.check.divergence import Divergence, partings, unseeded
from relight._cli.check.trace import Trace

DEFAULT_STOP = 7  # a prime, and so seldom the end of an epoch, where least can go wrong
DEFAULT_END = 20

Launch = Callable[[Phase, int, int], Trace]  # takes the steps of the stop and of the end


@dataclasses.dataclass(frozen=True)
class Verdict:
    result: Literal["exact", "loses-state", "not-repeatable", "failed"]
    summary: str
    stopped_at: int | None = None
    compared_to: int | None = None
    partings: Sequence[Divergence] = ()
    causes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    output: str = ""  # the last that a failed run printed


class _Failed(Exception):
    def __init__(self, summary: str, trace: Trace) -> None:
        self.verdict = Verdict("failed", summary, output=trace.output)


def check(launch: Launch, at: int | None, steps: int | None, ignore: Sequence[str]) -> Verdict:
    stop, end = _planned(at, steps)
    try:
        unbroken = _run(launch, Phase.UNBROKEN, stop, end)
        wanted, (stop, end) = stop, _settled(unbroken, stop, at, steps)
        if stop < wanted:  # a short script: the run has to look closely at another step than it did
            unbroken = _run(launch, Phase.UNBROKEN, stop, end)
        return _compare(launch, unbroken, stop, end, ignore)
    except _Failed as failure:
        return failure.verdict


def _planned(at: int | None, steps: int | None) -> tuple[int, int]:
    if steps is None:
        return at or DEFAULT_STOP, max(DEFAULT_END, 2 * (at or 0))
    if at is not None and at >= steps:
        raise ValueError(f"--at ({at}) must be less than --steps ({steps}), to leave some steps to compare.")
    return at or min(steps // 2 | 1, steps - 1), steps


def _settled(unbroken: Trace, stop: int, at: int | None, steps: int | None) -> tuple[int, int]:
    """The steps of the stop and of the end, among those at which the script calls its Checkpointer."""
    seen = unbroken.steps
    if not seen:
        raise _Failed("The script ended without calling maybe_save() or save() with a step above 0.", unbroken)
    end, needed = max(seen), steps or (at or 0) + 1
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
    return next((step for step in earlier if step >= stop), earlier[-1 if at else len(earlier) // 2]), end


def _run(launch: Launch, phase: Phase, stop: int, end: int) -> Trace:
    trace = launch(phase, stop, end)
    if code := trace.exit_code:
        how = f"was killed by a signal ({signal.strsignal(-code)})" if code < 0 else f"failed with exit code {code}"
        when = f", after step {trace.steps[-1]}" if trace.steps else ""
        raise _Failed(f"The script {how} in the {phase} run{when}.", trace)
    if not trace.tracks:
        raise _Failed(f"The script ended without making a relight.Checkpointer, in the {phase} run.", trace)
    return trace


def _compare(launch: Launch, unbroken: Trace, stop: int, end: int, ignore: Sequence[str]) -> Verdict:
    stopped = _run(launch, Phase.STOPPED, stop, end)
    if verdict := _unrepeatable(unbroken, stopped, stop, end, ignore):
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
            "in a new run it gives step 0. If a flag turns it on, add that flag to the command.",
            resumed,
        )
    verdict = _judge(unbroken, stopped, resumed, stop, end, ignore)
    if verdict.result == "loses-state" and verdict.partings[0].step > min(resumed.steps, default=0) > stop:
        # They agreed for a while, so this may be chance that only sets in after the stop.
        return _unrepeatable(unbroken, _run(launch, Phase.UNBROKEN, stop, end), stop, end, ignore) or verdict
    return verdict


def _unrepeatable(a: Trace, b: Trace, stop: int, end: int, ignore: Sequence[str]) -> Verdict | None:
    if not (parted := partings(a, b, ignore, unseeded(a, b))):
        return None
    summary = (
        f"The script is not repeatable: two fresh runs differ at step {parted[0].step}, with no resume in either. "
        "Until they agree, a resume can't be judged."
    )
    return Verdict("not-repeatable", summary, stop, end, parted, causes.of_unrepeatable(a, b, stop, ignore))


def _judge(unbroken: Trace, stopped: Trace, resumed: Trace, stop: int, end: int, ignore: Sequence[str]) -> Verdict:
    loose, seen = unseeded(unbroken, stopped), resumed.steps
    following = next(step for step in unbroken.steps if step > stop)
    if seen and seen[0] < stop:
        summary = f"The resume is not exact: stopped at step {stop}, the script goes on with step {seen[0]}."
        lead = f"It loses its count of steps, and should be at {following}. Start from resume().step."
        return Verdict("loses-state", summary, stop, end, [Divergence("step", following, [], [])], [lead])
    if parted := partings(unbroken, resumed, ignore, loose):
        summary = (
            f"The resume is not exact: the script loses state. Stopped at step {stop} and resumed, it parts from the "
            f"unbroken run at step {parted[0].step}."
        )
        leads = causes.of_lost_state(unbroken, stopped, resumed, stop, loose, ignore)
        return Verdict("loses-state", summary, stop, end, parted, leads)
    if end not in seen:
        how = f"its last was {seen[-1]}" if seen else "it took none"
        raise _Failed(
            f"The resumed run ended early or passed over step {end}, unlike the unbroken one: {how}.", resumed
        )
    summary = f"The resume is exact: stopped at step {stop} and resumed, the run equals the unbroken one to step {end}."
    warnings = causes.of_later_trouble(unbroken, stopped, resumed, stop)
    warnings += dict.fromkeys(
        f"The folder's name changes from run to run ({track.opened.directory}), so a real restart would not find it."
        for owner, track in resumed.tracks.items()
        if owner in stopped.tracks and stopped.tracks[owner].opened.directory != track.opened.directory
    )
    return Verdict("exact", summary, stop, end, warnings=warnings)
