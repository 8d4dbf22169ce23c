"""From any format to any other, in bounded memory."""

import dataclasses
import logging
import os
import re
import time
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from relight._api import labels, transforming
from relight._api.checkpoint import Checkpoint, StorageOptions, open_source
from relight._api.restore import per_rank_paths
from relight._api.saver import Saver, SaveRequest
from relight._api.side_files import tree_of_files
from relight._api.single_folder import SingleFolder
from relight._base.errors import CheckpointWarning
from relight._base.memory import collector_paused
from relight._base.tree import map_tree
from relight._foreign.export import WRITERS
from relight._foreign.export.conversion import Conversion, ConversionOptions
from relight._foreign.export.plain_data import DIFFERED
from relight._foreign.export.publisher import occupied, publish
from relight._foreign.export.side_files import with_files_beside
from relight._native import commits
from relight._native.committer import Label
from relight._native.stager import SaveSettings
from relight._ranks.world import World
from relight._source.metadata import FILES, GENERATORS, GRADIENTS
from relight._source.source import Source
from relight._state.components import components_of
from relight._state.restore_options import Transform, check_transform
from relight._storage import Folder, Location, durable_renames, locate

logger = logging.getLogger("relight")

FORMATS = ("relight", *WRITERS)

_ONLY_FOR = {
    "compress": ("relight",),
    "prefix": tuple(WRITERS),
    "shard_size": ("safetensors",),
    "optimizer_keys": ("torch", "dcp"),
    "arch": ("timm",),
    "criterion_name": ("fairseq",),
    "optimizer_name": ("fairseq",),
}
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B")


@dataclasses.dataclass(frozen=True)
class Converted:
    """What `convert` wrote.

    Attributes:
        path: The destination.
        format: The format that it is in.
        size: How many bytes were written.
        notes: What the format couldn't hold, or holds in another way. It is empty if nothing was lost.

    Example:
        relight.save({"model": model}, "checkpoints/warm")
        converted = relight.convert("checkpoints/warm", "warm.pt", to="torch", component="model")
        print(converted.size, converted.notes)
    """

    path: str
    format: str
    size: int
    notes: tuple[str, ...]


def convert(
    source: Location,
    destination: Location,
    *,
    to: str = "relight",
    overwrite: bool = False,
    component: str | None = None,
    rename: Mapping[str, str] | None = None,
    transform: Transform = None,
    dtype: torch.dtype | str | None = None,
    prefix: str | None = None,
    step: int | None = None,
    epoch: int | None = None,
    compress: bool = False,
    shard_size: int | str | None = None,
    optimizer_keys: Literal["names", "positions"] | None = None,
    arch: str | None = None,
    criterion_name: str | None = None,
    optimizer_name: str | None = None,
    storage_options: StorageOptions = None,
) -> Converted:
    """Writes a checkpoint of any format in another format, in bounded memory. It is never collective.

    The output appears atomically. What the format can't hold is in the result's `.notes`, and in a warning. Side
    files, such as a tokenizer, go along into any format that is a folder.

    Args:
        source: Any path that `restore` takes.
        destination: The file, folder or URL to write. For safetensors it is a folder if it exists as one or ends with
            a slash. A name with no ending such as ".safetensors" is a folder too if the source was saved with
            `files=`, or if you pass `dtype` and there is a model's config or a side file to write.
        to: "relight", "torch", "safetensors", "dcp", "accelerate", "timm", "fairseq", "lightning", or "trainer" for
            the `checkpoint-N` folder of Hugging Face's Trainer.
        overwrite: Whether to replace a checkpoint of that format at `destination`.
        component: The name of the only component to write. For torch, DCP and safetensors it is then the top level.
        rename: A dict from new names of components to stored ones, as in `{"model": "generator"}`.
        transform: A dict from names of stored components to functions, each from the stored state dict to the wanted
            one. They work on lazy tensors, which can be joined, split, transposed, reshaped and cast. Optimizer state
            follows. They run before `rename`.
        dtype: A floating-point `torch.dtype`, or its name, to which to cast the model's floating-point weights.
        prefix: Text to put before each of the model's keys in another tool's format, such as "net." for a
            LightningModule that holds the model as `net`.
        step: The step to record, instead of the source's or where it has none.
        epoch: The epoch to record, likewise.
        compress: For relight, whether to compress the files.
        shard_size: For safetensors, the most that a file may hold, in bytes or as "5GB". The output is then a folder.
        optimizer_keys: For torch and DCP, whether optimizer state is keyed by "names" or by "positions".
        arch: For timm, the name of the architecture.
        criterion_name: For fairseq, the name of the criterion's class.
        optimizer_name: For fairseq, the name of the optimizer's class.
        storage_options: Credentials and other settings for a bucket, on either side.

    Returns:
        A `Converted`.

    Raises:
        UnsupportedFormatError: The format can't hold the source at all.
        RunConflictError: `destination` is occupied.

    Example:
        relight.save({"model": model, "optimizer": optimizer}, "checkpoints/warm")
        relight.convert("checkpoints/warm", "model.safetensors", to="safetensors", component="model")
    """
    began = time.perf_counter()
    folder = locate(destination, storage_options)
    options = ConversionOptions(
        component=component,
        rename=rename,
        prefix=prefix,
        step=labels.optional_count(step, "step"),
        epoch=labels.optional_count(epoch, "epoch"),
        shard_size=_bytes(shard_size),
        optimizer_keys=optimizer_keys,
        arch=arch,
        criterion_name=criterion_name,
        optimizer_name=optimizer_name,
    )
    _check(to, vars(options) | {"compress": compress or None})
    check_transform(transform)
    dtype = transforming.floating_dtype(dtype)
    opened = open_source(source, storage_options)
    entry = folder.own_entry()
    replaces_a_part = entry and not entry.is_folder and durable_renames.is_same(folder.parent().location, opened.path)
    if replaces_a_part or durable_renames.is_same(folder.location, opened.path):
        raise ValueError(f"{folder} is the source, or a part of it. Name another destination")
    as_folder = bool(entry and entry.is_folder) or os.fspath(destination).endswith("/")
    opened, notes = transforming.transformed(opened, transform, dtype, options)
    new_name = None if entry else folder.name
    options = dataclasses.replace(
        options, dtype=dtype, as_folder=as_folder, new_name=new_name, existing=folder.entries()
    )
    conversion = Conversion(opened, to, options)
    conversion.notes += notes
    is_newest_of_run = not isinstance(source, Checkpoint) and _is_inside(opened.path, locate(source, storage_options))
    if is_newest_of_run and options.step not in (None, opened.step):
        conversion.notes.append(
            f"These are the run's newest weights, {opened.path}, and are now labelled step {options.step}. To convert "
            f"what was saved at step {options.step}, give that checkpoint's own path, which `relight ls --json` shows."
        )
    with collector_paused():
        if to == "relight":
            size = _write_ours(conversion, folder, overwrite, compress)
        else:
            output = with_files_beside(WRITERS[to](conversion), conversion, folder, overwrite)
            size = publish(output, opened, folder, overwrite)
    logger.info("Converted %s to %s: %.1f MB in %.3f s", opened.path, folder, size / 1e6, time.perf_counter() - began)
    if conversion.notes:
        warnings.warn(
            "\n  ".join([f"Converting {opened.path} to {to}:", *conversion.notes]), CheckpointWarning, stacklevel=2
        )
    return Converted(folder.location, to, size, tuple(conversion.notes))


