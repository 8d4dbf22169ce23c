"""Guesses the components of a checkpoint whose keys are the user's own, as `torch.save` and DCP allow."""

import argparse
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from relight._foreign.component_names import is_optimizer_state, is_state_dict, is_weight, keys_by_name, numbered
from relight._foreign.pickles.objects import state_of
from relight._foreign.pickles.stand_ins import Instance
from relight._foreign.source import Arrangement, KeyPath
from relight._state.adapters.flat_optimizer import is_flat

_MAX_CANDIDATES = 16  # Among more candidates than this, nothing is guessed.
_FILLER_WORDS = {"state", "states", "dict", "statedict", "sd"}
_CONFIG_KEYS = ("config", "cfg", "args", "hparams", "hyper_parameters")
_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z]+|[^\x00-\x7f]+")  # of snake_case or camelCase, or a run that isn't ASCII
# The keys by which a file that holds nothing but one of these states is known. Any one of the sets will do.
_LONE_STATES = {
    "scheduler": (
        {"last_epoch", "base_lrs"},
        {"last_epoch", "_last_lr"},
        {"_schedulers"},
        {"num_bad_epochs", "best", "cooldown_counter"},
    ),
    "scaler": ({"scale", "growth_factor", "backoff_factor", "growth_interval"},),
}


class _Role(NamedTuple):
    """How to recognise one of the components that relight has a name for."""

    fits: Callable[[Any], bool]  # says whether a state could be this component's
    patterns: tuple[str, ...]  # for the stem of its key, from the surest guess to the least sure


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict)


def _is_optimizer(value: Any) -> bool:
    return is_optimizer_state(value) or is_flat(value)


# Earlier roles choose their keys first, so that "model_ema" isn't taken for the model.
_ROLES = {
    "ema": _Role(_is_dict, (r"ema", r"ema_(model|net|weights|params)|(model|net|weights|params)_ema")),
    "optimizer": _Role(_is_optimizer, (r"optimi[sz]er|optim|opt", r"(.*_)?(optimi[sz]er|optim|opt)(_.*)?|adamw?|sgd")),
    "scheduler": _Role(_is_dict, (r"(lr_?)?(scheduler|sched|schedule)",)),
    "scaler": _Role(_is_dict, (r"((amp|grad|gradient|loss)_?)?scaler",)),
    "loader": _Role(_is_dict, (r"(train_)?(data_?)?loader",)),
    "criterion": _Role(_is_dict, (r"criterion|loss_fn",)),
    # The second pattern also matches the empty stem, which "state_dict" has.
    "model": _Role(
        is_state_dict, (r"model", r"|net|network|module|weights|params", r"(.*_)?(model|net|network)(_.*)?")
    ),
}


class _TopLevel(NamedTuple):
    """The dict whose values are the components, and the paths of those that the file has somewhere else."""

    values: dict[Any, Any]
    moved: dict[Any, KeyPath]


def arrange(value: Any, format: str) -> Arrangement:
    """Finds the components in a value that no known tool wrote. What can't be recognised keeps its own name."""
    state = state_of(value)
    if _is_optimizer(state):
        return Arrangement(format, {"optimizer": value}, origins={"optimizer": ()})
    if is_state_dict(state):
        return Arrangement(format, {"model": value}, origins={"model": ()})
    if isinstance(state, dict):
        for name, signatures in _LONE_STATES.items():
            if any(keys <= state.keys() for keys in signatures) and not _has_model(state):
                return Arrangement(format, {name: value}, origins={name: ()})
        return _arrange_dict(state, format)
    if held := _held_by_object(value):
        return Arrangement(format, held | {"extra": value})
    return _arrange_list(value, format) or Arrangement(format, {"extra": value}, origins={"extra": ()})


def _held_by_object(value: Any) -> dict[str, Any]:
    """Finds the components among the attributes of a trainer that was pickled whole. It needs a model among them."""
    if isinstance(value, argparse.Namespace):
        attributes = vars(value)
    elif isinstance(value, Instance) and state_of(value) is value:  # It isn't itself a module or an optimizer.
        attributes = value.attributes
    else:
        return {}
    held = {
        name: attributes[key]
        for key, name in _guess_names(attributes).items()
        if _ROLES[name].fits(state_of(attributes[key]))
    }
    if "model" not in held:
        taken = set(map(id, held.values()))
        models = [item for item in attributes.values() if id(item) not in taken and is_state_dict(state_of(item))]
        if len(models) != 1:
            return {}
        held["model"] = models[0]
    return {"model": held["model"]} | held


