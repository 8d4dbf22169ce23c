"""`relight diff`."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from relight._api import checkpoint
from relight._base.tree import Node
from relight._cli import terminal, units
from relight._cli.leaves import Keys, Leaf, canonical, describe, leaves_of, trees_of
from relight._cli.numbers import Distance, distances
from relight._cli.patterns import matches
from relight._cli.terminal import Cell, Exit, Styled
from relight._foreign.component_names import is_optimizer_state
from relight._source.metadata import GENERATORS
from relight._source.source import Source
from relight._state.values import STATEFUL

_LABELS = ("step", "epoch", "world_size", "metrics", "config")
_MARKS = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}


@dataclasses.dataclass
class Pair:
    """What each side has at one path."""

    path: str
    a: Leaf | None
    b: Leaf | None
    distance: Distance | None = None

    @property
    def leaf(self) -> Leaf:
        leaf = self.a or self.b
        assert leaf
        return leaf

    @property
    def is_measurable(self) -> bool:
        a, b = self.a, self.b
        return bool(a and b and a.is_tensor and b.is_tensor and tuple(a.value.shape) == tuple(b.value.shape))

    @property
    def change(self) -> Literal["added", "removed", "changed"] | None:
        if not (self.a and self.b):
            return "added" if self.b else "removed"
        a, b = self.a.value, self.b.value
        if self.distance:
            return "changed" if self.distance.differing or a.dtype != b.dtype else None
        return "changed" if self.a.is_tensor or self.b.is_tensor or canonical(a) != canonical(b) else None


def pair_up(a: Source, b: Source, with_generators: bool) -> list[Pair]:
    pairs = _pairs(_trees(a, b, None), _trees(b, a, None))
    size = a.world_size or 1
    ranks = range(size if size == b.world_size else 1)
    own = {pair.path for pair in pairs if any(leaf and leaf.per_rank for leaf in (pair.a, pair.b))}
    for rank in ranks[1:] if own else ():
        # Another rank's list or dict may be longer, so whatever the first rank lacks is that rank's own too.
        shared = {pair.path for pair in pairs} - own
        found = _pairs(_trees(a, b, rank), _trees(b, a, rank))
        pairs += [_on_rank(pair, rank) for pair in found if pair.path not in shared]
    for rank in ranks if with_generators else ():
        states = [{GENERATORS: state} if (state := source.generators(rank)) else {} for source in (a, b)]
        pairs += [_on_rank(pair, rank) for pair in _pairs(*states)]
    return pairs


def _trees(source: Source, other: Source, rank: int | None) -> dict[str, Any]:
    """A hand-written file has its step and the like among its components, where ours has them beside."""
    trees = trees_of(source, rank)
    labels = {name: getattr(source, name) for name in _LABELS if name in other.components and name not in trees}
    return trees | {name: value for name, value in labels.items() if _is_given(value)}


def _is_given(label: Any) -> bool:
    return bool(label) if isinstance(label, Mapping) else label is not None


def _on_rank(pair: Pair, rank: int) -> Pair:
    return dataclasses.replace(pair, path=f"{pair.path} (rank {rank})") if rank else pair


def _pairs(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Pair]:
    pairs = []
    for name in {**a, **b}:
        trees = _aligned(a[name], b[name]) if name in a and name in b else (a.get(name), b.get(name))
        left, right = (_by_keys(tree, name) if name in side else {} for tree, side in zip(trees, (a, b), strict=True))
        pairs += [Pair(leaf.path, left.get(keys), right.get(keys)) for keys, leaf in (left | right).items()]
    return pairs


def _by_keys(tree: Any, name: str) -> dict[Keys, Leaf]:
    return {tuple(map(canonical, leaf.keys)): leaf for leaf in leaves_of(tree, (name,))}


def _aligned(a: Any, b: Any) -> tuple[Any, Any]:
    """The two trees, in which an optimizer that knows its parameters by position takes the other side's names."""
    x, y = (tree.state if isinstance(tree, Node) and tree.kind in STATEFUL else tree for tree in (a, b))
    if (left := _parameters(x)) is not None and (right := _parameters(y)) is not None:
        if list(map(len, left)) != list(map(len, right)):
            return a, b
        both = list(zip(*([key for group in side for key in group] for side in (left, right)), strict=True))
        return _renamed(x, {p: q for p, q in both if type(p) is int}), _renamed(
            y, {q: p for p, q in both if type(q) is int and type(p) is not int}
        )
    if type(x) is type(y) is dict:
        aligned = {key: _aligned(x[key], y[key]) for key in x if key in y}
        return x | {key: pair[0] for key, pair in aligned.items()}, y | {key: pair[1] for key, pair in aligned.items()}
    if type(x) in (list, tuple) and type(y) in (list, tuple):
        items = list(map(_aligned, x, y))
        return [*(p for p, _ in items), *x[len(items) :]], [*(q for _, q in items), *y[len(items) :]]
    return a, b


