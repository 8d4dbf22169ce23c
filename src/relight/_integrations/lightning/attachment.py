"""What `relight.lightning.attach` puts into a Trainer."""

import functools
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from relight._base.errors import (
    CheckpointWarning,
    CorruptCheckpointError,
    RankError,
    StorageError,
    UnsupportedValueError,
)
from relight._integrations.lightning import bookmarks, hooks, keys, latest, sharded
from relight._integrations.lightning.bookmarks import Bookmarker
from relight._integrations.lightning.check import Check, check_for
from relight._integrations.lightning.overrides import Method, lightning_module, override
from relight._integrations.lightning.reentry import Reentry
from relight._integrations.lightning.store import Store, read
from relight._ranks.world import World
from relight._state.report import Restored
from relight._storage import Location

logger = logging.getLogger("relight")

# How long a rank that saves after an error waits to see whether the others have met the same error.
_SECONDS_FOR_OTHERS_TO_FAIL = 20.0
# A sample of the private names that are used, by which an older or newer Lightning is refused before it trains.
_PRIVATE_NAMES = (
    "_teardown",
    "_checkpoint_connector._parse_ckpt_path",
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_signal_connector._slurm_sigusr_handler_fn",
    "_logger_connector._first_loop_iter",
    "fit_loop._load_combined_loader_states",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop.is_resuming",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.val_loop._module_mode",
    "fit_loop.epoch_loop.val_loop._on_evaluation_end",
)


def require_usable(trainer: Any) -> None:
    """Raises for a trainer that can't be attached, before anything has changed."""
    for name in _PRIVATE_NAMES:
        try:
            functools.reduce(getattr, name.split("."), trainer)
        except AttributeError:
            raise UnsupportedValueError(
                f"attach needs Trainer.{name}, which this version of Lightning lacks. Use Lightning 2.6, "
                "or pass plugins=[relight.lightning.CheckpointIO()], which resumes as Lightning does."
            ) from None
    strategy = type(trainer.strategy)
    for method in (strategy.save_checkpoint, strategy.load_checkpoint):
        if method.__qualname__.partition(".")[0] not in ("Strategy", *sharded.STRATEGIES):
            raise UnsupportedValueError(
                f"{strategy.__name__} has a {method.__name__} of its own, which attach can't take the place of. "
                "Use this strategy without relight."
            )


class _Loaded(NamedTuple):
    """A checkpoint that Lightning has loaded for a fit."""

    path: str
    bookmark: dict[str, Any] | None
    buffers: dict[str, Any]
    reasons: list[str]  # why the loading wasn't exact


