"""Recognises a model's or an optimizer's tensors as the ones of the last save, whose JSON can then be used again.

Describing each of thousands of tensors in Python takes several times as long as copying them.
"""

import operator
from typing import Any, NamedTuple

import msgspec
import torch

from relight._torch.tensors import is_dense

_FACTS = operator.attrgetter("shape", "dtype", "requires_grad")


class Table(NamedTuple):
    """A dict of tensors, or a dict of such dicts, that an adapter expects to see again."""

    rows: dict[Any, Any]


class Roster(NamedTuple):
    """A new list of parameters' names, or dict of their shapes, that is likely to equal the last save's."""

    entries: Any


class Outline(NamedTuple):
    tensors: list[torch.Tensor]
    addresses: list[int]
    facts: tuple[Any, ...]  # everything that the table's JSON depends on


def outline(rows: dict[Any, Any]) -> Outline | None:
    """None unless every value is a plain tensor with an address."""
    keys: list[Any] = list(rows)
    tensors = list(rows.values())
    if set(map(type, tensors)) == {dict}:
        keys += map(tuple, tensors)
        tensors = [tensor for row in tensors for tensor in row.values()]
    if set(map(type, tensors)) != {torch.Tensor} or not is_dense(tensors[0]) or tensors[0].device.type == "xla":
        return None
    try:
        addresses, facts = list(map(torch.Tensor.data_ptr, tensors)), list(map(_FACTS, tensors))
    except RuntimeError:  # a sparse or nested one
        return None
    if 0 in addresses:
        return None
    # Whether two tensors at one address are tied depends on how they view it.
    views = len(set(addresses)) < len(addresses) and [(t.stride(), t.is_conj(), t.is_neg()) for t in tensors]
    return Outline(tensors, addresses, (keys, _versions(rows), addresses, facts, views))


def _versions(rows: dict[Any, Any]) -> bytes | object:
    """A copy of `_metadata`, which a hook may change in place. If it isn't JSON, something that equals nothing."""
    try:
        return msgspec.json.encode(getattr(rows, "_metadata", None))
    except (TypeError, ValueError):
        return object()