def _parameters(state: Any) -> list[list[str | int]] | None:
    if not is_optimizer_state(state):
        return None
    groups: list[Any] = [group.get("params") if isinstance(group, dict) else None for group in state["param_groups"]]
    is_usual = all(isinstance(keys, list) and all(type(key) in (str, int) for key in keys) for keys in groups)
    return groups if is_usual else None


def _renamed(state: dict[str, Any], names: Mapping[Any, Any]) -> dict[str, Any]:
    groups = [group | {"params": [names.get(key, key) for key in group["params"]]} for group in state["param_groups"]]
    by_name = {names.get(key, key): own for key, own in state.get("state", {}).items()}
    return state | {"state": by_name, "param_groups": groups}


def measure(a: Source, b: Source, pairs: list[Pair]) -> None:
    tensors = {(id(p.a.value), id(p.b.value)): (p.a.value, p.b.value) for p in pairs if p.a and p.b and p.is_measurable}
    with terminal.reading("Comparing", sum(x.nbytes + y.nbytes for x, y in tensors.values())):
        found = dict(zip(tensors, distances(a, b, list(tensors.values())), strict=True))
    for pair in pairs:
        if pair.a and pair.b:
            pair.distance = found.get((id(pair.a.value), id(pair.b.value)))


def label_differences(a: Source, b: Source) -> Iterator[str]:
    """What is said about the state. Many formats can't say it, so it is noted and not counted."""
    for label in _LABELS:
        x, y = getattr(a, label), getattr(b, label)
        if _is_given(x) and _is_given(y):
            yield from (f"{pair.path}: {_sides(pair)}" for pair in _pairs({label: x}, {label: y}) if pair.change)


def run(first: str, second: str, pattern: str | None, with_generators: bool, as_json: bool) -> Exit:
    a, b = (checkpoint.source_of(checkpoint.find(path)) for path in (first, second))
    pairs = [pair for pair in pair_up(a, b, with_generators) if pattern is None or matches(pattern, pair.path)]
    if pattern is not None and not pairs:
        raise ValueError(f"Nothing in either checkpoint matches {pattern!r}.")
    measure(a, b, pairs)
    changes = {change: [pair for pair in pairs if pair.change == change] for change in _MARKS}
    same = len(pairs) - sum(map(len, changes.values()))
    notes = list(label_differences(a, b))
    if as_json:
        lists = {change: [_as_json(pair) for pair in found] for change, found in changes.items()}
        terminal.print_json(
            {"a": a.path, "b": b.path, "equal": same == len(pairs), **lists, "same": same, "notes": notes}
        )
    else:
        terminal.table(list(_rows(pairs, a, b)))
        for note in notes:
            terminal.say(note, "dim", bullet="note: ")
        counts = ", ".join(f"{len(found):,} {change}" for change, found in changes.items() if found)
        summary = f"{counts}, {same:,} the same." if counts else f"No difference in {units.counted(same, 'value')}."
        terminal.say(summary, "bold")
    return Exit.FINE if same == len(pairs) else Exit.FOUND


def _as_json(pair: Pair) -> dict[str, Any]:
    sides = {
        side: describe(leaf.value) if leaf.is_tensor else leaf.value
        for side, leaf in (("a", pair.a), ("b", pair.b))
        if leaf
    }
    return {"path": pair.path, **sides, **(dataclasses.asdict(pair.distance) if pair.distance else {})}


def _rows(pairs: list[Pair], a: Source, b: Source) -> Iterator[list[Cell]]:
    """A component that only one side has takes one row."""
    one_sided = set(a.components) ^ set(b.components)
    for name, group in itertools.groupby(pairs, key=lambda pair: pair.leaf.keys[0]):
        own = list(group)
        rows = [_row(pair, change) for pair in own if (change := pair.change)]
        if name in one_sided and name not in _LABELS and len(rows) > 1:
            mark, colour = _MARKS["added" if own[0].b else "removed"]
            rows = [[Styled(f"{mark} {name}", colour), f"the component, with {units.counted(len(rows), 'value')}"]]
        yield from rows


def _row(pair: Pair, change: str) -> list[Cell]:
    mark, colour = _MARKS[change]
    parts, distance = [], pair.distance
    if not (distance and pair.a and pair.b and pair.a.value.dtype == pair.b.value.dtype):
        parts.append(_sides(pair))
    if distance:
        parts.append(f"{distance.differing:,} of {distance.elements:,} differ")
        figures = {"max": distance.max_abs, "relative": distance.relative} if distance.differing else {}
        parts.append(" ".join(f"{name}={value:.3g}" for name, value in figures.items() if value is not None))
    return [Styled(f"{mark} {pair.path}", colour), ", ".join(filter(None, parts))]


def _sides(pair: Pair) -> str:
    return " -> ".join(describe(leaf.value) for leaf in (pair.a, pair.b) if leaf)