class Attachment:
    """Takes over a trainer's saving, its loading and the start of its fit. Only the training thread calls it."""

    def __init__(self, trainer: Any, store: Store) -> None:
        self._trainer = trainer
        self._store = store
        self._bookmarker = Bookmarker(trainer)
        self._check: Check | None = None
        self._fallbacks: Sequence[str] = ()  # What else "last" may mean, if the best candidate is damaged.
        self._loaded: _Loaded | None = None  # It is kept until the fit has gone on from it.
        self._is_beginning_fit = False
        self._is_next_loop_the_fit = False
        self._should_requeue = False

        strategy = trainer.strategy
        if sharded.is_sharded(strategy):
            sharded.keep_shards(strategy)
        override(strategy, "save_checkpoint", self._save)
        override(strategy, "load_checkpoint", self._load)
        override(trainer._checkpoint_connector, "_parse_ckpt_path", self._put_off_last)
        override(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._begin)
        override(trainer, "_run_sanity_check", self._run_sanity_check)
        override(trainer.fit_loop, "run", self._fit)
        override(trainer.fit_loop.epoch_loop, "on_advance_end", self._end_batch)
        override(trainer._signal_connector, "_slurm_sigusr_handler_fn", self._put_off_requeue)
        override(trainer, "_teardown", self._tear_down)
        if store.options.overlap:  # Hooks swap or clip the weights at these points, and often through `.data`.
            for name in ("on_advance_start", "on_advance_end", "on_run_end"):
                override(trainer.fit_loop, name, self._after_snapshot)
            override(trainer.fit_loop.epoch_loop.val_loop, "run", self._after_snapshot)

    def _save(
        self, _original: Method, checkpoint: Mapping[str, Any], filepath: Location, storage_options: Any = None
    ) -> None:
        world = self._store.world(self._trainer.strategy)
        error = self._error_that_others_lack(world)
        if error is None:
            self._save_on(world, checkpoint, filepath, storage_options)
            return
        if world.rank == 0:  # It saves alone, as in Lightning.
            self._save_on(World(collective=False), checkpoint, filepath, storage_options)
        self._store.close()
        # Lightning would now wait at a barrier that the other ranks never reach, and the job would hang.
        raise error

    def _save_on(self, world: World, checkpoint: Mapping[str, Any], filepath: Location, storage_options: Any) -> None:
        strategy = self._trainer.strategy
        # A name may hold a metric that differs between ranks, and Lightning goes by rank 0's.
        with world.meet("name a checkpoint") as meeting:
            path = meeting.ask_first(lambda: os.fspath(filepath))
        is_resumable = "optimizer_states" in checkpoint
        if is_resumable and self._loaded:  # Nothing has been trained since it was loaded.
            bookmark = self._loaded.bookmark
        else:
            bookmark = self._bookmarker.bookmark(path, world) if is_resumable else None
        if bookmark:
            checkpoint = {**checkpoint, keys.BOOKMARK: bookmark}
        self._store.save(checkpoint, path, storage_options, world, strategy)
        if self._store.options.overlap and hooks.has_more_to_do(self._trainer):
            self._store.wait_snapshot()

    def _after_snapshot(self, original: Method) -> Any:
        self._store.wait_snapshot()
        return original()

    def _error_that_others_lack(self, world: World) -> BaseException | None:
        """Returns the error that has led to this save, unless it has brought every rank here."""
        trainer = self._trainer
        error = sys.exc_info()[1]
        if error is None or not trainer.interrupted or sharded.is_sharded(trainer.strategy):
            return None
        try:
            World(timeout=min(world.timeout, _SECONDS_FOR_OTHERS_TO_FAIL), collective=world.size > 1).meet("fail")
        except RankError:
            return error
        return None

    def _put_off_last(self, original: Method, state_fn: Any, ckpt_path: Location | None, **options: Any) -> Any:
        """Leaves "last" as it is, because only later are the ranks connected and the callbacks' folders known."""
        if ckpt_path == "last":
            return ckpt_path
        return original(state_fn, ckpt_path, **options)

    def _begin(self, original: Method, path: Location | None = None, weights_only: bool | None = None) -> None:
        """Lightning calls this once in each `fit`, `validate`, `test` and `predict`, with or without a checkpoint."""
        trainer = self._trainer
        is_fit = trainer.state.fn == "fit"
        if is_fit:
            self._check = check_for(trainer, self._store, has_path=bool(path))
        if is_fit or path:
            self._loaded = None
            self._bookmarker.forget()
        self._store.wait()
        if self._store.mirror:
            self._store.mirror.follow(latest.homes_of(trainer, self._store))
        with self._store.world(trainer.strategy).meet("find a checkpoint") as meeting:
            candidates = meeting.ask_first(lambda: self._candidates(path, is_fit))
        if path == "last" and not candidates:
            home = latest.homes_of(trainer, self._store)[0]
            lightning_module(trainer, "utilities.rank_zero").rank_zero_warn(
                f'ckpt_path="last" is set, but there is no last checkpoint available in {home}, so none is loaded.'
            )
        self._fallbacks = candidates[1:]
        first = candidates[0] if candidates else None
        self._is_beginning_fit = is_fit
        try:
            original(path if path and first == os.fspath(path) else first, weights_only)
        finally:
            self._is_beginning_fit = False
        self._bookmarker.training_data.awaits_resume = bool(self._loaded and self._loaded.bookmark)

    def _candidates(self, path: Location | None, is_fit: bool) -> list[str]:
        """Runs on rank 0. Returns the checkpoints to try, in order."""
        store = self._store
        for home in latest.homes_of(self._trainer, store) if is_fit else ():
            latest.remove_debris(home)
            if store.mirror and path != "last" and not (path and store.mirror.follows(store.locate(path))):
                latest.refuse_another_run(home, store.mirror)
        if path == "last" and self._check:
            return self._check.last_checkpoints()
        if path == "last":
            return latest.last_checkpoints(self._trainer, store)
        return latest.with_twin(os.fspath(path), store) if path else []

    def _load(self, _original: Method, checkpoint_path: Location, weights_only: bool | None = None) -> dict[str, Any]:
        trainer = self._trainer
        fallbacks, self._fallbacks = list(self._fallbacks), ()
        path = checkpoint_path
        while True:
            try:
                checkpoint, reasons = self._read_on_all_ranks(path)
                break
            except CorruptCheckpointError as error:
                if not fallbacks:
                    raise
                path = trainer._checkpoint_connector._ckpt_path = fallbacks.pop(0)
                self._warn(f"{error} Taking {path} instead.")
        bookmark = checkpoint.pop(keys.BOOKMARK, None)
        if self._is_beginning_fit:  # The tuner loads checkpoints too, and goes on in its own way.
            self._loaded = _Loaded(os.fspath(path), bookmark, self._own_buffers(checkpoint), reasons)
        return checkpoint

    def _read_on_all_ranks(self, path: Location) -> tuple[dict[str, Any], list[str]]:
        strategy = self._trainer.strategy
        if sharded.is_sharded(strategy):
            return sharded.load(strategy, self._store, path)
        world = self._store.world(strategy)
        damage = None
        with world.meet("load") as meeting:
            try:
                source, stored = self._store.open(path, world.rank)
                if {} in stored.get("optimizer_states", ()):  # ZeroRedundancyOptimizer's state was gathered on rank 0.
                    stored["optimizer_states"] = self._store.open(path)[1]["optimizer_states"]
                checkpoint = read(source, stored)
            except CorruptCheckpointError as error:
                damage = str(error)
            damage = meeting.decide(damage, lambda reports: next(filter(None, reports), None))
        if damage:
            raise CorruptCheckpointError(damage)
        return checkpoint, []

    def _own_buffers(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        weights = checkpoint.get("state_dict", {})
        return {name: weights[name] for name, _ in self._trainer.lightning_module.named_buffers() if name in weights}

    def _run_sanity_check(self, original: Method) -> None:
        # The unbroken run had no validation at this point, and callbacks may count them.
        if not (self._loaded and self._loaded.bookmark):
            original()
        self._is_next_loop_the_fit = True

    def _fit(self, original: Method) -> None:
        trainer = self._trainer
        if not self._is_next_loop_the_fit:  # The tuner is trying something out.
            self._bookmarker.training_data.awaits_resume = False
            original()
            return
        self._is_next_loop_the_fit = False
        loaded = self._loaded
        self._bookmarker.begin()
        if loaded and trainer.is_global_zero:
            self._bring_mirror_in_line(loaded.path)
        problem = _why_unusable(loaded.bookmark, trainer) if loaded else None
        if loaded is None or problem:
            self._loaded = None
            self._bookmarker.training_data.awaits_resume = False
            self._report(loaded, [problem] if problem else [])
            original()
            return

        assert loaded.bookmark
        reload = functools.partial(trainer._checkpoint_connector.restore, loaded.path)
        world = self._store.world(trainer.strategy)
        reentry = Reentry(trainer, self._bookmarker, loaded.bookmark, loaded.buffers, world, reload)
        place = reentry.choose_place()
        if place is None:
            trainer.fit_loop.epoch_progress.current.completed = trainer.fit_loop.epoch_progress.current.processed
            logger.info("%s is from the end of a fit, whose limits leave nothing to do", loaded.path)
            return
        reasons = reentry.restore(place)
        self._loaded = None
        self._bookmarker.training_data.awaits_resume = False
        self._report(loaded, loaded.reasons + reasons)
        del loaded
        reentry.go_on(place, original)

    def _bring_mirror_in_line(self, resumed_from: str) -> None:
        store = self._store
        if store.mirror is None:
            return
        for home in latest.homes_of(self._trainer, store):
            latest.catch_up(home, store.mirror, resumed_from)
        for saver in latest.savers_of(self._trainer):
            if saver.best_model_path.startswith(str(saver.dirpath)):
                try:
                    store.mirror.bring_back(store.locate(saver.best_model_path))
                except (StorageError, CorruptCheckpointError) as error:
                    self._warn(f"Could not bring back {saver.best_model_path} from the mirror: {error}")

    def _report(self, loaded: _Loaded | None, reasons: list[str]) -> None:
        """Collective. Warns if the resume isn't exact on some rank."""
        trainer = self._trainer
        restored = Restored()
        if loaded:
            with self._store.world(trainer.strategy).meet("report a resume") as meeting:
                reasons = meeting.decide(reasons, lambda by_rank: list(dict.fromkeys(itertools.chain(*by_rank))))
            restored = Restored(
                trainer.global_step, trainer.current_epoch, loaded.path, exact=not reasons, notes=reasons
            )
        if reasons:
            self._warn(f"Resumed {restored.path}, but not exactly: {'; '.join(reasons)}.")
        if self._check:
            self._check.begin(restored)

    def _warn(self, message: str) -> None:
        if self._trainer.is_global_zero:
            warnings.warn(message, CheckpointWarning, stacklevel=2)

    def _end_batch(self, original: Method, fetcher: Any) -> None:
        original(fetcher)
        if self._check:
            self._check.end_batch()
        trainer = self._trainer
        environment = trainer._accelerator_connector.cluster_environment
        may_requeue = getattr(environment, "auto_requeue", False)
        if may_requeue and trainer.strategy.reduce_boolean_decision(self._should_requeue, all=False):
            self._should_requeue = False
            connector = trainer._signal_connector
            type(connector)._slurm_sigusr_handler_fn(connector, environment.requeue_signal, None)

    def _put_off_requeue(self, original: Method, *arguments: Any) -> None:
        """Lightning saves inside this signal handler, which may run in the middle of an update, or of a save."""
        if self._bookmarker.is_fitting:
            self._should_requeue = True
        else:
            original(*arguments)

    def _tear_down(self, original: Method) -> None:
        try:
            self._store.close()
        finally:
            original()
            self._bookmarker.release()
            self._bookmarker.training_data.awaits_resume = False


def _why_unusable(bookmark: Mapping[str, Any] | None, trainer: Any) -> str | None:
    """Returns why the fit has to resume in Lightning's own way, if it has to."""
    if bookmark is None:
        return "it wasn't saved in a fit with attach, so it has neither the generators nor the loaders' places"
    if bookmark["version"] != bookmarks.VERSION:
        return "a newer relight saved it, and this one can't use its generators and its loaders' places"
    if bookmark["counters"] != bookmarks.counters(trainer):
        return "its step or epoch has been changed, so its generators and its loaders' places no longer apply"
    return None
