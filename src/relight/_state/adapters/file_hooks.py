"""The adapter for a component with hooks that write files into a checkpoint's folder, and read them from there.

Accelerate has such hooks. A checkpoint of ours is no folder that they could write into, so each rank gives them a
temporary one. What they write is stored as tensors of bytes, and a restore lays out the files of all ranks together.
"""

import dataclasses
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from relight._base.text import shorten
from relight._base.tree import Node
from relight._source.side_files import problem_with_names
from relight._source.stored_tensors import StoredTensor
from relight._state import read_back
from relight._state.adapter_interface import Planner
from relight._state.adapters import stateful
from relight._state.component_graph import ComponentGraph
from relight._state.stored_state import find_in
from relight._state.thunks import Action, do_nothing
from relight._torch.sharding import local_part

_FILES = "hook_files"  # The key in the component's state dict.


class WithFileHooks(ABC):
    """A component with a state dict, and perhaps with hooks besides."""

    @abstractmethod
    def has_save_hooks(self) -> bool: ...

    @abstractmethod
    def has_load_hooks(self) -> bool: ...

    @abstractmethod
    def call_save_hooks(self, folder: str) -> None: ...

    @abstractmethod
    def call_load_hooks(self, folder: str) -> None: ...


def matches(live: Any) -> bool:
    return isinstance(live, WithFileHooks)


def capture(live: WithFileHooks, path: str, graph: ComponentGraph) -> Node:
    node = stateful.capture(live, path, graph)
    if not (graph.is_saving and live.has_save_hooks()):
        return node
    with tempfile.TemporaryDirectory(prefix="relight-hooks-") as folder:
        live.call_save_hooks(folder)
        found = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        files = {file.relative_to(folder).as_posix(): torch.from_numpy(np.fromfile(file, np.uint8)) for file in found}
    return Node(node.kind, node.name, node.state | {_FILES: files}, node.info)


def plan_restore(live: WithFileHooks, stored: Any, path: str, planner: Planner) -> Action:
    findings = planner.findings
    files = _files_of_all_ranks(path, planner)
    load_state = stateful.plan_restore(live, _without_files(stored, path, planner), path, planner)
    if not live.has_load_hooks():
        if files:
            findings.inexact(f"{path}: no load hook is registered to read what a save hook wrote: {shorten(files)}")
        return load_state

    source = planner.stored.source
    if source.format == "accelerate" and os.path.isdir(source.path):
        planner.afterwards(lambda: _call_load_hooks(live, source.path, path, planner))
        return load_state
    if files is None:
        findings.inexact(f"{path}: the load hooks were not called, because no save hook ran for this checkpoint")
        return load_state
    if problem := problem_with_names(files):
        findings.mismatch(path, problem)
        return do_nothing
    planned = planner.plan_value(files, f"{path}/{_FILES}", in_place=False, device="cpu")

    def lay_out_and_call() -> None:
        with tempfile.TemporaryDirectory(prefix="relight-hooks-") as folder:
            for name, data in planned().items():
                file = Path(folder, name)
                file.parent.mkdir(parents=True, exist_ok=True)
                data.numpy().tofile(file)
            _call_load_hooks(live, folder, path, planner)

    planner.afterwards(lay_out_and_call)
    return load_state


def _call_load_hooks(live: WithFileHooks, folder: str, path: str, planner: Planner) -> None:
    """A hook may load weights from a copy that has lost precision, over those that have just been restored."""

    def digests() -> read_back.Digests:
        parameters = planner.graph.parameters()
        return read_back.digests_of({"/".join(name): local_part(parameter) for name, parameter in parameters})

    before = digests()
    live.call_load_hooks(folder)
    after = digests()
    if changed := [name for name, digest in before.items() if after.get(name) != digest]:
        planner.findings.inexact(f"{path}: a load hook changed weights that had been restored: {shorten(changed)}")


def _as_saved_by(rank: int, path: str, planner: Planner) -> Any:
    return find_in(planner.stored.source, planner.stored.renames.component(path), rank)


def _hook_files(stored: Any) -> Mapping[str, Any] | None:
    state = stored.state if isinstance(stored, Node) else None
    files = state.get(_FILES) if isinstance(state, dict) else None
    return files if isinstance(files, dict) else None


def _files_of_all_ranks(path: str, planner: Planner) -> dict[str, StoredTensor] | None:
    """Returns None if no save hook ran. Of two files with one name, this rank's is taken, or else the first rank's."""
    own_rank = planner.stored.rank or 0
    if _hook_files(_as_saved_by(own_rank, path, planner)) is None:
        return None
    files: dict[str, StoredTensor] = {}
    for rank in [own_rank, *range(planner.stored.source.world_size or 1)]:
        for name, data in (_hook_files(_as_saved_by(rank, path, planner)) or {}).items():
            if isinstance(data, StoredTensor):
                files.setdefault(name, data)
    return files


def _without_files(stored: Any, path: str, planner: Planner) -> Any:
    first_ranks = _as_saved_by(0, path, planner)
    if _hook_files(first_ranks) is None:
        return stored
    if planner.stored.rank is None:  # The ranks differed in their files, which is no reason to refuse other ranks.
        stored = first_ranks
    return dataclasses.replace(stored, state={key: value for key, value in stored.state.items() if key != _FILES})
