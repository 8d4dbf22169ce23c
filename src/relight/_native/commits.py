"""The commit protocol, as far as it needs no tensors: which checkpoints exist, and in what order."""

import dataclasses
import math
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from relight._base.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    RunConflictError,
    UnsupportedValueError,
)
from relight._base.parallel import run_each
from relight._native import schema
from relight._native.lineage import Lineage
from relight._native.schema import ROOT, Root
from relight._storage import HOLDS, LOCK, PENDING, SNAPSHOTS, SUPERSEDED, Entry, Folder
from relight._storage.litter import is_litter
from relight._storage.local import LocalFolder

_SWAP_TRIES = 30


@dataclasses.dataclass(frozen=True, eq=False)
class Commit:
    """A checkpoint as its published root describes it. Nothing else of it has been read.

    Attributes:
        files: For a peer copy of one rank's part, the data files that the copy has.
        others: The roots that other nodes have for this checkpoint, where `parts.py` has joined them.
        joined_at: The path that then stands for all of them.
    """

    folder: Folder
    root: Root
    data: bytes  # the root as it is stored
    name: str = ROOT  # of the root's file
    files: frozenset[str] | None = None
    others: tuple["Commit", ...] = ()
    joined_at: str | None = None

    @property
    def location(self) -> str:
        return self.joined_at or self.folder.location

    @property
    def writers(self) -> Collection[int]:
        """The ranks whose parts lie beside this root."""
        peer = schema.peer_of(self.name)
        return self.root.indexes if peer is None else (peer,)

    @property
    def metrics(self) -> dict[str, float]:
        return {name: float(value) if isinstance(value, str) else value for name, value in self.root.metrics.items()}

    def order(self) -> tuple[int, float]:
        """Its place in the order of commits. Only writers that didn't know of each other share a sequence number."""
        return self.root.sequence, self.root.time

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
    nodes: Sequence[Folder] = ()  # the folders in which a mirror keeps what each node wrote

    @classmethod
    def of(
        cls, found: Iterable[Commit], unreadable: list[Unreadable], rootless: list[Folder], nodes: Sequence[Folder]
    ) -> "Scan":
        commits = sorted(found, key=Commit.order)
        lineage = Lineage.of(commits[-1].root) if commits else Lineage()
        set_aside = frozenset(commit.root.attempt for commit in commits if lineage.excludes_root(commit.root))
        return cls(commits, unreadable, rootless, set_aside, nodes)

    @property
    def current(self) -> list[Commit]:
        """The commits that count: those that weren't found corrupt or left behind by a roll-back."""
        return [commit for commit in self.commits if commit.root.attempt not in self.set_aside]


def stored_metrics(metrics: Mapping[str, float]) -> dict[str, int | float | str]:
    """JSON has no NaN or infinity, so those are stored as words."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def read_commit(folder: Folder, name: str = ROOT) -> Commit:
    data = folder.read(name, schema.MAX_ROOT_SIZE)
    path = folder.path_of(name)
    if name == ROOT or (peer := schema.peer_of(name)) is None:
        return Commit(folder, schema.decode_root(data, path), data, name)
    copy = schema.parse(data, schema.PeerCopy, path)
    data = copy.root.encode()
    root = schema.decode_root(data, path)
    if peer not in root.indexes:
        raise schema.corrupt(path, "contradicts its name")
    return Commit(folder, root, data, name, copy.files)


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


def publish_as_owner(folder: Folder, root: Root, check_lock: Callable[[], None]) -> Commit:
    """Publishes `root` over whatever is there, as long as `check_lock` passes."""
    return _swap_root(folder, lambda _: root, check_lock)


def add_metrics(
    commit: Commit,
    metrics: Mapping[str, int | float | str],
    revision: int = 0,
    check: Callable[[], None] = lambda: None,
) -> Commit:
    """Rewrites a root with more of its stored `metrics`, and at least that `revision`. Any process may."""

    def revise(data: bytes | None) -> Root:
        root = None if data is None else schema.decode_root(data, commit.folder.path_of(ROOT))
        if root is None or root.attempt != commit.root.attempt:
            raise CheckpointNotFoundError(f"{commit.folder} has been pruned or replaced, so nothing was recorded.")
        return msgspec.structs.replace(
            root, metrics={**root.metrics, **metrics}, revision=max(revision, root.revision + 1)
        )

    return _swap_root(commit.folder, revise, check)


def _swap_root(folder: Folder, make_root: Callable[[bytes | None], Root], check: Callable[[], None]) -> Commit:
    """Publishes what `make_root` makes of the present root, and tries again if someone else gets in between.

    That may be a process that records metrics, or a superseded writer in its last act.
    """
    tries = 0
    while True:
        tries += 1
        replacing = root_bytes(folder)
        check()  # After the read, so that what gets replaced can't be a successor's root.
        try:
            return publish(folder, make_root(replacing), replacing)
        except RunConflictError:
            if tries == _SWAP_TRIES:
                raise
        time.sleep(secrets.SystemRandom().uniform(0, 0.005 * tries))  # It leaves the global generator alone.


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
    entries = run.entries()
    names, dangling = _step_folders(entries)
    while True:
        folders = [run.child(name) for name in names]
        found = run_each(lambda folder, _: _find_step(folder), folders, threads)
        rootless = [folder for folder, commit in zip(folders, found, strict=True) if commit is None]
        if not rootless:
            break
        # A folder with no root may have been pruned a moment ago, for a successor that this pass has missed.
        listed = names
        names, dangling = _step_folders(run.entries())
        if names == listed and not any(map(_find_step, rootless)):
            break
    commits = [commit for commit in found if isinstance(commit, Commit)]
    unreadable = [commit for commit in found if isinstance(commit, Unreadable)]
    for folder in map(run.child, dangling):
        error = CorruptCheckpointError(f"{folder} is a link that leads nowhere. Mount its target, or delete the link.")
        unreadable.append(Unreadable(folder, error))
    return Scan.of(commits, unreadable, list(filter(_may_hold_debris, rootless)), _node_folders(run, entries))


def node_folders(run: Folder) -> list[Folder]:
    """The folders in which a mirror keeps what each node wrote, by the ranks of their leaders."""
    return _node_folders(run, run.entries())


def _node_folders(run: Folder, entries: Mapping[str, Entry]) -> list[Folder]:
    names = [name for name, entry in entries.items() if entry.is_folder and schema.is_node_folder(name)]
    return [run.child(name) for name in sorted(names, key=lambda name: (len(name), name))]


def is_step_of_run(folder: Folder) -> bool:
    """Whether a checkpoint in `folder` belongs to the run around it. In a `checkpoint-N`, only Trainer's do."""
    if schema.is_trainer_folder(folder.name):
        return any(map(schema.is_plain_list, folder.entries()))
    return schema.step_of(folder.name) is not None


