"""Which checkpoints a path holds. For those of our own format, nothing here imports torch."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from relight._api import checkpoint
from relight._base.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedFormatError
from relight._base.parallel import run_each
from relight._native import commits, schema
from relight._native.commits import Commit, Scan
from relight._storage import Folder, locate
from relight._storage.local import LocalFolder

if TYPE_CHECKING:
    from relight._source.source import Source

_WEIGHTS = re.compile(r".*\.(pt|pth|tar|ckpt|bin|safetensors)")


@dataclasses.dataclass
class Listed:
    path: str
    found: "Commit | Source | None"  # None if it is too damaged to open
    step: int | None = None
    epoch: int | None = None
    time: float | None = None
    size: int | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    format: str | None = "relight"
    newest: bool = False  # the one that a resume would take
    partial: bool = False
    set_aside: bool = False
    problem: str | None = None


def checkpoints_at(path: str) -> list[Listed]:
    """A run's, oldest commit first; or the one that `path` names; or else those that lie in that folder."""
    folder = locate(path)
    found = commits.scan(folder)
    if found.commits or found.unreadable:
        return of_run(folder, found)
    if is_folder(folder) and commits.holds_only_ours(folder) and not any(map(schema.attempt_of, folder.entries())):
        return []
    if found.rootless and all(map(commits.holds_only_ours, found.rootless)):
        return []
    entries = folder.entries()
    children = [name for name in sorted(entries, key=_natural) if entries[name].is_folder or _WEIGHTS.fullmatch(name)]
    # Asked first, since telling that a folder is no other tool's checkpoint takes torch.
    if commits.is_checkpoint(folder) or not any(commits.is_checkpoint(folder.child(name)) for name in children):
        try:
            return [_one(path, folder)]
        except UnsupportedFormatError:
            if not (listed := _among(folder, children)):
                raise
            return listed
    return _among(folder, children)


def is_folder(folder: Folder) -> bool:
    """An object store has no empty ones."""
    return bool(folder.entries()) or (isinstance(folder, LocalFolder) and os.path.isdir(folder.path))


def of_run(run: Folder, found: Scan) -> list[Listed]:
    threads = 1 if isinstance(run, LocalFolder) else run.threads
    listed = list(filter(None, run_each(lambda commit, _: _of_commit(commit), found.commits, threads)))
    for item in listed:
        item.set_aside = isinstance(item.found, Commit) and item.found.root.attempt in found.set_aside
    if whole := [item for item in listed if not (item.partial or item.set_aside or item.problem)]:
        whole[-1].newest = True
    for folder, error in found.unreadable:
        broken = Listed(folder.location, None, schema.step_of(folder.name), size=_size(folder), problem=str(error))
        # Its place in the order of commits is lost with its root, so its step has to do.
        later = (n for n, item in enumerate(listed) if (item.step or 0) > (broken.step or 0))
        listed.insert(next(later, len(listed)), broken)
    return listed


def _of_commit(commit: Commit) -> Listed | None:
    """None if it has been pruned meanwhile."""
    root, folder = commit.root, commit.folder
    replaced = schema.replaced_name(root.attempt)
    entries = folder.entries().items()
    size = sum(entry.size for name, entry in entries if schema.attempt_of(name) == root.attempt and name != replaced)
    listed = Listed(folder.location, commit, root.step, root.epoch, root.time, size, commit.metrics)
    listed.partial = root.partial
    if size != root.size:
        if not commit.is_current():
            return None
        listed.problem = f"{folder} has {size:,} bytes in its files instead of {root.size:,}."
    return listed


def _among(folder: Folder, names: list[str]) -> list[Listed]:
    listed = []
    for name in names:
        try:
            child = folder.child(name)
            if not commits.scan(child).commits:  # a run is not one checkpoint
                listed.append(_one(folder.path_of(name), child))
        except (CheckpointNotFoundError, UnsupportedFormatError):
            continue
    return listed


def _one(path: str, place: Folder) -> Listed:
    try:
        found = checkpoint.find(path)
    except CorruptCheckpointError as error:
        return Listed(place.location, None, size=_size(place), format=None, problem=str(error))
    if not isinstance(found, Commit):
        time = os.path.getmtime(place.path) if isinstance(place, LocalFolder) else None
        return Listed(found.path, found, found.step, found.epoch, time, _size(place), found.metrics, found.format)
    if listed := _of_commit(found):
        return listed
    raise CheckpointNotFoundError(f"{place} was pruned or replaced while being read.")


def _size(place: Folder) -> int:
    if entries := place.entries():
        return sum(_size(place.child(name)) if entry.is_folder else entry.size for name, entry in entries.items())
    entry = place.parent().stat(place.name)
    return entry.size if entry and not entry.is_folder else 0


def _natural(name: str) -> list[str | int]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]
