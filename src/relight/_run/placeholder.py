"""The file by which a node that has joined a run, and has none of its checkpoints yet, knows that the run isn't new.

Without it, a job that loses its other nodes before the next save would find only empty folders, and start afresh.
"""

import contextlib
import warnings

from relight._base.errors import CheckpointWarning, StorageError
from relight._storage import Folder

_NAME = "_relight-elsewhere"  # With no dot, `rm -r run/*` takes it too.
_TEXT = b"This folder belongs to a run whose checkpoints are on other nodes. The next save deletes this file.\n"


def find(folder: Folder) -> str | None:
    """The path of the file, if the run's `folder` on this node has it."""
    return folder.path_of(_NAME) if folder.stat(_NAME) else None


def leave(folder: Folder) -> None:
    try:
        if not find(folder):
            folder.write(_NAME, _TEXT)
            folder.sync()
    except StorageError as error:
        message = f"If the other nodes are lost before the next save, the run will be taken for a new one: {error}"
        warnings.warn(message, CheckpointWarning, stacklevel=1)


def remove(folder: Folder) -> None:
    with contextlib.suppress(StorageError):  # Beside a checkpoint, the file has no effect.
        folder.delete([_NAME])
