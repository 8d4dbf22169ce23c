"""Gets state into and out of optimizers, without calling `step()`, casting a tensor, or gathering for ZeRO.

"ZeRO" is torch's `ZeroRedundancyOptimizer`. It knows all the parameters, but keeps the state of this rank's share of
them in an ordinary optimizer inside it.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from relight._torch.wrappers import torch_bases

# The proxies that hand every call to another optimizer, with the attribute in which each keeps that one.
_PROXIES = {"AcceleratedOptimizer": "optimizer", "LightningOptimizer": "_optimizer"}


def unwrap(optimizer: Any) -> Any:
    """Returns the optimizer behind Accelerate's and Lightning's proxies. Any other value is returned as it is."""
    for cls in type(optimizer).__mro__:
        if cls.__name__ in _PROXIES:
            return unwrap(getattr(optimizer, _PROXIES[cls.__name__]))
    return optimizer


def local(optimizer: Any) -> Optimizer:
    """Returns the optimizer that holds this rank's state: for ZeRO the one inside, and otherwise `optimizer`."""
    is_zero = "ZeroRedundancyOptimizer" in torch_bases(type(optimizer))
    holder: Optimizer = optimizer.optim if is_zero else optimizer
    return holder


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    """Returns the optimizer's parameters, in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the optimizer's state dict. That of ZeRO has every group, but only the state that this rank holds."""
    inner = local(optimizer)
    if inner is optimizer:
        return optimizer.state_dict()
    own_state = {
        position: inner.state[parameter]
        for position, parameter in enumerate(parameters(optimizer))
        if parameter in inner.state
    }
    return Optimizer.state_dict(optimizer) | {"state": own_state}


def load_state_dict(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Loads `state` as the optimizer's own method does, with its hooks and overrides, but adopts the tensors.

    torch would cast each tensor to its parameter's dtype, which loses precision, and copy it, which takes memory.
    """
    inner = local(optimizer)
    with contextlib.ExitStack() as stack:
        for hookable in _hookable_optimizers(optimizer):
            stack.enter_context(_adopting(hookable))
        if inner is optimizer:
            optimizer.load_state_dict(state)
            return
        Optimizer.load_state_dict(optimizer, state)
    _pass_state_inward(optimizer, inner)


def _hookable_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Returns the optimizer and those that it wraps, but only one for each table of load hooks.

    A wrapper may have no such table, or share that of the optimizer inside it.
    """
    wrapped = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    by_table = {}
    for candidate in (optimizer, *wrapped):
        if hasattr(candidate, "_optimizer_load_state_dict_pre_hooks"):
            by_table[id(candidate._optimizer_load_state_dict_pre_hooks)] = candidate
    return list(by_table.values())


def _pass_state_inward(zero: Any, inner: Optimizer) -> None:
    """Moves what was loaded into ZeRO itself to the optimizer inside it, which is the one that steps."""
    zero._sync_param_groups(zero.param_groups, inner.param_groups)
    inner.__setstate__({"state": zero.state})
    zero.state = collections.defaultdict(dict)


@contextlib.contextmanager
def _adopting(optimizer: Optimizer) -> Iterator[None]:
    """Carries the per-parameter state around the part of `load_state_dict` that would cast and copy it.

    One hook takes that state out after the user's own pre-hooks, and another puts it in before their post-hooks.
    """
    live_groups = optimizer.param_groups
    held_state: dict[Any, Any] = {}

    def take_out(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        stored_ids = [key for group in state["param_groups"] for key in group["params"]]
        # If the lengths differ, torch is about to raise an error of its own.
        parameter_by_id = dict(zip(stored_ids, parameters(optimizer), strict=False))
        for key, value in state["state"].items():
            held_state[parameter_by_id.get(key, key)] = value
        return state | {"state": {}}

    def put_in(_: Optimizer) -> None:
        for live_group, loaded_group in zip(live_groups, optimizer.param_groups, strict=True):
            _refill_group(live_group, loaded_group)
        optimizer.__setstate__({"state": collections.defaultdict(dict, held_state), "param_groups": live_groups})

    with (
        optimizer.register_load_state_dict_pre_hook(take_out),
        optimizer.register_load_state_dict_post_hook(put_in, True),  # True puts it before the other hooks.
    ):
        yield


def _refill_group(live: dict[str, Any], loaded: dict[str, Any]) -> None:
    """Gives a live parameter group the loaded settings, in place.

    Schedulers and captured CUDA graphs refer to the group, and to a learning rate that is a tensor. So both must stay
    the same objects.
    """
    for key, old in live.items():
        new = loaded.get(key)
        if _are_alike_tensors(old, new):
            target = old.detach() if old.requires_grad else old
            loaded[key] = target.copy_(new)
    live.clear()
    live.update(loaded)


def _are_alike_tensors(a: object, b: object) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return False
    return a.shape == b.shape and a.dtype == b.dtype
