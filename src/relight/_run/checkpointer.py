"""`relight.Checkpointer`: saves a run as it goes, and resumes it."""

import dataclasses
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import torch

from relight import _check
from relight._api import labels
from relight._api.checkpoint import Checkpoint, StorageOptions
from relight._api.saver import Saver, SaveRequest
from relight._api.side_files import Files, side_files_of
from relight._base.errors import Preempted
from relight._check.probe import Probe, probe_for
from relight._data import prepared_loader
from relight._native.committer import Label
from relight._native.stager import SaveSettings
from relight._ranks.world import DEFAULT_TIMEOUT, World
from relight._run import resumer, retention
from relight._run.callers import Callers
from relight._run.memory.node_memory import NodeMemory
from relight._run.memory.option import Memory, check_copies
from relight._run.memory.snapshots import Snapshots
from relight._run.run import Run
from relight._run.saves import Saves
from relight._run.schedule import Rule, Schedule
from relight._run.signals import Signals
from relight._run.trigger import Trigger
from relight._state.components import components_of
from relight._state.renames import Rename
from relight._state.report import Restored
from relight._state.restore_options import RestoreOptions, Transform
from relight._storage import Location, locate

logger = logging.getLogger("relight")


class Checkpointer:
    """Keeps the checkpoints of one run: saves them behind training, prunes them, and resumes from them.

    Use it in a `with`, which handles signals and waits for the last save. With a process group up, every rank
    makes the same calls. `step` always counts finished optimizer updates. A second thread may call it too, as to
    `record` an evaluation. In a forked child it does nothing, and refuses to save.

    Args:
        directory: The run's folder, or a bucket's URL. It has one writer at a time.
        state: A dict, or a dataclass instance, from names to components. It is read afresh at each save.
        every: When `maybe_save` saves: a number of steps, as in 500 or "500 steps"; a duration, as in "10min",
            "01:30:00" or a `timedelta`; the share of the time that saves may cost, as in "3%"; a function of the step;
            or a list of those.
        keep: What to keep: a number, `Last`, `Best`, `Every`, a function of a `Checkpoint`, or a list of those. None
            keeps everything. The newest checkpoint always stays.
        config: The run's settings. They are stored with each checkpoint and compared on resume, but never restored.
        files: Side files to keep in each checkpoint, such as a tokenizer: a folder, or a dict from names to bytes or
            paths. Together they may have 256 MiB. Each save takes them as they are then on rank 0.
        gradients: Whether to save pending gradients, for saves between two updates.
        background: Whether to copy the state and write it behind training. False needs no memory for that copy, but
            training waits for the write.
        overlap: Whether to copy parameters and optimizer state behind the next forward and backward pass. Call
            `wait_snapshot` before changing them outside an optimizer's step.
        incremental: Whether to link files that haven't changed since the last save, and not write them again.
        compress: Whether to compress the files, without loss. Only relight can then open them.
        mirror: A second folder or bucket, to copy each checkpoint to and to resume from.
        each_node: Whether each node has its own folder at `directory`, because the nodes share no disk.
        memory: A `Memory`, to have `maybe_save` also take snapshots in the node's memory, which outlive the process.
        copies: How many nodes hold each byte of what is kept on nodes: the snapshots, and the folders of `each_node`.
        signals: The signals on which to save and raise `Preempted`. Pass `()` to handle none.
        group: The process group, or one-dimensional device mesh, whose ranks take part. The default is all ranks.
        timeout: How many seconds to wait for another rank, its write included.
        collective: False acts on this process alone, even with a process group up.
        on_commit: Called with each durable `Checkpoint` before older ones are pruned, on the thread that wrote it.
        storage_options: Credentials and other settings for a bucket.

    Example:
        state = {"model": model, "optimizer": optimizer}
        with relight.Checkpointer("runs/first", state, every=10, keep=2) as checkpointer:
            for step in range(checkpointer.resume().step + 1, 31):
                train_on(dataset[step])
                checkpointer.maybe_save(step)
    """

    def __init__(
        self,
        directory: Location,
        state: Any,
        *,
        every: Rule | Sequence[Rule] | None = None,
        keep: retention.Keep = None,
        config: Any = None,
        files: Files = None,
        gradients: bool = False,
        background: bool = True,
        overlap: bool = False,
        incremental: bool = False,
        compress: bool = False,
        mirror: Location | None = None,
        each_node: bool = False,
        memory: Memory | None = None,
        copies: int = 1,
        signals: Iterable[int] | None = (signal.SIGTERM, signal.SIGUSR1),
        group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        collective: bool = True,
        on_commit: Callable[[Checkpoint], object] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._components = components_of(state, changing=True)  # It raises now if a resume couldn't update the state.
        if overlap and not background:
            raise ValueError("overlap=True copies in the background, so it can't go with background=False")
        if not (on_commit is None or callable(on_commit)):
            raise TypeError(f"on_commit must be a function, not {on_commit!r}")
        check_copies(copies, memory, each_node)
        self._state = state
        self._gradients = gradients
        self._storage_options = storage_options
        self._config = labels.config_of(config)
        self._encoded_config = labels.encode_config(self._config)
        self._history: list[dict[str, Any]] = []
        self._signals = Signals(signals)
        self._world = World(group, timeout, collective)
        self._files = side_files_of(files, config)
        if self._files and self._world.rank == 0:
            self._files.read()  # It raises now, and not at the first save.
        settings = SaveSettings(snapshot=background, overlap=overlap, incremental=incremental, compress=compress)
        self._saver = Saver(settings)
        self._callers = Callers(self._saver)
        self._trigger = Trigger(Schedule(every), self._signals, self._world, self._saver)

        self._probe: Probe | None = None
        if _check.VARIABLE in os.environ:  # `relight check` runs the script, and keeps away from its real folders.
            self._probe = probe_for(os.fspath(directory), state, self._world)
            directory = self._probe.directory
            mirror = mirror and self._probe.mirror
            storage_options = memory = None

        folder = locate(directory, storage_options)
        in_memory = None if memory is None else NodeMemory(os.fspath(memory.folder), folder)
        self._run = Run(
            folder,
            None if mirror is None else locate(mirror, storage_options),
            retention.policies_of(keep),
            each_node=each_node,
            copies=copies,
            near_places=[in_memory] if in_memory else [],
            links=incremental,
            on_commit=lambda commit: on_commit and on_commit(Checkpoint(commit)),
        )
        snapshots = None
        if memory and in_memory:
            schedule = Schedule(memory.every)
            snapshots = Snapshots(in_memory, schedule, copies, self._run, self._saver, settings, self._world)
        self._saves = Saves(self._saver, self._trigger, snapshots, self._run, self._world)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict for each start of the run, with this one last.

        It has `step`, `time`, `world_size`, `versions`, and the classes of `optimizers`, `schedulers` and `criteria`.
        The first start of a fork has the path of its `parent` too.
        """
        return list(self._history)

    @property
    def stats(self) -> dict[str, float]:
        """What this rank's finished saves have cost, as a flat dict for a logger.

        It has `saves`, and `last_` and `total_` for each of `stall_seconds`, `write_seconds` and `bytes`. With
        `memory`, it has the same for the snapshots, with `memory_` before each name.
        """
        return self._saves.stats()

    def __enter__(self) -> Self:
        self._signals.install()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._callers.in_child:
            self._signals.uninstall()
            return
        try:
            self._close(error)
        finally:
            self._world.leave(error)
            unanswered = self._signals.uninstall()
            if unanswered and not isinstance(error, Preempted):
                if isinstance(error, Exception):  # The signal may end the process before the traceback is shown.
                    logger.error("The run failed while a signal was pending", exc_info=error)
                signal.raise_signal(unanswered)

    def resume(
        self,
        *,
        step: int | None = None,
        strict: bool = True,
        rename: Rename = None,
        transform: Transform = None,
        rng: bool = True,
        device: torch.device | str | None = None,
        hyperparameters: Literal["stored", "live"] = "stored",
        broadcast: bool = False,
        start_from: Location | None = None,
    ) -> Restored:
        """Restores the newest whole checkpoint. It passes over a corrupt one, and warns if the result isn't exact.

        Args:
            step: Rolls back to this step instead. Later checkpoints are set aside from the next save on.
            strict: False loads what fits, casts dtypes, and reports the rest.
            rename: A dict from live path prefixes to stored ones, or a function from a live path to a stored one.
            transform: Functions that change stored tensors on the way, by component, as for `relight.restore`.
            rng: Whether to restore the global random generators.
            device: Where tensors on `meta` become real, and where tensors with no live counterpart go.
            hyperparameters: With "live", optimizers keep their settings, and load only their state.
            broadcast: Whether only rank 0 reads, and streams to the other ranks what they need.
            start_from: A checkpoint of any format to fork from. It is restored if the run has none of its own, and
                `strict`, `rename`, `transform` and `hyperparameters` then apply to it alone.

        Returns:
            A `Restored`. In a new run nothing is changed, its `step` is 0 and its `path` is None.
        """
        self._callers.refuse_in_child("resume")
        self._callers.refuse_in_on_commit("resume")
        options = RestoreOptions(
            strict=strict,
            rename=rename,
            transform=transform,
            rng=rng,
            device=device,
            hyperparameters=hyperparameters,
            resuming=True,
        )
        step = labels.optional_count(step, "step")
        with self._callers.turn():
            return self._resume(resumer.ResumeRequest(step, options, broadcast, start_from, self._storage_options))

    def maybe_save(self, step: int, *, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> bool:
        """Saves if `every` says so or a signal has come, and returns whether it did. Call it last in each step.

        It also takes a snapshot if `memory` says so, which doesn't count as a save. It does nothing while `step` is
        what it last was. `epoch` and `metrics` are as for `save`.
        """
        if type(step) is not int or step < 0:  # This runs at every step, so the usual case skips the call.
            step = labels.count(step, "step")
        if self._callers.in_child:
            return False
        with self._callers.turn():
            self._signals.warn_if_unhandled()
            write_has_ended = self._saver.has_result
            if write_has_ended and self._world.size == 1:
                self._saver.wait()
            previous = self._trigger.advance(step)
            if step != previous:
                if self._probe:
                    self._probe.reached(step, lambda: self._save_durably(step, epoch, metrics))
                wants_snapshot = self._saves.wants_snapshot(step)
                if self._trigger.is_due(previous, step):
                    self.save(step, epoch=epoch, metrics=metrics)
                    return True
                if wants_snapshot:
                    self._saves.take_snapshot(self._request(step, epoch, metrics, None))
                self._saves.prepare(self._components, has_stepped=True)
            # Ranks learn of a failed write at different steps, so raising it must not keep one from a vote or a save.
            if write_has_ended:
                self._saver.wait()
            return False

    def save(
        self,
        step: int,
        *,
        epoch: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        only: Iterable[str] | None = None,
    ) -> None:
        """Saves now. It returns once the state has been copied, and the writing goes on in the background.

        After a signal, it waits until the checkpoint is durable and raises `Preempted`.

        Args:
            step: The number of finished optimizer updates. Saving a step again replaces it, and keeps its metrics.
            epoch: The epoch to go on in, from 0. If the state has exactly one loader, the default is that loader's.
            metrics: Names and numbers, by which `Best` and `best` can rank checkpoints.
            only: The names of some components. That makes a partial checkpoint, which `resume` passes over.
        """
        self._callers.refuse_in_child("save")
        self._callers.refuse_in_on_commit("save")
        with self._callers.turn():
            step = labels.count(step, "step")
            if self._probe and only is None:
                self._probe.reached(step, lambda: self._save_durably(step, epoch, metrics))
            self._save(step, self._request(step, epoch, metrics, only))

    def record(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds `metrics` to the checkpoint of `step`, once that is durable.

        With several ranks, rank 0's numbers are taken. A call from a second thread doesn't wait for the other ranks.
        """
        self._callers.refuse_in_child("record")
        if self._world.size > 1:
            self._callers.refuse_in_on_commit("record")
        step = labels.count(step, "step")
        numbers = labels.metrics_of(metrics)
        with self._callers.turn_between_saves():
            if self._callers.on_second_thread:  # Its meeting would fall between other saves on each rank.
                self._callers.wait_for_save()
                self._run.record_alone(step, numbers)
                return
            with self._world.meet(f"record metrics for step {step}") as meeting:
                self._saver.wait()
                self._run.record(step, numbers, meeting)

    def best(self, metric: str, mode: Literal["min", "max"] = "min") -> Checkpoint | None:
        """The checkpoint with the lowest `metric`, or with `mode="max"` the highest. It is None if none has it."""
        policy = retention.Best(metric, mode)
        if not self._callers.in_child:
            self._callers.wait_for_save()
        return retention.best(self._run.view(self._world.rank), policy)

    def stop_requested(self) -> bool:
        """Whether any rank has had a signal, so that a long evaluation can give way. Every rank has to ask."""
        if self._callers.in_child or self._callers.on_second_thread:
            return self._trigger.has_signal
        with self._callers.turn(), self._world.meet("ask whether to stop") as meeting:
            return bool(self._trigger.agree_on_signal(meeting))

    def wait_snapshot(self) -> None:
        """With `overlap=True`, returns once parameters and optimizer state may be changed again."""
        self._saves.wait_snapshot()

    def wait(self) -> None:
        """Returns once the last save is durable, or raises its error. It doesn't wait for the mirror."""
        if not self._callers.in_child:
            with self._callers.turn_between_saves():
                self._saves.wait()

    def close(self) -> None:
        """Waits for the last save and the mirror, and frees the lock and the memory. Leaving the `with` calls it.

        It deletes the snapshots of `memory`, unless an exception is being handled.
        """
        if not self._callers.in_child:
            self._close(sys.exception())

    def _close(self, error: BaseException | None) -> None:
        self._callers.refuse_in_on_commit("close")
        with self._callers.turn():
            try:
                self._saves.close(is_clean=error is None or isinstance(error, Preempted))
            finally:
                if self._saves.is_idle:
                    self._callers.end_training()

    def _resume(self, request: resumer.ResumeRequest) -> Restored:
        began = time.perf_counter()
        state = components_of(self._state, changing=True)
        self._callers.begin_training()
        with self._world.meet("resume") as meeting:
            self._saves.wait()
            self._saver.rehearse(state)
            resumed = resumer.resume(self._run, state, request, meeting)

        report, source = resumed.report, resumed.source
        self._history = resumer.history_after(resumed, labels.history_entry(state, report.step, self._world.size))
        report.notes.extend(self._saves.go_on_from(resumed, self._history, meeting))
        if self._probe:
            self._probe.resumed(report)
        if source:
            logger.info("Resumed step %d from %s in %.3f s", report.step, report.path, time.perf_counter() - began)
        self._saves.prepare(state, has_stepped=False, meeting=meeting if source else None)
        return resumer.final_report(resumed, self._config, warns=self._world.rank == 0)

    def _request(
        self, step: int, epoch: int | None, metrics: Mapping[str, Any] | None, only: Iterable[str] | None
    ) -> SaveRequest:
        began = time.perf_counter()
        state = components_of(self._state, changing=False)
        prepared_loader.track_all(state)
        label = Label(step=step, epoch=labels.epoch_of(state, epoch), metrics=labels.metrics_of(metrics))
        names = labels.component_names(only, state)
        self._callers.begin_training()
        self._history = self._history or [labels.history_entry(state, 0, self._world.size)]
        label = dataclasses.replace(label, config=self._encoded_config, history=self._history)
        return SaveRequest(
            components=state, label=label, only=names, gradients=self._gradients, files=self._files, began=began
        )

    def _save(self, step: int, request: SaveRequest) -> None:
        self._saves.save(step, request)

    def _save_durably(self, step: int, epoch: int | None, metrics: Mapping[str, Any] | None) -> None:
        self.save(step, epoch=epoch, metrics=metrics)
        self.wait()
