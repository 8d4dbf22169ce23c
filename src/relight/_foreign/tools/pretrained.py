"""Opens published weights: a safetensors file, or the file or the shards in a Hugging Face folder."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from relight._base.errors import UnsupportedFormatError
from relight._base.text import shorten
from relight._foreign.component_names import dig
from relight._foreign.files.file_kinds import listed_file, read_file, read_json
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.files.safetensors import SafetensorsDict
from relight._foreign.limits import damaged, parsing
from relight._foreign.source import Arrangement
from relight._source.source import Damage
from relight._storage import Entry, Folder

_INDEX_ENDING = ".index.json"
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
# The files that may hold or list a folder's weights, in order of preference.
_WEIGHT_FILES = [
    stem + ending + index for ending in (".safetensors", ".bin") for stem in _STEMS for index in ("", _INDEX_ENDING)
]
# A variant, such as "fp16", goes before the last ending. diffusers has a name of its own for a LoRA's file.
_OTHER_WEIGHT_FILES = [
    re.compile(rf"({'|'.join(_STEMS)})\.(\w+\.{ending}|{ending}\.index\.\w+\.json)|pytorch_lora_weights\.{ending}")
    for ending in ("safetensors", "bin")
]
CONFIG_FILES = ("config.json", "adapter_config.json")
_LIBRARY_METADATA = ("format", "DCP_VERSION", "DCP_SHARDING_INFO")  # keys of a header that aren't the user's


def arrange(weights: SafetensorsDict) -> Arrangement:
    """Arranges a lone safetensors file. The user's own strings in its header become the config."""
    notes = {
        key: text
        for key, text in weights.metadata.items()
        if key not in _LIBRARY_METADATA and not _is_tie(weights, key)
    }
    return Arrangement("safetensors", {"model": with_ties(weights)}, config=notes or None)


def with_ties(weights: Any) -> Any:
    """Puts back the names of tied weights. Anything but the weights of a safetensors file is returned as it is.

    safetensors' `save_model` stores a tied weight once, and maps each name that it dropped to the one that it kept.
    """
    if not isinstance(weights, SafetensorsDict):
        return weights
    return weights | {name: weights[kept] for name, kept in weights.metadata.items() if _is_tie(weights, name)}


def _is_tie(weights: SafetensorsDict, key: str) -> bool:
    return key != "format" and key not in weights and weights.metadata[key] in weights


def as_loaded(value: Any) -> Any:
    """Returns a file's value as its own library would, which for safetensors is a plain dict."""
    return dict(value) if isinstance(value, SafetensorsDict) else value


def weights_name(folder: Folder, entries: Mapping[str, Entry]) -> str | None:
    """Returns the name of the file that holds or lists the folder's weights, or None unless one clearly does."""
    for name in _WEIGHT_FILES:
        if name in entries:
            return name
    indexes = [name for name in entries if name.endswith(_INDEX_ENDING)]
    if len(indexes) == 1:
        return indexes[0]
    for pattern in _OTHER_WEIGHT_FILES:
        variants = sorted(filter(pattern.fullmatch, entries))
        if len(variants) > 1:
            raise UnsupportedFormatError(f"{folder} has {shorten(variants)}. Give the path of the one that you want.")
        if variants:
            return variants[0]
    if any(re.match(r"shard-\d{5}-model-", name) for name in entries):
        raise UnsupportedFormatError(
            f"{folder} has each rank's pieces, as DCP's HuggingFaceStorageWriter leaves them with save_distributed="
            "True. Join them with torch's consolidate_safetensors_files, or save with enable_consolidation=True."
        )
    has_shards = any(re.search(r"-\d{5}-of-\d{5}\.\w+$", name) for name in entries)
    if has_shards and not indexes:
        raise damaged(folder.location, "it has shards but not their index")
    return None


def read_weights(folder: Folder, entries: Mapping[str, Entry], name: str) -> FileMetadata:
    """Reads the metadata of the weights that the file `name` holds or lists."""
    if name.endswith(".json"):
        return _read_shards(folder, entries, name)
    return read_file(folder, name)


def format_of(weights: FileMetadata) -> str:
    return "safetensors" if isinstance(weights.value, SafetensorsDict) else "torch"


def read_config(folder: Folder, entries: Mapping[str, Entry]) -> Any:
    """Reads the config of the model or the adapter in a folder, or returns None if it has none."""
    for name in CONFIG_FILES:
        if name in entries:
            return read_json(folder, name)
    return None


def _read_shards(folder: Folder, entries: Mapping[str, Entry], index_name: str) -> FileMetadata:
    """Reads the shards that an index lists, and returns them as if they were one file."""
    index_path = folder.path_of(index_name)
    weight_map = dig(read_json(folder, index_name), "weight_map")
    if not isinstance(weight_map, dict):
        raise UnsupportedFormatError(f"{index_path} has no weight_map. Give the path of the weights.")
    with parsing(index_path):
        names = sorted(set(weight_map.values()))
        for name in names:
            listed_file(folder, entries, name)
        shards = {name: read_file(folder, name) for name in names}
        merged = _merge(shards, weight_map)

    def damage() -> Iterator[Damage]:
        for shard in shards.values():
            yield from shard.damage()

    checksums = all(shard.checksums for shard in shards.values())
    classes = {name for shard in shards.values() for name in shard.classes}
    return FileMetadata(merged, damage, checksums, classes, {index_path, *map(folder.path_of, names)})


def _merge(shards: Mapping[str, FileMetadata], weight_map: Mapping[str, str]) -> dict[str, Any]:
    """Joins the tensors of all shards. Where two shards have the same key, the index decides."""
    merged = {key: tensor for shard in shards.values() for key, tensor in shard.value.items()}
    for key, name in weight_map.items():
        if key not in shards[name].value:
            raise ValueError(f"it places {key} in {name}, which doesn't have it")
        merged[key] = shards[name].value[key]
    if not all(isinstance(shard.value, SafetensorsDict) for shard in shards.values()):
        return merged
    weights = SafetensorsDict(merged)
    weights.metadata = {key: text for shard in shards.values() for key, text in shard.value.metadata.items()}
    return weights
