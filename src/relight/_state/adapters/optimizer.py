"""Optimizers. State is keyed by parameter name, or by position for a parameter that has none."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from relight._base.boxes import Shape
from relight._base.tree import Node, PerRank
from relight._source.stored_tensors import StoredTensor
from relight._state.adapters import flat_optimizer, hyperparameters, stateful
from relight._state.component_graph import ComponentGraph, Name
from relight._state.report import Thunk, given
from relight._state.tensor_tables import Roster, Table
from relight._torch import optimizers
from relight._torch.fsdp1 import Segment
from relight._torch.wrappers import WRAPPER_PARTS

if TYPE_CHECKING:
    from relight._state.restore_planner import RestorePlanner

Key = str | int

# State that has one element for each of the parameter's, in every optimizer of torch's that uses the name.
_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf", "ax"}
# What `named_parameters()` of a wrapped model adds to the names that an optimizer keeps.
_WRAPPERS = re.compile(rf"^((module|_orig_mod)\.)+|\b({'|'.join(WRAPPER_PARTS)})\.")


class _Slot(NamedTuple):
    """A parameter as a checkpoint knows it. One of FSDP1's holds several."""

    position: int  # of the live parameter
    group: int
    parameter: torch.Tensor
    names: list[Name]
    segment: Segment | None = None

    @property
    def shape(self) -> Shape | None:
        if type(self.parameter) is not torch.nn.Parameter and torch.nn.parameter.is_lazy(self.parameter):
            return None
        return torch.Size(self.segment.shape) if self.segment else self.parameter.shape


def matches(live: Any) -> bool:
    return isinstance(live, torch.optim.Optimizer)


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    optimizer = optimizers.unwrap(live)
    raw = optimizers.state_dict(optimizer)
    if not _is_usual(raw, optimizer):
        return stateful.capture(live, path, graph)
    slots = _slots(optimizer, graph)
    owners = {slot.names[0][0] for slot in slots if slot.names and slot.names[0][1]}
    owner = owners.pop() if len(owners) == 1 else None
    ids = [key for group in raw["param_groups"] for key in group["params"]]
    members: list[list[Key]] = [[] for _ in raw["param_groups"]]
    rest, state, shapes = dict(raw["state"]), {}, {}
    for number, slot in enumerate(slots):
        key = _key(slot.names[0], owner) if slot.names else number
        members[slot.group].append(key)
        shapes[key] = slot.shape
        rest.pop(ids[slot.position], None)
        if (own := raw["state"].get(ids[slot.position])) is not None:
            state[key] = _cut(own, slot.segment, slot.parameter) if slot.segment else own
    state |= {key: value for key, value in rest.items() if not isinstance(key, int)}
    groups = [group | {"params": Roster(keys)} for group, keys in zip(raw["param_groups"], members, strict=True)]
    info = {"module": owner, "shapes": Roster(shapes)}
    return Node("optimizer", _class_name(optimizer), raw | {"state": Table(state), "param_groups": groups}, info)


def fit(live: Any, stored: Any, path: str, planner: "RestorePlanner") -> Callable[[], None]:
    optimizer = optimizers.unwrap(live)
    if not _is_usual(optimizers.state_dict(optimizer), optimizer):
        return stateful.fit(live, stored, path, planner)
    name, info, state = _class_name(optimizer), {}, flat_optimizer.unflattened(stored)
    if isinstance(stored, Node) and stored.kind == "optimizer":
        if stored.name != name:
            return planner.differs(path, stored, name)
        info, state = stored.info, stored.state
    if not _is_usual(state):
        return planner.differs(path, stored, name)
    if not info and (problem := hyperparameters.other_class(state["param_groups"], optimizers.local(optimizer))):
        return planner.mismatch(path, problem)
    return _OptimizerFit(optimizer, state, info, path, planner).plan()


