"""Spaces saves out so that they cost training a given share of its time, as `every="3%"` asks."""

import collections
import statistics

_QUIET_STEPS = 50  # The usual length of a step is judged by so many.
_RECENT_SAVES = 5
_MOST_OF_USUAL = 4  # A save is charged at most so many times what recent ones have cost.


class Pace:
    """Lets training run after each save until that save has been paid for. It reads no clock of its own.

    A save costs its stall, and whatever the steps behind it lose while it is written: they share the cores and the
    GIL with the write, and with `overlap` the optimizer may wait for the copy. The first save is due at once.

    Args:
        share: The part of all the time that saves may take, between 0 and 1.
    """

    def __init__(self, share: float, now: float) -> None:
        self._share = share
        self._step_began = now
        self._saved_at = now
        self._due_at = now
        self._stall = 0.0
        self._quiet_steps: collections.deque[float] = collections.deque(maxlen=_QUIET_STEPS)
        self._slowed_steps: list[float] | None = None  # It is a list only while a save is being written.
        self._recent_costs: collections.deque[float] = collections.deque(maxlen=_RECENT_SAVES)

    def note_pause(self, now: float) -> None:
        """Training goes on after something that was neither a step nor a save, such as a resume."""
        self._step_began = now

    def note_save(self, now: float, stall: float) -> None:
        """Training goes on after a save has stalled it for so many seconds."""
        self._stall = stall
        self._step_began = now
        self._saved_at = now
        self._slowed_steps = []

    def note_step(self, now: float, write_seconds: float | None) -> None:
        """A step has ended. `write_seconds` is how long the last save took to write, or None while that goes on."""
        seconds = now - self._step_began
        self._step_began = now
        if self._slowed_steps is None:
            self._quiet_steps.append(seconds)
            return
        self._slowed_steps.append(seconds)
        if write_seconds is not None:
            self._pay_for(self._stall + self._time_lost(self._slowed_steps, write_seconds))
            self._slowed_steps = None

    def is_due(self, now: float) -> bool:
        """No save is due during a write, since training would only wait for that to end."""
        return self._slowed_steps is None and now >= self._due_at

    def _time_lost(self, steps: list[float], write_seconds: float) -> float:
        if not self._quiet_steps:
            return 0.0
        excess = sum(steps) - len(steps) * statistics.median_low(self._quiet_steps)
        return min(max(excess, 0.0), write_seconds)

    def _pay_for(self, cost: float) -> None:
        self._recent_costs.append(cost)
        # One long wait, as for a rank that was evaluating, must not leave the run without a save for hours.
        cost = min(cost, _MOST_OF_USUAL * statistics.median_low(self._recent_costs))
        self._due_at = self._saved_at + cost * (1 - self._share) / self._share
