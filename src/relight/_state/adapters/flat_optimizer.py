"""Optimizer state as torch's `flatten_optimizer_state_dict=True` gives it: one level of dotted keys."""

from typing import Any

_STATE, _GROUPS = "state.", "param_groups."
_PLAIN = (bool, int, float, str, type(None))


def is_flat(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and all(type(key) is str and key.startswith((_STATE, _GROUPS)) for key in value)
        and any(key.startswith(_GROUPS) for key in value)
    )


def unflattened(value: Any) -> Any:
    """In torch's usual layout, keyed by parameter name. Anything else is left as it is.

    The groups themselves aren't stored, so parameters that have the same settings make one.
    """
    if not is_flat(value):
        return value
    settings: dict[str, dict[str, Any]] = {}
    for key, item in value.items():
        if key.startswith(_GROUPS):
            name, _, setting = key.removeprefix(_GROUPS).rpartition(".")
            settings.setdefault(name, {})[setting] = item
    groups: dict[str, dict[str, Any]] = {}
    for name, own in settings.items():
        groups.setdefault(_likeness(own), own | {"params": []})["params"].append(name)
    state: dict[str, Any] = {}
    for key, item in value.items():
        if key.startswith(_STATE) and not _place(state, key.removeprefix(_STATE), item, settings):
            return value
    return {"state": state, "param_groups": list(groups.values())}


def _likeness(settings: dict[str, Any]) -> str:
    """Equal only for equal settings. A tensor hasn't been read, so it is like no other."""

    def spelled(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(spelled, value))
        return value if isinstance(value, _PLAIN) else (id(value),) if hasattr(value, "shape") else (repr(value),)

    return repr([(key, spelled(settings[key])) for key in sorted(settings)])


def _place(state: dict[str, Any], key: str, item: Any, names: dict[str, Any]) -> bool:
    """Names have dots of their own, and so has nested state. False if the key is no parameter's."""
    name = key.rpartition(".")[0]
    while name and name not in names:
        name = name.rpartition(".")[0]
    if not name:
        return False
    *parents, last = name, *key[len(name) + 1 :].split(".")
    for parent in parents:
        if type(state := state.setdefault(parent, {})) is not dict:
            return False
    state[last] = item
    return True
