"""Lets one rank's timer or signal make every rank save at the same step, without any rank waiting for another."""

from typing import NamedTuple

from relight._ranks.world import World


class _Tally(NamedTuple):
    """The whole state of the vote, which the store holds under one key. Both fields count calls to `vote`."""

    decided: int  # The furthest call that any rank has reached. The answers up to this call can no longer change.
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
    reached yet. Only one thread may call `vote`.

    Args:
        world: The ranks that vote. There must be more than one.
        key: A prefix in the store that is the same on every rank, such as a meeting's key.
    """

    def __init__(self, world: World, key: str) -> None:
        self._world = world
        self._key = f"{key}/vote"
        self._call = 0
        self._last_seen: _Tally | None = None

    def vote(self, wish: bool, only_now: bool = False) -> bool:
        """Returns whether to save at this call. The answer is the same on every rank.

        Args:
            wish: This rank wants a save, now or as soon as possible.
            only_now: This rank wants a save at this very call. That lapses if another rank has already decided it.
        """
        self._call += 1
        while True:
            wanted = self._wanted_tally(wish, only_now)
            if wanted == self._last_seen:
                return wanted.save_at == self._call
            expected = b"" if self._last_seen is None else self._last_seen.encode()
            # The store answers with what it holds afterwards: our tally, or that of a rank that was quicker.
            with self._world.reaching_store():
                found = self._world.store.compare_set(self._key, expected, wanted.encode())
            self._last_seen = _Tally.decode(found)

    def _wanted_tally(self, wish: bool, only_now: bool) -> _Tally:
        """Returns the tally that was last seen, with this rank's call and wish entered in it."""
        decided, save_at = self._last_seen or _Tally(0, 0)
        is_first_here = decided < self._call
        wants_save = wish or (only_now and is_first_here)
        save_is_booked = save_at >= self._call
        if wants_save and not save_is_booked:
            save_at = max(self._call, decided + 1)
        return _Tally(max(decided, self._call), save_at)
