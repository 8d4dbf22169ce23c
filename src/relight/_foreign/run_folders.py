"""Finds the checkpoints in another tool's run folder, from their names. Nothing here imports torch."""

import re
from collections.abc import Mapping

from relight._native import commits
from relight._storage import Entry, Folder

_NUMBERED = re.compile(r"((?:global_?)?step|checkpoint|ckpt|iter|epoch)[-_=]?(\d{1,18})")
_LONGEST_POINTER = 1024  # bytes


def newest_first(folder: Folder, entries: Mapping[str, Entry]) -> list[str]:
    """Returns the names of the folders that may be a run's checkpoints, in the order in which to try them.

    The one that the tool itself calls the latest comes first, even if the folder is missing. The list is empty if
    `folder` isn't another tool's run.
    """
    series: dict[str, dict[str, int]] = {}
    for name, entry in entries.items():
        if entry.is_folder and (match := _NUMBERED.fullmatch(name)):
            series.setdefault(match[1], {})[name] = int(match[2])
    # Where there are both `step_500` and `epoch_2`, their names don't say which is newer.
    numbers = next(iter(series.values())) if len(series) == 1 else {}
    names = sorted(numbers, key=numbers.__getitem__, reverse=True)
    latest = _named_as_latest(folder, entries)
    if latest is not None:
        names = [latest, *(name for name in names if name != latest)]
    if names and names[0] in entries and commits.is_checkpoint(folder.child(names[0])):
        return []
    return names


def is_numbered(name: str) -> bool:
    """Whether a folder is named like one of a run's checkpoints."""
    return _NUMBERED.fullmatch(name) is not None


def read_pointer(folder: Folder, entries: Mapping[str, Entry], name: str) -> str | None:
    """Returns the text of a small file that names a checkpoint, or None if there is no such file."""
    entry = entries.get(name)
    if entry is None or entry.is_folder or entry.size > _LONGEST_POINTER:
        return None
    text = folder.read(name, _LONGEST_POINTER).decode(errors="replace").strip()
    return text if text and text.isprintable() else None


def _named_as_latest(folder: Folder, entries: Mapping[str, Entry]) -> str | None:
    """Returns the name that DeepSpeed's or Megatron's pointer gives, or "latest" if that is a folder or a link."""
    if "latest" in entries and entries["latest"].is_folder:
        return "latest"
    iteration = read_pointer(folder, entries, "latest_checkpointed_iteration.txt")
    if iteration is None:
        return read_pointer(folder, entries, "latest")
    return f"iter_{int(iteration):07d}" if iteration.isdecimal() else iteration
