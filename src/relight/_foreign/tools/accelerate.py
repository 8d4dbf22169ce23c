"""Opens what `Accelerator.save_state` writes: a folder with a file, or under FSDP a DCP folder, for each object."""

import dataclasses
import re
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from relight._base.errors import UnsupportedFormatError
from relight._foreign.component_names import dig, numbered
from relight._foreign.files.file_kinds import read_file
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import damaged, parsing
from relight._foreign.rank_generators import GeneratorFiles, SourceWithGenerators, names_by_rank
from relight._foreign.source import Arrangement
from relight._foreign.tools import dcp, pretrained, trainer
from relight._foreign.tools.deepspeed.folder import Save, read_inner_save
from relight._source.source import Source
from relight._storage import Entry, Folder

# The kind of component that each file holds. A pattern's group is the object's number, which the first may lack.
# Where two files would be the same component, the earlier pattern wins.
_FILE_KINDS = {
    r"model(?:_(\d+))?\.safetensors": "model",
    r"pytorch_model(?:_fsdp)?(?:_(\d+))?\.bin": "model",
    r"pytorch_model_fsdp_(\d+)": "model",
    r"optimizer(?:_(\d+))?\.bin": "optimizer",
    r"optimizer_(\d+)": "optimizer",
    r"scheduler(?:_(\d+))?\.bin": "scheduler",
    r"scaler()\.pt": "scaler",
    r"dl_state_dict(?:_(\d+))?\.bin": "loader",
    r"sampler(?:_(\d+))?\.bin": "sampler",
    r"custom_checkpoint_(\d+)\.pkl": "custom",
}
_GENERATOR_FILE = r"random_states_(\d{1,7})\.pkl"
_RANK_FILE = re.compile(r"(pytorch_model_fsdp|optimizer)(_\d+)?_rank\d+\.bin")
# Accelerate's key for the state of each of the global random generators.
GENERATORS = {
    "python": "random_state",
    "numpy": "numpy_random_seed",
    "torch": "torch_manual_seed",
    "cuda": "torch_cuda_manual_seed",
    "xpu": "torch_xpu_manual_seed",
    "mps": "torch_mps_manual_seed",
    "xla": "xm_seed",
}


def open_folder(folder: Folder, entries: Mapping[str, Entry]) -> Source | None:
    """Opens the folder, or returns None if Accelerate didn't write it."""
    generator_files = names_by_rank(entries, _GENERATOR_FILE)
    is_accelerates = generator_files or "optimizer.bin" in entries or "pytorch_model_fsdp_0" in entries
    if not is_accelerates:
        return None
    private_files = [name for name in entries if _RANK_FILE.fullmatch(name)]
    if private_files:
        raise UnsupportedFormatError(
            f"{folder} has a private file for each rank ({min(private_files)}), which only the same job can put "
            "together. Save it with FULL_STATE_DICT or SHARDED_STATE_DICT."
        )
    components: dict[str, Any] = {}
    files: dict[str, FileMetadata] = {}
    for component, (name, kind) in _component_files(entries).items():
        if entries[name].is_folder:
            files[name] = _read_dcp_folder(folder.child(name))
            with parsing(folder.path_of(name)):
                components[component] = files[name].value[kind]
        else:
            files[name] = read_file(folder, name)
            components[component] = pretrained.with_ties(files[name].value)
    contents = {name.partition(".")[0]: pretrained.as_loaded(file.value) for name, file in files.items()}
    arrangement = Arrangement("accelerate", components)
    all_files = list(files.values())
    if "model" not in components and (save := read_inner_save(folder, entries)):
        arrangement = dataclasses.replace(save.arrangement, parts=save.arrangement.parts | components)
        contents = save.arrangement.parts | contents
        all_files += save.files
    # Under FSDP, Trainer has Accelerate write only the model and the optimizer, and adds the rest under its own names.
    if not generator_files and trainer.is_trainers_checkpoint(folder, entries):
        return trainer.with_trainer_files(folder, entries, contents, Save(arrangement, all_files))
    return _AccelerateSource(arrangement, contents, all_files, GeneratorFiles(folder, generator_files, GENERATORS))


class _ComponentFile(NamedTuple):
    """The file or DCP folder that holds one component."""

    name: str
    kind: str  # such as "optimizer", which is also the key that a DCP folder has the state under


def _component_files(entries: Mapping[str, Entry]) -> dict[str, _ComponentFile]:
    chosen: dict[str, _ComponentFile] = {}
    for pattern, kind in _FILE_KINDS.items():
        numbered_names = []
        for name in entries:
            if match := re.fullmatch(pattern, name):
                numbered_names.append((int(match[1] or 0), name))
        for index, name in sorted(numbered_names):
            component = f"custom_{index}" if kind == "custom" else numbered(kind, index)
            chosen.setdefault(component, _ComponentFile(name, kind))
    return chosen


def _read_dcp_folder(folder: Folder) -> FileMetadata:
    if not folder.stat(dcp.METADATA):
        raise damaged(folder.location, f"it has no {dcp.METADATA}")
    return dcp.read_folder(folder)


class _AccelerateSource(SourceWithGenerators):
    """An opened folder of Accelerate's, whose files of generators also hold its count of micro-batches."""

    def __init__(
        self, arrangement: Arrangement, contents: Any, files: list[FileMetadata], generator_files: GeneratorFiles
    ) -> None:
        folder, names, _ = generator_files
        generator_classes: Set[str] = frozenset()
        if names:
            first = read_file(folder, names[min(names)])
            generator_classes = first.classes
            # Accelerate's `step` counts micro-batches and starts again with each epoch, so it isn't relight's step.
            micro_batches = dig(first.value, "step")
            if micro_batches is not None:
                parts = arrangement.parts | {"extra": {"step": micro_batches}}
                arrangement = dataclasses.replace(arrangement, parts=parts)
        super().__init__(arrangement, contents, files, generator_files)
        self.classes = sorted({*self.classes, *generator_classes})

    def contents(self, rank: int | None = None) -> Any:
        contents = dict(super().contents())
        folder, names, _ = self._generator_files
        for name in names.values():
            contents[name.removesuffix(".pkl")] = read_file(folder, name).value
        return contents
