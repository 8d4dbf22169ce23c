"""`relight inspect`."""

import dataclasses
import datetime
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from relight._api import checkpoint
from relight._base.tree import Node
from relight._cli import terminal, units
from relight._cli.leaves import Leaf, describe, leaves_of, trees_of
from relight._cli.numbers import Stats, stats_of
from relight._cli.patterns import matches
from relight._cli.terminal import Cell, Exit, Styled
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._torch import dtypes


@dataclasses.dataclass
class InspectedValue:
    leaf: Leaf
    tied_to: str | None = None  # the first name of the same tensor
    stats: Stats | None = None

    @property
    def size(self) -> int:
        return self.leaf.value.nbytes if self.leaf.is_tensor and not self.tied_to else 0

    @property
    def sharding(self) -> tuple[int, list[int]]:
        """How many shards it was saved in, and along which dimensions."""
        tensor = self.leaf.value
        boxes = set(tensor.boxes()) if isinstance(tensor, StoredTensor) else set()
        return max(len(boxes), 1), [d for d in range(len(tensor.shape)) if len({box.offset[d] for box in boxes}) > 1]


def entries_of(trees: Mapping[str, Any], pattern: str | None) -> list[InspectedValue]:
    entries: list[InspectedValue] = []
    names: dict[int, str] = {}
    for name, tree in trees.items():
        for leaf in leaves_of(tree, (name,)):
            if pattern is None or matches(pattern, leaf.path):
                entries.append(InspectedValue(leaf, names.get(id(leaf.value))))
                if leaf.is_tensor:
                    names.setdefault(id(leaf.value), leaf.path)
    return entries


def add_stats(source: Source, entries: Sequence[InspectedValue]) -> None:
    tensors = {id(entry.leaf.value): entry.leaf.value for entry in entries if entry.leaf.is_tensor}
    found = dict(zip(tensors, stats_of(source, list(tensors.values())), strict=True))
    for entry in entries:
        entry.stats = found.get(id(entry.leaf.value))


def run(path: str, pattern: str | None, with_stats: bool, rank: int | None, as_json: bool) -> Exit:
    source = checkpoint.source_of(checkpoint.find(path))
    if rank is not None and rank >= (source.world_size or 1):
        raise ValueError(f"{source.path} has no rank {rank}: {units.counted(source.world_size or 1, 'rank')} saved it.")
    trees = trees_of(source, rank)
    entries = entries_of(trees, pattern)
    if pattern is not None and not entries:
        raise ValueError(f"Nothing in {source.path} matches {pattern!r}. Its components are {', '.join(trees)}.")
    if with_stats:
        with terminal.reading("Reading", sum(entry.size for entry in entries)):
            add_stats(source, entries)
    if as_json:
        terminal.print_json(_as_json(source, entries, with_stats))
        return Exit.FINE
    terminal.say(source.path, "bold")
    terminal.table([[Styled(title, "dim"), text] for title, text in _facts(source, entries) if text])
    for name, tree in trees.items():
        if own := [entry for entry in entries if entry.leaf.keys[0] == name]:
            _show_component(name, tree, own)
    if pattern is None:
        _show_labels(source)
    return Exit.FINE


def _as_json(source: Source, entries: Sequence[InspectedValue], with_stats: bool) -> dict[str, Any]:
    facts = ("path", "format", "step", "epoch", "partial", "world_size", "metrics", "config", "history", "components")
    tensors = [
        {
            "path": entry.leaf.path,
            "dtype": dtypes.NAMES[entry.leaf.value.dtype],
            "shape": list(entry.leaf.value.shape),
            "size": entry.leaf.value.nbytes,
            **dict(zip(("shards", "sharded_dimensions"), entry.sharding, strict=True)),
            "per_rank": entry.leaf.per_rank,
            "tied_to": entry.tied_to,
            **({"stats": entry.stats and dataclasses.asdict(entry.stats)} if with_stats else {}),
        }
        for entry in entries
        if entry.leaf.is_tensor
    ]
    return {fact: getattr(source, fact) for fact in facts} | {
        "checksums": source.checksums,
        "classes": list(source.classes),
        "size": sum(entry.size for entry in entries),
        "tensors": tensors,
        "values": {entry.leaf.path: entry.leaf.value for entry in entries if not entry.leaf.is_tensor},
    }


