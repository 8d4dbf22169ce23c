"""Every private name of Hugging Face's Trainer that relight uses: the methods that it overrides, and those it calls."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from transformers import Trainer

from relight._base.errors import CheckpointWarning, UnsupportedValueError
from relight._integrations.trainer import hub_uploads
from relight._integrations.trainer.batches import EpochBatches
from relight._integrations.trainer.evaluation_loaders import EvaluationLoaders

_OLDEST = "5.3"
# Each method, with the parameters that are passed to it by name.
_METHODS = {
    "set_initial_training_values": (),
    "_init_training_state": ("resume_from_checkpoint",),
    "_prepare_for_training": ("resume_from_checkpoint",),
    "_run_epoch": ("epoch", "train_dataloader", "resume_from_checkpoint", "steps_trained_in_current_epoch"),
    "_maybe_log_save_evaluate": (),
    "_evaluate": (),
    "_finalize_training": (),
    "_save": (),
    "_save_checkpoint": ("trial",),
    "_push_from_checkpoint": (),
    "_finish_current_push": (),
    "_load_from_checkpoint": (),
    "_load_optimizer_and_scheduler": (),
    "_load_scaler": (),
    "_load_rng_state": (),
    "_load_best_model": (),
}
_LOSS_ATTRIBUTES = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged")
# Loggers whose `on_save` reads the checkpoint only if this attribute says so, or never.
_UPLOAD_SWITCHES = {
    "WandbCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "ClearMLCallback": "_log_model",
    "DVCLiveCallback": "_log_model",
    "SwanLabCallback": None,
    "TrackioCallback": None,
}


class Position(NamedTuple):
    """Where Trainer's loop starts."""

    epoch: int
    batches: int  # that this epoch has already had


class Loop(NamedTuple):
    """What a `Session` needs of a training loop that is about to start.

    Attributes:
        loader: The training data.
        epochs: How many epochs there are in all.
        load_state: Makes `trainer.state` from the folder given, or afresh, and says where stock Trainer would start.
        prepare: Wraps the model, and makes the optimizer and the scheduler.
    """

    loader: Any
    epochs: int
    load_state: Callable[[str | None], Position]
    prepare: Callable[[], None]


class Listener(Protocol):
    """What the hooks tell, for the length of one `train()` call. `Session` describes these."""

    stock_path: str | None
    is_catching_up: bool

    def begin(self, loop: Loop) -> Position: ...
    def open_epoch(self, epoch: int) -> EpochBatches: ...
    def evaluating(self) -> contextlib.AbstractContextManager[None]: ...
    def save(self) -> None: ...
    def end_step(self) -> None: ...
    def finish(self) -> None: ...
    def load_best(self) -> bool: ...


OpenSession = Callable[[Any, Any], contextlib.AbstractContextManager[Listener]]