def _is_inside(path: str, folder: Folder) -> bool:
    return path.startswith(folder.location.rstrip("/") + "/")


def _write_ours(conversion: Conversion, folder: Folder, overwrite: bool, compress: bool) -> int:
    """Saves the source's trees as a relight checkpoint, and returns its size."""
    if not overwrite and commits.is_checkpoint(folder):
        raise occupied(folder)
    source = conversion.source
    is_whole = conversion.options.component is None
    state = dict(components_of(conversion.parts, changing=False))
    for name, count in {"step": conversion.options.step, "epoch": conversion.options.epoch}.items():
        if count is not None and name in state:  # Another tool may have kept it as a component too.
            state[name] = count
    if is_whole:
        of_the_run = {GENERATORS: source.generators(0), GRADIENTS: source.gradients(None)}
        state |= {name: tree for name, tree in of_the_run.items() if tree}

    if files := tree_of_files(conversion.side_files, conversion.publications):
        state[FILES] = files

    differing = per_rank_paths(state)
    if (source.world_size or 1) > 1 and GENERATORS in state:
        differing.append("the generators")
    conversion.note(DIFFERED, differing)

    label = label_of(
        source,
        step=conversion.step,
        epoch=conversion.epoch,
        metrics=dict(source.metrics),
        partial=source.partial,
        origin=conversion.origin if is_whole and source.origin() else None,
    )
    request = SaveRequest(components=state, label=label, is_live=False, source=source)
    saver = Saver(SaveSettings(compress=compress))
    saver.save(request, SingleFolder(folder), World(collective=False).meet("convert"))
    return saver.costs.last.bytes


def label_of(source: Source, **fields: Any) -> Label:
    """A label with those `fields`, and as much of the source's config and history as a root can hold."""
    config = labels.encode_config(map_tree(_without_arrays, source.config))
    return Label(config=config, history=[entry for entry in source.history if _is_json(entry)], **fields)


def _without_arrays(value: Any) -> Any:
    """The root holds no tensors, and another tool's settings may."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def _is_json(value: Any) -> bool:
    """Another tool's history may hold anything. The whole of it is in a component as well."""
    if isinstance(value, dict):
        return all(type(key) is str and _is_json(child) for key, child in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


def _check(to: str, options: Mapping[str, Any]) -> None:
    """Refuses options that are of the wrong type, or that mean nothing for the format."""
    if to not in FORMATS:
        raise ValueError(f"to must be one of {', '.join(FORMATS)}, not {to!r}")
    for name, formats in _ONLY_FOR.items():
        if options[name] is not None and to not in formats:
            raise ValueError(f"{name} is an option for {', '.join(formats)}, not for {to}")
    for name in ("component", "prefix", "arch", "criterion_name", "optimizer_name"):
        if not isinstance(options[name], str | None):
            raise TypeError(f"{name} must be a string, not {options[name]!r}")
    if options["optimizer_keys"] not in (None, "names", "positions"):
        raise ValueError(f'optimizer_keys must be "names" or "positions", not {options["optimizer_keys"]!r}')
    rename = {} if options["rename"] is None else options["rename"]
    if not isinstance(rename, Mapping) or not all(type(name) is str for pair in rename.items() for name in pair):
        raise TypeError(f'rename must map new names to stored ones, as in {{"model": "net"}}, not {rename!r}')
    if len(set(rename.values())) < len(rename):
        raise ValueError(f"rename gives one component two names: {dict(rename)}")


def _bytes(size: int | str | None) -> int | None:
    """The user's `shard_size` as a number of bytes."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.upper())):
        amount, prefix, is_binary = match.groups()
        base = 1024 if is_binary else 1000
        size = int(float(amount) * base ** ("KMGT".index(prefix) + 1))
    elif isinstance(size, str) and size.isdecimal():
        size = int(size)
    if size is None or (not isinstance(size, str) and labels.count(size, "shard_size")):
        return size
    raise ValueError(f'shard_size must be a positive number of bytes, or like "5GB" or "200MiB", not {size!r}')
