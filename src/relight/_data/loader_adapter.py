"""The adapter for relight's loaders, and for those that `accelerator.prepare` returns."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from relight._base.errors import StateMismatchError
from relight._base.tree import Node, walk
from relight._base.tree_codec import MALFORMED, refuse
from relight._data import setups
from relight._data.breaks import notes_on_break
from relight._data.loader import Loader
from relight._data.order_sources import has_state
from relight._data.prepared_loader import is_prepared, track
from relight._state.adapter_interface import Planner
from relight._state.component_graph import ComponentGraph
from relight._state.stored_state import StoredState
from relight._state.thunks import Action, do_nothing

# The containers that a restore refills in place.
_REFILLABLE = (list, dict, set, collections.deque)
# How many attributes away from a dataset its samples may be, as in `subset.dataset.pool`.
_MAX_HOPS = 3


class LoaderAdapter:
    """Saves and restores a loader, whose dataset may be refilled by the same restore.

    Accelerate's loader can't tell its place itself. So `capture` and `plan_restore` first call `track`, which puts a
    tracker into a loader that has none yet, and changes the loader's class to do so.
    """

    def matches(self, live: Any) -> bool:
        return isinstance(live, Loader) or is_prepared(live) or _has_unusable_state(live)

    def capture(self, live: Any, path: str, graph: ComponentGraph) -> Node:
        loader = _loader_for(live, path)
        return Node("object", type(loader).__qualname__, loader.state_dict())

    def plan_restore(self, live: Any, stored: Any, path: str, planner: Planner) -> Action:
        loader = _loader_for(live, path)
        findings = planner.findings
        state = stored.state if isinstance(stored, Node) and stored.kind == "object" else stored
        if planner.stored.is_per_rank(state):
            state = _borrowed_place(live, planner.stored.find_to_borrow(path))
            if state is None:
                findings.per_rank(path)
                return do_nothing
            findings.inexact(f"{path} goes on from where another rank's was")
        if not isinstance(state, dict):
            findings.differs(path, stored, type(loader).__qualname__)
            return do_nothing
        current = loader.state_dict()
        try:
            refilled = _is_refilled(loader, state, current["setup"], planner.stored)
            reasons = loader._relight_check(state, refilled=refilled)
        except StateMismatchError as error:
            findings.mismatch(path, str(error))
            return do_nothing
        except MALFORMED as error:
            findings.mismatch(path, f"stored in a form that a {type(loader).__name__} doesn't take ({error!r})")
            return do_nothing
        for reason in reasons:
            findings.inexact(f"{path}: {reason}")
        for note in notes_on_break(state):
            findings.note(f"{path}: {note}")
        planned = planner.plan_value(state, path, like=current, in_place=False)
        return lambda: loader._take_place(planned(), refilled=refilled)


def _borrowed_place(live: Any, anothers: Any) -> dict[str, Any] | None:
    """The state for a rank whose own is lost. Ranks take their batches in step, and each sampler picks its own share.

    There is none in a stream, or where the order comes from a state that may have been the other rank's alone.
    """
    dataset = getattr(live, "dataset", None)
    if dataset is None or isinstance(dataset, IterableDataset) or not isinstance(anothers, Node):
        return None
    state = anothers.state
    try:
        if state["generators"] or state["parts"]["states"]:
            return None
        # The digests are of the other rank's samples.
        return {**state, "journal": {**state["journal"], "digest": None, "batch_digest": None}}
    except MALFORMED:
        return None


def _has_unusable_state(live: Any) -> bool:
    """Whether it is a stream whose state only its own kind of loader can ask for, as LitData's is."""
    has_methods = isinstance(live, IterableDataset) and hasattr(live, "state_dict") and hasattr(live, "load_state_dict")
    return has_methods and not has_state(live)


def _loader_for(live: Any, path: str) -> Loader:
    if _has_unusable_state(live):
        advice = "Put its loader in the state instead: the library's own, or a relight.DataLoader."
        refuse(path, "a stream whose state_dict() needs arguments", advice)
    return track(live)


def _is_refilled(loader: Loader, state: Mapping[str, Any], setup: Mapping[str, Any], stored: StoredState) -> bool:
    """Whether the dataset has another length than it had, and the checkpoint holds what would put that right.

    That is the state of an object that the dataset is made of, or a container which is longer by just as much. The
    loader checks the length again before it reads.
    """
    change = setups.length_change(state, setup) if isinstance(state.get("setup"), Mapping) else 0
    if change == 0:
        return False
    parts = list(_parts(loader.dataset, _MAX_HOPS))
    classes = {type(part).__qualname__ for part in parts if has_state(part)}
    containers = {(type(part), len(part) + change) for part in parts if type(part) in _REFILLABLE}
    for component in stored.source.components:
        for _, value in walk(stored.find(component)):
            if isinstance(value, Node) and value.name in classes:
                return True
            if type(value) in _REFILLABLE and (type(value), len(value)) in containers:
                return True
    return False


def _parts(value: object, hops: int) -> Iterator[Any]:
    """Yields a dataset, and what it holds as attributes."""
    yield value
    if hops > 0:
        for attribute in getattr(value, "__dict__", {}).values():
            yield from _parts(attribute, hops - 1)
