"""Save the whole state of a PyTorch training run, and bring it back exactly.

This is everything that is public. Names are loaded on first use, so that importing relight doesn't import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from relight._base import VERSION as __version__
from relight._base.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    Preempted,
    RankError,
    RunConflictError,
    StateMismatchError,
    StorageError,
    UnsupportedFormatError,
    UnsupportedValueError,
)

if TYPE_CHECKING:
    from relight._api.average import average
    from relight._api.checkpoint import Checkpoint, list_checkpoints, open
    from relight._api.convert import Converted, convert
    from relight._api.follow import follow
    from relight._api.registration import register, stages, trainable
    from relight._api.restore import load, restore
    from relight._api.save import save
    from relight._base.tree import Opaque
    from relight._data.dataloader import DataLoader
    from relight._data.resumable import resumable
    from relight._run.checkpointer import Checkpointer
    from relight._run.memory.option import Memory
    from relight._run.retention import Best, Every, Last
    from relight._state.report import Restored

__all__ = [
    "Best", "Checkpoint", "CheckpointError", "CheckpointNotFoundError", "CheckpointWarning", "Checkpointer",
    "Converted", "CorruptCheckpointError", "DataLoader", "Every", "Last", "Memory", "Opaque", "Preempted", "RankError",
    "Restored", "RunConflictError", "StateMismatchError", "StorageError", "UnsupportedFormatError",
    "UnsupportedValueError", "__version__", "average", "convert", "follow", "list_checkpoints", "load", "open",
    "register", "restore", "resumable", "save", "stages", "trainable",
]  # fmt: skip

# The module that each name is loaded from.
_HOMES = {
    "_api.average": ("average",),
    "_api.checkpoint": ("Checkpoint", "list_checkpoints", "open"),
    "_api.convert": ("Converted", "convert"),
    "_api.follow": ("follow",),
    "_api.registration": ("register", "stages", "trainable"),
    "_api.restore": ("load", "restore"),
    "_api.save": ("save",),
    "_base.tree": ("Opaque",),
    "_data.dataloader": ("DataLoader",),
    "_data.resumable": ("resumable",),
    "_run.checkpointer": ("Checkpointer",),
    "_run.memory.option": ("Memory",),
    "_run.retention": ("Best", "Every", "Last"),
    "_state.report": ("Restored",),
}
_SUBMODULES = ("accelerate", "dcp", "distributed", "lightning", "transformers")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"relight.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"relight.{home}"), name))
    raise AttributeError(f"module 'relight' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
