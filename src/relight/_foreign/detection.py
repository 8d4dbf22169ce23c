"""Recognises another tool's checkpoint by its content."""

import re
from collections.abc import Mapping

from relight._base.errors import CheckpointError, CheckpointNotFoundError, UnsupportedFormatError
from relight._base.memory import collector_paused
from relight._foreign.files.file_kinds import HEAD, read_file
from relight._foreign.files.safetensors import Weights, is_safetensors
from relight._foreign.limits import parsing
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.source import Arrangement, ForeignSource
from relight._foreign.tools import accelerate, dcp, fairseq, handwritten, lightning, pretrained, timm
from relight._source.source import Source
from relight._storage import Entry, Folder

# Each gives None for what isn't its own. Lightning has timm's keys too, and Accelerate has a model.safetensors.
_FOLDERS = (dcp.open_folder, accelerate.open_folder, pretrained.open_folder)
_DICTS = (lightning.layout, fairseq.layout, timm.layout)

_CANDIDATE = re.compile(r".*\.(pt|pth|tar|ckpt|bin|pkl|safetensors|index\.json)")


@collector_paused()
def open_foreign(folder: Folder) -> Source:
    """Opens the file or folder that `folder` names, which isn't relight's."""
    parent = folder.parent()
    entry = parent.stat(folder.name) if folder.name else None
    if entry and not entry.is_folder:
        return _open_file(parent, folder.name)
    entries = folder.entries()
    for open_folder in _FOLDERS:
        if source := open_folder(folder, entries):
            return source
    raise _no_checkpoint(folder, entries)


def _open_file(folder: Folder, name: str) -> Source:
    if name == dcp.METADATA or name.endswith(".distcp"):
        return open_foreign(folder)
    if name.endswith(".json") and _is_index(folder, name):
        return pretrained.open_weights(folder, folder.entries(), name)
    path, loaded = folder.path_of(name), read_file(folder, name)
    with parsing(path):
        layout = _layout(loaded.value)
    return ForeignSource(path, layout, pretrained.as_loaded(loaded.value), [loaded])


def _is_index(folder: Folder, name: str) -> bool:
    head = folder.read(name, HEAD)
    return head.lstrip().startswith(b"{") and not is_safetensors(head)


def _layout(value: object) -> Arrangement:
    if isinstance(value, Weights):
        return pretrained.layout(value)
    if isinstance(stored := unwrapped(value), dict):
        for recognise in _DICTS:
            if layout := recognise(stored):
                return layout
    return handwritten.layout(value, "torch")


def _no_checkpoint(folder: Folder, entries: Mapping[str, Entry]) -> CheckpointError:
    names = sorted(name for name in entries if not name.startswith("."))
    if not names:
        return CheckpointNotFoundError(f"There is no checkpoint at {folder}. Check the path.")
    likely = [name for name in names if entries[name].is_folder or _CANDIDATE.fullmatch(name)]
    shown = ", ".join((likely or names)[:8]) + (", ..." if len(likely or names) > 8 else "")
    advice = "Give the path of the one that you want" if likely else "Check the path"
    return UnsupportedFormatError(f"{folder} is not itself a checkpoint: it is a folder of {shown}. {advice}.")
