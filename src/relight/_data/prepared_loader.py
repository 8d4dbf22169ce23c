"""Finds the loaders that `accelerator.prepare` returns, and gives each of them one follower.

A prepared loader doesn't know its place. Its follower is the loader of ours that does: a `Replayed` if the script
wrapped it with `resumable`, and otherwise a `Tracker`. With two followers, each would skip the batches that were used.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from relight._data.loader import Loader
from relight._data.replayed_loader import Replayed
from relight._data.tracker import Tracker
from relight._state.component_graph import contents

# A follower refers to its loader, so the values are weak too, or neither would ever be freed.
_FOLLOWERS: "weakref.WeakKeyDictionary[object, weakref.ref[Loader]]" = weakref.WeakKeyDictionary()


def is_prepared(value: object) -> bool:
    """Whether `value` is one of Accelerate's loaders. It goes by names, so that Accelerate needn't be imported."""
    # `type` sees through their `__class__`, which claims to be torch's.
    return any(
        base.__name__ == "DataLoaderAdapter" and base.__module__.startswith("accelerate.")
        for base in type(value).__mro__
    )


def track(loader: object) -> Loader:
    """Returns what knows a loader's place. A prepared one with no follower gets a `Tracker`, and so a new class."""
    if isinstance(loader, Loader):
        return loader
    return _ensure_follower(loader, Tracker)


def wrap(loader: object) -> Loader:
    """Returns what `resumable` gives for a prepared loader: its follower, which is a `Replayed` if it had none."""
    return _ensure_follower(loader, Replayed)


def track_all(state: Mapping[str, Any]) -> None:
    """Puts a `Tracker` into each prepared loader of `state` that has no follower yet. This changes its class."""
    for value in _values_in(state):
        if is_prepared(value):
            track(value)


def loaders_in(state: Mapping[str, Any]) -> list[Loader]:
    """Returns the loaders of `state` that know their place. It changes nothing, so an untracked one is left out."""
    loaders = []
    for value in _values_in(state):
        if isinstance(value, Loader):
            loaders.append(value)
        elif is_prepared(value):
            follower = _follower_of(value)
            if follower is not None:
                loaders.append(follower)
    return loaders


def _values_in(state: Mapping[str, Any]) -> Iterator[object]:
    for name, component in state.items():
        for _, value in contents(component, name):
            yield value


def _follower_of(loader: object) -> Loader | None:
    reference = _FOLLOWERS.get(loader)
    if reference is None:
        return None
    return reference()


def _ensure_follower(loader: object, make: Callable[[Any], Loader]) -> Loader:
    follower = _follower_of(loader)
    if follower is None:
        follower = make(loader)
        _FOLLOWERS[loader] = weakref.ref(follower)
    return follower