class _OptimizerFit:
    def __init__(
        self, optimizer: Any, stored: dict[str, Any], info: dict[str, Any], path: str, planner: "RestorePlanner"
    ):
        self.optimizer, self.stored, self.info, self.path, self.planner = optimizer, stored, info, path, planner
        self.slots = _slots(optimizer, planner.graph)
        self.group_of = {key: g for g, group in enumerate(stored["param_groups"]) for key in group["params"]}
        self.live_state = optimizers.local(optimizer).state

    def plan(self) -> Callable[[], None]:
        planner, optimizer, stored = self.planner, self.optimizer, self.stored
        keys = self._match()
        if keys is None:
            sizes = [[len(group["params"]) for group in s] for s in (stored["param_groups"], optimizer.param_groups)]
            counts = f"in groups of {sizes[0]} parameters; the live groups have {sizes[1]}"
            return planner.mismatch(self.path, f"stored by position, {counts}")
        local = {id(parameter) for parameter in optimizers.parameters(optimizers.local(optimizer))}
        sources: list[set[int]] = [set() for _ in optimizer.param_groups]
        states: dict[int, dict[Any, Thunk]] = {}
        flat: dict[tuple[int, Any], torch.Tensor] = {}
        for number, (slot, key) in enumerate(zip(self.slots, keys, strict=True)):
            where = f"{self.path}/state/{_key(slot.names[0], self.info.get('module')) if slot.names else number}"
            own = stored["state"].get(key)
            if key is None:
                planner.absent(where)
            elif problem := self._misfit(slot, key, own):
                planner.mismatch(where, problem)
            elif not planner.is_per_rank(own, where):
                sources[slot.group].add(self.group_of[key])
                # ZeRO leaves other ranks' parameters alone, and FSDP1 those of which it has no slice here.
                if (
                    own is not None
                    and id(slot.parameter) in local
                    and not (slot.segment and not slot.parameter.numel())
                ):
                    states.setdefault(slot.position, {}).update(self._state(slot, own, where, flat))
        for spare in self.group_of.keys() - set(keys):
            planner.unused(f"{self.path}/state/{spare}")
        groups = [self._settings(number, sorted(found)) for number, found in enumerate(sources)]
        loose = {key: value for key, value in stored["state"].items() if key not in self.group_of}
        others = {key: value for key, value in stored.items() if key not in ("state", "param_groups")}
        extras = planner.rebuild(others | {"state": loose}, self.path) if others or loose else lambda: {"state": {}}

        def apply() -> None:
            state = extras()
            state["state"] |= {n: {key: thunk() for key, thunk in own.items()} for n, own in states.items()}
            state["param_groups"], first = [], 0
            for settings, group in zip(groups, optimizer.param_groups, strict=True):
                state["param_groups"].append(settings() | {"params": list(range(first, first + len(group["params"])))})
                first += len(group["params"])
            optimizers.load_state_dict(optimizer, state)

        return apply

    def _settings(self, number: int, sources: list[int]) -> Thunk:
        """For a live group, given the stored groups that its parameters were in."""
        live, stored = self.optimizer.param_groups[number], self.stored["param_groups"]
        path = f"{self.path}/param_groups/{number}"
        if not live["params"] and number < len(stored) and not stored[number]["params"]:
            sources = [number]
        if sources and number not in sources and "initial_lr" in live:
            self.planner.inexact(f"{path} was group {sources[0]}, and a scheduler's stored rates go by position")
        return hyperparameters.fit(live, [stored[source] for source in sources], path, self.planner)

    def _match(self) -> list[Key | None] | None:
        """The stored key for each slot. None if positions have to decide and the groups differ."""
        keys = list(self.group_of)
        by_name: dict[str, Key] = {key: key for key in keys if isinstance(key, str)}
        if owner := self.info.get("module"):
            in_full: dict[str, Key] = {f"{owner}/{key}": key for key in by_name}
            # Where the owner is being restored too, another module's parameter of the same name is no match.
            if owner in map(self.planner.names.component, self.planner.graph.modules):
                by_name = {name: key for name, key in by_name.items() if "/" in name}
            by_name |= in_full
        elif not by_name and (labels := _labels(self.stored["param_groups"])):
            for spelled in (labels, {_WRAPPERS.sub("", name): key for name, key in labels.items()}):
                labelled = self._look_up(spelled)
                if None not in labelled and len(set(labelled)) == len(labelled):
                    return labelled
        found = self._look_up(by_name)
        if by_name and all(slot.names for slot in self.slots) and all(isinstance(key, str) for key in keys):
            return found
        sizes = [0] * len(self.optimizer.param_groups)
        for slot in self.slots:
            sizes[slot.group] += 1
        if sizes != [len(group["params"]) for group in self.stored["param_groups"]] or len(keys) != len(found):
            return found if any(key is not None for key in found) else None
        # What has no name on one side or the other is paired off in order.
        taken = set(found)
        free = (key for key in keys if key not in taken)
        rest = [next(free) if key is None else None for key in found]
        return [
            key if key is not None else spare if isinstance(spare, int) or not slot.names else None
            for slot, key, spare in zip(self.slots, found, rest, strict=True)
        ]

    def _look_up(self, by_name: dict[str, Key]) -> list[Key | None]:
        found: list[Key | None] = []
        for slot in self.slots:
            paths = [self.planner.names.stored(f"{path}/{key}") for path, key in slot.names]
            candidates = (*paths, *(path.rpartition("/")[2] for path in paths))
            found.append(next((by_name[name] for name in candidates if name in by_name), None))
        return found

    def _misfit(self, slot: _Slot, key: Key, own: Any) -> str | None:
        shape, was = slot.shape, self.info.get("shapes", {}).get(key)
        if own is not None and not isinstance(own, dict | PerRank):
            return "stored as something other than a dict"
        if was is None and shape is not None and isinstance(own, dict):
            was = _other_shape(own, shape)
        if shape is None or was is None or was == shape:
            return None
        return f"stored for a parameter of shape {list(was)}, live {list(shape)}"

    def _state(self, slot: _Slot, own: dict[Any, Any], path: str, flat: dict[Any, torch.Tensor]) -> dict[Any, Thunk]:
        """Thunks for one parameter's state, each tensor placed as the optimizer would have made it."""
        planner, shape = self.planner, slot.shape
        parameter = planner.future(slot.parameter)
        live = self.live_state.get(slot.parameter, {})
        group = self.optimizer.param_groups[slot.group]
        thunks: dict[Any, Thunk] = {}
        for name, stored in own.items():
            old = live.get(name)
            if not isinstance(stored, StoredTensor):
                thunks[name] = planner.rebuild(stored, f"{path}/{name}", like=old, device=parameter.device)
            elif name == "step" and not stored.shape:
                on_device = group.get("capturable") or group.get("fused")
                thunks[name] = given(planner.fresh(stored, device=parameter.device if on_device else "cpu"))
            elif slot.segment and stored.shape == shape:
                if (slot.position, name) not in flat:
                    fits = isinstance(old, torch.Tensor) and old.dtype == stored.dtype and old.shape == parameter.shape
                    flat[slot.position, name] = (
                        old if fits else torch.zeros_like(parameter.detach(), dtype=stored.dtype)
                    )
                planner.tensor(slot.segment.view(flat[slot.position, name]), stored, f"{path}/{name}")
                thunks[name] = given(flat[slot.position, name])
            else:
                # State that had its parameter's dtype follows a cast of it, or the next step would fail.
                cast = planner.cast.get(id(slot.parameter)) == stored.dtype
                thunks[name] = planner.companion(parameter, old, stored, cast)
        return thunks


