"""Restores a Trainer as its loop is about to start, from our checkpoint or from one of stock Trainer's."""

import json
import logging
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from relight._api.registration import trainable
from relight._api.restore import restore
from relight._base.errors import CheckpointWarning, StateMismatchError
from relight._data.loader import Loader
from relight._foreign.component_names import dig
from relight._foreign.tools.trainer import STATE
from relight._integrations.trainer import hooks, model_files
from relight._integrations.trainer.components import CallbackStates, LoopProgress, TrainerStateText
from relight._integrations.trainer.hooks import Loop, Position
from relight._integrations.trainer.output_folder import OutputFolder
from relight._integrations.trainer.sharded_loader import with_place
from relight._integrations.trainer.start import Start
from relight._integrations.trainer.trainer_run import TRAINER_STATE, TrainerRun
from relight._native import schema
from relight._state.report import Restored
from relight._state.restorer import PARTLY_LOADED

logger = logging.getLogger("relight")

_PLACE = ("loader", "evaluation", "progress")  # The components that say where in the data the loop is.


class Resumed(NamedTuple):
    """Where the loop goes on, and what from.

    Attributes:
        is_ours: Whether one of our checkpoints was restored.
        has_place: Whether the loader's place and the loop's progress came with it.
        is_finished: Whether the training had ended there.
        is_due: Whether Trainer's schedule had asked this run for a checkpoint there.
    """

    position: Position
    is_ours: bool = False
    has_place: bool = False
    is_finished: bool = False
    is_due: bool = False
    stock_path: str | None = None


