"""Tells which files in another tool's folder are side files, and which are the checkpoint itself."""

import collections
import re
from collections.abc import Collection, Sequence

import torch

from relight._foreign.files.checked_file import CheckedFile
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.files.safetensors import SafetensorsDict
from relight._foreign.run_folders import is_numbered
from relight._native import commits
from relight._source.publications import Publication
from relight._source.side_files import MAX_COUNT, MAX_SIZE, StoredFiles, is_safe
from relight._source.stored_tensors import WholeTensor
from relight._storage import LOCK, Folder, folder_walk
from relight._storage.folder_walk import Found

# A model's weights or their index, as Hugging Face's libraries name them.
WEIGHTS = re.compile(
    r"(?P<stem>(diffusion_)?(pytorch_)?model|adapter_model|pytorch_lora_weights)"
    r"([-._][^/]*)?\.(safetensors|bin)(\.index[^/]*\.json)?"
)
_WEIGHTS_FOR_OTHER_RUNTIMES = re.compile(r".*\.(h5|msgpack|ot|onnx|onnx_data|gguf|tflite)(\.index\.json)?")
# What tools write about their own files. It means nothing beside files that were written in another way.
_BOOKKEEPING = re.compile(r"latest|zero_to_(fp32|torch)\.py")

_ASTRAY = "they are links that lead outside the folder, or have names that could"
_OTHER_WEIGHTS = "they are other checkpoints, or the weights in another form"
_OVER_THE_LIMIT = f"they would take the side files over {MAX_SIZE >> 20} MiB or {MAX_COUNT:,} files"


def list_side_files(top: Folder, own_paths: Collection[str]) -> StoredFiles:
    """Lists what a folder holds besides the checkpoint, which was read from the files at `own_paths`."""
    own = {path.removeprefix(top.path_of("")) for path in own_paths}
    own_folders = {name.rpartition("/")[0] for name in own} | {""}
    passed_over: dict[str, list[str]] = collections.defaultdict(list)
    candidates: list[Found] = []

    def should_enter(found: Found) -> bool:
        # Weights may lie in a folder that also has a data set, which would take minutes to list.
        return len(candidates) < MAX_COUNT and _may_hold_side_files(found)

    for found in folder_walk.walk(top, should_enter):
        folder_name = found.name.rpartition("/")[0]
        if found.name in own or found.name in own_folders or _BOOKKEEPING.fullmatch(found.name):
            continue
        is_in_place_of_ours = folder_name in own_folders and WEIGHTS.fullmatch(found.base_name)
        if found.is_astray or not is_safe(found.name):
            passed_over[_ASTRAY].append(found.name.encode(errors="replace").decode())
        elif found.entry.is_folder and len(candidates) >= MAX_COUNT:
            passed_over[_OVER_THE_LIMIT].append(found.name)
        elif found.entry.is_folder or is_in_place_of_ours or _WEIGHTS_FOR_OTHER_RUNTIMES.fullmatch(found.name):
            passed_over[_OTHER_WEIGHTS].append(found.name)
        else:
            candidates.append(found)

    contents: dict[str, WholeTensor] = {}
    room = MAX_SIZE
    for found in sorted(candidates, key=_priority):
        size = found.entry.size
        if size > room or len(contents) == MAX_COUNT:
            passed_over[_OVER_THE_LIMIT].append(found.name)
            continue
        room -= size
        contents[found.name] = WholeTensor(torch.uint8, (size,), CheckedFile(found.folder, found.base_name, size), 0)
    return StoredFiles(dict(sorted(contents.items())), dict(passed_over))


def publications_of(top: Folder, files: Sequence[FileMetadata], components: Collection[str]) -> dict[str, Publication]:
    """Records where a Hugging Face folder had each model's weights, so that an export can put them there again."""
    publications = {}
    for file in files:
        folder_name, _, name = min(file.paths, default="").removeprefix(top.path_of("")).rpartition("/")
        match = WEIGHTS.fullmatch(name)
        component = folder_name or "model"
        if match is None or component not in components or not is_safe(component):
            continue
        stem = "model" if match["stem"] == "pytorch_model" else match["stem"]
        header = file.value.metadata if isinstance(file.value, SafetensorsDict) else {}
        # diffusers keeps a LoRA's settings in the header. Other entries name ties, or describe the old files.
        metadata = {key: text for key, text in header.items() if key == "lora_adapter_metadata"}
        if folder_name or stem != "model":
            publications[component] = Publication(stem=stem, folder=folder_name or None, metadata=metadata)
    return publications


def _may_hold_side_files(found: Found) -> bool:
    child = found.folder.child(found.base_name)
    return is_safe(found.name) and not (
        is_numbered(found.base_name) or child.stat(LOCK) or commits.is_checkpoint(child)
    )


def _priority(found: Found) -> tuple[int, int]:
    """Where not everything fits, the files nearest the top are kept, and of those the smallest."""
    return found.name.count("/"), found.entry.size
