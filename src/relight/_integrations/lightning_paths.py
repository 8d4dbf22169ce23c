"""Lightning takes a checkpoint's path to be a file, and ours are folders. This is where the two differ."""

import os
import warnings

from relight._base.errors import CheckpointNotFoundError, CheckpointWarning
from relight._native import commits
from relight._native.commits import Commit
from relight._storage import Folder
from relight._storage.local import LocalFolder

_MARK = ".relight-new"


def stand_in(folder: Folder) -> Folder | None:
    """Where to write instead, if a file or a link has the folder's name. `ckpt_path="last"` finds that name too."""
    if not (isinstance(folder, LocalFolder) and (os.path.islink(folder.path) or os.path.isfile(folder.path))):
        return None
    stem, suffix = os.path.splitext(folder.name)
    return folder.parent().child(stem + _MARK + suffix)


def take_place(written: Folder, folder: Folder) -> None:
    """A folder can't be renamed over a file. Between these two steps, the checkpoint is whole under its other name."""
    assert isinstance(written, LocalFolder) and isinstance(folder, LocalFolder)
    folder.parent().delete([folder.name])
    os.rename(written.path, folder.path)
    folder.parent().sync()


def remove(folder: Folder) -> None:
    """Deletes a file, a link, or what is ours in a folder."""
    entry = folder.parent().stat(folder.name)
    if stand_in(folder) or (entry and not entry.is_folder):
        folder.parent().delete([folder.name])
    elif commits.is_checkpoint(folder):
        with folder.lock():
            if isinstance(commit := commits.find_commit(folder), Commit):
                commits.remove(commit)
        folder.delete_if_empty()


def whole(folder: Folder) -> Folder:
    """`folder`, or what came before it if it is the "last" checkpoint and its first write was cut short."""
    parent = folder.parent()
    entry = parent.stat(folder.name)
    if not (folder.name.startswith("last") and entry and entry.is_folder and commits.holds_only_ours(folder)):
        return folder
    earlier = parent.child(folder.name.replace(_MARK, ""))
    if _MARK not in folder.name or not parent.stat(earlier.name):
        others = (parent.child(name) for name, each in parent.entries().items() if each.is_folder)
        found = [
            c
            for other in others
            if commits.is_checkpoint(other) and isinstance(c := commits.find_commit(other), Commit)
        ]
        if not found:
            raise CheckpointNotFoundError(
                f"{folder} was cut short while it was written, and no whole relight checkpoint is beside it. Name "
                "another as ckpt_path, or delete it to start afresh."
            )
        # One that was saved with `save_weights_only` has no callbacks, and can't be resumed from.
        earlier = max(found, key=lambda commit: ("callbacks" in commit.root.components, commit.root.time)).folder
    warnings.warn(f"{folder} was cut short while it was written. Taking {earlier} instead.", CheckpointWarning, 3)
    return earlier
