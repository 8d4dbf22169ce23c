"""Opens published weights: a safetensors file, or a Hugging Face folder with any shards and Trainer state in it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from relight._base.errors import UnsupportedFormatError
from relight._foreign.component_names import dig
from relight._foreign.files.file_kinds import listed_file, read_file, read_json
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.files.safetensors import Weights
from relight._foreign.limits import damaged, parsing
from relight._foreign.source import Arrangement, ForeignSource
from relight._source.source import Damage, Source
from relight._storage import Entry, Folder

_INDEX_ENDING = ".index.json"
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
# The files that may hold or list a folder's weights, in order of preference.
_WEIGHT_FILES = [
    stem + ending + index for ending in (".safetensors", ".bin") for stem in _STEMS for index in ("", _INDEX_ENDING)
]
_CONFIG_FILES = ("config.json", "adapter_config.json")
_TRAINER_FILES = {"optimizer": "optimizer.pt", "scheduler": "scheduler.pt", "scaler": "scaler.pt"}
_LIBRARY_METADATA = ("format", "DCP_VERSION", "DCP_SHARDING_INFO")  # keys of a header that aren't the user's


def arrange(weights: Weights) -> Arrangement:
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
    if not isinstance(weights, Weights):
        return weights
    return weights | {name: weights[kept] for name, kept in weights.metadata.items() if _is_tie(weights, name)}


def _is_tie(weights: Weights, key: str) -> bool:
    return key != "format" and key not in weights and weights.metadata[key] in weights


def as_loaded(value: Any) -> Any:
    """Returns a file's value as its own library would, which for safetensors is a plain dict."""
    return dict(value) if isinstance(value, Weights) else value


def open_folder(folder: Folder, entries: Mapping[str, Entry]) -> Source | None:
    """Opens the folder, or returns None if it has no file or single index of weights."""
    for name in _WEIGHT_FILES:
        if name in entries:
            return open_weights(folder, entries, name)
    indexes = [name for name in entries if name.endswith(_INDEX_ENDING)]
    if len(indexes) == 1:
        return open_weights(folder, entries, indexes[0])
    if any(re.match(r"shard-\d{5}-model-", name) for name in entries):
        raise UnsupportedFormatError(
            f"{folder} has each rank's pieces, as DCP's HuggingFaceStorageWriter leaves them with save_distributed="
            "True. Join them with torch's consolidate_safetensors_files, or save with enable_consolidation=True."
        )
    has_shards = any(re.search(r"-\d{5}-of-\d{5}\.\w+$", name) for name in entries)
    if has_shards and not indexes:
        raise damaged(folder.location, "it has shards but not their index")
    return None


def open_weights(folder: Folder, entries: Mapping[str, Entry], name: str) -> Source:
    """Opens the weights that the file `name` holds or lists, with the config and the Trainer's files beside them."""
    weights = _read_shards(folder, entries, name) if name.endswith(".json") else read_file(folder, name)
    trainer_files = {
        component: read_file(folder, file) for component, file in _TRAINER_FILES.items() if file in entries
    }
    states = {component: file.value for component, file in trainer_files.items()}
    config = _read_first_json(folder, entries, *_CONFIG_FILES)
    trainer_state = _read_first_json(folder, entries, "trainer_state.json")
    if trainer_state is not None:
        states["trainer_state"] = trainer_state
    arrangement = Arrangement(
        "safetensors" if isinstance(weights.value, Weights) else "torch",
        {"model": with_ties(weights.value), **states},
        step=dig(trainer_state, "global_step"),
        epoch=_finished_epochs(trainer_state),
        config=config,
    )
    contents = as_loaded(weights.value)
    if states:
        contents = {"model": contents, **states}
    return ForeignSource(folder.location, arrangement, contents, [weights, *trainer_files.values()])


def _read_first_json(folder: Folder, entries: Mapping[str, Entry], *names: str) -> Any:
    """Reads the first of these files that the folder has, or returns None if it has none of them."""
    for name in names:
        if name in entries:
            return read_json(folder, name)
    return None


def _finished_epochs(trainer_state: Any) -> float | None:
    """The Trainer's epoch is a fraction, so this rounds it down."""
    epoch = dig(trainer_state, "epoch")
    if isinstance(epoch, int | float):
        return epoch // 1  # Unlike `int`, this doesn't raise for NaN or infinity.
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
    return FileMetadata(merged, damage, checksums, classes)


def _merge(shards: Mapping[str, FileMetadata], weight_map: Mapping[str, str]) -> dict[str, Any]:
    """Joins the tensors of all shards. Where two shards have the same key, the index decides."""
    merged = {key: tensor for shard in shards.values() for key, tensor in shard.value.items()}
    for key, name in weight_map.items():
        if key not in shards[name].value:
            raise ValueError(f"it places {key} in {name}, which doesn't have it")
        merged[key] = shards[name].value[key]
    if not all(isinstance(shard.value, Weights) for shard in shards.values()):
        return merged
    weights = Weights(merged)
    weights.metadata = {key: text for shard in shards.values() for key, text in shard.value.metadata.items()}
    return weights
