"""`relight.save`: one checkpoint, with no run around it."""

import time
from collections.abc import Mapping
from typing import Any

from relight._api import labels
from relight._api.checkpoint import StorageOptions
from relight._api.saver import Saver, SaveRequest
from relight._api.side_files import Files, side_files_of
from relight._api.single_folder import SingleFolder
from relight._data import prepared_loader
from relight._native.committer import Label
from relight._native.stager import SaveSettings
from relight._ranks.world import DEFAULT_TIMEOUT, World
from relight._state.components import components_of
from relight._storage import Location, locate


def save(
    state: Any,
    path: Location,
    *,
    step: int | None = None,
    epoch: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    config: Any = None,
    files: Files = None,
    gradients: bool = False,
    compress: bool = False,
    collective: bool = True,
    group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: StorageOptions = None,
) -> None:
    """Writes one checkpoint into the folder `path`, and returns when it is durable.

    The global random generators are saved too. Tensors are streamed from where they are, so this needs almost no
    memory. With a process group up, every rank has to call it. To save during a run, use a `Checkpointer`.

    Args:
        state: A dict, or a dataclass instance, from names to components: models, optimizers, schedulers, loaders,
            anything with `state_dict` and `load_state_dict`, or plain data.
        path: A folder or a bucket's URL. A relight checkpoint that is there is replaced atomically.
        step: The number of finished optimizer updates.
        epoch: The epoch to go on in, from 0. If `state` has exactly one loader, the default is that loader's.
        metrics: Names and numbers, or tensors of one element.
        config: The run's settings, as a dict, a namespace, a dataclass, or an OmegaConf, pydantic, attrs, ConfigDict or
            transformers config. They are stored as a dict, with classes and functions by name. A transformers
            config also has an export to safetensors get the keys and the configs that `save_pretrained` writes.
        files: Side files to keep in the checkpoint, such as a tokenizer: a folder, or a dict from names to bytes or
            paths. Together they may have 256 MiB. With several ranks, rank 0's are taken.
        gradients: Whether to save pending gradients, for a save between two updates.
        compress: Whether to compress the files, without loss. Only relight can then open them.
        collective: False saves from this process alone, even with a process group up.
        group: The process group, or one-dimensional device mesh, whose ranks take part. The default is all ranks.
        timeout: How many seconds to wait for another rank, its write included.
        storage_options: Credentials and other settings for a bucket.

    Raises:
        UnsupportedValueError: `state` holds something that can't be stored. Nothing has been written.
        RunConflictError: `path` holds something other than a relight checkpoint, or another process is writing there.
        StorageError: The disk or the store failed, refused or is full.
        RankError: Another rank failed or never came.

    Example:
        relight.save({"model": model, "optimizer": optimizer}, "checkpoints/warm", step=500)
    """
    began = time.perf_counter()
    components = components_of(state, changing=False)
    side_files = side_files_of(files, config)
    folder = locate(path, storage_options)
    world = World(group, timeout, collective)
    step = labels.optional_count(step, "step")
    prepared_loader.track_all(components)
    label = Label(
        step=step,
        epoch=labels.epoch_of(components, epoch),
        metrics=labels.metrics_of(metrics),
        config=labels.encode_config(labels.config_of(config)),
        history=[labels.history_entry(components, step or 0, world.size)],
    )
    request = SaveRequest(components=components, label=label, gradients=gradients, files=side_files, began=began)
    meeting = world.meet("save" if step is None else f"save step {step}")
    Saver(SaveSettings(compress=compress)).save(request, SingleFolder(folder), meeting)
