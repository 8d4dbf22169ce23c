"""Shows a checkpoint to a restore under the keys of the live models, where their libraries know how."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from relight._base.text import shorten
from relight._base.tree import Node
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state.component_graph import ComponentGraph
from relight._state.findings import Findings
from relight._state.pretrained.interface import Library, Loaded
from relight._state.pretrained.libraries import libraries_of, main_module
from relight._state.stored_state import StoredState
from relight._state.transforms.moves import Function
from relight._state.transforms.source import TransformedSource
from relight._torch import fsdp1
from relight._torch.bare_copies import bare_copy
from relight._torch.wrappers import Anatomy


class _Model(NamedTuple):
    """A live model of some library's."""

    path: str
    anatomy: Anatomy
    libraries: list[Library]
    state: dict[str, Any]  # Its state dict, under clean keys.


def translated(stored: StoredState, graph: ComponentGraph, findings: Findings) -> Source:
    """Returns the checkpoint as the models' libraries would load it, and tells `findings` what those pass over.

    Optimizers are stored in the live model's layout, so they stay as they are.
    """
    functions: dict[str, Function] = {}
    for path, anatomy in graph.modules.items():
        libraries = libraries_of(main_module(anatomy))
        if not libraries:
            continue
        stored_path = stored.renames.component(path)
        tree = stored.find(stored_path)
        entries = tree.state if isinstance(tree, Node) else tree
        if not isinstance(entries, dict) or any(f"{stored_path}/".startswith(f"{other}/") for other in functions):
            continue
        raw = fsdp1.state_dict(anatomy) if fsdp1.is_used(anatomy) else anatomy.state_dict()
        model = _Model(path, anatomy, libraries, {anatomy.clean(key): value for key, value in raw.items()})
        renamed = _renamed_keys(model, stored)
        # A library may change a weight's values and keep its name and shape, but only in its own files.
        is_libraries_file = not isinstance(tree, Node) and _has_model_config(stored.source)
        if is_libraries_file or _disagrees(model, entries, renamed):
            functions[stored_path] = functools.partial(_translate, model, renamed, isinstance(tree, Node), findings)
    if not functions:
        return stored.source
    source = TransformedSource(stored.source, functions, stored.rank, follows=False)
    if not any(moves.changed for moves in source.moves.values()):
        return stored.source
    if isinstance(stored.source, TransformedSource):
        for path, moves in source.moves.items():
            stored.source.expect_renames(path, moves.renamed)
    return source


def _renamed_keys(model: _Model, stored: StoredState) -> dict[str, str | None]:
    """The stored key of each live key that the user's `rename=` has moved. The libraries' rules leave both alone."""
    stored_keys = {key: stored.renames.module_key(model.path, key) for key in model.state}
    return {key: stored_key for key, stored_key in stored_keys.items() if stored_key != key}


def _has_model_config(source: Source) -> bool:
    origin = source.origin()
    is_published = origin is not None and origin.format in ("safetensors", "torch")
    return is_published and isinstance(source.config, dict) and "model_type" in source.config


def _disagrees(model: _Model, entries: dict[Any, Any], renamed: dict[str, str | None]) -> bool:
    """Whether the checkpoint has something that the model has no place for."""
    taken = set(renamed.values())
    for key, value in entries.items():
        if key in taken:
            continue
        if key not in model.state:
            return True
        if isinstance(value, StoredTensor) and value.shape != tuple(getattr(model.state[key], "shape", value.shape)):
            return True
    return False


def _translate(
    model: _Model, renamed: dict[str, str | None], was_live: bool, findings: Findings, entries: dict[Any, Any]
) -> dict[Any, Any]:
    """Applies the rules of each library to a state dict of lazy tensors."""
    taken = set(renamed.values())
    original = {
        key: value
        for key, value in entries.items()
        if isinstance(key, str) and isinstance(value, torch.Tensor) and key not in taken
    }
    live_keys = dict.fromkeys(key for key in model.state if key not in renamed)
    weights = original
    for library in model.libraries:
        try:
            loaded = library.from_disk(bare_copy(main_module(model.anatomy)), weights, live_keys)
        except Exception as error:
            problem = f"{model.path}: the rules of {library.NAME} couldn't be applied ({type(error).__name__}: {error})"
            findings.inexact(problem)
            findings.advise(f"{problem}.")
            continue
        _report(loaded, model, library, findings)
        weights = dict(loaded.weights)
    if was_live and weights.keys() != original.keys():
        findings.inexact(f"{model.path} was saved from another class or version, and its keys were converted")
    return weights | {key: value for key, value in entries.items() if key not in original}


def _report(loaded: Loaded, model: _Model, library: Library, findings: Findings) -> None:
    if loaded.ignored:
        findings.note(f"{model.path}: passed over, as {library.NAME} does: {shorten(loaded.ignored, 3)}")
    absent = _with_values([key for key in loaded.not_saved if key not in loaded.weights], model)
    if absent:
        findings.excuse(f"{model.path}/{key}" for key in absent)
        findings.inexact(
            f"{model.path}: left as they are, since {library.NAME} doesn't save them: {shorten(absent, 3)}"
        )


def _with_values(keys: Collection[str], model: _Model) -> list[str]:
    """Those of the keys whose live tensors have values to keep. One on `meta` is missing, whatever the library says."""
    return [key for key in keys if key in model.state and not getattr(model.state[key], "is_meta", False)]
