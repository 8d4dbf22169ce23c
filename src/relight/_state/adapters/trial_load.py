"""Finds out what a module's `load_state_dict` would make of stored entries, without touching the module or the disk."""

import collections
import copy
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from relight._base.tree import PerRank, map_tree
from relight._source.stored_tensors import StoredTensor
from relight._torch.wrappers import load_leniently


class Trial(NamedTuple):
    """The keys that `load_state_dict` would report."""

    missing: list[str]
    unexpected: list[str]
    sources: dict[str, str]  # For each parameter into which a stored tensor is copied as it is, that tensor's key.


class _CopyWatcher(TorchFunctionMode):
    """Records which tensor is copied into which, by their `id`."""

    def __init__(self) -> None:
        super().__init__()
        self.source_of: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_:
            self.source_of[id(args[0])] = id(args[1])
        return func(*args, **(kwargs or {}))


def trial_load(module: nn.Module, stored: dict[str, Any], versions: Any) -> Trial | None:
    """Loads meta tensors into a copy of `module` on the meta device. Returns None if that fails.

    `versions` is the `_metadata` of the state dict, by which a module's code tells an older layout.
    """
    try:
        hollow_module = _hollow_copy(module)
    except Exception:  # A user's module may hold anything, including what can't be copied.
        return None
    state = map_tree(_hollow_value, collections.OrderedDict(stored))
    state._metadata = copy.deepcopy(versions)
    given = dict(state)  # Holding the tensors keeps their `id` from being used again.
    try:
        with warnings.catch_warnings(), _CopyWatcher() as watcher:
            warnings.simplefilter("ignore")
            result = load_leniently(hollow_module, state)
        key_of = {id(value): key for key, value in given.items()}
        copied = {key: watcher.source_of.get(id(parameter), 0) for key, parameter in hollow_module.named_parameters()}
        sources = {key: key_of[source] for key, source in copied.items() if source in key_of}
        return Trial(list(result.missing_keys), list(result.unexpected_keys), sources)
    except Exception as error:
        if "meta tensor" in str(error):  # A hook that needs real values can only be tried on them, so it is trusted.
            return Trial([], [], {})
        return None


def _hollow_copy(module: nn.Module) -> nn.Module:
    # `deepcopy` takes what its memo has for an `id` in place of copying that object.
    memo: dict[int, Any] = {}
    for buffer in module.buffers():
        memo[id(buffer)] = torch.empty_like(buffer, device="meta")
    for parameter in module.parameters():
        memo[id(parameter)] = nn.Parameter(torch.empty_like(parameter, device="meta"), requires_grad=False)
    return copy.deepcopy(module, memo)


def _hollow_value(value: Any) -> Any:
    if isinstance(value, StoredTensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, PerRank):
        return value.first
    return value
