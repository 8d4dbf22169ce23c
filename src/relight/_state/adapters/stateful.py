"""Anything else with `state_dict` and `load_state_dict`: schedulers, scalers, loaders and users' own objects."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from relight._base.errors import StateMismatchError
from relight._base.tree import Node, Opaque
from relight._base.tree_codec import MALFORMED, refuse
from relight._source.byte_ranges import content_digests
from relight._state import values
from relight._state.component_graph import ComponentGraph, address_of
from relight._torch.wrappers import torch_bases

if TYPE_CHECKING:
    from relight._state.restore_planner import RestorePlanner


def matches(live: Any) -> bool:
    return not isinstance(live, type) and (_is_stateful(live) or isinstance(live, torch.utils.data.DataLoader))


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    kind = "scheduler" if _scheduler(live) else "object"
    return Node(kind, type(_scheduler(live) or live).__qualname__, _state_dict(live, path))


def fit(live: Any, stored: Any, path: str, planner: "RestorePlanner") -> Callable[[], None]:
    template = capture(live, path, planner.graph)
    if _scheduler(live) and not planner.source.records_classes:
        stored = _unpickled(stored, _scheduler(live))
    if isinstance(stored, Node) and stored.kind in values.STATEFUL:
        # A scheduler takes any dict into its own attributes, and would carry on with a mixture.
        if stored.kind == template.kind == "scheduler" and stored.name != template.name:
            return planner.differs(path, stored, template.name)
        stored = stored.state
    elif isinstance(template.state, dict) and not isinstance(stored, dict):
        return planner.differs(path, stored, template.name)
    if planner.is_per_rank(stored, path):
        return lambda: None
    if problem := _objection(live, template.state, stored, path, planner):
        return planner.mismatch(path, problem)
    first = len(planner.written)
    state = planner.rebuild(stored, path, like=template.state, apart=True)
    in_place = [tensor for tensor in planner.written[first:] if type(tensor) is torch.Tensor and address_of(tensor)]

    def apply() -> None:
        loaded = state()
        before = content_digests(in_place) if in_place else []
        live.load_state_dict(loaded)
        if in_place and content_digests(in_place) != before:
            planner.inexact(
                f"{path}: its load_state_dict changed large tensors that had been read straight into the object's "
                "own. If it clears those before it copies, their values are lost: make it only copy"
            )

    return apply


def _unpickled(stored: Any, scheduler: Any) -> Any:
    """Another tool pickles a scheduler's functions, and any scheduler inside it whole."""
    if isinstance(stored, Opaque) and stored.name.endswith(f".{type(scheduler).__name__}"):
        stored = stored.state
    if not isinstance(stored, dict):
        return stored
    own = vars(scheduler)
    return {key: value for key, value in stored.items() if key != "optimizer" and not _is_code(own.get(key))}


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def _objection(live: Any, template: Any, stored: Any, path: str, planner: "RestorePlanner") -> str | None:
    if isinstance(live, torch.amp.GradScaler) and bool(template) != bool(stored):
        return f"stored {'enabled' if stored else 'disabled'}, live {'enabled' if template else 'disabled'}"
    if _scheduler(live) and isinstance(stored, dict) and not planner.source.records_classes:
        # Another tool doesn't record the class, so the settings have to tell. Private ones come and go with versions.
        absent = [key for key in template if key not in stored and not key.startswith("_")]
        unknown = [key for key in stored if key not in template and not str(key).startswith("_") and key != "verbose"]
        if (absent and unknown) or set(template).isdisjoint(stored):
            return f"stored by another class than {type(_scheduler(live)).__name__}: it lacks {', '.join(absent)}"
    if check := getattr(live, "_relight_check", None):
        try:
            for note in check(stored):
                planner.inexact(f"{path}: {note}")
        except StateMismatchError as error:
            return str(error)
        except MALFORMED as error:
            return f"stored in a form that a {type(live).__name__} doesn't take ({error!r})"
    return None


def _is_stateful(live: Any) -> bool:
    return callable(getattr(live, "state_dict", None)) and callable(getattr(live, "load_state_dict", None))


def _scheduler(live: Any) -> Any:
    if type(live).__name__ == "AcceleratedScheduler":
        live = live.scheduler
    return live if "LRScheduler" in torch_bases(type(live)) else None


def _state_dict(live: Any, path: str) -> Any:
    if not _is_stateful(live):
        advice = "Wrap it in relight.resumable(loader), or use relight.DataLoader."
        refuse(path, "a plain torch DataLoader", advice)
    state = live.state_dict()
    if _scheduler(live) and isinstance(state, dict):
        # A scheduler's state is its attributes, functions included. The live one was built with them again.
        return {key: value for key, value in state.items() if not _is_code(value)}
    return state
