"""Takes up a fit at the very point of Lightning's loops at which a bookmark was made.

Lightning's own restart guesses that point from its counters, and leaves out what came after it: the other listeners of
the hook, a validation, a plateau scheduler's step. So it is turned off. This module has Lightning run the rest of the
interrupted epoch, with what had already been done muted, and then lets the loop go on as if it had never stopped.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from relight._integrations.lightning import bookmarks, hooks, logged
from relight._integrations.lightning.bookmarks import Bookmarker, Place
from relight._integrations.lightning.latest import savers_of
from relight._integrations.lightning.overrides import Method, is_a, lightning_module, muted
from relight._ranks.world import World
from relight._state.component_graph import ComponentGraph
from relight._torch import ddp, generators
from relight._torch.optimizers import copy_settings
from relight._torch.sharding import local_part

_BEFORE_THE_EPOCH = (bookmarks.BETWEEN_EPOCHS, hooks.EPOCH_START)
# Lightning's callbacks that are known to change no saved state when an epoch starts.
_HARMLESS_AT_EPOCH_START = ("ProgressBar", "LearningRateMonitor", "GradientAccumulationScheduler")


class Reentry:
    """One resume of one rank. Making it is collective.

    Args:
        buffers: The module's buffers as this rank saved them. DDP has replaced them with rank 0's since.
        reload: Loads the checkpoint into the trainer once more.
    """

    def __init__(
        self,
        trainer: Any,
        bookmarker: Bookmarker,
        bookmark: Mapping[str, Any],
        buffers: Mapping[str, torch.Tensor],
        world: World,
        reload: Callable[[], None],
    ) -> None:
        self._trainer = trainer
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._bookmarker = bookmarker
        self._bookmark = bookmark
        self._buffers = buffers
        self._world = world
        self._reload = reload
        # A conversion may have kept only rank 0's bookmark.
        is_own = bookmark["ranks"] == world.size and bookmark["rank"] == world.rank
        self._is_own = trainer.strategy.reduce_boolean_decision(is_own, all=True)

    def choose_place(self) -> Place | None:
        """Collective. Returns where to go on, or None if the fit had ended and its limits allow no more."""
        trainer = self._trainer
        bookmark = self._bookmark
        has_same_limits = bookmark["limits"] == [trainer.max_epochs, trainer.max_steps]
        stopped_early = bookmark["stopped_early"] and any(map(bookmarks.has_stopped, trainer.callbacks))
        if trainer.strategy.reduce_boolean_decision(bool(has_same_limits and stopped_early), all=False):
            trainer.should_stop = True
        place: Place | None = bookmark["here"]
        if bookmark["stop"] and self._may_go_on_from(bookmark["stop"]):
            place = bookmark["stop"]
        return place

    def restore(self, place: Place) -> list[str]:
        """Collective. Starts the fit, and puts everything as it was at `place`. Returns why that isn't exact."""
        self._set_progress(place)
        self._bookmarker.training_data.load_as_before(place["training_data"]["loaded"])
        self._fit_loop.reset()
        self._fit_loop.on_run_start()
        self._set_progress(place)
        if place["point"] not in _BEFORE_THE_EPOCH:
            self._start_epoch_again(place)

        reasons = [*self._bookmark["reasons"], *place["reasons"]]
        reasons += [
            f"{name}.on_train_batch_end missed a batch that can't be stored" for name in place.get("unfinished", ())
        ]
        reasons += self._bookmarker.validation_data.go_to(place["validation_data"], is_own=self._is_own)
        reasons += self._bookmarker.training_data.go_to(place["training_data"], is_own=self._is_own)
        self._restore_module(place)
        self._restore_savers(place)
        logged.restore(self._trainer, place["logged"])
        self._bookmarker.epoch_generators = place["epoch_generators"]
        stop = self._bookmark["stop"]
        if stop and stop is not place:
            self._bookmarker.note_stop(stop)
        if not self._is_own:
            generators.derive(place["generators"], self._world.rank)
            saved_by, now = self._bookmark["ranks"], self._world.size
            if saved_by == now:
                return ["it holds only rank 0's generators and places", *reasons]
            return [f"it was saved by {saved_by} ranks, and now there are {now}", *reasons]
        reasons += self._restore_rank(place)
        return reasons + generators.restore(place["generators"])

    def go_on(self, place: Place, run: Method) -> None:
        """Runs the rest of the fit. `run` is that of Lightning's loop."""
        fit_loop = self._fit_loop
        with contextlib.suppress(StopIteration):  # That ends a fit in Lightning too.
            self._finish_epoch(place)
        if fit_loop.skip:
            fit_loop.on_run_end()
            return
        with muted([fit_loop], "on_run_start"):
            run()

    def _may_go_on_from(self, stop: Place) -> bool:
        trainer = self._trainer
        epochs = stop["progress"]["epoch_progress"]["current"]["processed"]
        has_steps_left = trainer.max_steps == -1 or trainer.global_step < trainer.max_steps
        has_epochs_left = trainer.max_epochs == -1 or epochs < trainer.max_epochs
        return has_steps_left and has_epochs_left and not trainer.should_stop

    def _set_progress(self, place: Place) -> None:
        self._fit_loop.load_state_dict(place["progress"])
        epoch_loop = self._epoch_loop
        inner_loops = (epoch_loop.val_loop, epoch_loop.automatic_optimization, epoch_loop.manual_optimization)
        for loop in (self._fit_loop, epoch_loop, *inner_loops):
            loop.on_iteration_done()  # That turns off Lightning's own restart.

    def _start_epoch_again(self, place: Place) -> None:
        """Calls `on_train_epoch_start` as it was called, for what it sets up that no checkpoint holds.

        What it does to the saved state was done before the save, and must not count twice. So that is loaded again.
        """
        trainer = self._trainer
        listeners = hooks.listeners(trainer, hooks.EPOCH_START).values()
        active = [each for each in listeners if hooks.listens(each, hooks.EPOCH_START)]
        may_change_state = not all(is_a(each, *_HARMLESS_AT_EPOCH_START) for each in active)
        may_change_state = trainer.strategy.reduce_boolean_decision(may_change_state, all=False)
        with _keeping_hyperparameters(trainer):
            self._fit_loop.epoch_progress.current.processed = trainer.current_epoch
            generators.restore(place["epoch_generators"])
            with muted([trainer], "save_checkpoint"):
                self._fit_loop.on_advance_start()
            if may_change_state:
                self._reload()
        self._set_progress(place)

    def _restore_module(self, place: Place) -> None:
        trainer = self._trainer
        module = trainer.lightning_module
        owners = {
            "accumulate_grad_batches": {"": trainer},
            "training": dict(module.named_modules()),
            "requires_grad": dict(module.named_parameters()),
        }
        for key, value in place["switches"].items():
            attribute, _, name = key.partition("/")
            if name in owners[attribute]:
                setattr(owners[attribute][name], attribute, value)
        for name, items in hooks.collected_lists(module).items():
            items[:] = logged.on_device(place["lists"].get(name, []), trainer.strategy.root_device)

    def _restore_savers(self, place: Place) -> None:
        for saver in savers_of(self._trainer):
            stored = place["savers"].get(saver.state_key)
            if stored is None:
                continue
            has_moved = not stored["_last_checkpoint_saved"].startswith(str(saver.dirpath))
            for name in bookmarks.SAVER_ATTRIBUTES:
                if not (has_moved and name == "_last_checkpoint_saved"):
                    setattr(saver, name, stored[name])
            # The first checkpoint is saved before the link to it is named, and the next would get another name.
            link = saver.format_checkpoint_name({}, saver.CHECKPOINT_NAME_LAST)
            if not saver.last_model_path and not has_moved and os.path.islink(link):
                saver.last_model_path = link

    def _restore_rank(self, place: Place) -> list[str]:
        """Restores what only the same number of ranks can take."""
        reasons = []
        model = self._trainer.strategy.model
        if place["ddp"] and isinstance(model, DistributedDataParallel):
            model.require_forward_param_sync = place["ddp"]["sends_buffers"]
            buckets = place["ddp"]["buckets"]
            if buckets and not ddp.regroup(model, buckets, self._world.members):
                reasons.append("DDP could not be given its gradient buckets, so its first step sums in another order")
            with torch.no_grad():
                for name, buffer in model.module.named_buffers():
                    if name in self._buffers:
                        buffer.copy_(self._buffers[name])
        if place["is_accumulating"]:
            gradients = self._bookmark["gradients"]
            for path, parameter in ComponentGraph({"model": model}).trained().items():
                if path in gradients:
                    parameter.grad = torch.zeros_like(parameter)
                    local_part(parameter.grad).copy_(gradients[path])
        return reasons

    def _finish_epoch(self, place: Place) -> None:
        fit_loop = self._fit_loop
        point = place["point"]
        if point == bookmarks.BETWEEN_EPOCHS:
            return
        if point == hooks.EPOCH_START:
            _take_back(fit_loop.epoch_progress, "ready")
            with self._only_pending(place):
                fit_loop.on_advance_start()
            self._bookmarker.epoch_generators = place["epoch_generators"]
            fit_loop.advance()
        elif point == hooks.EPOCH_END:
            _take_back(fit_loop.epoch_progress, "processed")
            with self._only_pending(place):
                fit_loop.on_advance_end()
            return
        else:
            self._bookmarker.is_in_epoch = True
            with contextlib.suppress(StopIteration):
                self._finish_batch(place)
            with muted([self._epoch_loop], "reset", "on_run_start"):
                fit_loop.advance()
        fit_loop.on_advance_end()

    def _finish_batch(self, place: Place) -> None:
        epoch_loop = self._epoch_loop
        fetcher = self._fit_loop._data_fetcher
        fetcher._start_profiler = epoch_loop._on_before_fetch
        fetcher._stop_profiler = epoch_loop._on_after_fetch
        point = place["point"]
        if point == bookmarks.BETWEEN_BATCHES:
            return
        if point == bookmarks.MID_STEP:
            for counters in (epoch_loop.batch_progress.current, epoch_loop.batch_progress.total):
                counters.started = counters.processed = counters.completed = counters.ready
        elif point == hooks.BATCH_END:
            self._finish_batch_end(place)
        if point != hooks.VALIDATION_END:
            epoch_loop.on_advance_end(fetcher)
            return
        self._finish_validation_end(place)
        with muted([epoch_loop], "_should_check_val_fx"):
            epoch_loop.on_advance_end(fetcher)

    def _finish_batch_end(self, place: Place) -> None:
        trainer = self._trainer
        call = lightning_module(trainer, "trainer.call")
        arguments = logged.on_device(place["arguments"], trainer.strategy.root_device)
        with self._only_pending(place):
            call._call_callback_hooks(trainer, hooks.BATCH_END, *arguments)
            call._call_lightning_module_hook(trainer, hooks.BATCH_END, *arguments)
        trainer._logger_connector.on_batch_end()
        self._epoch_loop.batch_progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()

    def _finish_validation_end(self, place: Place) -> None:
        trainer = self._trainer
        val_loop = self._epoch_loop.val_loop
        trainer.validating = True
        val_loop._has_run = True
        val_loop._module_mode.capture(trainer.lightning_module)
        trainer.lightning_module.eval()
        with torch.no_grad(), self._only_pending(place):
            val_loop._on_evaluation_end()
        val_loop._on_evaluation_model_train()
        trainer.training = True
        trainer._logger_connector._first_loop_iter = self._epoch_loop.batch_progress.current.ready == 1

    def _only_pending(self, place: Place) -> contextlib.AbstractContextManager[None]:
        """Mutes the listeners that had been called for the hook in which the save was made."""
        listeners = hooks.listeners(self._trainer, place["point"])
        return muted([each for key, each in listeners.items() if key not in place["pending"]], place["point"])


def _take_back(progress: Any, stage: str) -> None:
    """Undoes a count that Lightning is about to make again."""
    for counters in (progress.current, progress.total):
        setattr(counters, stage, getattr(counters, stage) - 1)


@contextlib.contextmanager
def _keeping_hyperparameters(trainer: Any) -> Iterator[None]:
    """Keeps the optimizers' settings over a reload, since `on_train_start` is where scripts change them on a resume."""
    groups = {optimizer: list(map(copy_settings, optimizer.param_groups)) for optimizer in trainer.optimizers}
    yield
    for optimizer, settings in groups.items():
        for group, kept in zip(optimizer.param_groups, settings, strict=False):
            group.update(kept)
