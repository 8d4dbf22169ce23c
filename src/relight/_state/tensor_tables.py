"""Recognises a model's or an optimizer's tensors as the ones of the last save, whose JSON can then be used again.

Describing each of thousands of tensors in Python takes several times as long as copying them.
"""

import operator
from typing import Any, NamedTuple

import msgspec
import torch

from relight._torch.tensors import is_dense

_DESCRIPTION = operator.attrgetter("shape", "dtype", "requires_grad")


class Table(NamedTuple):
    """Marks a dict of tensors, or a dict of such dicts, that an adapter expects to be alike at every save."""

    rows: dict[Any, Any]


class Roster(NamedTuple):
    """Marks a list of parameters' names, or a dict of their shapes, that is likely to equal the last save's.

    The cache keeps `entries` to compare with, so it has to be an object that nobody changes afterwards.
    """

    entries: list[Any] | dict[Any, Any]


class Signature(NamedTuple):
    """Everything that a table's JSON depends on. It holds no tensor."""

    keys: list[Any]
    versions: object
    addresses: list[int]
    descriptions: list[tuple[torch.Size, torch.dtype, bool]]
    views: list[tuple[tuple[int, ...], bool, bool]] | None  # Only if some tensors share an address.


class Outline(NamedTuple):
    """A table's tensors in order, and the signature by which it is recognised."""

    tensors: list[torch.Tensor]
    signature: Signature


def outline(rows: dict[Any, Any]) -> Outline | None:
    """Outlines a table, or returns None unless every value in it is a plain tensor with an address.

    This runs over every tensor while training waits, so it uses `map`, which loops without running Python code.
    """
    keys: list[Any] = list(rows)
    tensors = list(rows.values())
    is_nested = set(map(type, tensors)) == {dict}
    if is_nested:
        keys += map(tuple, tensors)
        tensors = [tensor for row in tensors for tensor in row.values()]
    if set(map(type, tensors)) != {torch.Tensor}:
        return None
    if not is_dense(tensors[0]) or tensors[0].device.type == "xla":
        return None
    try:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        descriptions = list(map(_DESCRIPTION, tensors))
    except RuntimeError:  # One of them is sparse or nested.
        return None
    if 0 in addresses:
        return None
    views = None
    if len(set(addresses)) < len(addresses):
        # Whether two tensors at one address are tied depends on how they view it.
        views = [(tensor.stride(), tensor.is_conj(), tensor.is_neg()) for tensor in tensors]
    return Outline(tensors, Signature(keys, _versions(rows), addresses, descriptions, views))


def _versions(rows: dict[Any, Any]) -> object:
    """Copies a state dict's `_metadata`, which a hook may change in place. If it isn't JSON, this equals nothing."""
    try:
        return msgspec.json.encode(getattr(rows, "_metadata", None))
    except (TypeError, ValueError):
        return object()
