"""What an adapter does, and the table in which one is found for a live object."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from relight._base.tree import Node
from relight._state.component_graph import ComponentGraph


class Adapter(Protocol):
    def matches(self, live: Any) -> bool: ...

    def capture(self, live: Any, path: str, graph: ComponentGraph) -> Node:
        """Its state, whose tensors are the live ones."""

    def fit(self, live: Any, stored: Any, path: str, planner: Any) -> Callable[[], None]:
        """Checks `stored` and asks for its tensors, changing nothing. What it returns runs once they are read."""


class AdapterTable:
    """Adapters in the order in which they are asked. The first one that matches an object handles it."""

    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self._adapters = tuple(adapters)

    def find(self, live: object) -> Adapter | None:
        """The adapter for `live`, or None if it is plain data."""
        return next((adapter for adapter in self._adapters if adapter.matches(live)), None)