class _Outer:
    """The overrides that come before those of Trainer's subclasses."""

    _relight_open: OpenSession
    _relight_evaluation: EvaluationLoaders
    _relight_session: Listener | None = None
    _relight_loader: Any = None
    _relight_prepared: Any = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        inherited = _after_outer(self).train
        if kwargs.get("trial", args[0] if args else None) is not None:
            message = "The trials of a hyperparameter search save stock Trainer's checkpoints, and not relight's."
            warnings.warn(message, CheckpointWarning, stacklevel=2)
            return inherited(resume_from_checkpoint, *args, **kwargs)
        with self._relight_open(self, resume_from_checkpoint) as session, _without_skipping():
            self._relight_session = session
            try:
                return inherited(None, *args, **kwargs)
            finally:
                self._relight_session = None
                self._relight_loader = None
                self._relight_prepared = None

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **kwargs: Any) -> Any:
        if self._relight_session:
            self._relight_loader = dataloader
        return _after_outer(self).set_initial_training_values(args, dataloader, *more, **kwargs)

    def _init_training_state(self, max_steps: int, updates: int, epochs: int, path: Any, trial: Any) -> Any:
        inherited = _after_outer(self)
        if not self._relight_session:
            return inherited._init_training_state(max_steps, updates, epochs, path, trial)

        # Only a restore can tell where the loop starts, and it needs the optimizer. So preparing is brought forward.
        def prepare() -> None:
            self._relight_prepared = inherited._prepare_for_training(max_steps, self._relight_loader, None)

        def load_state(folder: str | None) -> Position:
            return Position(*inherited._init_training_state(max_steps, updates, epochs, folder, trial))

        return self._relight_session.begin(Loop(self._relight_loader, epochs, load_state, prepare))

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        return self._relight_prepared or _after_outer(self)._prepare_for_training(*args, **kwargs)

    def _run_epoch(self, **arguments: Any) -> Any:
        if self._relight_session:
            batches = self._relight_session.open_epoch(arguments["epoch"])
            arguments["train_dataloader"] = batches
            arguments["steps_trained_in_current_epoch"] = batches.taken
            # Trainer counts from the middle of an epoch only if this is set. It reads nothing there but generators.
            arguments["resume_from_checkpoint"] = self._relight_session.stock_path or ""
        return _after_outer(self)._run_epoch(**arguments)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, EpochBatches):
            return dataloader
        return _after_outer(self).get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = _after_outer(self).get_eval_dataloader(*args, **kwargs)
        for name, kept in getattr(self, "_eval_dataloaders", {}).items():
            if kept is loader and not _has_started_workers(loader):
                return self._relight_evaluation.follow(name, loader)
        return loader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint:
            _after_outer(self)._load_rng_state(checkpoint)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        session = self._relight_session
        if session and session.is_catching_up:  # This is `eval_on_start`, which the unbroken run has long behind it.
            return {}
        with session.evaluating() if session else contextlib.nullcontext():
            return _after_outer(self)._evaluate(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        _after_outer(self)._maybe_log_save_evaluate(*args, **kwargs)
        if self._relight_session:
            self._relight_session.end_step()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._relight_session:
            self._relight_session.finish()
        return _after_outer(self)._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        if not (self._relight_session and self._relight_session.load_best()):
            _after_outer(self)._load_best_model()

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with _with_adapted_uploads():
            return _after_outer(self).push_to_hub(*args, **kwargs)


class _Inner(Trainer):  # type: ignore[misc]
    """The override that comes after those of Trainer's subclasses, so that what they add to a save still happens."""

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._relight_session:
            self._relight_session.save()
        else:
            super()._save_checkpoint(*args, **kwargs)


def install(trainer: Any, open_session: OpenSession) -> None:
    """Gives `trainer` a subclass of its class, with the hooks. Each `train()` then runs inside `open_session`."""
    _require_names()
    if not isinstance(trainer, _Outer):
        trainer.__class__ = _with_hooks(trainer.__class__)
        trainer._relight_evaluation = EvaluationLoaders()
    trainer._relight_open = open_session


def evaluation_loaders(trainer: Any) -> EvaluationLoaders:
    loaders: EvaluationLoaders = trainer._relight_evaluation
    return loaders


def save_checkpoint(trainer: Any) -> None:
    """Saves as if the schedule had said so."""
    trainer._save_checkpoint(trainer.model_wrapped, trial=None)


def write_model(trainer: Any, folder: str) -> None:
    """Calls `save_model` as a checkpoint does, so that it pushes nothing."""
    trainer.save_model(folder, _internal_call=True)


def push(trainer: Any, folder: str) -> None:
    with _with_adapted_uploads():
        trainer._push_from_checkpoint(folder)


def finish_push(trainer: Any) -> None:
    trainer._finish_current_push()


def has_own_model_files(trainer: Any) -> bool:
    """Whether a subclass decides which files a model is saved as."""
    return any(getattr(type(trainer), name) is not getattr(Trainer, name) for name in ("_save", "save_model"))


def has_own_checkpoints(trainer: Any) -> bool:
    """Whether a subclass overrides how a checkpoint is saved."""
    return type(trainer)._save_checkpoint is not _Inner._save_checkpoint


def loads_own_files(trainer: Any) -> bool:
    """Whether a subclass reads more from a checkpoint's folder than Trainer does."""
    names = ("_load_optimizer_and_scheduler", "_load_scaler")
    return any(getattr(type(trainer), name) is not getattr(Trainer, name) for name in names)


def reads_checkpoints(callback: Any) -> bool:
    """Whether a callback's `on_save` may look into the checkpoint's folder."""
    method = getattr(callback.on_save, "__func__", None)
    if method is transformers.TrainerCallback.on_save:
        return False
    owner = getattr(method, "__qualname__", "").partition(".")[0]
    if owner in _UPLOAD_SWITCHES and getattr(method, "__module__", "").startswith("transformers."):
        switch = _UPLOAD_SWITCHES[owner]
        setting = switch and getattr(callback, switch, True)
        return bool(getattr(setting, "is_enabled", setting))
    return True


def load_stock_model(trainer: Any, folder: str) -> None:
    if trainer.is_fsdp_enabled:
        trainer._load_from_checkpoint(folder, trainer.model_wrapped)
    else:
        trainer._load_from_checkpoint(folder)


def load_stock_optimizer(trainer: Any, folder: str) -> None:
    """Loads the optimizer, the scheduler and the scaler. Subclasses read their own files here too."""
    trainer._load_optimizer_and_scheduler(folder)
    trainer._load_scaler(folder)


def set_batch_size(trainer: Any, size: int) -> None:
    trainer._train_batch_size = size


def unlogged_loss(trainer: Any) -> tuple[torch.Tensor, int]:
    """The sum of the losses since the last log entry, and the step of that entry."""
    return trainer._tr_loss, trainer._globalstep_last_logged


def set_unlogged_loss(trainer: Any, loss: torch.Tensor, last_logged: int) -> None:
    trainer._tr_loss.copy_(loss)
    trainer._total_loss_scalar = -loss.item()  # `train()` reports the loss of its own steps only.
    trainer._globalstep_last_logged = last_logged


def _has_started_workers(loader: Any) -> bool:
    """Whether torch itself runs the loader's workers. Then the script evaluated before `attach`, as it will again."""
    return getattr(getattr(loader, "base_dataloader", loader), "_iterator", None) is not None


def _after_outer(trainer: _Outer) -> Any:
    return super(_Outer, trainer)


@functools.cache
def _with_hooks(cls: type) -> type:
    bases = (_Outer, _Inner) if cls is Trainer else (_Outer, cls, _Inner)
    return type(cls.__name__, bases, {"__module__": cls.__module__, "__doc__": cls.__doc__})


@contextlib.contextmanager
def _wrapping(**wrappers: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces each of these functions in Trainer's module by `wrapper(function)`, if this version imports it."""
    namespace = vars(inspect.getmodule(Trainer))
    originals = {name: namespace[name] for name in wrappers if name in namespace}
    namespace.update({name: wrappers[name](original) for name, original in originals.items()})
    try:
        yield
    finally:
        namespace.update(originals)


def _without_skipping() -> contextlib.AbstractContextManager[None]:
    """Stands in for `get_resumed_dataloader` in the versions that call Accelerate's function directly."""
    if hasattr(Trainer, "get_resumed_dataloader"):
        return contextlib.nullcontext()

    def unless_ours(skip: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
        return lambda loader, count: loader if isinstance(loader, EpochBatches) else skip(loader, count)

    return _wrapping(skip_first_batches=unless_ours)


def _with_adapted_uploads() -> contextlib.AbstractContextManager[None]:
    return _wrapping(upload_folder=hub_uploads.adapted, hf_api=hub_uploads.adapted_client)


def _require_names() -> None:
    missing = [name for name, parameters in _METHODS.items() if not _has_method(name, parameters)]
    # The loop's attributes exist only while it runs, so they are looked for in its code.
    methods = [inspect.unwrap(value) for value in vars(Trainer).values() if inspect.isfunction(value)]
    used = {name for method in methods for name in method.__code__.co_names}
    missing += [name for name in _LOSS_ATTRIBUTES if name not in used]
    if not used & {"get_resumed_dataloader", "skip_first_batches"}:
        missing.append("get_resumed_dataloader")
    if missing:
        raise UnsupportedValueError(
            f"relight can't attach to the Trainer of transformers {transformers.__version__}, which lacks "
            f"{', '.join(missing)}. It needs transformers {_OLDEST} or later. If yours is later, upgrade relight."
        )


def _has_method(name: str, parameters: tuple[str, ...]) -> bool:
    method = getattr(Trainer, name, None)
    return callable(method) and set(parameters) <= set(inspect.signature(method).parameters)
