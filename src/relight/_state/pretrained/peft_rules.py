"""The rules of PEFT, whose files hold one adapter and leave its name out of the keys."""

import copy
import importlib
import json
import warnings
from collections.abc import Collection
from typing import Any

import torch

from relight._base.text import shorten
from relight._source import recipes
from relight._source.lazy_tensors import lazy, recipe_of
from relight._state.pretrained.interface import Loaded, Weights, is_instance

NAME = "PEFT"
STEM = "adapter_model"

_PREFIX = "base_model.model."  # What a `PeftModel` puts before the keys of the model inside it.


def matches(model: Any) -> bool:
    return _is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False) is True


def from_disk(model: Any, weights: Weights, live_keys: Collection[str]) -> Loaded:
    # Saving an adapter only picks and renames tensors, so marking each with its key shows how to undo that.
    marked = {key: lazy(recipes.Stored((1, 1), "float32", key)) for key in live_keys}
    live_names = {}
    for key, tensor in _adapter(model, marked, with_embeddings=False).items():
        live_key = recipes.copied_key(recipe_of(tensor))
        if live_key is not None:
            live_names[key] = live_key
            live_names.setdefault(key.removeprefix(_PREFIX), live_key)  # diffusers writes no prefix.
    is_adapters_file = any(key in live_names and key not in live_keys for key in weights)
    if not is_adapters_file:
        return Loaded(weights)
    renamed = {live_names.get(key, key): tensor for key, tensor in weights.items()}
    if len(renamed) < len(weights):
        raise ValueError("the checkpoint has some of the adapter's weights under two names")
    needed = {*live_names.values(), *(key for key, parameter in model.named_parameters() if parameter.requires_grad)}
    return Loaded(renamed, not_saved=[key for key in live_keys if key not in needed])


def to_disk(model: Any, weights: Weights, live: Weights) -> Weights:
    def lacking(adapter: Weights) -> list[str]:
        keys = [key for tensor in adapter.values() for key in recipes.keys_in(recipe_of(tensor))]
        return [key for key in keys if key not in weights]

    if absent := lacking(_adapter(model, live, with_embeddings=False)):
        raise ValueError(f"the checkpoint leaves out a part of the adapter: {shorten(absent)}")
    adapter = _adapter(model, live, with_embeddings="auto")
    return {key: tensor for key, tensor in adapter.items() if not lacking({key: tensor})}


def files(model: Any) -> dict[str, str]:
    config = model.peft_config[_active_adapter(model)]
    base = model.get_base_model() if _is_peft_model(model) else model
    fields = config.to_dict() | {"inference_mode": True}
    fields["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path") or None
    if config.task_type is None:
        fields["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return {"adapter_config.json": json.dumps(fields, indent=2, sort_keys=True, default=sorted)}


def _is_peft_model(model: Any) -> bool:
    return is_instance(model, "peft.peft_model", "PeftModel")


def _active_adapter(model: Any) -> str:
    names = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(names) != 1:
        raise ValueError(f"a file holds one adapter, and the active ones are {list(names)}")
    return str(names[0])


def _adapter(model: Any, live: Weights, with_embeddings: bool | str) -> dict[str, torch.Tensor]:
    """Returns what PEFT would save of the `live` weights."""
    name = _active_adapter(model)
    config = copy.copy(model.peft_config[name])
    config.base_model_name_or_path = None  # Otherwise PEFT asks the Hub whether the vocabulary has changed.
    if config.is_prompt_learning:
        _use_stored_prompt(model, name, live)
        config.inference_mode = True  # PEFT then takes the embedding as it is, and doesn't run the encoder.
    model.peft_config = {**model.peft_config, name: config}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapter = importlib.import_module("peft").get_peft_model_state_dict(
            model, dict(live), adapter_name=name, save_embedding_layers=with_embeddings
        )
    prefix = "" if _is_peft_model(model) else _PREFIX
    return {prefix + key: tensor for key, tensor in adapter.items()}


def _use_stored_prompt(model: Any, name: str, live: Weights) -> None:
    encoder = model.prompt_encoder[name]
    prefix = f"prompt_encoder.{name}."
    if [key for key in live if key.startswith(prefix)] != [f"{prefix}embedding.weight"]:
        raise ValueError("PEFT saves what this adapter's prompt encoder computes, and not its weights")
    del encoder.embedding.weight
    encoder.embedding.weight = live[f"{prefix}embedding.weight"]
