"""Finds the checkpoint that a path means. For our own format, nothing here imports torch."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from relight._base.errors import (
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    UnsupportedFormatError,
)
from relight._base.text import shorten
from relight._native import commits, parts, schema
from relight._native.commits import Commit, Scan
from relight._native.holds import Hold
from relight._source.metadata import GENERATORS, GRADIENTS
from relight._storage import Folder, Location, locate

if TYPE_CHECKING:
    from relight._source.source import Source

StorageOptions = Mapping[str, Any] | None


class Checkpoint:
    """A stored checkpoint, of which no tensor has been read. It can be passed wherever a path to read is taken.

    `relight.open`, `relight.list_checkpoints` and `Checkpointer.best` return these. Don't construct one yourself.

    Attributes:
        path: Its file, folder or URL.
        format: "relight", "torch", "safetensors", "dcp", "deepspeed", "accelerate", "timm", "fairseq" or "lightning".
        step: The number of finished optimizer updates, or None if the checkpoint doesn't say.
        epoch: The epoch to go on in, from 0, or None if the checkpoint doesn't say.
        metrics: The numbers that were saved or recorded with it, by name.
        history: A dict for each start of its run.
        partial: Whether it holds only some of its run's components.
        components: The names of its components.

    Example:
        relight.save({"model": model}, "checkpoints/warm", step=500, metrics={"loss": 2.5})
        checkpoint = relight.open("checkpoints/warm")
        print(checkpoint.step, checkpoint.metrics["loss"], list(checkpoint.read("model")))
    """

    def __init__(self, found: "Commit | Source") -> None:
        self._found = found
        facts = found.root if isinstance(found, Commit) else found
        self.path: str = found.location if isinstance(found, Commit) else found.path
        self.format: str = facts.format
        self.step: int | None = facts.step
        self.epoch: int | None = facts.epoch
        self.metrics: dict[str, float] = dict(found.metrics)
        self.history: list[Mapping[str, Any]] = list(facts.history)
        self.partial: bool = facts.partial
        self.components: list[str] = [n for n in facts.components if n not in (GENERATORS, GRADIENTS)]

    @property
    def config(self) -> Any:
        """The settings that were saved with it, as a dict, or None."""
        from relight._api.plain_config import without_nodes

        return without_nodes(self._source.config)

    @functools.cached_property
    def files(self) -> Mapping[str, bytes]:
        """Its side files, such as a tokenizer, from their names to their bytes. Each is read when it is asked for.

        They are those that `files=` gave, or the other files in another tool's folder.
        """
        from relight._api.side_files import CheckpointFiles

        return CheckpointFiles(self._source)

    def read(self, component: str) -> Any:
        """Reads the state of the `component` with that name, with whole tensors on the CPU."""
        from relight._state.values import materialize

        if component not in self.components and component not in self._source.aliases:
            raise ValueError(f"{self.path} has no component {component!r}; it has {', '.join(self.components)}")
        return materialize(self._source, self._source.tree(component))

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Adds `metrics` to the checkpoint. Any process may, also while the run is being written.

        They are names and numbers, as for `relight.save`, and the run's `Best` and `best` go by them. It raises
        `CheckpointNotFoundError` if the checkpoint has been pruned or replaced.
        """
        from relight._api.labels import metrics_of

        commit = self._found
        if not isinstance(commit, Commit):
            raise UnsupportedFormatError(f"{self.path} is a {self.format} checkpoint, which has no place for metrics.")
        stored = commits.stored_metrics(metrics_of(metrics))
        current = [copy for copy in commit.others if copy.name == schema.ROOT]
        beside = [copy for copy in commit.others if copy.name != schema.ROOT]
        with contextlib.ExitStack() as stack:
            run = commit.folder.parent().parent() if commit.joined_at else commit.folder.parent()
            is_in_run = commits.is_step_of_run(commit.folder)
            # A root that is rewritten while it is being pruned could come back without its files.
            if is_in_run and not stack.enter_context(Hold(run)).take(commit):
                raise CheckpointNotFoundError(f"{self.path} has been pruned or replaced, so nothing was recorded.")
            revised, *others = [commits.add_metrics(copy, stored) for copy in [commit, *current]]
        self._found = dataclasses.replace(revised, others=(*others, *beside), joined_at=commit.joined_at)
        self.metrics |= self._found.metrics

    def verify(self) -> None:
        """Reads every byte, and raises `CorruptCheckpointError` if any is damaged."""
        found = self._found
        if isinstance(found, Commit):  # the root may have been damaged since it was read
            commits.read_commit(found.folder, found.name)
        lines = []
        for damage in self._source.damage():
            lines.append(f"{damage.problem} It holds {shorten(damage.tensors)}." if damage.tensors else damage.problem)
        if lines:
            raise CorruptCheckpointError("\n".join(lines))

    @functools.cached_property
    def _source(self) -> "Source":
        return source_of(self._found)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what has been opened, which holds locks, so that another process can be sent a checkpoint."""
        return {name: value for name, value in vars(self).items() if name not in ("_source", "files")}

    def __fspath__(self) -> str:
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and (self.path, self.step) == (other.path, other.step)

    def __hash__(self) -> int:
        return hash((self.path, self.step))

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}, {self.format}, step {self.step}>"


def open(path: Location, *, storage_options: StorageOptions = None) -> Checkpoint:
    """Opens a checkpoint of any format, to look at it. It reads no tensor, and is never collective.

    Args:
        path: One of our checkpoints, a run folder (for its newest whole checkpoint), or another tool's file or
            folder. It may be a bucket's URL.
        storage_options: Credentials and other settings for a bucket.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `path`.
        UnsupportedFormatError: What is there is in no format that relight reads.

    Example:
        relight.save({"model": model}, "checkpoints/warm", step=500)
        assert relight.open("checkpoints/warm").components == ["model"]
    """
    return Checkpoint(find(path, storage_options))


def list_checkpoints(directory: Location, *, storage_options: StorageOptions = None) -> list[Checkpoint]:
    """A run's committed checkpoints, oldest commit first. One whose root is damaged is left out, with a warning.

    Args:
        directory: The run's folder or URL. The list is empty if it doesn't exist.
        storage_options: Credentials and other settings for a bucket.

    Example:
        for checkpoint in relight.list_checkpoints("runs/first"):
            print(checkpoint.step, checkpoint.metrics)
    """
    folder = locate(directory, storage_options)
    found = parts.scan(folder)
    if not (found.commits or found.unreadable) and commits.is_checkpoint(folder):
        return [Checkpoint(commits.read_commit(folder))]
    warn_of_unreadable(found)
    return [Checkpoint(commit) for commit in parts.arrived(found.commits)]


def commit_of(checkpoint: Checkpoint) -> Commit:
    """The root behind one of our own checkpoints."""
    assert isinstance(checkpoint._found, Commit)
    return checkpoint._found


def find(path: Location, storage_options: StorageOptions = None) -> "Commit | Source":
    """The checkpoint that `path` means: a `Commit` if it is ours, and otherwise an opened `Source`."""
    if isinstance(path, Checkpoint):
        return path._found
    folder = locate(path, storage_options)
    names_our_file = folder.name == schema.ROOT or folder.name.startswith("index-")
    if names_our_file and commits.is_checkpoint(folder.parent()):
        folder = folder.parent()
    if commits.is_checkpoint(folder):
        return commits.read_commit(folder)
    found = parts.scan(folder)
    if found.commits or found.unreadable:
        return _newest(found, folder)
    names: Sequence[str] = list(folder.entries())
    if not names and (joined := parts.find_step(folder)):
        return joined
    if any(map(schema.attempt_of, names)) or any(commits.holds_only_ours(step) for step in found.rootless):
        raise CheckpointNotFoundError(
            f"{folder} holds no checkpoint, only files without a {schema.ROOT}: a save there is under way, was cut "
            "short, or was copied in part."
        )
    from relight._foreign.detection import open_foreign  # here, because it imports torch

    return open_foreign(folder)


def open_source(path: Location, storage_options: StorageOptions = None) -> "Source":
    """The lazy reader for the checkpoint that `path` means."""
    return source_of(find(path, storage_options))


def source_of(found: "Commit | Source") -> "Source":
    """The lazy reader for what `find` returned."""
    from relight._native.reader import NativeSource  # here, because it imports torch

    return NativeSource(found) if isinstance(found, Commit) else found


def warn_of_unreadable(found: Scan) -> None:
    for folder, error in found.unreadable:
        warnings.warn(f"Passing over {folder}, which is corrupt: {error}", CheckpointWarning, stacklevel=3)


def _newest(found: Scan, run: Folder) -> Commit:
    """The newest whole checkpoint of a run."""
    if whole := [commit for commit in found.current if not commit.root.partial]:
        warn_of_unreadable(found)
        return parts.newest(whole)
    if found.unreadable:
        raise found.unreadable[-1].error
    raise CheckpointNotFoundError(
        f"{run} holds only partial checkpoints. Name one, such as {found.commits[-1].folder}."
    )
