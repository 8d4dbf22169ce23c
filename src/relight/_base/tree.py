"""What a stored tree holds besides plain Python data, and how to walk one.

A tree is made of Python's own containers and scalars, tensors that haven't been read, and the three classes here.
"""

import argparse
import collections
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

from relight._base.errors import UnsupportedValueError

MAX_DEPTH = 100
_COMPARABLE = sys.stdlib_module_names | {"torch"}


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A value that is stored as the data in `state`, and what it takes to rebuild it. See docs/format.md."""

    kind: str
    name: str  # of the value's class; compared and shown, never imported
    state: Any
    info: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False, slots=True)
class PerRank:
    """A value that differed between the ranks that saved it, seen from a reader that isn't one of them."""

    first: Any  # what the lowest of those ranks held


@dataclasses.dataclass(eq=False, repr=False)
class Opaque:
    """A class, function or object from another tool's pickle. Nothing was imported or called to read it."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None

    def __repr__(self) -> str:
        return f"Opaque({self.name!r})"


Opaque.__module__ = "relight"


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    """The (key, child) pairs of a container. The key is None where the child adds nothing to a path."""
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple | collections.deque):
        yield from enumerate(value)
    elif isinstance(value, argparse.Namespace):
        yield from vars(value).items()
    elif isinstance(value, Node):
        yield None, value.state
    elif isinstance(value, PerRank):
        yield None, value.first
    elif isinstance(value, Opaque):
        yield "args", value.args
        yield None, value.state


def walk(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value in a tree with its path, parents first. A container that is met again isn't entered again."""
    seen: dict[int, Any] = {}
    stack = [(path, tree)]
    while stack:
        path, value = stack.pop()
        yield path, value
        if id(value) not in seen and (below := list(children(value))):
            seen[id(value)] = value
            stack.extend((join(path, key), child) for key, child in reversed(below))


def differences(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    """The pairs of values at which two trees part. An array, or an object of a user's class, equals only itself."""
    if a is b:
        return
    ours, theirs = list(children(a)), list(children(b))
    if type(a) is not type(b) or [key for key, _ in ours] != [key for key, _ in theirs]:
        yield a, b
    elif ours:
        for (_, first), (_, second) in zip(ours, theirs, strict=True):
            yield from differences(first, second)
    elif isinstance(a, float | complex):
        yield from [(a, b)] if repr(a) != repr(b) else []  # NaN is itself, and -0.0 isn't 0.0
    elif hasattr(a, "dtype") or type(a).__module__.partition(".")[0] not in _COMPARABLE or a != b:
        yield a, b


def join(path: str, key: Any) -> str:
    if key is None:
        return path
    return f"{path}/{key}" if path else str(key)


def map_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` with `change` applied to each leaf, and to each Node and PerRank after its children.

    What the tree shares, the copy shares, so cycles through lists, dicts and objects survive.
    """
    return _mapped(tree, change, {}, 0)


# Not a closure: one that calls itself is freed, with all that it holds, only by the garbage collector.
def _mapped(value: Any, change: Callable[[Any], Any], done: dict[int, Any], depth: int) -> Any:
    if id(value) in done:
        return done[id(value)]
    if depth > 2 * MAX_DEPTH:
        raise UnsupportedValueError(f"A value is nested more than {MAX_DEPTH} deep, or contains itself.")
    depth += 1
    copy: Any
    if isinstance(value, dict):
        copy = done[id(value)] = empty_like(value)
        for key, child in value.items():
            copy[_mapped(key, change, done, depth)] = _mapped(child, change, done, depth)
    elif isinstance(value, list | collections.deque):
        copy = done[id(value)] = empty_like(value)
        copy.extend([_mapped(child, change, done, depth) for child in value])
    elif isinstance(value, argparse.Namespace):
        copy = done[id(value)] = argparse.Namespace()
        vars(copy).update({key: _mapped(child, change, done, depth) for key, child in vars(value).items()})
    elif isinstance(value, Opaque):
        copy = done[id(value)] = Opaque(value.name)
        copy.args, copy.state = _mapped(value.args, change, done, depth), _mapped(value.state, change, done, depth)
    elif type(value) in (tuple, set, frozenset):
        copy = type(value)([_mapped(child, change, done, depth) for child in value])
    elif isinstance(value, Node):
        copy = change(Node(value.kind, value.name, _mapped(value.state, change, done, depth), value.info))
    elif isinstance(value, PerRank):
        copy = change(PerRank(_mapped(value.first, change, done, depth)))
    else:
        copy = change(value)
    done[id(value)] = copy
    return copy


def empty_like(container: Any) -> Any:
    """An empty dict, list or deque of the same type and settings."""
    if isinstance(container, collections.defaultdict):
        return collections.defaultdict(container.default_factory)
    if isinstance(container, collections.deque):
        return collections.deque(maxlen=container.maxlen)
    empty = type(container)()
    if hasattr(container, "_metadata"):  # the versions that a module's state dict carries
        empty._metadata = container._metadata
    return empty
