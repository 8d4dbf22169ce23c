"""Puts an export in its place: whole or not at all, and over nothing unless asked."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

from relight._base.errors import CorruptCheckpointError, RunConflictError
from relight._foreign.export.segments import Segment, total_size, write_segments
from relight._foreign.limits import MAX_PICKLE
from relight._native import commits, schema
from relight._source.source import Source
from relight._storage import PENDING, Folder, durable_renames, staging_folders
from relight._storage.litter import is_litter
from relight._storage.local import LocalFolder
from relight._storage.retry import again_if_renewed

F = TypeVar("F", bound=Folder)

# Any of these files shows that a folder is a checkpoint: ours, DCP's or Accelerate's.
_CHECKPOINT_MARKERS = {schema.ROOT, ".metadata", "optimizer.bin", "random_states_0.pkl"}
_THIS_FOLDER = "."  # the destination of files that are staged inside the folder that they are for


class Switch(NamedTuple):
    """How a format passes from one export to the next in a single write, because an index names its data files."""

    index_name: str
    entry_points: Sequence[str]  # the files that a reader may start from, the index among them
    # Returns the same export, with data files of other names than the given ones.
    avoiding: "Callable[[Collection[str]], FolderOutput]"


@dataclasses.dataclass(frozen=True)
class FolderOutput:
    """An export that is a folder. The file without which nothing loads comes last."""

    files: Mapping[str, Sequence[Segment]]
    pattern: str  # matches the names of the files that an earlier export in this format may have left
    may_share_folder: bool = False  # whether it may go beside unrelated files without `overwrite`
    switch: Switch | None = None  # None for a format whose files all have fixed names
    beside: Mapping[str, Segment] = dataclasses.field(default_factory=dict)  # side files, which may replace others

    @property
    def everything(self) -> dict[str, Sequence[Segment]]:
        return {**{name: [content] for name, content in self.beside.items()}, **self.files}


Output = Sequence[Segment] | FolderOutput  # one file, or a folder


def publish(output: Output, source: Source, destination: Folder, overwrite: bool) -> int:
    """Writes `output` to `destination`, reading its tensors from `source`, and returns the number of bytes written."""
    entry = destination.own_entry()
    if entry and entry.is_folder != isinstance(output, FolderOutput):
        found = "folder" if entry.is_folder else "file"
        wanted = "file" if entry.is_folder else "folder"
        raise RunConflictError(f"{destination} is a {found}, so nothing was written. Name a {wanted} for this format.")
    if isinstance(output, FolderOutput):
        _publish_folder(output, source, destination, overwrite)
        return sum(map(total_size, output.everything.values()))
    if entry and not overwrite:
        raise occupied(destination)
    _publish_file(output, source, destination.parent(), destination.name, overwrite)
    return total_size(output)


def occupied(destination: Folder) -> RunConflictError:
    """Returns the error for a destination that exists and wasn't to be overwritten."""
    return RunConflictError(f"{destination} exists, so nothing was written. Pass overwrite=True to replace it.")


def _publish_file(segments: Sequence[Segment], source: Source, folder: Folder, name: str, overwrite: bool) -> None:
    if isinstance(folder, LocalFolder):
        staging_folders.sweep(folder, name)
        with _staged({name: segments}, source, folder, name) as staging:
            durable_renames.move(staging.child(name), folder.child(name), replace=overwrite)
    else:
        _write(folder, name, segments, source, overwrite)


def _publish_folder(output: FolderOutput, source: Source, folder: Folder, overwrite: bool) -> None:
    if isinstance(folder, LocalFolder):
        staging_folders.sweep(folder, _THIS_FOLDER)
        staging_folders.sweep(folder.parent(), folder.name)
    entries = folder.entries()
    old = [name for name, entry in entries.items() if re.fullmatch(output.pattern, name) and not entry.is_folder]
    bystanders = entries.keys() - old
    others = {name for name in bystanders if not (name.endswith(PENDING) or is_litter(name))}
    if others & _CHECKPOINT_MARKERS or commits.scan(folder).commits:
        raise RunConflictError(f"{folder} holds a run, or a checkpoint in another format. Name a new folder.")
    is_occupied = old or (others and not output.may_share_folder)
    if is_occupied and not overwrite:
        raise occupied(folder)
    if any(durable_renames.is_same(folder.path_of(name), source.path) for name in old):
        raise ValueError(f"writing to {folder} would replace the source, {source.path}. Name another folder")

    if isinstance(folder, LocalFolder) and not bystanders and durable_renames.is_movable(folder):
        with _staged(output.everything, source, folder.parent(), folder.name) as staging:
            if old:
                durable_renames.exchange(staging, folder)
            else:
                durable_renames.move_folder(staging, folder)
    else:
        _publish_in_place(output, source, folder, old)


