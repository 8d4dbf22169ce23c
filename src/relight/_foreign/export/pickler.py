"""Writes the pickles that torch reads, for tensors that aren't in memory and classes that aren't imported."""

import collections
import dataclasses
import functools
import io
import pickle
from typing import Any, NamedTuple

import torch

from relight._base.boxes import Box, Shape, row_major
from relight._base.tree import Node, Opaque, walk
from relight._foreign.pickles.tensors import STORAGE_KINDS
from relight._source.stored_tensors import StoredTensor

_QUANTIZED_STORAGES = {"qint8": "QInt8", "quint8": "QUInt8", "qint32": "QInt32"}
# The types that `torch.load(weights_only=True)` accepts. A node is written as a kind of tensor, which it accepts too.
_WEIGHTS_ONLY = {
    type(None), bool, int, float, complex, str, bytes, bytearray, tuple, list, set, dict, collections.OrderedDict,
    collections.Counter, torch.Size, torch.dtype, torch.device, Node,
}  # fmt: skip


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """Stands for the object that the reader gets by calling the global `name` with `args`."""

    name: str
    args: tuple[Any, ...] = ()


@dataclasses.dataclass(eq=False, slots=True)
class NewInstance:
    """Stands for an object of the class `name`, which the reader makes without `__init__` and then gives `state`."""

    name: str
    state: Any


@dataclasses.dataclass(eq=False, slots=True)
class _ImportedName:
    """Stands for a class, a function or a constant, which the reader imports by its dotted name."""

    name: str


@dataclasses.dataclass(eq=False, slots=True)
class _Storage:
    """Stands for a tensor's bytes, which lie outside the pickle in a record of their own."""

    tensor: StoredTensor
    kind: str | None  # None for an untyped one


class Pickled(NamedTuple):
    """A pickle, and the tensors that it refers to. The storage key of a tensor is its position in the list."""

    data: bytes
    tensors: list[StoredTensor]


def dumps(value: Any) -> Pickled:
    # DCP has a pickle for each tensor, and a model has few distinct shapes, so those pickles are cached.
    if isinstance(value, StoredTensor):
        return Pickled(_lone_tensor(value.dtype, tuple(value.shape)), [value])
    return _dumps(value)


@functools.lru_cache(256)
def _lone_tensor(dtype: torch.dtype, shape: Shape) -> bytes:
    return _dumps(_TensorStandIn(dtype, shape)).data


