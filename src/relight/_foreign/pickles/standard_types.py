"""The short list of Python's and torch's plain types that are built for real.

Each builder checks its arguments' types first, since `bytes(10**12)` or `set(range(10**12))` is a few bytes of pickle.
"""

import argparse
import collections
import datetime
import pathlib
from collections.abc import Callable
from typing import Any

import torch

from relight._foreign.pickles.stand_ins import Builders, Global, Instance

_FACTORIES = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in (list, dict, set, tuple, int, float, bool, str, collections.OrderedDict, collections.Counter)
}


def module_versions(metadata: dict[Any, Any]) -> collections.OrderedDict[str, dict[str, Any]]:
    """The `_metadata` of a state dict, with nothing in it but scalars."""
    return collections.OrderedDict(
        (
            path,
            {key: value for key, value in entry.items() if type(key) is str and isinstance(value, int | float | str)},
        )
        for path, entry in metadata.items()
        if type(path) is str and isinstance(entry, dict)
    )


def _taking(build: Callable[..., Any], *types: type) -> Callable[..., Any]:
    return lambda *args: build(*args) if all(isinstance(arg, types) for arg in args) else NotImplemented


def _encode(text: Any, encoding: Any = None) -> Any:
    return text.encode("latin-1") if type(text) is str and encoding in ("latin1", "latin-1") else NotImplemented


def _bytearray(data: Any = b"", encoding: Any = None) -> Any:
    data = data if encoding is None else _encode(data, encoding)
    return bytearray(data) if type(data) is bytes else NotImplemented


def _defaultdict(factory: Any = None) -> Any:
    return collections.defaultdict(_FACTORIES.get(factory.name) if isinstance(factory, Global) else None)


def _deque(items: Any = (), maxlen: Any = None) -> Any:
    return collections.deque(items, maxlen) if isinstance(items, list | tuple) else NotImplemented


def _size(sizes: Any = ()) -> Any:
    return torch.Size(sizes) if type(sizes) is tuple and all(type(n) is int for n in sizes) else NotImplemented


def _device(*args: Any) -> Any:
    try:
        return torch.device(*args)
    except RuntimeError:  # of a back end that isn't installed
        return NotImplemented


def _reconstruct(kind: Any, base: Any, content: Any) -> Any:
    """How protocols 0 and 1 make an object."""
    if kind.name == "argparse.Namespace":
        return argparse.Namespace()
    if isinstance(content, dict | list):
        return Instance(kind.name).holding(content)
    return Instance(kind.name, () if content is None else (content,))


BUILDERS: Builders = {
    "_codecs.encode": _encode,
    "argparse.Namespace": _taking(argparse.Namespace),
    "builtins.bytearray": _bytearray,
    "builtins.bytes": _taking(bytes),
    "builtins.complex": _taking(complex, int, float),
    "builtins.frozenset": _taking(frozenset, list, tuple),
    "builtins.range": _taking(range, int),
    "builtins.set": _taking(set, list, tuple),
    "collections.Counter": _taking(collections.Counter, dict),
    "collections.OrderedDict": _taking(collections.OrderedDict, list),
    "collections.defaultdict": _defaultdict,
    "collections.deque": _deque,
    "copyreg._reconstructor": _reconstruct,
    "datetime.date": _taking(datetime.date, bytes),
    "datetime.datetime": _taking(datetime.datetime, bytes, datetime.timezone),
    "datetime.timedelta": _taking(datetime.timedelta, int),
    "datetime.timezone": _taking(datetime.timezone, datetime.timedelta, str),
    "pathlib.Path": _taking(pathlib.Path, str),
    "pathlib.PosixPath": _taking(pathlib.Path, str),
    "pathlib.PurePosixPath": _taking(pathlib.PurePosixPath, str),
    "pathlib.PureWindowsPath": _taking(pathlib.PureWindowsPath, str),
    "pathlib.WindowsPath": _taking(lambda *parts: pathlib.Path(pathlib.PureWindowsPath(*parts).as_posix()), str),
    "torch.Size": _size,
    "torch.device": _taking(_device, str, int),
}
