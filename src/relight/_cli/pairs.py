"""Matches each value of one checkpoint with the value at the same path in another, whatever their formats."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from relight._base.tree import Node
from relight._cli.leaves import Keys, Leaf, canonical, leaves_of, trees_of
from relight._cli.numbers import Distance
from relight._foreign.component_names import is_optimizer_state
from relight._source.metadata import GENERATORS
from relight._source.source import Source
from relight._state.values import STATEFUL

LABELS = ("step", "epoch", "world_size", "metrics", "config")  # what a source records beside its components

Change = Literal["added", "removed", "changed"]


@dataclasses.dataclass
class Pair:
    """What each of two checkpoints has at one path. A side that has nothing there is None."""

    path: str
    a: Leaf | None
    b: Leaf | None
    distance: Distance | None = None  # set once two tensors of the same shape have been read

    @property
    def component(self) -> str:
        leaf = self.a or self.b
        assert leaf
        return str(leaf.keys[0])

    @property
    def is_per_rank(self) -> bool:
        return any(leaf.per_rank for leaf in (self.a, self.b) if leaf)

    @property
    def is_measurable(self) -> bool:
        """Whether both sides are tensors of one shape, which can be compared element by element."""
        if self.a is None or self.b is None:
            return False
        are_tensors = self.a.is_tensor and self.b.is_tensor
        return are_tensors and tuple(self.a.value.shape) == tuple(self.b.value.shape)

    @property
    def change(self) -> Change | None:
        """What happened from the first checkpoint to the second, or None if the two sides are the same."""
        if self.a is None:
            return "added"
        if self.b is None:
            return "removed"
        if self.distance:
            differs = self.distance.differing > 0 or self.a.value.dtype != self.b.value.dtype
        elif self.a.is_tensor or self.b.is_tensor:
            differs = True  # It has no distance because the shapes differ, or because one side is no tensor.
        else:
            differs = canonical(self.a.value) != canonical(self.b.value)
        return "changed" if differs else None


def pair_up(a: Source, b: Source, with_generators: bool) -> list[Pair]:
    """Pairs the values of two checkpoints, without reading their tensors.

    Values that differ by rank are paired on every rank if the world sizes agree, and otherwise only on rank 0.
    """
    pairs = pair_trees(_trees(a, b, None), _trees(b, a, None))
    world_size = a.world_size or 1
    ranks = range(world_size if world_size == b.world_size else 1)
    per_rank = {pair.path for pair in pairs if pair.is_per_rank}
    if per_rank:
        # Another rank's list or dict may be longer, so whatever the first rank lacks is that rank's own too.
        shared = {pair.path for pair in pairs} - per_rank
        for rank in ranks[1:]:
            found = pair_trees(_trees(a, b, rank), _trees(b, a, rank))
            pairs += [_on_rank(pair, rank) for pair in found if pair.path not in shared]
    if with_generators:
        for rank in ranks:
            found = pair_trees(_generators(a, rank), _generators(b, rank))
            pairs += [_on_rank(pair, rank) for pair in found]
    return pairs


def pair_trees(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Pair]:
    """Pairs the leaves of two sets of named trees. The pairs of one tree stay together."""
    pairs = []
    for name in {**a, **b}:
        tree_a = a.get(name)
        tree_b = b.get(name)
        if name in a and name in b:
            tree_a, tree_b = _aligned(tree_a, tree_b)
        left = _leaves_by_keys(tree_a, name) if name in a else {}
        right = _leaves_by_keys(tree_b, name) if name in b else {}
        for keys, leaf in (left | right).items():
            pairs.append(Pair(leaf.path, left.get(keys), right.get(keys)))
    return pairs


def is_recorded(label: object) -> bool:
    """Whether a source has this label. An empty mapping counts as absent, but step 0 doesn't."""
    if isinstance(label, Mapping):
        return bool(label)
    return label is not None


