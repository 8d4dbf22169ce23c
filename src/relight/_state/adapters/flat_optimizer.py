"""Reads optimizer state as torch's `flatten_optimizer_state_dict=True` gives it: one level of dotted keys.

The keys look like `state.head.weight.exp_avg` and `param_groups.head.weight.lr`.
"""

from collections.abc import Container
from typing import Any

_STATE = "state."
_GROUPS = "param_groups."
_SCALARS = (bool, int, float, str, type(None))


def is_flat(value: Any) -> bool:
    """Whether `value` is an optimizer's state dict in the flat layout."""
    return (
        isinstance(value, dict)
        and all(type(key) is str and key.startswith((_STATE, _GROUPS)) for key in value)
        and any(key.startswith(_GROUPS) for key in value)
    )


def unflattened(value: Any) -> Any:
    """Returns a flat state dict in torch's usual layout, keyed by parameter name, and anything else as it is."""
    if not is_flat(value):
        return value
    settings = _settings_by_parameter(value)
    state = _nested_state(value, settings)
    if state is None:
        return value
    return {"state": state, "param_groups": _groups(settings)}


def _settings_by_parameter(flat: dict[str, Any]) -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if key.startswith(_GROUPS):
            parameter, _, setting = key.removeprefix(_GROUPS).rpartition(".")
            settings.setdefault(parameter, {})[setting] = value
    return settings


def _groups(settings_by_parameter: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """The groups themselves aren't stored, so the parameters that have the same settings make one."""
    groups: dict[str, dict[str, Any]] = {}
    for parameter, settings in settings_by_parameter.items():
        signature = repr([(key, _comparable(settings[key])) for key in sorted(settings)])
        if signature not in groups:
            groups[signature] = settings | {"params": []}
        groups[signature]["params"].append(parameter)
    return list(groups.values())


def _comparable(value: Any) -> Any:
    """A stand-in for a setting, whose `repr` is the same only for equal settings."""
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, _SCALARS):
        return value
    if hasattr(value, "shape"):  # A tensor hasn't been read yet, so it equals no other.
        return (id(value),)
    return (repr(value),)


def _nested_state(flat: dict[str, Any], parameters: Container[str]) -> dict[str, Any] | None:
    """The state of each parameter, or None if some key belongs to no parameter or collides with another."""
    state: dict[str, Any] = {}
    for flat_key, value in flat.items():
        if not flat_key.startswith(_STATE):
            continue
        key = flat_key.removeprefix(_STATE)
        parameter = _parameter_of(key, parameters)
        if not parameter:
            return None
        *parents, last = key.removeprefix(f"{parameter}.").split(".")
        level = state
        for parent in (parameter, *parents):
            level = level.setdefault(parent, {})
            if type(level) is not dict:
                return None
        level[last] = value
    return state


def _parameter_of(key: str, parameters: Container[str]) -> str:
    """The longest name of a parameter that `key` begins with, or "". Both names and nested state have dots."""
    name, _, _ = key.rpartition(".")
    while name and name not in parameters:
        name, _, _ = name.rpartition(".")
    return name
