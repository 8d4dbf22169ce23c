"""The classes that users have admitted. A checkpoint names a class, and only this table turns a name into one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from relight._base.tree import Node


class Registration(NamedTuple):
    cls: type
    encode: Callable[[Any], Any] | None
    decode: Callable[[Any], Any] | None


_BY_NAME: dict[tuple[str, str], Registration] = {}
_BY_CLASS: dict[type, Registration] = {}


def add(registration: Registration) -> None:
    cls = registration.cls
    _BY_NAME[cls.__module__, cls.__qualname__] = _BY_CLASS[cls] = registration


def for_class(cls: type) -> Registration | None:
    return _BY_CLASS.get(cls)


def for_node(node: Node) -> Registration | None:
    """By module and name; or by name alone if only one has it, since a script's module is `__main__` only at times."""
    if exact := _BY_NAME.get((str(node.info.get("module")), node.name)):
        return exact
    found = [registration for (_, name), registration in _BY_NAME.items() if name == node.name]
    return found[0] if len(found) == 1 else None
