"""A checkpoint as it is after the user's transforms."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from relight._base.boxes import Box
from relight._base.errors import StateMismatchError
from relight._base.text import shorten
from relight._base.tree import Node, children, empty_like, walk
from relight._ranks.host_links import HostLinks
from relight._source import recipes
from relight._source.derived_tensors import fill_derived, original_part
from relight._source.metadata import Origin
from relight._source.source import Damage, Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._state.adapters.flat_optimizer import unflattened
from relight._state.adapters.optimizer import has_usable_keys
from relight._state.adapters.optimizer_dtypes import CAST_FACT
from relight._state.stored_state import ABSENT, find_in
from relight._state.transforms import parameter_state
from relight._state.transforms.moves import Function, Moves
from relight._state.transforms.optimizer_owners import LiveOptimizer, OptimizerOwners
from relight._state.transforms.optimizers import OptimizerRewrite

_DEEPEST_OPTIMIZER = 4  # How far inside a component an optimizer is looked for.


class TransformedSource(Source):
    """Wraps a source. The functions are called at once, and each optimizer is rewritten when it is asked for.

    Args:
        source: The checkpoint.
        transform: A function for each stored component, or path inside one, that is to change.
        rank: The rank whose trees the functions get, as for `Source.tree`.
        is_for_restore: Whether the trees go to a live state, and not to another checkpoint.
        follows: Whether optimizer state goes through the moves of its parameters.
        live: The live optimizers by their stored paths, which help to tell what a stored one's positions mean.

    Attributes:
        moves: What each function did, by the path of its component.
        lost: For the path of each value that couldn't follow its parameter, a clause that says so.
        unmatched: For the path of each optimizer that has lost all its state, a sentence that says why.
        assumptions: Sentences on what had to be assumed.
    """

    def __init__(
        self,
        source: Source,
        transform: Mapping[str, Function],
        rank: int | None = None,
        *,
        is_for_restore: bool = False,
        follows: bool = True,
        live: Mapping[str, LiveOptimizer] | None = None,
    ) -> None:
        super().__init__()
        # Every fact and method that this class doesn't define is the checkpoint's own.
        for name in {*vars(Source), *Source.__annotations__} - {*vars(TransformedSource), "contents", "stream"}:
            if not name.startswith("_"):
                vars(self)[name] = getattr(source, name)
        self.moves: dict[str, Moves] = {}
        self.lost: dict[str, str] = {}
        self.unmatched: dict[str, str] = {}
        self.assumptions: list[str] = []
        self._source = source
        self._rank = rank
        self._is_for_restore = is_for_restore
        self._follows = follows
        self._trees: dict[tuple[str, int | None], Any] = {}
        for name, function in transform.items():
            path = self._path_of(name)
            if any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") for other in self.moves):
                raise ValueError(f"transform has two functions for {path}")
            self.moves[path] = Moves(function, find_in(source, path, rank), f"{name} in {source.path}")
        self._optimizer_moves = dict(self.moves)
        self._owners = OptimizerOwners(source, rank, self._optimizer_moves, live or {})

    def expect_renames(self, model: str, names: Mapping[str, str]) -> None:
        """Says which keys of a transformed model its library will rename. Call it before asking for an optimizer."""
        if model in self.moves:
            self._optimizer_moves[model] = self.moves[model].with_later_names(names)

    def tree(self, component: str, rank: int | None = None) -> Any:
        if not self.moves:
            return self._source.tree(component, rank)
        if (component, rank) not in self._trees:
            stored = self._source.tree(component, rank)
            if component in self.components:
                stored = self._rewritten(stored, component, 0)
            else:  # It is another tool's own key, which is or holds components.
                for name in self.aliases[component]:
                    stored = _replaced(stored, self._source.tree(name, rank), self.tree(name, rank))
            self._trees[component, rank] = stored
        return self._trees[component, rank]

    def gradients(self, rank: int | None) -> dict[str, Any] | None:
        gradients = self._source.gradients(rank)
        if isinstance(gradients, dict):
            for path, moves in self.moves.items():
                if moves.changed:
                    gradients = self._followed_gradients(gradients, path, moves)
        return gradients

    def origin(self) -> Origin | None:
        origin = self._source.origin()
        if origin is None:
            return None
        # The spellings go by position, so they hold only for the same keys in the same order.
        rekeyed = [path for path, moves in self.moves.items() if not moves.keeps_keys]
        spellings = {name: keys for name, keys in origin.spellings.items() if name not in rekeyed}
        return msgspec.structs.replace(origin, spellings=spellings)

    def damage(self) -> Iterator[Damage]:
        return self._source.damage()

    def were_held(self, parts: Sequence[tuple[StoredTensor, Box]], rank: int) -> bool:
        originals = [original_part(stored, box) for stored, box in parts]
        return self._source.were_held([part for part in originals if part], rank)

    def fill(self, requests: Sequence[Request]) -> None:
        fill_derived(requests, self._source.fill)

    def share_reads(self, links: HostLinks | None) -> None:
        self._source.share_reads(links)

    def finish(self) -> None:
        self._source.finish()

    def _path_of(self, name: str) -> str:
        """The path, in the components, of what the user's name stands for."""
        stored = find_in(self._source, name, self._rank)
        if stored is not ABSENT:
            if any(f"{name}/".startswith(f"{component}/") for component in self.components):
                return name
            for component in self.aliases.get(name.partition("/")[0], ()):
                if _is_same(stored, self._source.tree(component, self._rank)):
                    return component
        raise StateMismatchError(
            f"{self.path} has no component {name!r} to transform. Nothing was changed. "
            f"transform= goes by the stored names, which are: {', '.join(self.components)}."
        )

    def _rewritten(self, value: Any, path: str, depth: int) -> Any:
        """A value with the transforms applied, and each optimizer in it rewritten. It is `value` if nothing changes."""
        if path in self.moves:
            value = self.moves[path].applied_to(value)
        node = value if isinstance(value, Node) else None
        state = node.state if node else value
        if (node is None or node.kind == "optimizer") and has_usable_keys(unflattened(state)):
            if self._is_changed_by_hand(path):
                return value
            if self._follows:
                value = self._followed_optimizer(value, path)
            if node and node.info and any(moves.has_casts for moves in self.moves.values()):
                return dataclasses.replace(value, info=value.info | {CAST_FACT: True})
            return value
        leads_to_transform = any(other.startswith(f"{path}/") for other in self.moves)
        may_hold_optimizer = depth < _DEEPEST_OPTIMIZER and not (node and node.kind == "module")
        if not (leads_to_transform or may_hold_optimizer):
            return value
        return _with_children(value, lambda key, child: self._rewritten(child, _joined(path, key), depth + 1))

    def _is_changed_by_hand(self, path: str) -> bool:
        """Whether one of the user's functions has itself changed a tensor of the optimizer at `path`."""
        return any(
            f"{root}/{key}".startswith(f"{path}/") and (key in moves.before or key in moves.after)
            for root, moves in self.moves.items()
            for key in moves.changed
        )

    def _followed_optimizer(self, optimizer: Any, path: str) -> Any:
        changed = {model: moves for model, moves in self._optimizer_moves.items() if moves.changed and model != path}
        for model, moves in changed.items():
            node = optimizer if isinstance(optimizer, Node) else None
            stored = node.state if node else unflattened(optimizer)
            names, prefix, doubtful, is_inferred = self._owners.find(stored, node.info if node else {}, path, model)
            if doubtful and any(stored["state"].values()):
                self.unmatched[path] = (
                    f"its state can't follow the transform, since nothing tells which is that of {shorten(doubtful, 3)}"
                    ". Leave it out, or first restore it into the old model and save both with relight"
                )
                emptied = stored | {"state": {}}
                return dataclasses.replace(node, state=emptied) if node else emptied
            has_new_weights = any(not recipes.keys_in(recipe) for recipe in moves.after.values())
            changed_tensors = {moves.before.get(key) for key in [*moves.changed, *moves.moved]}
            if any(has_new_weights or moves.before[name] in changed_tensors for name in names.values()):
                rewrite = OptimizerRewrite(self._source, stored, moves, names, prefix, self._is_for_restore)
                optimizer = rewrite.rewritten(node)
                self.lost |= {f"{path}/{inner}": clause for inner, clause in rewrite.lost.items()}
                if is_inferred:
                    self.assumptions.append(f"{path} is stored by position, and was matched to {model} by its order")
        return optimizer

    def _followed_gradients(self, gradients: dict[str, Any], model: str, moves: Moves) -> dict[str, Any]:
        paths = {key: f"{model}/{key}" for key in moves.before}
        by_tensor = {moves.before[key]: gradients[path] for key, path in paths.items() if path in gradients}
        replaced = set(paths.values())
        followed = {path: gradient for path, gradient in gradients.items() if path not in replaced}
        for key, recipe in moves.after.items():
            parts = [part for part in recipes.keys_in(recipe) if moves.before[part] in by_tensor]
            if not parts:
                continue
            try:
                known = {part: by_tensor[moves.before[part]] for part in parts}
                followed[f"{model}/{key}"] = parameter_state.followed_gradient(recipe, known)
            except parameter_state.CannotFollowError as error:
                self.lost[f"{model}/{key}.grad"] = f"is left out, since {error}"
        return followed


