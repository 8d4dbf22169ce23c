"""When to save."""

import datetime
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

Rule = int | float | str | datetime.timedelta | Callable[[int], bool]

_UNITS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_TERM = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"
# As Slurm and `timedelta` print them. Two fields could be hours and minutes or minutes and seconds, so there are three.
_CLOCK = re.compile(r"(?:(\d+)(?:-| days?, ))?(\d+):([0-5]\d):([0-5]\d)")
_SHARE = re.compile(r"\s*(-?(?:\d+(?:\.\d*)?|\.\d+))\s*%\s*")
_STEPS = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d+(?:\.\d*)?(?:e\+?\d{1,2})?)\s*(k?)\s*(?:steps?)?")


def _parse(text: str) -> float | datetime.timedelta:
    """A number of steps, as in "500 steps" or "1e3", or a duration, as in "1h 30m" or "01:30:00"."""
    lowered = text.strip().lower()
    if match := _STEPS.fullmatch(lowered):
        digits, is_thousands = match.groups()
        return round(float(digits.replace(",", "")) * (1000 if is_thousands else 1), 6)
    if match := _CLOCK.fullmatch(lowered):
        days, hours, minutes, seconds = (int(field or 0) for field in match.groups())
        return datetime.timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    terms = re.findall(_TERM, lowered)
    if re.fullmatch(f"(?:{_TERM})+", lowered) and all(unit in _SECONDS for _, unit in terms):
        return datetime.timedelta(seconds=sum(float(amount) * _SECONDS[unit] for amount, unit in terms))
    raise ValueError(
        f'every={text!r} is neither a number of steps, such as "500" or "500 steps", nor a duration, such as "30s", '
        '"10min" or "01:30:00", nor a share of the time, such as "3%".'
    )


class Schedule:
    """The user's `every`, sorted into its four kinds of rule. It never changes.

    Attributes:
        multiples: Saves are due at multiples of these steps.
        functions: Saves are due when one of these returns true for the step.
        seconds: A save is due this long after the last one. It is infinite if no duration was given.
        share: Saves may take this part of the time, which is below 1. It is 0 if no percentage was given.
    """

    def __init__(self, every: Rule | Sequence[Rule] | None) -> None:
        self.multiples: list[int] = []
        self.functions: list[Callable[[int], bool]] = []
        self.seconds = math.inf
        self.share = 0.0
        if isinstance(every, Sequence) and not isinstance(every, str | bytes):
            for rule in every:
                self._add(rule)
        elif every is not None:
            self._add(every)

    @property
    def goes_by_clock(self) -> bool:
        return self.seconds < math.inf or self.share > 0

    def crosses(self, last: int, step: int) -> bool:
        """Whether going from the step `last` to `step` reaches or crosses a multiple."""
        for multiple in self.multiples:  # noqa: SIM110 - this runs at every step, and a generator costs more
            if step // multiple > last // multiple or step % multiple == 0:
                return True
        return False

    def asks(self, step: int) -> bool:
        """Whether one of the user's functions wants a save."""
        return bool(self.functions) and any(function(step) for function in self.functions)

    def _add(self, given: Any) -> None:
        if callable(given):
            self.functions.append(given)
            return
        if isinstance(given, str) and (match := _SHARE.fullmatch(given)):
            if not 0 < float(match[1]) < 100:
                raise ValueError(f"every={given!r} must be more than 0% and less than 100% of the time")
            self.share = max(self.share, float(match[1]) / 100)
            return
        try:
            rule = _parse(given) if isinstance(given, str) else given
        except OverflowError:
            raise ValueError(f"every={given!r} is too long") from None
        if isinstance(rule, datetime.timedelta):
            amount = rule.total_seconds()
            self.seconds = min(self.seconds, amount)
        elif isinstance(rule, numbers.Real) and not isinstance(rule, bool):
            amount = float(rule)
            if not amount.is_integer():
                raise ValueError(f'every={given!r} is no whole number of steps. A duration needs a unit, as in "2h".')
            self.multiples.append(int(amount))
        else:
            raise TypeError(f'every takes a number of steps, a duration such as "10min", or a function; not {given!r}')
        if amount <= 0:
            raise ValueError(f"every must be more than zero, not {given!r}")
