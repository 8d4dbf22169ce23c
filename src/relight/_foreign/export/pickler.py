"""Writes the pickles that torch reads, for tensors that aren't in memory and classes that aren't imported."""

import collections
import dataclasses
import functools
import io
import pickle
from typing import Any

import torch

from relight._base.boxes import Box, Shape, row_major
from relight._base.tree import Node, Opaque, walk
from relight._source.stored_tensors import StoredTensor

_STORAGES = {
    torch.float64: "Double",
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Long",
    torch.int32: "Int",
    torch.int16: "Short",
    torch.int8: "Char",
    torch.uint8: "Byte",
    torch.bool: "Bool",
    torch.complex128: "ComplexDouble",
    torch.complex64: "ComplexFloat",
}
_QUANTIZED_STORAGES = {"qint8": "QInt8", "quint8": "QUInt8", "qint32": "QInt32"}
_WEIGHTS_ONLY = {
    type(None), bool, int, float, complex, str, bytes, bytearray, tuple, list, set, dict, collections.OrderedDict,
    collections.Counter, torch.Size, torch.dtype, torch.device, Node,
}  # fmt: skip


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """What the reader gets by calling the global `name`."""

    name: str
    args: tuple[Any, ...] = ()


@dataclasses.dataclass(eq=False, slots=True)
class NewInstance:
    """An object of the class `name`, made without its `__init__`."""

    name: str
    state: Any


@dataclasses.dataclass(eq=False, slots=True)
class _Global:
    name: str


@dataclasses.dataclass(eq=False, slots=True)
class _Storage:
    tensor: StoredTensor
    kind: str | None  # None for an untyped one


def dumps(value: Any) -> tuple[bytes, list[StoredTensor]]:
    """The pickle, and the tensors whose positions are its storage keys."""
    if isinstance(value, StoredTensor):  # DCP has a pickle for each tensor, and a model has few distinct shapes
        return _lone_tensor(value.dtype, tuple(value.shape)), [value]
    return _dumps(value)


@functools.lru_cache(256)
def _lone_tensor(dtype: torch.dtype, shape: Shape) -> bytes:
    return _dumps(_Outline(dtype, shape))[0]


class _Outline(StoredTensor):
    def __init__(self, dtype: torch.dtype, shape: Shape) -> None:
        self.dtype, self.shape = dtype, shape

    def boxes(self) -> tuple[()]:
        return ()

    def pieces(self, box: Box) -> tuple[()]:
        return ()


def _dumps(value: Any) -> tuple[bytes, list[StoredTensor]]:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(value)
    return stream.getvalue(), list(pickler.keys)


def beyond_weights_only(tree: Any, path: str, allowed: tuple[type, ...] = ()) -> list[str]:
    """The paths of the values that `torch.load(weights_only=True)` refuses."""

    def is_refused(value: Any) -> bool:
        return not (type(value) in _WEIGHTS_ONLY or isinstance(value, (StoredTensor, Opaque, *allowed)))

    return [
        where
        for where, value in walk(tree, path)
        if is_refused(value) or (isinstance(value, dict | set) and any(map(is_refused, value)))
    ]


class _Pickler(pickle._Pickler):
    """Only the Python pickler can be made to name a global without importing it."""

    memo: dict[int, Any]
    write: Any

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=2)  # the only one that `weights_only` reads
        self.keys: dict[StoredTensor, str] = {}
        self._globals: dict[str, _Global] = {}

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if id(obj) in self.memo or not isinstance(obj, _SPECIAL):
            super().save(obj)  # type: ignore[misc]
        else:
            self._save_special(obj)

    def _save_special(self, value: Any) -> None:
        if isinstance(value, _Global):
            module, _, name = value.name.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        elif isinstance(value, _Storage):
            tensor, key = value.tensor, self.keys.setdefault(value.tensor, str(len(self.keys)))
            name = f"torch.{value.kind}Storage" if value.kind else "torch.storage.UntypedStorage"
            count = tensor.nbytes // tensor.dtype.itemsize if value.kind else tensor.nbytes
            self.save(("storage", self._global(name), key, "cpu", count))
            self.write(pickle.BINPERSID)
        elif isinstance(value, NewInstance):
            self.save(self._global(value.name))
            self.write(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
            self.save(value.state)
            self.write(pickle.BUILD)
        elif isinstance(value, Opaque):
            self.save(_as_data(value))
        else:
            call = _as_call(value)
            self.save(self._global(call.name))
            self.save(call.args)
            self.write(pickle.REDUCE)
        self.memoize(value)  # type: ignore[attr-defined]

    def _global(self, name: str) -> _Global:
        return self._globals.get(name) or self._globals.setdefault(name, _Global(name))


_SPECIAL = (Call, NewInstance, _Global, _Storage, StoredTensor, Node, Opaque, bytes)
_NO_HOOKS = Call("collections.OrderedDict")


def _as_data(value: Opaque) -> Any:
    """Never the call that it was read from: a conversion must not turn inert data back into code."""
    if value.state is None and all(isinstance(arg, str | int | float) for arg in value.args):
        return f"{value.name}({', '.join(map(repr, value.args))})" if value.args else value.name
    return {"class": value.name, "args": value.args, "state": value.state}


def _as_call(value: Call | bytes | StoredTensor | Node) -> Call:
    if isinstance(value, Call):
        return value
    if isinstance(value, bytes):  # pickle spells the empty one in a way that `weights_only` refuses
        return Call("_codecs.encode", (value.decode("latin1"), "latin1"))
    if isinstance(value, StoredTensor):
        kind = _STORAGES.get(value.dtype)
        args = (*_view(value, kind), False, _NO_HOOKS)
        if kind:
            return Call("torch._utils._rebuild_tensor_v2", args)
        return Call("torch._utils._rebuild_tensor_v3", (*args, value.dtype))
    state, info = value.state, value.info
    if value.kind == "parameter":
        return Call("torch._utils._rebuild_parameter", (state, info["requires_grad"], _NO_HOOKS))
    if value.kind == "sparse":
        shape = torch.Size(info["shape"])
        data: tuple[Any, ...]
        if value.name == "sparse_coo":
            data = (state["indices"], state["values"], shape, bool(info.get("coalesced")))
        else:
            data = (state["compressed"], state["plain"], state["values"], shape)
        return Call("torch._utils._rebuild_sparse_tensor", (layout_named(value.name), data))
    axis = () if info["axis"] is None else (info["axis"],)
    scheme = _Global("torch.per_channel_affine" if axis else "torch.per_tensor_affine")
    quantizer = (scheme, state["scales"], state["zero_points"], *axis)
    view = _view(state["values"], _QUANTIZED_STORAGES[value.name])
    return Call("torch._utils._rebuild_qtensor", (*view, quantizer, False, _NO_HOOKS))


def layout_named(name: str) -> Call:
    return Call("torch.serialization._get_layout", (f"torch.{name}",))


def _view(tensor: StoredTensor, kind: str | None) -> tuple[Any, ...]:
    return _Storage(tensor, kind), 0, tuple(tensor.shape), row_major(tensor.shape)
