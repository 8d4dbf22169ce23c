"""Restores the settings of an optimizer's groups: which side's win, and what the report says of those that differ."""

from typing import Any

import torch

from relight._base.tree import Node, PerRank
from relight._source.stored_tensors import StoredTensor
from relight._state.adapter_interface import Planner
from relight._state.thunks import Thunk, given

Group = dict[str, Any]  # An entry of `param_groups`.

_NOT_SETTINGS = {"params", "param_names"}
# These choose a kernel for the machine at hand, so the live ones stay.
_KERNEL_SETTINGS = {"foreach", "fused", "capturable", "differentiable"}
# Which of these a group has tells one class of optimizer from another.
_DISTINCTIVE_SETTINGS = {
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
# The settings that a scheduler drives, by the key that it leaves in a group. They are expected to differ from those
# of a new run, so that is not worth a note.
_SCHEDULED_SETTINGS = {"initial_lr": {"lr"}, "max_momentum": {"momentum", "betas"}}


def sign_of_other_class(stored_groups: list[Group], optimizer: torch.optim.Optimizer) -> str | None:
    """Says why the stored settings can't be those of this class of optimizer, or returns None if they can.

    Other tools don't record an optimizer's class, so its settings have to tell.
    """
    live_class = type(optimizer).__qualname__
    for stored, live in zip(stored_groups, optimizer.param_groups, strict=False):
        if (_DISTINCTIVE_SETTINGS & stored.keys()) != (_DISTINCTIVE_SETTINGS & live.keys()):
            settings = ", ".join(str(key) for key in stored if key not in _NOT_SETTINGS | _KERNEL_SETTINGS)
            return f"stored by an optimizer with the settings {settings}; live {live_class}"
        # AdamW would take Adam's state, and then decay the weights in its own way.
        has_coupled_decay = stored.get("decoupled_weight_decay") is False and stored.get("weight_decay")
        if has_coupled_decay and isinstance(optimizer, torch.optim.AdamW):
            return f"stored by Adam, whose weight decay isn't decoupled; live {live_class}"
    return None


def plan_settings(live: Group, stored_groups: list[Group], path: str, planner: Planner) -> Thunk:
    """Plans the settings of a live group, given the stored groups that its parameters were in."""
    findings = planner.findings
    live_settings = {key: value for key, value in live.items() if key != "params"}
    if not stored_groups:
        return given(live_settings)
    findings.fits()
    stored, *others = map(_settings_of, stored_groups)
    differences = _differences(stored, live)

    if planner.options.hyperparameters == "live":
        for difference in differences:
            findings.inexact(f"{path}/{difference}; the live value is kept")
        return given(live_settings)
    if any(other != stored for other in others):
        advice = 'Build the same groups, or pass hyperparameters="live"'
        findings.mismatch(path, f"its parameters were stored in groups with different settings. {advice}")
        return given(live_settings)
    if planner.stored.is_per_rank(stored):
        findings.per_rank(path)
        return given(live_settings)

    for difference in differences:
        findings.note(f"{path}/{difference}; the stored value is used")
    kernel_settings = _KERNEL_SETTINGS & stored.keys() & live.keys()
    for key in kernel_settings:
        if bool(stored[key]) != bool(live[key]):
            findings.inexact(f"{path}/{key}: stored {stored[key]}, live {live[key]}; the live kernel is used")
    wanted = {key: value for key, value in stored.items() if key not in kernel_settings}
    restored = planner.plan_value(wanted, path, like=live_settings, in_place=False)
    return lambda: live_settings | restored()


def _settings_of(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _differences(stored: dict[str, Any], live: Group) -> list[str]:
    """A line for each setting that differs and is worth telling the user about."""
    ignored = set(_KERNEL_SETTINGS)
    for scheduler_key, driven in _SCHEDULED_SETTINGS.items():
        if scheduler_key in stored and scheduler_key in live:
            ignored |= driven
    lines = []
    for key, value in stored.items():
        if key not in live or key in ignored:
            continue
        can_compare = _is_comparable(value) and _is_comparable(live[key])
        if can_compare and _list_as_tuple(value) != _list_as_tuple(live[key]):
            lines.append(f"{key}: stored {value!r}, live {live[key]!r}")
    return lines


def _is_comparable(value: Any) -> bool:
    """Whether `!=` gives a plain answer for this value before any tensor has been read."""
    if isinstance(value, list | tuple):
        return all(map(_is_comparable, value))
    if isinstance(value, torch.Tensor | StoredTensor | Node | PerRank | dict):
        return False
    return not hasattr(value, "__array__")


def _list_as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
