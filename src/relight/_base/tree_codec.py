"""Turns Python data into JSON that remembers its types, and back, with no pickle. docs/format.md lists the tags.

None, booleans, strings, modest integers, finite floats and dicts with string keys are themselves. Every other
value is an array that starts with a tag: the tuple `(1, b"a")` becomes `["tuple", 1, ["bytes", "YQ=="]]`.
"""

import argparse
import base64
import collections
import datetime
import math
import pathlib
import struct
import zoneinfo
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NoReturn

import msgspec

from relight._base.errors import UnsupportedValueError
from relight._base.tree import MAX_DEPTH, Node, Opaque

_MAX_EXACT_INT = 2**53  # Many JSON readers keep numbers as doubles, and would round a larger integer.

# The factories that a stored `defaultdict` may have, by name.
_FACTORIES: dict[str, type] = {
    factory.__name__: factory
    for factory in (
        *(list, dict, set, tuple, int, float, str, bool, bytes),
        *(collections.Counter, collections.deque, collections.OrderedDict),
    )
}
_PATHS = {"Path": pathlib.Path, "PurePosixPath": pathlib.PurePosixPath, "PureWindowsPath": pathlib.PureWindowsPath}

# The usual `_metadata` of a module's state dict, such as `{"layer": {"version": 1}}`.
_Versions = dict[str, dict[str, Annotated[int, msgspec.Meta(ge=0, le=_MAX_EXACT_INT)]]] | None

# A function that encodes the values of one type. It takes the encoder, the value, and the value's path.
Encode = Callable[[Any, Any, str], Any]


def refuse(path: str, what: str, advice: str = "") -> NoReturn:
    """Raises the error for a value that can't be stored. `what` completes the sentence "<path> is ..."."""
    advice = advice or "Leave it out, store plain data instead, or call relight.register(cls, encode=, decode=)."
    raise UnsupportedValueError(f"{path} is {what}, which can't be stored. {advice}")


def describe(value: object) -> str:
    """Names a value's type for a message, as in "a function" or "a numpy.ndarray"."""
    cls = type(value)
    if cls.__module__ == "builtins":
        return f"a {cls.__qualname__}"
    return f"a {cls.__module__}.{cls.__qualname__}"


class Encoder:
    """Turns a value into what `msgspec.json.encode` takes.

    A subclass adds the types that need torch or NumPy, by overriding `other`. For a type that is very common, it can
    replace `_by_type` with a larger table. An encoder keeps track of its depth, so it serves one thread, and is of no
    more use once it has raised.

    A state dict has thousands of values, and training waits while they are encoded. So a value costs only one look-up
    and one call, and the loops over containers repeat the body of `encode` in place of calling it.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._by_type: dict[type, Encode] = _ENCODERS

    def encode(self, value: Any, path: str) -> Any:
        """Returns `value` as data for JSON, or raises `UnsupportedValueError`. `path` is its place in the state."""
        return self._by_type.get(type(value), _encode_other)(self, value, path)

    def other(self, value: Any, path: str) -> Any:
        """Encodes a value whose exact type isn't in the table, or refuses it."""
        refuse(path, describe(value))

    def _enter(self, path: str) -> None:
        """Goes one level deeper. The caller lowers `_depth` again, since a context manager would be too slow."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            refuse(path[:200], f"nested more than {MAX_DEPTH} deep, or inside itself", "Break the cycle.")

    def _dict(self, value: dict[Any, Any], path: str) -> Any:
        """Encodes a dict as a JSON object if all its keys are ASCII strings, or else as a tagged array."""
        self._enter(path)
        for key in value:
            if type(key) is not str or not key.isascii():
                pairs = self._pairs(value, path)
                self._depth -= 1
                return ["dict", *pairs]
        find = self._by_type.get
        encoded = {}
        for key, child in value.items():
            encoded[key] = find(type(child), _encode_other)(self, child, f"{path}/{key}")
        self._depth -= 1
        return encoded

    def _pairs(self, value: dict[Any, Any], path: str) -> list[Any]:
        """Returns a dict's encoded keys and values in turn, in one flat list."""
        pairs = []
        for key, child in value.items():
            pairs.append(self.encode(key, f"a key of {path}"))
            pairs.append(self.encode(child, f"{path}/{_key_in_path(key)}"))
        return pairs

    def _items(self, values: Iterable[Any], path: str) -> list[Any]:
        self._enter(path)
        find = self._by_type.get
        items = [
            find(type(child), _encode_other)(self, child, f"{path}/{position}") for position, child in enumerate(values)
        ]
        self._depth -= 1
        return items


