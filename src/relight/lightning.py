"""Exact, safe checkpoints for Lightning, written behind training. See docs/integrations.md."""

import functools
import importlib
import importlib.util
import io
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from relight._api.checkpoint import StorageOptions
from relight._base.errors import StateMismatchError
from relight._foreign.tools.lightning import LISTS
from relight._integrations.attach_options import check_options
from relight._integrations.lightning import keys, sharded
from relight._integrations.lightning.attachment import Attachment, require_usable
from relight._integrations.lightning.overrides import is_a
from relight._integrations.lightning.store import Options, Store, open_checkpoint, read
from relight._integrations.lost_classes import lost_classes, picklable
from relight._ranks.world import World
from relight._state import values
from relight._storage import Location

__all__ = ["CheckpointIO", "attach", "load_from_checkpoint"]

M = TypeVar("M")
T = TypeVar("T")

# Lightning is published under two names, each with its own copy of the plugins' base class and of the strategies.
_PLUGINS = {"lightning": "lightning.fabric.plugins", "lightning_fabric": "lightning_fabric.plugins"}
_TRAINERS = {"lightning": "lightning.pytorch", "lightning_fabric": "pytorch_lightning"}

_NO_RUN = "Lightning names each checkpoint itself, so there is no run whose steps could be kept on the nodes."
_REFUSED = {
    "memory": f"{_NO_RUN} Lower every_n_train_steps instead.",
    "copies": f"{_NO_RUN} Pass mirror= for a second copy.",
}


def attach(trainer: T, **options: Any) -> T:
    """Gives a Lightning `Trainer` checkpoints that resume exactly, survive a kill, and are written behind training.

    Lightning still decides when to save and what to keep, and an unbroken run gives the same weights as before. Each
    checkpoint also holds every rank's generators and the loaders' places. `fit(ckpt_path="last")` then goes on bit for
    bit, in the middle of an epoch too, and gives a `CheckpointWarning` with the reasons if it can't.

    Args:
        trainer: A `Trainer` of `lightning.pytorch` or `pytorch_lightning`, or of any subclass.
        **options: The `Checkpointer`'s `background`, `overlap`, `incremental`, `compress`, `mirror`, `timeout`,
            `on_commit` and `storage_options`.

    Returns:
        The same trainer.

    Raises:
        TypeError: `trainer` is not a `Trainer`, or there is no such option.
        ValueError: Lightning can't honour an option, the trainer has another checkpoint plugin, or it is attached.
        UnsupportedValueError: Its strategy writes its own files, as DeepSpeed does, or this Lightning is too old.

    Example:
        import lightning

        keep = lightning.pytorch.callbacks.ModelCheckpoint("runs/lit", every_n_train_steps=100, save_last=True)
        trainer = relight.lightning.attach(lightning.Trainer(callbacks=[keep]), compress=True)
    """
    if not is_a(trainer, "Trainer"):
        raise TypeError(f"attach takes a Lightning Trainer, not {type(trainer).__name__}")
    check_options(options, "Lightning", _REFUSED)
    require_usable(trainer)
    strategy = trainer.strategy  # type: ignore[attr-defined]
    if _is_taken_over(strategy):
        raise ValueError("This trainer has been attached already. Attach it once, with all the options.")
    plugin = _plugin_in_place_of(strategy.checkpoint_io)
    plugin._store = Store(Options(**vars(plugin._store.options) | options))
    strategy.checkpoint_io = plugin
    Attachment(trainer, plugin._store)
    return trainer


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
        self._store = Store(Options(background=background, compress=compress, storage_options=storage_options))

    def save_checkpoint(self, checkpoint: Mapping[str, Any], path: Location, storage_options: Any = None) -> None:
        """Saves Lightning's dict `checkpoint` at `path`. `storage_options` replace the plugin's for this save."""
        self._store.save(checkpoint, path, storage_options, World(collective=False))  # Lightning calls it on one rank.

    def load_checkpoint(
        self, path: Location, map_location: torch.device | str | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Reads the checkpoint at `path`, ours or Lightning's own, with its tensors on `map_location`.

        No code in a checkpoint is run, whatever `weights_only` is.
        """
        source, stored = self._store.open(path)
        return read(source, stored, map_location or "cpu", without=[keys.BOOKMARK])

    def remove_checkpoint(self, path: Location) -> None:
        """Deletes the checkpoint at `path`, once the saves before this call are durable."""
        self._store.remove(path)

    def wait(self) -> None:
        """Returns once every save is durable, or raises its error."""
        self._store.wait()

    def teardown(self) -> None:
        """Waits, and gives up the snapshots' memory. The Trainer calls it at the end of `fit`."""
        self._store.close()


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
    source, stored = open_checkpoint(path, storage_options)
    stored = {key: value for key, value in stored.items() if key not in (*LISTS, keys.BOOKMARK)}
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


def _plugin_in_place_of(plugin: Any) -> CheckpointIO:
    """Returns the plugin for an attached trainer. It raises if the script's own code would no longer be called."""
    name = type(plugin).__name__
    if name == "AsyncCheckpointIO":
        return _plugin_in_place_of(plugin.checkpoint_io)
    if plugin is None or name == "TorchCheckpointIO":
        return CheckpointIO()
    bypassed = ("save_checkpoint", "load_checkpoint")
    if isinstance(plugin, CheckpointIO) and all(
        getattr(type(plugin), method) is getattr(CheckpointIO, method) for method in bypassed
    ):
        return plugin
    raise ValueError(
        f"attach saves and loads by itself, so the plugin {name} would never be called. Leave one of the two out. "
        "To change what is stored, use the module's on_save_checkpoint and on_load_checkpoint."
    )


def _register_as_plugin() -> None:
    """Makes Lightning accept `CheckpointIO`. It prefers a package that is imported, since an import takes seconds."""
    packages = [name for name in _PLUGINS if name in sys.modules] or list(filter(importlib.util.find_spec, _PLUGINS))
    if not packages:
        raise ImportError("relight.lightning needs Lightning: pip install lightning")
    for package in packages:
        importlib.import_module(_PLUGINS[package]).CheckpointIO.register(CheckpointIO)
        if importlib.util.find_spec(_TRAINERS[package]):
            _watch_sharded_strategies(_TRAINERS[package])


@functools.cache
def _watch_sharded_strategies(package: str) -> None:
    """Has a sharded strategy that was given the plugin use it. A plugin is never told whose it is."""

    def with_takeover(set_up: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(set_up)
        def setup_environment(strategy: Any) -> None:
            if isinstance(strategy._checkpoint_io, CheckpointIO) and not _is_taken_over(strategy):
                sharded.take_over(strategy, strategy._checkpoint_io._store)
            set_up(strategy)

        return setup_environment

    strategies = importlib.import_module(f"{package}.strategies")
    for name in sharded.STRATEGIES:
        if cls := getattr(strategies, name, None):
            cls.setup_environment = with_takeover(cls.setup_environment)


def _is_taken_over(strategy: Any) -> bool:
    """Whether `attach` or the plugin has already replaced the strategy's own saving and loading."""
    return "load_checkpoint" in vars(strategy)
