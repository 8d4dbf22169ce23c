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

from relight._api import labels
from relight._api.adapter_table import ADAPTERS
from relight._api.checkpoint import StorageOptions, find, source_of
from relight._api.functions import per_rank_paths, write_checkpoint
from relight._base.errors import CheckpointWarning
from relight._base.memory import collector_paused
from relight._base.tree import map_tree
from relight._foreign.export import WRITERS
from relight._foreign.export.conversion import Conversion, ConversionOptions
from relight._foreign.export.plain_data import DIFFERED
from relight._foreign.export.publisher import occupied, publish
from relight._native import commits
from relight._ranks.world import DEFAULT_TIMEOUT, World
from relight._source.metadata import GENERATORS, GRADIENTS
from relight._state.capture import capture
from relight._state.components import components_of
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
    """What `convert` wrote. `size` is in bytes, and `notes` say what the format couldn't hold."""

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
    """Writes the checkpoint at `source` to `destination`, in the format `to`. It is never collective.

    The output appears atomically. What the format can't hold is in the result's `.notes`, and in a warning.

    Args:
        to: "relight", "torch", "safetensors", "dcp", "accelerate", "timm", "fairseq" or "lightning".
        overwrite: Replace a checkpoint of that format at `destination`.
        component: Write only this one. For torch, DCP and safetensors it is then the top level.
        rename: Maps new names of components to stored ones, as in `{"model": "generator"}`.
        prefix: Goes before each of the model's keys, in another tool's format, such as a LightningModule's `"net."`.
        step, epoch: Instead of the source's, or where it has none.
        compress: For relight.
        shard_size: For safetensors, in bytes or as "5GB". The destination is then a folder.
        optimizer_keys: For torch and DCP, how optimizer state is keyed.
        arch: For timm.
        criterion_name, optimizer_name: For fairseq, the names of the run's classes.
    """
    began, folder = time.perf_counter(), locate(destination, storage_options)
    options = ConversionOptions(
        component=component,
        rename=rename,
        prefix=prefix,
        step=None if step is None else labels.count(step, "step"),
        epoch=None if epoch is None else labels.count(epoch, "epoch"),
        shard_size=_bytes(shard_size),
        optimizer_keys=optimizer_keys,
        arch=arch,
        criterion_name=criterion_name,
        optimizer_name=optimizer_name,
    )
    _check(to, vars(options) | {"compress": compress or None})
    opened = source_of(find(source, storage_options))
    entry = folder.parent().stat(folder.name) if folder.name else None
    replaces_a_part = entry and not entry.is_folder and durable_renames.is_same(folder.parent().location, opened.path)
    if replaces_a_part or durable_renames.is_same(folder.location, opened.path):
        raise ValueError(f"{folder} is the source, or a part of it. Name another destination")
    as_folder = bool(entry and entry.is_folder) or os.fspath(destination).endswith("/")
    job = Conversion(opened, to, dataclasses.replace(options, as_folder=as_folder, existing=folder.entries()))
    with collector_paused():
        if to == "relight":
            size = _write_ours(job, folder, overwrite, compress)
        else:
            size = publish(WRITERS[to](job), opened, folder, overwrite)
    logger.info("Converted %s to %s: %.1f MB in %.3f s", opened.path, folder, size / 1e6, time.perf_counter() - began)
    if job.notes:
        warnings.warn("\n  ".join([f"Converting {opened.path} to {to}:", *job.notes]), CheckpointWarning, stacklevel=2)
    return Converted(folder.location, to, size, tuple(job.notes))


def _write_ours(job: Conversion, folder: Folder, overwrite: bool, compress: bool) -> int:
    if not overwrite and commits.is_checkpoint(folder):
        raise occupied(folder)
    source, is_whole = job.source, job.options.component is None
    state = dict(components_of(job.parts, changing=False))
    given = {"step": job.options.step, "epoch": job.options.epoch}
    state |= {name: count for name, count in given.items() if count is not None and name in state}
    if is_whole:
        of_the_run = {GENERATORS: source.generators(0), GRADIENTS: source.gradients(None)}
        state |= {name: tree for name, tree in of_the_run.items() if tree}
    several = (source.world_size or 1) > 1 and GENERATORS in state
    job.note(DIFFERED, [*per_rank_paths(state), *["the generators"] * several])
    facts = {
        "step": job.step,
        "epoch": job.epoch,
        "metrics": dict(source.metrics),
        "config": labels.encode_config(map_tree(_without_arrays, source.config)),
        "history": [entry for entry in source.history if _is_json(entry)],
        "partial": source.partial,
        "origin": job.origin if is_whole and source.origin() else None,
    }
    with World(None, DEFAULT_TIMEOUT, False).meet("convert") as meeting:
        return write_checkpoint(capture(state, ADAPTERS), folder, facts, meeting, compress, source)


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
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.upper())):
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1))
    elif isinstance(size, str) and size.isdecimal():
        size = int(size)
    if size is None or (not isinstance(size, str) and labels.count(size, "shard_size")):
        return size
    raise ValueError(f'shard_size must be a positive number of bytes, or like "5GB" or "200MiB", not {size!r}')
