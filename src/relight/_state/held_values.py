"""Makes storable what optimizers and schedulers hold besides plain data: functions, config lists and helper objects.

Functions are never stored. The script builds its optimizer and scheduler with them again, and those stay.
"""

import collections
import functools
import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from relight._base.tree import MAX_DEPTH, Node, Opaque, empty_like
from relight._base.tree_codec import PLAIN_TYPES
from relight._state import loaded_classes, values
from relight._torch import devices

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, tuple, collections.deque)
_LEAVES = (torch.Tensor, torch.dtype, torch.device, torch.Size, np.ndarray, np.generic, np.dtype)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_GENERATOR_MAKERS: dict[str, Callable[[], Any]] = {
    "random.Random": random.Random,
    "NumPy PCG64 generator": np.random.default_rng,
    "NumPy MT19937 RandomState": np.random.RandomState,
}


class _NotDataError(Exception):
    """An object holds something that can't be stored."""


def is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial | type)


def without_code(value: Any, depth: int = 0) -> Any:
    """A copy of settings with no function at any depth, and with plain lists and dicts for a config library's.

    A dict loses the entry of a function, and a list has None in its place.
    """
    if type(value) in values.SCALARS or depth > MAX_DEPTH:
        return value
    if is_code(value):
        return None
    value = _as_plain_container(value)
    if type(value) in _CONTAINERS and isinstance(value, dict):
        kept = empty_like(value)
        kept.update({key: without_code(item, depth + 1) for key, item in value.items() if not is_code(item)})
        return kept
    if type(value) in (list, tuple):
        return type(value)(without_code(item, depth + 1) for item in value)
    if _is_callable_object(value):
        return _instance_node(value, without_code(vars(value), depth + 1))
    return value


def with_live_code(stored: Any, live: Any) -> Any:
    """Undoes `without_code`: a copy of stored settings that has the live functions wherever there are any."""
    if is_code(live):
        return live
    if isinstance(stored, Opaque):
        return values.pickled_member(stored, live) or stored
    if isinstance(stored, Node) and stored.kind == "instance" and _is_callable_object(live):
        return Node(stored.kind, stored.name, with_live_code(stored.state, vars(live)), stored.info)
    if isinstance(stored, dict) and isinstance(live, dict):
        merged = empty_like(stored)
        for key, item in stored.items():
            merged[key] = with_live_code(item, live.get(key))
        for key, item in live.items():
            if is_code(item):
                merged[key] = item
        return merged
    if type(stored) in (list, tuple) and type(live) in (list, tuple):
        return type(stored)([*map(with_live_code, stored, live), *stored[len(live) :]])
    return stored


def with_objects_as_data(value: Any, owner: type, unrebuildable: dict[type, bool], depth: int = 0) -> Any:
    """A copy of the state of an optimizer of the class `owner`, with a node for each helper object in it.

    The classes that a restore won't be able to rebuild by itself are added to `unrebuildable`, each with whether its
    attributes could be stored.
    """
    if type(value) in values.SCALARS or isinstance(value, _LEAVES + GENERATORS) or values.kind_of(value):
        return value
    if depth > MAX_DEPTH // 4:  # Most likely an object refers back to one that holds it.
        raise _NotDataError
    value = _as_plain_container(value)
    if type(value) in _CONTAINERS:
        convert = functools.partial(with_objects_as_data, owner=owner, unrebuildable=unrebuildable, depth=depth + 1)
        return _mapped(convert, value)
    if type(value) in PLAIN_TYPES or (depth <= 1 and hasattr(value, "state_dict")):
        return value
    cls = type(value)
    try:
        if is_code(value) or isinstance(value, torch.nn.Module | torch.optim.Optimizer) or not cls.__dictoffset__:
            raise _NotDataError
        attributes = with_objects_as_data(vars(value), owner, unrebuildable, depth + 1)
    except _NotDataError:
        if depth > 1:
            raise
        attributes = None
    if attributes is None or not (loaded_classes.is_plain(cls) and loaded_classes.is_trusted(cls, owner)):
        unrebuildable[cls] = attributes is not None
    return _instance_node(value, attributes)


def parameter_state_as_data(state: dict[Any, Any], owner: type, unrebuildable: dict[type, bool]) -> dict[Any, Any]:
    """Applies `with_objects_as_data` to one parameter's state. What can't be taken apart leaves an empty node."""
    converted = {}
    for name, value in state.items():
        try:
            converted[name] = with_objects_as_data(value, owner, unrebuildable, depth=1)
        except _NotDataError:
            converted[name] = value  # The encoder knows more kinds, and refuses the rest by their paths.
    return converted


def blank_generator(node: Node) -> Any:
    """A generator to take a stored one's state where the optimizer has yet to make its own, or None."""
    if node.kind != "generator":
        return None
    device = node.name.removeprefix("torch.Generator on ")
    if device != node.name:
        return torch.Generator(device) if devices.is_available(device) else None
    make = _GENERATOR_MAKERS.get(node.name)
    return make() if make else None


def constructor_arguments(cls: type) -> set[str]:
    """The names of the arguments of a class and its bases. An attribute with such a name is taken for a setting."""
    names: set[str] = set()
    for base in cls.__mro__:
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor):
            names |= inspect.signature(constructor).parameters.keys()
    return names


def _mapped(convert: Any, container: Any) -> Any:
    if isinstance(container, tuple):
        return tuple(map(convert, container))
    converted = empty_like(container)
    if isinstance(container, dict):
        converted.update({key: convert(item) for key, item in container.items()})
    else:
        converted.extend(map(convert, container))
    return converted


def _instance_node(value: Any, attributes: Any) -> Node:
    cls = type(value)
    return Node("instance", cls.__qualname__, attributes, {"module": cls.__module__})


def _is_callable_object(value: Any) -> bool:
    is_known = hasattr(value, "state_dict") or values.kind_of(value)
    return callable(value) and not is_known and loaded_classes.is_plain(type(value))


def _as_plain_container(value: Any) -> Any:
    """Turns a list or a dict of a library such as OmegaConf into Python's own. Any other value stays."""
    if type(value) in PLAIN_TYPES or not isinstance(value, Mapping | Sequence):
        return value
    if isinstance(value, (str, *_LEAVES)) or values.kind_of(value) or hasattr(value, "state_dict"):
        return value
    return dict(value) if isinstance(value, Mapping) else list(value)
