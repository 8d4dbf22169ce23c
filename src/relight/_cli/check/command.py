"""Runs a check in a temporary folder, and prints its verdict."""

import dataclasses
import shutil
import tempfile
from collections.abc import Sequence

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

        def once(phase: Phase, stop: int, end: int) -> Trace:
            plan = Instructions(phase, folder, stop, end)
            with terminal.counting(f"{phase.capitalize()} run", stop if phase is Phase.STOPPED else end) as move_to:
                trace = launch(command, plan, lambda trace: move_to(max(trace.steps, default=0)))
            if phase is Phase.UNBROKEN:
                shutil.rmtree(plan.checkpoints, ignore_errors=True)
            return trace

        verdict = check(once, at, steps, ignore)
    if as_json:
        step = verdict.partings[0].step if verdict.partings else None
        components = [parting.component for parting in verdict.partings if parting.step == step]
        headline = {"exact": verdict.result == "exact", "step": step, "components": components}
        terminal.print_json(headline | dataclasses.asdict(verdict))
    elif verdict.result == "failed":
        _show_failure(verdict)
    else:
        _show(verdict)
    return _EXITS.get(verdict.result, Exit.FOUND)


def _show_failure(verdict: Verdict) -> None:
    # A progress bar redraws its line, of which only the last state is worth showing.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in verdict.output.rstrip().split("\n")]
    # A launcher's own report comes after the traceback that says what went wrong.
    first_error = next((n for n, line in enumerate(lines) if "Traceback (most recent call last)" in line), len(lines))
    start = max(0, min(first_error, len(lines) - _TAIL_LINES))
    if any(lines):
        terminal.quote("The script's last output:", lines[start:])
    terminal.complain("error", verdict.summary)


def _show(verdict: Verdict) -> None:
    terminal.say(verdict.summary, "green" if verdict.result == "exact" else "red")
    if partings := [parting for parting in verdict.partings if parting.paths]:
        terminal.say()
        rows: list[list[Cell]] = [[Styled(p.component, "bold"), f"step {p.step}", _where(p)] for p in partings]
        terminal.table(rows, header=["component", "from", "first in"])
    later = "No difference so far, but this may matter in a real run:"
    for title, lines in (("Likely causes:", verdict.causes), (later, verdict.warnings)):
        if lines:
            terminal.say()
            terminal.say(title, "yellow")
            for line in lines:
                terminal.say(line, bullet="  - ")


def _where(parting: Divergence) -> str:
    names = [path.partition("/")[2] or path for path in parting.paths]
    more = f" and {len(names) - 2} more" if len(names) > 2 else ""
    ranks = f" (rank {', '.join(map(str, parting.ranks))})" if any(parting.ranks) else ""
    return ", ".join(names[:2]) + more + ranks
