"""Notes where in Lightning's loops a fit is, with all that Lightning's own checkpoint leaves out.

A *place* is a dict for one moment on one rank. Its `point` says where in the loops that moment is. A *bookmark* is
what a checkpoint stores: the place of the save, and if a limit has stopped the fit, the place from which a longer fit
would have gone on. The keys of both, and the names of the points, are stored in checkpoints.
"""

import sys
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from relight._base.errors import UnsupportedValueError
from relight._base.text import shorten
from relight._base.tree import map_tree
from relight._integrations.lightning import hooks, logged
from relight._integrations.lightning.hooks import RunningHook
from relight._integrations.lightning.latest import savers_of
from relight._integrations.lightning.loaders import TrainingData, ValidationData
from relight._integrations.lightning.overrides import Method, is_a, override
from relight._ranks.world import World
from relight._state import read_back
from relight._state.component_graph import ComponentGraph, reshard_modules
from relight._torch import ddp, generators
from relight._torch.sharding import local_part
from relight._torch.wrappers import Anatomy

VERSION = 1

# The points besides the hooks in `hooks`, each of which stands for the middle of that hook.
BETWEEN_EPOCHS = "between epochs"
BETWEEN_BATCHES = "between batches"
BEFORE_VALIDATION = "before validation"
MID_STEP = "in the middle of a step"

# What a `ModelCheckpoint` knows and doesn't store.
SAVER_ATTRIBUTES = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")

_SAMPLED_PER_DIMENSION = 8

Place = dict[str, Any]


class _Earlier:
    """A place that later saves stand for, which holds only as long as no hook changes the state that they store.

    Args:
        when: Says in a message when such a change came.
        sampled: Whether to look at only a few values of each tensor, as is enough to see weights being swapped.
    """

    def __init__(self, trainer: Any, place: Place, when: str, *, sampled: bool) -> None:
        self._trainer = trainer
        self._place = place
        self._when = when
        self._sampled = sampled
        self._first_digests = self._digests()

    def place(self) -> Place:
        """Returns the place, with a reason added if the state has changed since."""
        now = self._digests()
        changed = [path for path, digest in self._first_digests.items() if now.get(path) != digest]
        if not changed:
            return self._place
        return self._place | {"reasons": [*self._place["reasons"], f"these changed {self._when}: {shorten(changed)}"]}

    def _digests(self) -> read_back.Digests:
        trainer = self._trainer
        # What decides when to stop and what to keep has no part in the weights.
        callbacks = [each for each in trainer.callbacks if not is_a(each, "Checkpoint", "EarlyStopping", "Timer")]
        # After a validation, FSDP2 has left some parameters whole.
        reshard_modules(ComponentGraph({"model": trainer.strategy.model}))
        parameters = trainer.lightning_module.named_parameters()
        state = {
            "model": {name: local_part(parameter) for name, parameter in parameters},
            "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "callbacks": {callback.state_key: callback.state_dict() for callback in callbacks},
        }
        return read_back.digests_of(map_tree(_sample, state) if self._sampled else state)


