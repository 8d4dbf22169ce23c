"""The checkpoint as one rank of a restore sees it."""

import itertools
from collections.abc import Collection
from typing import Any

from relight._base.tree import Node, PerRank, children, walk
from relight._ranks.world import World
from relight._source.source import Source
from relight._state.renames import Rename, Renames

ABSENT: Any = object()  # Stands for a value that isn't there, since None can be stored.


class StoredState:
    """Looks values up in a checkpoint by path. It reads no tensor and changes nothing.

    Attributes:
        source: The opened checkpoint, which also tells what its format can do.
        rank: The rank whose saved values this one takes. It is None if the number of ranks has changed or this
            rank's values are lost, and then values that differed between ranks appear as `PerRank`.
        renames: The user's mapping from live paths to stored ones.
    """

    def __init__(self, source: Source, world: World, rename: Rename) -> None:
        self.source = source
        has_same_ranks = source.world_size in (None, world.size)
        self.rank = world.rank if has_same_ranks and world.rank not in source.lost_ranks else None
        self._is_lost = has_same_ranks and self.rank is None
        self.renames = Renames(rename)

    def find(self, path: str, as_outsider: bool = False) -> Any:
        """The value at a stored path, or `ABSENT`. To an outsider, whatever differs between ranks is a `PerRank`."""
        return find_in(self.source, path, None if as_outsider else self.rank)

    def find_component(self, name: str) -> Any:
        """The stored value for the live component of this name, or `ABSENT`."""
        return self.find(self.renames.component(name))

    def find_to_borrow(self, live_path: str) -> Any:
        """If what this rank saved is lost, the value as the first rank that is left saved it. Otherwise `ABSENT`."""
        if not self._is_lost:
            return ABSENT
        lost = set(self.source.lost_ranks)
        first = next(rank for rank in itertools.count() if rank not in lost)
        return find_in(self.source, self.renames.component(live_path), first)

    def with_moved_entries(self, stored: dict[Any, Any], live: dict[Any, Any], path: str) -> dict[Any, Any]:
        """A stored dict in which the entries that the user renamed have the keys of the live dict at `path`."""
        candidates = self.renames.moved_entries(path, live)
        moved = {key: place for key, place in candidates.items() if self.find(place) is not ABSENT}
        if not moved:
            return stored
        component = self.renames.component(path)
        unmoved = {key: value for key, value in stored.items() if f"{component}/{key}" not in moved.values()}
        return unmoved | {key: self.find(place) for key, place in moved.items()}

    def is_per_rank(self, stored: Any) -> bool:
        """Whether some of `stored` differed between the ranks that saved it, and none of them is this one."""
        if self.rank is not None or (self.source.world_size or 1) == 1:
            return False
        return any(isinstance(value, PerRank) for _, value in walk(stored))


def find_in(source: Source, path: str, rank: int | None) -> Any:
    """The value at a stored path as `rank` saved it, or `ABSENT`."""
    # The name of a component may have slashes of its own, so the longest one that matches is meant.
    names = _starting(path, source.components) or _starting(path, source.aliases)
    if not names:
        return ABSENT
    name = max(names, key=len)
    value = source.tree(name, rank)
    rest = path[len(name) + 1 :]
    if rest:
        for part in rest.split("/"):
            value = _child(value, part)
    return value


def _starting(path: str, names: Collection[str]) -> list[str]:
    """Those of the names with which a path starts."""
    parts = path.split("/")
    starts = ("/".join(parts[:count]) for count in range(1, len(parts) + 1))
    return [start for start in starts if start in names]


def _child(parent: Any, part: str) -> Any:
    if isinstance(parent, Node):
        parent = parent.state
    if isinstance(parent, dict) and part in parent:
        return parent[part]
    for key, child in children(parent):
        if str(key) == part:
            return child
    return ABSENT
