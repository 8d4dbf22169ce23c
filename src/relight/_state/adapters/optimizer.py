"""The adapter for optimizers. State is stored by parameter name, or by position for a parameter that has none."""

import functools
from typing import Any

import torch

from relight._base.boxes import Shape
from relight._base.tree import Node
from relight._source.stored_tensors import StoredTensor
from relight._state import held_values, loaded_classes, parameter_flags, read_back, strides
from relight._state.adapter_interface import Planner
from relight._state.adapters import added_groups, flat_optimizer, hyperparameters, optimizer_attributes, stateful
from relight._state.adapters.optimizer_dtypes import StateCasts
from relight._state.adapters.optimizer_keys import keyed
from relight._state.adapters.optimizer_scalars import scalar_device
from relight._state.adapters.optimizer_shapes import problem_with_state
from relight._state.adapters.optimizer_slots import Key, NewKey, OptionalKey, ParameterSlot, SlotMatcher, slots_of
from relight._state.component_graph import ComponentGraph
from relight._state.tensor_tables import Roster, Table
from relight._state.thunks import Action, Thunk, do_nothing, given
from relight._torch import engines, marks, optimizers


def matches(live: Any) -> bool:
    return optimizers.is_optimizer(live)


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    """Returns the optimizer's state dict with torch's parameter numbers replaced by keys that outlast a reordering."""
    optimizer = optimizers.unwrap(live)
    if engines.is_engine(optimizer):
        return stateful.engine_node(optimizer, path, graph)
    raw = optimizers.state_dict(optimizer)
    if not _mirrors_groups(raw, optimizer):
        return stateful.capture(live, path, graph)
    owner, keys_by_group, parameters, shapes, state, places = keyed(optimizer, raw, path, graph)
    if owner is None and graph.is_saving and engines.steps(optimizer):  # An engine's master copies have no names.
        stateful.warn_of_engine(path, graph)
    groups = [
        held_values.without_code(group | {"params": None}) | {"params": Roster(keys)}
        for group, keys in zip(raw["param_groups"], keys_by_group, strict=True)
    ]
    parameter_of = dict(zip(shapes, parameters, strict=False))
    info: dict[str, Any] = {
        "module": owner,
        "shapes": Roster(shapes),
        "frozen": Roster([key for key in parameter_of if not parameter_of[key].requires_grad]),
        "gradients": bool([parameter for parameter in parameters if parameter.grad is not None]),
        "defaults": hyperparameters.storable_defaults(optimizer),
    }
    if places:
        info[marks.PLACE] = places
    if info["gradients"] and parameter_flags.are_zeroed(parameters):
        info["zeroed"] = True
    if not strides.are_all_row_major(state.values(), parameters):
        _convert_unusual_state(state, parameter_of, info, type(optimizer), path, graph)
    numbers, held = optimizer_attributes.capture(optimizer, raw)
    if numbers:
        info[optimizer_attributes.FACT] = numbers
    if held:
        raw = raw | {optimizer_attributes.KEY: held}
    return Node("optimizer", _class_name(optimizer), raw | {"state": Table(state), "param_groups": groups}, info)


def _convert_unusual_state(
    state: dict[Key, Any],
    parameter_of: dict[Key, Any],
    info: dict[str, Any],
    cls: type,
    path: str,
    graph: ComponentGraph,
) -> None:
    """Turns the helper objects in `state` into data, and adds to `info` the strides that a restore has to be told."""
    unrebuildable: dict[type, bool] = {}
    unusual_strides = {}
    for key, parameter_state in state.items():
        if isinstance(parameter_state, dict):
            if set(map(type, parameter_state.values())) != {torch.Tensor}:
                state[key] = held_values.parameter_state_as_data(parameter_state, cls, unrebuildable)
            if found := strides.unusual(state[key], parameter_of.get(key)):
                unusual_strides[key] = found
    if unusual_strides:
        info[strides.FACT] = unusual_strides
    for helper, has_attributes in unrebuildable.items():
        advice = loaded_classes.advice(helper.__qualname__, has_attributes)
        graph.warn(f"{path} keeps a {helper.__qualname__} in its state, which a restore can't rebuild: {advice}.")


