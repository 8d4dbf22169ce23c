"""`relight diff`: measures how the paired values of two checkpoints differ, and prints that."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from relight._api import checkpoint
from relight._cli import terminal, units
from relight._cli.leaves import describe
from relight._cli.numbers import Distance, distances
from relight._cli.pairs import LABELS, Change, Pair, is_recorded, pair_trees, pair_up
from relight._cli.patterns import matches
from relight._cli.terminal import Cell, Exit, Styled
from relight._source.source import Source


class _Mark(NamedTuple):
    sign: str
    colour: str


_MARKS: dict[Change, _Mark] = {
    "added": _Mark("+", "green"),
    "removed": _Mark("-", "red"),
    "changed": _Mark("~", "yellow"),
}


def run(first: str, second: str, pattern: str | None, with_generators: bool, as_json: bool) -> Exit:
    a = checkpoint.open_source(first)
    b = checkpoint.open_source(second)
    pairs = pair_up(a, b, with_generators)
    if pattern is not None:
        pairs = [pair for pair in pairs if matches(pattern, pair.path)]
        if not pairs:
            raise ValueError(f"Nothing in either checkpoint matches {pattern!r}.")
    _measure(a, b, pairs)

    changes = {change: [pair for pair in pairs if pair.change == change] for change in _MARKS}
    same = len(pairs) - sum(map(len, changes.values()))
    is_equal = same == len(pairs)
    notes = list(_label_differences(a, b))
    if as_json:
        lists: dict[str, Any] = {change: [_as_json(pair) for pair in found] for change, found in changes.items()}
        terminal.print_json({"a": a.path, "b": b.path, "equal": is_equal, **lists, "same": same, "notes": notes})
    else:
        terminal.table(list(_rows(pairs, a, b)))
        for note in notes:
            terminal.say(note, "dim", bullet="note: ")
        terminal.say(_summary(changes, same), "bold")
    return Exit.FINE if is_equal else Exit.FOUND


def _measure(a: Source, b: Source, pairs: list[Pair]) -> None:
    """Reads the tensors that can be compared, and sets the distance of their pairs."""
    # Keyed by identity, so that tied weights are read only once.
    tensors = {}
    for pair in pairs:
        if pair.a and pair.b and pair.is_measurable:
            tensors[id(pair.a.value), id(pair.b.value)] = (pair.a.value, pair.b.value)
    size = sum(left.nbytes + right.nbytes for left, right in tensors.values())
    with terminal.reading("Comparing", size):
        found = dict(zip(tensors, distances(a, b, list(tensors.values())), strict=True))
    for pair in pairs:
        if pair.a and pair.b:
            pair.distance = found.get((id(pair.a.value), id(pair.b.value)))


def _label_differences(a: Source, b: Source) -> Iterator[str]:
    """Yields a line for each difference in the step, the metrics and the like.

    Many formats can't record these, so they are only noted, and don't make two checkpoints unequal.
    """
    for name in LABELS:
        left = getattr(a, name)
        right = getattr(b, name)
        if is_recorded(left) and is_recorded(right):
            for pair in pair_trees({name: left}, {name: right}):
                if pair.change:
                    yield f"{pair.path}: {_sides(pair)}"


def _as_json(pair: Pair) -> dict[str, Any]:
    entry: dict[str, Any] = {"path": pair.path}
    for side, leaf in (("a", pair.a), ("b", pair.b)):
        if leaf:
            entry[side] = describe(leaf.value) if leaf.is_tensor else leaf.value
    if pair.distance:
        entry |= dataclasses.asdict(pair.distance)
    return entry


def _summary(changes: dict[Change, list[Pair]], same: int) -> str:
    counts = [f"{len(pairs):,} {change}" for change, pairs in changes.items() if pairs]
    if not counts:
        return f"No difference in {units.counted(same, 'value')}."
    return f"{', '.join(counts)}, {same:,} the same."


def _rows(pairs: list[Pair], a: Source, b: Source) -> Iterator[list[Cell]]:
    """Yields a row for each change, but only one for a whole component that one side lacks."""
    one_sided = set(a.components) ^ set(b.components)
    for name, group in itertools.groupby(pairs, key=lambda pair: pair.component):
        members = list(group)
        rows = []
        for pair in members:
            change = pair.change
            if change:
                rows.append([_marked(pair.path, change), _details(pair)])
        if name in one_sided and name not in LABELS and len(rows) > 1:
            title = _marked(name, "added" if members[0].b else "removed")
            yield [title, f"the component, with {units.counted(len(rows), 'value')}"]
        else:
            yield from rows


def _marked(path: str, change: Change) -> Cell:
    mark = _MARKS[change]
    return Styled(f"{mark.sign} {path}", mark.colour)


def _details(pair: Pair) -> str:
    if pair.distance is None:
        return _sides(pair)
    assert pair.a and pair.b
    if pair.a.value.dtype != pair.b.value.dtype:
        return f"{_sides(pair)}, {_describe_distance(pair.distance)}"
    return _describe_distance(pair.distance)


def _describe_distance(distance: Distance) -> str:
    count = f"{distance.differing:,} of {distance.elements:,} differ"
    figures = {"max": distance.max_abs, "relative": distance.relative}
    known = " ".join(f"{name}={value:.3g}" for name, value in figures.items() if value is not None)
    if distance.differing and known:
        return f"{count}, {known}"
    return count


def _sides(pair: Pair) -> str:
    return " -> ".join(describe(leaf.value) for leaf in (pair.a, pair.b) if leaf)
