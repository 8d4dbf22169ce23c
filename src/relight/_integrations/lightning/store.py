"""Saves, reads and removes Lightning's checkpoints, for the plugin and for `attach`."""

import dataclasses
import sys
import time
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any

import torch

from relight._api import labels
from relight._api.checkpoint import Checkpoint, StorageOptions, open_source
from relight._api.saver import Saver, SaveRequest
from relight._base.errors import StateMismatchError
from relight._foreign.pickles.plain_tree import plain
from relight._foreign.tools.lightning import VERSION_KEY
from relight._integrations.lightning import keys, paths
from relight._integrations.lightning.mirror import Mirror
from relight._integrations.lost_classes import lost_classes, warn_of_lost_classes
from relight._native import commits
from relight._native.commits import Commit
from relight._native.committer import Label
from relight._native.stager import SaveSettings
from relight._ranks.world import DEFAULT_TIMEOUT, World, checked_timeout
from relight._source.source import Source
from relight._state import values
from relight._state.components import components_of
from relight._state.restore_options import as_device
from relight._storage import Folder, Location, locate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `attach`, of which the plugin has some."""

    background: bool = True
    overlap: bool = False
    incremental: bool = False
    compress: bool = False
    mirror: Location | None = None
    timeout: float = DEFAULT_TIMEOUT
    on_commit: Callable[[Checkpoint], object] | None = None
    storage_options: StorageOptions = None


class Store:
    """Owns the `Saver` and the mirror. The training thread calls it, and the save thread calls `_committed`.

    A pickled copy, such as `ddp_spawn` sends to each rank, has only the options.
    """

    def __init__(self, options: Options) -> None:
        checked_timeout(options.timeout)
        self.options = options
        self._diverted_to: Folder | None = None
        self.mirror: Mirror | None = None
        if options.mirror is not None:
            self.mirror = Mirror(self.locate(options.mirror), options.incremental)
        settings = SaveSettings(
            snapshot=True, overlap=options.overlap, incremental=options.incremental, compress=options.compress
        )
        # `ModelCheckpoint` saves "last" straight after the best, and shouldn't have to wait for the disk in between.
        self._saver = Saver(settings, snapshots=2)
        self._blocking_saver = Saver(dataclasses.replace(settings, snapshot=False, overlap=False))

    def __reduce__(self) -> tuple[type["Store"], tuple[Options]]:
        return Store, (self.options,)

    def locate(self, path: Location) -> Folder:
        return locate(path, self.options.storage_options)

    def divert(self, directory: Location, mirror: Location) -> None:
        """Has everything written inside `directory` and `mirror`, whatever the script names."""
        self.options = dataclasses.replace(self.options, storage_options=None)
        self._diverted_to = locate(directory, None)
        if self.mirror:
            self.mirror = Mirror(locate(mirror, None), self.options.incremental)

    def world(self, strategy: Any) -> World:
        """The ranks of `strategy`. A strategy for one device is alone even if the script has a process group up."""
        return World(timeout=self.options.timeout, collective=strategy.world_size > 1)

    def save(
        self,
        checkpoint: Mapping[str, Any],
        path: Location,
        storage_options: StorageOptions,
        world: World,
        strategy: Any = None,
    ) -> None:
        """Collective. Saves Lightning's dict. With the `strategy`, relight knows whose tensors those in it are."""
        began = time.perf_counter()
        folder = self._writable(self.locate(path) if storage_options is None else locate(path, storage_options))
        request = _save_request(checkpoint, folder, strategy, began)
        saver = self._saver
        if not (self.options.background and _is_scheduled(sys._getframe())):
            self._saver.wait()
            saver = self._blocking_saver
        target = paths.CheckpointPath(folder, self._let_mirror_finish, self._committed)
        saver.save(request, target, world.meet("save"))

    def open(self, path: Location, rank: int = 0) -> tuple[Source, dict[str, Any]]:
        """Returns the dict that `rank` saved, with its tensors unread."""
        self._saver.wait()
        diverted = self._writable(self.locate(path))
        if self._diverted_to and commits.is_checkpoint(diverted):
            path = diverted.location
        return open_checkpoint(path, self.options.storage_options, rank)

    def remove(self, path: Location) -> None:
        """Deletes a checkpoint and its copy in the mirror, once the saves before this call are durable."""
        folder = self._writable(self.locate(path))

        def remove_everywhere() -> None:
            self._let_mirror_finish(folder)
            paths.remove(folder)
            if self.mirror:
                self.mirror.remove(folder)

        self._saver.after_saves(folder.location, remove_everywhere)

    def wait_snapshot(self) -> None:
        self._saver.wait_snapshot()

    def wait(self) -> None:
        self._saver.wait()

    def close(self) -> None:
        """Waits for the saves and the mirror, and gives up the snapshots' memory."""
        try:
            self._saver.wait()
        finally:
            self._saver.release()
            if self.mirror:
                self.mirror.drain()

    def _writable(self, folder: Folder) -> Folder:
        diverted_to = self._diverted_to
        if diverted_to is None or folder.location.startswith(f"{diverted_to.location}/"):
            return folder
        return diverted_to.child(folder.name)

    def _let_mirror_finish(self, folder: Folder) -> None:
        if self.mirror:
            self.mirror.before_losing(folder)

    def _committed(self, commit: Commit) -> None:
        if commit.folder.name.startswith("."):  # The tuner and `ddp_spawn` keep temporary checkpoints under such names.
            return
        if self.mirror:
            self.mirror.copy(commit)
        if self.options.on_commit:
            self.options.on_commit(Checkpoint(commit))


