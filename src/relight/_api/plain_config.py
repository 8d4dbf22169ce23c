"""Turns a run's settings, of any of the usual kinds, into dicts, lists and plain values.

Libraries are recognised by what their objects offer, so that none of them has to be imported.
"""

import argparse
import enum
import functools
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from relight._base import registry
from relight._base.tree import MAX_DEPTH, Node, map_tree
from relight._state import values


def plain(value: Any, depth: int = 0) -> Any:
    """Returns `value` with each record as a dict, and each class or function as its name. Anything else stays."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        try:
            value = omegaconf.OmegaConf.to_container(value, resolve=True)
        except omegaconf.errors.OmegaConfBaseException:
            value = omegaconf.OmegaConf.to_container(value)
    if depth > MAX_DEPTH:
        return value
    value = _opened(value)
    if isinstance(value, Mapping):
        return {plain(key, depth + 1): plain(child, depth + 1) for key, child in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(plain(child, depth + 1) for child in value)
    return value


def without_nodes(stored: Any) -> Any:
    """Returns a stored config in which each object, such as one of a registered class, is replaced by its data."""
    return map_tree(_data_of, stored)


def _data_of(value: Any) -> Any:
    if not isinstance(value, Node):
        return value
    if value.kind == "npscalar":
        return values.build(value, None, "The config").item()
    has_only_a_class = value.kind in values.STATEFUL and value.state == {}
    return value.name if has_only_a_class else value.state


def _opened(value: Any) -> Any:
    """Returns the contents of one object, without looking into them."""
    # This comes first, because from Python 3.14 on a partial counts as a routine, although it has no name.
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": list(value.args), "keywords": value.keywords}
    if isinstance(value, type | np.ufunc) or inspect.isroutine(value):
        return _name_of(value)
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if values.is_dataclass(value) and _is_transformers_config(value):
        # Its fields leave out the model's type, and the settings that it was given besides.
        return value.to_dict() | values.fields_of(value)
    if values.is_dataclass(value) or values.is_named_tuple(value):
        return values.fields_of(value)
    if isinstance(value, enum.Enum):
        return _opened(value.value)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    has_own_way = isinstance(value, Mapping) or registry.for_class(type(value)) or hasattr(type(value), "state_dict")
    return value if has_own_way else _fields_of_record(value)


def _fields_of_record(value: Any) -> Any:
    """Returns the fields of another library's kind of record, and any other value as it is."""
    cls = type(value)
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if hasattr(cls, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in cls.__attrs_attrs__ if hasattr(value, field.name)}
    if hasattr(cls, "model_dump"):
        return value.model_dump(warnings=False)
    if hasattr(cls, "__fields__") and hasattr(cls, "dict"):  # It is a model of pydantic 1.
        return value.dict()
    if cls.__module__.startswith(("pydantic.", "pydantic_core.")):
        # It is a value such as a URL or a secret. A secret's text is only stars.
        return str(value)
    if hasattr(cls, "to_dict"):
        return value.to_dict()
    return value


def _is_transformers_config(value: Any) -> bool:
    return hasattr(type(value), "model_type") and hasattr(type(value), "to_diff_dict")


def _name_of(code: Any) -> str:
    # The qualified name of a function that is written in C may be that of a private class.
    name = code.__name__ if inspect.isbuiltin(code) else getattr(code, "__qualname__", code.__name__)
    module = getattr(code, "__module__", None)
    # A process that imports the script again calls it `__mp_main__`, which must not look like another config.
    if module in (None, "builtins", "__main__", "__mp_main__"):
        return str(name)
    return f"{module}.{name}"
