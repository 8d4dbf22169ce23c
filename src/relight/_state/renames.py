"""Maps paths in the live state, such as `model/head.weight`, to paths in a checkpoint."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

Rename = Mapping[str, str] | Callable[[str], str | None] | None


class Names:
    def __init__(self, rename: Rename) -> None:
        self._rename = rename
        pairs = rename.items() if isinstance(rename, Mapping) else ()
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)) or not all(
            isinstance(part, str) and part for pair in pairs for part in pair
        ):
            raise TypeError("rename must be a function, or a dict from live path prefixes to stored ones")
        self._pairs = sorted(pairs, key=lambda pair: -len(pair[0]))

    def stored(self, path: str) -> str:
        if callable(self._rename):
            name, slash, rest = path.partition("/")
            stored = self._rename(path) or path
            # A function may know only the bare name of a component.
            return _joined(self._rename(name) or name, slash, rest) if stored == path and slash else stored
        for live, stored in self._pairs:
            rest = path[len(live) :]
            # A prefix ends where a part of the path does: "net" isn't a prefix of "net2".
            if path.startswith(live) and (not rest or rest[0] in "/." or live[-1] in "/."):
                mark, rest = (live[-1], rest) if live[-1] in "/." else (rest[:1], rest[1:])
                is_now_whole = mark and "/" in live and "/" not in stored  # a submodule, stored as a component
                return _joined(stored, "/" if is_now_whole else mark, rest)
        return path

    def home(self, path: str) -> str:
        """Where a component's children are: a stored path that ends in "/", or in a prefix of keys."""
        home = self.stored(path + "/")
        if home == path + "/":  # a function may know only the bare name
            home = self.stored(path)
        return home if home[-1] in "/." else home + "/"

    def component(self, path: str) -> str:
        return self.home(path).rpartition("/")[0]

    def moved(self, path: str, keys: Iterable[Any]) -> dict[Any, str]:
        """Where to find those entries of a live dict that aren't stored under their own keys."""
        if self._rename is None:
            return {}
        home = self.component(path)
        places = {key: self.component(f"{path}/{key}") for key in keys if type(key) is str and key[-1:].isalnum()}
        return {key: place for key, place in places.items() if place != f"{home}/{key}"}

    def key_prefix(self, path: str) -> str:
        """Not empty when a live module is a part of a stored one, as with `{"net": "model/backbone."}`."""
        return self.home(path).rpartition("/")[2]

    def key(self, path: str, key: str) -> str | None:
        """A module's key in the stored component. None if it has moved to another one."""
        if self._rename is None:
            return key
        live, home = f"{path}/{key}", self.home(path)
        stored = self.stored(live)
        if stored == live:
            stored = home + key
        component = home.rpartition("/")[0] + "/"
        return stored[len(component) :] if stored.startswith(component) else None


def _joined(prefix: str, mark: str, rest: str) -> str:
    return prefix + ("" if prefix[-1] in "/." else mark) + rest
