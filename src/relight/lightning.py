"""Lightning's checkpoints in relight's format, written behind training. See docs/integrations.md."""

import importlib
import importlib.util
import io
import sys
import time
from collections.abc import Mapping
from types import FrameType
from typing import Any, TypeVar

import torch

from relight._api import labels
from relight._api.checkpoint import StorageOptions, open_source
from relight._api.saver import Saver, SaveRequest
from relight._base.errors import StateMismatchError
from relight._foreign.pickles.plain_tree import plain
from relight._foreign.tools.lightning import LISTS, VERSION_KEY
from relight._integrations import lightning_keys, lightning_paths
from relight._integrations.lost_classes import lost_classes, picklable, warn_of_lost_classes
from relight._native.committer import Label
from relight._native.stager import SaveSettings
from relight._ranks.world import World
from relight._source.source import Source
from relight._state import values
from relight._state.components import components_of
from relight._state.restore_options import as_device
from relight._storage import Folder, Location, locate

__all__ = ["CheckpointIO", "load_from_checkpoint"]

M = TypeVar("M")

# Lightning is published under two names, each with its own copy of the plugins' base class.
_PLUGINS = {"lightning": "lightning.fabric.plugins", "lightning_fabric": "lightning_fabric.plugins"}


class CheckpointIO:
    """A plugin for `Trainer(plugins=...)` and `Fabric(plugins=...)`. Each `.ckpt` path becomes a relight checkpoint.

    Lightning still decides when to save and what to keep. A save that doesn't come from `ModelCheckpoint` is durable
    on return.

    Args:
        background: Whether what `ModelCheckpoint` saves is written behind training.
        compress: Whether to compress the files, without loss.
        storage_options: Credentials and other settings for a bucket.

    Example:
        import lightning

        trainer = lightning.Trainer(plugins=[relight.lightning.CheckpointIO()])
    """

    def __init__(self, *, background: bool = True, compress: bool = False, storage_options: StorageOptions = None):
        _register_as_plugin()
        self._background = background
        self._compress = compress
        self._storage_options = storage_options
        self._saver = _background_saver(compress)

    def save_checkpoint(self, checkpoint: Mapping[str, Any], path: Location, storage_options: Any = None) -> None:
        """Saves Lightning's dict `checkpoint` at `path`. `storage_options` replace the plugin's for this save."""
        folder = locate(path, self._storage_options if storage_options is None else storage_options)
        saver = self._saver
        if not (self._background and _is_scheduled(sys._getframe())):
            self._saver.wait()
            saver = Saver(SaveSettings(compress=self._compress))
        meeting = World(collective=False).meet("save")  # Lightning calls the plugin on one rank.
        saver.save(_request(checkpoint, folder), lightning_paths.CheckpointPath(folder), meeting)

    def load_checkpoint(
        self, path: Location, map_location: torch.device | str | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Reads the checkpoint at `path`, ours or Lightning's own, with its tensors on `map_location`.

        No code in a checkpoint is run, whatever `weights_only` is.
        """
        self._saver.wait()
        source, stored = _open(path, self._storage_options)
        # The Trainer doesn't use these, and `load_from_checkpoint` has its own check.
        used = {key: value for key, value in stored.items() if key not in lightning_keys.HYPERPARAMETERS}
        warn_of_lost_classes(lost_classes(used), source.path)
        checkpoint: dict[str, Any] = values.materialize(source, stored, as_device(map_location or "cpu"))
        return checkpoint

    def remove_checkpoint(self, path: Location) -> None:
        """Deletes the checkpoint at `path`, once the saves before this call are durable."""
        folder = locate(path, self._storage_options)
        self._saver.after_saves(folder.location, lambda: lightning_paths.remove(folder))

    def wait(self) -> None:
        """Returns once every save is durable, or raises its error."""
        self._saver.wait()

    def teardown(self) -> None:
        """Waits, and gives up the snapshots' memory. The Trainer calls it at the end of `fit`."""
        try:
            self._saver.wait()
        finally:
            self._saver.release()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_saver": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _saver=_background_saver(state["_compress"]))


def load_from_checkpoint(
    cls: type[M], path: Location, /, *, storage_options: StorageOptions = None, **kwargs: Any
) -> M:
    """Does what `cls.load_from_checkpoint` does, for a checkpoint of ours, which that method can't open.

    Args:
        cls: A `LightningModule` or `LightningDataModule` class.
        path: The checkpoint. It may also be a file that Lightning wrote.
        storage_options: Credentials and other settings for a bucket.
        **kwargs: What Lightning's own method takes, such as new values for hyperparameters.

    Raises:
        StateMismatchError: A hyperparameter was code, of which only the name is stored. Pass it as a keyword.

    Example:
        def load(module_class, path):
            return relight.lightning.load_from_checkpoint(module_class, path, map_location="cpu")
    """
    source, stored = _open(path, storage_options)
    stored = {key: value for key, value in stored.items() if key not in LISTS}
    loadable: Any = cls
    key = loadable.CHECKPOINT_HYPER_PARAMS_KEY
    if "hparams_file" in kwargs:
        stored.pop(key, None)
    elif isinstance(stored.get(key), dict):
        stored[key] = {name: value for name, value in stored[key].items() if name not in kwargs}
        if lost := lost_classes(stored[key]):
            listed = ", ".join(f"{name} ({what})" for name, what in lost.items())
            raise StateMismatchError(
                f"{source.path} can't rebuild these arguments of {cls.__name__}: {listed}. Pass them as keywords; "
                "for a dataclass, named tuple or enum, relight.register on its class will do."
            )
    # The method takes only what `torch.load` does. This pickle is of values read as data, and stays in memory.
    buffer = io.BytesIO()
    torch.save(values.materialize(source, picklable(stored)), buffer)
    buffer.seek(0)
    built: M = loadable.load_from_checkpoint(buffer, **kwargs | {"weights_only": False})
    return built


def _register_as_plugin() -> None:
    """Makes Lightning accept `CheckpointIO`. It prefers a package that is imported, since an import takes seconds."""
    packages = [name for name in _PLUGINS if name in sys.modules] or list(filter(importlib.util.find_spec, _PLUGINS))
    if not packages:
        raise ImportError("relight.lightning needs Lightning: pip install lightning")
    for package in packages:
        importlib.import_module(_PLUGINS[package]).CheckpointIO.register(CheckpointIO)


def _is_scheduled(frame: FrameType | None) -> bool:
    """Whether `ModelCheckpoint` is the caller, which Lightning has no other way to tell a plugin.

    Its saves are followed by `teardown`. Whoever else saves may next read the checkpoint on another rank, copy it,
    or have SLURM end the job.
    """
    while frame and frame.f_code.co_name == "save_checkpoint":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_qualname == "ModelCheckpoint._save_checkpoint"


def _background_saver(compress: bool) -> Saver:
    # `ModelCheckpoint` saves "last" straight after the best, and shouldn't have to wait for the disk in between.
    return Saver(SaveSettings(snapshot=True, compress=compress), snapshots=2)


def _request(checkpoint: Mapping[str, Any], folder: Folder) -> SaveRequest:
    began = time.perf_counter()
    arrangement, origin = lightning_keys.to_components(checkpoint, folder.location)
    label = Label(
        step=arrangement.step,
        epoch=arrangement.epoch,
        metrics=labels.metrics_of(arrangement.metrics),
        config=labels.encode_config(arrangement.config),
        origin=origin,
    )
    return SaveRequest(components=components_of(arrangement.parts, changing=False), label=label, began=began)


def _open(path: Location, storage_options: StorageOptions) -> tuple[Source, dict[str, Any]]:
    """The dict that Lightning saved, with its tensors unread."""
    folder = locate(path, storage_options)
    chosen = lightning_paths.whole(folder)
    source = open_source(path if chosen is folder else chosen.location, storage_options)
    if not source.has_own_keys:
        stored = lightning_keys.from_components(source.contents(0), source.origin())
    elif not isinstance(stored := plain(source.contents()), dict):
        raise StateMismatchError(f"{source.path} doesn't hold a dict, as Lightning's do. Read it with relight.load.")
    return source, lightning_keys.with_settings_rebuilt(stored) if VERSION_KEY in stored else stored