def open_checkpoint(path: Location, storage_options: StorageOptions, rank: int = 0) -> tuple[Source, dict[str, Any]]:
    """Returns the dict that `rank` saved, or rank 0's if there was no such rank, with its tensors unread."""
    folder = locate(path, storage_options)
    chosen = paths.whole_or_earlier(folder)
    source = open_source(path if chosen is folder else chosen.location, storage_options)
    if not source.has_own_keys:
        saved_by = rank if rank < (source.world_size or 1) else 0
        stored = keys.from_components(source.contents(saved_by), source.origin())
    elif not isinstance(stored := plain(source.contents()), dict):
        raise StateMismatchError(f"{source.path} doesn't hold a dict, as Lightning's do. Read it with relight.load.")
    return source, keys.with_settings_rebuilt(stored) if VERSION_KEY in stored else stored


def read(
    source: Source, stored: Mapping[str, Any], device: torch.device | str = "cpu", without: Collection[str] = ()
) -> dict[str, Any]:
    """Reads the tensors of an opened dict."""
    wanted = {key: value for key, value in stored.items() if key not in without}
    # The Trainer doesn't use the hyperparameters, and `load_from_checkpoint` has its own check.
    used = {key: value for key, value in wanted.items() if key not in keys.HYPERPARAMETERS}
    warn_of_lost_classes(lost_classes(used), source.path)
    checkpoint: dict[str, Any] = values.materialize(source, wanted, as_device(device))
    return checkpoint


def live_state(strategy: Any) -> dict[str, Any]:
    """The strategy's model and optimizers, under the names that they are stored by."""
    return {"model": strategy.model} | keys.numbered_all("optimizer", strategy.optimizers)


def _save_request(checkpoint: Mapping[str, Any], folder: Folder, strategy: Any, began: float) -> SaveRequest:
    arrangement, origin = keys.to_components(checkpoint, folder.location)
    label = Label(
        step=arrangement.step,
        epoch=arrangement.epoch,
        metrics=labels.metrics_of(arrangement.metrics),
        config=labels.encode_config(arrangement.config),
        origin=origin,
    )
    stored = dict(components_of(arrangement.parts, changing=False))
    # These are looked at and not stored. They tell which tensors are replicas, are frozen, or can be copied late.
    live = {"live objects": live_state(strategy)} if strategy else {}
    return SaveRequest(components=stored | live, only=list(stored), label=label, began=began)


def _is_scheduled(frame: FrameType | None) -> bool:
    """Whether `ModelCheckpoint` is the caller, which Lightning has no other way to tell a plugin.

    Its saves are followed by `teardown`. Whoever else saves may next read the checkpoint on another rank, copy it,
    or have SLURM end the job.
    """
    while frame and (frame.f_code.co_name == "save_checkpoint" or frame.f_globals.get("__package__") == __package__):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_qualname == "ModelCheckpoint._save_checkpoint"