def _publish_in_place(output: FolderOutput, source: Source, folder: Folder, old: list[str]) -> None:
    """Replaces the `old` files one by one, in a bucket or in a local folder that has to stay where it is."""
    in_use: set[str] = set()
    if old and output.switch:
        in_use = _files_in_use(folder, old, output.switch)
        output = dataclasses.replace(output.switch.avoiding(in_use), beside=output.beside)
    plan = _plan_replacement(output, old, in_use)
    files = output.everything
    replaceable = in_use | output.beside.keys()

    if isinstance(folder, LocalFolder):
        with _staged(files, source, folder, _THIS_FOLDER) as staging:

            def move(name: str) -> None:
                target = descendant(folder, name)
                if "/" in name:
                    target.parent().create()
                durable_renames.move(descendant(staging, name), target, replace=name in replaceable)

            _carry_out(plan, folder, move)
        return
    # Nothing can be staged in a bucket, so what is there is given up only for a source that is known to be whole.
    if old and not output.switch and (damage := next(source.damage(), None)):
        raise CorruptCheckpointError(damage.problem)
    _carry_out(plan, folder, lambda name: _write(folder, name, files[name], source, overwrite=name in replaceable))


def _files_in_use(folder: Folder, old: list[str], switch: Switch) -> set[str]:
    """Returns those of the `old` files that a reader may come to. The rest are debris of killed exports."""
    in_use = set(old) & set(switch.entry_points)
    if switch.index_name in old:
        # Looking for the names needs no parser, and errs only towards keeping a file for longer.
        index = folder.read(switch.index_name, MAX_PICKLE)
        in_use.update(name for name in old if name.encode() in index)
    return in_use


class _Plan(NamedTuple):
    """The steps of a replacement in place, in their order. Each group of deletions ends before the next begins."""

    delete_first: list[set[str]]
    prepare: list[str]
    commit: str  # the file without which nothing loads
    add: list[str]
    delete_last: list[set[str]]
    lasting: Collection[str]  # what stays even if the export fails, since it may have replaced a file of the user's


def _plan_replacement(output: FolderOutput, old: list[str], in_use: set[str]) -> _Plan:
    """Orders the steps so that the files of two exports never load together, and `in_use` lasts until the commit."""
    *prepare, commit = output.files
    add = []
    if in_use:  # A file that no index names, such as a config, would be read along with the old export.
        add = list(output.beside)
    else:
        prepare = [*output.beside, *prepare]
    # What a reader starts from is deleted first, so that a half-deleted export can't pass for a whole one.
    entry_points = set(output.switch.entry_points) if output.switch else {commit}
    unused = set(old) - in_use
    replaced = in_use - {commit}
    return _Plan(
        delete_first=[unused & entry_points, unused - entry_points],
        prepare=prepare,
        commit=commit,
        add=add,
        lasting=output.beside,
        delete_last=[replaced & entry_points, replaced - entry_points],
    )


def _carry_out(plan: _Plan, folder: Folder, put: Callable[[str], None]) -> None:
    """Follows the plan, and calls `put` to give the folder each new file."""
    for names in plan.delete_first:
        folder.delete(names)
    written = []
    try:
        for name in plan.prepare:
            put(name)
            written.append(name)
        put(plan.commit)
    except BaseException as error:
        with contextlib.suppress(Exception):  # the first error says more
            # The commit may have arrived although no reply did, and then it needs these files.
            reached_commit = written == plan.prepare and not isinstance(error, RunConflictError)
            if not (reached_commit and folder.stat(plan.commit)):
                folder.delete(name for name in written if name not in plan.lasting)
        raise
    for names in plan.delete_last:
        if names:
            folder.delete(names)
            folder.sync()
    for name in plan.add:
        put(name)


@contextlib.contextmanager
def _staged(
    files: Mapping[str, Sequence[Segment]], source: Source, inside: LocalFolder, destination: str
) -> Iterator[LocalFolder]:
    """Writes the files durably into a hidden folder, and yields that. Whatever stays in it is deleted afterwards."""
    with staging_folders.created(inside, destination) as staging:
        for name, segments in files.items():
            _write(staging, name, segments, source)
        for folder_name in {name.rpartition("/")[0] for name in files if "/" in name}:
            descendant(staging, folder_name).sync()
        staging.sync()
        yield staging


def descendant(folder: F, name: str) -> F:
    """Returns the entry of `folder` that a name leads to, which may go through other folders."""
    for part in name.split("/"):
        folder = cast(F, folder.child(part))
    return folder


def _write(folder: Folder, name: str, segments: Sequence[Segment], source: Source, overwrite: bool = False) -> None:
    """Writes one file. An object appears in a bucket only once it is whole, so there it needs no staging."""
    if "/" in name:
        folder_name, _, name = name.rpartition("/")
        folder = descendant(folder, folder_name)
        folder.create()
    open_writer = folder.overwriter if overwrite else folder.writer

    def write() -> None:
        with open_writer(name, total_size(segments)) as writer:
            write_segments(segments, source, writer)

    again_if_renewed(write)