class _TensorStandIn(StoredTensor):
    """A tensor with a dtype and a shape but no data, which is all that its pickle depends on."""

    def __init__(self, dtype: torch.dtype, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape

    def boxes(self) -> tuple[()]:
        return ()

    def pieces(self, box: Box) -> tuple[()]:
        return ()


def _dumps(value: Any) -> Pickled:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(value)
    return Pickled(stream.getvalue(), list(pickler.keys))


def beyond_weights_only(tree: Any, path: str, allowed: tuple[type, ...] = ()) -> list[str]:
    """Returns the paths of the values that `torch.load(weights_only=True)` refuses, apart from the `allowed` types."""
    accepted = (StoredTensor, Opaque, *allowed)

    def is_refused(value: Any) -> bool:
        return not (type(value) in _WEIGHTS_ONLY or isinstance(value, accepted))

    def has_refused_key(value: Any) -> bool:
        return isinstance(value, dict | set) and any(map(is_refused, value))

    return [where for where, value in walk(tree, path) if is_refused(value) or has_refused_key(value)]


class _Pickler(pickle._Pickler):
    """Pickles stored tensors and the stand-ins above as torch would pickle the real things.

    It builds on the pickler that is written in Python, since only that can name a global without importing it.
    """

    memo: dict[int, Any]
    write: Any

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=2)  # the only one that `weights_only` reads
        self.keys: dict[StoredTensor, str] = {}  # the storage key of each tensor met so far
        self._globals: dict[str, _ImportedName] = {}

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if id(obj) in self.memo or not isinstance(obj, _SPECIAL):
            super().save(obj)  # type: ignore[misc]
        else:
            self._save_special(obj)

    def _save_special(self, value: Any) -> None:
        if isinstance(value, _ImportedName):
            module, _, name = value.name.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        elif isinstance(value, _Storage):
            self.save(self._storage_id(value))
            self.write(pickle.BINPERSID)
        elif isinstance(value, NewInstance):
            self.save(self._global(value.name))
            self.write(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
            self.save(value.state)
            self.write(pickle.BUILD)
        elif isinstance(value, Opaque):
            self.save(_as_description(value))
        else:
            call = _as_call(value)
            self.save(self._global(call.name))
            self.save(call.args)
            self.write(pickle.REDUCE)
        self.memoize(value)  # type: ignore[attr-defined]

    def _storage_id(self, storage: _Storage) -> tuple[object, ...]:
        """Returns the persistent id by which `torch.load` finds a storage's record."""
        tensor = storage.tensor
        key = self.keys.setdefault(tensor, str(len(self.keys)))
        if storage.kind:
            name = f"torch.{storage.kind}Storage"
            count = tensor.nbytes // tensor.dtype.itemsize
        else:
            name = "torch.storage.UntypedStorage"
            count = tensor.nbytes
        return "storage", self._global(name), key, "cpu", count

    def _global(self, name: str) -> _ImportedName:
        """Returns the same object for a name each time, so that the pickle spells the name only once."""
        if name not in self._globals:
            self._globals[name] = _ImportedName(name)
        return self._globals[name]


_SPECIAL = (Call, NewInstance, _ImportedName, _Storage, StoredTensor, Node, Opaque, bytes)
_NO_HOOKS = Call("collections.OrderedDict")


def _as_description(value: Opaque) -> str | dict[str, Any]:
    """Describes an object of an unknown class as text or as a dict.

    It is never written as the call that it was read from: a conversion must not turn inert data back into code.
    """
    is_simple = value.state is None and all(isinstance(arg, str | int | float) for arg in value.args)
    if not is_simple:
        return {"class": value.name, "args": value.args, "state": value.state}
    if not value.args:
        return value.name
    return f"{value.name}({', '.join(map(repr, value.args))})"


def _as_call(value: Call | bytes | StoredTensor | Node) -> Call:
    """Returns the call by which `torch.load` rebuilds `value`."""
    if isinstance(value, Call):
        return value
    if isinstance(value, bytes):  # Pickle itself spells empty bytes in a way that `weights_only` refuses.
        return Call("_codecs.encode", (value.decode("latin1"), "latin1"))
    if isinstance(value, StoredTensor):
        return _dense_call(value)
    if value.kind == "parameter":
        return Call("torch._utils._rebuild_parameter", (value.state, value.info["requires_grad"], _NO_HOOKS))
    if value.kind == "sparse":
        return _sparse_call(value)
    return _quantized_call(value)


def _dense_call(tensor: StoredTensor) -> Call:
    kind = STORAGE_KINDS.get(tensor.dtype)
    requires_grad = False
    args = (*_view_arguments(tensor, kind), requires_grad, _NO_HOOKS)
    if kind:
        return Call("torch._utils._rebuild_tensor_v2", args)
    return Call("torch._utils._rebuild_tensor_v3", (*args, tensor.dtype))


def _sparse_call(node: Node) -> Call:
    state = node.state
    shape = torch.Size(node.info["shape"])
    if node.name == "sparse_coo":
        data = (state["indices"], state["values"], shape, bool(node.info.get("coalesced")))
        return Call("torch._utils._rebuild_sparse_tensor", (layout_named(node.name), data))
    compressed = (state["compressed"], state["plain"], state["values"], shape)
    return Call("torch._utils._rebuild_sparse_tensor", (layout_named(node.name), compressed))


def _quantized_call(node: Node) -> Call:
    state = node.state
    quantizer: tuple[object, ...]
    if node.info["axis"] is None:
        quantizer = (_ImportedName("torch.per_tensor_affine"), state["scales"], state["zero_points"])
    else:
        quantizer = (
            _ImportedName("torch.per_channel_affine"),
            state["scales"],
            state["zero_points"],
            node.info["axis"],
        )
    view = _view_arguments(state["values"], _QUANTIZED_STORAGES[node.name])
    requires_grad = False
    return Call("torch._utils._rebuild_qtensor", (*view, quantizer, requires_grad, _NO_HOOKS))


def layout_named(name: str) -> Call:
    """Returns a stand-in for a `torch.layout`, such as "strided"."""
    return Call("torch.serialization._get_layout", (f"torch.{name}",))


def _view_arguments(tensor: StoredTensor, kind: str | None) -> tuple[object, ...]:
    """Returns the storage, offset, size and stride with which torch's functions for rebuilding a tensor begin."""
    return _Storage(tensor, kind), 0, tuple(tensor.shape), row_major(tensor.shape)
