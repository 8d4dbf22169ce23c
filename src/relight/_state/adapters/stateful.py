"""The adapter for any other object with `state_dict` and `load_state_dict`: scalers, loaders and so on.

One of relight's own objects may also have a method `_relight_check(state)`, which is called while the restore is
being planned. It raises `StateMismatchError` if the object can't take that state, and otherwise returns a list of
the reasons why the resume will be inexact.
"""

import re
from typing import Any, NamedTuple

import torch

from relight._base.errors import StateMismatchError
from relight._base.tree import Node, map_tree
from relight._base.tree_codec import MALFORMED, refuse
from relight._state import deferred_loads, read_back, strides, values
from relight._state.adapter_interface import PlannedStateDict, Planner
from relight._state.component_graph import ComponentGraph
from relight._state.deferred_loads import Attributes
from relight._state.read_back import Digests
from relight._state.thunks import Action, do_nothing
from relight._torch import engines, tensors

_ROOM_FOR_PARAMETERS = 64 << 20  # The bytes of an object's parameters that are copied before it loads, to be safe.
_VERSION = re.compile(r"(?<![a-z])version_*$")  # An entry that names a layout, and is never meant to be loaded.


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
    if engines.is_held_by(live):
        return engine_node(live, path, graph)
    state = live.state_dict()
    unusual_strides = strides.unusual(state) if graph.is_saving else None
    return Node("object", type(live).__qualname__, state, {strides.FACT: unusual_strides} if unusual_strides else {})


def plan_restore(live: Any, stored: Any, path: str, planner: Planner) -> Action:
    findings = planner.findings
    if engines.is_held_by(live):
        return refuse_engine(path, planner)
    current = capture(live, path, planner.graph)
    if _is_stateful_node(stored):
        planner.keep_strides(strides.recorded(stored.state, stored.info.get(strides.FACT)))
        stored = stored.state
    elif isinstance(current.state, dict) and not isinstance(stored, dict):
        findings.differs(path, stored, current.name)
        return do_nothing
    if planner.stored.is_per_rank(stored):
        findings.per_rank(path)
        return do_nothing
    verdict = _examine(live, current.state, stored)
    if verdict.problem:
        findings.mismatch(path, verdict.problem)
        return do_nothing
    for note in verdict.notes:
        findings.inexact(f"{path}: {note}")
    return plan_load(live, current.state, stored, path, planner)


def engine_node(live: Any, path: str, graph: ComponentGraph) -> Node:
    """Stands for an engine's optimizer, or an object around an engine, whose state dict would be of no use."""
    warn_of_engine(path, graph)
    return Node("object", type(live).__qualname__, None)


def warn_of_engine(path: str, graph: ComponentGraph) -> None:
    graph.warn(
        f"{path} belongs to a DeepSpeed engine, which keeps the real weights and optimizer state elsewhere. They are "
        f"not saved, and this checkpoint can't resume the run. {engines.ADVICE}."
    )


def refuse_engine(path: str, planner: Planner) -> Action:
    planner.findings.refuse(path, "belongs to a live DeepSpeed engine, which would overwrite whatever is restored")
    planner.findings.advise(f"{engines.ADVICE}.")
    return do_nothing


def plan_load(live: Any, current: Any, stored: Any, path: str, planner: Planner) -> Action:
    """Plans the call of `load_state_dict`. Unless that is torch's or ours, the object is then asked what it holds."""
    planned = planner.plan_state_dict(stored, path, like=current)
    package = type(live).__module__.partition(".")[0]
    if package in ("torch", "relight") or hasattr(live, "_relight_check"):
        return lambda: live.load_state_dict(planned.build())

    def load() -> None:
        earlier = read_back.digests_of(current) if hasattr(live, "__iter__") else {}
        before = deferred_loads.attributes_of(live)
        given = _load_and_mend(live, planned)
        lost = _not_held(live, given, earlier, before, _has_other_keys(stored, current))
        if lost:
            planner.findings.inexact(read_back.wording(path, lost))

    return load