def _slots(optimizer: torch.optim.Optimizer, graph: ComponentGraph) -> list[_Slot]:
    slots: list[_Slot] = []
    names, segments, position = graph.names, graph.segments, 0
    for group, settings in enumerate(optimizer.param_groups):
        for parameter in settings["params"]:
            if id(parameter) in segments:
                path, parts = segments[id(parameter)]
                slots += [_Slot(position, group, parameter, [(path, key) for key in p.keys], p) for p in parts]
            else:
                slots.append(_Slot(position, group, parameter, names.get(id(parameter), [])))
            position += 1
    return slots


def _labels(groups: list[dict[str, Any]]) -> dict[str, Key]:
    """The keys by name, for an optimizer that was given named parameters and stored by position."""
    return {
        name: key
        for group in groups
        if isinstance(group.get("param_names"), list)
        for name, key in zip(group["param_names"], group["params"], strict=False)
        if isinstance(name, str)
    }


def _other_shape(state: dict[Any, Any], shape: Shape) -> Shape | None:
    """In another tool's file only the state can tell that its parameter had another shape than `shape`."""
    shapes = {name: value.shape for name, value in state.items() if isinstance(value, StoredTensor)}
    allowed = (shape, ()) if shape in shapes.values() else (shape,)  # NovoGrad's second moment is one number
    wrong = [other for name, other in shapes.items() if name in _ELEMENTWISE and other not in allowed]
    if not wrong and "n_iter" not in state and shape not in shapes.values():  # L-BFGS flattens all into one
        wrong = [other for other in shapes.values() if not set(other) <= {1, *shape}]
    return wrong[0] if wrong else None


def _key(name: Name, owner: str | None) -> str:
    path, key = name
    return key if path == owner else f"{path}/{key}"


def _cut(state: dict[Any, Any], segment: Segment, parameter: torch.Tensor) -> dict[Any, Any]:
    """One original parameter's part of a flat parameter's state. Each gets its own `step`, or they would be tied."""
    return state | {
        name: segment.view(value) if value.shape == parameter.shape else value.clone()
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }


def _class_name(optimizer: torch.optim.Optimizer) -> str:
    return type(optimizers.local(optimizer)).__qualname__


def _is_usual(state: Any, optimizer: torch.optim.Optimizer | None = None) -> bool:
    """Whether a state dict has torch's layout."""
    if not (isinstance(state, dict) and isinstance(state.get("state"), dict)):
        return False
    groups = state.get("param_groups")
    if not (
        isinstance(groups, list) and all(isinstance(g, dict) and isinstance(g.get("params"), list) for g in groups)
    ):
        return False
    if optimizer is None:
        return all(isinstance(key, str | int) for group in groups for key in group["params"])
    return [len(group["params"]) for group in groups] == [len(group["params"]) for group in optimizer.param_groups]
