"""Rewrites a stored optimizer to be that of the transformed model."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from relight._base.tree import Node, differences, walk
from relight._source import recipes
from relight._source.recipes import Recipe, Zeros
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state import strides
from relight._state.adapters.optimizer_slots import Key, NewKey, OptionalKey
from relight._state.transforms import parameter_names, parameter_state
from relight._state.transforms.moves import Moves
from relight._torch import dtypes


class _Entry(NamedTuple):
    """A parameter of the rewritten optimizer."""

    key: Key
    parts: list[Key]  # The stored parameters that it is made of.
    place: Key  # The stored parameter whose group and position it takes.
    state: Any
    shape: Any


class OptimizerRewrite:
    """Rewrites one stored optimizer for the moves of one model. It changes neither.

    Args:
        source: The checkpoint, from which it reads scalars in order to compare them.
        stored: The optimizer's state dict, in torch's layout.
        moves: What became of the model's weights.
        names: The model's key for each of the optimizer's parameters that is known to be one of its weights.
        prefix: What the optimizer's names have before the model's keys.
        is_for_restore: Whether a live optimizer will choose among the parameters. It is then also offered those that
            only it can tell whether it has: each name of a tied weight, and every new tensor.

    Attributes:
        lost: For the path, inside the optimizer, of each value that couldn't follow, a clause that says so.
    """

    def __init__(
        self,
        source: Source,
        stored: dict[str, Any],
        moves: Moves,
        names: Mapping[Key, str],
        prefix: str,
        is_for_restore: bool,
    ) -> None:
        self.lost: dict[str, str] = {}
        self._source = source
        self._stored = stored
        self._moves = moves
        self._names = names
        self._prefix = prefix
        self._is_for_restore = is_for_restore
        self._group_of = {key: number for number, group in enumerate(stored["param_groups"]) for key in group["params"]}
        by_tensor = {moves.before[name]: key for key, name in names.items()}
        # The optimizer knows a tied weight by one name, and the transform may have used another.
        self._key_of = {name: by_tensor[tensor] for name, tensor in moves.before.items() if tensor in by_tensor}
        self._key_of |= {name: key for key, name in names.items()}

    def rewritten(self, node: Node | None) -> Any:
        """The new optimizer. `node` is the stored one's, if it has one."""
        shapes = node.info.get("shapes", {}) if node else {}
        others = [key for key in self._group_of if key not in self._names]
        entries = [_Entry(key, [key], key, self._stored["state"].get(key), shapes.get(key)) for key in others]
        entries += self._entries()
        position = {key: number for number, key in enumerate(self._group_of)}
        entries.sort(key=lambda entry: position[entry.place] if entry.parts else len(position))

        state = {entry.key: entry.state for entry in entries if entry.state is not None}
        state |= {key: value for key, value in self._stored["state"].items() if key not in self._group_of}
        groups = []
        for number, group in enumerate(self._stored["param_groups"]):
            groups.append(self._group(group, [entry.key for entry in entries if self._group_of[entry.place] == number]))
        rewritten = self._stored | {"state": state, "param_groups": groups}
        if self._has_moved():
            rewritten = self._without_shared_tensors(rewritten, {entry.key for entry in entries})
        if node is None:
            return rewritten
        return Node(node.kind, node.name, rewritten, self._facts(node.info, entries))

    def _entries(self) -> list[_Entry]:
        """An entry for each transformed weight that the optimizer has, or may have."""
        after = self._moves.after
        parts_of = {name: recipes.keys_in(recipe) for name, recipe in after.items()}
        fused = [part for parts in parts_of.values() if len(parts) > 1 for part in parts]
        numbers = parameter_state.read_numbers(self._source, map(self._state_of, fused))
        ties = collections.defaultdict(list)
        for name, recipe in after.items():
            ties[self._tie(recipe)].append(name)
        entries = []
        for tied_names in ties.values():
            for name in tied_names if self._is_for_restore else tied_names[:1]:
                key = self._prefix + name
                if len(tied_names) > 1 and self._is_for_restore:
                    key = OptionalKey(key)
                if not parts_of[name]:
                    entries += self._new_entry(key, name)
                elif any(part in self._key_of for part in parts_of[name]):
                    entries.append(self._followed_entry(key, after[name], numbers))
        return entries

    def _tie(self, recipe: Recipe) -> Recipe:
        """What is equal for the weights that a live model may have tied, whichever real rows each was given."""
        if not recipes.keys_in(recipe):
            return recipe
        tied = self._moves.tied(recipe)
        return recipes.rebuilt(
            tied, lambda leaf: Zeros(leaf.shape, leaf.dtype) if type(leaf) is recipes.Given else leaf
        )

    def _state_of(self, name: str) -> Any:
        return self._stored["state"].get(self._key_of[name]) if name in self._key_of else None

    def _followed_entry(self, key: str, recipe: Recipe, numbers: parameter_state.Numbers) -> _Entry:
        names = recipes.keys_in(recipe)
        parts = [self._key_of[name] for name in names if name in self._key_of]
        try:
            state = parameter_state.followed_state(recipe, {name: self._state_of(name) for name in names}, numbers)
        except parameter_state.CannotFollowError as error:
            self.lost[f"state/{key}"] = f"starts anew, since {error}"
            state = None
        groups = [self._stored["param_groups"][number] for number in {self._group_of[part] for part in parts}]
        if any(any(differences(_settings(groups[0]), _settings(other))) for other in groups[1:]):
            self.lost[f"param_groups/{key}"] = "has parts from groups with different settings, and takes the first's"
        return _Entry(key, parts, parts[0], state, recipe.shape)

    def _new_entry(self, key: str, name: str) -> list[_Entry]:
        """The entry, if any, of a weight that is made only of real tensors."""
        recipe = self._moves.after[name]
        if not parameter_names.may_train(name, dtypes.BY_NAME[recipe.dtype]):
            return []
        if name in self._key_of:
            place = self._key_of[name]
            parts = [place]
        elif name in self._moves.before and not self._is_for_restore:
            return []
        else:
            # Groups are mostly divided between matrices and vectors.
            ndim = len(recipe.shape)
            alike = (other for other, known in self._names.items() if len(self._moves.before[known].shape) == ndim)
            place = next(alike, next(iter(self._names)))
            parts = []
        if self._is_for_restore:
            key = OptionalKey(key) if parts else NewKey(key)
        state = parameter_state.initial_state(recipe, self._stored["state"].get(place))
        return [_Entry(key, parts, place, state, recipe.shape)]

    def _group(self, stored: dict[str, Any], keys: list[Key]) -> dict[str, Any]:
        group = {name: value for name, value in stored.items() if name != "param_names"} | {"params": keys}
        # A format that goes by position has only these to say in which order the new parameters are.
        has_all_names = len(self._names) == len(self._group_of)
        if "param_names" in stored or (has_all_names and not self._is_for_restore and self._has_moved()):
            old = dict(zip(stored["params"], stored.get("param_names", ()), strict=False))
            group["param_names"] = [str(old.get(key, key)) for key in keys]
        return group

    def _has_moved(self) -> bool:
        return not set(self._names.values()).isdisjoint(self._moves.moved)

    def _without_shared_tensors(self, optimizer: dict[str, Any], keys: set[Key]) -> dict[str, Any]:
        """Drops the tensors that belong to no one parameter. Nothing tells which of their elements are whose."""
        state = {}
        for key, value in optimizer["state"].items():
            is_lbfgs = isinstance(value, dict) and "n_iter" in value  # Its first parameter has the state of all.
            if _has_tensors(value) and (is_lbfgs or key not in keys):
                self.lost[f"state/{key}"] = "is left out, since it belongs to several parameters"
            else:
                state[key] = value
        kept = {}
        for name, value in optimizer.items():
            if name in ("state", "param_groups") or not _has_tensors(value):
                kept[name] = value
            else:
                self.lost[name] = "is left out, since it belongs to several parameters"
        return kept | {"state": state}

    def _facts(self, facts: dict[str, Any], entries: list[_Entry]) -> dict[str, Any]:
        kept = {name: fact for name, fact in facts.items() if name not in ("frozen", strides.FACT)}
        kept["shapes"] = {entry.key: entry.shape for entry in entries}
        if isinstance(facts.get("frozen"), list):
            was_frozen = {key for key in facts["frozen"] if isinstance(key, str | int)}
            flags = {entry.key: {part in was_frozen for part in entry.parts} for entry in entries}
            if all(len(flag) == 1 for flag in flags.values()):  # The list can't say that it doesn't know of a key.
                kept["frozen"] = [key for key, flag in flags.items() if True in flag]
        if isinstance(orders := facts.get(strides.FACT), dict):
            moved = self._moves.moved
            unmoved = [entry for entry in entries if entry.parts and self._names.get(entry.place) not in moved]
            kept[strides.FACT] = {entry.key: orders[entry.place] for entry in unmoved if entry.place in orders}
        return kept


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _has_tensors(tree: Any) -> bool:
    return any(isinstance(value, StoredTensor) and value.shape for _, value in walk(tree))
