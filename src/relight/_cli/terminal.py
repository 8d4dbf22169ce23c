"""All that the commands print goes through here, so that no name from a checkpoint reaches a terminal as an escape."""

import contextlib
import enum
import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TextIO

import typer
from rich.cells import cell_len

from relight._base import progress

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

_GAP = "  "  # between the columns of a table
_MAX_JSON_DEPTH = 40


class Exit(enum.IntEnum):
    """The exit codes that every command shares."""

    FINE = 0
    FOUND = 1  # damage, or a difference
    UNUSABLE = 2  # wrong usage, or a path that can't be read


class Styled(NamedTuple):
    """Text with the style that it gets on a terminal."""

    text: str
    style: str = ""  # "bold", "dim" or a colour


Cell = str | Styled


def safe(text: str) -> str:
    """Replaces each unprintable character with its Python escape, so that it can't control the terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(text: str = "", style: str = "", bullet: str = "", stream: TextIO | None = None) -> None:
    """Prints a paragraph after `bullet`. It is wrapped and styled only on a terminal."""
    stream = stream or sys.stdout
    for line in _wrap(safe(text), _width(stream), bullet, " " * len(bullet)):
        print(_paint(line, style, stream), file=stream)


def complain(kind: str, message: str) -> None:
    """Prints an "error" or a "warning" to stderr.

    Every line but the first is indented, so that a name with a line break in it can't pass for another message.
    """
    first, *rest = message.split("\n")
    say(f"{kind}: {first}", "red" if kind == "error" else "yellow", stream=sys.stderr)
    for line in rest:
        say(line.lstrip(" "), bullet="  ", stream=sys.stderr)


def quote(title: str, lines: Sequence[str]) -> None:
    """Prints another program's output to stderr, with a bar before each line."""
    say(title, "bold", stream=sys.stderr)
    for line in lines:
        print(_paint("| ", "dim", sys.stderr) + safe(line.expandtabs()), file=sys.stderr)


def table(rows: Sequence[Sequence[Cell]], header: Sequence[str] = (), right: Collection[int] = ()) -> None:
    """Prints rows in columns, of which those numbered in `right` are aligned to the right.

    Nothing is ever cut. On a narrow terminal, a long first or last cell gets lines of its own. This doesn't use
    rich's table, which takes longer over a thousand rows than all the rest of `ls`.
    """
    if header:
        rows = [[Styled(title, "dim") for title in header], *rows]
    cells = [[_cell(cell) for cell in row] for row in rows]
    # A row's last cell may run over the columns that the row leaves empty.
    for row in cells:
        while len(row) > 1 and not row[-1].text:
            row.pop()
    limit = _width(sys.stdout)
    widths = _column_widths(cells, right, limit)
    for row in cells:
        print(_lay_out(row, widths, right, limit))


def _column_widths(rows: Sequence[Sequence[Styled]], right: Collection[int], limit: int | None) -> list[int]:
    widths = [0] * max(map(len, rows), default=0)
    for row in rows:
        for column, cell in enumerate(row):
            may_run_over = column == len(row) - 1 and column not in right
            if not may_run_over:
                widths[column] = max(widths[column], cell_len(cell.text))
    if limit and widths:
        # The first column may take what the others leave, but between a quarter and a half of the terminal.
        left_over = limit - sum(width + len(_GAP) for width in widths[1:])
        allowed = max(limit // 4, min(limit // 2, left_over))
        widths[0] = min(widths[0], allowed)
    return widths


def _lay_out(row: Sequence[Styled], widths: Sequence[int], right: Collection[int], limit: int | None) -> str:
    """Returns a row's text, which has several lines if the row doesn't fit into `limit` characters."""
    output = ""
    cursor = 0  # the position in the current line
    for column, (text, style) in enumerate(row):
        size = cell_len(text)
        start = sum(widths[:column]) + len(_GAP) * column
        if column in right:
            start += widths[column] - size
        pieces = [text] if text else []
        may_wrap = column > 0 and column == len(row) - 1
        if may_wrap and limit and start + size > limit:
            if limit - start < limit // 3:  # There is too little room beside the other cells, so it goes below them.
                indentation = len(row[0].text) - len(row[0].text.lstrip())
                start = indentation + 4
            pieces = _wrap(text, limit - start)
        for piece in pieces:
            if cursor and cursor >= start:
                output += "\n"
                cursor = 0
            output += " " * (start - cursor) + _paint(piece, style, sys.stdout)
            cursor = start + cell_len(piece)
    return output


def print_json(value: object) -> None:
    print(json.dumps(_jsonable(value), indent=2))


def _jsonable(value: object, depth: int = 0) -> object:
    """Turns whatever JSON has no form for into strings. That includes NaN, infinity and huge integers."""
    if isinstance(value, Mapping | list | tuple) and depth > _MAX_JSON_DEPTH:
        return "..."
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item, depth + 1) for item in value]
    if isinstance(value, int) and value.bit_length() > 1024:
        return hex(value)
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    return str(value)


@contextlib.contextmanager
def reading(description: str, total: int | None) -> Iterator[None]:
    """Shows a progress bar of the bytes that the library reads inside the block."""
    from rich.progress import DownloadColumn, TransferSpeedColumn

    with _bar(DownloadColumn(), TransferSpeedColumn()) as bar:
        task = bar.add_task(description, total=total)
        with progress.listening(lambda count: bar.advance(task, count)):
            yield


@contextlib.contextmanager
def counting(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar inside the block, and yields the function that sets how far it has come."""
    from rich.progress import MofNCompleteColumn, TimeElapsedColumn

    with _bar(MofNCompleteColumn(), TimeElapsedColumn()) as bar:
        task = bar.add_task(description, total=total)
        yield lambda count: bar.update(task, completed=count)


@contextlib.contextmanager
def _bar(*columns: "ProgressColumn") -> Iterator["Progress"]:
    """Yields a progress bar, which is drawn only if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    title = TextColumn("{task.description}", markup=False)
    bar = Progress(title, BarColumn(), *columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    with bar if _is_terminal(sys.stderr) else contextlib.nullcontext():
        yield bar


def _cell(cell: Cell) -> Styled:
    return Styled(safe(cell)) if isinstance(cell, str) else Styled(safe(cell.text), cell.style)


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _width(stream: TextIO) -> int | None:
    """Returns the width to wrap at, or None for a pipe or a file, whose lines stay whole."""
    return max(shutil.get_terminal_size().columns, 20) if stream.isatty() else None


def _wrap(text: str, width: int | None, first: str = "", later: str = "") -> list[str]:
    """Wraps text at spaces only, so that paths can be copied. `first` and `later` go before the lines."""
    if width is None or not text:
        return [first + text]
    return textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )


def _paint(text: str, style: str, stream: TextIO) -> str:
    if not style or os.environ.get("NO_COLOR") or not _is_terminal(stream):
        return text
    if style == "bold":
        return typer.style(text, bold=True)
    if style == "dim":
        return typer.style(text, dim=True)
    return typer.style(text, fg=style)
