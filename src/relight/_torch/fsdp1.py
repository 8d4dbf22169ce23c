"""Reads and fills each rank's own part of a model under FSDP1, without gathering it as FSDP1's state dicts do.

FSDP1 flattens the parameters of each wrapped unit, joins them into one *flat parameter*, and gives each rank one range
of that. The unit's *handle* is FSDP1's record of how it did so. This file turns the range back into boxes of the
original parameters, so that a checkpoint looks as if the model had never been flattened.
"""

import collections
import math
from typing import Any, NamedTuple

import torch
from torch import nn

from relight._base.boxes import Shape
from relight._torch.sharding import Sharded, family_of
from relight._torch.tensors import as_boxes
from relight._torch.wrappers import Anatomy, belongs_to_torch, has_foreign_hooks

_CLASS = "FullyShardedDataParallel"


class Segment(NamedTuple):
    """The range of one original parameter that lies in this rank's flat tensor. It may be empty.

    Attributes:
        keys: The parameter's keys in the unwrapped model's state dict. A tied parameter has more than one.
        shape: The shape of the whole original parameter.
        first: Where the range begins in the flattened original.
        numel: The length of the range.
        local_offset: Where the range begins in this rank's flat tensor.
        family: The lowest of the ranks that hold the parameter between them.
    """

    keys: tuple[str, ...]
    shape: Shape
    first: int
    numel: int
    local_offset: int
    family: int

    def view(self, local: torch.Tensor) -> Sharded:
        """Shows the range as boxes of the original parameter, which share the memory of `local`.

        `local` is this rank's flat tensor, or one that is laid out like it, such as an optimizer's moment.
        """
        flat = local.detach().view(-1).narrow(0, self.local_offset, self.numel)
        shards = list(as_boxes(flat, self.shape, self.first))
        return Sharded(local.dtype, self.shape, shards, self.family, local.device.type, identity=id(shards))


def is_used(anatomy: Anatomy) -> bool:
    return bool(anatomy.wrapped_in(_CLASS))


def segments(anatomy: Anatomy) -> dict[torch.Tensor, list[Segment]]:
    """Returns the segments that make up each parameter that an optimizer sees.

    An optimizer sees the flat parameters, or with `use_orig_params=True` a slice of one for each original.
    """
    found: dict[torch.Tensor, list[Segment]] = {}
    for handle, own_segments in _handles_with_segments(anatomy):
        if handle._use_orig_params:
            for parameter, segment in zip(handle.flat_param._params, own_segments, strict=True):
                found[parameter] = [segment._replace(local_offset=0)]
        else:
            found[handle.flat_param] = own_segments
    return found


def state_dict(anatomy: Anatomy) -> dict[str, Any]:
    """Returns the state dict of the unwrapped model, with a `Sharded` view of this rank's part of each parameter."""
    state: dict[str, Any] = collections.OrderedDict()
    vars(state)["_metadata"] = {prefix[:-1]: {"version": module._version} for prefix, module in anatomy.modules}
    views_by_prefix = _views_by_prefix(anatomy)
    for prefix, module in anatomy.modules:
        views = views_by_prefix.get(prefix, {})
        state.update(views)
        # The module itself supplies the rest: buffers, extra state, and the parameters that FSDP1 ignores.
        own: dict[str, Any] = {}
        module._save_to_state_dict(own, prefix, False)
        own.pop(prefix + "_flat_param", None)
        state.update({key: value for key, value in own.items() if key not in views})
    return state


def has_unreduced_gradients(anatomy: Anatomy) -> bool:
    """Whether a unit holds a full-sized gradient that the ranks have yet to average, as it does under `no_sync`."""
    flats = [handle.flat_param for handle in _handles(anatomy)]
    return any(flat.grad is not None and flat.grad.shape != flat._sharded_size for flat in flats)


def finish_loading(anatomy: Anatomy, state: dict[str, Any]) -> None:
    """Completes a restore once the shards are filled: drops stale gathered parameters, and sets any extra state."""
    for handle in _handles(anatomy):
        # An evaluation leaves the old parameters gathered, and the next forward pass would use them.
        is_gathered = _has_run(handle) and handle.uses_sharded_strategy and not handle.needs_unshard()
        if is_gathered:
            handle.reshard(free_unsharded_flat_param=True)
    for prefix, module in anatomy.modules:
        key = prefix + "_extra_state"
        if key in state:
            module.set_extra_state(state[key])


def with_skipped_code(anatomy: Anatomy) -> list[str]:
    """Returns the prefixes of the modules with hooks or overrides that `state_dict` and `finish_loading` pass over."""
    found = []
    for prefix, module in anatomy.modules:
        cls = type(module)
        has_overrides = not all(map(belongs_to_torch, (cls.state_dict, cls.load_state_dict, cls._load_from_state_dict)))
        if has_overrides or has_foreign_hooks(module):
            found.append(prefix)
    is_root_hooked = any(map(has_foreign_hooks, anatomy.wrappers))
    return ["", *found] if is_root_hooked and "" not in found else found


def _views_by_prefix(anatomy: Anatomy) -> dict[str, dict[str, Sharded]]:
    """Returns the view of each sharded parameter, by the prefix of its module and then by its key."""
    views: dict[str, dict[str, Sharded]] = {}
    for handle, own_segments in _handles_with_segments(anatomy):
        # Once the unit has run, the flat parameter may be gathered, but `_local_shard` is always this rank's range.
        local = handle.flat_param._local_shard if _has_run(handle) else handle.flat_param
        for segment in own_segments:
            view = segment.view(local)
            for key in segment.keys:
                prefix = key[: key.rfind(".") + 1]
                views.setdefault(prefix, {})[key] = view
    return views


def _has_run(handle: Any) -> bool:
    return hasattr(handle.flat_param, "_local_shard")


def _handles(anatomy: Anatomy) -> list[Any]:
    """Returns the handle of each unit that has parameters of its own."""
    return [unit._handle for unit in anatomy.wrapped_in(_CLASS) if unit._handle]


def _handles_with_segments(anatomy: Anatomy) -> list[tuple[Any, list[Segment]]]:
    prefixes: dict[nn.Module, list[str]] = collections.defaultdict(list)
    for prefix, module in anatomy.modules:
        prefixes[module].append(prefix)
    return [(handle, _segments_of(handle, prefixes)) for handle in _handles(anatomy)]


def _segments_of(handle: Any, prefixes: dict[nn.Module, list[str]]) -> list[Segment]:
    """Returns a segment for each original parameter of a unit. `prefixes` has every name of each module."""
    flat = handle.flat_param
    family = family_of(handle.process_group)
    found = []
    for info, shape, shard in zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True):
        ties = [
            tie
            for tie in flat._shared_param_infos
            if tie.prim_module is info.module and tie.prim_param_name == info.param_name
        ]
        keys = tuple(prefix + owner.param_name for owner in (info, *ties) for prefix in prefixes[owner.module])
        # The shard's numbers are None for a parameter that lies wholly on other ranks.
        segment = Segment(
            keys=keys,
            shape=tuple(shape),
            first=shard.intra_param_start_idx or 0,
            numel=min(shard.numel_in_shard or 0, math.prod(shape)),
            local_offset=shard.offset_in_shard or 0,
            family=family,
        )
        found.append(segment)
    return found
