"""The saves of a `Checkpointer`, durable and in memory, from one start of the run to the end of the job."""

import dataclasses
import logging
import signal
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from relight._api.saver import Saver, SaveRequest
from relight._base.errors import CheckpointError, CheckpointWarning, Preempted
from relight._ranks.world import Meeting, World
from relight._run.memory.snapshots import Snapshots
from relight._run.resumer import Resumed
from relight._run.run import Run
from relight._run.trigger import Trigger

logger = logging.getLogger("relight")


class Saves:
    """Sends each save to the durable `Saver`, to the `Snapshots` or to both, and stops the job after a signal.

    The training thread calls it. Any thread may call `stats` and `wait_snapshot`.

    Args:
        saver: That of the durable checkpoints. `trigger` is theirs too.
        snapshots: None without `memory=`.
    """

    def __init__(self, saver: Saver, trigger: Trigger, snapshots: Snapshots | None, run: Run, world: World) -> None:
        self._saver = saver
        self._trigger = trigger
        self._snapshots = snapshots
        self._run = run
        self._world = world

    def stats(self) -> dict[str, float]:
        figures = self._saver.costs.flat()
        if self._snapshots:
            figures |= {f"memory_{name}": value for name, value in self._snapshots.saver.costs.flat().items()}
        return figures

    def prepare(self, components: Mapping[str, Any], has_stepped: bool, meeting: Meeting | None = None) -> None:
        """Makes the durable saves' own arena ready, unless they are written from the snapshots."""
        if self._snapshots is None:
            self._saver.prepare(components, self._world.size, has_stepped, meeting)

    def go_on_from(self, resumed: Resumed, history: Sequence[Mapping[str, Any]], meeting: Meeting) -> list[str]:
        """Collective. Counts steps and time from a resume. Returns notes for its report."""
        report, source, is_fork, lacks_copies = resumed
        step = report.step if source else None
        self._trigger.begin_votes(meeting)
        self._trigger.restart(step)
        is_own = source is not None and not is_fork
        saved_step, age = report.step, 0.0
        if self._snapshots:
            # The history of a fork begins with that of its parent.
            first_start = next((start for start in reversed(history) if "parent" in start), history[0])
            saved_step, age = self._snapshots.resumed(step, first_start, meeting)
        if is_own and saved_step < report.step:
            self._trigger.note_backlog(saved_step, age)
        elif source and is_own:
            self._saver.link_to(source, self._world.rank)
        if lacks_copies:  # Until the next save, the loss of one more node could be the loss of the whole run.
            self._trigger.bring_forward()
        return self._snapshots.notes() if self._snapshots else []

    def wants_snapshot(self, step: int) -> bool:
        """Every rank has to ask at every new step."""
        return self._snapshots is not None and self._snapshots.is_due(step)

    def take_snapshot(self, request: SaveRequest) -> None:
        assert self._snapshots
        self._snapshots.take(request)

    def save(self, step: int, request: SaveRequest) -> None:
        """Collective. Makes a durable checkpoint. After a signal it waits for that, and raises `Preempted`."""
        with self._world.meet(f"save step {step}") as meeting:  # The `Saver` goes on with this meeting afterwards.
            self._saver.wait()
            stop_signal = self._trigger.agree_on_signal(meeting)
        only = None if stop_signal else request.only  # After a signal, this is the last chance for a whole checkpoint.
        label = dataclasses.replace(request.label, partial=only is not None)
        request = dataclasses.replace(request, label=label, only=only)
        if self._snapshots and only is None:
            self._snapshots.save_durably(request, meeting)
        else:
            self._saver.save(request, self._run, meeting)
        if only is None:
            self._trigger.note_save(step, request.began)
        if stop_signal:
            self._preempt(stop_signal, step)

    def wait_snapshot(self) -> None:
        self._saver.wait_snapshot()
        if self._snapshots:
            self._snapshots.saver.wait_snapshot()

    def wait(self) -> None:
        """Returns once the last save is durable and the last snapshot has been committed, or raises their error."""
        try:
            self._saver.wait()
        except Exception:
            if self._snapshots:  # It may have failed for the same reason, which is told only once.
                self._snapshots.forget_failure()
            raise
        if self._snapshots and not self._saver.is_inside_save:
            self._snapshots.wait()

    def close(self, is_clean: bool) -> None:
        """Waits, and gives up the locks and the memory. A clean end deletes the snapshots, unless the waiting fails."""
        frees = False
        try:
            self.wait()
            frees = is_clean
        finally:
            # After a second Ctrl-C the write goes on, and needs the lock and the snapshot.
            if self.is_idle:
                self._release(frees)

    @property
    def is_idle(self) -> bool:
        return self._saver.is_idle and (self._snapshots is None or self._snapshots.saver.is_idle)

    def _release(self, frees: bool) -> None:
        try:
            self._run.drain()
        finally:
            self._saver.release()
            try:
                if self._snapshots:
                    self._snapshots.close(frees)
            finally:
                self._run.release()

    def _preempt(self, number: int, step: int) -> None:
        self._saver.wait()
        self._trigger.forget_signal()
        with self._world.meet("stop") as meeting:
            try:
                self._run.drain()
            except CheckpointError as error:  # The job must still leave with the code that has it requeued.
                warnings.warn(f"Stopping at step {step}, which is saved. {error}", CheckpointWarning, stacklevel=1)
            meeting.barrier()  # A launcher may end the other ranks as soon as the first one leaves.
        logger.info("Stopping at step %d on %s", step, signal.Signals(number).name)
        raise Preempted(number, step)
