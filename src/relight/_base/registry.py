"""The classes that users have admitted with `relight.register`.

A checkpoint names a class, and only this table turns a name into one. Nothing is ever imported by a stored name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from relight._base.tree import Node


class Registration(NamedTuple):
    """An admitted class, with the user's functions from an instance to storable data and back, if any were given."""

    cls: type
    encode: Callable[[Any], Any] | None
    decode: Callable[[Any], Any] | None


_BY_NAME: dict[tuple[str, str], Registration] = {}  # The key is the class's module and qualified name.
_BY_CLASS: dict[type, Registration] = {}


def add(registration: Registration) -> None:
    cls = registration.cls
    _BY_NAME[cls.__module__, cls.__qualname__] = registration
    _BY_CLASS[cls] = registration


def for_class(cls: type) -> Registration | None:
    return _BY_CLASS.get(cls)


def for_node(node: Node) -> Registration | None:
    """Returns the registration of the class that a stored node names, or None.

    If the module doesn't match, the name alone is enough, provided that only one class has it. That is because a
    script's classes are in `__main__` when it is run, and in another module when it is imported.
    """
    module = str(node.info.get("module"))
    exact = _BY_NAME.get((module, node.name))
    if exact:
        return exact
    namesakes = [registration for (_, name), registration in _BY_NAME.items() if name == node.name]
    return namesakes[0] if len(namesakes) == 1 else None