def _find_step(folder: Folder) -> Commit | Unreadable | None:
    return find_commit(folder) if is_step_of_run(folder) else None


def _may_hold_debris(folder: Folder) -> bool:
    """Whether a folder that isn't a step of the run is the run's to clear, and not another tool's or another save's."""
    if not schema.is_trainer_folder(folder.name):
        return True
    names = folder.entries()
    return ROOT not in names and LOCK not in names and any(map(schema.attempt_of, names))


def _step_folders(entries: Mapping[str, Entry]) -> tuple[list[str], list[str]]:
    """The names of the step folders, and of the links with such a name that lead nowhere."""
    steps = sorted((name, entry) for name, entry in entries.items() if schema.step_of(name) is not None)
    dangling = [name for name, entry in steps if entry.is_dangling and not schema.is_trainer_folder(name)]
    return [name for name, entry in steps if entry.is_folder], dangling


def keep_replaced_root(folder: Folder) -> None:
    """Nodes can't replace their roots at one instant. Until all have, the old one is what they have in common."""
    old = find_commit(folder)
    if isinstance(old, Commit):
        name = schema.replaced_name(old.root.attempt)
        if not folder.stat(name):  # An earlier try at replacing it may have kept it already.
            folder.overwrite(name, old.data)


def size_of_files(folder: Folder, attempt: str) -> int:
    """The bytes that an attempt's indexes and data files have. In a whole checkpoint, that is its root's `size`."""
    entries = folder.entries()
    entries.pop(schema.replaced_name(attempt), None)
    entries.pop(schema.plain_list_name(attempt), None)
    own = {name: entry.size for name, entry in entries.items() if schema.attempt_of(name) == attempt}
    if peers := set(map(schema.peer_of, own)) - {None}:  # Another node's root vouches for their files.
        own = {name: size for name, size in own.items() if schema.writer_of(name) not in peers}
    return sum(own.values())


def is_checkpoint(folder: Folder) -> bool:
    """Whether `folder` has a root of ours, sound or not, rather than someone else's file of that name."""
    entry = folder.stat(ROOT)
    if entry is None or entry.is_folder:
        return False
    return b'"relight"' in folder.read(ROOT, 64) or any(map(schema.attempt_of, folder.entries()))


def with_our_files(folders: Iterable[Folder]) -> list[Folder]:
    """Those of the folders in which some save has left a file."""
    return [folder for folder in folders if any(map(schema.attempt_of, folder.entries()))]


def holds_only_ours(folder: Folder) -> bool:
    """Whether `folder` is empty, but for litter and what a save that never published may have left."""
    for name in folder.entries():
        is_pending = name.startswith((ROOT, LOCK, SUPERSEDED, SNAPSHOTS)) and name.endswith(PENDING)
        is_bookkeeping = name in (LOCK, SUPERSEDED, HOLDS, SNAPSHOTS)
        if not (is_bookkeeping or is_pending or schema.attempt_of(name) or is_litter(name)):
            return False
    return True
