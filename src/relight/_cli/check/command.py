"""Runs a check in a temporary folder, and prints its verdict."""

import dataclasses
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

from relight._base.text import shorten
from relight._check.protocol import Instructions, Phase
from relight._cli import terminal
from relight._cli.check.divergence import Divergence
from relight._cli.check.launch import launch
from relight._cli.check.trace import Trace
from relight._cli.check.verdict import Verdict, check
from relight._cli.terminal import Cell, Exit, Styled

_EXITS = {"exact": Exit.FINE, "failed": Exit.UNUSABLE}
_TAIL_LINES = 30


def run(command: Sequence[str], at: int | None, steps: int | None, ignore: Sequence[str], as_json: bool) -> Exit:
    with tempfile.TemporaryDirectory(prefix="relight-check-") as folder:

        def run_script(phase: Phase, stop: int, end: int) -> Trace:
            instructions = Instructions(phase, folder, stop, end)
            last_step = stop if phase is Phase.STOPPED else end
            with terminal.counting(f"{phase.capitalize()} run", last_step) as move_to:
                trace = launch(command, instructions, lambda trace: move_to(max(trace.steps, default=0)))
            if phase is Phase.UNBROKEN:  # A second unbroken run must not resume from the first.
                shutil.rmtree(instructions.checkpoints, ignore_errors=True)
            return trace

        verdict = check(run_script, at, steps, ignore)
    if as_json:
        terminal.print_json(_as_json(verdict))
    elif verdict.result == "failed":
        _show_failure(verdict)
    else:
        _show(verdict)
    return _EXITS.get(verdict.result, Exit.FOUND)


def _as_json(verdict: Verdict) -> dict[str, Any]:
    step = verdict.divergences[0].step if verdict.divergences else None
    return {
        "exact": verdict.result == "exact",
        "step": step,
        "components": [divergence.component for divergence in verdict.divergences if divergence.step == step],
        "result": verdict.result,
        "summary": verdict.summary,
        "stopped_at": verdict.stopped_at,
        "compared_to": verdict.compared_to,
        "partings": [dataclasses.asdict(divergence) for divergence in verdict.divergences],
        "causes": verdict.causes,
        "warnings": verdict.warnings,
        "output": verdict.output,
    }


def _show_failure(verdict: Verdict) -> None:
    # A progress bar redraws its line, of which only the last state is worth showing.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in verdict.output.rstrip().split("\n")]
    # The quote reaches back to the first traceback, which says what went wrong. Later ones may be a launcher's own.
    tracebacks = [index for index, line in enumerate(lines) if "Traceback (most recent call last)" in line]
    start_of_tail = max(0, len(lines) - _TAIL_LINES)
    start = min([start_of_tail, *tracebacks])
    if any(lines):
        terminal.quote("The script's last output:", lines[start:])
    terminal.complain("error", verdict.summary)


def _show(verdict: Verdict) -> None:
    terminal.say(verdict.summary, "green" if verdict.result == "exact" else "red")
    rows = [_row(divergence) for divergence in verdict.divergences if divergence.paths]
    if rows:
        terminal.say()
        terminal.table(rows, header=["component", "from", "first in"])
    _show_list("Likely causes:", verdict.causes)
    _show_list("No difference so far, but this may matter in a real run:", verdict.warnings)


def _show_list(title: str, lines: Sequence[str]) -> None:
    if lines:
        terminal.say()
        terminal.say(title, "yellow")
        for line in lines:
            terminal.say(line, bullet="  - ")


def _row(divergence: Divergence) -> list[Cell]:
    paths_in_component = [path.partition("/")[2] or path for path in divergence.paths]
    where = shorten(paths_in_component, limit=2)
    if any(rank != 0 for rank in divergence.ranks):
        where += f" (rank {', '.join(map(str, divergence.ranks))})"
    return [Styled(divergence.component, "bold"), f"step {divergence.step}", where]
