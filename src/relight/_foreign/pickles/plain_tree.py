"""Makes a pickle's graph into a tree that can be compared, restored and stored again."""

import argparse
import collections
import dataclasses
from typing import Any

import numpy as np

from relight._base.tree import MAX_DEPTH, Node, Opaque, empty_like
from relight._foreign.limits import MAX_REPEATS
from relight._foreign.pickles.stand_ins import Instance

SHARDED_CLASSES = (".DTensor", ".ShardedTensor")  # When pickled, these hold only the saving rank's shard.
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, argparse.Namespace, Node, Opaque)
_BYTES_PER_VALUE = 64  # This many bytes of a string or an array count as one value towards MAX_REPEATS.
_SMALL_BULK = 16  # Repeats of a leaf with less bulk than this aren't tracked.


def plain(graph: Any) -> Any:
    """Returns a copy without cycles, in which each object that only wraps data is replaced by that data."""
    return GraphCopier().copy(graph)


def unwrapped(value: Any) -> Any:
    """Returns the data that a wrapper stands for, and any other value as it is.

    The wrappers are parameters, OmegaConf's nodes, DTensors that aren't split, and subclasses of dict, list or Tensor.
    """
    if not isinstance(value, (Node, Instance)):  # This runs for every value, and a tuple is quicker than a union.
        return value
    for _ in range(MAX_DEPTH):  # A wrapper may contain itself.
        if isinstance(value, Node) and value.kind == "parameter":
            return value.state
        if not isinstance(value, Instance):
            break
        inner = _unwrap_once(value)
        if inner is value:
            break
        value = inner
    return value


def _unwrap_once(value: Instance) -> Any:
    if value.content is not None:
        return value.content
    if value.name.startswith("omegaconf."):  # Its containers have a `_content`, and its scalars have a `_val`.
        return value.attributes.get("_content", value.attributes.get("_val", value))
    if value.name.endswith(SHARDED_CLASSES) and len(value.args) > 2:
        shard = _local_shard(value)
        global_shape = tuple(value.args[2])
        if getattr(shard, "shape", None) == global_shape:
            return shard
    return value


def _local_shard(sharded: Instance) -> Any:
    """Returns the saving rank's shard, or None if it had none or had only its term of a sum over the ranks."""
    if sharded.name.endswith(".ShardedTensor"):
        shards = sharded.state[0]
        return shards[0].attributes.get("tensor") if shards else None
    placements = sharded.attributes["_spec"].attributes["placements"]
    if any("Partial" in placement.name for placement in placements):
        return None
    return sharded.attributes["_local_tensor"]


def _bulk(leaf: Any) -> int:
    """Returns how many ordinary values a string or an array counts as. Anything else has no bulk."""
    if isinstance(leaf, str | bytes | bytearray):
        return len(leaf) // _BYTES_PER_VALUE
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.nbytes // _BYTES_PER_VALUE
    return 0


@dataclasses.dataclass(eq=False, slots=True)
class _CopiedValue:
    """A finished copy, and what it costs to use it once more."""

    original: Any  # It is kept alive so that no other value gets its id.
    copy: Any
    count: int  # of the values inside it
    height: int  # the levels of nesting inside it


class GraphCopier:
    """Copies values of one graph as `plain` does. Only one thread may use it.

    A value that is met again, even in a later call, gets the same copy. Whoever stores the tree will write such a value
    out each time, so the repeats are counted, and a graph with too many of them raises ValueError.
    """

    def __init__(self) -> None:
        self._ancestors: set[int] = set()  # the ids of the containers that are being copied right now
        self._copied: dict[int, _CopiedValue] = {}  # by the id of the original
        self._count = 0  # of all values so far, repeats included
        self._repeats = 0
        self._deepest = 0  # the greatest depth reached inside the container that is being copied

    def copy(self, value: Any, depth: int = 0) -> Any:
        self._count += 1
        value = unwrapped(value)
        if not isinstance(value, _CONTAINERS) and _bulk(value) < _SMALL_BULK:
            return value
        if id(value) in self._ancestors:  # It contains itself, so only its name is kept the second time.
            name = value.name if isinstance(value, Opaque) else f"builtins.{type(value).__name__}"
            return Opaque(name)
        if id(value) in self._copied:
            return self._repeat(self._copied[id(value)], depth)

        # The rest stays in this method, so that each level of nesting takes as few stack frames as it can.
        count_before = self._count
        deepest_before = self._deepest
        self._deepest = 0
        self._reach(depth)
        self._ancestors.add(id(value))
        try:
            copy = self._copy_children(value, depth + 1)
        finally:
            self._ancestors.remove(id(value))
        self._copied[id(value)] = _CopiedValue(value, copy, self._count - count_before, self._deepest - depth)
        self._reach(deepest_before)
        return copy

    def _repeat(self, copied: _CopiedValue, depth: int) -> Any:
        self._count += copied.count
        self._repeats += copied.count
        if self._repeats > MAX_REPEATS:
            raise ValueError(f"it repeats more than {MAX_REPEATS} values")
        self._reach(depth + copied.height)
        return copied.copy

    def _reach(self, depth: int) -> None:
        """Notes that a value lies at `depth`, and raises if that is too deep."""
        if depth > MAX_DEPTH:
            raise ValueError(f"a value is nested more than {MAX_DEPTH} deep")
        if depth > self._deepest:
            self._deepest = depth

    def _copy_children(self, value: Any, depth: int) -> Any:
        """Returns a new container with copies of the children. A tensor or a bulky leaf is only counted."""
        if isinstance(value, Node) or not isinstance(value, _CONTAINERS):
            self._count += _bulk(value)
            return value
        if isinstance(value, Opaque):
            return Opaque(value.name, self._copy_children(value.args, depth), self.copy(value.state, depth))
        if isinstance(value, argparse.Namespace):
            namespace = argparse.Namespace()
            vars(namespace).update(self._copy_children(vars(value), depth))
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
