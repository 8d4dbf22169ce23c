"""Lists the files below a folder, without ever leaving that folder."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from relight._storage.interface import PENDING, Entry, Folder
from relight._storage.litter import is_litter
from relight._storage.local import LocalFolder

# What tools keep about a folder, and nobody counts among its contents.
_TOOLS_OWN = frozenset({".git", ".cache", "__pycache__"})


class Found(NamedTuple):
    """A file, or a folder that wasn't entered.

    Attributes:
        name: Its path from the top of the walk, with slashes.
        folder: The folder that directly holds it.
        entry: What the listing of that folder says about it.
        is_astray: Whether it is a link that leads outside, in a circle or nowhere, or is no regular file.
    """

    name: str
    folder: Folder
    entry: Entry
    is_astray: bool

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]


def walk(top: Folder, should_enter: Callable[[Found], bool]) -> Iterator[Found]:
    """Yields what is below `top`, in order of name. Litter and relight's own locks are left out."""
    return _walk([top], "", should_enter)


def _walk(chain: list[Folder], prefix: str, should_enter: Callable[[Found], bool]) -> Iterator[Found]:
    folder = chain[-1]
    for name, entry in sorted(folder.entries().items()):
        if name in _TOOLS_OWN or is_litter(name) or name.startswith(".relight-") or name.endswith(PENDING):
            continue
        child = folder.child(name)
        found = Found(prefix + name, folder, entry, _is_astray(child, chain))
        if entry.is_folder and not found.is_astray and should_enter(found):
            yield from _walk([*chain, child], f"{found.name}/", should_enter)
        else:
            yield found


def _is_astray(child: Folder, chain: list[Folder]) -> bool:
    if not isinstance(child, LocalFolder):  # Buckets have no links.
        return False
    target = os.path.realpath(child.path)
    entered = [os.path.realpath(folder.path) for folder in chain if isinstance(folder, LocalFolder)]
    top = entered[0]
    if os.path.isdir(target):
        return target in entered or not _is_inside(target, top)
    return not (os.path.isfile(target) and (_is_inside(target, top) or _is_blob_of(target, top)))


def _is_inside(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _is_blob_of(path: str, top: str) -> bool:
    """In the Hugging Face cache, each file of `REPOSITORY/snapshots/COMMIT` is a link into `REPOSITORY/blobs`."""
    repository, folder_name = os.path.split(os.path.dirname(path))
    return folder_name == "blobs" and _is_inside(top, os.path.join(repository, "snapshots"))
