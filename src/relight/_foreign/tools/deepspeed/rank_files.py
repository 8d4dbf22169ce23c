"""Finds the files of one DeepSpeed save, and refuses the layouts whose pieces can't be placed."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from relight._base.errors import UnsupportedFormatError
from relight._base.parallel import run_each
from relight._base.text import shorten
from relight._foreign.component_names import dig
from relight._foreign.files.file_kinds import read_file
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import damaged, parsing
from relight._storage import Entry, Folder

_ANY_FILE = re.compile(r".*mp_rank_(\d+)_(model|optim)_states\.pt|layer_\d+.*-model_states\.pt")
_MODEL_FILE = "mp_rank_00_model_states.pt"
_RANK_MODEL_FILE = "zero_pp_rank_{}_" + _MODEL_FILE  # Stage 3 has one for each rank.
_OPTIMIZER_FILE = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_MOST_RANKS = 1 << 20

_TENSOR_PARALLEL = "tensor parallelism, and its files don't say along which dimension each weight was cut"
_PIPELINE = "pipeline parallelism, which stores each layer under a number in place of its name"
_EXPERTS = "expert parallelism, whose experts are spread over the ranks in groups of their own"
_NVME = "its state offloaded to NVMe, in swap files that only the same job can read"


def is_save(entries: Mapping[str, Entry]) -> bool:
    """Says whether a folder with these entries is one of DeepSpeed's tag folders, such as `global_step100`."""
    return any(_ANY_FILE.fullmatch(name) for name in entries)


class RankFiles:
    """The files of one save, of which no tensor has been read.

    Attributes:
        models: Rank 0's model file, and in stage 3 the other ranks' too if they hold shares of frozen weights.
        repeats: Stage 3's other model files, which only repeat rank 0's. They are read only to look for damage.
        optimizers: The optimizer file of each rank, in order of rank. Stage 0 has none.
    """

    def __init__(self, folder: Folder, entries: Mapping[str, Entry]) -> None:
        self._folder = folder
        self._entries = entries
        self._refuse_by_names()
        has_rank_models = any(re.fullmatch(_RANK_MODEL_FILE.format(r"\d+"), name) for name in entries)
        model_name = _RANK_MODEL_FILE if has_rank_models else _MODEL_FILE
        self.models = self._read(model_name, range(1))
        self.repeats: list[FileMetadata] = []
        self.optimizers: list[FileMetadata] = []
        with parsing(folder.location):
            model = self.models[0].value
            self._refuse_by_content(model)
            optimizer_name = self._optimizer_name()
            if has_rank_models or model.get("param_shapes") is not None:
                self.optimizers = self._read(optimizer_name, range(1))
                others = range(1, self._rank_count(self.optimizers[0].value["optimizer_state_dict"]))
                self.optimizers += self._read(optimizer_name, others)
                if has_rank_models and model.get("frozen_param_shapes"):
                    self.models += self._read(model_name, others)
                elif has_rank_models:
                    self.repeats = [self._unread(name) for name in self._names(model_name, others)]
            if any(file.value["global_steps"] != model["global_steps"] for file in self.models):
                raise ValueError("its ranks' files are from different steps")

    def _read(self, template: str, ranks: range) -> list[FileMetadata]:
        names = self._names(template, ranks)
        return run_each(lambda name, _: read_file(self._folder, name), names, self._folder.threads)

    def _unread(self, name: str) -> FileMetadata:
        paths = {self._folder.path_of(name)}
        return FileMetadata(None, lambda: read_file(self._folder, name).damage(), self.models[0].checksums, paths=paths)

    def _names(self, template: str, ranks: range) -> list[str]:
        """Returns the names of those ranks' files, and raises if any is missing."""
        names = [template.format(rank) for rank in ranks]
        missing = [name for name in names if name not in self._entries]
        if not missing:
            return names
        problem = f"a rank's file is missing ({shorten(missing)})"
        if _MODEL_FILE in self._entries:
            problem += f". Without the master weights and the optimizer, {_MODEL_FILE} can be opened by itself"
        raise damaged(self._folder.location, problem)

    def _optimizer_name(self) -> str:
        """Returns the name of the optimizer files, with a place for the rank."""
        templates = [
            template
            for template in (_OPTIMIZER_FILE, "bf16_" + _OPTIMIZER_FILE)
            if any(re.fullmatch(template.format(r"\d+"), name) for name in self._entries)
        ]
        if len(templates) > 1:
            raise ValueError("it has the optimizer files of two saves, one with bf16 and one without")
        return templates[0] if templates else _OPTIMIZER_FILE

    def _rank_count(self, optimizer: dict[str, Any]) -> int:
        counts = optimizer["partition_count"]
        distinct = set(counts) if isinstance(counts, list) else {counts}
        if len(distinct) > 1 or optimizer.get("ds_zero_partition_groups"):
            self._refuse(_EXPERTS)
        (count,) = distinct
        if type(count) is not int or not 0 < count <= _MOST_RANKS:
            raise ValueError("it has an impossible number of ranks")
        return count

    def _refuse_by_names(self) -> None:
        matches = [match for name in self._entries if (match := _ANY_FILE.fullmatch(name))]
        if any("expert_" in match[0] or match[0].startswith("expp_") for match in matches):
            self._refuse(_EXPERTS)
        if any(match[1] is None for match in matches):
            self._refuse(_PIPELINE)
        if any(int(match[1]) > 0 for match in matches):
            self._refuse(_TENSOR_PARALLEL)
        if "offloaded_tensors" in self._entries:
            self._refuse(_NVME)

    def _refuse_by_content(self, model: dict[str, Any]) -> None:
        """Refuses the layouts that rank 0's file tells of, since the files that would show them may be missing."""
        if model.get("num_experts") or model.get("ds_autoep_layers") or model.get("autoep_layers"):
            self._refuse(_EXPERTS)
        if model["module"] is None or (dig(model, "checkpoint_parallel_dimensions", "pp_degree") or 1) > 1:
            self._refuse(_PIPELINE)
        degrees = (model.get("mp_world_size"), dig(model, "checkpoint_parallel_dimensions", "tp_degree"))
        if any((degree or 1) > 1 for degree in degrees):
            self._refuse(_TENSOR_PARALLEL)

    def _refuse(self, layout: str) -> NoReturn:
        raise UnsupportedFormatError(
            f"{self._folder} was saved by DeepSpeed with {layout}. relight places only ZeRO's data-parallel pieces. "
            "Load it in the job that wrote it, and save the whole model from there."
        )