def plan_restore(live: Any, stored: Any, path: str, planner: Planner) -> Action:
    optimizer = optimizers.unwrap(live)
    if engines.is_engine(optimizer) or engines.steps(optimizer):
        return stateful.refuse_engine(path, planner)
    if not _mirrors_groups(optimizers.state_dict(optimizer), optimizer):
        return stateful.plan_restore(live, stored, path, planner)
    class_name = _class_name(optimizer)
    if isinstance(stored, Node) and stored.kind == "optimizer":
        state_dict = stored.state
        info = stored.info
        is_other_class = stored.name != class_name
    else:  # It is from another tool's file, or was saved as a bare state dict.
        state_dict = flat_optimizer.unflattened(stored)
        info = {}
        is_other_class = False
    if is_other_class or not has_usable_keys(state_dict):
        planner.findings.differs(path, stored, class_name)
        return do_nothing
    if not info:
        problem = hyperparameters.sign_of_other_class(state_dict["param_groups"], optimizers.local(optimizer))
        if problem:
            planner.findings.mismatch(path, problem)
            return do_nothing
    return _OptimizerRestore(optimizer, state_dict, info, path, planner).plan()


class _OptimizerRestore:
    """Plans the restore of one optimizer, and owns the thunks from which its new state dict is put together."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        stored: dict[str, Any],
        info: dict[str, Any],
        path: str,
        planner: Planner,
    ) -> None:
        self._optimizer = optimizer
        self._stored = stored
        self._path = path
        self._planner = planner
        self._info = info
        self._added_groups = added_groups.find(optimizer, stored["param_groups"], info.get("module"), planner)
        self._groups = optimizer.param_groups + self._added_groups
        self._owner: str | None = info.get("module")
        self._stored_shapes: dict[Key, Shape | None] = info.get("shapes", {})
        self._stored_group_of: dict[Key, int] = {
            key: number for number, group in enumerate(stored["param_groups"]) for key in group["params"]
        }
        self._live_state = optimizers.local(optimizer).state
        self._casts = StateCasts(optimizer, info, path, planner)
        # The planned state of each live parameter, by its position.
        self._states: dict[int, dict[Any, Thunk]] = {}
        # The state tensors of FSDP1's flat parameters, by position and name. Several slots fill each of them.
        self._flat_tensors: dict[tuple[int, Any], torch.Tensor] = {}

    def plan(self) -> Action:
        planner = self._planner
        live_groups = self._groups
        slots = slots_of(live_groups, planner.graph)
        matcher = SlotMatcher(slots, len(live_groups), planner.graph, planner.stored.renames)
        keys = matcher.match(self._stored["param_groups"], self._owner)
        if keys is None:
            stored_sizes = _group_sizes(self._stored["param_groups"])
            sizes = f"in groups of {stored_sizes} parameters; the live groups have {_group_sizes(live_groups)}"
            planner.findings.mismatch(self._path, f"stored by position, {sizes}")
            return do_nothing
        missing_before = len(planner.findings.missing)
        origins = self._plan_slots(slots, keys)
        has_same_parameters = keys == list(self._stored_group_of) and len(planner.findings.missing) == missing_before
        for key in self._stored_group_of.keys() - set(keys):
            if not isinstance(key, OptionalKey):
                planner.findings.unused(f"{self._path}/state/{key}")
        settings = [self._plan_group(number, sorted(stored_groups)) for number, stored_groups in enumerate(origins)]
        extras = self._plan_extras()
        self._compare_flags(slots, keys)
        numbers = self._info.get(optimizer_attributes.FACT)
        held = self._stored.get(optimizer_attributes.KEY)
        if not has_same_parameters:
            held = optimizer_attributes.without_tensors(held, self._path, planner)
        set_attributes = optimizer_attributes.plan(self._optimizer, numbers, held, self._path, planner)
        if self._added_groups:
            planner.findings.note(f"{self._path} was given {len(self._added_groups)} more parameter groups, as stored")

        def load() -> None:
            # An optimizer that wraps this one may share its list of groups, and have added them already.
            for group in self._groups[len(self._optimizer.param_groups) :]:
                self._optimizer.add_param_group(group)
            self._load(settings, extras)
            set_attributes()

        return load

    def _compare_flags(self, slots: list[ParameterSlot], keys: list[Key | None]) -> None:
        flags = self._planner.flags
        if isinstance(self._info.get("gradients"), bool):
            flags.had_gradients(self._path, self._optimizer, self._info["gradients"], "zeroed" in self._info)
        if isinstance(self._info.get("frozen"), list):
            frozen = {key for key in self._info["frozen"] if isinstance(key, str | int)}
            for slot, key in zip(slots, keys, strict=True):
                if key is not None and slot.parameter.requires_grad == (key in frozen):
                    path = "/".join(slot.names[0]).rstrip("/") if slot.names else f"{self._path}/state/{key}"
                    flags.was_otherwise_frozen(path, slot.parameter)

    def _load(self, settings: list[Thunk], extras: Thunk) -> None:
        state_dict = extras()
        for position, planned in self._states.items():
            state_dict["state"][position] = {name: thunk() for name, thunk in planned.items()}
        state_dict["param_groups"] = []
        start = 0
        for group_settings, group in zip(settings, self._optimizer.param_groups, strict=True):
            stop = start + len(group["params"])
            state_dict["param_groups"].append(group_settings() | {"params": list(range(start, stop))})
            start = stop
        has_foreign_loading = optimizers.has_foreign_loading(self._optimizer)
        stored = read_back.digests_of(state_dict) if has_foreign_loading else {}
        optimizers.load_state_dict(self._optimizer, state_dict)
        if has_foreign_loading:
            held = read_back.digests_of(optimizers.state_dict(self._optimizer))
            # An entry that is gone has been converted from an older layout, unless nothing has taken its place.
            is_migration = bool(held.keys() - stored.keys())
            lost = [path for path in read_back.lost(stored, held) if path in held or not is_migration]
            if lost:
                self._planner.findings.inexact(read_back.wording(self._path, lost))

    def _plan_slots(self, slots: list[ParameterSlot], keys: list[Key | None]) -> list[set[int]]:
        """Plans each parameter's state. Returns, for each live group, the stored groups that its parameters were in."""
        findings = self._planner.findings
        checkpoint = self._planner.stored
        # ZeRO keeps state only for this rank's share of the parameters.
        local_ids = set(map(id, optimizers.parameters(optimizers.local(self._optimizer))))
        local_ids.update(id(parameter) for group in self._added_groups for parameter in group["params"])
        origins: list[set[int]] = [set() for _ in self._groups]
        is_torchs = optimizers.has_torchs_step(self._optimizer)
        recorded_strides = self._info.get(strides.FACT)
        places = self._info.get(marks.PLACE)
        for number, (slot, key) in enumerate(zip(slots, keys, strict=True)):
            path = f"{self._path}/state/{slot.key(number, self._owner)}"
            if key is None:
                # Another tool may leave frozen parameters out of its groups, as DeepSpeed does. They have no state.
                if self._info or slot.parameter.requires_grad:
                    findings.absent(path)
                continue
            stored = self._stored["state"].get(key)
            problem = problem_with_state(stored, self._stored_shapes.get(key), slot.shape, is_torchs)
            if problem:
                findings.mismatch(path, problem)
                continue
            if checkpoint.is_per_rank(stored):
                findings.per_rank(path)
                continue
            if isinstance(places, dict) and key in places and places[key] != marks.place_of(slot.parameter):
                findings.mismatch(path, "stored for one shard of the parameter, so it fits only the same layout")
                continue
            if not isinstance(key, NewKey):
                origins[slot.group].add(self._stored_group_of[key])
            is_empty_fsdp1_slice = slot.segment is not None and slot.parameter.numel() == 0
            if stored is not None and id(slot.parameter) in local_ids and not is_empty_fsdp1_slice:
                if recorded_strides and isinstance(recorded_strides, dict):
                    self._planner.keep_strides(strides.recorded(stored, recorded_strides.get(key)))
                elif not self._info and not is_torchs:
                    self._planner.keep_strides(strides.in_file(stored, slot.shape))
                self._plan_parameter(slot, stored, path)
        return origins

    def _plan_parameter(self, slot: ParameterSlot, stored_state: dict[Any, Any], path: str) -> None:
        """Plans one parameter's state, with each tensor placed where the optimizer would have made it."""
        planner = self._planner
        parameter = planner.restored_form(slot.parameter)
        live_state = self._live_state.get(slot.parameter, {})
        planned = self._states.setdefault(slot.position, {})
        group = self._groups[slot.group]
        is_whole = True
        for name, stored in stored_state.items():
            live = live_state.get(name)
            if not isinstance(stored, StoredTensor):
                problem_count = len(planner.findings.missing)
                cls = type(self._optimizer)
                planned[name] = planner.plan_value(stored, f"{path}/{name}", live, device=parameter.device, owner=cls)
                is_whole &= len(planner.findings.missing) == problem_count
            elif not stored.shape and (device := scalar_device(name, stored_state, parameter, group, self._optimizer)):
                # A captured graph goes on using the live tensor. Under FSDP1, several slots would ask for that one.
                like = live if type(live) is torch.Tensor and not slot.segment else None
                planned[name] = planner.plan_value(stored, f"{path}/{name}", like, device=device)
            elif slot.segment and stored.shape == slot.shape:
                if (slot.position, name) not in self._flat_tensors:
                    self._flat_tensors[slot.position, name] = _flat_target(live, parameter, stored.dtype)
                flat = self._flat_tensors[slot.position, name]
                planner.plan_tensor(slot.segment.view(flat), stored, f"{path}/{name}")
                is_cast = self._casts.decide(slot, name, stored, live)
                planned[name] = functools.partial(flat.to, parameter.dtype) if is_cast else given(flat)
            else:
                is_cast = self._casts.decide(slot, name, stored, live)
                planned[name] = planner.plan_parameter_state(slot.parameter, live, stored, is_cast)
        if not is_whole:  # With a part of its state the next step would fail. With none, the optimizer starts it anew.
            del self._states[slot.position]

    def _plan_group(self, number: int, origins: list[int]) -> Thunk:
        """Plans the settings of a live group, given the stored groups that its parameters were in."""
        live = self._groups[number]
        stored_groups = self._stored["param_groups"]
        path = f"{self._path}/param_groups/{number}"
        was_empty = number < len(stored_groups) and not stored_groups[number]["params"]
        if was_empty and not live["params"]:  # With no parameter to go by, it is matched by its position.
            origins = [number]
        has_moved = bool(origins) and number not in origins
        has_scheduler = "initial_lr" in live
        if has_moved and has_scheduler:
            note = f"{path} was group {origins[0]}, and a scheduler's stored rates go by position"
            self._planner.findings.inexact(note)
        defaults = self._info.get("defaults")
        is_new = number >= len(self._optimizer.param_groups)
        group = hyperparameters.LiveGroup(
            self._optimizer, number, live, defaults if isinstance(defaults, dict) else {}, is_new
        )
        return hyperparameters.plan_settings(group, [stored_groups[origin] for origin in origins], path, self._planner)

    def _plan_extras(self) -> Thunk:
        """Plans a state dict of whatever the optimizer stored besides its groups and its parameters' state."""
        extra_state = {key: value for key, value in self._stored["state"].items() if key not in self._stored_group_of}
        known = ("state", "param_groups", optimizer_attributes.KEY)
        extra_entries = {key: value for key, value in self._stored.items() if key not in known}
        if not extra_state and not extra_entries:  # Planning an empty dict would count as something that fits.
            return lambda: {"state": {}}
        return self._planner.plan_value(extra_entries | {"state": extra_state}, self._path, owner=type(self._optimizer))


