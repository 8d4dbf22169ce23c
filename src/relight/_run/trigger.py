"""Decides at each step, alike on every rank, whether a save is due or the job has been asked to stop."""

import math
import time

from relight._ranks.votes import StepVote
from relight._ranks.world import Meeting, World
from relight._run.schedule import Schedule
from relight._run.signals import Signals


class Trigger:
    """Owns the last step, the timer, and the signal that the ranks have agreed on. The training thread calls it."""

    def __init__(self, schedule: Schedule, signals: Signals, world: World) -> None:
        self._schedule = schedule
        self._signals = signals
        self._world = world
        self._vote: StepVote | None = None
        self._agreed_signal = 0
        self._step = 0
        self._knows_step = False
        self._deadline = time.monotonic() + schedule.seconds

    @property
    def has_signal(self) -> bool:
        """Whether this rank knows of a signal. Any thread may ask."""
        return bool(self._signals.pending or self._agreed_signal)

    def restart(self, step: int | None) -> None:
        """Counts steps and time from here, after a save or a resume. None is for a new run."""
        self._step = step or 0
        self._knows_step = step is not None
        self._deadline = time.monotonic() + self._schedule.seconds

    def begin_votes(self, meeting: Meeting) -> None:
        """Starts a new series of votes, under a key that only the ranks of `meeting` know."""
        self._vote = self._new_vote(meeting)

    def advance(self, step: int) -> int:
        """Moves on to `step`, and returns the step before."""
        # The script of a new run may have restored another's checkpoint by hand, and have crossed no multiple itself.
        previous = self._step if self._knows_step else max(step - 1, 0)
        self._step = step
        self._knows_step = True
        return previous

    def is_due(self, previous: int, step: int) -> bool:
        """Whether to save at a new `step`. Every rank has to ask at every step, but none waits for another."""
        schedule = self._schedule
        if self._agreed_signal or schedule.crosses(previous, step):
            return True
        is_time = self._world.rank == 0 and time.monotonic() >= self._deadline
        wish = is_time or self._signals.pending != 0
        if self._world.size == 1:
            return wish or schedule.asks(step)

        can_ranks_differ = self._signals.numbers or schedule.functions or schedule.seconds < math.inf
        if not can_ranks_differ:
            return False
        if self._vote is None:
            self._vote = self._new_vote(self._world.meet("begin to time saves"))
        return self._vote.vote(wish, only_now=schedule.asks(step))

    def agree_on_signal(self, meeting: Meeting) -> int:
        """Collective. The number of a signal that some rank has had, or 0."""
        own = int(self._signals.pending or self._agreed_signal)
        self._agreed_signal = meeting.decide(own, lambda numbers: next(filter(None, numbers), 0))
        return self._agreed_signal

    def forget_signal(self) -> None:
        """The signal has been answered with a save."""
        self._agreed_signal = 0
        self._signals.clear()

    def _new_vote(self, meeting: Meeting) -> StepVote:
        return StepVote(self._world, meeting.key, every_call=bool(self._schedule.functions))