def _joined(path: str, key: Any) -> str:
    return path if key is None else f"{path}/{key}"


def _with_children(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A container or a node with `change(key, child)` for each child, or `value` itself if all stay as they are."""
    if not isinstance(value, dict | Node) and type(value) not in (list, tuple):
        return value
    old = list(children(value))
    new = [change(key, child) for key, child in old]
    if all(child is before for child, (_, before) in zip(new, old, strict=True)):
        return value
    if isinstance(value, Node):
        return Node(value.kind, value.name, new[0], value.info)
    if isinstance(value, dict):
        copy = empty_like(value)
        for key, child in zip(value, new, strict=True):
            copy[key] = child
        return copy
    return type(value)(new)


def _is_same(first: Any, second: Any) -> bool:
    """Whether two trees are readings of one stored value, which their tensors show."""

    def tensors_with_depths(tree: Any) -> list[tuple[StoredTensor, int]]:
        return [(value, path.count("/")) for path, value in walk(tree, "top") if isinstance(value, StoredTensor)]

    ours = tensors_with_depths(first)
    return bool(ours) and ours == tensors_with_depths(second)


def _replaced(holder: Any, old: Any, new: Any) -> Any:
    """Puts `new` in the place of `old`, which is `holder` itself or a child of it."""
    if new is old:
        return holder
    if _is_same(holder, old):
        return new
    return _with_children(holder, lambda _, child: new if _is_same(child, old) else child)
