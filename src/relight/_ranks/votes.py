"""Lets one rank's timer or signal stop every rank at the same step, without any rank waiting for another."""

from typing import NamedTuple

from relight._ranks.world import World


class _Tally(NamedTuple):
    decided: int  # the last call that some rank has passed
    save_at: int  # the call at which every rank saves

    def __bytes__(self) -> bytes:
        return b"%d %d" % self


class StepVote:
    """Ranks number their calls to `vote`. The first to reach a call decides it, in one compare-and-set.

    A wish that comes too late for its call goes to the first call that no rank has reached.
    """

    def __init__(self, world: World, key: str) -> None:
        self._world, self._key = world, f"{key}/ballot"
        self._call = 0
        self._seen: _Tally | None = None

    def vote(self, wish: bool, only_now: bool = False) -> bool:
        """Whether to save, the same on every rank. `only_now` is a wish that lapses if another rank was here first."""
        self._call += 1
        while True:
            decided, save_at = self._seen or (0, 0)
            if (wish or (only_now and decided < self._call)) and save_at < self._call:
                save_at = max(self._call, decided + 1)
            wanted = _Tally(max(decided, self._call), save_at)
            if wanted == self._seen:
                return save_at == self._call
            with self._world.reaching_store():
                found = self._world.store.compare_set(self._key, bytes(self._seen or b""), bytes(wanted))
            self._seen = _Tally(*map(int, found.split()))
