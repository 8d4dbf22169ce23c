"""When to save."""

import datetime
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

Rule = int | str | datetime.timedelta | Callable[[int], bool]

_UNITS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_TERM = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"


def seconds_in(text: str) -> float:
    """The length of a duration such as "10min", "1 h" or "1h 30m"."""
    lowered = text.strip().lower()
    terms = re.findall(_TERM, lowered)
    if not re.fullmatch(f"(?:{_TERM})+", lowered) or any(unit not in _SECONDS for _, unit in terms):
        raise ValueError(
            f'every={text!r} is not a duration such as "30s", "10min" or "1 h". Steps are given as an int.'
        )
    return sum(float(amount) * _SECONDS[unit] for amount, unit in terms)


class Schedule:
    """The user's `every`, sorted into its three kinds of rule. It never changes.

    Attributes:
        multiples: Saves are due at multiples of these steps.
        functions: Saves are due when one of these returns true for the step.
        seconds: A save is due this long after the last one. It is infinite if no duration was given.
    """

    def __init__(self, every: Rule | Sequence[Rule] | None) -> None:
        self.multiples: list[int] = []
        self.functions: list[Callable[[int], bool]] = []
        self.seconds = math.inf
        rules: Sequence[Any] = ()
        if isinstance(every, list | tuple):
            rules = every
        elif every is not None:
            rules = [every]
        for rule in rules:
            if callable(rule):
                self.functions.append(rule)
                continue
            if isinstance(rule, str | datetime.timedelta):
                amount = seconds_in(rule) if isinstance(rule, str) else rule.total_seconds()
                self.seconds = min(self.seconds, amount)
            elif isinstance(rule, numbers.Integral) and not isinstance(rule, bool):
                amount = int(rule)
                self.multiples.append(int(rule))
            else:
                raise TypeError(
                    f'every takes a number of steps, a duration such as "10min", or a function; not {rule!r}'
                )
            if amount <= 0:
                raise ValueError(f"every must be more than zero, not {rule!r}")

    def crosses(self, last: int, step: int) -> bool:
        """Whether going from the step `last` to `step` reaches or crosses a multiple."""
        for multiple in self.multiples:  # noqa: SIM110 - this runs at every step, and a generator costs more
            if step // multiple > last // multiple or step % multiple == 0:
                return True
        return False

    def asks(self, step: int) -> bool:
        """Whether one of the user's functions wants a save."""
        return bool(self.functions) and any(function(step) for function in self.functions)
