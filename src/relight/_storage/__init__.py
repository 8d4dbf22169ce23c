"""Where checkpoints live."""

import os
from collections.abc import Mapping
from typing import Any

from relight._storage import urls
from relight._storage.interface import LOCK, PENDING, Entry, FileReader, FileWriter, Folder, Lock
from relight._storage.local import LocalFolder

__all__ = ["LOCK", "PENDING", "Entry", "FileReader", "FileWriter", "Folder", "Location", "Lock", "locate"]

Location = str | os.PathLike[str]


def locate(path: Location, storage_options: Mapping[str, Any] | None = None) -> Folder:
    """The folder that a path or URL names. For a file, that is `.name` inside `.parent()`."""
    text = os.fspath(path)
    if not isinstance(text, str):
        raise TypeError(f"a path must be a str or a Path, not {type(path).__name__}")
    if not text:
        raise ValueError("the path is empty")
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    place = urls.parse(text)
    if isinstance(place, str):
        return LocalFolder(os.path.expanduser(place))
    from relight._storage.bucket import open_folder

    return open_folder(place, storage_options or {})
