"""Finds the class for a stored dataclass, named tuple or enum among the live values. None is ever imported."""

import contextlib
import dataclasses
import typing
from collections.abc import Iterable
from typing import Any

from relight._base.tree import Node
from relight._state import values
from relight._state.component_graph import contents


class LiveClasses:
    """Owns an index of classes by name. It searches the live values only when a name is asked for that it lacks."""

    def __init__(self, live: Iterable[Any]) -> None:
        self._unsearched = list(live)
        self._found: dict[str, type] = {}

    def add(self, value: Any) -> None:
        """Adds a live value to those that may be searched."""
        self._unsearched.append(value)

    def for_node(self, node: Node, live: Any) -> type | None:
        """The class with which to rebuild a node, or None if it needs none or none is known.

        The class of `live` comes first, then a registered class, then one of the node's name from anywhere in the
        live state.
        """
        if node.kind not in values.OF_USER_CLASS or node.kind == "registered":
            return values.registered_class(node)
        if values.kind_of(live) == node.kind:
            return type(live)
        cls = values.registered_class(node) or self._search(node.name)
        if cls and values.is_self_describing(cls):
            return cls
        return None

    def _search(self, name: str) -> type | None:
        """Looks for a class of this name among the classes of live values, and those that their annotations mention."""
        while name not in self._found and self._unsearched:
            live = self._unsearched.pop()
            self._index([type(value) for _, value in contents(live, "")])
        return self._found.get(name)

    def _index(self, classes: list[type]) -> None:
        """Records each class, and every class that the fields of a dataclass or named tuple are annotated with."""
        hints: list[Any] = list(classes)
        while hints:
            hint = hints.pop()
            hints += typing.get_args(hint)
            if not isinstance(hint, type) or hint.__qualname__ in self._found:
                continue
            self._found[hint.__qualname__] = hint
            if dataclasses.is_dataclass(hint) or issubclass(hint, tuple):
                with contextlib.suppress(NameError, TypeError):  # An annotation may not be resolvable.
                    hints += typing.get_type_hints(hint).values()
