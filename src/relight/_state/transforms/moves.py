"""Calls one of the user's functions on one component, and keeps what it did."""

import collections
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from relight._base.errors import StateMismatchError
from relight._base.tree import Node, PerRank, differences, empty_like, join
from relight._source import recipes
from relight._source.derived_tensors import DerivedTensor
from relight._source.lazy_tensors import LazyError, lazy, recipe_of
from relight._source.recipes import Leaf, Recipe, Stored
from relight._source.stored_tensors import StoredTensor
from relight._state import strides
from relight._torch import dtypes

Function = Callable[[Any], Mapping[Any, Any]]


class Moves:
    """What a function made of a stored state dict. A tensor's *key* is its path inside that dict.

    Args:
        function: The user's function, which is called once.
        stored: The component's tree.
        where: The component and its checkpoint, for messages.

    Attributes:
        before: The stored tensors, by key.
        after: The recipe of each tensor that the function returned, by key.
        changed: The keys that are new or gone, or whose values are no longer the stored ones.
        keeps_keys: Whether the result has the stored keys, in their order.
    """

    def __init__(self, function: Function, stored: Any, where: str) -> None:
        state = _state_of(stored)
        if not isinstance(state, dict):
            raise StateMismatchError(f"{where} is no state dict, so it can't be transformed. Nothing was changed.")
        self.after: dict[str, Recipe] = {}
        try:
            self.before = tensors_by_key(state)
            self._first_names = _first_names(self.before)
            result = function(_mapped(_as_lazy, state))
            if not isinstance(result, Mapping):
                raise LazyError(f"it returned {type(result).__name__}, and has to return the new state dict")
            self._result = _mapped(self._as_recipe, dict(result))
        except Exception as error:
            reason = str(error) if isinstance(error, LazyError) else f"{type(error).__name__}: {error}"
            raise StateMismatchError(f"The transform of {where} failed. Nothing was changed.\n  {reason}") from error
        self.changed = self._changed_keys(state)
        self.keeps_keys = list(self._result) == list(state)
        self._is_identity = not self.changed and not any(
            type(recipe) is recipes.Clone for recipe in self.after.values()
        )

    @functools.cached_property
    def moved(self) -> set[str]:
        """The stored keys of the weights to which more has happened than to be renamed."""
        overwritten = {key for key in self.changed if key in self.before and key in self.after}
        worked_on = [recipe for recipe in self.after.values() if recipes.copied_key(recipe) is None]
        copies = collections.Counter(
            self.before[key] for key in map(recipes.copied_key, self.after.values()) if key is not None
        )
        names = collections.Counter(self.before.values())
        dropped_or_multiplied = {key for key, tensor in self.before.items() if not 0 < copies[tensor] <= names[tensor]}
        return overwritten.union(dropped_or_multiplied, *map(recipes.keys_in, worked_on))

    @functools.cached_property
    def has_casts(self) -> bool:
        """Whether any stored tensor ends up in another dtype."""
        return any(
            self.before[key].dtype != dtypes.BY_NAME[recipe.dtype]
            for recipe in self.after.values()
            for key in recipes.keys_in(recipe)
        )

    @property
    def renamed(self) -> dict[str, str]:
        """The new key of each stored tensor that has only been renamed."""
        origins = {key: recipes.copied_key(recipe) for key, recipe in self.after.items()}
        return {old: new for new, old in origins.items() if old is not None and old not in self.after}

    def with_later_names(self, names: Mapping[str, str]) -> "Moves":
        """The same moves as an optimizer has to follow them, if some of their results are renamed afterwards."""
        moves = copy.copy(self)
        moves.moved = self.moved
        moves.after = {names.get(key, key): recipe for key, recipe in self.after.items()}
        return moves

    def tied(self, recipe: Recipe) -> Recipe:
        """The recipe with each stored tensor under its first name, so that it is equal for tied weights."""

        def first_name(leaf: Leaf) -> Recipe:
            return Stored(leaf.shape, leaf.dtype, self._first_names[leaf.key]) if isinstance(leaf, Stored) else leaf

        return recipes.rebuilt(recipe, first_name)

    def applied_to(self, stored: Any) -> Any:
        """The new tree of the component, given the stored one as any rank sees it."""
        if self._is_identity:
            return stored
        if isinstance(stored, PerRank):
            return PerRank(self.applied_to(stored.first))
        old = _state_of(stored)
        values = _values_in(old)
        made: dict[Recipe, Any] = {}

        def tensor(key: str, value: Any) -> Any:
            if not isinstance(value, Recipe):
                return value
            if isinstance(value, Stored):
                return values[value.key]
            recipe = self.tied(value)
            if recipe not in made:
                made[recipe] = derive(recipe, values)
            return made[recipe]

        state: Any = collections.OrderedDict() if isinstance(old, collections.OrderedDict) else {}
        state.update(_mapped(tensor, self._result))
        if isinstance(getattr(old, "_metadata", None), dict):
            state._metadata = self._versions(vars(old)["_metadata"])
        if isinstance(stored, Node):
            return Node(stored.kind, stored.name, state, self._facts(stored.info))
        return state

    def _as_recipe(self, key: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        try:
            recipe = recipe_of(value)
        except ValueError as error:
            raise LazyError(f"{key}: {error}") from None
        for leaf in recipes.leaves(recipe):
            if isinstance(leaf, Stored) and (
                leaf.key not in self.before or _leaf(leaf.key, self.before[leaf.key]) != leaf
            ):
                raise LazyError(f"{key} is made of {leaf.key} from another call. Use only the tensors that it is given")
        self.after[key] = recipe
        return recipe

    def _changed_keys(self, state: dict[Any, Any]) -> list[str]:
        old = _values_in(state)
        new = _values_in(self._result)

        def is_same(key: str) -> bool:
            if key not in old or key not in new:
                return False
            if key not in self.after:
                return not any(differences(old[key], new[key]))
            source = recipes.copied_key(self.after[key])
            return source is not None and self.before[source] is self.before.get(key)

        changed = [key for key in new | old if not is_same(key)]
        return changed or [
            str(key) for key in state | self._result if _outline(state.get(key)) != _outline(self._result.get(key))
        ]

    def _versions(self, versions: dict[str, Any]) -> dict[str, Any]:
        """A state dict's `_metadata`, in which a module that has been renamed keeps its version."""
        moved = {}
        for key, recipe in self.after.items():
            module, _, name = key.rpartition(".")
            for source in recipes.keys_in(recipe):
                old_module, _, old_name = source.rpartition(".")
                if name == old_name and old_module in versions:
                    moved[module] = versions[old_module]
        return collections.OrderedDict(versions | moved)

    def _facts(self, facts: dict[str, Any]) -> dict[str, Any]:
        """A node's facts, less those that go by keys or positions which no longer hold."""
        if not self.changed:
            return facts
        kept = {name: fact for name, fact in facts.items() if name not in ("buckets", "frozen", "shapes", strides.FACT)}
        if "shapes" in facts:
            kept["shapes"] = {}
        if isinstance(facts.get("frozen"), list) and "shapes" not in facts:
            was_frozen = {key for key in facts["frozen"] if isinstance(key, str)}
            flags = {
                key: {part in was_frozen for part in recipes.keys_in(recipe)} for key, recipe in self.after.items()
            }
            if all(len(flag) == 1 for flag in flags.values()):  # The list can't say that it doesn't know of a key.
                left_out = sorted(was_frozen - self.before.keys() - flags.keys())
                kept["frozen"] = left_out + [key for key, flag in flags.items() if True in flag]
        return kept


def derive(recipe: Recipe, values: Mapping[str, Any]) -> Any:
    """What a recipe makes of stored values. It differs between ranks if any of those does."""
    used = {key: values[key] for key in recipes.keys_in(recipe)}
    tensor = DerivedTensor(recipe, {key: bare(value) for key, value in used.items()})
    return PerRank(tensor) if any(map(_is_per_rank, used.values())) else tensor


def bare(value: Any) -> Any:
    """A value without the wrappers which say that it is a parameter, or that it differed between ranks."""
    while isinstance(value, PerRank) or (isinstance(value, Node) and value.kind == "parameter"):
        value = value.first if isinstance(value, PerRank) else value.state
    return value


def tensors_by_key(stored: Any) -> dict[str, StoredTensor]:
    """The dense tensors of a stored state dict, by key."""
    values = _values_in(_state_of(stored))
    return {key: bare(value) for key, value in values.items() if isinstance(bare(value), StoredTensor)}


def _is_per_rank(value: Any) -> bool:
    return isinstance(value, PerRank) or (isinstance(value, Node) and _is_per_rank(value.state))


def _state_of(stored: Any) -> Any:
    if isinstance(stored, PerRank):
        stored = stored.first
    return stored.state if isinstance(stored, Node) else stored


def _first_names(tensors: dict[str, StoredTensor]) -> dict[str, str]:
    first: dict[StoredTensor, str] = {}
    return {key: first.setdefault(tensor, key) for key, tensor in tensors.items()}


def _leaf(key: str, tensor: StoredTensor) -> Stored:
    return Stored(tuple(tensor.shape), dtypes.NAMES[tensor.dtype], key)


def _as_lazy(key: str, value: Any) -> Any:
    return lazy(_leaf(key, bare(value))) if isinstance(bare(value), StoredTensor) else value


def _outline(value: Any) -> Any:
    """The containers of a value, with nothing in the place of its leaves."""
    return _mapped(lambda key, leaf: None, value)


def _values_in(state: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}

    def add(key: str, value: Any) -> None:
        if values.setdefault(key, value) is not value:
            raise StateMismatchError(f"Two values have the key {key}, so a transform can't tell them apart.")

    _mapped(add, state)
    return values


def _mapped(change: Callable[[str, Any], Any], value: Any, key: str = "") -> Any:
    """Copies a state dict, with `change` applied to each value and its key. A module inside it becomes a dict."""
    if isinstance(value, Node) and value.kind in ("module", "object"):
        value = value.state
    if isinstance(value, dict):
        mapped = empty_like(value)
        for name, child in value.items():
            mapped[name] = _mapped(change, child, join(key, str(name)))
        return mapped
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, child, join(key, position)) for position, child in enumerate(value))
    return change(key, value)
