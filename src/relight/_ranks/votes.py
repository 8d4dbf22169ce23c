"""Lets one rank's timer or signal make every rank save at the same step, without any rank waiting for another."""

import time
from typing import NamedTuple

from relight._ranks.world import World

# One server answers every rank. So a large world decides several calls at a time, within these limits.
_LARGE_WORLD = 64  # ranks. Up to this size, every call is decided by itself.
_SECONDS_PER_RANK = 0.004
_MOST_SECONDS = 4.0
_MOST_CALLS = 10  # This bounds the delay if the steps suddenly become slower.


class _Tally(NamedTuple):
    """The whole state of the vote, which the store holds under one key. Both fields count calls to `vote`."""

    decided: int  # The answers up to this call can no longer change. No rank is further than this.
    save_at: int  # The latest call whose answer is, or will be, to save.

    def encode(self) -> bytes:
        return b"%d %d" % (self.decided, self.save_at)

    @staticmethod
    def decode(data: bytes) -> "_Tally":
        decided, save_at = data.split()
        return _Tally(int(decided), int(save_at))


class StepVote:
    """Answers the question "save now?" alike on every rank, though their clocks and signals differ.

    Every rank calls `vote` equally often, and counts its calls. The first rank to reach a call decides the answer, in
    one compare-and-set. A slower rank whose wish comes too late for that call books the first call that no rank has
    decided yet. Only one thread may call `vote`.

    In a large world, the first rank also says no for the next few calls, at which no rank then has to ask the store.

    Args:
        world: The ranks that vote. There must be more than one.
        key: A prefix in the store that is the same on every rank, such as a meeting's key.
        every_call: Whether to decide each call by itself in a world of any size, as `only_now` needs.
    """

    def __init__(self, world: World, key: str, every_call: bool = False) -> None:
        self._world = world
        self._key = f"{key}/vote"
        self._call = 0
        self._last_seen: _Tally | None = None
        self._every_call = every_call
        self._called_at: float | None = None

    def vote(self, wish: bool, only_now: bool = False) -> bool:
        """Returns whether to save at this call. The answer is the same on every rank.

        Args:
            wish: This rank wants a save, now or as soon as possible.
            only_now: This rank wants a save at this very call. That lapses if another rank has already decided it.
        """
        self._call += 1
        span = self._next_span()
        while True:
            wanted = self._wanted_tally(wish, only_now, span)
            if wanted == self._last_seen:
                return wanted.save_at == self._call
            expected = b"" if self._last_seen is None else self._last_seen.encode()
            # The store answers with what it holds afterwards: our tally, or that of a rank that was quicker.
            with self._world.reaching_store():
                found = self._world.store.compare_set(self._key, expected, wanted.encode())
            self._last_seen = _Tally.decode(found)

    def _next_span(self) -> int:
        """Notes the time of this call, and returns how many calls this rank would decide if it were the first here."""
        size = self._world.size
        if self._every_call or size <= _LARGE_WORLD:
            return 1
        previous, self._called_at = self._called_at, time.monotonic()
        if previous is None:
            return 1
        step_seconds = max(self._called_at - previous, 1e-6)
        calls = int(min(size * _SECONDS_PER_RANK, _MOST_SECONDS) / step_seconds)
        return max(1, min(calls, _MOST_CALLS))

    def _wanted_tally(self, wish: bool, only_now: bool, span: int) -> _Tally:
        """Returns the tally that was last seen, with this rank's call and wish entered in it."""
        decided, save_at = self._last_seen or _Tally(0, 0)
        is_first_here = decided < self._call
        wants_save = wish or (only_now and is_first_here)
        save_is_booked = save_at >= self._call
        if wants_save and not save_is_booked:
            save_at = max(self._call, decided + 1)
        if is_first_here:
            decided = self._call + span - 1
        return _Tally(decided, save_at)
