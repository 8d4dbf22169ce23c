"""Gives an export the keys and the configs that the model's own library would have written."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from relight._foreign.export.conversion import Conversion
from relight._foreign.tools.pretrained import CONFIG_FILES
from relight._source import recipes
from relight._source.derived_tensors import DerivedTensor
from relight._source.publications import Publication
from relight._source.recipes import Leaf, Recipe, Stored
from relight._source.stored_tensors import StoredTensor
from relight._torch import dtypes

CONFIG = "config.json"

# A config with one of these keys describes a model, to Transformers, timm or Diffusers.
_MODEL_CONFIG_KEYS = {"model_type", "architecture", "_class_name"}
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5 renamed it.

Tensors = Mapping[str, StoredTensor]


def published_tensors(tensors: Tensors, publication: Publication, conversion: Conversion) -> dict[str, StoredTensor]:
    """Follows a publication. Whatever it doesn't know of, as after a transform, keeps its key and is noted."""
    published = {key: tensors[key] for key in publication.kept or () if key in tensors}
    used = set(published)
    for key, recipe in publication.made.items():
        if _fits(recipe, tensors):
            published[key] = _made(recipe, tensors)
            used.update(recipes.keys_in(recipe))

    unused = [key for key in tensors if key not in used]
    not_saved = [key for key in unused if key in publication.dropped and publication.dropped[key] is None]
    still_tied = [key for key in unused if tensors.get(publication.dropped.get(key) or "") is tensors[key]]
    accounted_for = {*not_saved, *still_tied}
    unknown = [key for key in unused if key not in accounted_for]
    if not published.keys().isdisjoint(unknown):
        conversion.notes.append(
            "These are the live model's keys, since those of save_pretrained would clash with some."
        )
        return dict(tensors)
    conversion.note("Left out, as save_pretrained leaves them out", not_saved)
    conversion.note("Under their stored keys, since the model that saved didn't have them in this form", unknown)
    return published | {key: tensors[key] for key in unknown}


def add_configs(conversion: Conversion, publication: Publication, tensors: Collection[StoredTensor]) -> None:
    """Puts the model's configs among the side files. One that is there already keeps all but its dtype."""
    prefix = f"{publication.folder}/" if publication.folder else ""
    for name, text in publication.files.items():
        if prefix + name not in conversion.side_files:
            conversion.side_files[prefix + name] = text.encode()
        else:
            differing = _differing_settings(conversion.side_file_bytes(prefix + name), text.encode())
            differing = [key for key in differing if key not in _DTYPE_KEYS]
            conversion.note(f"The side file {name} was written, but the model that saved had another", differing)

    config = conversion.source.config
    has_config = any(prefix + name in conversion.side_files for name in CONFIG_FILES)
    # Only a model's config is written. A run's settings under that name would mislead `from_pretrained`.
    if not has_config and not prefix and isinstance(config, dict) and not _MODEL_CONFIG_KEYS.isdisjoint(config):
        conversion.side_files[CONFIG] = json_file(config)

    floating = {tensor.dtype for tensor in tensors if tensor.dtype.is_floating_point}
    if prefix + CONFIG in conversion.side_files and len(floating) == 1:
        data = conversion.side_file_bytes(prefix + CONFIG)
        was_cast = conversion.options.dtype is not None
        conversion.side_files[prefix + CONFIG] = config_with_dtype(data, dtypes.NAMES[floating.pop()], was_cast)


def holds_config(conversion: Conversion) -> bool:
    """Whether the side files say what the source's config does."""
    config = conversion.source.config
    if not isinstance(config, dict):
        return False
    describes_a_model = not config.keys().isdisjoint({*_MODEL_CONFIG_KEYS, "peft_type", "model_index"})
    has_files = any(publication.files for publication in conversion.publications.values())
    return describes_a_model or has_files or any(is_the_config(name, conversion) for name in conversion.side_files)


def is_the_config(name: str, conversion: Conversion) -> bool:
    """Whether a side file is the one from which the source's config was read."""
    if name not in CONFIG_FILES:
        return False
    # Comparing texts lets NaN equal itself.
    return repr(_parsed(conversion.side_file_bytes(name))) == repr(conversion.source.config)


def is_compatible(first: bytes, second: bytes) -> bool:
    """Whether two configs describe one model, although either may have settings that the other leaves out."""
    have_settings_in_common = not _parsed(first).keys().isdisjoint(_parsed(second))
    return first == second or (have_settings_in_common and not _differing_settings(first, second))


def json_file(value: Any) -> bytes:
    return (json.dumps(value, indent=2, default=str) + "\n").encode()


def _differing_settings(first: bytes, second: bytes) -> list[str]:
    """Returns the settings that two configs both have, with different values. Libraries' versions don't count."""
    ours = _parsed(first)
    theirs = _parsed(second)
    common = [key for key in ours if key in theirs and not key.endswith("_version")]
    return [key for key in common if _is_simple(ours[key]) and _is_simple(theirs[key]) and ours[key] != theirs[key]]


def _is_simple(value: object) -> bool:
    """Whether a setting can be compared. A nested config may leave out its defaults, and null stands for one."""
    return isinstance(value, str | int | float) and value == value  # NaN differs from itself.


def _fits(recipe: Recipe, tensors: Tensors) -> bool:
    """Whether all of a recipe's inputs are there, in the shapes that it expects and in one dtype."""
    parts = [leaf for leaf in recipes.leaves(recipe) if isinstance(leaf, Stored)]
    if not all(part.key in tensors and tuple(tensors[part.key].shape) == part.shape for part in parts):
        return False
    return len({tensors[part.key].dtype for part in parts}) == 1


def _made(recipe: Recipe, tensors: Tensors) -> StoredTensor:
    """Returns the tensor that a recipe gives, in the dtype that its inputs have now, since `dtype=` may cast them."""
    dtype = dtypes.NAMES[tensors[recipes.keys_in(recipe)[0]].dtype]

    def current(leaf: Leaf) -> Recipe:
        return Stored(leaf.shape, dtype, leaf.key) if isinstance(leaf, Stored) else recipes.Zeros(leaf.shape, dtype)

    recipe = recipes.rebuilt(recipe, current, casts=False)
    return tensors[recipe.key] if isinstance(recipe, Stored) else DerivedTensor(recipe, tensors)


def config_with_dtype(data: bytes, dtype: str, must_name_it: bool) -> bytes:
    """Has a transformers config name the dtype of the weights, in which `from_pretrained` builds the model."""
    config = _parsed(data)
    if "model_type" not in config:
        return data
    changed = _with_dtype(config, dtype)
    if must_name_it and not any(changed.get(key) for key in _DTYPE_KEYS):
        changed["dtype"] = dtype
    return data if json_file(changed) == json_file(config) else json_file(changed)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    changed = dict(config)
    for key, value in config.items():
        if key in _DTYPE_KEYS and isinstance(value, str):
            changed[key] = dtype
        elif isinstance(value, dict) and "model_type" in value:  # It is the config of a part, such as a vision tower.
            changed[key] = _with_dtype(value, dtype)
    return changed


def _parsed(data: bytes) -> dict[str, Any]:
    """Parses a config. A side file may be anything, and one that is no config has no settings."""
    try:
        config = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}
