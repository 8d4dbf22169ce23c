"""`Accelerator.save_state`: a folder with a file, or under FSDP a DCP folder, for each object."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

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

# In order of preference, where two files would be the same component.
_PARTS = {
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
_RANDOM = re.compile(r"random_states_(\d{1,7})\.pkl")
_RANK_FILE = re.compile(r"(pytorch_model_fsdp|optimizer)(_\d+)?_rank\d+\.bin")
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
    random_files = {int(match[1]): name for name in entries if (match := _RANDOM.fullmatch(name))}
    if not random_files and not {"optimizer.bin", "pytorch_model_fsdp_0"} & entries.keys():
        return None
    if apart := sorted(name for name in entries if _RANK_FILE.fullmatch(name) or name == "zero_to_fp32.py"):
        raise UnsupportedFormatError(
            f"{folder} has a private file for each rank ({apart[0]}), which only the same job can put together. "
            "Save it with FULL_STATE_DICT or SHARDED_STATE_DICT; for DeepSpeed, run its zero_to_fp32.py."
        )
    parts: dict[str, Any] = {}
    files: dict[str, FileMetadata] = {}
    for pattern, kind in _PARTS.items():
        matches = [match for name in entries if (match := re.fullmatch(pattern, name))]
        for index, name in sorted((int(match[1] or 0), match[0]) for match in matches):
            component = f"custom_{index}" if kind == "custom" else numbered(kind, index)
            if component in parts:
                continue
            if entries[name].is_folder:
                files[name] = _read_sharded(folder.child(name))
                with parsing(folder.path_of(name)):
                    parts[component] = files[name].value[kind]
            else:
                files[name] = read_file(folder, name)
                parts[component] = pretrained.with_ties(files[name].value)
    return _AccelerateSource(folder, parts, files, dict(sorted(random_files.items())))


def _read_sharded(folder: Folder) -> FileMetadata:
    if not folder.stat(dcp.METADATA):
        raise damaged(folder.location, f"it has no {dcp.METADATA}")
    return dcp.read_folder(folder)


class _AccelerateSource(ForeignSource):
    """Of the files that each rank has, only those that are asked for are read."""

    def __init__(
        self, folder: Folder, parts: dict[str, Any], files: dict[str, FileMetadata], random_files: dict[int, str]
    ) -> None:
        self._folder, self._random_files = folder, random_files
        first = [read_file(folder, name) for name in list(random_files.values())[:1]]
        # It counts micro-batches and starts again with each epoch, so it is no `step` of ours.
        if first and (accumulated := dig(first[0].value, "step")) is not None:
            parts["extra"] = {"step": accumulated}
        contents = {name.partition(".")[0]: pretrained.as_loaded(file.value) for name, file in files.items()}
        super().__init__(folder.location, Arrangement("accelerate", parts), contents, list(files.values()))
        self.classes = sorted({*self.classes, *(name for file in first for name in file.classes)})
        self.world_size = max(random_files) + 1 if random_files else None

    def contents(self, rank: int | None = None) -> Any:
        names = self._random_files.values()
        return super().contents() | {name.removesuffix(".pkl"): read_file(self._folder, name).value for name in names}

    def generators(self, rank: int) -> dict[str, Any] | None:
        if rank not in self._random_files:
            return None
        name = self._random_files[rank]
        with parsing(self._folder.path_of(name)):
            stored = plain(read_file(self._folder, name).value)
            states = map_tree(lambda leaf: self._read(leaf) if isinstance(leaf, StoredTensor) else leaf, stored)
            return from_library_states(**{ours: states.get(theirs) for ours, theirs in GENERATORS.items()})

    def damage(self) -> Iterator[Damage]:
        yield from super().damage()
        for name in self._random_files.values():
            try:
                yield from read_file(self._folder, name).damage()
            except CorruptCheckpointError as error:
                yield Damage(self._folder.path_of(name), str(error))
