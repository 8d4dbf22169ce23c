"""The adapter for the loaders that `accelerator.prepare` returns."""

from typing import Any

from relight._base.tree import Node
from relight._data.prepared_loader import is_prepared, track
from relight._state.adapter_interface import Planner
from relight._state.adapters import stateful
from relight._state.component_graph import ComponentGraph
from relight._state.thunks import Action


class PreparedLoaderAdapter:
    """Saves and restores a prepared loader through the tracker that knows its place.

    Accelerate's loader can't tell its place itself. So `capture` and `plan_restore` first call `track`, which puts a
    tracker into a loader that has none yet, and changes the loader's class to do so.
    """

    def matches(self, live: Any) -> bool:
        return is_prepared(live)

    def capture(self, live: Any, path: str, graph: ComponentGraph) -> Node:
        tracker = track(live)
        return stateful.capture(tracker, path, graph)

    def plan_restore(self, live: Any, stored: Any, path: str, planner: Planner) -> Action:
        tracker = track(live)
        return stateful.plan_restore(tracker, stored, path, planner)
