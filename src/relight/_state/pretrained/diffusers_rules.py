"""The rules of diffusers, whose files have the live keys unless they are old."""

import copy
from collections.abc import Collection
from typing import Any

from relight._state.pretrained.interface import Loaded, Weights, is_instance

NAME = "diffusers"
STEM = "diffusion_pytorch_model"


def matches(model: Any) -> bool:
    return is_instance(model, "diffusers.models.modeling_utils", "ModelMixin")


def from_disk(model: Any, weights: Weights, live_keys: Collection[str]) -> Loaded:
    renamed = dict(weights)
    if hasattr(model, "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(renamed)
    return Loaded(renamed)


def to_disk(model: Any, weights: Weights, live: Weights) -> Weights:
    return weights


def files(model: Any) -> dict[str, str]:
    vars(model)["_internal_dict"] = copy.copy(model.config)  # Writing the config adds the class's name to it.
    return {"config.json": model.to_json_string()}