def _facts(source: Source, entries: Sequence[InspectedValue]) -> Iterator[tuple[str, str]]:
    yield "format", source.format + (", partial" if source.partial else "")
    for title, count in (("step", source.step), ("epoch", source.epoch), ("ranks", source.world_size)):
        yield title, "" if count is None else str(count)
    yield "metrics", " ".join(f"{name}={units.number(value)}" for name, value in source.metrics.items())
    yield "holds", _totals(entries)
    faulty = [entry for entry in entries if entry.stats and (entry.stats.nan or entry.stats.inf)]
    yield "not finite", f"{units.counted(len(faulty), 'tensor')}, first {faulty[0].leaf.path}" if faulty else ""


def _totals(entries: Sequence[InspectedValue]) -> str:
    tensors = [entry.leaf.value for entry in entries if entry.leaf.is_tensor and not entry.tied_to]
    elements = units.counted(sum(math.prod(tensor.shape) for tensor in tensors), "element")
    size = units.size(sum(tensor.nbytes for tensor in tensors))
    return f"{units.counted(len(tensors), 'tensor')}, {elements}, {size}" if tensors else ""


def _show_component(name: str, tree: Any, entries: Sequence[InspectedValue]) -> None:
    terminal.say()
    if [entry.leaf.keys for entry in entries] == [(name,)]:
        terminal.table([[Styled(name, "bold"), *_cells(entries[0])]])
        return
    about = "; ".join(filter(None, (tree.name if isinstance(tree, Node) else "", _totals(entries))))
    terminal.say(f"{name} ({about})" if about else name, "bold")
    terminal.table(list(_rows(entries)), right=(3,))


def _rows(entries: Sequence[InspectedValue]) -> Iterator[list[Cell]]:
    """A tree, drawn by indentation."""
    above: list[str] = []
    for entry in entries:
        *parents, last = [Leaf((key,), None).path for key in entry.leaf.keys[1:]] or [""]
        for depth, parent in enumerate(parents):
            if parents[: depth + 1] != above[: depth + 1]:
                yield ["  " * (depth + 1) + parent]
        above = parents
        yield ["  " * (len(parents) + 1) + last, *_cells(entry)]


def _cells(entry: InspectedValue) -> list[Cell]:
    value, notes = entry.leaf.value, ["differs by rank"] if entry.leaf.per_rank else []
    if not entry.leaf.is_tensor:
        return [Styled(describe(value) + "".join(f" ({note})" for note in notes), "cyan")]
    shards, dimensions = entry.sharding
    if shards > 1:
        notes.append(f"{shards} shards on dim {', '.join(map(str, dimensions))}")
    if entry.tied_to:
        notes.append(f"tied to {entry.tied_to}")
    counts = {"NaN": entry.stats.nan, "inf": entry.stats.inf} if entry.stats else {}
    notes += [f"{count:,} {kind}" for kind, count in counts.items() if count]
    if entry.stats and entry.stats.min is not None:
        figures = {name: units.number(getattr(entry.stats, name)) for name in ("min", "max", "mean", "norm")}
        alone = math.prod(value.shape) == 1
        notes.append(f"= {figures['min']}" if alone else " ".join(map("=".join, figures.items())))
    remarks = Styled("; ".join(notes), "red" if any(counts.values()) else "dim")
    return [dtypes.NAMES[value.dtype], str(list(value.shape)), units.size(value.nbytes), remarks]


def _show_labels(source: Source) -> None:
    if source.config is not None:
        _show_component("config", None, entries_of({"config": source.config}, None))
    for title, lines in (("history", list(map(_start, source.history))), ("classes in its pickles", source.classes)):
        if lines:
            terminal.say()
            terminal.say(title, "bold")
            for line in lines:
                terminal.say(line, bullet="  ")


def _start(entry: Mapping[str, Any]) -> str:
    """One start of the run. Other tools' entries have keys of their own."""
    parts = []
    for key, value in entry.items():
        if key == "time" and isinstance(value, float) and 0 <= value < 1e11:
            parts.append(f"{datetime.datetime.fromtimestamp(value):%Y-%m-%d %H:%M}")
        elif isinstance(value, Mapping):
            parts += [f"{name} {item if isinstance(item, str) else describe(item)}" for name, item in value.items()]
        else:
            parts.append(f"{str(key).replace('_', ' ')} {value if isinstance(value, str) else describe(value)}")
    return ", ".join(parts)
