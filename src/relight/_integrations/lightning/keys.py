"""Between the dict that Lightning saves and components with our names."""

import argparse
import itertools
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from relight._api import labels
from relight._api.adapter_table import ADAPTERS
from relight._base.errors import UnsupportedValueError
from relight._base.tree import Node, Opaque, map_tree
from relight._foreign.component_names import numbered, with_keys, without_wrappers
from relight._foreign.source import Arrangement
from relight._foreign.tools import lightning
from relight._source.metadata import Origin
from relight._state.capture import capture

HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
CLASS_OF_HYPERPARAMETERS = ("hparams_type", "datamodule_hparams_type")
# The key that `attach` adds to Lightning's dict, for what an exact resume needs besides.
BOOKMARK = "relight_bookmark"

_BARE = "__state_dict__"
# A hook may add a key that is one of our names. It is stored behind one more prefix than it has.
_OURS = re.compile(r"(user_)*(model|scaler|(optimizer|scheduler)(_\d+)?)")


def to_components(checkpoint: Mapping[str, Any], path: str) -> tuple[Arrangement, Origin | None]:
    """Splits the dict that Lightning would save at `path` into components, and says how to put it together again."""
    if lightning.VERSION_KEY not in checkpoint:  # Fabric's keys are the user's own, and `ddp_spawn` sends bare weights.
        has_only_tensors = all(isinstance(value, torch.Tensor) for value in checkpoint.values())
        is_bare = has_only_tensors and any("." in key for key in checkpoint)
        return Arrangement("relight", {_BARE: checkpoint} if is_bare else dict(checkpoint)), None

    stored = {f"user_{key}" if _OURS.fullmatch(str(key)) else key: value for key, value in checkpoint.items()}
    stored |= {key: _storable_settings(stored[key]) for key in HYPERPARAMETERS if key in stored}
    stored |= {key: getattr(stored[key], "__name__", stored[key]) for key in CLASS_OF_HYPERPARAMETERS if key in stored}
    arrangement = lightning.arrange(stored)
    assert arrangement
    arrangement.parts |= {key: [] for key in lightning.LISTS if stored.get(key) == []}
    arrangement.config = labels.config_of(map_tree(_without_node, arrangement.config))
    arrangement.metrics = _scores(checkpoint.get("callbacks", {}), path)

    spellings = {}
    model = arrangement.parts.get("model")
    if isinstance(model, dict) and (bare_keys := without_wrappers(model)) != list(model):
        spellings["model"] = list(model)
        arrangement.parts["model"] = with_keys(model, bare_keys)
    return arrangement, Origin("lightning", spellings=spellings)


def from_components(parts: dict[str, Any], origin: Origin | None) -> dict[str, Any]:
    """Undoes `to_components`."""
    if lightning.VERSION_KEY not in parts:
        bare: dict[str, Any] = parts.get(_BARE, parts)
        return bare
    parts = dict(parts)
    spellings = origin.spellings if origin else {}
    for name, keys in spellings.items():
        if name in parts:
            parts[name] = with_keys(parts[name], keys)

    lists: dict[str, list[Any]] = {}
    for key, name in lightning.LISTS.items():
        names = itertools.takewhile(parts.__contains__, (numbered(name, index) for index in itertools.count()))
        if states := [parts.pop(each) for each in names]:
            lists[key] = states
    if "optimizer_states" in lists:  # `convert` drops an empty list, which the Trainer asks for.
        lists.setdefault("lr_schedulers", [])
    return {_lightnings_key(name): value for name, value in parts.items()} | lists


def numbered_all(name: str, components: Iterable[Any]) -> dict[str, Any]:
    return {numbered(name, index): component for index, component in enumerate(components)}


def _lightnings_key(name: str) -> str:
    if not _OURS.fullmatch(name):
        return name
    return {"model": "state_dict", "scaler": "MixedPrecision"}.get(name, name.removeprefix("user_"))


def _without_node(value: Any) -> Any:
    return value.state if isinstance(value, Node) else value


def _scores(callbacks: Mapping[str, Any], path: str) -> dict[str, Any]:
    """The score that each `ModelCheckpoint` has given the checkpoint at `path`, by the name of its metric."""
    return {
        state["monitor"]: state["best_k_models"][path]
        for state in callbacks.values()
        if isinstance(state, dict) and state.get("monitor") and path in state.get("best_k_models", ())
    }


def with_settings_rebuilt(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Undoes `_storable_settings`, in a tree that hasn't been read yet."""
    checkpoint = checkpoint | {key: map_tree(_rebuilt, checkpoint[key]) for key in HYPERPARAMETERS if key in checkpoint}
    for key in CLASS_OF_HYPERPARAMETERS:
        if key in checkpoint:
            name = checkpoint[key].name.rpartition(".")[2] if isinstance(checkpoint[key], Opaque) else checkpoint[key]
            checkpoint[key] = _omegaconf().DictConfig if name == "DictConfig" and _omegaconf() else name
    return checkpoint


def _storable_settings(value: Any) -> Any:
    """`save_hyperparameters` keeps whatever the constructor was given. Of code, only the name can be stored."""
    if _omegaconf() and _omegaconf().OmegaConf.is_config(value):
        return Node("object", "OmegaConf", labels.config_of({"": value})[""])
    if isinstance(value, Mapping):
        items = {key: _storable_settings(child) for key, child in value.items()}
        return Node("object", "AttributeDict", items) if type(value).__name__ == "AttributeDict" else items
    if type(value) in (list, tuple):
        return type(value)(map(_storable_settings, value))
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**{key: _storable_settings(child) for key, child in vars(value).items()})
    try:
        if not ADAPTERS.find(value):
            capture({"": value}, ADAPTERS)
            return value
    except UnsupportedValueError:
        pass
    named = value if hasattr(value, "__qualname__") else type(value)
    return Node("object", "code", f"{getattr(named, '__module__', 'builtins')}.{named.__qualname__}")


def _rebuilt(value: Any) -> Any:
    if not (isinstance(value, Node) and value.kind == "object"):
        return value
    if value.name == "code":
        return Opaque(str(value.state))
    if value.name == "OmegaConf" and _omegaconf():
        return _omegaconf().OmegaConf.create(value.state, flags={"allow_objects": True})
    for package in ("lightning.fabric", "lightning_fabric"):
        if value.name == "AttributeDict" and (module := sys.modules.get(f"{package}.utilities.data")):
            return module.AttributeDict(value.state)
    return value


def _omegaconf() -> Any:
    """The module, if the script has imported it."""
    return sys.modules.get("omegaconf")
