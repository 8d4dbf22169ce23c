"""Restores the settings of an optimizer's groups: which side's win, and what the report says of those that differ."""

import enum
import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from relight._base.tree import Node, differences, map_tree
from relight._source.stored_tensors import StoredTensor
from relight._state import held_values, schedules, values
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


class LiveGroup(NamedTuple):
    """A group of a live optimizer, with what the checkpoint says about how that optimizer was built."""

    optimizer: torch.optim.Optimizer
    number: int
    settings: Group
    stored_defaults: dict[str, Any]  # Empty if they aren't recorded.
    is_new: bool  # Whether the restore adds it, so that it has no settings of the user's.


def storable_defaults(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The numbers that the optimizer was built with. They tell a setting that has evolved from one that was changed."""
    defaults = getattr(optimizer, "defaults", {})
    return {key: value for key, value in defaults.items() if type(key) is str and type(value) in (int, float, bool)}


def are_different(stored: Any, live: Any) -> bool:
    """Whether two settings evidently differ, before any tensor has been read."""
    return _is_comparable(stored) and _is_comparable(live) and _normalized(stored) != _normalized(live)


def readable(stored: Any) -> Any:
    """A stored setting as a message should show it, with values in place of the nodes of NumPy scalars and enums."""

    def built(value: Any) -> Any:
        is_simple_node = isinstance(value, Node) and value.kind in ("enum", "npscalar")
        return values.build(value, None, "The checkpoint") if is_simple_node else value

    return map_tree(built, stored)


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


def plan_settings(group: LiveGroup, stored_groups: list[Group], path: str, planner: Planner) -> Thunk:
    """Plans the settings of a live group, given the stored groups that its parameters were in."""
    findings = planner.findings
    live = group.settings
    live_settings = {key: value for key, value in live.items() if key != "params"}
    if not stored_groups:
        return given(live_settings)
    findings.fits()
    stored, *others = [held_values.with_live_code(_settings_of(each), live_settings) for each in stored_groups]

    if planner.options.hyperparameters == "live" and not group.is_new:
        if planner.stored.is_per_rank(stored):
            return given(live_settings)
        return _plan_live_settings(group, live_settings, stored, path, planner)
    if not all(_are_same_settings(stored, other) for other in others):
        advice = 'Build the same groups, or pass hyperparameters="live"'
        findings.mismatch(path, f"its parameters were stored in groups with different settings. {advice}")
        return given(live_settings)
    if planner.stored.is_per_rank(stored):
        findings.per_rank(path)
        return given(live_settings)

    if not group.is_new:
        for key in _differing(stored, live, _driven(stored, live) | _progress(group, stored)):
            findings.note(f"{_difference(path, key, stored, live)}; the stored value is used")
    kernel_settings = _KERNEL_SETTINGS & stored.keys() & live.keys()
    for key in kernel_settings:
        if bool(stored[key]) != bool(live[key]):
            findings.inexact(f"{path}/{key}: stored {stored[key]}, live {live[key]}; the live kernel is used")
    wanted = {key: value for key, value in stored.items() if key not in kernel_settings}
    restored = planner.plan_value(wanted, path, like=live_settings, in_place=False)
    return lambda: live_settings | restored()


def _plan_live_settings(group: LiveGroup, live: Group, stored: Group, path: str, planner: Planner) -> Thunk:
    """Keeps the live settings, and takes from the stored group only what is progress, such as a count of steps."""
    findings = planner.findings
    progress = _progress(group, stored)
    driven = _driven(stored, live) | {"lr"}
    for key in _differing(stored, live, driven | progress):
        findings.inexact(f"{_difference(path, key, stored, live)}; the live value is kept")
    if "betas" in driven & stored.keys() & live.keys() and are_different(stored["betas"][1:], live["betas"][1:]):
        findings.inexact(f"{_difference(path, 'betas', stored, live)}; the live second value is kept")
    wanted = {key: value for key, value in stored.items() if key in progress | driven | {"initial_lr", "max_momentum"}}
    restored = functools.cache(planner.plan_value(wanted, path, like=live, in_place=False))

    def report_driven_settings() -> None:
        for key in sorted(driven & stored.keys() & live.keys()):
            stored_value, live_value = _as_number(restored()[key]), _as_number(live[key])
            if are_different(stored_value, live_value):
                findings.inexact(f"{path}/{key}: stored {stored_value!r}, live {live_value!r}; the live value is kept")

    has_changed = any(are_different(stored.get(key), live.get(key)) for key in schedules.GROUP_SETTINGS)
    scheduled = schedules.StoredGroup(
        path, group.optimizer, group.number, restored, has_changed, _rate_ratio(group, stored)
    )
    planner.schedules.add_group(scheduled, report_driven_settings)
    return lambda: live | {key: value for key, value in restored().items() if key in progress}


def _rate_ratio(group: LiveGroup, stored: Group) -> float | None:
    """The live group's first learning rate over the stored group's, or None if that isn't known."""
    live = group.settings
    if "initial_lr" in stored and "initial_lr" in live:
        first_rates = (stored["initial_lr"], _as_number(live["initial_lr"]))
        if isinstance(first_rates[0], StoredTensor):  # It hasn't been read yet.
            return None
    elif _as_number(live.get("lr")) == _as_number(getattr(group.optimizer, "defaults", {}).get("lr")):
        first_rates = (group.stored_defaults.get("lr"), _as_number(live.get("lr")))
    else:
        return None
    stored_rate, live_rate = first_rates
    if stored_rate == live_rate:
        return 1
    if live_rate is None or type(stored_rate) not in (int, float) or not stored_rate:
        return None
    return float(live_rate / stored_rate)


def _progress(group: LiveGroup, stored: Group) -> set[str]:
    """The entries of a stored group that the optimizer itself keeps up as it steps, and that are no settings."""
    live = group.settings
    made_while_stepping = stored.keys() - live.keys() - set(schedules.GROUP_SETTINGS)
    started_alike = {key for key, value in group.stored_defaults.items() if not are_different(value, live.get(key))}
    evolved = {key for key in started_alike & stored.keys() if are_different(stored[key], live.get(key))}
    if not evolved - {"lr"}:
        return made_while_stepping
    # An argument may have had another value in this group than its default.
    return made_while_stepping | (evolved - {"lr"} - held_values.constructor_arguments(type(group.optimizer)))


def _settings_of(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _are_same_settings(first: Group, second: Group) -> bool:
    """Whether two stored groups evidently have equal settings, before any tensor has been read."""

    def are_same(ours: Any, theirs: Any) -> bool:
        if _is_comparable(ours) and _is_comparable(theirs):
            return not are_different(ours, theirs)
        return not any(differences(ours, theirs))

    return first.keys() == second.keys() and all(are_same(first[key], second[key]) for key in first)


def _driven(stored: Group, live: Group) -> set[str]:
    """The settings that a scheduler drives on both sides."""
    return {key for mark, keys in _SCHEDULED_SETTINGS.items() if mark in stored and mark in live for key in keys}


def _differing(stored: Group, live: Group, ignored: set[str]) -> list[str]:
    """The settings that differ and are worth telling the user about."""
    keys = [key for key in stored if key in live and key not in ignored and key not in _KERNEL_SETTINGS]
    return [key for key in keys if are_different(stored[key], held_values.without_code(live[key]))]


def _difference(path: str, key: str, stored: Group, live: Group) -> str:
    return f"{path}/{key}: stored {readable(stored[key])!r}, live {live[key]!r}"


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _is_comparable(value: Any) -> bool:
    """Whether `!=` gives a plain answer for this value before any tensor has been read."""
    if isinstance(value, list | tuple):
        return all(map(_is_comparable, value))
    if isinstance(value, dict):
        return all(map(_is_comparable, value.values()))
    if isinstance(value, Node):
        return value.kind in ("enum", "npscalar")
    return type(value) in values.SCALARS or isinstance(value, enum.Enum | np.number | set | frozenset)


def _normalized(value: Any) -> Any:
    """A form of a setting that is equal for a list and a tuple, for NaN and NaN, and for a node and its value."""
    if isinstance(value, Node):
        value = values.build(value, None, "The checkpoint")
    if isinstance(value, list | tuple):
        return tuple(map(_normalized, value))
    if isinstance(value, dict):
        return {key: _normalized(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return _normalized(value.value)
    return value if value == value else "nan"
