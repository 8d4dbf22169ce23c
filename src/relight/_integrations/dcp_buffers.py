"""Stores the `io.BytesIO` values of a DCP state dict as data, and makes them again."""

import io
from typing import Any

from relight._base.tree import Node, Opaque, PerRank

_CLASS = "BytesIO"
_MODULE = io.BytesIO.__module__


def as_data(value: Any) -> Any:
    """Replaces each buffer in a value that DCP doesn't look into with a node, which `relight.load` gives as bytes."""
    if isinstance(value, io.BytesIO):
        return Node("registered", _CLASS, value.getvalue(), {"module": _MODULE, "position": value.tell()})
    if type(value) in (list, tuple):
        return type(value)(map(as_data, value))
    if type(value) is dict:
        return {key: as_data(child) for key, child in value.items()}
    return value


def with_buffers(tree: Any) -> Any:
    """Makes a buffer of each node that `as_data` made, and of each that DCP's own writer pickled."""
    if type(tree) in (list, tuple):
        return type(tree)(map(with_buffers, tree))
    if type(tree) is dict:
        return {key: with_buffers(child) for key, child in tree.items()}
    if isinstance(tree, PerRank):
        return PerRank(with_buffers(tree.first))
    match tree:
        case Node(kind="registered", state=bytes(data), info={"position": int(position)}) if tree.name == _CLASS:
            return _buffer(data, position)
        case Opaque(state=(bytes(data), int(position), _)) if tree.name == f"{_MODULE}.{_CLASS}":
            return _buffer(data, position)
    return tree


def _buffer(data: bytes, position: int) -> io.BytesIO:
    buffer = io.BytesIO(data)
    buffer.seek(position)
    return buffer
