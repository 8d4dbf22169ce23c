"""Writes safetensors: one file, or a folder as `save_pretrained` makes it."""

import itertools
import struct
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from relight._base.errors import RunConflictError, UnsupportedFormatError
from relight._base.memory import round_up
from relight._base.tree import Node, children
from relight._foreign.export import published
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.publisher import FolderOutput, Output, Switch
from relight._foreign.export.segments import TENSOR_ALIGNMENT, Segment
from relight._foreign.files.safetensors import DTYPES
from relight._foreign.tools.pipeline import PIPELINE_INDEX
from relight._source.publications import Publication
from relight._source.stored_tensors import StoredTensor

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_HEADER_LENGTH = struct.Struct("<Q")
_FILE_ENDINGS = (".safetensors", ".sft", ".st", ".bin", ".pt", ".pth", ".ckpt")


class _ExportedWeights(NamedTuple):
    """The tensors to write. Safetensors can't share one between names, so ties go in the metadata."""

    tensors: dict[str, StoredTensor]  # each under its first name
    ties: dict[str, str]  # that first name, for each later name of the same tensor
    publication: Publication


def write(conversion: Conversion) -> Output:
    as_folder = _is_for_folder(conversion)
    is_pipeline = any(publication.folder for publication in conversion.publications.values())
    if as_folder and is_pipeline and PIPELINE_INDEX in conversion.side_files:
        return _as_pipeline(conversion)
    weights = _take_weights(conversion, _main_component(conversion))
    return _as_folder(conversion, weights) if as_folder else _as_file(conversion, weights)


def _is_for_folder(conversion: Conversion) -> bool:
    options = conversion.options
    if options.shard_size or options.as_folder:
        return True
    if options.new_name is None or options.new_name.endswith(_FILE_ENDINGS):
        return False
    # The first release wrote a file here. Programs that count on that use neither `dtype=` nor `files=`.
    if options.dtype is not None:
        return bool(conversion.side_files or conversion.publications) or published.holds_config(conversion)
    return bool(conversion.side_files) and conversion.source.origin() is None


def _as_file(conversion: Conversion, weights: _ExportedWeights) -> list[Segment]:
    config = conversion.source.config
    metadata = weights.publication.metadata | weights.ties
    is_text = isinstance(config, dict) and all(type(value) is str for value in config.values())
    if conversion.is_returning and is_text:  # The config is the metadata of the original file.
        conversion.report_left_out(["config"])
        return weights_file(weights.tensors, config | metadata)
    conversion.report_left_out()
    return weights_file(weights.tensors, metadata)


def _as_folder(conversion: Conversion, weights: _ExportedWeights) -> FolderOutput:
    published.add_configs(conversion, weights.publication, weights.tensors.values())
    conversion.report_left_out(["config"] if published.holds_config(conversion) else [])
    stem = weights.publication.stem
    index = f"{stem}.safetensors.index.json"
    pattern = rf"{stem}((-v\d+)?-\d{{5}}-of-\d{{5}})?\.safetensors|{stem}\.safetensors\.index\.json"
    shard_size = _shard_size(conversion, stem)

    def avoiding(taken: Collection[str]) -> FolderOutput:
        switch = Switch(index, [f"{stem}.safetensors", index], avoiding)
        return FolderOutput(_weight_files(weights, shard_size, taken), pattern, may_share_folder=True, switch=switch)

    return avoiding(())


def _as_pipeline(conversion: Conversion) -> FolderOutput:
    """Writes each part of a diffusers pipeline into its own folder, and then the file that lists them."""
    if conversion.options.existing:
        raise RunConflictError(
            "A pipeline's parts can't all be replaced at once, so nothing was written. Name a new folder."
        )
    files: dict[str, list[Segment]] = {}
    for component, publication in conversion.publications.items():
        weights = _take_weights(conversion, component)
        published.add_configs(conversion, publication, weights.tensors.values())
        for name, segments in _weight_files(weights, conversion.options.shard_size, ()).items():
            files[f"{publication.folder or 'model'}/{name}"] = segments
    files[PIPELINE_INDEX] = [conversion.side_files.pop(PIPELINE_INDEX)]
    conversion.report_left_out(["config"])
    return FolderOutput(files, r"model_index\.json")