def _arrange_dict(stored: dict[Any, Any], format: str) -> Arrangement:
    top = _top_level(stored)
    keys = keys_by_name(top.values, _guess_names(top.values))
    components = {name: top.values[key] for name, key in keys.items()}
    facts = components | stored
    if "model" not in components and len(stored) <= _MAX_CANDIDATES:
        trainers = [held for held in map(_held_by_object, stored.values()) if held]
        if len(trainers) == 1:
            components = trainers[0] | components
    return Arrangement(
        format,
        components,
        step=facts.get("step"),
        epoch=facts.get("epoch"),
        metrics=facts.get("metrics"),
        config=next((facts[key] for key in _CONFIG_KEYS if key in facts), None),
        origins={name: top.moved.get(key, (key,)) for name, key in keys.items()},
    )


def _arrange_list(value: Any, format: str) -> Arrangement | None:
    """Arranges a short list that has a model in it, such as `[model.state_dict(), optimizer.state_dict(), epoch]`."""
    if not isinstance(value, list | tuple) or len(value) > _MAX_CANDIDATES:
        return None
    roles = [_role_of(state_of(item)) for item in value]
    if "model" not in roles:
        return None
    components = {}
    origins = {}
    for position, role in enumerate(roles):
        name = numbered(role, roles[:position].count(role))
        components[name] = value[position]
        origins[name] = (position,)
    return Arrangement(format, components, origins=origins)


def _role_of(state: Any) -> str:
    if is_state_dict(state):
        return "model"
    if is_optimizer_state(state):
        return "optimizer"
    return "extra"


def _top_level(stored: dict[Any, Any]) -> _TopLevel:
    """Brings the model to the top level, if its weights lie among the other keys or it is one level down."""
    if _has_model(stored) or "model" in stored:
        return _TopLevel(stored, {})
    holders = [key for key, value in stored.items() if _is_dict(value)]
    if len(holders) > _MAX_CANDIDATES:
        holders = []
    holders = [key for key in holders if _has_model(stored[key])]
    weights = {key: value for key, value in stored.items() if type(key) is str and is_weight(value)}

    if any("." in key for key in weights):  # It is a state dict that more keys were added to.
        model = {key: value for key, value in weights.items() if key not in ("step", "epoch", "loss")}
        rest = {key: value for key, value in stored.items() if key not in model}
        return _TopLevel({"model": model, **rest}, {"model": ()})
    if len(holders) == 1:  # A Stateful object, or a trainer's `state`, puts everything one level down.
        holder = holders[0]
        inner = stored[holder]
        outer = {key: value for key, value in stored.items() if key != holder}
        if inner.keys().isdisjoint(outer):
            return _TopLevel({**inner, **outer}, {key: (holder, key) for key in inner})
    return _TopLevel(stored, {})


def _has_model(stored: dict[Any, Any]) -> bool:
    return "model" in _guess_names(stored).values()


def _guess_names(stored: dict[Any, Any]) -> dict[Any, str]:
    """Maps each key that is the only candidate for a role to the name of that role."""
    stems = {key: _stem(key) for key in stored if type(key) is str and len(key) < 100}
    names: dict[Any, str] = {}
    for name, role in _ROLES.items():
        namesake = state_of(stored.get(name))
        if role.fits(namesake) or not _gives_way(name, namesake):
            names[name] = name
            continue
        unclaimed = {key: stem for key, stem in stems.items() if key not in names}
        key = _only_candidate(role, unclaimed, stored)
        if key is not None:
            names[key] = name
    return names


def _gives_way(name: str, value: Any) -> bool:
    """Says whether a value that is stored under a role's own name leaves that name to another key.

    A missing value does, and so does a setting, such as `"optimizer": "adam"` or `"model": {"width": 8}`.
    """
    if name == "model" and not _is_dict(value):
        return True
    items = value.values() if _is_dict(value) and value else [value]
    return all(isinstance(item, str | int | float | None) for item in items)


def _only_candidate(role: _Role, stems: Mapping[str, str], stored: dict[Any, Any]) -> str | None:
    """Returns the key that the surest of the role's patterns finds, or None if there is none or there are several."""
    for pattern in role.patterns:
        matching = [key for key, stem in stems.items() if re.fullmatch(pattern, stem)]
        if len(matching) > _MAX_CANDIDATES:
            return None
        candidates = [key for key in matching if role.fits(state_of(stored[key]))]
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            return None
    return None


def _stem(key: str) -> str:
    """Returns a key in snake case and without filler words, so that "modelStateDict" becomes "model"."""
    words = [word.lower() for word in _WORD.findall(key)]
    if not words:
        return key
    return "_".join(word for word in words if word not in _FILLER_WORDS)
