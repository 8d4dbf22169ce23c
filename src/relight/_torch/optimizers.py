"""Gets state into and out of optimizers, without calling `step()`, casting a tensor, or gathering for ZeRO.

"ZeRO" is torch's `ZeroRedundancyOptimizer`. It knows all the parameters, but keeps the state of this rank's share of
them in an ordinary optimizer inside it.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from relight._torch.wrappers import belongs_to_torch, torch_bases

# The proxies that hand every call to another optimizer, with the attribute in which each keeps that one.
_PROXIES = {"AcceleratedOptimizer": "optimizer", "LightningOptimizer": "_optimizer"}
# What torch's base class and its schedulers keep in every optimizer.
_MACHINERY = {"defaults", "state", "param_groups", "step", "_opt_called", "_zero_grad_profile_name"}


def is_optimizer(value: Any) -> bool:
    """Whether `value` is an optimizer. Some wrappers extend the class without having its groups."""
    return isinstance(value, Optimizer) and hasattr(unwrap(value), "param_groups")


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


def is_machinery(attribute: str) -> bool:
    return attribute in _MACHINERY or attribute.startswith(("_optimizer_", "_warned_", "__"))


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the attributes that a class from outside torch has given an optimizer."""
    if type(optimizer).__module__.startswith("torch."):
        return {}
    if local(optimizer) is not optimizer:
        return {}
    return {name: value for name, value in vars(optimizer).items() if not is_machinery(name)}


def has_torchs_step(optimizer: Optimizer) -> bool:
    return belongs_to_torch(type(local(optimizer)).step)


def has_foreign_loading(optimizer: Any) -> bool:
    """Whether code that isn't torch's takes part in saving or loading the optimizer."""
    cls = type(optimizer)
    if not all(map(belongs_to_torch, (cls.state_dict, cls.load_state_dict, cls.__setstate__))):
        return True
    tables = [f"_optimizer_{name}_hooks" for name in ("state_dict_post", "load_state_dict_pre", "load_state_dict_post")]
    return any(getattr(optimizer, table, None) for table in tables)


def copy_settings(group: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a parameter group without its parameters."""
    return copy.deepcopy({key: value for key, value in group.items() if key != "params"})


def set_setting(group: dict[str, Any], name: str, value: Any) -> None:
    """Sets a setting of a group. One that is a tensor stays the same object, as captured CUDA graphs need."""
    if isinstance(group.get(name), torch.Tensor):
        group[name].detach().fill_(float(value))
    else:
        group[name] = value


def is_view(gradient: torch.Tensor) -> bool:
    return gradient._base is not None


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Returns the schedulers inside a `SequentialLR` or a `ChainedScheduler`."""
    return list(getattr(scheduler, "_schedulers", ()))


def refresh_last_rates(scheduler: Any) -> None:
    """Makes `get_last_lr` give the rates that the groups have now."""
    if hasattr(scheduler, "_last_lr"):
        rates = [group["lr"] for group in scheduler.optimizer.param_groups]
        scheduler._last_lr = [rate.clone() if isinstance(rate, torch.Tensor) else rate for rate in rates]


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
    live_state = optimizer.state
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
        # An optimizer that this one wraps may share the state, so that too stays the same object.
        state = live_state if type(live_state) is collections.defaultdict else collections.defaultdict(dict)
        state.clear()
        state.update(held_state)
        optimizer.__setstate__({"state": state, "param_groups": live_groups})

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