def _shard_size(conversion: Conversion, stem: str) -> int | None:
    if conversion.options.shard_size and stem in ("adapter_model", "pytorch_lora_weights"):
        conversion.notes.append("The adapter is in one file whatever its size, since its library reads no shards.")
        return None
    return conversion.options.shard_size


def _shard_names(stem: str, count: int, taken: Collection[str]) -> list[str]:
    """Returns the usual names for `count` files, or names with a version in them if a usual one is taken."""
    if count == 1:
        return [f"{stem}.safetensors"]
    versions = itertools.count(2)
    start = stem
    while True:
        names = [f"{start}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
        if not any(name in taken for name in names):
            return names
        start = f"{stem}-v{next(versions)}"


def _weight_files(weights: _ExportedWeights, limit: int | None, taken: Collection[str]) -> dict[str, list[Segment]]:
    """Lays out the shards under names that aren't `taken`, and then their index if there are several."""
    stem = weights.publication.stem
    shards = _shards(weights.tensors, limit)
    files: dict[str, list[Segment]] = {}
    weight_map: dict[str, str] = {}
    for name, shard in zip(_shard_names(stem, len(shards), taken), shards, strict=True):
        ties = {dropped: kept for dropped, kept in weights.ties.items() if kept in shard}
        files[name] = weights_file(shard, weights.publication.metadata | ties)
        weight_map |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        size = sum(tensor.nbytes for tensor in weights.tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        files[f"{stem}.safetensors.index.json"] = [published.json_file(index)]
    return files


def can_hold(name: object, value: object) -> bool:
    """Whether a safetensors file can hold `value` under `name`."""
    if not isinstance(value, StoredTensor) or type(name) is not str or name == "__metadata__":
        return False
    # A pair of float4 values needs a last dimension to be counted in.
    is_packed_scalar = value.dtype == torch.float4_e2m1fn_x2 and not value.shape
    return value.dtype in _DTYPE_NAMES and not is_packed_scalar


def weights_file(weights: Mapping[str, StoredTensor], metadata: Mapping[str, str]) -> list[Segment]:
    """Lays out one safetensors file: the length of the header, the header, and then the tensors."""
    # No gaps are allowed, so the widest elements go first to keep every tensor aligned.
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


def _main_component(conversion: Conversion) -> str | None:
    """Returns the component that the user chose, or else the model, or None if every component is to be written."""
    if conversion.options.component:
        return next(iter(conversion.parts))
    conversion.assign_role("model")
    return "model" if "model" in conversion.parts else None


def _take_weights(conversion: Conversion, component: str | None) -> _ExportedWeights:
    """Takes the tensors that safetensors can hold, of one component or of all."""
    tensors: dict[str, StoredTensor] = {}
    unfit = []
    for name, value in _leaves_by_name(_take_tree(conversion, component), ""):
        if name in tensors or not can_hold(name, value):
            unfit.append(name)
        else:
            tensors[name] = value
    if not tensors:
        raise UnsupportedFormatError(
            f"{conversion.source.path} has no tensor that safetensors holds. Choose another format."
        )
    conversion.note("Left out, since safetensors holds only dense tensors of its own dtypes", unfit)

    publication = Publication()
    if component in conversion.publications and not conversion.options.prefix:
        publication = conversion.publications[component]
    conversion.notes += publication.notes
    if publication.kept is not None:  # The library reads no ties from the metadata, so each name gets its bytes.
        return _ExportedWeights(published.published_tensors(tensors, publication, conversion), {}, publication)

    # Ties are recorded as the safetensors library's `save_model` does it.
    first_names: dict[StoredTensor, str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault(tensor, name)
    ties = {name: first_names[tensor] for name, tensor in tensors.items() if first_names[tensor] != name}
    conversion.note("Tied to other weights, so named only in the metadata", ties)
    return _ExportedWeights({name: tensor for tensor, name in first_names.items()}, ties, publication)


def _take_tree(conversion: Conversion, component: str | None) -> dict[Any, Any]:
    if component is None:
        return {name: conversion.take(name) for name in list(conversion.parts)}
    tree = conversion.take(component)
    return tree if isinstance(tree, dict) else {component: tree}


def _leaves_by_name(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields the leaves of a tree, each with its keys joined by dots."""
    if isinstance(value, dict | list | tuple):
        for key, child in children(value):
            yield from _leaves_by_name(child, f"{name}.{key}" if name else str(key))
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
