"""`relight ls`: prints a table of the checkpoints at a path."""

import time
from typing import Any

from relight._cli import terminal, units
from relight._cli.listing import Listed
from relight._cli.memory_listing import with_snapshots
from relight._cli.terminal import Cell, Exit, Styled
from relight._native import schema


def run(path: str, as_json: bool) -> Exit:
    listed = with_snapshots(path)
    if as_json:
        terminal.print_json([_as_json(item) for item in listed])
    elif listed:
        _show(listed)
    else:
        terminal.say(f"{path} holds no checkpoint yet.")
    return Exit.FOUND if any(item.problem for item in listed) else Exit.FINE


def _as_json(item: Listed) -> dict[str, Any]:
    return {key: value for key, value in vars(item).items() if key != "found"} | {"corrupt": bool(item.problem)}


def _show(listed: list[Listed]) -> None:
    now = time.time()
    rows = [_row(item, now) for item in listed]
    has_metrics = any(item.metrics for item in listed)
    header = ["name", "step", "age", "size", "", "metrics" if has_metrics else ""]
    names_repeat_steps = all(item.step is not None and schema.step_of(_name(item)) == item.step for item in listed)
    if names_repeat_steps:
        terminal.table([row[1:] for row in rows], header[1:], right=(0, 1, 2))
    else:
        terminal.table(rows, header, right=(1, 2, 3))
    for folder in dict.fromkeys(item.path.rpartition("/")[0] for item in listed if item.in_memory):
        steps = ", ".join(str(item.step) for item in listed if item.path.startswith(f"{folder}/"))
        terminal.say(f"To keep what is in memory (steps {steps}), run: relight convert {folder} DESTINATION")
    for item in listed:
        if item.problem:
            terminal.complain("warning", item.problem)


def _row(item: Listed, now: float) -> list[Cell]:
    return [
        _name(item),
        "-" if item.step is None else str(item.step),
        "-" if item.time is None else units.age(now - item.time),
        "-" if item.size is None else units.size(item.size),
        _marks(item),
        units.figures(item.metrics),
    ]


def _name(item: Listed) -> str:
    return item.path.rstrip("/").rpartition("/")[2]


def _marks(item: Listed) -> Styled:
    marks = {
        "corrupt": item.problem,
        "newest": item.newest,
        "in memory": item.in_memory,
        "partial": item.partial,
        "set aside": item.set_aside,
        "non-finite": item.non_finite,
    }
    text = ", ".join(mark for mark, applies in marks.items() if applies)
    if item.problem or item.non_finite:
        return Styled(text, "red")
    return Styled(text, "green" if item.newest else "yellow")
