"""Between DCP's flat keys and nested components."""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from relight._base.tree import Node, PerRank
from relight._source.stored_tensors import StoredTensor
from relight._state import values

Path = tuple[Any, ...]  # its ints are positions in lists


def uneven_dicts(paths_by_rank: Iterable[Iterable[Path]]) -> set[Path]:
    """The dicts whose keys differ between the ranks that have them, as those of pipeline stages do."""
    first: dict[Path, set[Any]] = {}
    uneven = set()
    for paths in {frozenset(paths) for paths in paths_by_rank}:
        keys = collections.defaultdict(set)
        for path in paths:
            for depth in range(1, len(path)):
                keys[path[:depth]].add(path[depth])
        uneven |= {path for path, own in keys.items() if first.setdefault(path, own) != own}
    return uneven


def with_parts_marked(tree: Any, uneven: Collection[Path], path: Path = ()) -> Any:
    """Marks the `uneven` dicts as modules, so that a reader joins the ranks' keys and doesn't keep them apart."""
    if type(tree) is list:
        return [with_parts_marked(child, uneven, (*path, index)) for index, child in enumerate(tree)]
    if type(tree) is not dict:
        return tree
    marked = {key: with_parts_marked(child, uneven, (*path, str(key))) for key, child in tree.items()}
    return Node("module", "dict", marked) if path in uneven else marked


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A stored tree, cut up as DCP's default planner cuts a live one."""
    inner = _bare(value)
    if isinstance(inner, dict):
        for key, child in inner.items():
            yield from leaves(PerRank(child) if isinstance(value, PerRank) else child, (*path, str(key)))
    elif _is_branch(inner) and not isinstance(inner, StoredTensor):
        for index, child in enumerate(inner):
            yield from leaves(PerRank(child) if isinstance(value, PerRank) else child, (*path, index))
    else:
        yield path, PerRank(inner) if isinstance(value, PerRank) else inner


def _bare(value: Any) -> Any:
    """A stored value without the wrappers that a live state dict doesn't have."""
    if isinstance(value, PerRank):
        return _bare(value.first)
    is_wrapper = isinstance(value, Node) and (value.kind in values.STATEFUL or value.kind == "parameter")
    return _bare(value.state) if is_wrapper else value


def _is_branch(value: Any) -> bool:
    """Whether DCP would look inside a list that holds this, and not store that list as one value."""
    value = _bare(value)
    return isinstance(value, Mapping | StoredTensor) or (isinstance(value, list) and any(map(_is_branch, value)))


class Entries(dict[str, Any]):
    """A checkpoint's own keys, which also answers to relight's names for them, without listing anything twice."""

    def __init__(self, own: Mapping[str, Any], aliases: Mapping[str, Any]) -> None:
        super().__init__(own)
        self._aliases = aliases

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._aliases

    def __missing__(self, key: str) -> Any:
        return self._aliases[key]
