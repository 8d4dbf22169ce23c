"""Recognises another tool's checkpoint by its content, and opens it."""

import re
import warnings
from collections.abc import Mapping

from relight._base.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    UnsupportedFormatError,
)
from relight._base.memory import collector_paused
from relight._base.text import shorten
from relight._foreign.files.file_kinds import HEAD_SIZE, read_file
from relight._foreign.files.safetensors import SafetensorsDict, is_safetensors
from relight._foreign.limits import parsing
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.run_folders import newest_first
from relight._foreign.source import Arrangement, ForeignSource
from relight._foreign.tools import accelerate, dcp, fairseq, handwritten, lightning, pipeline, pretrained, timm, trainer
from relight._foreign.tools.deepspeed import folder as deepspeed
from relight._source.source import Source
from relight._storage import SNAPSHOTS, Entry, Folder

# These are tried in order, and each returns None for a checkpoint that its tool didn't write. The order matters:
# Accelerate's folder has a model.safetensors too, and Lightning's dict can have timm's keys too.
_FOLDER_OPENERS = (
    dcp.open_folder,
    accelerate.open_folder,
    trainer.open_folder,
    deepspeed.open_folder,
    pipeline.open_folder,
)
_DICT_ARRANGERS = (lightning.arrange, fairseq.arrange, timm.arrange)

_CHECKPOINT_FILE = re.compile(r".*\.(pt|pth|tar|ckpt|bin|pkl|safetensors|index\.json)")


@collector_paused()
def open_foreign(folder: Folder) -> Source:
    """Opens the file or folder that `folder` names, which the caller has found not to be relight's."""
    parent = folder.parent()
    entry = parent.stat(folder.name) if folder.name else None
    if entry and not entry.is_folder:
        return _open_file(parent, folder.name)
    entries = folder.entries()
    source = _open_folder(folder, entries) or _open_newest(folder, entries)
    if source is None:
        raise _no_checkpoint_error(folder, entries)
    return source


def is_checkpoint(folder: Folder) -> bool:
    """Says whether a folder is itself some tool's checkpoint, even a damaged or unreadable one, and not only a run."""
    try:
        return _open_folder(folder, folder.entries()) is not None
    except (CorruptCheckpointError, UnsupportedFormatError):
        return True


def _open_folder(folder: Folder, entries: Mapping[str, Entry]) -> Source | None:
    for open_folder in _FOLDER_OPENERS:
        if source := open_folder(folder, entries):
            return source
    return None


def _open_newest(run: Folder, entries: Mapping[str, Entry]) -> Source | None:
    """Opens the newest whole checkpoint of a run, and warns of each newer one. It is None if there is no such run."""
    problems = []
    damage: list[CorruptCheckpointError] = []
    for name in newest_first(run, entries):
        try:
            source = _open_whole(run.child(name)) if name in entries else None
        except CorruptCheckpointError as error:
            damage.append(error)
            problems.append(str(error))
            continue
        if source is None:
            problems.append(f"{name} is missing, or holds no checkpoint.")
            continue
        for problem in problems:
            warnings.warn(f"Passing over a newer checkpoint of {run}: {problem}", CheckpointWarning, stacklevel=2)
        return source
    if damage:
        raise damage[0]
    return None


def _open_whole(folder: Folder) -> Source | None:
    source = _open_folder(folder, folder.entries())
    if source and source.unfinished:
        raise CorruptCheckpointError(f"{source.unfinished} To read what it does hold, give its own path.")
    return source


def _open_file(folder: Folder, name: str) -> Source:
    """Opens one file. A file that is only a piece or an index of a checkpoint stands for that whole checkpoint."""
    if name == dcp.METADATA or name.endswith(".distcp"):
        return open_foreign(folder)
    if name.endswith(".json") and _is_index(folder, name):
        return trainer.open_weights(folder, folder.entries(), name)
    path = folder.path_of(name)
    file = read_file(folder, name)
    with parsing(path):
        arrangement = _arrange(file.value, path)
    return ForeignSource(path, arrangement, pretrained.as_loaded(file.value), [file])


def _is_index(folder: Folder, name: str) -> bool:
    head = folder.read(name, HEAD_SIZE)
    # A safetensors file starts with the length of its header, whose first byte can happen to be a brace.
    return head.lstrip().startswith(b"{") and not is_safetensors(head)


def _arrange(value: object, path: str) -> Arrangement:
    """Finds the components in a file's value, by the keys of the tool that wrote it or else by common habits."""
    if isinstance(value, SafetensorsDict):
        return pretrained.arrange(value)
    stored = unwrapped(value)
    if isinstance(stored, dict):
        deepspeed.refuse_placeholders(path, stored)
        for arrange in _DICT_ARRANGERS:
            if arrangement := arrange(stored):
                return arrangement
    return handwritten.arrange(value, "torch")


def _no_checkpoint_error(folder: Folder, entries: Mapping[str, Entry]) -> CheckpointError:
    names = sorted(name for name in entries if not name.startswith(".") and name != SNAPSHOTS)
    if not names:
        return CheckpointNotFoundError(f"There is no checkpoint at {folder}. Check the path.")
    likely = [name for name in names if entries[name].is_folder or _CHECKPOINT_FILE.fullmatch(name)]
    shown = shorten(likely or names)
    advice = "Give the path of the one that you want" if likely else "Check the path"
    return UnsupportedFormatError(f"{folder} is not itself a checkpoint: it is a folder of {shown}. {advice}.")
