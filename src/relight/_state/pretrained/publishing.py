"""Works out, while a model is saved, what its library's `save_pretrained` would write."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from relight._base import tree_codec
from relight._base.tree import Node
from relight._source import recipes
from relight._source.lazy_tensors import lazy, recipe_of
from relight._source.publications import Publication
from relight._source.recipes import Recipe, Stored
from relight._state.capture import DECODERS, Captured
from relight._state.pretrained.interface import Library, is_instance
from relight._state.pretrained.libraries import libraries_of, main_module
from relight._torch import dtypes
from relight._torch.bare_copies import bare_copy
from relight._torch.wrappers import Anatomy


def is_model_config(config: object) -> bool:
    """Whether a run's `config=` is the config object of a transformers model, a PEFT adapter or a diffusers model."""
    return (
        is_instance(config, "transformers.configuration_utils", "PreTrainedConfig")
        or is_instance(config, "transformers.configuration_utils", "PretrainedConfig")  # its name before version 5
        or is_instance(config, "peft.config", "PeftConfigMixin")
        or is_instance(config, "diffusers.configuration_utils", "FrozenDict")
    )


class _Basis(NamedTuple):
    """What a model's publication depends on."""

    tree: bytes
    settings: str


class PublicationRecorder:
    """Keeps the publications of the last save, which hold until a model's keys, shapes, dtypes or configs change."""

    def __init__(self) -> None:
        self._bases: dict[str, _Basis] = {}
        self._publications: dict[str, Publication] = {}

    def record(self, captured: Captured) -> dict[str, Publication]:
        """Returns a publication for each component that is a library's model: the same dict if none has changed."""
        modules = {name: anatomy for name, anatomy in captured.graph.modules.items() if name in captured.trees}
        bases = {name: _Basis(captured.trees[name], _settings(main_module(modules[name]))) for name in modules}
        if bases == self._bases:
            return self._publications
        publications = {}
        for name, anatomy in modules.items():
            if libraries := libraries_of(main_module(anatomy)):
                publications[name] = _publication(libraries[0], anatomy, bases[name].tree)
            elif inner := next((prefix for prefix, module in anatomy.modules if libraries_of(module)), None):
                note = f"These keys are of the module around {inner[:-1]}. To publish that, make it a component."
                publications[name] = Publication(notes=[note])
        self._bases = bases
        self._publications = publications
        return publications


def _settings(model: Any) -> str:
    """Describes the configs that are published with a model. Scripts change them, often just before the last save."""
    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    return repr([getattr(config, "__dict__", None) for config in configs]) if libraries_of(model) else ""


def _publication(library: Library, anatomy: Anatomy, tree: bytes) -> Publication:
    try:
        stored = _stored_weights(tree)
        frozen = {
            key: Stored(tuple(parameter.shape), dtypes.NAMES[parameter.dtype], key)
            for key, parameter in anatomy.parameters()
            if key not in stored and not parameter.requires_grad
        }
        weights = {key: lazy(recipe) for key, recipe in stored.items()}
        live = weights | {key: lazy(recipe) for key, recipe in frozen.items()}
        written = library.to_disk(bare_copy(main_module(anatomy)), weights, live)
        files = library.files(bare_copy(main_module(anatomy)))
        return _described(stored, {key: recipe_of(tensor) for key, tensor in written.items()}, library.STEM, files)
    except Exception as error:  # The checkpoint matters more than an export that may never be made.
        reason = f"{type(error).__name__}: {error}"
        return Publication(notes=[f"These are the live model's keys, and may not be those of {library.NAME}. {reason}"])


def _stored_weights(tree: bytes) -> dict[str, Stored]:
    """Reads a module's keys from its captured tree. All the names of a tied weight have the recipe of the first."""

    def tensor(name: str, dtype: str, shape: list[int], device: str) -> Stored:
        return Stored(tuple(shape), dtype, name)

    node: Any = tree_codec.decode(msgspec.json.decode(tree), DECODERS | {"tensor": tensor})
    by_name: dict[str, Stored] = {}
    weights = {}
    for key, value in node.state.items():
        if isinstance(value, Node) and value.kind == "parameter":
            value = value.state
        if isinstance(value, Stored):
            weights[key] = by_name.setdefault(value.key, Stored(value.shape, value.dtype, key))
    return weights


def _described(
    stored: Mapping[str, Stored], written: Mapping[str, Recipe], stem: str, files: dict[str, str]
) -> Publication:
    if any(isinstance(leaf, recipes.Given) for recipe in written.values() for leaf in recipes.leaves(recipe)):
        raise ValueError("it saves tensors that aren't in the state dict")
    kept = [key for key, recipe in written.items() if stored.get(key) == recipe]
    made = {key: recipe for key, recipe in written.items() if stored.get(key) != recipe}
    used = {*kept, *(key for recipe in made.values() for key in recipes.keys_in(recipe))}
    used_names = {stored[key]: key for key in used}
    dropped = {key: used_names.get(recipe) for key, recipe in stored.items() if key not in used}
    return Publication(stem=stem, kept=kept, made=made, dropped=dropped, files=files)
