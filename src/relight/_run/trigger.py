"""Decides at each step, alike on every rank, whether a save is due or the job has been asked to stop."""

import time

from relight._api.saver import Saver
from relight._ranks.votes import StepVote
from relight._ranks.world import Meeting, World
from relight._run.pace import Pace
from relight._run.schedule import Schedule
from relight._run.signals import Signals


class Trigger:
    """Owns the last step, the timer, and the signal that the ranks have agreed on. The training thread calls it.

    Rules that go by the clock go by rank 0's, and by what the saves have cost rank 0.

    Args:
        saver: The one that makes the saves, and knows what they cost.
        name: Keeps its votes apart from those of another trigger of the same world.
    """

    def __init__(self, schedule: Schedule, signals: Signals, world: World, saver: Saver, name: str = "saves") -> None:
        self._schedule = schedule
        self._signals = signals
        self._world = world
        self._saver = saver
        self._name = name
        self._pace = Pace(schedule.share, time.monotonic()) if schedule.share else None
        self._is_owed = False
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
        """Counts steps and time from here, after a resume. None is for a new run."""
        self._step = step or 0
        self._knows_step = step is not None
        self._is_owed = False
        self._deadline = time.monotonic() + self._schedule.seconds
        if self._pace:
            self._pace.note_pause(time.monotonic())

    def note_save(self, step: int, began: float) -> None:
        """Counts steps and time from here, after the stall of a whole save. `began` is by `time.perf_counter`."""
        self.restart(step)
        if self._pace:
            self._pace.note_save(time.monotonic(), time.perf_counter() - began)

    def note_backlog(self, saved_step: int, seconds: float) -> None:
        """The run has resumed from a snapshot that was taken `seconds` after the last save, which was of `saved_step`.

        A save that fell due in between is made up for. Otherwise a job that keeps crashing would never make one.
        """
        self._deadline -= max(seconds, 0.0)
        self._is_owed = any(self._step // multiple > saved_step // multiple for multiple in self._schedule.multiples)

    def bring_forward(self) -> None:
        """Makes a save due at the next step, unless the schedule leaves all saves to the script."""
        schedule = self._schedule
        self._is_owed = bool(schedule.multiples or schedule.functions or schedule.goes_by_clock)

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
        if self._agreed_signal or self._is_owed or schedule.crosses(previous, step):
            return True
        is_time = self._world.rank == 0 and self._is_time()
        wish = is_time or self._signals.pending != 0
        if self._world.size == 1:
            return wish or schedule.asks(step)

        can_ranks_differ = self._signals.numbers or schedule.functions or schedule.goes_by_clock
        if not can_ranks_differ:
            return False
        if self._vote is None:
            self._vote = self._new_vote(self._world.meet(f"begin to time {self._name}"))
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

    def _is_time(self) -> bool:
        """Called once at the end of each step."""
        now = time.monotonic()
        if self._pace:
            self._pace.note_step(now, None if self._saver.is_writing else self._saver.costs.last.write_seconds)
            if self._pace.is_due(now):
                return True
        return now >= self._deadline

    def _new_vote(self, meeting: Meeting) -> StepVote:
        return StepVote(self._world, f"{meeting.key}/{self._name}", every_call=bool(self._schedule.functions))
