"""The deferred steps that a restore plan is made of.

Planning changes nothing in the live state. It returns these functions instead, and they are called only after the
whole checkpoint has been checked and its tensors have been read.
"""

from collections.abc import Callable
from typing import Any

Thunk = Callable[[], Any]  # Returns a restored value.
Action = Callable[[], None]  # Loads restored state into a live object.


def given(value: Any) -> Thunk:
    """A thunk for a value that is known already. Unlike a lambda, it is safe to make in a loop."""
    return lambda: value


def do_nothing() -> None:
    """The action for a live object that stays as it is."""