def _trees(source: Source, other: Source, rank: int | None) -> dict[str, Any]:
    """Returns the components of `source`, along with those of its labels that `other` has as components.

    A hand-written file has its step and the like among its components, where our format keeps them apart.
    """
    trees = trees_of(source, rank)
    for name in LABELS:
        if name in other.components and name not in trees:
            label = getattr(source, name)
            if is_recorded(label):
                trees[name] = label
    return trees


def _generators(source: Source, rank: int) -> dict[str, Any]:
    state = source.generators(rank)
    return {GENERATORS: state} if state else {}


def _on_rank(pair: Pair, rank: int) -> Pair:
    if rank == 0:
        return pair
    return dataclasses.replace(pair, path=f"{pair.path} (rank {rank})")


def _leaves_by_keys(tree: Any, name: str) -> dict[Keys, Leaf]:
    return {tuple(map(canonical, leaf.keys)): leaf for leaf in leaves_of(tree, (name,))}


def _aligned(a: Any, b: Any) -> tuple[Any, Any]:
    """Returns the two trees, in which an optimizer that knows its parameters by position takes the other's names."""
    state_a = _state_of(a)
    state_b = _state_of(b)
    groups_a = _parameter_groups(state_a)
    groups_b = _parameter_groups(state_b)
    if groups_a is not None and groups_b is not None:
        if list(map(len, groups_a)) != list(map(len, groups_b)):
            return a, b
        new_keys_a, new_keys_b = _common_keys(groups_a, groups_b)
        return _rekeyed(state_a, new_keys_a), _rekeyed(state_b, new_keys_b)

    if type(state_a) is dict and type(state_b) is dict:
        shared = [key for key in state_a if key in state_b]
    elif type(state_a) in (list, tuple) and type(state_b) in (list, tuple):
        shared = list(range(min(len(state_a), len(state_b))))
    else:
        return a, b
    left = _editable_copy(state_a)
    right = _editable_copy(state_b)
    for key in shared:
        left[key], right[key] = _aligned(left[key], right[key])
    return left, right


def _state_of(tree: Any) -> Any:
    is_stateful = isinstance(tree, Node) and tree.kind in STATEFUL
    return tree.state if is_stateful else tree


def _editable_copy(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


_ParameterKey = str | int  # a name or a position
_NewKeys = dict[_ParameterKey, _ParameterKey]


def _parameter_groups(state: Any) -> list[list[_ParameterKey]] | None:
    """Returns the keys of an optimizer's parameters, group by group, or None if `state` is no ordinary optimizer's."""
    if not is_optimizer_state(state):
        return None
    groups = []
    for group in state["param_groups"]:
        keys = group.get("params") if isinstance(group, dict) else None
        if not isinstance(keys, list) or not all(type(key) in (str, int) for key in keys):
            return None
        groups.append(keys)
    return groups


def _common_keys(groups_a: list[list[_ParameterKey]], groups_b: list[list[_ParameterKey]]) -> tuple[_NewKeys, _NewKeys]:
    """Returns, for each side, the keys of the other side that are to replace its positions."""
    new_keys_a: _NewKeys = {}
    new_keys_b: _NewKeys = {}
    for group_a, group_b in zip(groups_a, groups_b, strict=True):
        for key_a, key_b in zip(group_a, group_b, strict=True):
            if type(key_a) is int:
                new_keys_a[key_a] = key_b
            elif type(key_b) is int:
                new_keys_b[key_b] = key_a
    return new_keys_a, new_keys_b


def _rekeyed(optimizer: dict[str, Any], new_keys: _NewKeys) -> dict[str, Any]:
    groups = []
    for group in optimizer["param_groups"]:
        groups.append(group | {"params": [new_keys.get(key, key) for key in group["params"]]})
    state = {new_keys.get(key, key): entry for key, entry in optimizer.get("state", {}).items()}
    return optimizer | {"state": state, "param_groups": groups}
