"""Saves a run as it goes, and resumes it."""

import dataclasses
import logging
import math
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import torch

from relight import _check
from relight._api import labels
from relight._api.adapter_table import ADAPTERS
from relight._api.checkpoint import Checkpoint, StorageOptions
from relight._base.errors import CheckpointWarning, Preempted, RunConflictError
from relight._base.memory import collector_paused
from relight._check.probe import probe_for
from relight._data import prepared_loader
from relight._native.committer import Label
from relight._native.stager import SaveSettings
from relight._ranks.votes import StepVote
from relight._ranks.world import DEFAULT_TIMEOUT, Meeting, World
from relight._run import resumer
from relight._run import retention as keeping
from relight._run.run import Run
from relight._run.saver import Job, Saver
from relight._run.schedule import Rule, Schedule
from relight._run.signals import Signals
from relight._state.components import capture_run, components_of, rehearse
from relight._state.renames import Rename
from relight._state.report import Restored
from relight._state.restore_options import RestoreOptions
from relight._storage import Location, locate

logger = logging.getLogger("relight")


class Checkpointer:
    """Keeps the checkpoints of one run in `directory`. docs/reference.md describes each option.

    With a process group up, every rank makes the same calls. `step` always counts finished optimizer updates.
    """

    def __init__(
        self,
        directory: Location,
        state: Any,
        *,
        every: Rule | Sequence[Rule] | None = None,
        keep: keeping.Keep = None,
        config: Any = None,
        gradients: bool = False,
        background: bool = True,
        overlap: bool = False,
        incremental: bool = False,
        compress: bool = False,
        mirror: Location | None = None,
        each_node: bool = False,
        signals: Iterable[int] | None = (signal.SIGTERM, signal.SIGUSR1),
        group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        collective: bool = True,
        on_commit: Callable[[Checkpoint], object] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        components_of(state, changing=True)
        if overlap and not background:
            raise ValueError("overlap=True copies in the background, so it can't go with background=False")
        if not (on_commit is None or callable(on_commit)):
            raise TypeError(f"on_commit must be a function, not {on_commit!r}")
        self._state, self._gradients = state, gradients
        self._config = labels.config_of(config)
        self._encoded_config = labels.encode_config(self._config)
        self._schedule, self._signals = Schedule(every), Signals(signals)
        self._world = World(group, timeout, collective)
        self._probe = probe_for(os.fspath(directory), state, self._world) if _check.VARIABLE in os.environ else None
        if self._probe:  # under `relight check`, which keeps away from the script's own places
            directory, mirror, storage_options = self._probe.directory, mirror and self._probe.mirror, None
        places = locate(directory, storage_options), None if mirror is None else locate(mirror, storage_options)
        self._run = Run(*places, keeping.policies_of(keep), each_node=each_node, links=incremental)
        settings = SaveSettings(snapshot=background, overlap=overlap, incremental=incremental, compress=compress)
        self._saver = Saver(self._run, settings, on_commit)
        self._history: list[dict[str, Any]] = []
        self._ballot: StepVote | None = None
        self._stop = 0  # the signal that every rank knows of
        self._step, self._deadline = 0, time.monotonic() + self._schedule.seconds

    @property
    def history(self) -> list[dict[str, Any]]:
        """An entry for each start of the run, this one last."""
        return list(self._history)

    @property
    def stats(self) -> dict[str, float]:
        """What this rank's finished saves have cost: `saves`, and `last_` and `total_` for each of the costs."""
        return self._saver.costs.flat()

    def __enter__(self) -> Self:
        self._signals.install()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        finally:
            self._world.leave(error)
            if (pending := self._signals.uninstall()) and not isinstance(error, Preempted):
                if isinstance(error, Exception):  # the signal may end the process before its traceback is shown
                    logger.error("The run failed while a signal was pending", exc_info=error)
                signal.raise_signal(pending)

    def resume(
        self,
        *,
        step: int | None = None,
        strict: bool = True,
        rename: Rename = None,
        rng: bool = True,
        device: torch.device | str | None = None,
        hyperparameters: Literal["stored", "live"] = "stored",
        broadcast: bool = False,
    ) -> Restored:
        """Restores the newest whole checkpoint, or that of `step`. In a new run it changes nothing and gives step 0."""
        self._refuse_in_on_commit("resume")
        began, state = time.perf_counter(), components_of(self._state, changing=True)
        step = None if step is None else labels.count(step, "step")
        options = RestoreOptions(
            strict=strict, rename=rename, rng=rng, device=device, hyperparameters=hyperparameters, resuming=True
        )
        with self._world.meet("resume") as meeting:
            self.wait()
            rehearse(state, ADAPTERS)
            restored, source = resumer.resume(self._run, state, resumer.Choice(step, options, broadcast), meeting)
        self._run.accept()
        self._ballot = StepVote(self._world, meeting.key)
        entry = labels.history_entry(state, restored.step, self._world.size)
        self._history = [*map(dict, source.history if source else ()), entry]
        self._restart(restored.step)
        if self._probe:
            self._probe.resumed(restored)
        if source is None:
            return restored
        self._saver.follow(source, self._world.rank)
        both_have_one = self._config is not None and source.config is not None
        changed = list(labels.config_differences(source.config, self._config)) if both_have_one else []
        restored = dataclasses.replace(restored, notes=restored.notes + changed)
        logger.info("Resumed step %d from %s in %.3f s", restored.step, restored.path, time.perf_counter() - began)
        if (changed or not restored.exact) and self._world.rank == 0:
            summary = "with another config" if restored.exact else "but not exactly"
            warnings.warn(f"Resumed {restored.path}, {summary}: {'; '.join(restored.notes)}", CheckpointWarning, 2)
        return restored

    def maybe_save(self, step: int, *, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> bool:
        """Saves if `every` is due or a signal has come, and returns whether it did. Call it last in a step."""
        if type(step) is not int or step < 0:
            step = labels.count(step, "step")
        has_ended = (pending := self._saver.pending) and pending.done
        if has_ended and self._world.size == 1:
            self.wait()
        last, self._step = self._step, step
        if self._probe and step != last:
            self._probe.reached(step, lambda: self._save_durably(step, epoch, metrics))
        if step == last or not (self._stop or self._schedule.crosses(last, step) or self._vote(step)):
            # Ranks learn of a failed write at different steps, so raising it must not keep one from a vote or a save.
            if has_ended:
                self.wait()
            return False
        self.save(step, epoch=epoch, metrics=metrics)
        return True

    def save(
        self,
        step: int,
        *,
        epoch: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        only: Iterable[str] | None = None,
    ) -> None:
        """Returns once the snapshot is private. `only` names the components of a partial checkpoint."""
        self._refuse_in_on_commit("save")
        began, state = time.perf_counter(), components_of(self._state, changing=False)
        prepared_loader.track_all(state)
        step, epoch, metrics = labels.count(step, "step"), labels.epoch_of(state, epoch), labels.metrics_of(metrics)
        names = _chosen(only, state)
        if self._probe and names is None:
            self._probe.reached(step, lambda: self._save_durably(step, epoch, metrics))
        with collector_paused(), self._world.meet(f"save step {step}") as meeting:
            self.wait()
            if stop := self._agree_on_signal(meeting):
                names = None  # this is the last chance for a whole one
            job = self._stage(state, step, epoch, metrics, names, meeting)
        self._saver.start(job, began)
        if names is None:
            self._restart(step)
        if stop:
            self._preempt(stop, step)

    def record(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds metrics to a saved step."""
        if self._world.size > 1:
            self._refuse_in_on_commit("record")
        step, plain = labels.count(step, "step"), labels.metrics_of(metrics)
        with self._world.meet(f"record metrics for step {step}") as meeting:
            self.wait()
            self._run.claim(meeting)
            plain = meeting.ask_first(lambda: plain)
            self._run.on_leaders(meeting, lambda: self._run.record(step, plain), lambda _: None)

    def best(self, metric: str, mode: Literal["min", "max"] = "min") -> Checkpoint | None:
        """The checkpoint with the lowest or highest `metric`, or None if none has it."""
        policy = keeping.Best(metric, mode)
        self.wait()
        return keeping.best(self._run.scan(self._world.rank), policy)

    def stop_requested(self) -> bool:
        """Whether any rank has had a signal. Every rank has to ask."""
        with self._world.meet("ask whether to stop") as meeting:
            return bool(self._agree_on_signal(meeting))

    def wait_snapshot(self) -> None:
        """With `overlap=True`, returns once parameters and optimizer state may be changed again."""
        self._saver.wait_snapshot()

    def wait(self) -> None:
        """Returns once the last save is durable, or raises its error."""
        self._saver.wait()

    def close(self) -> None:
        """Waits for the last save and the mirror, and gives up the lock and the snapshot's memory."""
        self._refuse_in_on_commit("close")
        try:
            self.wait()
        finally:
            if not self._saver.pending:  # after a second Ctrl-C the write goes on, and needs them
                try:
                    self._run.drain()
                finally:
                    self._saver.release()
                    self._run.release()

    def _stage(
        self,
        state: Mapping[str, Any],
        step: int,
        epoch: int | None,
        metrics: Mapping[str, float],
        only: list[str] | None,
        meeting: Meeting,
    ) -> Job:
        captured = capture_run(state, ADAPTERS, self._world, only, self._gradients, self._saver.memory)
        self._run.claim(meeting)
        name, attempt, inherited = self._run.reserve(meeting, step, partial=only is not None)
        self._history = self._history or [labels.history_entry(state, 0, self._world.size)]
        label = Label(
            attempt=attempt,
            sequence=self._run.sequence,
            step=step,
            epoch=epoch,
            metrics={**inherited, **metrics},
            config=self._encoded_config,
            history=self._history,
            partial=only is not None,
            set_aside=self._run.set_aside,
        )
        return self._saver.stage(captured, label, self._run.folder.child(name), meeting)

    def _save_durably(self, step: int, epoch: int | None, metrics: Mapping[str, Any] | None) -> None:
        self.save(step, epoch=epoch, metrics=metrics)
        self.wait()

    def _refuse_in_on_commit(self, method: str) -> None:
        if self._saver.is_announcing:
            raise RunConflictError(f"on_commit runs inside a save, so it can't call {method}(). Call it from the loop.")

    def _restart(self, step: int) -> None:
        self._step, self._deadline = step, time.monotonic() + self._schedule.seconds

    def _vote(self, step: int) -> bool:
        schedule, world = self._schedule, self._world
        wish = self._signals.pending != 0 or (world.rank == 0 and time.monotonic() >= self._deadline)
        if world.size == 1:
            return wish or schedule.asks(step)
        if not (self._signals.numbers or schedule.functions or schedule.seconds < math.inf):
            return False
        self._ballot = self._ballot or StepVote(world, world.meet("begin to time saves").key)
        return self._ballot.vote(wish, only_now=schedule.asks(step))

    def _agree_on_signal(self, meeting: Meeting) -> int:
        self._stop = meeting.decide(int(self._signals.pending or self._stop), lambda all_: next(filter(None, all_), 0))
        return self._stop

    def _preempt(self, number: int, step: int) -> None:
        self.wait()
        self._stop = self._signals.pending = 0
        with self._world.meet("stop") as meeting:  # a launcher may end the others when the first rank leaves
            self._run.drain()
            meeting.barrier()
        logger.info("Stopping at step %d on %s", step, signal.Signals(number).name)
        raise Preempted(number, step)


def _chosen(only: Iterable[str] | None, state: Mapping[str, Any]) -> list[str] | None:
    if only is None:
        return None
    names = [only] if isinstance(only, str) else list(only)
    if not names or not all(name in state for name in names):
        raise ValueError(f"only= must name some of the components {list(state)}, not {names}")
    return names
