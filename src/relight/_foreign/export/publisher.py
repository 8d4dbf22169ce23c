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

# Any of these files shows that a folder is a checkpoint: ours, DCP's or Accelerate's.
_CHECKPOINT_MARKERS = {schema.ROOT, ".metadata", "optimizer.bin", "random_states_0.pkl"}


@dataclasses.dataclass(frozen=True)
class Files:
    """An export that is a folder. The file without which nothing loads comes last."""

    files: Mapping[str, Sequence[Segment]]
    pattern: str  # matches the names of the files that an earlier export in this format may have left
    may_share_folder: bool = False  # whether it may go beside unrelated files without `overwrite`


Output = Sequence[Segment] | Files  # one file, or a folder


def publish(output: Output, source: Source, destination: Folder, overwrite: bool) -> int:
    """Writes `output` to `destination`, reading its tensors from `source`, and returns the number of bytes written."""
    is_top_level = not destination.name  # as a bucket is, which has no parent to ask
    entry = Entry(True, 0) if is_top_level else destination.parent().stat(destination.name)
    if entry and entry.is_folder != isinstance(output, Files):
        found = "folder" if entry.is_folder else "file"
        wanted = "file" if entry.is_folder else "folder"
        raise RunConflictError(f"{destination} is a {found}, so nothing was written. Name a {wanted} for this format.")
    if isinstance(output, Files):
        _publish_folder(output, source, destination, overwrite)
        return sum(map(total_size, output.files.values()))
    if entry and not overwrite:
        raise occupied(destination)
    _publish_file(output, source, destination.parent(), destination.name, overwrite)
    return total_size(output)


def occupied(destination: Folder) -> RunConflictError:
    """Returns the error for a destination that exists and wasn't to be overwritten."""
    return RunConflictError(f"{destination} exists, so nothing was written. Pass overwrite=True to replace it.")


def _publish_file(segments: Sequence[Segment], source: Source, folder: Folder, name: str, overwrite: bool) -> None:
    if isinstance(folder, LocalFolder):
        with _staged({name: segments}, source, folder) as staging:
            durable_renames.move(staging.child(name), folder.child(name), replace=overwrite)
    else:  # An object appears in a bucket only once it is whole, so it needs no staging.
        open_writer = folder.overwriter if overwrite else folder.writer
        with open_writer(name, total_size(segments)) as writer:
            write_segments(segments, source, writer)


def _publish_folder(output: Files, source: Source, folder: Folder, overwrite: bool) -> None:
    entries = folder.entries()
    debris = {name for name in entries if name.endswith(PENDING)}  # of an export that was killed, or is under way
    old = [name for name, entry in entries.items() if re.fullmatch(output.pattern, name) and not entry.is_folder]
    others = entries.keys() - old - debris
    if others & _CHECKPOINT_MARKERS or commits.scan(folder).commits:
        raise RunConflictError(f"{folder} holds a run, or a checkpoint in another format. Name a new folder.")
    is_occupied = old or (others and not output.may_share_folder)
    if is_occupied and not overwrite:
        raise occupied(folder)
    if any(durable_renames.is_same(folder.path_of(name), source.path) for name in old):
        raise ValueError(f"writing to {folder} would replace the source, {source.path}. Name another folder")

    if not isinstance(folder, LocalFolder):
        _upload(output, source, folder, old)
    elif others or debris or not durable_renames.is_movable(folder):
        # The folder itself has to stay, so the files move into it one by one.
        with _staged(output.files, source, folder) as staging:
            _clear(folder, old, output)
            for name in output.files:
                durable_renames.move(staging.child(name), folder.child(name), replace=False)
    else:
        with _staged(output.files, source, folder.parent()) as staging:
            if old:
                durable_renames.exchange(staging, folder)
            else:
                durable_renames.move_folder(staging, folder)


def _clear(folder: Folder, old: list[str], output: Files) -> None:
    """Deletes all of an earlier export before any of the new one arrives, so that the two never mix."""
    # The file without which nothing loads goes first, so that a half-deleted export can't pass for a whole one.
    essential = list(output.files)[-1:]
    folder.delete(set(old) & set(essential))
    folder.delete(old)


def _upload(output: Files, source: Source, folder: Folder, old: list[str]) -> None:
    # Nothing can be staged in a bucket, so what is there is given up only for a source that is known to be whole.
    """Replaces the `old` files in a bucket with the export. If that fails, it deletes what it has written."""
    if old:
        damage = next(source.damage(), None)
        if damage:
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
    """Writes the files durably into a hidden folder, and yields that. Whatever stays in it is deleted afterwards."""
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
