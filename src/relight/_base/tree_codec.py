"""Python data as JSON that remembers types, with no pickle. docs/format.md lists the tags.

None, booleans, strings, modest integers, finite floats and dicts with string keys are themselves. Every other
value is an array that starts with a tag.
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

_FACTORIES = {
    factory.__name__: factory
    for factory in (list, dict, set, tuple, int, float, str, bool, bytes, collections.Counter, collections.deque)
} | {"OrderedDict": collections.OrderedDict}
_Versions = dict[str, dict[str, Annotated[int, msgspec.Meta(ge=0, le=2**53)]]] | None
_PATHS = {"Path": pathlib.Path, "PurePosixPath": pathlib.PurePosixPath, "PureWindowsPath": pathlib.PureWindowsPath}


def refuse(path: str, what: str, advice: str = "") -> NoReturn:
    advice = advice or "Leave it out, store plain data instead, or call relight.register(cls, encode=, decode=)."
    raise UnsupportedValueError(f"{path} is {what}, which can't be stored. {advice}")


def describe(value: object) -> str:
    cls = type(value)
    return f"a {cls.__qualname__}" if cls.__module__ == "builtins" else f"a {cls.__module__}.{cls.__qualname__}"


class Encoder:
    """Turns a value into what `msgspec.json.encode` takes. A subclass adds the types that need torch or NumPy."""

    def __init__(self) -> None:
        self._depth = 0
        # A state dict has thousands of values, so each takes one look-up and one call.
        self._by_type: dict[type, Encode] = _ENCODERS

    def encode(self, value: Any, path: str) -> Any:
        return self._by_type.get(type(value), _other)(self, value, path)

    def other(self, value: Any, path: str) -> Any:
        """Encodes a value of any other type, or refuses it."""
        refuse(path, describe(value))

    def _enter(self, path: str) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            refuse(path[:200], f"nested more than {MAX_DEPTH} deep, or inside itself", "Break the cycle.")

    def _dict(self, value: dict[Any, Any], path: str) -> Any:
        self._enter(path)
        find, encoded = self._by_type.get, {}
        for key in value:
            if type(key) is not str or not key.isascii():
                pairs = self._pairs(value, path)
                self._depth -= 1
                return ["dict", *pairs]
        for key, child in value.items():
            encoded[key] = find(type(child), _other)(self, child, f"{path}/{key}")
        self._depth -= 1
        return encoded

    def _pairs(self, value: dict[Any, Any], path: str) -> list[Any]:
        pairs = []
        for key, child in value.items():
            pairs += [self.encode(key, f"a key of {path}"), self.encode(child, f"{path}/{_label(key)}")]
        return pairs

    def _items(self, values: Iterable[Any], path: str) -> list[Any]:
        self._enter(path)
        find = self._by_type.get
        items = [find(type(child), _other)(self, child, f"{path}/{position}") for position, child in enumerate(values)]
        self._depth -= 1
        return items


Encode = Callable[[Any, Any, str], Any]  # of an encoder, a value and its path


def _other(encoder: Encoder, value: Any, path: str) -> Any:
    encoder._enter(path)
    encoded = encoder.other(value, path)
    encoder._depth -= 1
    return encoded


def _label(key: Any) -> str:
    if isinstance(key, int) and key.bit_length() > 64:
        return hex(key)  # str() refuses a huge one
    return _with_surrogates(str(key)).decode(errors="replace")


def _with_surrogates(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _set(encoder: Encoder, value: Any, path: str) -> Any:
    # Sorted, so that equal sets give equal bytes on every rank.
    return [type(value).__name__, *sorted(encoder._items(value, path), key=msgspec.json.encode)]


def _ordered(encoder: Encoder, value: Any, path: str) -> Any:
    metadata = getattr(value, "_metadata", None)
    try:  # the usual `_metadata`, a version for each submodule, is JSON as it is
        versions = msgspec.convert(metadata, _Versions)
    except msgspec.ValidationError:
        versions = encoder.encode(metadata, f"{path}/_metadata")
    return ["OrderedDict", encoder._dict(value, path), versions]


def _defaultdict(encoder: Encoder, value: Any, path: str) -> Any:
    # Any other factory is code. A restore takes it from the live dict.
    factory = next((name for name, known in _FACTORIES.items() if known is value.default_factory), None)
    return ["defaultdict", encoder._dict(value, path), factory]


def _datetime(encoder: Encoder, value: Any, path: str) -> Any:
    zone: Any = value.tzinfo
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
        zone = zone.key
    elif zone is not None:
        zone = encoder.encode(value.utcoffset(), path)
    return [type(value).__name__, value.replace(tzinfo=None).isoformat(), value.fold, zone]


def _node(encoder: Encoder, value: Node, path: str) -> Any:
    return ["node", value.kind, value.name, encoder.encode(value.state, path), encoder.encode(value.info, path)]


_ENCODERS: dict[type, Encode] = {
    type(None): lambda e, v, p: v,
    bool: lambda e, v, p: v,
    int: lambda e, v, p: v if -(2**53) <= v <= 2**53 else ["int", hex(v)],
    float: lambda e, v, p: v if math.isfinite(v) else ["float", struct.pack(">d", v).hex()],
    str: lambda e, v, p: v if v.isascii() or _is_unicode(v) else ["str", _text(_with_surrogates(v))],
    dict: Encoder._dict,
    list: lambda e, v, p: ["list", *e._items(v, p)],
    tuple: lambda e, v, p: ["tuple", *e._items(v, p)],
    set: _set,
    frozenset: _set,
    collections.deque: lambda e, v, p: ["deque", v.maxlen, *e._items(v, p)],
    collections.OrderedDict: _ordered,
    collections.defaultdict: _defaultdict,
    collections.Counter: lambda e, v, p: ["Counter", e._dict(v, p)],
    argparse.Namespace: lambda e, v, p: ["Namespace", e._dict(vars(v), p)],
    bytes: lambda e, v, p: ["bytes", _text(v)],
    bytearray: lambda e, v, p: ["bytearray", _text(v)],
    complex: lambda e, v, p: ["complex", *e._items((v.real, v.imag), p)],
    range: lambda e, v, p: ["range", *e._items((v.start, v.stop, v.step), p)],
    slice: lambda e, v, p: ["slice", *e._items((v.start, v.stop, v.step), p)],
    pathlib.PosixPath: lambda e, v, p: ["path", "Path", e.encode(str(v), p)],
    pathlib.PurePosixPath: lambda e, v, p: ["path", "PurePosixPath", e.encode(str(v), p)],
    pathlib.PureWindowsPath: lambda e, v, p: ["path", "PureWindowsPath", e.encode(str(v), p)],
    datetime.datetime: _datetime,
    datetime.time: _datetime,
    datetime.date: lambda e, v, p: ["date", v.isoformat()],
    datetime.timedelta: lambda e, v, p: ["timedelta", v.days, v.seconds, v.microseconds],
    Node: _node,
    Opaque: lambda e, v, p: ["opaque", e.encode(v.name, p), e.encode(v.args, f"{p}/args"), e.encode(v.state, p)],
}

PLAIN_TYPES = frozenset(_ENCODERS)

# What malformed input can raise in `decode`.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, OSError, RecursionError, struct.error)


def decode(data: Any, more: dict[str, Callable[..., Any]], depth: int = 0) -> Any:
    """The value for parsed JSON. `more` has a builder for each tag that an `Encoder` subclass added."""
    cls = type(data)
    if cls is not list and cls is not dict:
        return data
    if depth > 3 * MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    depth += 1
    if cls is dict:
        return {key: decode(child, more, depth) for key, child in data.items()}
    if build := more.get(data[0]):
        return build(*data[1:])
    return _DECODERS[data[0]](*[decode(child, more, depth) for child in data[1:]])


def _rebuild_ordered(items: dict[Any, Any], metadata: Any) -> Any:
    value: Any = collections.OrderedDict(items.items())
    if metadata is not None:
        value._metadata = metadata
    return value


def _rebuild_namespace(items: dict[str, Any]) -> argparse.Namespace:
    value = argparse.Namespace()
    vars(value).update(items.items())
    return value


# The types that the code which takes a node apart counts on: of its state by kind, and of its info by key.
_NODE_STATES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("module", "optimizer", "dataclass", "namedtuple", "sparse", "quantized", "subclass"), dict),
    "nested": list,
    "npdtype": (str, list, tuple),
}
_NODE_INFO: dict[str, type] = {"shape": tuple, "strides": tuple, "shapes": dict, "buckets": list}


def _rebuild_node(kind: Any, name: Any, state: Any, info: Any) -> Node:
    if not (
        isinstance(kind, str)
        and isinstance(name, str)
        and isinstance(info, dict)
        and isinstance(state, _NODE_STATES.get(kind, object))
        and all(isinstance(value, _NODE_INFO.get(key, object)) for key, value in info.items())
        and all(isinstance(shape, tuple | None) for shape in info.get("shapes", {}).values())
    ):
        raise ValueError("a node is malformed")
    return Node(kind, name, state, info)


def _zone(zone: str | datetime.timedelta | None) -> datetime.tzinfo | None:
    if isinstance(zone, str):
        return zoneinfo.ZoneInfo(zone)
    return None if zone is None else datetime.timezone(zone)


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
    "OrderedDict": _rebuild_ordered,
    "defaultdict": lambda items, name: collections.defaultdict(_FACTORIES[name] if name else None, items.items()),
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
