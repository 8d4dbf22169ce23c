"""The adapter for any other object with `state_dict` and `load_state_dict`: schedulers, scalers, loaders and so on.

One of relight's own objects may also have a method `_relight_check(state)`, which is called while the restore is
being planned. It raises `StateMismatchError` if the object can't take that state, and otherwise returns a list of
the reasons why the resume will be inexact.
"""

import functools
import inspect
from typing import Any, NamedTuple

import torch

from relight._base.errors import StateMismatchError
from relight._base.tree import Node, Opaque
from relight._base.tree_codec import MALFORMED, refuse
from relight._source.byte_ranges import content_digests
from relight._state import values
from relight._state.adapter_interface import Planner
from relight._state.component_graph import ComponentGraph, address_of
from relight._state.thunks import Action, do_nothing
from relight._torch.wrappers import torch_bases


class _Verdict(NamedTuple):
    """What there is to say about a stored state before it is loaded."""

    problem: str | None = None  # Why the object can't take it.
    notes: tuple[str, ...] = ()  # Why the resume will be inexact.


def matches(live: Any) -> bool:
    if isinstance(live, type):
        return False
    # A plain DataLoader has no state. It is matched so that it can be refused with advice of its own.
    return _is_stateful(live) or isinstance(live, torch.utils.data.DataLoader)


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    if not _is_stateful(live):
        refuse(path, "a plain torch DataLoader", "Wrap it in relight.resumable(loader), or use relight.DataLoader.")
    state = live.state_dict()
    scheduler = _scheduler_in(live)
    if not scheduler:
        return Node("object", type(live).__qualname__, state)
    if isinstance(state, dict):
        # A scheduler's state is its attributes, functions included. The script builds it with those again.
        state = {key: value for key, value in state.items() if not _is_code(value)}
    return Node("scheduler", type(scheduler).__qualname__, state)


def plan_restore(live: Any, stored: Any, path: str, planner: Planner) -> Action:
    findings = planner.findings
    records_classes = planner.stored.source.records_classes
    current = capture(live, path, planner.graph)
    scheduler = _scheduler_in(live)
    if scheduler and not records_classes:
        stored = _without_pickled_code(stored, scheduler)
    if _is_other_kind(stored, current):
        findings.differs(path, stored, current.name)
        return do_nothing
    if _is_stateful_node(stored):
        stored = stored.state
    if planner.stored.is_per_rank(stored):
        findings.per_rank(path)
        return do_nothing
    verdict = _examine(live, current.state, stored, records_classes)
    if verdict.problem:
        findings.mismatch(path, verdict.problem)
        return do_nothing
    for note in verdict.notes:
        findings.inexact(f"{path}: {note}")
    return _plan_load(live, current.state, stored, path, planner)


def _plan_load(live: Any, current: Any, stored: Any, path: str, planner: Planner) -> Action:
    """Plans the call of `load_state_dict`, and watches whether it spoils the tensors that were read in place."""
    planned = planner.plan_state_dict(stored, path, like=current)
    watched = [tensor for tensor in planned.filled_in_place if type(tensor) is torch.Tensor and address_of(tensor)]

    def load() -> None:
        state = planned.build()
        digests = content_digests(watched) if watched else []
        live.load_state_dict(state)
        if watched and content_digests(watched) != digests:
            planner.findings.inexact(
                f"{path}: its load_state_dict changed large tensors that had been read straight into the object's "
                "own. If it clears those before it copies, their values are lost: make it only copy"
            )

    return load


def _is_other_kind(stored: Any, current: Node) -> bool:
    """Whether `stored` is plainly not the state of an object like the one that `current` was captured from."""
    if _is_stateful_node(stored):
        # A scheduler takes any dict into its own attributes, and would carry on with a mixture of two classes.
        are_schedulers = stored.kind == "scheduler" and current.kind == "scheduler"
        return bool(are_schedulers and stored.name != current.name)
    return isinstance(current.state, dict) and not isinstance(stored, dict)


def _examine(live: Any, current: Any, stored: Any, records_classes: bool) -> _Verdict:
    """Compares a stored state dict with the current one, for the kinds of object that relight knows."""
    if isinstance(live, torch.amp.GradScaler) and bool(current) != bool(stored):
        # The state dict of a disabled scaler is empty.
        return _Verdict("stored enabled, live disabled" if stored else "stored disabled, live enabled")
    scheduler = _scheduler_in(live)
    if scheduler and isinstance(stored, dict) and not records_classes:
        problem = _sign_of_other_scheduler(scheduler, current, stored)
        if problem:
            return _Verdict(problem)
    check = getattr(live, "_relight_check", None)
    if not check:
        return _Verdict()
    try:
        return _Verdict(notes=tuple(check(stored)))
    except StateMismatchError as error:
        return _Verdict(str(error))
    except MALFORMED as error:
        return _Verdict(f"stored in a form that a {type(live).__name__} doesn't take ({error!r})")


def _sign_of_other_scheduler(scheduler: Any, current: dict[str, Any], stored: dict[Any, Any]) -> str | None:
    """Other tools don't record a scheduler's class, so its attributes have to tell."""
    # Private attributes, and `verbose`, come and go with versions of torch.
    absent = [key for key in current if key not in stored and not key.startswith("_")]
    unknown = [key for key in stored if key not in current and not str(key).startswith("_") and key != "verbose"]
    if (absent and unknown) or set(current).isdisjoint(stored):
        return f"stored by another class than {type(scheduler).__name__}: it lacks {', '.join(absent)}"
    return None


def _without_pickled_code(stored: Any, scheduler: Any) -> Any:
    """A scheduler's state from another tool, which may have pickled its functions, or the scheduler as a whole."""
    if isinstance(stored, Opaque) and stored.name.endswith(f".{type(scheduler).__name__}"):
        stored = stored.state
    if not isinstance(stored, dict):
        return stored
    attributes = vars(scheduler)
    return {key: value for key, value in stored.items() if key != "optimizer" and not _is_code(attributes.get(key))}


def _scheduler_in(live: Any) -> Any:
    """The learning-rate scheduler that `live` is, or that Accelerate has wrapped in it. Otherwise None."""
    if type(live).__name__ == "AcceleratedScheduler":
        live = live.scheduler
    return live if "LRScheduler" in torch_bases(type(live)) else None


def _is_stateful(live: Any) -> bool:
    return callable(getattr(live, "state_dict", None)) and callable(getattr(live, "load_state_dict", None))


def _is_stateful_node(stored: Any) -> bool:
    return isinstance(stored, Node) and stored.kind in values.STATEFUL


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)
