"""`relight.restore` and `relight.load`: reading one checkpoint of any format."""

import functools
import logging
import time
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any, Literal

import torch

from relight._api import labels
from relight._api.adapter_table import ADAPTERS
from relight._api.broadcast import broadcast_source
from relight._api.checkpoint import Checkpoint, StorageOptions, find, open_source, source_of
from relight._base.errors import CheckpointWarning, StorageError
from relight._base.memory import collector_paused
from relight._base.text import shorten
from relight._base.tree import PerRank, walk
from relight._native import commits, parts, schema
from relight._native.commits import Commit
from relight._ranks.world import DEFAULT_TIMEOUT, Meeting, World
from relight._source.source import Source
from relight._state import restorer, values
from relight._state.components import components_of
from relight._state.renames import Rename
from relight._state.report import Restored
from relight._state.restore_options import RestoreOptions, Transform, as_device
from relight._storage import Location, locate

logger = logging.getLogger("relight")


def restore(
    state: Any,
    path: Location,
    *,
    strict: bool = True,
    rename: Rename = None,
    transform: Transform = None,
    rng: bool = False,
    device: torch.device | str | None = None,
    hyperparameters: Literal["stored", "live"] = "stored",
    broadcast: bool = False,
    collective: bool = True,
    group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> Restored:
    """Fills the components that `state` names from a checkpoint of any format, and reports what it did.

    Names, shapes and dtypes are checked before anything changes. The checkpoint may come from any number of ranks.
    With a process group up, every rank has to call this.

    Args:
        state: A dict, or a dataclass instance, from names to components. They are changed in place. A number or a
            string can't be, so its entry in `state` is replaced.
        path: One of our checkpoints, a run folder (for its newest whole checkpoint), a `Checkpoint`, or another
            tool's file or folder. It may be a bucket's URL.
        strict: False loads what fits, casts dtypes, and reports the rest. It still raises if nothing fits.
        rename: A dict from live path prefixes to stored ones, as in `{"model/head.": "model/classifier."}`, or a
            function from a live path to a stored one.
        transform: A dict from names of stored components to functions, each from the stored state dict to the wanted
            one. They work on lazy tensors, which can be joined, split, transposed, reshaped and cast. Optimizer state
            follows. They run before `rename`.
        rng: Whether to restore the global random generators too.
        device: Where tensors on `meta` become real, and where tensors with no live counterpart go.
        hyperparameters: With "live", optimizers and schedulers keep their settings, such as the learning rate and the
            length of the schedule, and load only their progress.
        broadcast: Whether only rank 0 reads `path`, and streams to the other ranks what they need.
        collective: False restores this process alone, even with a process group up.
        group: The process group, or one-dimensional device mesh, whose ranks take part. The default is all ranks.
        timeout: How many seconds to wait for another rank.
        storage_options: Credentials and other settings for a bucket.

    Returns:
        A `Restored`, with the step and the epoch, what was left out, and whether the result is exact.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        StateMismatchError: The checkpoint doesn't fit `state`, or a transform failed. The message lists what differs.
        CorruptCheckpointError: A file is damaged. The message says whether `state` is partly loaded.

    Example:
        relight.save({"model": model, "optimizer": optimizer}, "checkpoints/warm", step=500)
        restored = relight.restore({"model": model}, "checkpoints/warm")
        assert restored.step == 500
    """
    began = time.perf_counter()
    components = components_of(state, changing=True)
    world = World(group, timeout, collective)
    options = RestoreOptions(
        strict=strict, rename=rename, transform=transform, rng=rng, device=device, hyperparameters=hyperparameters
    )
    with collector_paused(), world.meet("restore") as meeting:
        # The source is dropped at once, so that the collector never has to walk its thousands of objects.
        restored = restore_from(path, storage_options, components, options, broadcast, meeting)[0]
    logger.info("Restored %s in %.3f s", restored.path, time.perf_counter() - began)
    return restored


def restore_from(
    path: Location,
    storage_options: StorageOptions,
    components: MutableMapping[str, Any],
    options: RestoreOptions,
    broadcast: bool,
    meeting: Meeting,
) -> tuple[Restored, Source]:
    """Collective. Restores the checkpoint that `path` means, and returns the report and that checkpoint."""
    if broadcast and meeting.world.size > 1:
        source = broadcast_source(lambda: open_source(path, storage_options), meeting)
        return restorer.restore(components, ADAPTERS, lambda: source, options, meeting), source
    open_agreed = functools.cache(_agree_on_checkpoint(path, storage_options, meeting))
    return restorer.restore(components, ADAPTERS, open_agreed, options, meeting), open_agreed()


def load(
    path: Location,
    *,
    device: torch.device | str = "cpu",
    rank: int | None = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Reads a whole checkpoint of any format as plain data and whole tensors. It is never collective.

    No code in the checkpoint is run. A pickled object in another tool's file comes back as an `Opaque`.

    Args:
        path: Any path that `restore` takes.
        device: Where to put the tensors.
        rank: Whose values to take where the ranks saved different ones. The default is rank 0's, with a warning.
        storage_options: Credentials and other settings for a bucket.

    Returns:
        For one of our checkpoints, a dict from each component's name to its state. For another tool's, what that tool
        saved, under its own keys.

    Example:
        relight.save({"model": model}, "checkpoints/warm")
        weights = relight.load("checkpoints/warm")["model"]
    """
    source = open_source(path, storage_options)
    world_size = source.world_size or 1
    if rank is not None and labels.count(rank, "rank") >= world_size:
        raise ValueError(f"{source.path} was saved by {world_size} ranks, so it has no rank {rank}")
    stored = source.contents(rank)
    if rank is None and world_size > 1 and (paths := per_rank_paths(stored)):
        warnings.warn(
            f"{source.path}: these differed by rank, and are rank 0's: {shorten(paths)}. Pass rank= to choose.",
            CheckpointWarning,
            stacklevel=2,
        )
    return values.materialize(source, stored, as_device(device))


def per_rank_paths(stored: Any) -> list[str]:
    """The paths in a stored tree at which the ranks saved different values."""
    return [path for path, value in walk(stored) if isinstance(value, PerRank)]


def _agree_on_checkpoint(path: Location, storage_options: StorageOptions, meeting: Meeting) -> Callable[[], Source]:
    """Collective. Rank 0 alone decides which checkpoint of a run is the newest. Returns a function that opens it."""
    found_by_first: list[Commit | Source] = []

    def choose() -> tuple[str, str | None] | None:
        found = find(path, storage_options)
        found_by_first.append(found)
        if isinstance(found, Commit):
            return found.folder.name, found.root.attempt
        if not isinstance(path, Checkpoint):
            name = found.path.rpartition("/")[2]
            is_from_run = locate(path, storage_options).path_of(name) == found.path
            if is_from_run:
                return name, None  # Another tool's checkpoint has no attempt.
        return None

    chosen = meeting.ask_first(choose)

    def open_chosen() -> Source:
        if found_by_first:
            return source_of(found_by_first[0])
        if chosen is None or isinstance(path, Checkpoint):
            return open_source(path, storage_options)
        folder_name, attempt = chosen
        step_folder = locate(path, storage_options).child(folder_name)
        if attempt is None:
            return open_source(step_folder.location, storage_options)
        is_run = step_folder.stat(schema.ROOT) is not None
        if is_run:
            found: Commit | Source = commits.read_commit(step_folder)
        else:  # The path is the step itself, or a mirror in which each node has a folder.
            is_step = step_folder.parent().name == folder_name
            found = (None if is_step else parts.find_step(step_folder)) or find(path, storage_options)
        if not isinstance(found, Commit) or found.root.attempt != attempt:
            raise StorageError(
                f"Rank 0 and this rank find different checkpoints at {step_folder.parent()}. Pass broadcast=True."
            )
        return source_of(found)

    return open_chosen
