"""Safetensors: one file, or a folder as `save_pretrained` makes it."""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch

from relight._base.errors import UnsupportedFormatError
from relight._base.memory import round_up
from relight._base.tree import Node, children
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.publisher import Files, Output
from relight._foreign.export.segments import TENSOR_ALIGNMENT, Segment
from relight._foreign.files.safetensors import DTYPES
from relight._source.stored_tensors import StoredTensor

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PATTERN = r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"


def write(job: Conversion) -> Output:
    weights, ties = _weights(job)
    config, options = job.source.config, job.options
    if not (options.shard_size or options.as_folder):
        is_metadata = job.is_returning and isinstance(config, dict) and all(type(v) is str for v in config.values())
        job.leave(*["config"] * is_metadata)
        return weights_file(weights, (config if is_metadata else {}) | ties)
    files: dict[str, list[Segment]] = {}
    # A run's settings under that name would only mislead `from_pretrained`.
    is_models = isinstance(config, dict) and not config.keys().isdisjoint({"model_type", "architecture", "_class_name"})
    if is_models and "config.json" not in options.existing:
        files["config.json"] = [_json(config)]
    job.leave(*["config"] * is_models)
    shards = _shards(weights, options.shard_size)
    names = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    for name, shard in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
        files[name] = weights_file(shard, {dropped: kept for dropped, kept in ties.items() if kept in shard})
    if len(shards) > 1:
        places = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        size = sum(tensor.nbytes for tensor in weights.values())
        files["model.safetensors.index.json"] = [_json({"metadata": {"total_size": size}, "weight_map": places})]
    return Files(files, _PATTERN, joins=True)


def can_hold(name: Any, value: Any) -> bool:
    if not isinstance(value, StoredTensor) or type(name) is not str or name == "__metadata__":
        return False
    return value.dtype in _NAMES and (value.dtype != torch.float4_e2m1fn_x2 or bool(value.shape))


def weights_file(weights: Mapping[str, StoredTensor], metadata: Mapping[str, str]) -> list[Segment]:
    # No gaps are allowed, so the widest elements go first to keep every tensor aligned.
    ordered = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)
    table: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        shape = list(tensor.shape)
        if tensor.dtype == torch.float4_e2m1fn_x2:  # the header counts values, and torch counts pairs of them
            shape[-1] *= 2
        table[name] = {"dtype": _NAMES[tensor.dtype], "shape": shape, "data_offsets": (offset, offset + tensor.nbytes)}
        offset += tensor.nbytes
    text = msgspec.json.encode(table)
    length = round_up(8 + len(text), TENSOR_ALIGNMENT) - 8
    return [struct.pack("<Q", length) + text.ljust(length), *(tensor for _, tensor in ordered)]


def _weights(job: Conversion) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Each tensor under its first name, and that name for each later one, as `save_model` notes it."""
    if job.options.component:
        name = next(iter(job.parts))
        tree = job.take(name)
        tree = tree if isinstance(tree, dict) else {name: tree}
    else:
        job.cast("model")
        tree = {name: job.take(name) for name in (["model"] if "model" in job.parts else list(job.parts))}
        tree = tree["model"] if isinstance(tree.get("model"), dict) else tree
    weights: dict[str, StoredTensor] = {}
    first: dict[StoredTensor, str] = {}
    ties, unfit = {}, []
    for name, value in _flattened(tree, ""):
        if not can_hold(name, value) or name in weights or name in ties:
            unfit.append(name)
        elif first.setdefault(value, name) == name:
            weights[name] = value
        else:
            ties[name] = first[value]
    if not weights:
        raise UnsupportedFormatError(f"{job.source.path} has no tensor that safetensors holds. Choose another format.")
    job.note("Left out, since safetensors holds only dense tensors of its own dtypes", unfit)
    job.note("Tied to other weights, so named only in the metadata", ties)
    return weights, ties


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, child in children(value):
            yield from _flattened(child, f"{name}.{key}" if name else str(key))
    else:
        yield name, value.state if isinstance(value, Node) and value.kind == "parameter" else value


def _shards(weights: Mapping[str, StoredTensor], limit: int | None) -> list[dict[str, StoredTensor]]:
    shards: list[dict[str, StoredTensor]] = [{}]
    filled = 0
    for name, tensor in weights.items():
        if limit and shards[-1] and filled + tensor.nbytes > limit:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.nbytes
    return shards


def _json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, default=str) + "\n").encode()
