"""The places where checkpoints are kept: folders on a disk and in object stores, behind one interface.

`locate` turns a path or URL into a `Folder`. Nothing here knows about torch or about any checkpoint format.
"""

import os
from collections.abc import Mapping
from typing import Any

from relight._storage import urls
from relight._storage.interface import (
    HOLDS,
    LOCK,
    PENDING,
    SNAPSHOTS,
    SUPERSEDED,
    Entry,
    FileReader,
    FileWriter,
    Folder,
    Lock,
    LockGoneError,
    Note,
)
from relight._storage.local import LocalFolder

__all__ = [
    "HOLDS",
    "LOCK",
    "PENDING",
    "SNAPSHOTS",
    "SUPERSEDED",
    "Entry",
    "FileReader",
    "FileWriter",
    "Folder",
    "Location",
    "Lock",
    "LockGoneError",
    "Note",
    "locate",
]

Location = str | os.PathLike[str]


def locate(path: Location, storage_options: Mapping[str, Any] | None = None) -> Folder:
    """Returns the folder that a path or URL names, without looking whether it exists.

    If the path names a file, that file is the result's `name` inside the result's `parent()`.
    """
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
    # Imported here, so that someone who only uses disks doesn't pay for loading obstore.
    from relight._storage.bucket import open_folder

    return open_folder(place, storage_options or {})
