"""A stored tree as the plain data that other formats hold. Its tensors stay unread."""

from typing import Any

from relight._base.errors import UnsupportedFormatError
from relight._base.tree import Node, Opaque, PerRank, map_tree, walk
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state import values

DIFFERED = "These differed between ranks, and are rank 0's"
_AS_DATA = "Stored as plain data, without their classes"
_KINDS_THAT_LOSE_THEIR_CLASS = {*values.OF_USER_CLASS, "nested"}


def as_plain_data(tree: Any, source: Source) -> Any:
    """Replaces objects with their state, and values that differ by rank with rank 0's.

    The only nodes left are those that torch can pickle: parameters, and sparse and quantized tensors.
    """

    def change(value: Any) -> Any:
        if isinstance(value, PerRank):
            return value.first
        if not isinstance(value, Node) or value.kind in ("sparse", "quantized"):
            return value
        if value.kind == "parameter":
            is_plain_parameter = value.name == "Parameter" and isinstance(value.state, StoredTensor | Node)
            return value if is_plain_parameter else value.state
        if value.kind in ("nested", "mkldnn"):
            return value.state
        if value.kind == "namedtuple":
            return tuple(value.state.values())
        if value.kind == "ndarray":  # A pickle holds an array's bytes itself, so they have to be read now.
            return values.materialize(source, value)
        return values.build(value, None, source.path)

    try:
        return map_tree(change, tree)
    except TypeError as error:
        if "unhashable" not in str(error):
            raise
        raise UnsupportedFormatError(
            f"{source.path} has a dataclass as a key or in a set, which only relight's own format holds."
        ) from None


def losses(tree: Any, path: str) -> dict[str, list[str]]:
    """Returns the paths at which `as_plain_data` loses something, grouped under the note that tells the user what."""
    found: dict[str, list[str]] = {}
    for where, value in walk(tree, path):
        if isinstance(value, PerRank):
            found.setdefault(DIFFERED, []).append(where)
        elif isinstance(value, Opaque) or (isinstance(value, Node) and value.kind in _KINDS_THAT_LOSE_THEIR_CLASS):
            found.setdefault(_AS_DATA, []).append(f"{where} ({value.name})")
    return found
