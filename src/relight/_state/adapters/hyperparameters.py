"""An optimizer's settings: which side's win, and what the report says of those that differ."""

from typing import TYPE_CHECKING, Any

import torch

from relight._base.tree import Node, PerRank
from relight._source.stored_tensors import StoredTensor
from relight._state.report import Thunk

if TYPE_CHECKING:
    from relight._state.restore_planner import RestorePlanner

_NOT_SETTINGS = {"params", "param_names"}
# These choose a kernel for the machine at hand, so the live ones stay.
_KERNELS = {"foreach", "fused", "capturable", "differentiable"}
# The settings that tell optimizers apart.
_TELLING = {
    "betas",
    "momentum",
    "alpha",
    "rho",
    "etas",
    "lr_decay",
    "lambd",
    "momentum_decay",
    "beta2_decay",
    "ns_steps",
}
# What a scheduler drives, by the key that it leaves in a group. Those differ from a new run's as a matter of course.
_SCHEDULED = {"initial_lr": {"lr"}, "max_momentum": {"momentum", "betas"}}


def other_class(groups: list[dict[str, Any]], optimizer: torch.optim.Optimizer) -> str | None:
    """Other tools don't record an optimizer's class, so its settings have to tell."""
    for group, live in zip(groups, optimizer.param_groups, strict=False):
        if (_TELLING & group.keys()) != (_TELLING & live.keys()):
            stored = ", ".join(str(key) for key in group if key not in _NOT_SETTINGS | _KERNELS)
            return f"stored by an optimizer with the settings {stored}; live {type(optimizer).__qualname__}"
        # AdamW takes Adam's state, and then decays the weights in its own way.
        coupled = group.get("decoupled_weight_decay") is False and group.get("weight_decay")
        if coupled and isinstance(optimizer, torch.optim.AdamW):
            return f"stored by Adam, whose weight decay isn't decoupled; live {type(optimizer).__qualname__}"
    return None


def fit(live: dict[str, Any], stored: list[dict[str, Any]], path: str, planner: "RestorePlanner") -> Thunk:
    """The settings for a live group, given the stored groups that its parameters were in."""
    kept = {key: value for key, value in live.items() if key != "params"}
    candidates = [{key: value for key, value in group.items() if key not in _NOT_SETTINGS} for group in stored]
    if not candidates:
        return lambda: kept
    planner.fitted += 1
    settings = candidates[0]
    differences = _differences(settings, live)
    if planner.options.hyperparameters == "live":
        for difference in differences:
            planner.inexact(f"{path}/{difference}; the live value is kept")
        return lambda: kept
    if any(other != settings for other in candidates[1:]):
        advice = 'Build the same groups, or pass hyperparameters="live"'
        planner.mismatch(path, f"its parameters were stored in groups with different settings. {advice}")
    elif not planner.is_per_rank(settings, path):
        planner.notes += [f"{path}/{difference}; the stored value is used" for difference in differences]
        for key in _KERNELS & settings.keys() & live.keys():
            if bool(settings[key]) != bool(live[key]):
                planner.inexact(f"{path}/{key}: stored {settings[key]}, live {live[key]}; the live kernel is used")
        wanted = {key: value for key, value in settings.items() if key not in _KERNELS or key not in live}
        loaded = planner.rebuild(wanted, path, like=kept, in_place=False)
        return lambda: kept | loaded()
    return lambda: kept


def _differences(stored: dict[str, Any], live: dict[str, Any]) -> list[str]:
    ignored = _KERNELS.union(*(driven for key, driven in _SCHEDULED.items() if key in stored and key in live))
    return [
        f"{key}: stored {value!r}, live {live[key]!r}"
        for key, value in stored.items()
        if key in live
        and key not in ignored
        and _is_plain(value)
        and _is_plain(live[key])
        and _plain(value) != _plain(live[key])
    ]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return not isinstance(value, torch.Tensor | StoredTensor | Node | PerRank | dict) and not hasattr(
        value, "__array__"
    )


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
