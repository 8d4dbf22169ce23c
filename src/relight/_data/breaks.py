"""Judges whether a loop that was left early has ended its epoch, or has only stopped the run.

A script that stops at its last step and saves expects a longer run to go on in the middle of that pass. One whose
epochs end in a `break`, or with the shortest loader of a `zip`, expects the next epoch. Both look alike at the save, so
the pass counts as over only on evidence. Without any, a resume goes on in the middle and says so.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from relight._base.errors import CheckpointWarning

_ADVICE = "call loader.set_epoch(loader.epoch + 1) before saving"


def notes_on_break(state: Mapping[str, Any]) -> list[str]:
    """Returns what the user should know about a stored place, although it comes back as it was."""
    if not state.get("left"):
        return []
    return [
        f"it was saved after its loop had been left, and goes on after batch {state['position']} of that pass. "
        f"If leaving the loop ends your epoch, {_ADVICE}"
    ]


class BreakRecord:
    """What is known about how a script leaves the loops over one loader.

    Attributes:
        zip_has_ended: Whether another loader has just ended a `zip` that the current pass is in.
    """

    def __init__(self) -> None:
        self.zip_has_ended = False
        # The position at which `iter()` last abandoned a pass.
        self._usual_end: int | None = None
        # The position of a restored pass that had been left, and goes on all the same.
        self._resumed_at: int | None = None

    def ends_epoch(self, position: int) -> bool:
        """Whether a loop that was left at `position` is known to have ended its epoch."""
        return self.zip_has_ended or position == self._usual_end

    def abandon(self, position: int) -> None:
        """Records that the script goes on to a new pass from one that it left at `position`."""
        self._usual_end = position
        self.warn_if_resumed_wrongly(position)

    def warn_if_resumed_wrongly(self, position: int) -> None:
        """Warns if the script left a resumed pass after just as many batches as it had taken before the save."""
        if self._resumed_at is not None and position == 2 * self._resumed_at:
            warnings.warn(
                f"This loader's epochs seem to end after {self._resumed_at} batches. It was saved at such an end, and "
                f"the resume went on with that pass in place of the next, so it was not exact. "
                f"To mend that, {_ADVICE}.",
                CheckpointWarning,
                stacklevel=4,
            )

    def start_epoch(self) -> None:
        self.zip_has_ended = False
        self._resumed_at = None

    def state_dict(self, position: int, *, left: bool) -> dict[str, Any]:
        """Returns the entries to add to the loader's state. There are none for a script that finishes its loops."""
        state: dict[str, Any] = {}
        if left or position == self._resumed_at:
            state["left"] = True
        if self._usual_end is not None:
            state["usual_end"] = self._usual_end
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._usual_end = state.get("usual_end")
        self._resumed_at = state["position"] if state.get("left") else None
        self.zip_has_ended = "ended" in state
