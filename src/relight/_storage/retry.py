"""Trying again, with back-off."""

import contextlib
import random
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from relight._base.errors import StorageError

P = ParamSpec("P")
T = TypeVar("T")

# The global generator is part of a run's state, so a retry must not draw from it.
_JITTER = random.SystemRandom()
_FIRST_PAUSE = 0.02  # Seconds. Each pause is about twice as long as the last.
_MOST_DOUBLINGS = 10
_MOST_RESTARTS = 2


class RenewedCredentialsError(StorageError):
    """An upload was refused, perhaps because its credentials expired on the way. New ones will be used from now on.

    The store has dropped the parts that it had, so only the caller, who has the bytes, can try again.
    """


def again_if_renewed(write: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `write`, and calls it again if credentials expired under it. It has to start its files afresh."""
    for _ in range(_MOST_RESTARTS):
        with contextlib.suppress(RenewedCredentialsError):
            return write(*args, **kwargs)
    return write(*args, **kwargs)


class Backoff:
    """The pauses between the attempts at one operation. Make it at the first failure."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self.pauses = 0

    def pause(self, patience: float) -> bool:
        """Sleeps before the next attempt. Returns False instead if `patience` seconds have passed."""
        left = self._start + patience - time.monotonic()
        if left <= 0:
            return False
        doubled = _FIRST_PAUSE * 2 ** min(self.pauses, _MOST_DOUBLINGS)
        longest = min(doubled, patience / 8)
        time.sleep(min(left, _JITTER.uniform(longest / 2, longest)))
        self.pauses += 1
        return True
