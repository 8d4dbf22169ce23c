"""Weights on their own: a safetensors file, or a Hugging Face folder, sharded or not, with a Trainer's state or not."""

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

INDEX = ".index.json"
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_WEIGHTS = [stem + ending + index for ending in (".safetensors", ".bin") for stem in _STEMS for index in ("", INDEX)]
_NO_NOTES = ("format", "DCP_VERSION", "DCP_SHARDING_INFO")
_TRAINER = {"optimizer.pt": "optimizer", "scheduler.pt": "scheduler", "scaler.pt": "scaler"}


def layout(weights: Weights) -> Arrangement:
    notes = {key: text for key, text in weights.metadata.items() if key not in _NO_NOTES and not _is_tie(weights, key)}
    return Arrangement("safetensors", {"model": with_ties(weights)}, config=notes or None)


def with_ties(weights: Any) -> Any:
    """`save_model` stores tied weights once, and notes each name that it dropped."""
    if not isinstance(weights, Weights):
        return weights
    return weights | {name: weights[kept] for name, kept in weights.metadata.items() if _is_tie(weights, name)}


def _is_tie(weights: Weights, key: str) -> bool:
    return key != "format" and key not in weights and weights.metadata[key] in weights


def as_loaded(value: Any) -> Any:
    """What the safetensors library would give."""
    return dict(value) if isinstance(value, Weights) else value


def open_folder(folder: Folder, entries: Mapping[str, Entry]) -> Source | None:
    indexes = [name for name in entries if name.endswith(INDEX)]
    name = next((name for name in _WEIGHTS if name in entries), indexes[0] if len(indexes) == 1 else None)
    if name is None and any(re.match(r"shard-\d{5}-model-", name) for name in entries):
        raise UnsupportedFormatError(
            f"{folder} has each rank's pieces, as DCP's HuggingFaceStorageWriter leaves them with save_distributed="
            "True. Join them with torch's consolidate_safetensors_files, or save with enable_consolidation=True."
        )
    if name is None and not indexes and any(re.search(r"-\d{5}-of-\d{5}\.\w+$", name) for name in entries):
        raise damaged(folder.location, "it has shards but not their index")
    return None if name is None else open_weights(folder, entries, name)


def open_weights(folder: Folder, entries: Mapping[str, Entry], name: str) -> Source:
    """`name` is the file of weights, or their index."""
    weights = read_weights(folder, entries, name)
    others = {part: read_file(folder, file) for file, part in _TRAINER.items() if file in entries}
    states = {part: loaded.value for part, loaded in others.items()}
    config = next((read_json(folder, file) for file in ("config.json", "adapter_config.json") if file in entries), None)
    trainer = read_json(folder, "trainer_state.json") if "trainer_state.json" in entries else None
    if trainer is not None:
        states["trainer_state"] = trainer
    epoch = dig(trainer, "epoch")  # a fraction
    layout = Arrangement(
        "safetensors" if isinstance(weights.value, Weights) else "torch",
        {"model": with_ties(weights.value), **states},
        step=dig(trainer, "global_step"),
        epoch=epoch // 1 if isinstance(epoch, int | float) else None,
        config=config,
    )
    contents = {"model": as_loaded(weights.value), **states} if states else as_loaded(weights.value)
    return ForeignSource(folder.location, layout, contents, [weights, *others.values()])


def read_weights(folder: Folder, entries: Mapping[str, Entry], name: str) -> FileMetadata:
    if not name.endswith(".json"):
        return read_file(folder, name)
    places = dig(read_json(folder, name), "weight_map")
    if not isinstance(places, dict):
        raise UnsupportedFormatError(f"{folder.path_of(name)} has no weight_map. Give the path of the weights.")
    with parsing(folder.path_of(name)):
        names = sorted(set(places.values()))
        for file in names:
            listed_file(folder, entries, file)
        shards = {file: read_file(folder, file) for file in names}
        merged = {key: tensor for shard in shards.values() for key, tensor in shard.value.items()}
        for key, file in places.items():
            if key not in shards[file].value:
                raise ValueError(f"it places {key} in {file}, which doesn't have it")
            merged[key] = shards[file].value[key]
    if all(isinstance(shard.value, Weights) for shard in shards.values()):
        merged = Weights(merged)
        merged.metadata = {key: text for shard in shards.values() for key, text in shard.value.metadata.items()}

    def damage() -> Iterator[Damage]:
        for shard in shards.values():
            yield from shard.damage()

    classes = {name for shard in shards.values() for name in shard.classes}
    return FileMetadata(merged, damage, all(shard.checksums for shard in shards.values()), classes)
