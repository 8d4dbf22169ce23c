"""Finds wrappers that the user didn't pass. A module has no link to what wraps it, but the garbage collector knows."""

import gc
from typing import Any


def of(cls: type) -> list[Any]:
    """Returns the live instances of a class and its subclasses. It scans the whole heap, so keep the answer."""
    classes = [cls]
    for known in classes:
        classes += known.__subclasses__()

    def scan() -> list[Any]:
        return [value for value in gc.get_referrers(*classes) if issubclass(type(value), cls)]

    if not scan():
        return []
    gc.collect()  # A wrapper that was dropped lingers in its own cycles, for longer on one rank than on another.
    return scan()
