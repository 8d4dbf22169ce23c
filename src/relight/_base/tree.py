"""What a stored tree holds besides plain Python data, and how to walk one.

A tree is made of Python's own containers and scalars, tensors that haven't been read, and the three classes here.
A value's *path* is the keys that lead to it, joined by slashes, as in `optimizer/state/0/exp_avg`.
"""

import argparse
import collections
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

from relight._base.errors import UnsupportedValueError

MAX_DEPTH = 100
# The packages whose `==` is trusted to be cheap and to give a plain bool.
_COMPARABLE_PACKAGES = sys.stdlib_module_names | {"torch"}


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A value that isn't plain data, such as a module or a sparse tensor, taken apart into plain data.

    docs/format.md lists the kinds.

    Attributes:
        kind: What sort of value it is, such as "module". This decides how it is restored.
        name: Usually the name of the value's class. It is compared and shown, but never imported.
        state: The tree of the value's contents.
        info: What else it takes to rebuild the value, such as its shape.
    """

    kind: str
    name: str
    state: Any
    info: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False, slots=True)
class PerRank:
    """A value that differed between the ranks that saved it, seen from a reader that isn't one of them."""

    first: Any  # This is what the lowest of those ranks held.


@dataclasses.dataclass(eq=False, repr=False)
class Opaque:
    """Stands for a class, function or object in another tool's pickle, such as a `torch.save` file.

    relight never imports or calls what a pickle names. Where it meets something that isn't plain data or a tensor, it
    returns an `Opaque` with what the pickle says about it. You can read the data from that, or build the object
    yourself. Two of them are equal only if they are the same object.

    Attributes:
        name: The name of the class or function with its module, such as "fractions.Fraction".
        args: The arguments that the pickle would have called it with. The items of a dict or list subclass, and the
            data of a tensor subclass, are the last of them.
        state: The state that the pickle would have given the object, which is usually a dict of its attributes. It is
            None if there is none.

    Example:
        import types

        torch.save({"settings": types.SimpleNamespace(width=8)}, "old.pt")
        settings = relight.load("old.pt")["settings"]
        assert isinstance(settings, relight.Opaque)
        print(settings.name, settings.state["width"])
    """

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None

    def __repr__(self) -> str:
        return f"Opaque({self.name!r})"


Opaque.__module__ = "relight"


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the (key, child) pairs of a container. The key is None where the child adds nothing to a path."""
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
    """Yields every value in a tree with its path, parents first. A container that is met again isn't entered again."""
    entered: dict[int, Any] = {}  # Holding the containers keeps their ids from being reused.
    stack = [(path, tree)]
    while stack:
        path, value = stack.pop()
        yield path, value
        if id(value) in entered:
            continue
        below = list(children(value))
        if below:
            entered[id(value)] = value
            stack.extend((join(path, key), child) for key, child in reversed(below))


def differences(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the pairs of values at which two trees differ.

    Two containers with different types or keys count as one difference. An array, or an object of a user's class,
    equals only itself.
    """
    if a is b:
        return
    children_a = list(children(a))
    children_b = list(children(b))
    keys_a = [key for key, _ in children_a]
    keys_b = [key for key, _ in children_b]
    if type(a) is not type(b) or keys_a != keys_b:
        yield a, b
    elif children_a:
        for (_, child_a), (_, child_b) in zip(children_a, children_b, strict=True):
            yield from differences(child_a, child_b)
    elif _leaves_differ(a, b):
        yield a, b


def _leaves_differ(a: Any, b: Any) -> bool:
    """Compares two distinct objects of one type."""
    if isinstance(a, float | complex):
        return repr(a) != repr(b)  # This way NaN equals itself, and -0.0 differs from 0.0.
    is_array = hasattr(a, "dtype")
    package = type(a).__module__.partition(".")[0]
    if is_array or package not in _COMPARABLE_PACKAGES:
        return True
    return bool(a != b)


def join(path: str, key: Any) -> str:
    """Returns the path of the child that `children` gave under `key`."""
    if key is None:
        return path
    if not path:
        return str(key)
    return f"{path}/{key}"


def map_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    """Returns a copy of `tree` with `change` applied to each leaf, and to each Node and PerRank after its children.

    The keys of dicts count as leaves. What the tree shares, the copy shares, so cycles through lists, dicts and
    objects survive.
    """
    return _mapped(tree, change, {}, 0)


# This is not a closure inside `map_tree`, because a closure that calls itself is a reference cycle. Only the garbage
# collector would free it, and the tensors that it holds.
def _mapped(value: Any, change: Callable[[Any], Any], copies: dict[int, Any], depth: int) -> Any:
    """Maps one value. `copies` has the result for each value that was met before, by the id of the original."""
    if id(value) in copies:
        return copies[id(value)]
    if depth > 2 * MAX_DEPTH:
        raise UnsupportedValueError(f"A value is nested more than {MAX_DEPTH} deep, or contains itself.")
    depth += 1
    copy: Any
    # A mutable container is entered in `copies` while it is still empty, so that a child can refer back to it.
    if isinstance(value, dict):
        copy = copies[id(value)] = empty_like(value)
        for key, child in value.items():
            copy[_mapped(key, change, copies, depth)] = _mapped(child, change, copies, depth)
    elif isinstance(value, list | collections.deque):
        copy = copies[id(value)] = empty_like(value)
        copy.extend([_mapped(child, change, copies, depth) for child in value])
    elif isinstance(value, argparse.Namespace):
        copy = copies[id(value)] = argparse.Namespace()
        vars(copy).update({key: _mapped(child, change, copies, depth) for key, child in vars(value).items()})
    elif isinstance(value, Opaque):
        copy = copies[id(value)] = Opaque(value.name)
        copy.args = _mapped(value.args, change, copies, depth)
        copy.state = _mapped(value.state, change, copies, depth)
    elif type(value) in (tuple, set, frozenset):
        copy = type(value)([_mapped(child, change, copies, depth) for child in value])
    elif isinstance(value, Node):
        state = _mapped(value.state, change, copies, depth)
        copy = change(Node(value.kind, value.name, state, value.info))
    elif isinstance(value, PerRank):
        first = _mapped(value.first, change, copies, depth)
        copy = change(PerRank(first))
    else:
        copy = change(value)
    copies[id(value)] = copy
    return copy


def empty_like(container: Any) -> Any:
    """Returns an empty dict, list or deque with the type and the settings of `container`."""
    if isinstance(container, collections.defaultdict):
        return collections.defaultdict(container.default_factory)
    if isinstance(container, collections.deque):
        return collections.deque(maxlen=container.maxlen)
    empty = type(container)()
    if hasattr(container, "_metadata"):  # A module's state dict carries the versions of its submodules here.
        empty._metadata = container._metadata
    return empty