class Resumption:
    """Owns the components of one training loop, and restores them. Every rank makes the same calls.

    Args:
        state: The dict that `run` saves, which this fills.
    """

    def __init__(self, trainer: Any, loop: Loop, run: TrainerRun, state: dict[str, Any], output: OutputFolder) -> None:
        self._trainer = trainer
        self._loop = loop
        self._run = run
        self._state = state
        self._output = output
        self._text = TrainerStateText(trainer)
        self._report = Restored()
        self.original_loader = loop.loader
        if _is_seeded(trainer.data_collator) and not trainer.args.dataloader_num_workers:
            _make_generator(trainer.data_collator)
        self.loader = with_place(loop.loader)
        self.progress = LoopProgress(trainer.args.gradient_accumulation_steps)
        self.callbacks = CallbackStates(trainer)
        self.model = trainer.model_wrapped
        if model_files.has_adapters(output.model):
            self.model = trainable(self.model)

    def resume(self, start: Start) -> Resumed:
        try:
            return self._resume(start)
        finally:
            self._fill_state(self._trainer.args.save_only_model)
            if self._run.rank != 0:  # The ranks' logs differ in their timings, and Trainer keeps rank 0's.
                del self._state[TRAINER_STATE]

    def restore_weights_again(self, options: Mapping[str, Any]) -> None:
        """Reads the resumed weights once more, or warns if the ranks may have no one folder that holds them."""
        if options.get("memory") is not None or self._trainer.args.save_on_each_node:
            self._warn(self._report, "on_epoch_begin was called again for this epoch, and has changed the weights")
        else:
            restore({"model": self.model}, str(self._report.path), storage_options=options.get("storage_options"))

    def _resume(self, start: Start) -> Resumed:
        if not start.resumes:
            return Resumed(Position(0, 0))
        model_only = self._trainer.args.save_only_model if start.model_only is None else start.model_only
        at_outset = self.loader.state_dict()
        # This also makes the run ours to write, so it comes first even where stock Trainer's checkpoint will count.
        report = self._report = self._restore(start, model_only)
        is_stock_later = start.stock_step is None or report.path is None or start.stock_step > report.step
        if start.stock and is_stock_later:
            self.loader.load_state_dict(at_outset)
            self.callbacks.load_state_dict({})
            return self._resume_stock(start.stock)
        if report.path is None:
            return Resumed(Position(0, 0))

        by_step = self._load_trainer_state()
        lost_best = self._text.restored.get("best_model_checkpoint")
        if lost_best and self._trainer.args.load_best_model_at_end and not self._has_best():
            self._warn(report, f"its best checkpoint, {lost_best}, is gone, so the run may end with another")
        is_due = start.parent is None and self._was_due()
        self._load_files_of_subclass(report)
        if model_only:
            self._warn(report, "save_only_model left out all but the weights")
        if "progress" in self._state and self.progress.accumulation != self._trainer.args.gradient_accumulation_steps:
            self._warn(report, "gradient_accumulation_steps has changed")
            self.loader.load_state_dict(at_outset)
        elif "progress" in self._state:
            if self.progress.has_gradients:
                self._warn(report, "the epoch had ended in the middle of an update")
            if _is_seeded(self._trainer.data_collator) and isinstance(self._trainer.train_dataset, IterableDataset):
                self._warn(report, "with a stream, the collator's own generator isn't stored. Leave out its seed")
            if self.loader.epoch > 0 and _may_have_stale_epoch(self.original_loader):
                self._warn(
                    report,
                    "persistent workers may never have heard of the dataset's set_epoch(), and the new ones do. "
                    "Set dataloader_persistent_workers=False",
                )
            return self._by_progress()._replace(is_due=is_due)
        return self._by_step(by_step)._replace(is_ours=True, is_due=is_due)

    def _has_best(self) -> bool:
        state = self._trainer.state
        is_this_one = state.best_global_step == state.global_step  # If only memory has it, it is about to be saved.
        return is_this_one or (state.best_model_checkpoint is not None and Path(state.best_model_checkpoint).is_dir())

    def _was_due(self) -> bool:
        return bool(dig(self._text.restored, "stateful_callbacks", "TrainerControl", "args", "should_save"))

    def _load_files_of_subclass(self, report: Restored) -> None:
        """A subclass reads what it has added to a checkpoint's folder when Trainer would load the optimizer."""
        if not hooks.loads_own_files(self._trainer):
            return
        folders = [Path(report.path or ""), self._output.folder_of(report.step)]
        for folder in folders:
            if folder.is_dir() and any(schema.is_plain_list(path.name) for path in folder.iterdir()):
                hooks.load_stock_optimizer(self._trainer, str(folder))
                return
        self._warn(report, f"it lacks any files that {type(self._trainer).__name__} adds to a checkpoint's folder")

    def _fill_state(self, model_only: bool, without: tuple[str, ...] = ()) -> None:
        trainer = self._trainer
        state = {"model": self.model, TRAINER_STATE: self._text}
        if not model_only:
            state |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
            state |= {"loader": self.loader, "progress": self.progress, "callbacks": self.callbacks}
            if trainer.args.dataloader_persistent_workers:
                state["evaluation"] = hooks.evaluation_loaders(trainer)
            if getattr(trainer.accelerator, "scaler", None) is not None:
                state["scaler"] = trainer.accelerator.scaler
        self._state.clear()
        self._state.update({name: component for name, component in state.items() if name not in without})

    def _restore(self, start: Start, model_only: bool) -> Restored:
        """Trainer goes on with other batch sizes and numbers of ranks, so what can't fit those is left out."""
        tries = [_PLACE, (*_PLACE, "callbacks")]
        if not self._trainer.args.ignore_data_skip:
            tries.insert(0, ())
        misfit = None
        for without in tries:
            self._fill_state(model_only, without)
            try:
                report = self._run.resume(step=start.step, start_from=start.parent)
            except StateMismatchError as error:
                if without == tries[-1] or PARTLY_LOADED in str(error):
                    raise
                misfit = misfit or error
                continue
            if misfit:
                logger.warning("The stored place in the data doesn't fit, so the step decides it. %s", misfit)
            return report
        raise AssertionError

    def _load_trainer_state(self) -> Position:
        """Trainer reads its state only from a file. The checkpoint's own copy is the one that has been checked."""
        with tempfile.TemporaryDirectory(prefix="relight-") as folder:
            (Path(folder) / STATE).write_text(json.dumps(self._output.with_best_found(self._text.restored)))
            position = self._loop.load_state(folder)
        control = self._trainer.control
        control.should_save = control.should_evaluate = control.should_log = False
        return position

    def _resume_stock(self, path: str) -> Resumed:
        position = self._loop.load_state(path)
        hooks.load_stock_model(self._trainer, path)
        hooks.load_stock_optimizer(self._trainer, path)
        if self._run.rank == 0:
            logger.warning(
                "Resumed stock Trainer's %s. It lacks the loader's random state, so augmentation may differ.", path
            )
        return self._by_step(position)._replace(stock_path=path)

    def _by_step(self, position: Position) -> Resumed:
        if self._has_all_steps():
            return Resumed(Position(self._loop.epochs, 0), is_finished=True)
        return Resumed(position)

    def _by_progress(self) -> Resumed:
        progress = self.progress
        # A user who has given early stopping more patience wants the run to go on.
        is_finished = self._has_all_steps() or (progress.was_stopped and not self.callbacks.has_other_settings())
        position = Position(progress.epoch, progress.batches)
        if progress.is_epoch_over and is_finished:
            position = Position(self._loop.epochs, 0)
        elif progress.is_epoch_over and self.loader.epoch > progress.epoch:
            position = Position(progress.epoch + 1, 0)
        return Resumed(position, is_ours=True, has_place=True, is_finished=is_finished)

    def _has_all_steps(self) -> bool:
        return bool(self._trainer.state.global_step >= self._trainer.state.max_steps)

    def _warn(self, report: Restored, reason: str) -> None:
        if self._run.rank == 0:
            warnings.warn(f"Resumed {report.path}, but not exactly: {reason}", CheckpointWarning, stacklevel=1)


def _is_seeded(collator: Any) -> bool:
    """Whether it is one of the masking collators of transformers, with a seed and so a generator of its own."""
    return hasattr(collator, "create_rng") and bool(getattr(collator, "seed", None))


def _make_generator(collator: Any) -> None:
    """Does now what the collator would at its first batch, so that a restore finds the generator."""
    if collator.generator is None:
        collator.create_rng()


def _may_have_stale_epoch(loader: Any) -> bool:
    """Persistent workers keep their first copy of a dataset. Those of `datasets` have the epoch in shared memory."""
    if isinstance(loader, Loader) or not getattr(loader, "persistent_workers", False):
        return False
    return hasattr(loader.dataset, "set_epoch") and not type(loader.dataset).__module__.startswith("datasets.")
