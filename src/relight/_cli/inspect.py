"""`relight inspect`: prints what one checkpoint holds, as a tree or as JSON."""

import dataclasses
import datetime
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from relight._api import checkpoint
from relight._base.tree import Node
from relight._cli import terminal, units
from relight._cli.leaves import Leaf, describe, key_text, leaves_of, trees_of
from relight._cli.numbers import Stats, stats_of
from relight._cli.patterns import matches
from relight._cli.terminal import Cell, Exit, Styled
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._torch import dtypes

# The attributes of a source that `--json` prints as they are.
_JSON_FIELDS = (
    "path", "format", "step", "epoch", "partial", "world_size", "metrics", "config", "history", "components",
    "checksums",
)  # fmt: skip
_SIZE_COLUMN = 3
_INDENT = "  "
_LATEST_TIME = 1e11  # in seconds since 1970. A larger number is no date, and `datetime` may refuse it.


class Sharding(NamedTuple):
    """How many shards a tensor was saved in, and along which dimensions it was cut."""

    shards: int
    dimensions: list[int]


@dataclasses.dataclass
class InspectedValue:
    """A leaf of the checkpoint, with what `inspect` has found out about it."""

    leaf: Leaf
    tied_to: str | None = None  # the path at which the same tensor first appears
    stats: Stats | None = None

    @property
    def is_counted(self) -> bool:
        """Whether it adds to the totals, which count a tied tensor once."""
        return self.leaf.is_tensor and not self.tied_to

    @property
    def size(self) -> int:
        return self.leaf.value.nbytes if self.is_counted else 0

    @property
    def sharding(self) -> Sharding:
        tensor = self.leaf.value
        boxes = set(tensor.boxes()) if isinstance(tensor, StoredTensor) else set()
        dimensions = []
        for dimension in range(len(tensor.shape)):
            offsets = {box.offset[dimension] for box in boxes}
            if len(offsets) > 1:
                dimensions.append(dimension)
        return Sharding(max(len(boxes), 1), dimensions)


def run(path: str, pattern: str | None, with_stats: bool, rank: int | None, as_json: bool) -> Exit:
    source = checkpoint.open_source(path)
    world_size = source.world_size or 1
    if rank is not None and rank >= world_size:
        raise ValueError(f"{source.path} has no rank {rank}: {units.counted(world_size, 'rank')} saved it.")
    trees = trees_of(source, rank)
    entries = _entries_of(trees, pattern)
    if pattern is not None and not entries:
        raise ValueError(f"Nothing in {source.path} matches {pattern!r}. Its components are {', '.join(trees)}.")
    if with_stats:
        with terminal.reading("Reading", sum(entry.size for entry in entries)):
            _add_stats(source, entries)
    if as_json:
        terminal.print_json(_as_json(source, entries, with_stats))
        return Exit.FINE

    terminal.say(source.path, "bold")
    terminal.table([[Styled(title, "dim"), text] for title, text in _overview(source, entries) if text])
    for name, tree in trees.items():
        members = [entry for entry in entries if entry.leaf.keys[0] == name]
        if members:
            _show_component(name, tree, members)
    if pattern is None:
        _show_labels(source)
    return Exit.FINE


def _entries_of(trees: Mapping[str, Any], pattern: str | None) -> list[InspectedValue]:
    """Lists the leaves that match `pattern`, and notes which of them are the same tensor."""
    entries = []
    first_paths: dict[int, str] = {}  # by the identity of the tensor
    for name, tree in trees.items():
        for leaf in leaves_of(tree, (name,)):
            if pattern is None or matches(pattern, leaf.path):
                entries.append(InspectedValue(leaf, tied_to=first_paths.get(id(leaf.value))))
                if leaf.is_tensor:
                    first_paths.setdefault(id(leaf.value), leaf.path)
    return entries


def _add_stats(source: Source, entries: Sequence[InspectedValue]) -> None:
    """Reads each distinct tensor once, and sets the statistics of its entries."""
    tensors = {id(entry.leaf.value): entry.leaf.value for entry in entries if entry.leaf.is_tensor}
    found = dict(zip(tensors, stats_of(source, list(tensors.values())), strict=True))
    for entry in entries:
        entry.stats = found.get(id(entry.leaf.value))


def _as_json(source: Source, entries: Sequence[InspectedValue], with_stats: bool) -> dict[str, Any]:
    return {field: getattr(source, field) for field in _JSON_FIELDS} | {
        "classes": list(source.classes),
        "files": {name: file.nbytes for name, file in source.side_files().contents.items()},
        "size": sum(entry.size for entry in entries),
        "tensors": [_tensor_as_json(entry, with_stats) for entry in entries if entry.leaf.is_tensor],
        "values": {entry.leaf.path: entry.leaf.value for entry in entries if not entry.leaf.is_tensor},
    }


def _tensor_as_json(entry: InspectedValue, with_stats: bool) -> dict[str, Any]:
    tensor = entry.leaf.value
    sharding = entry.sharding
    fields = {
        "path": entry.leaf.path,
        "dtype": dtypes.NAMES[tensor.dtype],
        "shape": list(tensor.shape),
        "size": tensor.nbytes,
        "shards": sharding.shards,
        "sharded_dimensions": sharding.dimensions,
        "per_rank": entry.leaf.per_rank,
        "tied_to": entry.tied_to,
    }
    if with_stats:
        fields["stats"] = dataclasses.asdict(entry.stats) if entry.stats else None
    return fields