def _load_and_mend(live: Any, planned: PlannedStateDict) -> Digests:
    """Loads the planned state, and returns its digests.

    An object is given its own parameters, already filled, so that they keep their identity even if it assigns them.
    If it turns out to clear them before it copies, it is loaded again from copies.
    """
    state = planned.build()
    given = read_back.digests_of(state)
    own = [tensor for tensor in planned.filled_in_place if tensors.is_dense(tensor) and _is_parameter(tensor)]
    if sum(tensor.nbytes for tensor in own) > _ROOM_FOR_PARAMETERS:
        own = []
    copies = {id(tensor): tensor.detach().clone() for tensor in own}
    live.load_state_dict(state)
    spoiled = {id(tensor) for tensor in own if read_back.digests_of(tensor) != read_back.digests_of(copies[id(tensor)])}
    if spoiled:
        live.load_state_dict(
            map_tree(lambda value: copies[id(value)] if id(value) in spoiled else value, planned.build())
        )
    return given


def _not_held(live: Any, given: Digests, earlier: Digests, before: Attributes, is_migration: bool) -> list[str]:
    """The paths of the given values that the object evidently doesn't hold now.

    `earlier` and `before` are the state dict of an object that iterates, and any object's attributes, before loading.
    """
    after = deferred_loads.attributes_of(live)
    held = read_back.digests_of(live.state_dict())
    lost = [path for path in read_back.lost(given, held) if not _VERSION.search(path)]
    lost = deferred_loads.still_unexplained(lost, given, before, after)
    # An object that converts an older layout changes its entries on purpose, and one that iterates may put off loading
    # until it next does. Neither has a reason to change a tensor that it keeps.
    if is_migration or hasattr(live, "__iter__"):
        taken_count = len(read_back.lost(held, earlier))

        def is_evident(path: str) -> bool:
            if isinstance(given[path], bytes):
                return _holds_data(live)
            return not is_migration and not deferred_loads.may_be_waiting(given[path], taken_count, before, after)

        lost = [path for path in lost if path in held and is_evident(path)]
    if not lost:
        return []
    # What differs each time that it is asked for, such as a clock, says nothing.
    again = read_back.digests_of(live.state_dict())
    return [path for path in lost if again.get(path) == held.get(path)]


def _holds_data(live: Any) -> bool:
    """False for the parts of a data pipeline, whose tensors are the states of generators that they set later."""
    data = torch.utils.data
    return not isinstance(live, data.DataLoader | data.Sampler | data.IterableDataset) and not hasattr(live, "__next__")


def _has_other_keys(stored: Any, current: Any) -> bool:
    if not isinstance(stored, dict) or not isinstance(current, dict):
        return False
    return bool(stored.keys() - current.keys() and current.keys() - stored.keys())


def _is_parameter(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def _examine(live: Any, current: Any, stored: Any) -> _Verdict:
    """Compares a stored state dict with the current one, for the kinds of object that relight knows."""
    if isinstance(live, torch.amp.GradScaler) and bool(current) != bool(stored):
        # The state dict of a disabled scaler is empty.
        return _Verdict("stored enabled, live disabled" if stored else "stored disabled, live enabled")
    check = getattr(live, "_relight_check", None)
    if not check:
        return _Verdict()
    try:
        return _Verdict(notes=tuple(check(stored)))
    except StateMismatchError as error:
        return _Verdict(str(error))
    except MALFORMED as error:
        return _Verdict(f"stored in a form that a {type(live).__name__} doesn't take ({error!r})")


def _is_stateful(live: Any) -> bool:
    return callable(getattr(live, "state_dict", None)) and callable(getattr(live, "load_state_dict", None))


def _is_stateful_node(stored: Any) -> bool:
    return isinstance(stored, Node) and stored.kind in values.STATEFUL
