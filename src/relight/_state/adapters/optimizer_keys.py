"""Puts an optimizer's state under the keys that a checkpoint has for its parameters, in place of torch's numbers."""

import itertools
from typing import Any, NamedTuple

import torch

from relight._base.boxes import Shape
from relight._state.adapters.optimizer_slots import Key, slots_of, sole_module
from relight._state.component_graph import ComponentGraph
from relight._state.marked_shards import marked_state
from relight._torch import marks, optimizers
from relight._torch.fsdp1 import Segment


class Keyed(NamedTuple):
    """An optimizer's parameters and their state, as a checkpoint knows them."""

    owner: str | None  # See `sole_module`.
    keys_by_group: list[list[Key]]
    parameters: list[torch.Tensor]  # One for each key.
    shapes: dict[Key, Shape | None]
    state: dict[Key, Any]
    places: dict[Key, Any]  # Where a marked parameter lies, if its state fits no other shard.


def keyed(optimizer: torch.optim.Optimizer, raw: dict[str, Any], path: str, graph: ComponentGraph) -> Keyed:
    """Gives new keys to the optimizer's state dict `raw`, whose groups have to be as large as the live ones."""
    torch_ids = [torch_id for group in raw["param_groups"] for torch_id in group["params"]]
    states = list(map(raw["state"].get, torch_ids))
    found = _of_one_plain_module(optimizer, states, graph) or _slot_by_slot(optimizer, states, path, graph)
    # Some optimizers keep state that is no parameter's under keys of their own.
    if unclaimed := {key for key in raw["state"].keys() - torch_ids if not isinstance(key, int)}:
        found.state.update({key: value for key, value in raw["state"].items() if key in unclaimed})
    return found


def _of_one_plain_module(optimizer: torch.optim.Optimizer, states: list[Any], graph: ComponentGraph) -> Keyed | None:
    """A short cut through `_slot_by_slot`, for ordinary parameters that all have names in one module.

    Training waits while thousands of them are looked up, so this calls no Python function for each.
    """
    parameters = optimizers.parameters(optimizer)
    if graph.segments or marks.in_use() or set(map(type, parameters)) != {torch.nn.Parameter}:
        return None
    identities = list(map(id, parameters))
    for owner, anatomy in graph.modules.items():
        first_keys = anatomy.first_keys()
        if first_keys.keys().isdisjoint(identities):
            continue
        keys: list[Any] = list(map(first_keys.get, identities))
        if None in keys:
            return None
        remaining = iter(keys)
        keys_by_group = [list(itertools.islice(remaining, len(group["params"]))) for group in optimizer.param_groups]
        shapes: dict[Key, Shape | None] = {key: each.shape for key, each in zip(keys, parameters, strict=True)}
        state = {key: own for key, own in zip(keys, states, strict=True) if own is not None}
        return Keyed(owner, keys_by_group, parameters, shapes, state, {})
    return None


def _slot_by_slot(optimizer: torch.optim.Optimizer, states: list[Any], path: str, graph: ComponentGraph) -> Keyed:
    slots = slots_of(optimizer.param_groups, graph)
    found = Keyed(sole_module(slots), [[] for _ in optimizer.param_groups], [], {}, {}, {})
    incomplete_states = {tensor.rpartition("/")[0] for tensor in graph.incomplete}
    for number, slot in enumerate(slots):
        key = slot.key(number, found.owner)
        found.keys_by_group[slot.group].append(key)
        found.parameters.append(slot.parameter)
        found.shapes[key] = slot.shape
        state = states[slot.position]
        if marks.of(slot.parameter):
            is_incomplete = f"{path}/state/{key}" in incomplete_states
            state, fits_only_here = marked_state(slot.parameter, state, is_incomplete)
            if fits_only_here:
                found.places[key] = marks.place_of(slot.parameter)
        if state is None:
            continue
        if slot.segment:
            state = _segment_state(state, slot.segment, slot.parameter)
        found.state[key] = state
    return found


def _segment_state(state: dict[Any, Any], segment: Segment, flat_parameter: torch.Tensor) -> dict[Any, Any]:
    """One original parameter's part of the state of a flat parameter."""
    part = dict(state)
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            continue
        if value.shape == flat_parameter.shape:
            part[name] = segment.view(value)
        else:  # Each part gets its own `step`, or they would be stored as tied.
            part[name] = value.clone()
    return part
