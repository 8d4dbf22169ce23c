"""Plans the restore of plain data, by walking a live value and a stored tree side by side."""

import argparse
import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch

from relight._base.tree import Node, Opaque, PerRank, differences, walk
from relight._source.stored_tensors import StoredTensor
from relight._state import composite_tensors, containers, held_values, loaded_classes, read_back, tensor_dicts, values
from relight._state.adapter_interface import Adapter, AdapterTable
from relight._state.component_graph import ComponentGraph, address_of, contents
from relight._state.findings import Findings, summary
from relight._state.live_classes import LiveClasses
from relight._state.restore_options import Device
from relight._state.stored_state import StoredState
from relight._state.tensor_targets import TensorTargets
from relight._state.thunks import Thunk, given
from relight._torch import tensors

_SCALARS = values.SCALARS | {bytes}
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)


class Mode(NamedTuple):
    """How the walk treats the live value and everything in it."""

    is_live: bool  # True for data in the user's state, which is changed where it is. False for a mere template.
    in_place: bool = True  # Whether live tensors that fit are read into.
    prefer_copies: bool = False  # Whether tensors are read beside the live ones while there is room.
    device: Device | None = None  # Where tensors with no live counterpart go.
    owner: type | None = None  # The class of the optimizer whose state this is, if it is one's.


class StatefulPlanner(Protocol):
    """Takes over where the walk meets an object that has an adapter."""

    def plan_stateful(self, adapter: Adapter, live: Any, stored: Any, path: str) -> Thunk: ...


