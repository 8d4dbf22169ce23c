"""Maps paths in the live state, such as `model/head.weight`, to paths in a checkpoint.

In a path, "/" separates a component from its keys, and a container from its entries. "." separates the parts of a
module's key.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

Rename = Mapping[str, str] | Callable[[str], str | None] | None

_SEPARATORS = "/."


def check_rename(rename: object) -> None:
    """Raises `TypeError` unless this is a valid `rename=` argument."""
    if isinstance(rename, Mapping):
        is_valid = all(isinstance(prefix, str) and prefix for pair in rename.items() for prefix in pair)
    else:
        is_valid = rename is None or callable(rename)
    if not is_valid:
        raise TypeError("rename must be a function, or a dict from live path prefixes to stored ones")


class Renames:
    """Applies the user's `rename=` argument. Every method takes a live path."""

    def __init__(self, rename: Rename) -> None:
        self._rename = rename
        self._followed: dict[str, str] = {}
        self._prefixes: list[tuple[str, str]] = []  # Each live prefix with its stored one, the longest first.
        if isinstance(rename, Mapping):
            self._prefixes = [(live, rename[live]) for live in sorted(rename, key=len, reverse=True)]

    def follow(self, path: str, stored_path: str) -> None:
        """Adds a rule for one parameter that a module's own load hook renames, so that its optimizer state follows."""
        self._followed[path] = stored_path

    def stored_path(self, path: str) -> str:
        """The path in the checkpoint, which is `path` itself if no rule applies to it."""
        if path in self._followed:
            return self._followed[path]
        if callable(self._rename):
            return _renamed_by_function(path, self._rename)
        for live_prefix, stored_prefix in self._prefixes:
            if _has_prefix(path, live_prefix):
                return _replace_prefix(path, live_prefix, stored_prefix)
        return path

    def component(self, path: str) -> str:
        """The path of the stored component, or entry of one, that holds the children of `path`."""
        component, _, _ = self._children_prefix(path).rpartition("/")
        return component

    def key_prefix(self, path: str) -> str:
        """What the stored keys of the module at `path` begin with.

        It is empty unless the live module is a part of a stored one, as with `{"net": "model/backbone."}`.
        """
        _, _, prefix = self._children_prefix(path).rpartition("/")
        return prefix

    def module_key(self, path: str, key: str) -> str | None:
        """The stored key for a key of the module at `path`, or None if it has moved to another component."""
        if self._rename is None:
            return key
        live = f"{path}/{key}"
        stored = self.stored_path(live)
        if stored == live:
            stored = self._children_prefix(path) + key
        component = self.component(path) + "/"
        if not stored.startswith(component):
            return None
        return stored.removeprefix(component)

    def moved_entries(self, path: str, keys: Iterable[Any]) -> dict[Any, str]:
        """The stored paths of those entries of the live dict at `path` that aren't stored under their own keys."""
        if self._rename is None:
            return {}
        component = self.component(path)
        moved = {}
        for key in keys:
            can_be_renamed = type(key) is str and key[-1:].isalnum()
            if can_be_renamed:
                stored = self.component(f"{path}/{key}")
                if stored != f"{component}/{key}":
                    moved[key] = stored
        return moved

    def _children_prefix(self, path: str) -> str:
        """What the stored paths of the children of `path` begin with. It ends in a separator."""
        prefix = self.stored_path(path + "/")
        if prefix == path + "/":  # A function may know only the bare name.
            prefix = self.stored_path(path)
        if prefix[-1] in _SEPARATORS:
            return prefix
        return prefix + "/"


def _renamed_by_function(path: str, rename: Callable[[str], str | None]) -> str:
    stored = rename(path) or path
    component, slash, rest = path.partition("/")
    if stored != path or not slash:
        return stored
    # The function may know only the bare name of the component.
    return _join(rename(component) or component, slash, rest)


def _has_prefix(path: str, prefix: str) -> bool:
    """A prefix has to end where a part of the path does, so "net" is no prefix of "net2"."""
    if not path.startswith(prefix):
        return False
    rest = path.removeprefix(prefix)
    return not rest or rest[0] in _SEPARATORS or prefix[-1] in _SEPARATORS


def _replace_prefix(path: str, live_prefix: str, stored_prefix: str) -> str:
    rest = path.removeprefix(live_prefix)
    if live_prefix[-1] in _SEPARATORS:
        separator = live_prefix[-1]
    else:
        separator = rest[:1]
        rest = rest[1:]
    is_submodule_stored_as_component = "/" in live_prefix and "/" not in stored_prefix
    if separator and is_submodule_stored_as_component:
        separator = "/"
    return _join(stored_prefix, separator, rest)


def _join(prefix: str, separator: str, rest: str) -> str:
    if prefix[-1] in _SEPARATORS:
        return prefix + rest
    return prefix + separator + rest
