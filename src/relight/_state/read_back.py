"""Checks that a component holds what it was given, after code that isn't ours has loaded it.

A `Digests` describes a state dict at one moment, with a digest in place of each tensor. One is taken of what is about
to be loaded, and another of what the component says afterwards.
"""

import collections
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from relight._base.text import shorten
from relight._base.tree import MAX_DEPTH, join
from relight._source.byte_ranges import content_digests
from relight._state import values
from relight._torch import tensors
from relight._torch.sharding import Sharded, as_sharded

# For each path, something that is equal only if the values are. A digest of a tensor or an array is `bytes`.
Digests = dict[str, Any]

_NOT_A_NUMBER = object()


def digests_of(state: Any) -> Digests:
    """Describes the data in `state`, whatever its containers. It leaves out other objects, such as functions."""
    found: Digests = {}
    parts: list[tuple[str, torch.Tensor]] = []
    _visit(state, "", found, parts, 0)
    digests = content_digests([part for _, part in parts]) if parts else []
    for (path, _), digest in zip(parts, digests, strict=True):
        found[path] += digest
    return found


def lost(given: Digests, held: Digests) -> list[str]:
    """The paths of the given values that aren't held."""
    return [path for path, value in given.items() if path not in held or held[path] != value]


def wording(path: str, lost_paths: list[str]) -> str:
    """The note for a component that doesn't hold what was stored."""
    names = shorten([name or "its state" for name in lost_paths], 4)
    return (
        f"{path}: its load_state_dict changed or never took {names}. "
        "Make it take all that state_dict gives, and copy without clearing first"
    )


def dense_parts(tensor: torch.Tensor | Sharded) -> list[torch.Tensor]:
    """The plain tensors that hold this rank's values of a tensor of any kind. One on `meta` has none."""
    sharded = as_sharded(tensor, "")
    if sharded:
        return [view for _, view in sharded.shards if not view.is_meta]
    assert isinstance(tensor, torch.Tensor)
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return []
    if tensors.has_inner(tensor) or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        state = tensors.take_apart(tensor.detach(), "").state
        return [part for _, inner in values.tensors_in(state) for part in dense_parts(inner)]
    return [tensors.as_bits(tensor.detach().as_subclass(torch.Tensor))]


def _visit(value: Any, path: str, found: Digests, parts: list[tuple[str, torch.Tensor]], depth: int) -> None:
    if _is_one_number(value):  # Loading often turns a number into a tensor, or the other way round.
        value = value.item()
    if type(value) in values.SCALARS or isinstance(value, enum.Enum | set | frozenset | bytes | complex):
        found[path] = value if value == value else _NOT_A_NUMBER
    elif isinstance(value, torch.Tensor | Sharded):
        found[path] = b""
        parts += [(path, part) for part in dense_parts(value)]
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            found[path] = _digest_of_array(value)
    elif isinstance(value, list | tuple | collections.deque) and set(map(type, value)) <= values.SCALARS:
        found[path] = [item if item == item else _NOT_A_NUMBER for item in value]
    elif depth < MAX_DEPTH and not hasattr(value, "state_dict"):  # An object with a state of its own is checked apart.
        for key, child in _entries(value).items():
            _visit(child, join(path, key), found, parts, depth + 1)


def _entries(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    return values.fields_of(value) if values.is_dataclass(value) else {}


def _is_one_number(value: Any) -> bool:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        is_ordinary = tensors.is_dense(value) and not value.is_meta and tensors.as_bits(value) is value
        return is_ordinary and value.ndim == 0
    return isinstance(value, np.generic)


def _digest_of_array(array: Any) -> bytes:
    """Hashes an array in row-major order a little at a time, whatever its strides."""
    hasher = xxhash.xxh3_128()
    for chunk in np.nditer(array, ("external_loop", "buffered", "zerosize_ok"), order="C", buffersize=1 << 18):
        hasher.update(np.asarray(chunk).tobytes())
    return hasher.digest()
