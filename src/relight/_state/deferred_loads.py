"""Tells an object that puts off loading from one that ignores a value, by what its `load_state_dict` changed in it.

The state dict of either still shows the old value. But the first has to keep the new one somewhere until it needs it.
"""

import collections
import types
from typing import Any

import torch

from relight._state import values
from relight._state.read_back import Digests
from relight._torch import tensors

# Each number and string that an object holds, and the identity of anything else, by the keys that lead to it.
Attributes = dict[tuple[Any, ...], Any]

_MOST_VALUES = 5000  # An object may hold a whole dataset, so only what is nearest to it is looked at.
_LONGEST_CONTAINER = 200


def attributes_of(live: Any) -> Attributes:
    """Describes what an object holds. The result is empty if its attributes can't be seen."""
    if not type(live).__dictoffset__:
        return {}
    found: Attributes = {}
    seen = set()
    waiting: collections.deque[tuple[tuple[Any, ...], Any]] = collections.deque([((), live)])
    while waiting and len(found) < _MOST_VALUES:
        keys, value = waiting.popleft()
        if type(value) in values.SCALARS:
            found[keys] = repr(value) if value != value else value
            continue
        entries = {} if id(value) in seen else _entries(value)
        seen.add(id(value))
        if not entries:
            found[keys] = (id(value), _sign_of_change(value))
        waiting += [((*keys, key), child) for key, child in entries.items()]
    return found


def still_unexplained(lost: list[str], given: Digests, before: Attributes, after: Attributes) -> list[str]:
    """The lost paths, less those whose values have newly appeared in the object under the same key."""
    appeared = [(str(keys[-1]), value) for keys, value in _changes(before, after).items() if len(keys) > 1]
    return [path for path in lost if (path.rpartition("/")[2], given[path]) not in appeared]


def may_be_waiting(value: Any, taken_count: int, before: Attributes, after: Attributes) -> bool:
    """Whether an object may have kept `value` in any form, given how many entries of its state dict have changed."""
    if len(_changes(before, after)) > taken_count or not after:
        return True
    # It may have been given the same state before. An item of a list is more likely a sample that happens to be equal.
    return any(held == value for keys, held in after.items() if keys and isinstance(keys[-1], str))


def _changes(before: Attributes, after: Attributes) -> Attributes:
    return {keys: value for keys, value in after.items() if keys not in before or before[keys] != value}


def _sign_of_change(value: Any) -> Any:
    """Something cheap that differs once a value has been changed in place, as a counter shared with workers is."""
    if type(value) is torch.Tensor and not value.is_inference():
        return tensors.stamp(value)
    if type(value).__module__ == "ctypes":
        return getattr(value, "value", None)
    return len(value) if type(value) in (list, dict, set, collections.deque) else None


def _entries(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        is_simple = len(value) <= _LONGEST_CONTAINER and all(type(key) in values.SCALARS for key in value)
        return value if is_simple else {}
    if type(value) in (list, tuple, collections.deque):
        return dict(enumerate(value)) if len(value) <= _LONGEST_CONTAINER else {}
    if isinstance(value, type | types.ModuleType) or not type(value).__dictoffset__:
        return {}
    return dict(vars(value))
