"""`torch.save` and DCP take any keys, so these are the ones that people use."""

import re
from collections.abc import Callable
from typing import Any

from relight._foreign.component_names import is_optimizer_state, is_state_dict, is_weight, keys_by_name, numbered
from relight._foreign.pickles.objects import state_of
from relight._foreign.source import Arrangement
from relight._state.adapters.flat_optimizer import is_flat

_FEW = 16  # among more candidates than this, nothing is guessed
_FILLER = {"state", "states", "dict", "statedict", "sd"}


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict)


def _is_optimizer(value: Any) -> bool:
    return is_optimizer_state(value) or is_flat(value)


def _is_setting(value: Any) -> bool:
    """Such as `"optimizer": "adam"` or `"model": {"width": 8}`, beside the state under another key."""
    items = value.values() if isinstance(value, dict) and value else [value]
    return all(isinstance(item, str | int | float | None) for item in items)


# For each of our names: what the part must look like, and its key without filler, from the surest guess to the least.
_ROLES: dict[str, tuple[Callable[[Any], bool], tuple[str, ...]]] = {
    "ema": (_is_dict, (r"ema", r"ema_(model|net|weights|params)|(model|net|weights|params)_ema")),
    "optimizer": (_is_optimizer, (r"optimi[sz]er|optim|opt", r"(.*_)?(optimi[sz]er|optim|opt)(_.*)?|adamw?|sgd")),
    "scheduler": (_is_dict, (r"(lr_?)?(scheduler|sched|schedule)",)),
    "scaler": (_is_dict, (r"((amp|grad|gradient|loss)_?)?scaler",)),
    "loader": (_is_dict, (r"(train_)?(data_?)?loader",)),
    "criterion": (_is_dict, (r"criterion|loss_fn",)),
    "model": (is_state_dict, (r"model", r"|net|network|module|weights|params", r"(.*_)?(model|net|network)(_.*)?")),
}
_CONFIGS = ("config", "cfg", "args", "hparams", "hyper_parameters")


def layout(value: Any, format: str) -> Arrangement:
    state = state_of(value)
    if _is_optimizer(state):
        return Arrangement(format, {"optimizer": value}, origins={"optimizer": ()})
    if is_state_dict(state):
        return Arrangement(format, {"model": value}, origins={"model": ()})
    if not isinstance(state, dict):
        parts = _unnamed(value)
        return Arrangement(
            format, parts, origins={name: (n,) if "model" in parts else () for n, name in enumerate(parts)}
        )
    parts, origins = _named(state)
    facts = parts | state
    config = next((facts[key] for key in _CONFIGS if key in facts), None)
    return Arrangement(
        format, parts, facts.get("step"), facts.get("epoch"), facts.get("metrics"), config, origins=origins
    )


def _named(stored: dict[Any, Any]) -> tuple[dict[str, Any], dict[str, tuple[Any, ...]]]:
    """The components, and the keys that lead to each."""
    paths: dict[Any, tuple[Any, ...]] = {}
    if "model" not in _roles(stored).values() and "model" not in stored:
        dicts = [key for key, value in stored.items() if _is_dict(value)]
        holders = [key for key in dicts if len(dicts) <= _FEW and "model" in _roles(stored[key]).values()]
        weights = {key: value for key, value in stored.items() if type(key) is str and is_weight(value)}
        if any("." in key for key in weights):  # a state dict that more keys were added to
            weights = {key: value for key, value in weights.items() if key not in ("step", "epoch", "loss")}
            stored = {"model": weights, **{key: value for key, value in stored.items() if key not in weights}}
            paths = {"model": ()}
        elif len(holders) == 1:  # a Stateful object, or a trainer's `state`, puts everything one level down
            inner, outer = stored[holders[0]], {key: value for key, value in stored.items() if key != holders[0]}
            if inner.keys().isdisjoint(outer):
                stored, paths = {**inner, **outer}, {key: (holders[0], key) for key in inner}
    keys = keys_by_name(stored, _roles(stored))
    return {name: stored[key] for name, key in keys.items()}, {n: paths.get(key, (key,)) for n, key in keys.items()}


def _roles(stored: dict[Any, Any]) -> dict[Any, str]:
    """Our name for each key that is the only candidate for it."""
    stems = {key: _stem(key) for key in stored if type(key) is str and len(key) < 100}
    ours: dict[Any, str] = {}
    for name, (fits, patterns) in _ROLES.items():
        own = state_of(stored.get(name))
        if fits(own) or not (_is_setting(own) or (name == "model" and not _is_dict(own))):
            ours[name] = name
            continue
        for pattern in patterns:
            keys = [key for key, stem in stems.items() if key not in ours and re.fullmatch(pattern, stem)]
            if len(keys) > _FEW or (keys := [key for key in keys if fits(state_of(stored[key]))]):
                ours.update({keys[0]: name} if len(keys) == 1 else {})
                break
    return ours


def _stem(key: str) -> str:
    words = re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+|[^\x00-\x7f]+", key)
    return "_".join(word.lower() for word in words if word.lower() not in _FILLER) if words else key


def _unnamed(value: Any) -> dict[str, Any]:
    """A list such as `[model.state_dict(), optimizer.state_dict(), epoch]`, or one lone value."""
    if isinstance(value, list | tuple) and len(value) <= _FEW:
        states = [state_of(item) for item in value]
        kinds = ["model" if is_state_dict(s) else "optimizer" if is_optimizer_state(s) else "extra" for s in states]
        if "model" in kinds:
            return {numbered(kind, kinds[:index].count(kind)): value[index] for index, kind in enumerate(kinds)}
    return {"extra": value}
