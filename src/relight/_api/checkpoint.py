"""Finds the checkpoint that a path means. For our own format, nothing here imports torch."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from relight._base.errors import CheckpointNotFoundError, CheckpointWarning, CorruptCheckpointError
from relight._native import commits, schema
from relight._native.commits import Commit, Scan
from relight._source.metadata import GENERATORS, GRADIENTS
from relight._storage import Folder, Location, locate

if TYPE_CHECKING:
    from relight._source.source import Source

StorageOptions = Mapping[str, Any] | None


class Checkpoint:
    """A stored checkpoint, of which no tensor has been read. It can be passed wherever a path to read is taken."""

    def __init__(self, found: "Commit | Source") -> None:
        self._found = found
        facts = found.root if isinstance(found, Commit) else found
        self.path: str = found.folder.location if isinstance(found, Commit) else found.path
        self.format: str = facts.format
        self.step: int | None = facts.step
        self.epoch: int | None = facts.epoch
        self.metrics: dict[str, float] = dict(found.metrics)
        self.history: list[Mapping[str, Any]] = list(facts.history)
        self.partial: bool = facts.partial
        self.components: list[str] = [n for n in facts.components if n not in (GENERATORS, GRADIENTS)]

    @property
    def config(self) -> Any:
        return self._source.config

    def read(self, component: str) -> Any:
        """One component, with whole tensors on the CPU."""
        from relight._state.values import materialize

        if component not in self.components:
            raise ValueError(f"{self.path} has no component {component!r}; it has {', '.join(self.components)}")
        return materialize(self._source, self._source.tree(component))

    def verify(self) -> None:
        """Reads every byte, and raises `CorruptCheckpointError` if any is damaged."""
        found = self._found
        if isinstance(found, Commit):  # the root may have been damaged since it was read
            commits.read_commit(found.folder, found.name)
        lines = [
            damage.problem + (f" It holds {', '.join(damage.tensors[:8])}." if damage.tensors else "")
            for damage in self._source.damage()
        ]
        if lines:
            raise CorruptCheckpointError("\n".join(lines))

    @functools.cached_property
    def _source(self) -> "Source":
        return source_of(self._found)

    def __fspath__(self) -> str:
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and (self.path, self.step) == (other.path, other.step)

    def __hash__(self) -> int:
        return hash((self.path, self.step))

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}, {self.format}, step {self.step}>"


def open(path: Location, *, storage_options: StorageOptions = None) -> Checkpoint:
    """Opens one of our checkpoints, a run folder's newest, or another tool's file or folder. It reads no tensor."""
    return Checkpoint(find(path, storage_options))


def list_checkpoints(directory: Location, *, storage_options: StorageOptions = None) -> list[Checkpoint]:
    """A run's committed checkpoints, oldest commit first. One whose root is damaged is left out, with a warning."""
    folder = locate(directory, storage_options)
    found = commits.scan(folder)
    if not (found.commits or found.unreadable) and commits.is_checkpoint(folder):
        return [Checkpoint(commits.read_commit(folder))]
    warn_of_unreadable(found)
    return [Checkpoint(commit) for commit in found.commits]


def find(path: Location, storage_options: StorageOptions = None) -> "Commit | Source":
    if isinstance(path, Checkpoint):
        return path._found
    folder = locate(path, storage_options)
    if (folder.name == schema.ROOT or folder.name.startswith("index-")) and commits.is_checkpoint(folder.parent()):
        folder = folder.parent()
    if commits.is_checkpoint(folder):
        return commits.read_commit(folder)
    found = commits.scan(folder)
    if found.commits or found.unreadable:
        return _newest(found, folder)
    names: Sequence[str] = list(folder.entries())
    if any(map(schema.attempt_of, names)) or any(commits.holds_only_ours(step) for step in found.rootless):
        raise CheckpointNotFoundError(
            f"{folder} holds no checkpoint, only files without a {schema.ROOT}: a save there is under way, was cut "
            "short, or was copied in part."
        )
    from relight._foreign.detection import open_foreign

    return open_foreign(folder)


def source_of(found: "Commit | Source") -> "Source":
    from relight._native.reader import NativeSource

    return NativeSource(found) if isinstance(found, Commit) else found


def warn_of_unreadable(found: Scan) -> None:
    for folder, error in found.unreadable:
        warnings.warn(f"Passing over {folder}, which is corrupt: {error}", CheckpointWarning, stacklevel=3)


def _newest(found: Scan, run: Folder) -> Commit:
    if whole := [commit for commit in found.current if not commit.root.partial]:
        warn_of_unreadable(found)
        return whole[-1]
    if found.unreadable:
        raise found.unreadable[-1].error
    raise CheckpointNotFoundError(
        f"{run} holds only partial checkpoints. Name one, such as {found.commits[-1].folder}."
    )
