"""Foresees what the first save will hold, so that its memory and its JSON can be made ready while training goes on."""

from collections.abc import Mapping
from typing import Any

import torch

from relight._state.capture import Captured, Data
from relight._state.component_graph import Trainable, address_of, contents
from relight._torch import optimizers
from relight._torch.sharding import Sharded, local_part

_HEADER_ENTRY = 200  # bytes, which is enough for most tensors' names and shapes
_PASSIVE = (torch.Tensor, torch.nn.Module, Trainable, dict, list, tuple)


def passive_components(state: Mapping[str, Any]) -> dict[str, Any]:
    """The components that are made of tensors, modules and optimizers. Asking a loader for its state may start it."""
    return {
        name: component
        for name, component in state.items()
        if all(isinstance(value, _PASSIVE) or optimizers.is_optimizer(value) for _, value in contents(component, name))
    }


def size_outside(captured: Captured, components: Mapping[str, Any]) -> int:
    """The bytes that have been captured from other components than those."""
    items = zip(captured.components, captured.data, strict=True)
    return sum(part.nbytes + _HEADER_ENTRY for name, data in items if name not in components for part in _parts(data))


def snapshot_size(captured: Captured, others: int, world_size: int) -> int:
    """About how many bytes this rank will write of `captured`, of `others` more, and of optimizer state yet to come."""
    graph = captured.graph
    own: list[int] = []
    shareable = [others]
    # ZeRO's state is in plain tensors, of which each rank has different ones.
    sharded_state = {
        address_of(value)
        for optimizer in graph.optimizers
        if (inner := optimizers.local(optimizer)) is not optimizer
        for state in inner.state.values()
        for value in state.values()
        if isinstance(value, torch.Tensor)
    }
    for data in captured.data:
        is_own = isinstance(data, Sharded) or (isinstance(data, torch.Tensor) and address_of(data) in sharded_state)
        (own if is_own else shareable).extend(part.nbytes + _HEADER_ENTRY for part in _parts(data))
    for optimizer in graph.optimizers:
        for parameter, count in _state_to_come(optimizers.local(optimizer)):
            local = local_part(parameter)
            is_own = local is not parameter or optimizers.local(optimizer) is not optimizer
            (own if is_own else shareable).extend([local.nbytes + 2 * _HEADER_ENTRY] * count)
    if world_size > 1 and graph.replicas():  # The ranks take turns at whole tensors.
        return sum(own) + min(sum(shareable), sum(shareable) // world_size + max(shareable))
    return sum(own) + sum(shareable)


def devices_of(captured: Captured) -> set[torch.device]:
    tensors: list[Any] = captured.data
    if set(map(type, tensors)) != {torch.Tensor}:  # A save may be waiting, so plain tensors are spared a call each.
        tensors = [part for data in captured.data for part in _parts(data)]
    return {tensor.device for tensor in tensors}


def _parts(data: Data) -> list[torch.Tensor]:
    if isinstance(data, Sharded):
        return [shard for _, shard in data.shards]
    return [data] if isinstance(data, torch.Tensor) else []


def _state_to_come(optimizer: torch.optim.Optimizer) -> list[tuple[torch.Tensor, int]]:
    """For one of torch's optimizers before its first step, each parameter and how many like it the state will have."""
    if optimizer.state or not optimizers.has_torchs_step(optimizer):
        return []
    found = []
    for group in optimizer.param_groups:
        count = 2 * ("betas" in group) + bool(group.get("amsgrad")) + bool(group.get("momentum"))
        found += [(parameter, count) for parameter in group["params"] if parameter.requires_grad]
    return found
