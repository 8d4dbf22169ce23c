"""Stored values for a framework that takes them as they come, with no live object to tell their classes."""

import warnings
from typing import Any

from relight._base.errors import CheckpointWarning
from relight._base.text import shorten
from relight._base.tree import Node, Opaque, map_tree, walk
from relight._state import values


def lost_classes(tree: Any, path: str = "") -> dict[str, str]:
    """The name of the class of each value that can't come back as what it was, by path."""
    return {
        where: value.name
        for where, value in walk(tree, path)
        if isinstance(value, Opaque)
        or (isinstance(value, Node) and value.kind in values.OF_USER_CLASS and not values.registered_class(value))
    }


def warn_of_lost_classes(lost: dict[str, str], location: str) -> None:
    if lost:
        listed = shorten(f"{path} (a {name})" for path, name in lost.items())
        warnings.warn(
            f"{location}: these come back as plain data, since no class is imported by name: {listed}. "
            "For a class that relight stored, call relight.register on it first.",
            CheckpointWarning,
            stacklevel=3,
        )


def picklable(tree: Any) -> Any:
    """A named tuple of unknown class would be rebuilt as one that pickle can't find, so it becomes a tuple."""

    def change(value: Any) -> Any:
        is_unknown = isinstance(value, Node) and value.kind == "namedtuple" and not values.registered_class(value)
        return tuple(value.state.values()) if is_unknown else value

    return map_tree(change, tree)