@dataclasses.dataclass(eq=False, kw_only=True)
class ValuePlanner:
    """Plans containers, scalars, records and loose tensors. It owns the record of which live containers it reuses.

    Each `plan` method changes nothing live, and returns a thunk for the restored value. That is the live object
    itself wherever it can hold the stored value, and also where the stored value doesn't fit.
    """

    stored: StoredState
    graph: ComponentGraph
    adapters: AdapterTable
    classes: LiveClasses
    findings: Findings
    targets: TensorTargets
    stateful: StatefulPlanner
    # Whether the walk met a live tensor that is no module's or optimizer's. Only those can overlap in odd ways.
    has_loose_tensors: bool = dataclasses.field(default=False, init=False)
    # By `id`. Holding them keeps a new container from getting the `id` of one that is gone.
    _reused: dict[int, Any] = dataclasses.field(default_factory=dict, init=False)

    def plan_component(self, live: Any, stored: Any, path: str) -> Thunk:
        """Plans a top-level entry of the user's state."""
        if isinstance(live, torch.Tensor):
            self.has_loose_tensors = True
            return self.plan_tensor(live, stored, path)
        wants_state_dict = live is None or type(live) is dict
        if wants_state_dict and isinstance(stored, Node) and stored.kind in values.STATEFUL:
            stored = stored.state
        if isinstance(live, dict) and isinstance(stored, dict) and not self.adapters.find(live):
            return self._plan_dict(live, stored, path, Mode(is_live=True), reuse=True)
        return self._plan(live, stored, path, Mode(is_live=True))

    def plan_like(self, template: Any, stored: Any, path: str, mode: Mode) -> Thunk:
        """Plans a value in new containers. See `Planner.plan_value`."""
        if template is not None:
            self.classes.add(template)
        return self._plan(template, stored, path, mode)

    def plan_tensor(
        self, live: Any, stored: Any, path: str, owner: torch.Tensor | None = None, in_place: bool = True
    ) -> Thunk:
        """Plans a tensor that keeps its identity, shape and dtype. See `Planner.plan_tensor`."""
        if isinstance(stored, Node) and stored.kind == "parameter":
            stored = stored.state
        if isinstance(stored, StoredTensor) and composite_tensors.takes_dense(live, path):
            return self.targets.plan_dense(live, stored, path, owner, in_place)
        if self.stored.is_per_rank(stored):
            self.findings.per_rank(path)
            return given(live)
        if problem := composite_tensors.problem_with(live, stored, path):
            self.findings.mismatch(path, problem)
            return given(live)
        is_subclass = stored.kind == "subclass"
        live_parts = tensors.take_apart(live.detach(), path).state
        parts = self.plan_like(live_parts, stored.state, path, Mode(is_live=False, in_place=is_subclass))
        cls = type(live) if is_subclass else None
        receiver = live if owner is None else owner
        return lambda: tensors.become(receiver, self._build(stored, parts(), cls, path))

    def _plan(self, live: Any, stored: Any, path: str, mode: Mode) -> Thunk:
        if type(live) in _SCALARS:  # A long list of numbers never gets as far as asking the adapters.
            if type(stored) in _SCALARS:
                self.findings.fits()
                return lambda: stored
        elif values.kind_of(live) != "registered" and (adapter := self.adapters.find(live)):
            return self.stateful.plan_stateful(adapter, live, stored, path)
        if isinstance(stored, PerRank):
            if self.stored.is_per_rank(stored):
                self.findings.per_rank(path)
            return given(live)
        if isinstance(live, torch.Tensor):
            self.has_loose_tensors = True
            if mode.is_live and self._must_keep_identity(live, stored):
                return self.plan_tensor(live, stored, path)
        if isinstance(stored, StoredTensor):
            return self._plan_free_tensor(live, stored, mode)
        if isinstance(stored, Opaque):
            stored = values.pickled_member(stored, live) or stored
        if isinstance(stored, Node):
            return self._plan_node(live, stored, path, mode)
        if isinstance(stored, Opaque):
            self.findings.mismatch(path, f"stored {summary(stored)}, which is code and can't be rebuilt")
            return given(live)
        if isinstance(stored, dict):
            reuse = type(live) is type(stored) and self._claim_container(live, mode)
            return self._plan_dict(live, stored, path, mode, reuse)
        if type(stored) in _SEQUENCES:
            return self._plan_sequence(live, stored, path, mode)
        if isinstance(stored, argparse.Namespace):
            reuse = isinstance(live, argparse.Namespace) and self._claim_container(live, mode)
            fields = self._plan_dict(getattr(live, "__dict__", None), vars(stored), path, mode, reuse)
            return lambda: containers.fill_namespace(live, fields(), reuse)
        self._report_components_in(live, path)
        self.findings.fits()
        if isinstance(stored, np.ndarray | bytearray):  # The stored tree must not change if the user changes these.
            return stored.copy
        return given(stored)

    def _plan_free_tensor(self, live: Any, stored: StoredTensor, mode: Mode) -> Thunk:
        """Plans a tensor whose shape and dtype the checkpoint decides. `live` is read into if it happens to fit."""
        self.findings.fits()
        if live is not None and mode.in_place:
            gets_copy = mode.prefer_copies and self.targets.reserve_room_for_copy(live)
            if not gets_copy and not self._is_borrowed(live) and self.targets.try_in_place(live, stored):
                return lambda: live
        target = self.targets.new_target(stored, live, mode.device)
        return lambda: target

    def _must_keep_identity(self, live: torch.Tensor, stored: Any) -> bool:
        """Whether a tensor inside live plain data has to be filled, and is not a placeholder to be replaced."""
        if isinstance(live, torch.nn.Parameter) or (live.requires_grad and live.is_leaf):
            return True
        is_stored_subclass = isinstance(stored, Node) and stored.kind == "subclass"
        if not (isinstance(stored, StoredTensor) or is_stored_subclass) or not live.is_leaf or live.numel() == 0:
            return False
        return not self.targets.is_claimed(live) and not self._is_borrowed(live)

    def _is_borrowed(self, live: Any) -> bool:
        """Whether `live` is memory that a module has yet to claim, as in a dict that began as `model.state_dict()`."""
        belongs_to_module = type(live) is torch.Tensor and address_of(live) in self.graph.module_addresses
        return belongs_to_module and not self.targets.is_claimed(live)

    def _claim_container(self, container: Any, mode: Mode) -> bool:
        """Reserves a live container to be refilled. Returns False if it is a template's, or is reserved already."""
        if not mode.is_live or id(container) in self._reused:
            return False
        self._reused[id(container)] = container
        return True

    def _report_components_in(self, dropped: Any, path: str) -> bool:
        """Reports each model, parameter or the like in a value that the checkpoint drops. Returns whether any is.

        The checkpoint decides what a container holds, but it can't silently take those away.
        """
        if type(dropped) in _SCALARS:
            return False
        found = False
        for inner_path, value in contents(dropped, path):
            if isinstance(value, torch.nn.Parameter) or self.adapters.find(value):
                self.findings.absent(inner_path)
                found = True
        return found

    def _plan_dict(self, live: Any, stored: dict[Any, Any], path: str, mode: Mode, reuse: bool) -> Thunk:
        live_entries = live if isinstance(live, dict) else {}
        if live_entries is not live:
            self._report_components_in(live, path)
        stored_entries = stored
        if mode.is_live:
            stored_entries = self.stored.with_moved_entries(stored, live_entries, path)
        entries = []
        for key, value in stored_entries.items():
            if type(key) not in _SCALARS:
                key = self._build_key(key, live_entries, path)
            entries.append((key, self._plan(live_entries.get(key), value, _child_path(path, key), mode)))
        for key in live_entries.keys() - {key for key, _ in entries}:
            must_stay = self._report_components_in(live_entries[key], _child_path(path, key))
            if must_stay:
                entries.append((key, given(live_entries[key])))
        if not stored:
            self.findings.fits()
        return lambda: containers.fill_dict(live, stored, [(key, thunk()) for key, thunk in entries], reuse)

    def _build_key(self, stored: Any, live_keys: Iterable[Any], path: str) -> Any:
        """Builds a dict's key or a set's member at once, which is possible because it holds no tensor."""
        if any(isinstance(value, StoredTensor | Opaque) for _, value in walk(stored)):
            self.findings.mismatch(path, f"has {summary(stored)} as a key")
            return stored
        self.classes.add(list(live_keys))
        key = self._plan(None, stored, path, Mode(is_live=False))()
        if isinstance(key, dict):  # A dataclass whose class is unknown comes back as a dict, which can't be a key.
            return tuple(key.values())
        return key

    def _plan_sequence(self, live: Any, stored: Any, path: str, mode: Mode) -> Thunk:
        live_items = []
        if isinstance(stored, set | frozenset):
            members = live if isinstance(live, set | frozenset) else ()
            items = [given(self._build_key(member, members, path)) for member in stored]
        else:
            if isinstance(live, list | tuple | collections.deque):
                live_items = list(live)
            items = []
            for position, value in enumerate(stored):
                live_item = live_items[position] if position < len(live_items) else None
                items.append(self._plan(live_item, value, f"{path}/{position}", mode))
        surplus = dict(enumerate(live_items[len(stored) :], start=len(stored)))
        must_stay = self._report_components_in(surplus if live_items else live, path)
        if must_stay:
            items += map(given, surplus.values())
        if not stored:
            self.findings.fits()
        reuse = containers.can_refill(live, stored) and self._claim_container(live, mode)
        return lambda: containers.fill_sequence(live, stored, [item() for item in items], reuse)

    def _plan_node(self, live: Any, node: Node, path: str, mode: Mode) -> Thunk:
        """Plans a value that is rebuilt from its stored state, such as an array, an enum or a sparse tensor."""
        if live is None and mode.owner and (generator := held_values.blank_generator(node)):
            return self._plan(generator, node, path, mode)
        if live is None and (tensor_dict := tensor_dicts.loaded_class(node)):
            planned = self._plan(None, node.state, path, mode._replace(is_live=False))
            return lambda: tensor_dicts.build(tensor_dict, planned())
        if node.kind in values.STATEFUL:  # No adapter matched `live`, so nothing can take this state.
            if live is None:
                self.findings.unused(path)
            else:
                self.findings.differs(path, node, summary(live))
            return given(live)
        cls = self.classes.for_node(node, live, mode.owner)
        if problem := _problem_with_class(node, cls, mode.owner is not None):
            self.findings.mismatch(path, problem)
            return given(live)
        if cls is None and node.kind in values.OF_USER_CLASS:
            advice = f"call relight.register({node.name})"
            self.findings.inexact(f"{path} was a {node.name}, and comes back as plain data: {advice}")
        if cls is not None and node.kind in ("dataclass", "namedtuple"):
            return self._plan_record(live if type(live) is cls else None, cls, node, path, mode)
        if node.kind == "instance" and type(live) is cls:
            attributes = self._plan(vars(live), node.state, path, mode._replace(is_live=False))
            return lambda: containers.fill_instance(live, attributes())
        template = _template_for_state(live, node, path)
        if template is None:
            self._report_components_in(live, path)
        state_mode = mode._replace(is_live=False, device=_device_for_state(live, node, mode.device))
        planned_state = self._plan(template, node.state, path, state_mode)

        def build() -> Any:
            state = planned_state()
            was_read_in_place = template is not None and state is template
            return live if was_read_in_place else self._build(node, state, cls, path)

        return build

    def _plan_record(self, live: Any, cls: Any, node: Node, path: str, mode: Mode) -> Thunk:
        """Plans a dataclass or a named tuple. `live` is an instance of `cls`, or None."""
        names = values.field_names(cls)
        live_fields = {} if live is None else values.fields_of(live)
        needed = set(names) if live is None else live_fields.keys()
        stored_fields = node.state if isinstance(node.state, dict) else {}
        for name in stored_fields.keys() - names:
            self.findings.unused(f"{path}/{name}")
        for name in needed - stored_fields.keys():
            self.findings.absent(f"{path}/{name}")
        planned = {}
        for name in names:
            if name in stored_fields:
                planned[name] = self._plan(live_fields.get(name), stored_fields[name], f"{path}/{name}", mode)
        is_mutable = node.kind == "dataclass" and not cls.__dataclass_params__.frozen
        reuse = live is not None and is_mutable and self._claim_container(live, mode)

        def build() -> Any:
            fields = live_fields | {name: thunk() for name, thunk in planned.items()}
            if reuse:
                for name, value in fields.items():
                    setattr(live, name, value)
                return live
            # An immutable one that is equal already stays, with whatever its `__post_init__` has derived.
            if live_fields and not is_mutable and not any(differences(live_fields, fields)):
                return live
            return self._build(node, fields, cls, path)

        return build

    def _build(self, node: Node, state: Any, cls: type | None, path: str) -> Any:
        is_subclass = node.kind == "subclass" and cls is not None
        stored = read_back.digests_of(state["tensors"]) if is_subclass else {}
        value = values.build(Node(node.kind, node.name, state, node.info), cls, self.stored.source.path)
        if is_subclass and tensors.has_inner(value):
            lost = read_back.lost(stored, read_back.digests_of(tensors.take_apart(value, path).state["tensors"]))
            if lost:
                self.findings.inexact(f"{path}: {node.name}.__tensor_unflatten__ changed or never took {lost[0]}")
        return value


