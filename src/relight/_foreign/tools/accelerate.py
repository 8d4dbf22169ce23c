"""Opens what `Accelerator.save_state` writes: a folder with a file, or under FSDP a DCP folder, for each object."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.tree import map_tree
from relight._foreign.component_names import dig, numbered
from relight._foreign.files.file_kinds import read_file
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import damaged, parsing
from relight._foreign.pickles.plain_tree import plain
from relight._foreign.source import Arrangement, ForeignSource
from relight._foreign.tools import dcp, pretrained
from relight._source.source import Damage, Source
from relight._source.stored_tensors import StoredTensor
from relight._storage import Entry, Folder
from relight._torch.generators import from_library_states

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
_GENERATOR_FILE = re.compile(r"random_states_(\d{1,7})\.pkl")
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
    generator_files = _generator_files(entries)
    is_accelerates = generator_files or "optimizer.bin" in entries or "pytorch_model_fsdp_0" in entries
    if not is_accelerates:
        return None
    private_files = [name for name in entries if _RANK_FILE.fullmatch(name) or name == "zero_to_fp32.py"]
    if private_files:
        raise UnsupportedFormatError(
            f"{folder} has a private file for each rank ({min(private_files)}), which only the same job can put "
            "together. Save it with FULL_STATE_DICT or SHARDED_STATE_DICT; for DeepSpeed, run its zero_to_fp32.py."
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
    return _AccelerateSource(folder, components, files, generator_files)


def _generator_files(entries: Mapping[str, Entry]) -> dict[int, str]:
    """Returns the name of the file that holds each rank's random generators, in order of rank."""
    names = {}
    for name in entries:
        if match := _GENERATOR_FILE.fullmatch(name):
            names[int(match[1])] = name
    return dict(sorted(names.items()))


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


class _AccelerateSource(ForeignSource):
    """An opened folder of Accelerate's, which adds each rank's random generators to the components.

    There is a file of generators for every rank, so only the first is read on opening, and the others on request.
    """

    def __init__(
        self,
        folder: Folder,
        components: dict[str, Any],
        files: dict[str, FileMetadata],
        generator_files: dict[int, str],
    ) -> None:
        self._folder = folder
        self._generator_files = generator_files
        generator_classes: Set[str] = frozenset()
        if generator_files:
            first = read_file(folder, generator_files[min(generator_files)])
            generator_classes = first.classes
            # Accelerate's `step` counts micro-batches and starts again with each epoch, so it isn't relight's step.
            micro_batches = dig(first.value, "step")
            if micro_batches is not None:
                components = components | {"extra": {"step": micro_batches}}
        contents = {name.partition(".")[0]: pretrained.as_loaded(file.value) for name, file in files.items()}
        super().__init__(folder.location, Arrangement("accelerate", components), contents, list(files.values()))
        self.classes = sorted({*self.classes, *generator_classes})
        self.world_size = max(generator_files) + 1 if generator_files else None

    def contents(self, rank: int | None = None) -> Any:
        contents = dict(super().contents())
        for name in self._generator_files.values():
            contents[name.removesuffix(".pkl")] = read_file(self._folder, name).value
        return contents

    def generators(self, rank: int) -> dict[str, Any] | None:
        if rank not in self._generator_files:
            return None
        name = self._generator_files[rank]
        with parsing(self._folder.path_of(name)):
            stored = plain(read_file(self._folder, name).value)
            states = map_tree(self._read_if_tensor, stored)
            return from_library_states(**{ours: states.get(theirs) for ours, theirs in GENERATORS.items()})

    def damage(self) -> Iterator[Damage]:
        yield from super().damage()
        for name in self._generator_files.values():
            try:
                yield from read_file(self._folder, name).damage()
            except CorruptCheckpointError as error:
                yield Damage(self._folder.path_of(name), str(error))

    def _read_if_tensor(self, leaf: Any) -> Any:
        return self._read(leaf) if isinstance(leaf, StoredTensor) else leaf
