"""Writes safetensors: one file, or a folder as `save_pretrained` makes it."""

import itertools
import json
import struct
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from relight._base.errors import UnsupportedFormatError
from relight._base.memory import round_up
from relight._base.tree import Node, children
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.publisher import Files, Output, Switch
from relight._foreign.export.segments import TENSOR_ALIGNMENT, Segment
from relight._foreign.files.safetensors import DTYPES
from relight._source.stored_tensors import StoredTensor

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FILE_NAMES = r"model((-v\d+)?-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"


# A config with one of these keys describes a model, to Transformers, timm or Diffusers.
_MODEL_CONFIG_KEYS = {"model_type", "architecture", "_class_name"}
_HEADER_LENGTH = struct.Struct("<Q")


class _ExportedWeights(NamedTuple):
    """The tensors to write. Safetensors can't share one between names, so ties go in the metadata."""

    tensors: dict[str, StoredTensor]  # each under its first name
    ties: dict[str, str]  # that first name, for each later name of the same tensor


def write(conversion: Conversion) -> Output:
    weights = _take_weights(conversion)
    if conversion.options.shard_size or conversion.options.as_folder:
        return _as_folder(conversion, weights)
    return _as_file(conversion, weights)


def _as_file(conversion: Conversion, weights: _ExportedWeights) -> list[Segment]:
    config = conversion.source.config
    is_text = isinstance(config, dict) and all(type(value) is str for value in config.values())
    if conversion.is_returning and is_text:  # The config is the metadata of the original file.
        conversion.report_left_out(["config"])
        return weights_file(weights.tensors, config | weights.ties)
    conversion.report_left_out()
    return weights_file(weights.tensors, weights.ties)


def _as_folder(conversion: Conversion, weights: _ExportedWeights) -> Files:
    config = conversion.source.config
    # Only a model's config is written. A run's settings under that name would mislead `from_pretrained`.
    if isinstance(config, dict) and not _MODEL_CONFIG_KEYS.isdisjoint(config):
        if "config.json" not in conversion.options.existing:
            conversion.side_files.setdefault("config.json", _json(config))
        conversion.report_left_out(["config"])
    else:
        conversion.report_left_out()

    shards = _shards(weights.tensors, conversion.options.shard_size)

    def avoiding(taken: Collection[str]) -> Files:
        weight_files = _weight_files(weights, dict(zip(_shard_names(len(shards), taken), shards, strict=True)))
        switch = Switch(_INDEX, [_WHOLE, _INDEX], avoiding)
        return Files(weight_files, _FILE_NAMES, may_share_folder=True, switch=switch)

    return avoiding(())


def _shard_names(count: int, taken: Collection[str]) -> list[str]:
    """Returns the usual names for `count` files, or names with a version in them if a usual one is taken."""
    if count == 1:
        return [_WHOLE]
    versions = itertools.count(2)
    stem = "model"
    while True:
        names = [f"{stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
        if not any(name in taken for name in names):
            return names
        stem = f"model-v{next(versions)}"


def _weight_files(weights: _ExportedWeights, shards: Mapping[str, dict[str, StoredTensor]]) -> dict[str, list[Segment]]:
    """Lays out the shards under the names that they are given, and then their index if there are several."""
    files: dict[str, list[Segment]] = {}
    weight_map: dict[str, str] = {}
    for name, shard in shards.items():
        ties = {dropped: kept for dropped, kept in weights.ties.items() if kept in shard}
        files[name] = weights_file(shard, ties)
        weight_map |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        size = sum(tensor.nbytes for tensor in weights.tensors.values())
        files[_INDEX] = [_json({"metadata": {"total_size": size}, "weight_map": weight_map})]
    return files


def can_hold(name: object, value: object) -> bool:
    """Whether a safetensors file can hold `value` under `name`."""
    if not isinstance(value, StoredTensor) or type(name) is not str or name == "__metadata__":
        return False
    # A pair of float4 values needs a last dimension to be counted in.
    is_packed_scalar = value.dtype == torch.float4_e2m1fn_x2 and not value.shape
    return value.dtype in _DTYPE_NAMES and not is_packed_scalar


def weights_file(weights: Mapping[str, StoredTensor], metadata: Mapping[str, str]) -> list[Segment]:
    # No gaps are allowed, so the widest elements go first to keep every tensor aligned.
    """Lays out one safetensors file: the length of the header, the header, and then the tensors."""
    ordered = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)
    table: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        shape = list(tensor.shape)
        if tensor.dtype == torch.float4_e2m1fn_x2:  # the header counts values, and torch counts pairs of them
            shape[-1] *= 2
        table[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    text = msgspec.json.encode(table)
    # The header is padded with spaces, so that the first tensor is aligned.
    length = round_up(_HEADER_LENGTH.size + len(text), TENSOR_ALIGNMENT) - _HEADER_LENGTH.size
    header = _HEADER_LENGTH.pack(length) + text.ljust(length)
    return [header, *(tensor for _, tensor in ordered)]


def _take_weights(conversion: Conversion) -> _ExportedWeights:
    """Takes the tensors that safetensors can hold, and records ties as the library's `save_model` does."""
    tensors: dict[str, StoredTensor] = {}
    ties: dict[str, str] = {}
    first_names: dict[StoredTensor, str] = {}
    unfit = []
    for name, value in _flattened(_take_tree(conversion), ""):
        is_name_taken = name in tensors or name in ties
        if is_name_taken or not can_hold(name, value):
            unfit.append(name)
        elif value in first_names:
            ties[name] = first_names[value]
        else:
            first_names[value] = name
            tensors[name] = value
    if not tensors:
        raise UnsupportedFormatError(
            f"{conversion.source.path} has no tensor that safetensors holds. Choose another format."
        )
    conversion.note("Left out, since safetensors holds only dense tensors of its own dtypes", unfit)
    conversion.note("Tied to other weights, so named only in the metadata", ties)
    return _ExportedWeights(tensors, ties)


def _take_tree(conversion: Conversion) -> dict[Any, Any]:
    """Takes the component that the user chose, or else the model, or else every component."""
    if conversion.options.component:
        name = next(iter(conversion.parts))
    else:
        conversion.assign_role("model")
        if "model" not in conversion.parts:
            return {name: conversion.take(name) for name in list(conversion.parts)}
        name = "model"
    tree = conversion.take(name)
    return tree if isinstance(tree, dict) else {name: tree}


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields the leaves of a tree, each with its keys joined by dots."""
    if isinstance(value, dict | list | tuple):
        for key, child in children(value):
            yield from _flattened(child, f"{name}.{key}" if name else str(key))
    elif isinstance(value, Node) and value.kind == "parameter":
        yield name, value.state
    else:
        yield name, value


def _shards(weights: Mapping[str, StoredTensor], limit: int | None) -> list[dict[str, StoredTensor]]:
    """Splits the weights, in order, into files of at most `limit` bytes. A larger tensor gets a file to itself."""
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
