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
    def __init__(self, live: Iterable[Any]) -> None:
        self._unsearched = list(live)
        self._found: dict[str, type] = {}

    def add(self, value: Any) -> None:
        self._unsearched.append(value)

    def for_node(self, node: Node, live: Any) -> type | None:
        """The live value's class; or a registered one; or one of that name from elsewhere in the live state."""
        if node.kind not in values.OF_USER_CLASS or node.kind == "registered":
            return values.registered_class(node)
        if values.kind_of(live) == node.kind:
            return type(live)
        cls = values.registered_class(node) or self._named(node.name)
        return cls if cls and values.is_self_describing(cls) else None

    def _named(self, name: str) -> type | None:
        """A class of some live value, or one that their annotations mention."""
        while name not in self._found and self._unsearched:
            self._learn([type(value) for _, value in contents(self._unsearched.pop(), "")])
        return self._found.get(name)

    def _learn(self, hints: list[Any]) -> None:
        while hints:
            hint = hints.pop()
            hints += typing.get_args(hint)
            if isinstance(hint, type) and hint.__qualname__ not in self._found:
                self._found[hint.__qualname__] = hint
                if dataclasses.is_dataclass(hint) or issubclass(hint, tuple):
                    with contextlib.suppress(NameError, TypeError):  # an annotation that can't be resolved
                        hints += typing.get_type_hints(hint).values()
