"""The rules of transformers. Every use of its private names for loading and saving weights is here."""

import collections
import copy
import importlib
import importlib.util
import re
from collections.abc import Collection, Iterable
from typing import Any

import torch

from relight._base.text import shorten
from relight._source.lazy_tensors import recipe_of
from relight._state.pretrained.interface import Loaded, Weights, is_instance

NAME = "transformers"
STEM = "model"


def matches(model: Any) -> bool:
    return is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def from_disk(model: Any, weights: Weights, live_keys: Collection[str]) -> Loaded:
    loading = _loading_module()
    converted = _converted(loading, model, weights, live_keys) if loading else _with_prefix(model, weights, live_keys)
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    # Older versions stored buffers such as `position_ids` that are now worked out anew, and some in every layer.
    computed = {_last_two_parts(name) for name, _ in model.named_buffers() if name not in live_keys}
    unexpected = [key for key in converted if key not in live_keys]
    ignored = [key for key in unexpected if _matches_any(patterns, key) or _last_two_parts(key) in computed]
    for key in ignored:
        del converted[key]
    return Loaded(converted, not_saved=model._keys_to_ignore_on_save or (), ignored=ignored)


def to_disk(model: Any, weights: Weights, live: Weights) -> Weights:
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("the model is quantized, and only its quantizer can write it")
    if absent := [key for key in live if key not in weights]:
        raise ValueError(f"the checkpoint leaves out frozen weights: {shorten(absent, 3)}")
    left_out = {*(model._keys_to_ignore_on_save or ()), *_second_names(model, weights)}
    kept = {key: tensor for key, tensor in weights.items() if key not in left_out}
    loading = _loading_module()
    return dict(loading.revert_weight_conversion(model, kept)) if loading else kept


def files(model: Any) -> dict[str, str]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    vars(config).pop("transformers_weights", None)  # It names the file that the model was loaded from.
    setattr(config, "dtype" if hasattr(config, "dtype") else "torch_dtype", str(model.dtype).removeprefix("torch."))
    texts = {"config.json": config.to_json_string()}
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        generation.compile_config = None
        texts["generation_config.json"] = generation.to_json_string()
    return texts


def initialise(model: Any, module: torch.nn.Module) -> None:
    """Has a model initialise one of its modules, as it does for the buffers that no checkpoint holds."""
    model._init_weights(module)


def _loading_module() -> Any:
    """Returns the module that converts weights, or None before version 5, whose files had the live keys."""
    name = "transformers.core_model_loading"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _converted(loading: Any, model: Any, weights: Weights, live_keys: Collection[str]) -> dict[str, torch.Tensor]:
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known = dict.fromkeys(live_keys, True)

    pairs = []
    jobs = {}  # For each live key that is made of several tensors, or the first of several that are made of one.
    # The order matters: experts are stacked in it, and some renamings apply only once another has.
    for key in sorted(weights, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            pairs.append((key, weights[key]))
        elif pattern is None:
            pairs.append((name, weights[key]))
        else:
            if name not in jobs:
                jobs[name] = copy.deepcopy(by_pattern[pattern])
            jobs[name].add_tensor(name, key, pattern, weights[key])
    for name, job in jobs.items():
        for key, made in job.convert(name, model=model, config=model.config).items():
            pairs.append((key, made[0] if isinstance(made, list) else made))
    return _without_clashes(pairs)


def _with_prefix(model: Any, weights: Weights, live_keys: Collection[str]) -> dict[str, torch.Tensor]:
    """Adds or removes the name that a model with a head has for its base model."""
    prefix = f"{model.base_model_prefix}."
    pairs = []
    for key, tensor in weights.items():
        names = (name for name in (key, key.removeprefix(prefix), prefix + key) if name in live_keys)
        pairs.append((next(names, key), tensor))
    return _without_clashes(pairs)


def _without_clashes(pairs: list[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    weights: dict[str, torch.Tensor] = {}
    for key, tensor in pairs:
        if weights.setdefault(key, tensor) is not tensor:
            raise ValueError(f"two stored tensors would both be {key}")
    return weights


def _second_names(model: Any, weights: Weights) -> list[str]:
    """Returns the names of tied weights that the model ties again when it is loaded. Each weight keeps one name."""
    patterns = importlib.import_module("transformers.modeling_utils")._get_tied_weight_keys(model)
    ties = collections.defaultdict(list)
    for key in sorted(weights):
        ties[recipe_of(weights[key])].append(key)
    second_names = []
    for names in ties.values():
        if len(names) > 1:
            second_names += [name for name in names if _matches_any(patterns, name)][: len(names) - 1]
    return second_names


def _matches_any(patterns: Iterable[str], key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)


def _last_two_parts(key: str) -> tuple[str, ...]:
    return tuple(key.split(".")[-2:])