def _key_in_path(key: Any) -> str:
    """Spells any key of a dict as valid Unicode."""
    if isinstance(key, int) and key.bit_length() > 64:
        return hex(key)  # `str` refuses an integer with thousands of digits.
    return _with_surrogates(str(key)).decode(errors="replace")


def _with_surrogates(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _is_unicode(text: str) -> bool:
    """Whether a string is free of lone surrogates, which Python allows and JSON doesn't."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _encode_other(encoder: Encoder, value: Any, path: str) -> Any:
    encoder._enter(path)
    encoded = encoder.other(value, path)
    encoder._depth -= 1
    return encoded


def _encode_as_is(encoder: Encoder, value: bool | None, path: str) -> Any:
    return value


def _encode_int(encoder: Encoder, value: int, path: str) -> Any:
    if abs(value) <= _MAX_EXACT_INT:
        return value
    return ["int", hex(value)]


def _encode_float(encoder: Encoder, value: float, path: str) -> Any:
    if math.isfinite(value):
        return value
    return ["float", struct.pack(">d", value).hex()]


def _encode_str(encoder: Encoder, value: str, path: str) -> Any:
    if value.isascii() or _is_unicode(value):
        return value
    return ["str", _base64(_with_surrogates(value))]


def _encode_set(encoder: Encoder, value: set[Any] | frozenset[Any], path: str) -> Any:
    # The items are sorted, so that equal sets give equal bytes on every rank.
    items = sorted(encoder._items(value, path), key=msgspec.json.encode)
    return [type(value).__name__, *items]


def _encode_ordered_dict(encoder: Encoder, value: collections.OrderedDict[Any, Any], path: str) -> Any:
    metadata = getattr(value, "_metadata", None)
    try:
        # The usual `_metadata` is JSON as it is. Checking that is far quicker than encoding it.
        versions = msgspec.convert(metadata, _Versions)
    except msgspec.ValidationError:
        versions = encoder.encode(metadata, f"{path}/_metadata")
    return ["OrderedDict", encoder._dict(value, path), versions]


def _encode_defaultdict(encoder: Encoder, value: collections.defaultdict[Any, Any], path: str) -> Any:
    # Any other factory is code, and is stored as None. A restore takes it from the live dict.
    factory = next((name for name, known in _FACTORIES.items() if known is value.default_factory), None)
    return ["defaultdict", encoder._dict(value, path), factory]


def _encode_range_or_slice(encoder: Encoder, value: range | slice, path: str) -> Any:
    return [type(value).__name__, *encoder._items((value.start, value.stop, value.step), path)]


def _encode_time(encoder: Encoder, value: datetime.datetime | datetime.time, path: str) -> Any:
    """Stores a time zone by its name if it has one, or else as its offset from UTC."""
    if value.tzinfo is None:
        zone = None
    elif isinstance(value.tzinfo, zoneinfo.ZoneInfo) and value.tzinfo.key:
        zone = value.tzinfo.key
    else:
        zone = encoder.encode(value.utcoffset(), path)
    local_time = value.replace(tzinfo=None).isoformat()
    return [type(value).__name__, local_time, value.fold, zone]


def _encode_node(encoder: Encoder, value: Node, path: str) -> Any:
    return ["node", value.kind, value.name, encoder.encode(value.state, path), encoder.encode(value.info, path)]


def _encode_opaque(encoder: Encoder, value: Opaque, path: str) -> Any:
    name = encoder.encode(value.name, path)
    args = encoder.encode(value.args, f"{path}/args")
    state = encoder.encode(value.state, path)
    return ["opaque", name, args, state]


# A value is looked up by its exact type. A subclass may have more state, so it goes to `Encoder.other`.
_ENCODERS: dict[type, Encode] = {
    type(None): _encode_as_is,
    bool: _encode_as_is,
    int: _encode_int,
    float: _encode_float,
    str: _encode_str,
    dict: Encoder._dict,
    list: lambda encoder, value, path: ["list", *encoder._items(value, path)],
    tuple: lambda encoder, value, path: ["tuple", *encoder._items(value, path)],
    set: _encode_set,
    frozenset: _encode_set,
    collections.deque: lambda encoder, value, path: ["deque", value.maxlen, *encoder._items(value, path)],
    collections.OrderedDict: _encode_ordered_dict,
    collections.defaultdict: _encode_defaultdict,
    collections.Counter: lambda encoder, value, path: ["Counter", encoder._dict(value, path)],
    argparse.Namespace: lambda encoder, value, path: ["Namespace", encoder._dict(vars(value), path)],
    bytes: lambda encoder, value, path: ["bytes", _base64(value)],
    bytearray: lambda encoder, value, path: ["bytearray", _base64(value)],
    complex: lambda encoder, value, path: ["complex", *encoder._items((value.real, value.imag), path)],
    range: _encode_range_or_slice,
    slice: _encode_range_or_slice,
    pathlib.PosixPath: lambda encoder, value, path: ["path", "Path", encoder.encode(str(value), path)],
    pathlib.PurePosixPath: lambda encoder, value, path: ["path", "PurePosixPath", encoder.encode(str(value), path)],
    pathlib.PureWindowsPath: lambda encoder, value, path: ["path", "PureWindowsPath", encoder.encode(str(value), path)],
    datetime.datetime: _encode_time,
    datetime.time: _encode_time,
    datetime.date: lambda encoder, value, path: ["date", value.isoformat()],
    datetime.timedelta: lambda encoder, value, path: ["timedelta", value.days, value.seconds, value.microseconds],
    Node: _encode_node,
    Opaque: _encode_opaque,
}

PLAIN_TYPES = frozenset(_ENCODERS)

# `decode` lets each builder fail in its own way on malformed input. A reader catches these, and reports damage.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, OSError, RecursionError, struct.error)
_NESTED = (list, dict)


def decode(data: Any, more: dict[str, Callable[..., Any]], depth: int = 0) -> Any:
    """Rebuilds a value from parsed JSON. Malformed data raises one of `MALFORMED`.

    `more` has a builder for each tag that a subclass of `Encoder` added. Such a builder gets the rest of its array as
    it is, while the builders here get it decoded.
    """
    cls = type(data)
    if cls is not list and cls is not dict:
        return data
    if depth > 3 * MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    depth += 1
    if cls is dict:
        return {key: decode(child, more, depth) for key, child in data.items()}
    tag = data[0]
    build = more.get(tag)
    if build:
        return build(*data[1:])
    # The test of the type spares each number of a shape or a long list a call.
    return _DECODERS[tag](*[decode(child, more, depth) if type(child) in _NESTED else child for child in data[1:]])


def _rebuild_ordered_dict(items: dict[Any, Any], metadata: Any) -> Any:
    value: Any = collections.OrderedDict(items.items())
    if metadata is not None:
        value._metadata = metadata
    return value


def _rebuild_defaultdict(items: dict[Any, Any], factory_name: str | None) -> Any:
    factory = _FACTORIES[factory_name] if factory_name else None
    return collections.defaultdict(factory, items.items())


def _rebuild_namespace(items: dict[str, Any]) -> argparse.Namespace:
    value = argparse.Namespace()
    vars(value).update(items.items())
    return value


# The code that uses a node counts on these types: that of its state by its kind, and that of its info by key.
_NODE_STATES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("module", "optimizer", "dataclass", "namedtuple", "sparse", "quantized", "subclass"), dict),
    "nested": list,
    "npdtype": (str, list, tuple),
}
_NODE_INFO: dict[str, type] = {"shape": tuple, "strides": tuple, "shapes": dict, "buckets": list}


def _rebuild_node(kind: Any, name: Any, state: Any, info: Any) -> Node:
    is_well_formed = (
        isinstance(kind, str)
        and isinstance(name, str)
        and isinstance(info, dict)
        and isinstance(state, _NODE_STATES.get(kind, object))
        and all(isinstance(value, _NODE_INFO.get(key, object)) for key, value in info.items())
        and all(isinstance(shape, tuple | None) for shape in info.get("shapes", {}).values())
    )
    if not is_well_formed:
        raise ValueError("a node is malformed")
    return Node(kind, name, state, info)


def _zone(zone: str | datetime.timedelta | None) -> datetime.tzinfo | None:
    if zone is None:
        return None
    if isinstance(zone, str):
        return zoneinfo.ZoneInfo(zone)
    return datetime.timezone(zone)


_DECODERS: dict[str, Callable[..., Any]] = {
    "str": lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "deque": lambda maxlen, *items: collections.deque(items, maxlen),
    "dict": lambda *pairs: dict(zip(pairs[::2], pairs[1::2], strict=True)),
    "OrderedDict": _rebuild_ordered_dict,
    "defaultdict": _rebuild_defaultdict,
    "Counter": lambda items: collections.Counter(dict(items.items())),
    "Namespace": _rebuild_namespace,
    "bytes": lambda text: base64.b64decode(text),
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "complex": complex,
    "range": range,
    "slice": slice,
    "path": lambda kind, text: _PATHS[kind](text),
    "datetime": lambda text, fold, zone: datetime.datetime.fromisoformat(text).replace(fold=fold, tzinfo=_zone(zone)),
    "time": lambda text, fold, zone: datetime.time.fromisoformat(text).replace(fold=fold, tzinfo=_zone(zone)),
    "date": datetime.date.fromisoformat,
    "timedelta": datetime.timedelta,
    "node": _rebuild_node,
    "opaque": lambda name, args, state: Opaque(str(name), args, state),
}
