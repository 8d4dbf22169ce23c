"""Compares how a loader was built with how it is built now. The names of a setup's facts are stored in checkpoints."""

from collections.abc import Mapping
from typing import Any

from relight._base.errors import StateMismatchError

LENGTH = "the dataset's length"
# An older release would overlook batches that are yet to be skipped. This ending of `kind` makes it refuse the state.
_SKIPPING = " that has batches yet to skip"


def with_batches_to_skip(setup: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the setup to store for a loader that has yet to pass over some batches."""
    return {**setup, "kind": setup["kind"] + _SKIPPING}


def length_change(state: Mapping[str, Any], live: Mapping[str, Any]) -> int:
    """Returns by how many samples the stored dataset was longer than that of the `live` setup, or 0 if unknown."""
    was, now = state["setup"].get(LENGTH), live.get(LENGTH)
    if isinstance(was, int) and isinstance(now, int):
        return was - now
    return 0


def require_fit(state: object, live: Mapping[str, Any], *, any_length: bool) -> list[str]:
    """Raises unless the stored place means something in the `live` setup. Returns why a resume isn't exact.

    With `any_length`, the dataset's length is left for a later check.
    """
    if not isinstance(state, Mapping) or not isinstance(state.get("setup"), Mapping):
        raise StateMismatchError(
            "the stored state is that of another tool's loader, whose order can't be reproduced. "
            "Leave the loader out of this restore and call set_epoch() on it."
        )
    differences = _differences(state["setup"], live)
    notes = []
    if LENGTH in differences and length_change(state, live):
        if any_length:
            del differences[LENGTH]
        elif _is_between_epochs(state):
            notes.append(f"{differences.pop(LENGTH)}, so the coming epochs have other samples")
    if differences:
        raise StateMismatchError(
            f"the loader can't find its place: {', '.join(differences.values())}. "
            "Build it as it was, or leave it out of this restore and call set_epoch() on it."
        )
    return notes


def _is_between_epochs(state: Mapping[str, Any]) -> bool:
    """Whether an epoch was over and the next hadn't begun, so that there is no place in the dataset to find."""
    return bool(state["epoch"] > 0 and state["position"] == 0)


def require_length(stored: int, live: Mapping[str, Any]) -> None:
    """Raises unless a dataset that the restore was expected to refill now has the length that it was stored with."""
    if live[LENGTH] != stored:
        raise StateMismatchError(
            f"The loader can't find its place: {LENGTH} was {stored} and is now {live[LENGTH]}. Restore what the "
            "dataset is made of together with the loader, or call set_epoch() to go on with the next epoch."
        )


def _differences(stored: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, str]:
    """Describes each fact in which two setups differ, by its name."""
    stored = {**stored, "kind": str(stored.get("kind")).removesuffix(_SKIPPING)}
    names = list(live)
    if stored["kind"] != live["kind"]:
        # Each kind of loader has facts of its own, so the others can't be compared.
        names = ["kind"]
    return {
        name: f"{name} was {stored.get(name)} and is now {live[name]}"
        for name in names
        if stored.get(name) != live[name]
    }