def _problem_with_class(node: Node, cls: type | None, needs_class: bool) -> str | None:
    """Why a node can't be rebuilt with the class that was found for it, or None if it can.

    `needs_class` says that plain data in its place would be of no use, as in an optimizer's state.
    """
    if cls is None and node.kind == "registered":
        return f"stored {node.name}: call relight.register({node.name}, encode=, decode=) first"
    if cls is None and node.kind == "instance":
        return f"stored {node.name}, which can't be rebuilt: {loaded_classes.advice(node.name, node.state is not None)}"
    if cls is None and needs_class and node.kind in values.OF_USER_CLASS:
        return f"stored {node.name}: call relight.register({node.name}) first"
    if node.kind == "enum" and cls and type(node.state) in _SCALARS:
        try:
            cls(node.state)
        except ValueError:
            return f"stored {node.state!r}, which is no longer a value of {cls.__qualname__}"
    return None


def _template_for_state(live: Any, node: Node, path: str) -> Any:
    """The part of `live` that a node's state may be read straight into, or None."""
    if node.kind == "parameter":
        return live
    if node.kind == "ndarray" and isinstance(live, np.ndarray) and values.can_read_into(live, node):
        return cast(Node, values.lower(live, path)).state
    return None


def _device_for_state(live: Any, node: Node, default: Device | None) -> Device | None:
    """Where new tensors in a node's state go."""
    if node.kind == "ndarray":
        return "cpu"
    if node.kind != "parameter" and isinstance(live, torch.Tensor):
        return None if live.is_meta else live.device
    return default


def _child_path(path: str, key: Any) -> str:
    if isinstance(key, int) and key.bit_length() > 64:
        key = hex(key)  # Python refuses to print a huge integer in decimal.
    return f"{path}/{key}"
