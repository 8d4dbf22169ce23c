"""Finds the class for a stored dataclass, named tuple or enum among the live values. None is ever imported."""

import contextlib
import dataclasses
import typing
from collections.abc import Iterable
from typing import Any

from relight._base.tree import Node
from relight._state import loaded_classes, values
from relight._state.component_graph import contents


class LiveClasses:
    """Owns an index of classes by name. It searches the live values only when a name is asked for that it lacks."""

    def __init__(self, live: Iterable[Any]) -> None:
        self._unsearched = list(live)
        self._found: dict[str, list[type]] = {}
        self._loaded: dict[tuple[str, str, str, type], type | None] = {}

    def add(self, value: Any) -> None:
        """Adds a live value to those that may be searched."""
        self._unsearched.append(value)

    def for_node(self, node: Node, live: Any, owner: type | None = None) -> type | None:
        """The class with which to rebuild a node, or None if it needs none or none is known.

        The class of `live` comes first, then a registered class, then one of the node's name from anywhere in the
        live state. In the state of an optimizer of the class `owner`, it may also be one that is merely loaded.
        """
        if node.kind not in values.OF_USER_CLASS or node.kind == "registered":
            return values.registered_class(node)
        if node.kind == "instance":
            if not isinstance(node.state, dict):
                return None
            if type(live).__qualname__ == node.name and loaded_classes.is_plain(type(live)):
                return type(live)
        elif values.kind_of(live) == node.kind:
            return type(live)
        cls = values.registered_class(node)
        if cls is None and node.kind != "instance":
            cls = self._search(node)
        if cls is None and owner is not None:
            key = (node.kind, node.name, str(node.info.get("module")), owner)
            if key not in self._loaded:
                self._loaded[key] = loaded_classes.find(node, owner)
            cls = self._loaded[key]
        return cls

    def _search(self, node: Node) -> type | None:
        """Looks for a node's class among the classes of live values, and those that their annotations mention."""
        while True:
            for cls in self._found.get(node.name, ()):
                if values.is_of_kind(cls, node):
                    return cls
            if not self._unsearched:
                return None
            live = self._unsearched.pop()
            self._index([type(value) for _, value in contents(live, "")])

    def _index(self, classes: list[type]) -> None:
        """Records each class, and every class that the fields of a dataclass or named tuple are annotated with."""
        hints: list[Any] = list(classes)
        while hints:
            hint = hints.pop()
            hints += typing.get_args(hint)
            if not isinstance(hint, type) or hint in self._found.get(hint.__qualname__, ()):
                continue
            self._found.setdefault(hint.__qualname__, []).append(hint)
            if dataclasses.is_dataclass(hint) or issubclass(hint, tuple):
                with contextlib.suppress(NameError, TypeError):  # An annotation may not be resolvable.
                    hints += typing.get_type_hints(hint).values()