def _sample(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    tensor = local_part(value).detach()
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return None
    return tensor[(slice(_SAMPLED_PER_DIMENSION),) * tensor.ndim]


class Bookmarker:
    """Watches the loops of one trainer, and makes a bookmark whenever it is asked. Only the training thread calls it.

    Attributes:
        is_fitting: Whether a fit's loop has started, and the trainer has not torn down since.
        is_in_epoch: Whether the loop over an epoch's batches is running.
        epoch_generators: The global generators as the current epoch began.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        fit_loop = trainer.fit_loop
        self.training_data = TrainingData(fit_loop)
        self.validation_data = ValidationData(fit_loop.epoch_loop.val_loop)
        self.is_in_epoch = False
        self.epoch_generators: dict[str, Any] | None = None
        self.is_fitting = False
        self._has_ended = False
        self._first_switches: dict[str, Any] = {}
        self._before_validation: _Earlier | None = None  # It is set while a validation runs.
        self._stop: _Earlier | None = None

        override(fit_loop, "on_advance_start", self._start_epoch)
        override(fit_loop, "on_run_end", self._end_fit)
        override(fit_loop.epoch_loop, "run", self._run_epoch)
        override(fit_loop.epoch_loop.val_loop, "run", self._validate)

    def forget(self) -> None:
        """Forgets the last fit, because another begins or a checkpoint has been loaded."""
        self.is_fitting = self._has_ended = self.is_in_epoch = False
        self._before_validation = self._stop = self.epoch_generators = None

    def begin(self) -> None:
        """Called as a fit's loop starts, with the module as the script has made it."""
        self.forget()
        self.is_fitting = True
        self._first_switches = switches(self._trainer)

    def release(self) -> None:
        """Called as the trainer tears down. Only the place where a fit stopped is kept."""
        self.is_fitting = False
        self.training_data.release()
        self.validation_data.release()

    def bookmark(self, path: str, world: World) -> dict[str, Any] | None:
        """Collective. Returns the bookmark for a save at `path`, or None if there is no fit to go on with."""
        trainer = self._trainer
        here = None
        if self.is_fitting and not self._has_ended and trainer.fit_loop._combined_loader is not None:
            here = self._here(path, world)
        stop = self._stop.place() if self._stop else None
        if here is None and stop is None:
            return None
        gradients, reasons = self._gradients(any(place and place["is_accumulating"] for place in (here, stop)))
        return {
            "version": VERSION,
            "rank": world.rank,
            "ranks": world.size,
            "counters": counters(trainer),
            "limits": [trainer.max_epochs, trainer.max_steps],
            "stopped_early": trainer.should_stop and any(map(has_stopped, trainer.callbacks)),
            "here": here,
            "stop": stop,
            "gradients": gradients,
            "reasons": reasons,
        }

    def _start_epoch(self, original: Method) -> None:
        self._stop = None
        self._trainer.fit_loop.setup_data()  # Lightning does this first too, and it may draw.
        self.epoch_generators = generators.capture()
        original()

    def _run_epoch(self, original: Method, fetcher: Any) -> None:
        if not self.is_fitting:
            original(fetcher)
            return
        self.is_in_epoch = True
        original(fetcher)
        trainer = self._trainer
        is_cut_short = not trainer.fit_loop.epoch_loop._num_ready_batches_reached() and not fetcher.done
        if is_cut_short and self._stop is None:
            self.note_stop(self._place(BETWEEN_BATCHES))
        self.is_in_epoch = False

    def _validate(self, original: Method) -> Any:
        trainer = self._trainer
        if trainer.sanity_checking or not self.is_in_epoch:
            return original()
        place = self._place(BEFORE_VALIDATION)
        self._before_validation = _Earlier(trainer, place, "in a validation that was cut short", sampled=True)
        if self._validates_only_to_stop():
            self.note_stop(place)
        outputs = original()
        self._before_validation = None
        return outputs

    def _validates_only_to_stop(self) -> bool:
        """Whether this is the validation that Lightning adds when it is asked to stop."""
        trainer = self._trainer
        if not trainer.should_stop:
            return False
        trainer.should_stop = False
        try:
            return not trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
        finally:
            trainer.should_stop = True

    def _end_fit(self, original: Method) -> None:
        if self.is_fitting and self._stop is None:
            self.note_stop(self._place(BETWEEN_EPOCHS))
        self._has_ended = True
        original()

    def note_stop(self, place: Place) -> None:
        """Keeps the place from which a longer fit would go on, for every save until the next epoch or fit."""
        self._stop = _Earlier(self._trainer, place, "after the last step, as the fit ended", sampled=False)

    def _here(self, path: str, world: World) -> Place:
        trainer = self._trainer
        hook = hooks.running_hook(trainer)
        if hook:
            place = self._place(hook.name, world) | self._rest_of(hook, path)
            if trainer.interrupted and _may_be_half_done(hook.listener):
                place["reasons"].append(f"an error cut short {type(hook.listener).__name__}.{hook.name}")
            return place
        if self._before_validation:
            return self._before_validation.place()
        if not self.is_in_epoch:
            return self._place(BETWEEN_EPOCHS, world)
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        is_between_batches = batches.ready == batches.completed
        if is_between_batches and (not trainer.interrupted or is_a(sys.exc_info()[1], "SIGTERMException")):
            return self._place(BETWEEN_BATCHES, world)
        place = self._place(BETWEEN_BATCHES if is_between_batches else MID_STEP, world)
        place["reasons"].append("it was saved in the middle of a step, whose batch now counts as done")
        return place

    def _rest_of(self, hook: RunningHook, path: str) -> Place:
        """The entries of a place that say how to finish `hook`."""
        trainer = self._trainer
        rest: Place = {"pending": list(hook.pending)}
        if is_a(hook.listener, "ModelCheckpoint") and not trainer.interrupted:
            # It will note this once the save has returned.
            noted = {"_last_global_step_saved": trainer.global_step, "_last_checkpoint_saved": path}
            if hook.name == hooks.VALIDATION_END:
                noted["_defer_save_until_validation"] = False
            rest["savers"] = _savers_state(trainer)
            rest["savers"][hook.listener.state_key].update(noted)
        if hook.name != hooks.BATCH_END:
            return rest
        outputs, batch, index = hook.arguments
        readers = [key for key, listener in hook.pending.items() if hooks.reads_batch(listener)]
        rest["arguments"] = [None, None, index]
        if readers and hooks.is_plain([outputs, batch]):
            rest["arguments"] = logged.copied([outputs, batch, index])
        elif readers:
            rest["pending"] = [key for key in hook.pending if key not in readers]
            rest["unfinished"] = [type(hook.pending[key]).__name__ for key in readers]
        return rest

    def _place(self, point: str, world: World | None = None) -> Place:
        trainer = self._trainer
        fit_loop = trainer.fit_loop
        epoch_loop = fit_loop.epoch_loop
        if self.is_in_epoch:
            pass_goes_on = not epoch_loop._num_ready_batches_reached()
        else:  # The first epoch uses the pass that was opened with the loaders. Each other opens its own.
            pass_goes_on = trainer.current_epoch == 0 and point != hooks.EPOCH_END
        now = switches(trainer, is_validating=point == hooks.VALIDATION_END)
        lists = hooks.collected_lists(trainer.lightning_module)
        reasons = logged.what_is_lost(trainer)
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            reasons.append("val_check_interval is a time, so validation draws its random numbers at other steps")
        return {
            "point": point,
            "progress": fit_loop.state_dict() | {"state_dict": {}},
            "generators": generators.capture(),
            "epoch_generators": self.epoch_generators,
            "training_data": self.training_data.place(goes_on=pass_goes_on),
            "validation_data": self.validation_data.place(),
            "logged": logged.capture(trainer),
            "lists": logged.copied({name: items for name, items in lists.items() if hooks.is_plain(items)}),
            "switches": {name: value for name, value in now.items() if self._first_switches.get(name) != value},
            "savers": _savers_state(trainer),
            "ddp": _ddp_state(trainer, world),
            "is_accumulating": self._is_accumulating(),
            "reasons": reasons,
        }

    def _is_accumulating(self) -> bool:
        """Whether the gradients that the parameters hold may go into a later update."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return self.is_in_epoch and bool(trainer.fit_loop._should_accumulate())
        return any(parameter.grad is not None for parameter in trainer.lightning_module.parameters())

    def _gradients(self, is_accumulating: bool) -> tuple[dict[str, torch.Tensor], list[str]]:
        """Returns this rank's pending gradients, and why they are incomplete."""
        if not is_accumulating:
            return {}, []
        try:
            gradients = ComponentGraph({"model": self._trainer.strategy.model}).gradients()
        except UnsupportedValueError:
            gradients = {}
        if gradients or not self._trainer.lightning_module.automatic_optimization:
            return {path: local_part(gradient) for path, gradient in gradients.items()}, []
        return {}, ["it was saved between two updates, and the gradients so far could not be stored"]


def counters(trainer: Any) -> list[int]:
    """What tells whether a bookmark belongs with the rest of a checkpoint, which a script or `convert` may change."""
    return [trainer.global_step, trainer.fit_loop.epoch_progress.total.ready]


def has_stopped(callback: Any) -> bool:
    """Whether it is an `EarlyStopping` that has asked to stop."""
    return is_a(callback, "EarlyStopping") and bool(callback.stopped_epoch or callback.stopping_reason_message)


def switches(trainer: Any, *, is_validating: bool = False) -> dict[str, Any]:
    """The settings that hooks change in the course of a fit, and that are in no state dict."""
    module = trainer.lightning_module
    modes = {name: child.training for name, child in module.named_modules()}
    if is_validating:
        modes = trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
    found: dict[str, Any] = {"accumulate_grad_batches/": trainer.accumulate_grad_batches}
    found |= {f"training/{name}": mode for name, mode in modes.items()}
    return found | {f"requires_grad/{name}": each.requires_grad for name, each in module.named_parameters()}


def _may_be_half_done(listener: Any) -> bool:
    """Whether an error in this listener's hook may have left the saved state changed in part."""
    if is_a(listener, "Checkpoint"):
        return False
    return is_a(listener, "LightningModule") or bool(listener.state_dict())


def _savers_state(trainer: Any) -> dict[str, Any]:
    return {saver.state_key: {name: getattr(saver, name) for name in SAVER_ATTRIBUTES} for saver in savers_of(trainer)}


def _ddp_state(trainer: Any, world: World | None) -> dict[str, Any] | None:
    """DDP's buckets, and whether its next forward pass begins by sending rank 0's buffers to the others."""
    wrapper = trainer.strategy.model
    if not isinstance(wrapper, DistributedDataParallel):
        return None
    present = world.members if world else range(trainer.world_size)
    return {
        "buckets": ddp.settle(wrapper, present) if ddp.regrouping(Anatomy(wrapper)) else None,
        "sends_buffers": wrapper.require_forward_param_sync,
    }
