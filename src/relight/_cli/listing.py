"""Which checkpoints a path holds. For those of our own format, nothing here imports torch."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from relight._api import checkpoint
from relight._base.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedFormatError
from relight._base.parallel import run_each
from relight._foreign.run_folders import newest_first
from relight._native import commits, parts, schema
from relight._native.commits import Commit, Scan
from relight._storage import Folder, locate
from relight._storage.local import LocalFolder

if TYPE_CHECKING:
    from relight._source.source import Source

_WEIGHTS = re.compile(r".*\.(pt|pth|tar|ckpt|bin|safetensors)")


@dataclasses.dataclass
class Listed:
    """What can be said about a checkpoint without reading its tensors.

    `relight ls --json` prints every field but `found`, under the field's name.
    """

    path: str
    found: "Commit | Source | None"  # None if it is too damaged to open
    step: int | None = None
    epoch: int | None = None
    time: float | None = None
    size: int | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    format: str | None = "relight"
    newest: bool = False  # whether a resume would take this one
    partial: bool = False
    set_aside: bool = False  # whether a roll-back has passed over it
    non_finite: bool = False  # whether some of its parameters are NaN or infinite
    in_memory: bool = False  # whether it is a snapshot, which isn't durable
    problem: str | None = None  # why it counts as corrupt


def checkpoints_at(path: str) -> list[Listed]:
    """Lists the checkpoints at `path`, which may be a run, one checkpoint, or a folder of checkpoints of any format."""
    folder = locate(path)
    scan = parts.scan(folder)
    if scan.commits or scan.unreadable:
        return of_run(folder, scan)
    if _is_empty_run(folder, scan):
        return []
    entries = folder.entries()
    names = sorted(entries, key=_natural_order)
    candidates = [name for name in names if entries[name].is_folder or _WEIGHTS.fullmatch(name)]
    # Our own checkpoints are looked for first, since it takes torch to rule out the other tools' formats.
    if not commits.is_checkpoint(folder) and any(commits.is_checkpoint(folder.child(name)) for name in candidates):
        return _among(folder, candidates)
    if in_run := newest_first(folder, entries):
        return _of_foreign_run(path, folder, candidates, in_run)
    try:
        return [_of_path(path, folder)]
    except UnsupportedFormatError:
        listed = _among(folder, candidates)
        if not listed:
            raise
        return listed


def is_folder(folder: Folder) -> bool:
    """Whether the folder exists. In an object store it does only if something is in it."""
    if folder.entries():
        return True
    return isinstance(folder, LocalFolder) and os.path.isdir(folder.path)


def of_run(run: Folder, scan: Scan) -> list[Listed]:
    """Lists the checkpoints that a scan of a run has found, corrupt ones too, with the oldest commit first."""
    threads = 1 if isinstance(run, LocalFolder) else run.threads
    described = run_each(lambda commit, _: _of_commit(commit), scan.commits, threads)
    listed = [item for item in described if item]
    for item in listed:
        item.set_aside = isinstance(item.found, Commit) and item.found.root.attempt in scan.set_aside
    resumable = [item for item in listed if not (item.partial or item.set_aside or item.problem)]
    if resumable:
        resumable[-1].newest = True
    for folder, error in scan.unreadable:
        broken = Listed(folder.location, None, schema.step_of(folder.name), size=_size(folder), problem=str(error))
        # Its place in the order of commits is lost with its root, so it goes before the first with a later step.
        later = (index for index, item in enumerate(listed) if (item.step or 0) > (broken.step or 0))
        listed.insert(next(later, len(listed)), broken)
    return listed


def _is_empty_run(folder: Folder, scan: Scan) -> bool:
    """Whether a folder without a commit is a run that is new, or whose saves are all unfinished."""
    if is_folder(folder) and commits.holds_only_ours(folder):
        has_checkpoint_files = any(map(schema.attempt_of, folder.entries()))
        if not has_checkpoint_files:
            return True
    return bool(scan.rootless) and all(map(commits.holds_only_ours, scan.rootless))


def _of_commit(commit: Commit) -> Listed | None:
    """Describes a commit and checks the size of its files. Returns None if it has been pruned since it was found."""
    root = commit.root
    copies = [copy for copy in (commit, *commit.others) if copy.files is None]
    size = sum(commits.size_of_files(copy.folder, root.attempt) for copy in copies)
    expected = sum(copy.root.size for copy in copies)
    listed = Listed(commit.location, commit, root.step, root.epoch, root.time, size, commit.metrics)
    listed.partial = root.partial
    listed.non_finite = bool(root.non_finite)
    if size != expected:
        if not commit.is_current():
            return None
        listed.problem = f"{commit.location} has {size:,} bytes in its files instead of {expected:,}."
    elif not parts.arrived([commit]):
        listed.problem = f"{commit.location} has the parts of only some of its nodes."
    return listed


def _of_foreign_run(path: str, run: Folder, names: list[str], newest_names: list[str]) -> list[Listed]:
    """Lists the children of another tool's run, unless the folder is itself a checkpoint with those inside it."""
    from relight._foreign.detection import is_checkpoint  # here, because it imports torch

    if is_checkpoint(run):
        return [_of_path(path, run)]
    listed = _among(run, names)
    whole = {item.path: item for item in listed if not item.problem}
    for name in newest_names:
        if newest := whole.get(run.path_of(name)):
            newest.newest = True
            break
    return listed or [_of_path(path, run)]


def _among(folder: Folder, names: list[str]) -> list[Listed]:
    """Lists those of the named children of `folder` that are each one checkpoint."""
    listed = []
    for name in names:
        try:
            child = folder.child(name)
            if commits.scan(child).commits:
                continue
            item = _of_path(folder.path_of(name), child)
            is_foreign_run = item.path.startswith(child.location + "/")
            if not is_foreign_run:
                listed.append(item)
        except (CheckpointNotFoundError, UnsupportedFormatError):
            continue
    return listed


def _of_path(path: str, place: Folder) -> Listed:
    """Describes the one checkpoint, of any format, at `path`. `place` is the same location, and may be a file."""
    try:
        found = checkpoint.find(path)
    except CorruptCheckpointError as error:
        return Listed(place.location, None, size=_size(place), format=None, problem=str(error))
    if not isinstance(found, Commit):
        time = os.path.getmtime(place.path) if isinstance(place, LocalFolder) else None
        foreign = Listed(found.path, found, found.step, found.epoch, time, _size(place), found.metrics, found.format)
        foreign.problem = found.unfinished
        return foreign
    listed = _of_commit(found)
    if listed is None:
        raise CheckpointNotFoundError(f"{place} was pruned or replaced while being read.")
    return listed


def _size(place: Folder) -> int:
    """Returns the bytes in a file, or in all the files below a folder."""
    entries = place.entries()
    if entries:
        return sum(_size(place.child(name)) if entry.is_folder else entry.size for name, entry in entries.items())
    entry = place.own_entry()
    if entry is None or entry.is_folder:
        return 0
    return entry.size


def _natural_order(name: str) -> list[str | int]:
    """Returns a sort key by which "epoch-9" comes before "epoch-10"."""
    pieces = re.split(r"([0-9]+)", name)  # Every second piece is a number.
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
