"""The adapter for the loaders that `accelerator.prepare` returns."""

from collections.abc import Callable
from typing import Any

from relight._base.tree import Node
from relight._data.prepared_loader import is_prepared, track
from relight._state.adapters import stateful
from relight._state.component_graph import ComponentGraph


class PreparedLoaderAdapter:
    def matches(self, live: Any) -> bool:
        return is_prepared(live)

    def capture(self, live: Any, path: str, graph: ComponentGraph) -> Node:
        return stateful.capture(track(live), path, graph)

    def fit(self, live: Any, stored: Any, path: str, planner: Any) -> Callable[[], None]:
        return stateful.fit(track(live), stored, path, planner)
