"""Saving and restoring one checkpoint, with no run around it."""

import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch

from relight._api import labels
from relight._api.adapter_table import ADAPTERS
from relight._api.broadcast import broadcast_source
from relight._api.checkpoint import Checkpoint, StorageOptions, find, source_of
from relight._base import registry, tree_codec
from relight._base.errors import CheckpointWarning, RunConflictError, StorageError
from relight._base.tree import PerRank, walk
from relight._data import prepared_loader
from relight._native import commits, schema
from relight._native.commits import Commit
from relight._native.committer import Destination, Label, commit
from relight._native.stager import SaveSettings, Stager
from relight._native.topology import find_nodes
from relight._ranks.world import DEFAULT_TIMEOUT, Meeting, World
from relight._source.source import Source
from relight._state import restorer, values
from relight._state.capture import Captured
from relight._state.component_graph import Trainable
from relight._state.components import capture_run, components_of
from relight._state.renames import Rename
from relight._state.report import Restored
from relight._state.restore_options import RestoreOptions, as_device
from relight._storage import Folder, Location, Lock, locate

logger = logging.getLogger("relight")

C = TypeVar("C", bound=type)


def save(
    state: Any,
    path: Location,
    *,
    step: int | None = None,
    epoch: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    config: Any = None,
    gradients: bool = False,
    compress: bool = False,
    collective: bool = True,
    group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> None:
    """Writes one checkpoint into the folder `path`, and returns when it is durable.

    A relight checkpoint that is there is replaced atomically. Anything else is left alone, with an error.
    """
    began = time.perf_counter()
    components, folder = components_of(state, changing=False), locate(path, storage_options)
    world, step = World(group, timeout, collective), None if step is None else labels.count(step, "step")
    prepared_loader.track_all(components)
    facts = {
        "step": step,
        "epoch": labels.epoch_of(components, epoch),
        "metrics": labels.metrics_of(metrics),
        "config": labels.encode_config(labels.config_of(config)),
        "history": [labels.history_entry(components, step or 0, world.size)],
    }
    with world.meet("save" if step is None else f"save step {step}") as meeting:
        captured = capture_run(components, ADAPTERS, world, gradients=gradients)
        size = write_checkpoint(captured, folder, facts, meeting, compress)
    log_saved(folder, size, began)


def log_saved(folder: Folder, size: int, began: float) -> None:
    logger.info("Saved %s: %.1f MB in %.3f s", folder, size / 1e6, time.perf_counter() - began)


def write_checkpoint(
    captured: Captured,
    folder: Folder,
    facts: Mapping[str, Any],
    meeting: Meeting,
    compress: bool,
    source: Source | None = None,
) -> int:
    """`facts` are the fields of a `Label`, less its attempt and sequence. Returns the bytes that this rank wrote."""
    return stage_checkpoint(captured, folder, facts, meeting, Stager(SaveSettings(compress=compress)), source)()


def stage_checkpoint(
    captured: Captured,
    folder: Folder,
    facts: Mapping[str, Any],
    meeting: Meeting,
    stager: Stager,
    source: Source | None = None,
) -> Callable[[], int]:
    """Locks the folder and stages the state. What it returns must be called, on any thread, to commit and unlock."""
    with contextlib.ExitStack() as stack:
        locks: list[Lock] = []

        def claim() -> tuple[str, int]:
            lock, sequence = stack.enter_context(_claimed(folder))
            locks.append(lock)
            return schema.new_attempt(), sequence

        attempt, sequence = meeting.ask_first(claim)
        nodes = find_nodes(folder, meeting, each_node=False)
        staged = stager.stage(captured, meeting, nodes, source)
        label = Label(attempt=attempt, sequence=sequence, **facts)
        held = stack.pop_all()

    def finish() -> int:
        with held:
            published, written = commit(staged, label, Destination(folder, nodes, next(iter(locks), None)), meeting)
            if published:
                with contextlib.suppress(StorageError):  # the checkpoint is durable, and the next save tries again
                    commits.clear(folder, [attempt])
        meeting.barrier()
        return written.size

    return finish


@contextlib.contextmanager
def _claimed(folder: Folder) -> Iterator[tuple[Lock, int]]:
    """Locks a folder that is free or holds a checkpoint of ours, and gives the sequence number for its next commit."""
    entry = folder.parent().stat(folder.name) if folder.name else None
    is_file = bool(entry and not entry.is_folder)
    if is_file or not (commits.is_checkpoint(folder) or commits.holds_only_ours(folder)):
        what = "is a file" if is_file else "holds files that aren't a relight checkpoint"
        if not is_file and commits.scan(folder).commits:
            what = "holds a run, which only a Checkpointer adds to"
        raise RunConflictError(f"{folder} {what}, so nothing was written. Name a new or empty folder.")
    try:
        with folder.lock() as lock:
            old = commits.find_commit(folder)
            if old is None:
                commits.clear(folder)
            elif isinstance(old, Commit):  # or each killed overwrite would take more of the disk
                commits.clear_around(old)
            # A folder that is named as a step joins the order of its neighbours.
            others = commits.scan(folder.parent()).commits if schema.step_of(folder.name) is not None else []
            yield lock, 1 + max((c.root.sequence for c in (old, *others) if isinstance(c, Commit)), default=0)
    finally:
        if entry is None:
            folder.delete_if_empty()


def restore(
    state: Any,
    path: Location,
    *,
    strict: bool = True,
    rename: Rename = None,
    rng: bool = False,
    device: torch.device | str | None = None,
    hyperparameters: Literal["stored", "live"] = "stored",
    broadcast: bool = False,
    collective: bool = True,
    group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> Restored:
    """Fills the components named in `state` from a checkpoint of any format, and reports what it did."""
    began = time.perf_counter()
    components, world = components_of(state, changing=True), World(group, timeout, collective)
    options = RestoreOptions(strict=strict, rename=rename, rng=rng, device=device, hyperparameters=hyperparameters)
    with world.meet("restore") as meeting:
        if broadcast and world.size > 1:
            source = broadcast_source(lambda: source_of(find(path, storage_options)), meeting)
            restored = restorer.restore(components, ADAPTERS, lambda: source, options, meeting)
        else:
            restored = restorer.restore(
                components, ADAPTERS, _agree_on(path, storage_options, meeting), options, meeting
            )
    logger.info("Restored %s in %.3f s", restored.path, time.perf_counter() - began)
    return restored


def _agree_on(path: Location, storage_options: StorageOptions, meeting: Meeting) -> Callable[[], Source]:
    """Rank 0 alone decides which checkpoint of a run is the newest."""
    first: list[Commit | Source] = []

    def choose() -> tuple[str, str] | None:
        first.append(found := find(path, storage_options))
        return (found.folder.name, found.root.attempt) if isinstance(found, Commit) else None

    chosen = meeting.ask_first(choose)

    def open_source() -> Source:
        if first or chosen is None or isinstance(path, Checkpoint):
            return source_of(first[0] if first else find(path, storage_options))
        step = locate(path, storage_options).child(chosen[0])
        found = commits.read_commit(step) if step.stat(schema.ROOT) else find(path, storage_options)
        if not isinstance(found, Commit) or found.root.attempt != chosen[1]:
            raise StorageError(
                f"Rank 0 and this rank find different checkpoints at {step.parent()}. Pass broadcast=True."
            )
        return source_of(found)

    return open_source


def load(
    path: Location,
    *,
    device: torch.device | str = "cpu",
    rank: int | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """The stored tree, with whole tensors. What differed between ranks is `rank`'s, or rank 0's with a warning."""
    source = source_of(find(path, storage_options))
    if rank is not None and labels.count(rank, "rank") >= (source.world_size or 1):
        raise ValueError(f"{source.path} was saved by {source.world_size or 1} ranks, so it has no rank {rank}")
    stored = source.contents(rank)
    if rank is None and (source.world_size or 1) > 1 and (paths := per_rank_paths(stored)):
        warnings.warn(
            f"{source.path}: these differed by rank, and are rank 0's: {', '.join(paths[:8])}. Pass rank= to choose.",
            CheckpointWarning,
            stacklevel=2,
        )
    return values.materialize(source, stored, as_device(device))


def per_rank_paths(stored: Any) -> list[str]:
    return [path for path, value in walk(stored) if isinstance(value, PerRank)]


def register(cls: C, *, encode: Callable[[Any], Any] | None = None, decode: Callable[[Any], Any] | None = None) -> C:
    """Lets a checkpoint's values be rebuilt as `cls`. It also works as a decorator.

    A dataclass, named tuple, enum or tensor subclass needs nothing more. For any other class, `encode` turns an
    instance into data that can be stored, and `decode` turns that back.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not {cls!r}")
    if cls in tree_codec.PLAIN_TYPES or cls is torch.Tensor:
        raise ValueError(f"{cls.__name__} is stored as it is, and can't be registered")
    if not (callable(encode) and callable(decode)) and (encode or decode or not values.is_self_describing(cls)):
        raise TypeError(f"to register {cls.__qualname__}, pass two functions: encode= and decode=")
    registry.add(registry.Registration(cls, encode, decode))
    return cls


def trainable(model: torch.nn.Module) -> Trainable:
    """A component for `model` that leaves out its frozen parameters, as suits adapters. Buffers are kept."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"trainable takes a module, not {type(model).__name__}")
    return Trainable(model)
