"""Puts an export in its place: whole or not at all, and over nothing unless asked."""

import contextlib
import dataclasses
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence

from relight._base.errors import CorruptCheckpointError, RunConflictError
from relight._foreign.export.segments import Segment, total_size, write_segments
from relight._native import commits, schema
from relight._source.source import Source
from relight._storage import PENDING, Entry, Folder, durable_renames
from relight._storage.local import LocalFolder

_MARKS = {schema.ROOT, ".metadata", "optimizer.bin", "random_states_0.pkl"}  # of the formats that are folders


@dataclasses.dataclass(frozen=True)
class Files:
    """An export that is a folder. The file without which nothing loads comes last."""

    files: Mapping[str, Sequence[Segment]]
    pattern: str  # of the names that an earlier export in this format may have left
    joins: bool = False  # whether it may go beside other files unasked


Output = Sequence[Segment] | Files


def publish(output: Output, source: Source, destination: Folder, overwrite: bool) -> int:
    """Returns the bytes written."""
    entry = destination.parent().stat(destination.name) if destination.name else Entry(True, 0)
    if entry and entry.is_folder != isinstance(output, Files):
        found, wanted = ("folder", "file") if entry.is_folder else ("file", "folder")
        raise RunConflictError(f"{destination} is a {found}, so nothing was written. Name a {wanted} for this format.")
    if isinstance(output, Files):
        _publish_folder(output, source, destination, overwrite)
        return sum(map(total_size, output.files.values()))
    if entry and not overwrite:
        raise occupied(destination)
    parent = destination.parent()
    if isinstance(parent, LocalFolder):
        with _staged({destination.name: output}, source, parent) as staging:
            durable_renames.move(staging.child(destination.name), parent.child(destination.name), replace=overwrite)
    else:
        with (parent.overwriter if overwrite else parent.writer)(destination.name, total_size(output)) as writer:
            write_segments(output, source, writer)
    return total_size(output)


def occupied(destination: Folder) -> RunConflictError:
    return RunConflictError(f"{destination} exists, so nothing was written. Pass overwrite=True to replace it.")


def _publish_folder(output: Files, source: Source, folder: Folder, overwrite: bool) -> None:
    entries = folder.entries()
    debris = {name for name in entries if name.endswith(PENDING)}  # of an export that was killed, or is under way
    old = [name for name, entry in entries.items() if re.fullmatch(output.pattern, name) and not entry.is_folder]
    others = entries.keys() - old - debris
    if others & _MARKS or commits.scan(folder).commits:
        raise RunConflictError(f"{folder} holds a run, or a checkpoint in another format. Name a new folder.")
    if not overwrite and (old or (others and not output.joins)):
        raise occupied(folder)
    if any(durable_renames.is_same(folder.path_of(name), source.path) for name in old):
        raise ValueError(f"writing to {folder} would replace the source, {source.path}. Name another folder")
    if not isinstance(folder, LocalFolder):
        _upload(output, source, folder, old)
    elif others or debris or not durable_renames.is_movable(folder):
        with _staged(output.files, source, folder) as staging:
            _clear(folder, old, output)
            for name in output.files:
                durable_renames.move(staging.child(name), folder.child(name), replace=False)
    else:
        with _staged(output.files, source, folder.parent()) as staging:
            (durable_renames.exchange if old else durable_renames.move_folder)(staging, folder)


def _clear(folder: Folder, old: list[str], output: Files) -> None:
    """All of the old goes before any of the new comes, so that the two never mix."""
    folder.delete(set(old) & set(list(output.files)[-1:]))
    folder.delete(old)


def _upload(output: Files, source: Source, folder: Folder, old: list[str]) -> None:
    # Nothing can be staged in a bucket, so what is there is given up only for a source that is known to be whole.
    if old and (damage := next(source.damage(), None)):
        raise CorruptCheckpointError(damage.problem)
    _clear(folder, old, output)
    written = []
    try:
        for name, segments in output.files.items():
            _write(folder, name, segments, source)
            written.append(name)
    except BaseException:
        with contextlib.suppress(Exception):  # the first error says more
            folder.delete(written)
        raise


@contextlib.contextmanager
def _staged(files: Mapping[str, Sequence[Segment]], source: Source, inside: LocalFolder) -> Iterator[LocalFolder]:
    """A hidden folder that holds the files, durably. What is left in it afterwards is deleted."""
    staging = inside.child(f".{secrets.token_hex(6)}{PENDING}")
    try:
        staging.create()
        for name, segments in files.items():
            _write(staging, name, segments, source)
        staging.sync()
        yield staging
    finally:
        shutil.rmtree(staging.path, ignore_errors=True)


def _write(folder: Folder, name: str, segments: Sequence[Segment], source: Source) -> None:
    with folder.writer(name, total_size(segments)) as writer:
        write_segments(segments, source, writer)
