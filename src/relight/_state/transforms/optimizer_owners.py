"""Finds which of a transformed model's weights a stored optimizer has, and under which keys."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from relight._base.tree import Node, PerRank
from relight._source import recipes
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state.adapters.flat_optimizer import unflattened
from relight._state.adapters.optimizer import has_usable_keys
from relight._state.adapters.optimizer_slots import Key
from relight._state.transforms import parameter_names
from relight._state.transforms.moves import Moves, tensors_by_key
from relight._state.transforms.parameter_names import Naming

_SORTING_FORMATS = ("accelerate", "safetensors")


class LiveOptimizer(NamedTuple):
    """What a live optimizer shows of how the script builds its optimizers."""

    groups: list[list[str]]  # For each parameter, the path that it has in the transformed checkpoint, or "".
    is_in_order: bool  # Whether each group has its parameters in the order of the model.


class Ownership(NamedTuple):
    """The weights of one model that an optimizer has."""

    names: Mapping[Key, str] = {}  # The model's stored key for each of the optimizer's keys.
    prefix: str = ""  # What the optimizer's names have before the model's keys.
    doubtful: tuple[str, ...] = ()  # The weights that have been moved, and whose state can't be told from another's.
    is_inferred: bool = False  # Whether the names rest on the order of the parameters.


class OptimizerOwners:
    """Pairs the optimizers of one checkpoint with its models.

    Args:
        source: The checkpoint as it is stored.
        rank: The rank whose trees count.
        moves: What became of each transformed model, by its path.
        live: In a restore, the live optimizers by their stored paths.
    """

    def __init__(
        self, source: Source, rank: int | None, moves: Mapping[str, Moves], live: Mapping[str, LiveOptimizer]
    ) -> None:
        self._source = source
        self._rank = rank
        self._moves = moves
        self._live = live

    def find(self, stored: dict[str, Any], facts: dict[str, Any], path: str, model: str) -> Ownership:
        """`stored` and `facts` are those of the optimizer at `path`, and `model` is the path of a transformed one."""
        moves = self._moves[model]
        keys = [key for group in stored["param_groups"] for key in group["params"]]
        live = self._live.get(path)
        live_paths = [full for group in live.groups for full in group] if live else []
        is_only_its = bool(live_paths) and all(full.startswith(f"{model}/") for full in live_paths)
        owner = facts.get("module")
        if owner and is_only_its:  # The live model may be restored from another than the one that was trained.
            owner = model
        if owner or any("/" in str(key) for key in keys):  # It is one of ours, whose names say whose they are.
            weights = {f"{model}/{name}": name for name in moves.before}
            paths = {key: key if "/" in key else f"{owner}/{key}" for key in keys if isinstance(key, str)}
            names: dict[Key, str] = {key: weights[full] for key, full in paths.items() if full in weights}
            return Ownership(names, "" if owner == model else f"{model}/")

        others = tuple(f"{name}/" for name in self._source.components if not f"{model}/".startswith(f"{name}/"))
        if live_paths and all(full.startswith(others) for full in live_paths):
            return Ownership()
        shapes = parameter_names.shapes_of(stored, facts.get("shapes", {}))
        candidates = {model: moves.before} if is_only_its else self._models
        ownership = self._by_checkpoint(stored, shapes, model, candidates, live is None or live.is_in_order)
        if live and ownership.doubtful:
            return _as_live(stored, shapes, live, model, moves) or ownership
        return ownership

    def _by_checkpoint(
        self,
        stored: dict[str, Any],
        shapes: dict[Key, Any],
        model: str,
        candidates: Mapping[str, parameter_names.Weights],
        is_in_order: bool,
    ) -> Ownership:
        moves = self._moves[model]
        namings = {}
        for candidate, weights in candidates.items():
            may_be_sorted = self._source.format in _SORTING_FORMATS and parameter_names.is_sorted(weights)
            if naming := parameter_names.find_naming(stored, shapes, weights, is_in_order and not may_be_sorted):
                namings[candidate] = naming
        namings = _likeliest(namings, has_names=any(isinstance(key, str) for key in shapes))
        if not namings:  # It may be the optimizer of several models together.
            known = {tuple(shape) for shape in shapes.values() if shape is not None}
            is_unrelated = known and known.isdisjoint(tuple(tensor.shape) for tensor in moves.before.values())
            uncertain = set() if is_unrelated else set(moves.before)
        elif model not in namings:
            return Ownership()
        elif len(namings) > 1:
            uncertain = {*namings[model].names.values(), *namings[model].uncertain}
        else:
            uncertain = set(namings[model].uncertain)
        doubtful = tuple(sorted(uncertain & moves.moved))
        if doubtful or len(namings) != 1:
            return Ownership(doubtful=doubtful)
        return Ownership(namings[model].names, is_inferred=namings[model].is_inferred)

    @functools.cached_property
    def _models(self) -> dict[str, dict[str, StoredTensor]]:
        """The weights of everything in the checkpoint that may be a model."""
        models = {path: moves.before for path, moves in self._moves.items() if moves.before}
        for name in self._source.components:
            tree = self._source.tree(name, self._rank)
            if name not in models and holds_weights(tree):
                models[name] = tensors_by_key(tree)
        return models


def holds_weights(tree: Any) -> bool:
    """Whether a component is a module, or looks like the state dict of one."""
    if isinstance(tree, Node):
        return tree.kind == "module"
    if not isinstance(tree, dict) or has_usable_keys(unflattened(tree)):
        return False
    return any(isinstance(value, StoredTensor | PerRank) for value in tree.values()) and bool(tensors_by_key(tree))


def _likeliest(namings: dict[str, Naming], has_names: bool) -> dict[str, Naming]:
    """Of the models that an optimizer fits, those that have most of its names and are no moving average."""
    if has_names:
        most = max((len(naming.names) for naming in namings.values()), default=0)
        namings = {model: naming for model, naming in namings.items() if len(naming.names) == most}
    return {model: naming for model, naming in namings.items() if "ema" not in model.split("_")} or namings


def _may_be_rearranged_later(live: LiveOptimizer, model: str, moves: Moves) -> bool:
    """Whether a moved weight may end up inside a live parameter of another name, as a library fuses experts."""
    prefix = f"{model}/"
    live_keys = {path.removeprefix(prefix) for group in live.groups for path in group if path.startswith(prefix)}
    if live_keys <= moves.after.keys():
        return False
    unplaced = [recipe for key, recipe in moves.after.items() if key not in live_keys]
    return any(not moves.moved.isdisjoint(recipes.keys_in(recipe)) for recipe in unplaced)


def _as_live(
    stored: dict[str, Any], shapes: dict[Key, Any], live: LiveOptimizer, model: str, moves: Moves
) -> Ownership | None:
    """Pairs positions with the live optimizer's, as a restore with no transform does, if no weights have been fused."""
    if len(live.groups) != len(stored["param_groups"]):
        return None
    if _may_be_rearranged_later(live, model, moves):
        return None
    names: dict[Key, str] = {}
    for group, live_paths in zip(stored["param_groups"], live.groups, strict=True):
        origins: list[str | None] = []  # None stands for a parameter of another model.
        for path in live_paths:
            name = path.removeprefix(f"{model}/")
            if name == path or name not in moves.after:
                origins.append(None)
                continue
            parts = recipes.keys_in(moves.after[name]) or [name]
            if len(parts) > 1:
                return None
            if parts[0] in moves.before and parts[0] not in origins:
                origins += parts
        if len(origins) != len(group["params"]):
            return None
        names |= {key: origin for key, origin in zip(group["params"], origins, strict=True) if origin}
    is_by_position = not any(isinstance(key, str) for key in shapes)
    if is_by_position and all(parameter_names.fits(shapes[key], moves.before[name]) for key, name in names.items()):
        return Ownership(names, is_inferred=True)
    return None
