"""Side files: the small files that are kept with a checkpoint, such as a tokenizer. Nothing here imports torch."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from relight._source.stored_tensors import StoredTensor

MAX_SIZE = 256 << 20  # bytes, for all of one checkpoint's side files together
MAX_COUNT = 10_000
PUBLICATIONS = ".relight-publications"  # It is stored as a side file, and isn't shown as one.
_LONGEST_NAME = 1024  # bytes, which is what buckets allow for a key
_LONGEST_SEGMENT = 255  # bytes, which is what file systems allow


class StoredFiles(NamedTuple):
    """The side files of a checkpoint, none of which has been read.

    Attributes:
        stored: Each file as a vector of bytes, by a name that `problem_with_names` accepts.
        passed_over: What else another tool's folder holds, but can't be a side file. The names are grouped by reason.
    """

    stored: Mapping[str, "StoredTensor"] = {}
    passed_over: Mapping[str, Sequence[str]] = {}

    @property
    def contents(self) -> dict[str, "StoredTensor"]:
        """The files that are the user's."""
        return {name: file for name, file in self.stored.items() if name != PUBLICATIONS}


def is_safe(name: str) -> bool:
    """Whether a name stays inside the folder that it is written into, on any system."""
    has_drive = re.match("[A-Za-z]:", name) is not None
    if has_drive or "\\" in name or not name.isprintable() or len(name.encode()) > _LONGEST_NAME:
        return False
    return all(part not in ("", ".", "..") and len(part.encode()) <= _LONGEST_SEGMENT for part in name.split("/"))


def problem_with_names(names: Collection[object]) -> str | None:
    """Says why these can't be the names of one checkpoint's side files, or returns None if they can."""
    if len(names) > MAX_COUNT:
        return f"there are more than {MAX_COUNT:,} files"
    for name in names:
        if not isinstance(name, str) or not is_safe(name):
            return f'{name!r:.200} is not a relative name such as "vocab.json" or "code/train.py"'
        for folder in folders_of(name):
            if folder in names:
                return f"{folder!r} would be both a file and the folder of {name!r}"
    return None


def folders_of(name: str) -> list[str]:
    """Returns the folders that a name goes through, as in "a" and "a/b" for "a/b/c"."""
    return [name[: slash.start()] for slash in re.finditer("/", name)]
