"""Lightning takes a checkpoint's path to be a file, and ours are folders. This is where the two differ."""

import os
import warnings
from collections.abc import Callable

from relight._api.single_folder import SingleFolder
from relight._base.errors import CheckpointNotFoundError, CheckpointWarning
from relight._native import commits
from relight._native.commits import Commit
from relight._native.committer import Destination, Label
from relight._ranks.world import Meeting
from relight._storage import Folder
from relight._storage.local import LocalFolder

_MARK = ".relight-new"
# The file that Lightning's sharded strategies write last, beside those of DCP.
_LAST_FILE = "meta.pt"


class CheckpointPath:
    """The `SaveTarget` for a path that Lightning names, where there may be a checkpoint of its own, or a link.

    A folder can't be renamed over those. So the checkpoint is then written under another name, which
    `ckpt_path="last"` finds too, and takes their place once it is whole.

    Args:
        before_clearing: Called on rank 0 when the new checkpoint is durable, and the one that it replaces is yet whole.
        on_commit: Called on rank 0 with the new checkpoint.
    """

    def __init__(
        self, folder: Folder, before_clearing: Callable[[Folder], None], on_commit: Callable[[Commit], None]
    ) -> None:
        self._folder = folder
        self._before_clearing = before_clearing
        self._on_commit = on_commit
        self._written = folder
        self._target = SingleFolder(folder)

    @property
    def location(self) -> str:
        return self._folder.location

    def reserve(self, label: Label, meeting: Meeting) -> Destination:
        # One rank looks, since the others' view of a shared disk may lag.
        if meeting.ask_first(lambda: _is_file_or_link(self._folder) or _is_sharded_folder(self._folder)):
            stem, suffix = os.path.splitext(self._folder.name)
            self._written = self._folder.parent().child(stem + _MARK + suffix)
            self._target = SingleFolder(self._written)
        return self._target.reserve(label, meeting)

    def finish(self, published: Commit | None) -> None:
        if published is None:
            self._target.finish(None)
            return
        self._before_clearing(self._folder)
        self._target.finish(published)
        if self._written is not self._folder:
            assert isinstance(self._written, LocalFolder) and isinstance(self._folder, LocalFolder)
            remove(self._folder)
            os.rename(self._written.path, self._folder.path)
            self._folder.parent().sync()
        self._on_commit(Commit(self._folder, published.root, published.data))

    def abort(self) -> None:
        self._target.abort()


def _is_file_or_link(folder: Folder) -> bool:
    return isinstance(folder, LocalFolder) and (os.path.islink(folder.path) or os.path.isfile(folder.path))


def _is_sharded_folder(folder: Folder) -> bool:
    """Whether it holds what one of Lightning's sharded strategies writes, or a part of that, and nothing else."""
    names = folder.entries() if isinstance(folder, LocalFolder) else {}
    return bool(names) and all(name in (_LAST_FILE, ".metadata") or name.endswith(".distcp") for name in names)


def is_cut_short(folder: Folder) -> bool:
    """Whether a folder has only what an unfinished save leaves, ours or Lightning's."""
    if _is_sharded_folder(folder):
        return folder.stat(_LAST_FILE) is None
    return not commits.is_checkpoint(folder) and commits.holds_only_ours(folder)


def remove(folder: Folder) -> None:
    """Deletes a file, a link, a sharded checkpoint of Lightning's, or what is ours in a folder."""
    entry = folder.own_entry()
    if _is_file_or_link(folder) or (entry and not entry.is_folder):
        folder.parent().delete([folder.name])
    elif commits.is_checkpoint(folder):
        SingleFolder(folder).remove()
    elif _is_sharded_folder(folder):
        folder.delete([_LAST_FILE])  # It goes first, so that what a kill leaves isn't taken for a checkpoint.
        folder.delete(folder.entries())
        folder.delete_if_empty()


def is_resumable(commit: Commit) -> bool:
    """False for a checkpoint that was saved with `save_weights_only`."""
    return "callbacks" in commit.root.components


def whole_or_earlier(folder: Folder) -> Folder:
    """`folder`, or what came before it if Lightning takes it for the newest and its first write was cut short."""
    parent = folder.parent()
    entry = parent.stat(folder.name)
    is_last = folder.name.startswith(("last", "hpc_ckpt_")) and entry is not None and entry.is_folder
    if not (is_last and is_cut_short(folder)):
        return folder
    earlier = parent.child(folder.name.replace(_MARK, ""))
    if _MARK not in folder.name or not parent.stat(earlier.name):
        others = (parent.child(name) for name, each in parent.entries().items() if each.is_folder)
        beside = [commits.find_commit(other) for other in others if commits.is_checkpoint(other)]
        found = [commit for commit in beside if isinstance(commit, Commit)]
        if not found:
            raise CheckpointNotFoundError(
                f"{folder} was cut short while it was written, and no whole relight checkpoint is beside it. Name "
                "another as ckpt_path, or delete it to start afresh."
            )
        earlier = max(found, key=lambda commit: (is_resumable(commit), commit.root.time)).folder
    warnings.warn(f"{folder} was cut short while it was written. Taking {earlier} instead.", CheckpointWarning, 3)
    return earlier