def _flat_target(live: Any, flat_parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor that holds one kind of state for a flat parameter. A new one is zeroed, as no read fills padding."""
    if isinstance(live, torch.Tensor) and live.dtype == dtype and live.shape == flat_parameter.shape:
        return live
    return torch.zeros_like(flat_parameter.detach(), dtype=dtype)


def _class_name(optimizer: torch.optim.Optimizer) -> str:
    return type(optimizers.local(optimizer)).__qualname__


def _group_sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _has_torch_layout(state_dict: Any) -> bool:
    if not isinstance(state_dict, dict) or not isinstance(state_dict.get("state"), dict):
        return False
    groups = state_dict.get("param_groups")
    if not isinstance(groups, list):
        return False
    return all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)


def _mirrors_groups(state_dict: Any, optimizer: torch.optim.Optimizer) -> bool:
    """Whether a live optimizer's state dict is laid out as torch's are. If not, it is treated as any other object."""
    if not _has_torch_layout(state_dict):
        return False
    return _group_sizes(state_dict["param_groups"]) == _group_sizes(optimizer.param_groups)


def has_usable_keys(stored: Any) -> bool:
    """Whether a stored value is laid out as torch's state dicts are, with a name or a number for each parameter."""
    if not _has_torch_layout(stored):
        return False
    return all(isinstance(key, str | int) for group in stored["param_groups"] for key in group["params"])
