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

# The factories that a defaultdict may keep, by their full names.
_FACTORIES = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in (list, dict, set, tuple, int, float, bool, str, collections.OrderedDict, collections.Counter)
}


def module_versions(metadata: dict[Any, Any]) -> collections.OrderedDict[str, dict[str, Any]]:
    """Returns a copy of a state dict's `_metadata` that keeps only the scalars of each module."""
    # Calling the subscripted class would leave it as an attribute, which an export would then pickle.
    versions: collections.OrderedDict[str, dict[str, Any]] = collections.OrderedDict()
    for path, entry in metadata.items():
        if type(path) is str and isinstance(entry, dict):
            versions[path] = {
                key: value for key, value in entry.items() if type(key) is str and isinstance(value, int | float | str)
            }
    return versions


def _taking(build: Callable[..., Any], *types: type) -> Callable[..., Any]:
    """Makes a builder that calls `build` only if each argument is of one of `types`. With no types, it takes none."""

    def builder(*args: Any) -> Any:
        for arg in args:
            if not isinstance(arg, types):
                return NotImplemented
        return build(*args)

    return builder


def _encode(text: Any, encoding: Any = None) -> Any:
    """Builds bytes, which protocols before 3 write as Latin-1 text."""
    if type(text) is str and encoding in ("latin1", "latin-1"):
        return text.encode("latin-1")
    return NotImplemented


def _bytearray(data: Any = b"", encoding: Any = None) -> Any:
    if encoding is not None:
        data = _encode(data, encoding)
    if type(data) is bytes:
        return bytearray(data)
    return NotImplemented


def _defaultdict(factory: Any = None) -> Any:
    """Builds a defaultdict, which keeps its factory only if that is one of the plain types."""
    if isinstance(factory, Global):
        return collections.defaultdict(_FACTORIES.get(factory.name))
    return collections.defaultdict()


def _deque(items: Any = (), maxlen: Any = None) -> Any:
    if isinstance(items, list | tuple):
        return collections.deque(items, maxlen)
    return NotImplemented


def _torch_size(sizes: Any = ()) -> Any:
    if type(sizes) is tuple and all(type(size) is int for size in sizes):
        return torch.Size(sizes)
    return NotImplemented


def _device(*args: Any) -> Any:
    try:
        return torch.device(*args)
    except RuntimeError:  # Its back end isn't installed.
        return NotImplemented


def _windows_path(*names: str) -> pathlib.Path:
    """Builds a path of this system, since a `WindowsPath` can only be made on Windows."""
    return pathlib.Path(pathlib.PureWindowsPath(*names).as_posix())


def _reconstruct(object_class: Any, base: Any, content: Any) -> Any:
    """Builds an object of protocol 0 or 1. `content` is its value as the built-in type `base` that it extends."""
    if object_class.name == "argparse.Namespace":
        return argparse.Namespace()
    if content is None:
        return Instance(object_class.name)
    if isinstance(content, dict | list):
        instance = Instance(object_class.name)
        instance.hold(content)
        return instance
    return Instance(object_class.name, (content,))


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
    "pathlib.WindowsPath": _taking(_windows_path, str),
    "torch.Size": _torch_size,
    "torch.device": _taking(_device, str, int),
}
