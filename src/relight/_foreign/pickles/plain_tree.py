"""Makes a pickle's graph into a tree that can be compared, restored and stored again."""

import argparse
import collections
from typing import Any

import numpy as np

from relight._base.tree import MAX_DEPTH, Node, Opaque, empty_like
from relight._foreign.limits import MAX_REPEATS
from relight._foreign.pickles.stand_ins import Instance

SHARDED = (".DTensor", ".ShardedTensor")  # pickled, these hold only the saving rank's part
_NESTING = (dict, list, tuple, set, frozenset, collections.deque, argparse.Namespace, Node, Opaque)


def plain(graph: Any) -> Any:
    """A copy without cycles, in which an object that only wraps data has given way to that data."""
    return Copier().copy(graph)


def unwrapped(value: Any) -> Any:
    """What a parameter, an OmegaConf node, an unsplit DTensor, or a subclass of dict, list or Tensor stands for."""
    if not isinstance(value, (Node, Instance)):
        return value
    for _ in range(MAX_DEPTH):
        if isinstance(value, Node) and value.kind == "parameter":
            return value.state
        if not isinstance(value, Instance) or (inner := _inside(value)) is value:
            break
        value = inner
    return value


def _inside(value: Instance) -> Any:
    if value.content is not None:
        return value.content
    if value.name.startswith("omegaconf."):
        return value.attributes.get("_content", value.attributes.get("_val", value))
    if value.name.endswith(SHARDED) and len(value.args) > 2:
        local = _local_tensor(value)
        return local if getattr(local, "shape", None) == tuple(value.args[2]) else value
    return value


def _local_tensor(sharded: Instance) -> Any:
    if sharded.name.endswith(".ShardedTensor"):
        shards = sharded.state[0]
        return shards[0].attributes.get("tensor") if shards else None
    placements = sharded.attributes["_spec"].attributes["placements"]
    return None if any("Partial" in kind.name for kind in placements) else sharded.attributes["_local_tensor"]


def _bulk(leaf: Any) -> int:
    """How many ordinary values it is worth."""
    if isinstance(leaf, str | bytes | bytearray):
        return len(leaf) // 64
    return leaf.nbytes // 64 if isinstance(leaf, np.ndarray | np.generic) else 0


class Copier:
    """Copies parts of one graph as `plain` does. They share their copies, and one limit on repeats."""

    def __init__(self) -> None:
        self._open: set[int] = set()
        # By the id of each original: itself, its copy, and that copy's count of values and height.
        self._done: dict[int, tuple[Any, Any, int, int]] = {}
        self._count = self._repeats = self._deepest = 0

    def copy(self, value: Any, depth: int = 0) -> Any:
        self._count += 1
        value = unwrapped(value)
        if not isinstance(value, _NESTING) and _bulk(value) < 16:
            return value
        if id(value) in self._open:  # it leads back to something that holds it, so only its name is kept
            return Opaque(value.name if isinstance(value, Opaque) else f"builtins.{type(value).__name__}")
        if id(value) in self._done:
            _, copy, count, height = self._done[id(value)]
            self._count += count
            self._repeats += count
            if self._repeats > MAX_REPEATS:
                raise ValueError(f"it repeats more than {MAX_REPEATS} values")
            self._reach(depth + height)
            return copy
        count, deepest, self._deepest = self._count, self._deepest, 0
        self._reach(depth)
        self._open.add(id(value))
        try:
            copy = self._container(value, depth + 1)
        finally:
            self._open.remove(id(value))
        self._done[id(value)] = value, copy, self._count - count, self._deepest - depth
        self._reach(deepest)
        return copy

    def _reach(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(f"a value is nested more than {MAX_DEPTH} deep")
        self._deepest = max(self._deepest, depth)

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, Node) or not isinstance(value, _NESTING):
            self._count += _bulk(value)
            return value
        if isinstance(value, Opaque):
            return Opaque(value.name, self._container(value.args, depth), self.copy(value.state, depth))
        if isinstance(value, argparse.Namespace):
            namespace = argparse.Namespace()
            vars(namespace).update(self._container(vars(value), depth))
            return namespace
        if isinstance(value, tuple | set | frozenset):
            return type(value)([self.copy(child, depth) for child in value])
        copy = empty_like(value)
        if isinstance(value, dict):
            for key, child in value.items():
                copy[self.copy(key, depth)] = self.copy(child, depth)
        else:
            assert isinstance(value, list | collections.deque)
            copy.extend([self.copy(child, depth) for child in value])
        return copy