def _overview(source: Source, entries: Sequence[InspectedValue]) -> Iterator[tuple[str, str]]:
    """Yields the title and the text of each line that comes before the components. A text may be empty."""
    yield "format", f"{source.format}, partial" if source.partial else source.format
    for title, count in (("step", source.step), ("epoch", source.epoch), ("ranks", source.world_size)):
        if count is not None:
            yield title, str(count)
    yield "metrics", units.figures(source.metrics)
    yield "holds", _totals(entries)
    faulty = [entry for entry in entries if _not_finite(entry.stats)]
    if faulty:
        yield "not finite", f"{units.counted(len(faulty), 'tensor')}, first {faulty[0].leaf.path}"


def _totals(entries: Sequence[InspectedValue]) -> str:
    tensors = [entry.leaf.value for entry in entries if entry.is_counted]
    if not tensors:
        return ""
    elements = units.counted(sum(math.prod(tensor.shape) for tensor in tensors), "element")
    size = units.size(sum(tensor.nbytes for tensor in tensors))
    return f"{units.counted(len(tensors), 'tensor')}, {elements}, {size}"


def _show_component(name: str, tree: Any, entries: Sequence[InspectedValue]) -> None:
    terminal.say()
    is_one_value = len(entries) == 1 and entries[0].leaf.keys == (name,)
    if is_one_value:
        terminal.table([[Styled(name, "bold"), *_cells(entries[0])]])
        return
    class_name = tree.name if isinstance(tree, Node) else ""
    about = "; ".join(text for text in (class_name, _totals(entries)) if text)
    terminal.say(f"{name} ({about})" if about else name, "bold")
    terminal.table(list(_rows(entries)), right=(_SIZE_COLUMN,))


def _rows(entries: Sequence[InspectedValue]) -> Iterator[list[Cell]]:
    """Draws a component as an indented tree, with a row for each container and for each leaf."""
    previous_parents: list[str] = []
    for entry in entries:
        names = [key_text(key) for key in entry.leaf.keys[1:]]
        *parents, name = names or [""]
        for depth, parent in enumerate(parents, 1):
            is_drawn = parents[:depth] == previous_parents[:depth]
            if not is_drawn:
                yield [_INDENT * depth + parent]
        previous_parents = parents
        yield [_INDENT * (len(parents) + 1) + name, *_cells(entry)]


def _cells(entry: InspectedValue) -> list[Cell]:
    """Returns the cells that follow a leaf's name: its value, or a tensor's dtype, shape, size and remarks."""
    value = entry.leaf.value
    if not entry.leaf.is_tensor:
        text = describe(value)
        if entry.leaf.per_rank:
            text += " (differs by rank)"
        return [Styled(text, "cyan")]
    remarks = Styled("; ".join(_remarks(entry)), "red" if _not_finite(entry.stats) else "dim")
    return [dtypes.NAMES[value.dtype], str(list(value.shape)), units.size(value.nbytes), remarks]


def _remarks(entry: InspectedValue) -> Iterator[str]:
    if entry.leaf.per_rank:
        yield "differs by rank"
    sharding = entry.sharding
    if sharding.shards > 1:
        yield f"{sharding.shards} shards on dim {', '.join(map(str, sharding.dimensions))}"
    if entry.tied_to:
        yield f"tied to {entry.tied_to}"
    stats = entry.stats
    yield from _not_finite(stats)
    if stats is None or stats.min is None:
        return
    if math.prod(entry.leaf.value.shape) == 1:
        yield f"= {units.number(stats.min)}"
    else:
        yield units.figures({name: getattr(stats, name) for name in ("min", "max", "mean", "norm")})


def _not_finite(stats: Stats | None) -> list[str]:
    """Describes a tensor's NaNs and infinities. The list is empty if it has none, or hasn't been read."""
    if stats is None:
        return []
    counts = {"NaN": stats.nan, "inf": stats.inf}
    return [f"{count:,} {kind}" for kind, count in counts.items() if count]


def _show_labels(source: Source) -> None:
    if source.config is not None:
        _show_component("config", None, _entries_of({"config": source.config}, None))
    files = source.side_files().contents
    _show_list("side files", [f"{name} ({units.size(file.nbytes)})" for name, file in files.items()])
    _show_list("history", [_history_line(entry) for entry in source.history])
    _show_list("classes in its pickles", source.classes)


def _show_list(title: str, lines: Collection[str]) -> None:
    if lines:
        terminal.say()
        terminal.say(title, "bold")
        for line in lines:
            terminal.say(line, bullet=_INDENT)


def _history_line(entry: Mapping[str, Any]) -> str:
    """Describes one start of the run. It expects no particular keys, since other tools' entries have their own."""
    phrases = []
    for key, value in entry.items():
        is_date = key == "time" and isinstance(value, float) and 0 <= value < _LATEST_TIME
        if is_date:
            phrases.append(f"{datetime.datetime.fromtimestamp(value):%Y-%m-%d %H:%M}")
        elif isinstance(value, Mapping):
            phrases += [f"{name} {_unquoted(item)}" for name, item in value.items()]
        else:
            title = str(key).replace("_", " ")
            phrases.append(f"{title} {_unquoted(value)}")
    return ", ".join(phrases)


def _unquoted(value: object) -> str:
    return value if isinstance(value, str) else describe(value)
