"""Turns torch's pickled tensors into views of storages that haven't been read."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from relight._base.boxes import Box, Shape, row_major
from relight._base.tree import Node
from relight._foreign.limits import checked_shape, max_expansion
from relight._foreign.pickles.stand_ins import Builders, Global, Instance
from relight._source.stored_tensors import DataFile, Piece, StoredTensor
from relight._torch.dtypes import QUANTIZED

_STORAGE_DTYPES = {
    "Untyped": torch.uint8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "QInt8": torch.int8,
    "QInt32": torch.int32,
    "QUInt8": torch.uint8,
    "QUInt4x2": torch.uint8,
    "QUInt2x4": torch.uint8,
}
_SPARSE_LAYOUTS = ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")

# From a storage's key to its file and offset. It is called just before each read of that storage.
Locate = Callable[[str], tuple[DataFile, int]]


@dataclasses.dataclass(eq=False, slots=True)
class Storage:
    key: str
    kind: str  # "Float" for a FloatStorage
    nbytes: int
    itemsize: int
    locate: Locate


class View(StoredTensor):
    __slots__ = ("conjugate", "negative", "start", "storage", "strides")

    def __init__(self, storage: Storage, dtype: torch.dtype, start: int, shape: Shape, strides: Shape | None) -> None:
        self.storage, self.dtype, self.start, self.shape, self.strides = storage, dtype, start, shape, strides
        self.conjugate = self.negative = False

    def boxes(self) -> Sequence[Box]:
        return (Box.whole(self.shape),)

    def pieces(self, box: Box) -> Sequence[Piece]:
        file, offset = self.storage.locate(self.storage.key)
        return (Piece(Box.whole(self.shape), file, offset + self.start, self.strides),)


class Tensors:
    """The storages and tensors of one pickle."""

    def __init__(self, locate: Locate) -> None:
        self.storages: dict[str, Storage] = {}
        self._locate = locate
        self._views: dict[tuple[Any, ...], View] = {}

    def builders(self) -> Builders:
        return {
            "torch._utils._rebuild_tensor": self._view,
            "torch._utils._rebuild_tensor_v2": self._tensor_v2,
            "torch._utils._rebuild_tensor_v3": self._tensor_v3,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_sparse_tensor": _sparse,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
            "torch.nn.parameter.Parameter": _parameter,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_host,
            "torch._tensor._rebuild_from_type_v2": _subclass,
        }

    def persistent(self, identity: Any) -> Any:
        """A storage, as the flat tensor of all its elements."""
        if identity[0] == "module":  # the legacy layout keeps a module's source code beside its class
            return identity[1]
        tag, storage_class, key, _device, count, *legacy = identity
        kind = storage_class.name.rpartition(".")[2].removesuffix("Storage")
        if tag != "storage" or kind not in _STORAGE_DTYPES or type(key) is not str:
            raise ValueError("its pickle refers to something that isn't a storage")
        dtype, shape = _STORAGE_DTYPES[kind], checked_shape((count,))
        nbytes = count * dtype.itemsize
        storage = self.storages.setdefault(key, Storage(key, kind, nbytes, dtype.itemsize, self._locate))
        if storage.nbytes != nbytes:
            raise ValueError("its pickle gives one storage two sizes")
        whole = View(storage, dtype, 0, shape, None)
        if legacy and legacy[0] is not None:
            _, offset, size = legacy[0]
            return self._view(whole, offset, (size,), (1,))
        return whole

    def check_expansion(self) -> None:
        stored = sum(storage.nbytes for storage in self.storages.values())
        if (wanted := sum(view.nbytes for view in self._views.values())) > max_expansion(stored):
            raise ValueError(f"its tensors claim {wanted} bytes, far more than the {stored} that it holds")

    def _view(self, base: Any, offset: Any, size: Any, stride: Any, dtype: Any = None, bits: Any = None) -> View:
        dtype = base.dtype if dtype is None else dtype
        if type(base) is not View or not isinstance(dtype, torch.dtype) or dtype in QUANTIZED:
            raise ValueError("a tensor has no storage or no dtype")
        shape = checked_shape(size)
        if type(offset) is not int or offset < 0:
            raise ValueError("a tensor has an impossible offset")
        start, reach = base.start + offset * dtype.itemsize, 1
        for n, step in zip(shape, stride, strict=True):
            if type(step) is not int or step < 0:
                raise ValueError("a tensor has an impossible stride")
            reach += (n - 1) * step
        strides = None
        if 0 not in shape:
            if start + reach * dtype.itemsize > base.storage.nbytes:
                raise ValueError(f"a tensor of shape {list(shape)} reaches beyond its storage")
            if stride != row_major(shape):
                strides = tuple(step if n > 1 else 0 for n, step in zip(shape, stride, strict=True))
        view = View(base.storage, dtype, start, shape, strides)
        if bits:
            view.conjugate, view.negative = bool(bits.get("conj")), bool(bits.get("neg"))
            if view.negative and not (dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)):
                raise ValueError(f"a {dtype} tensor is marked as negated")
        identity = (base.storage.key, dtype, start, shape, strides, view.conjugate, view.negative)
        return self._views.setdefault(identity, view)

    def _tensor_v2(self, base: Any, offset: Any, size: Any, stride: Any, *rest: Any) -> View:
        return self._view(base, offset, size, stride, None, *rest[2:])  # after requires_grad and the hooks

    def _tensor_v3(self, base: Any, offset: Any, size: Any, stride: Any, *rest: Any) -> Any:
        if isinstance(rest[2], Global):  # a dtype that this torch doesn't have
            return NotImplemented
        return self._view(base, offset, size, stride, *rest[2:])

    def _quantized(self, base: Any, offset: Any, size: Any, stride: Any, quantizer: Any, *rest: Any) -> Any:
        if base.storage.kind not in ("QInt8", "QUInt8", "QInt32"):  # several values to a byte
            return NotImplemented
        _scheme, scales, zero_points, *axis = quantizer
        kinds = (View, View, int) if axis else (float, int)
        if tuple(map(type, quantizer[1:])) != kinds:
            return NotImplemented
        state = {"values": self._view(base, offset, size, stride), "scales": scales, "zero_points": zero_points}
        return Node("quantized", base.storage.kind.lower(), state, {"axis": axis[0] if axis else None})


def is_tensor(value: Any) -> bool:
    return type(value) is View or isinstance(value, StoredTensor | Node)


def _sparse(layout: Any, data: Any) -> Node:
    name = layout.args[0].removeprefix("torch.")
    keys = ("indices", "values") if name == "sparse_coo" else ("compressed", "plain", "values")
    parts, (shape, *coalesced) = data[: len(keys)], data[len(keys) :]
    if name not in _SPARSE_LAYOUTS or not all(type(part) is View for part in parts):
        raise ValueError("a sparse tensor lacks its layout, indices or values")
    info = {"shape": checked_shape(shape), "coalesced": coalesced[:1] == [True]}
    return Node("sparse", name, dict(zip(keys, parts, strict=True)), info)


def _parameter(data: Any = None, requires_grad: Any = True, *rest: Any) -> Any:
    if type(data) is not View:
        return data if isinstance(data, Node | Instance) else NotImplemented
    differentiable = data.dtype.is_floating_point or data.dtype.is_complex
    return Node("parameter", "Parameter", data, {"requires_grad": requires_grad is True and differentiable})


def _from_host(data: Any, dtype: Any, *rest: Any) -> Any:
    """A tensor of a device that has no storages, such as XLA's."""
    return data if type(data) is View and data.dtype is dtype else NotImplemented


def _subclass(data: Any, kind: Any, state: Any) -> Any:
    if not is_tensor(data):  # a wrapper such as DTensor, whose tensors are in its state
        return Instance(kind.name, data.args, state)
    return data if kind.name == "torch.Tensor" else Instance(kind.name, (), state).holding(data)
