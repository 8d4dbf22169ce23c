"""The commit protocol, as far as it needs no tensors: which checkpoints exist, in what order, and how one goes away."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from relight._base.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, UnsupportedValueError
from relight._base.parallel import run_each
from relight._native import schema
from relight._native.schema import ROOT, Root
from relight._storage import LOCK, PENDING, Folder
from relight._storage.local import LocalFolder


@dataclasses.dataclass(frozen=True, eq=False)
class Commit:
    """A checkpoint as its published root describes it. Nothing else of it has been read."""

    folder: Folder
    root: Root
    data: bytes  # the root as it is stored
    name: str = ROOT  # of the root's file

    @property
    def metrics(self) -> dict[str, float]:
        return {name: float(value) if isinstance(value, str) else value for name, value in self.root.metrics.items()}

    def is_current(self) -> bool:
        """Whether it is still there, and has been neither pruned nor replaced."""
        try:
            return read_commit(self.folder, self.name).root.attempt == self.root.attempt
        except CheckpointNotFoundError:
            return False
        except CorruptCheckpointError:
            return True


class Unreadable(NamedTuple):
    """A step folder whose root is damaged."""

    folder: Folder
    error: CorruptCheckpointError


class Scan(NamedTuple):
    """The step folders of a run, sorted by what their roots say."""

    commits: list[Commit]  # oldest first
    unreadable: list[Unreadable]
    rootless: list[Folder]  # being written, or debris
    set_aside: frozenset[str]  # attempts, according to the newest root

    @property
    def current(self) -> list[Commit]:
        """The commits that count: those that weren't found corrupt or left behind by a roll-back."""
        return [commit for commit in self.commits if commit.root.attempt not in self.set_aside]


def stored_metrics(metrics: Mapping[str, float]) -> dict[str, int | float | str]:
    """JSON has no NaN or infinity, so those are stored as words."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def read_commit(folder: Folder, name: str = ROOT) -> Commit:
    data = folder.read(name, schema.MAX_ROOT_SIZE)
    return Commit(folder, schema.decode_root(data, folder.path_of(name)), data, name)


def root_bytes(folder: Folder) -> bytes | None:
    try:
        return folder.read(ROOT, schema.MAX_ROOT_SIZE)
    except CheckpointNotFoundError:
        return None


def publish(folder: Folder, root: Root, replacing: bytes | None) -> Commit:
    """Puts `root` in place atomically and durably. `replacing` is the root that the caller saw there, if any."""
    data = schema.encode_root(root)
    if len(data) > schema.MAX_ROOT_SIZE:
        raise UnsupportedValueError(f"The config for {folder} takes {len(data)} bytes. Put large values in the state.")
    folder.publish(ROOT, data, replacing)
    return Commit(folder, root, data)


def find_commit(folder: Folder) -> Commit | Unreadable | None:
    """Like `read_commit`, but a missing or damaged root is a result and not an error."""
    try:
        return read_commit(folder)
    except CheckpointNotFoundError:
        return None
    except CorruptCheckpointError as error:
        return Unreadable(folder, error.with_traceback(None))


def scan(run: Folder) -> Scan:
    """Reads the root of each step folder. It needs no lock."""
    threads = 1 if isinstance(run, LocalFolder) else run.threads  # Small local reads only fight for the GIL.
    names = _step_folders(run)
    while True:
        folders = [run.child(name) for name in names]
        found = run_each(lambda folder, _: find_commit(folder), folders, threads)
        rootless = [folder for folder, commit in zip(folders, found, strict=True) if commit is None]
        if not rootless:
            break
        # A folder with no root may have been pruned a moment ago, for a successor that this pass has missed.
        listed = names
        names = _step_folders(run)
        if names == listed and not any(map(find_commit, rootless)):
            break
    commits = [commit for commit in found if isinstance(commit, Commit)]
    commits.sort(key=lambda commit: (commit.root.sequence, commit.root.time))
    return Scan(
        commits,
        [commit for commit in found if isinstance(commit, Unreadable)],
        rootless,
        frozenset(commits[-1].root.set_aside if commits else ()),
    )


def _step_folders(run: Folder) -> list[str]:
    entries = run.entries()
    return sorted(name for name, entry in entries.items() if entry.is_folder and schema.step_of(name) is not None)


def replaced_by(commit: Commit) -> Iterator[Commit]:
    """The roots that one node's folder keeps until every node has replaced its own."""
    for name in commit.folder.entries():
        attempt = schema.attempt_of(name)
        if attempt and attempt != commit.root.attempt and name == schema.replaced_name(attempt):
            with contextlib.suppress(CorruptCheckpointError):
                yield read_commit(commit.folder, name)


def is_checkpoint(folder: Folder) -> bool:
    """Whether `folder` has a root of ours, sound or not, rather than someone else's file of that name."""
    entry = folder.stat(ROOT)
    if entry is None or entry.is_folder:
        return False
    return b'"relight"' in folder.read(ROOT, 64) or any(map(schema.attempt_of, folder.entries()))


def holds_only_ours(folder: Folder) -> bool:
    """Whether `folder` is empty, but for what a save that never published may have left."""
    return all(name in (LOCK, ROOT + PENDING) or schema.attempt_of(name) for name in folder.entries())


def debris(folder: Folder, kept: Collection[str]) -> list[str]:
    """The files in a step folder that are ours and belong to none of the `kept` attempts."""
    return [
        name
        for name, entry in folder.entries().items()
        if not entry.is_folder and (name == ROOT + PENDING or schema.attempt_of(name) not in (None, *kept))
    ]


def clear(folder: Folder, kept: Collection[str] = ()) -> None:
    """Deletes debris, and the folder too if nothing is kept. The caller must own the lock."""
    if names := debris(folder, kept):
        folder.delete(names)
    if not kept:
        folder.delete_if_empty()


def remove(commit: Commit) -> None:
    """Deletes a checkpoint. The caller must own the lock."""
    # The root goes first, and durably: no power cut may leave a root whose data is gone.
    commit.folder.delete([ROOT])
    commit.folder.sync()
    clear(commit.folder)


def sweep(found: Scan, *, spare_replaced: bool = False) -> None:
    """Clears what killed saves and prunes left in a run.

    Pass `spare_replaced` while other nodes may still depend on a checkpoint that a root here has replaced.
    """
    for folder in found.rootless:
        clear(folder)
    for commit in found.commits:
        clear_around(commit, spare_replaced=spare_replaced)


def clear_around(commit: Commit, *, spare_replaced: bool = False) -> None:
    """Deletes the debris beside a root that an earlier process published."""
    kept = [commit.root.attempt]
    if spare_replaced:
        kept += [replaced.root.attempt for replaced in replaced_by(commit)]
    if debris(commit.folder, kept):
        commit.folder.sync()  # the killed writer may not have made this root durable
        clear(commit.folder, kept)


def abandon(folder: Folder, attempt: str, writer: int | None = None) -> None:
    """Deletes what a failed attempt, or one of its writers, wrote; unless its root got published after all."""
    marks = [f"-{attempt}-"]
    if writer is not None:
        marks = [f"-{attempt}-{writer}-", f"-{attempt}-{writer}."]
    try:
        commit = find_commit(folder)
        if not (isinstance(commit, Commit) and commit.root.attempt == attempt):
            ours = filter(schema.attempt_of, folder.entries())
            folder.delete([name for name in ours if any(mark in name for mark in marks)])
            folder.delete_if_empty()
    except CheckpointError:
        pass  # the first error is the one to report, and a later sweep takes what is left
