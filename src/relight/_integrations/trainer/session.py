"""One `train()` call of a Trainer that relight is attached to."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
from transformers import TrainerCallback

from relight._api.checkpoint import Checkpoint
from relight._api.restore import restore
from relight._base.errors import Preempted, UnsupportedValueError
from relight._integrations.trainer import hooks, start, stock_folders
from relight._integrations.trainer.batches import EpochBatches
from relight._integrations.trainer.hooks import Loop, Position
from relight._integrations.trainer.output_folder import OutputFolder
from relight._integrations.trainer.repeated_epoch_begin import BeforeRepeat
from relight._integrations.trainer.resumption import Resumed, Resumption
from relight._integrations.trainer.start import Start
from relight._integrations.trainer.trainer_run import TrainerRun
from relight._native import commits
from relight._state.pretrained.publishing import is_model_config
from relight._storage import locate
from relight._torch import generators, optimizers


class Session(TrainerCallback):  # type: ignore[misc]
    """Follows Trainer's loop, and saves and resumes it. The training thread calls it, alike on every rank.

    `hooks.py` calls it from Trainer's methods. While it is entered, it is also the first of Trainer's callbacks.

    Args:
        request: The `resume_from_checkpoint` of the call.
        options: Those of `attach`.

    Attributes:
        stock_path: The checkpoint of stock Trainer's that has been resumed, whose generators Trainer loads itself.
        is_catching_up: Whether one of ours has been restored, and the loop has yet to get to where it was saved.
    """

    def __init__(self, trainer: Any, request: Any, options: Mapping[str, Any]) -> None:
        self.stock_path: str | None = None
        self.is_catching_up = False
        self._trainer = trainer
        self._request = request
        self._options = dict(options)
        self._state: dict[str, Any] = {}
        self._open_run = contextlib.ExitStack()
        self._start: Start | None = None
        self._resumed = Resumed(Position(0, 0))
        self._generators: dict[str, Any] = {}  # as they were restored
        self._before_repeat: BeforeRepeat | None = None
        self._batches: EpochBatches | None = None
        self._is_in_update = False
        self._has_begun = False
        self._has_finished = False
        self._owes_save = False
        self._mirrored_best: int | None = None
        self._at_save: object = None  # what `_seen_by_callbacks` gave at a save whose `on_save` is yet to come
        self._preempted: Preempted | None = None

    def __enter__(self) -> Self:
        args = self._trainer.args
        self._trainer.callback_handler.callbacks.insert(0, self)
        if self._request and args.auto_find_batch_size:
            folders = stock_folders.steps_in(Path(args.output_dir))
            states = (stock_folders.read_state(folders[step]) for step in sorted(folders, reverse=True))
            size = next(filter(None, states), {}).get("train_batch_size")
            if isinstance(size, int):
                hooks.set_batch_size(self._trainer, size)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._trainer.remove_callback(self)
        self._open_run.__exit__(*exception)
        if self._start:
            self._output.sweep()

    def begin(self, loop: Loop) -> Position:
        """Prepares and restores the loop. Trainer comes here again if it tries a smaller batch."""
        self._start = self._start or self._open()
        loop.load_state(None)
        loop.prepare()
        self._resumption = Resumption(self._trainer, loop, self._run, self._state, self._output)
        self._resumed = self._resumption.resume(self._start)
        self._batches = None
        self._has_begun = False
        self._is_in_update = False
        self.stock_path = self._resumed.stock_path
        self.is_catching_up = self._resumed.is_ours
        if self._resumed.is_ours:
            self._generators = generators.capture()
        whole, unfinished = self._run.ask_first("list the checkpoints", self._steps)
        self._output.rotation.take_in(whole, unfinished, self._output.best_step())
        return self._resumed.position

    def open_epoch(self, epoch: int) -> EpochBatches:
        taken = self._resumed.position.batches if self._batches is None else 0
        self._catch_up()
        self._batches = EpochBatches(self._resumption.original_loader, self._resumption.loader, epoch, taken)
        if self._resumed.is_finished:  # Only what follows the last update is left to do.
            self._batches.stop()
            self._trainer.control.should_training_stop = True
        progress = self._resumption.progress
        progress.epoch = epoch
        progress.is_epoch_over = False
        progress.was_stopped = progress.was_stopped and self._resumed.is_finished
        progress.accumulation = self._trainer.args.gradient_accumulation_steps
        return self._batches

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Notes whether an evaluation ends the training. A stop for another reason, such as time, only pauses it."""
        was_stopping = self._trainer.control.should_training_stop
        self._run.wait_snapshot()  # Callbacks and optimizers may swap other weights in.
        yield
        if self._trainer.control.should_training_stop and not was_stopping:
            self._resumption.progress.was_stopped = True

    def save(self) -> None:
        """Stands in for Trainer's save."""
        self._owes_save = self._is_in_update or not self._has_begun
        if self._owes_save:  # The batches of an update are all fetched at its start, so it can't be resumed halfway.
            return
        if self._has_finished:  # A callback saves once more in `on_train_end`.
            self._open_run.callback(self._run.close)
        trainer = self._trainer
        step = trainer.state.global_step
        self._run.wait()
        plain_files = self._output.prepare(step)
        self._let_best_reach_mirror(step)
        self._note_progress()
        try:
            self._run.save_for_trainer(step, int(trainer.state.epoch), self._output.metrics(), plain_files)
        except Preempted as preempted:  # It is raised once Trainer has done what follows a save.
            self._preempted = preempted
        if trainer.args.should_save:  # A subclass may add files of its own.
            self._output.folder_of(step).mkdir(parents=True, exist_ok=True)
        if hasattr(optimizers.unwrap(trainer.optimizer), "train"):  # It changes the weights outside its step.
            self._run.wait_snapshot()

        has_readers = any(map(hooks.reads_checkpoints, trainer.callback_handler.callbacks))
        # A snapshot in memory must not name a best checkpoint that a kill can still take away.
        is_needed_by_memory = self._options.get("memory") is not None and trainer.state.best_global_step == step
        # Trainer gives some ranks loggers that others lack, so each rank decides for itself. None waits for another.
        if has_readers or is_needed_by_memory or self._output.pushes:
            self._run.wait()
            self._output.sweep()
        self._at_save = self._seen_by_callbacks()
        if self._output.pushes:
            hooks.push(trainer, self._output.name_of(step))

    def end_step(self) -> None:
        """Called after each update and each epoch, when Trainer has logged, evaluated and saved."""
        at_save, self._at_save = self._at_save, None
        if at_save is None and self._trainer.args.should_save:
            self._output.warn_of_other_saves()
        # What `on_save` has changed is part of the run, so the checkpoint is taken again.
        is_stale = at_save is not None and self._run.on_any_rank(at_save != self._seen_by_callbacks())
        if is_stale or self._owes_save:
            self._save_through_trainer()
        if not self._preempted:
            self._note_progress()
            self._run.maybe_save(self._trainer.state.global_step, epoch=int(self._trainer.state.epoch))
        if self._preempted:
            hooks.finish_push(self._trainer)
            raise self._preempted

    def finish(self) -> None:
        """Waits for the last save and the mirror, before Trainer looks at the checkpoints."""
        self._catch_up()
        self._has_finished = True
        self._open_run.close()
        self._output.sweep()
        if not self._trainer.args.load_best_model_at_end:
            self._output.keep_only_best()

    def load_best(self) -> bool:
        """Loads the best checkpoint's weights if it is one of ours, and returns whether it is."""
        path = self._trainer.state.best_model_checkpoint
        if not commits.is_checkpoint(locate(path)):
            return False
        restore({"model": self._resumption.model}, path)
        self._output.keep_only_best()
        return True

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._start is None:
            raise UnsupportedValueError(
                f"{type(self._trainer).__name__} has replaced Trainer's training loop, so relight can't save or resume "
                "it. Train without attach, or use a relight.Checkpointer in that loop."
            )

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._resumed.position.batches == 0:
            self._catch_up()
        elif self.is_catching_up:
            others = [each for each in self._trainer.callback_handler.callbacks if each is not self]
            self._before_repeat = BeforeRepeat(self._trainer, others)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._is_in_update = True

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._is_in_update = False
        self._resumption.progress.has_gradients = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._resumption.progress.is_epoch_over = True
        self._resumption.progress.has_gradients = self._is_in_update
        self._is_in_update = False
        if self._batches is not None and not control.should_training_stop:
            self._batches.end()

    def _open(self) -> Start:
        """Makes the `Checkpointer`, and decides what to start from."""
        args = self._trainer.args
        self._output = OutputFolder(self._trainer)
        model = self._output.model
        config = getattr(model, "config", None)
        options = self._options | {"on_commit": self._committed}
        if threading.current_thread() is not threading.main_thread():  # Only that one can handle signals.
            options["signals"] = ()
        self._run = TrainerRun(
            args.output_dir,
            self._state,
            self._save_through_trainer,
            keep=self._output.rotation.keeps if args.save_total_limit else None,
            config=config if is_model_config(config) else None,
            files=self._output.settings,
            each_node=args.save_on_each_node,
            **options,
        )
        self._open_run.enter_context(self._run)
        if folder := self._run.folder_of_check:
            args.output_dir = folder
            args.push_to_hub = False
            self._options["mirror"] = None
        return msgspec.msgpack.decode(self._run.ask_first("begin to train", self._choose), type=Start)

    def _choose(self) -> bytes:
        storage_options = self._options.get("storage_options")
        mirror = self._options.get("mirror")
        if self._request and mirror is not None and not self._trainer.args.save_on_each_node:
            start.bring_back(locate(self._output.path), locate(mirror, storage_options))
        chosen = start.choose(self._request, self._output.path, self._run.standing(), storage_options)
        return msgspec.msgpack.encode(chosen)

    def _steps(self) -> tuple[list[int], list[int]]:
        """The steps that have a checkpoint, and those of which a kill may have left a part or an empty folder."""
        folders = stock_folders.steps_in(self._output.path)
        stock = [step for step, folder in folders.items() if stock_folders.is_stock(folder)]
        own = [commit.root.step or 0 for commit in self._run.standing()]
        empty = [step for step, folder in folders.items() if not any(folder.iterdir())]
        return own + [step for step in stock if stock_folders.is_whole(folders[step])], stock + empty

    def _committed(self, checkpoint: Checkpoint) -> None:
        self._output.rotation.committed()
        if on_commit := self._options.get("on_commit"):
            on_commit(checkpoint)

    def _catch_up(self) -> None:
        """Sets what Trainer and its callbacks may have changed on their way back to where the checkpoint was saved."""
        if self._has_begun:
            return
        self._has_begun = True
        self._resumption.callbacks.hand_over()
        if self.is_catching_up:
            self.is_catching_up = False
            self._undo_repeat()
            if self._resumed.has_place:
                progress = self._resumption.progress
                hooks.set_unlogged_loss(self._trainer, progress.loss, progress.last_logged)
            self._output.mend(self._trainer.state.global_step)
            generators.restore(self._generators)
            if self._resumed.is_due and self._trainer.state.global_step not in self._output.rotation:
                self._save_again()

    def _undo_repeat(self) -> None:
        """Collective. Undoes what a second `on_epoch_begin` for the same epoch has done to the restored state."""
        before, self._before_repeat = self._before_repeat, None
        if before is None:
            return
        before.put_back_settings()
        if self._run.on_any_rank(before.have_weights_changed()):
            self._resumption.restore_weights_again(self._options)

    def _save_again(self) -> None:
        """Makes up for a save of which a kill has left only the snapshot in memory."""
        trainer = self._trainer
        self._save_through_trainer()
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _save_through_trainer(self) -> None:
        """Saves outside Trainer's schedule, with whatever a subclass adds. A subclass can't call such a save off."""
        self._at_save = None
        hooks.save_checkpoint(self._trainer)
        if self._at_save is None:
            self.save()
        self._at_save = None

    def _let_best_reach_mirror(self, step: int) -> None:
        """The mirror takes the newest checkpoint first, and a resume from there needs the best one that it names."""
        best = self._output.best_step()
        is_needed = self._options.get("mirror") is not None and self._trainer.args.load_best_model_at_end
        if is_needed and best is not None and best not in (step, self._mirrored_best):
            self._run.wait_for_mirror(best)
            self._mirrored_best = best

    def _note_progress(self) -> None:
        batches = self._batches
        if batches is None:  # It is still as it was restored.
            return
        progress = self._resumption.progress
        progress.batches = batches.taken
        progress.loss, progress.last_logged = hooks.unlogged_loss(self._trainer)
        if self._trainer.control.should_epoch_stop or batches.has_given_all():
            batches.end()

    def _seen_by_callbacks(self) -> object:
        """What `on_save` may change that a checkpoint holds too."""
        return generators.capture(), self._resumption.callbacks.exported()
