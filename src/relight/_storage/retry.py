"""Trying again, with back-off."""

import random
import time

_JITTER = random.SystemRandom()  # the global generator is part of a run's state


class Backoff:
    """The pauses between the attempts at one operation. Make it at the first failure."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self.pauses = 0

    def pause(self, patience: float) -> bool:
        """Sleeps before the next attempt. False, at once, if `patience` seconds have passed."""
        left = self._start + patience - time.monotonic()
        if left <= 0:
            return False
        longest = min(0.02 * 2 ** min(self.pauses, 10), patience / 8)
        time.sleep(min(left, _JITTER.uniform(longest / 2, longest)))
        self.pauses += 1
        return True
