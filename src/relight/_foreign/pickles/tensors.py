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

# The dtypes that have a storage class of their own, such as `torch.FloatStorage`. Newer ones use an untyped storage.
STORAGE_KINDS = {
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
_STORAGE_DTYPES = {
    **{kind: dtype for dtype, kind in STORAGE_KINDS.items()},
    "Untyped": torch.uint8,
    "QInt8": torch.int8,
    "QInt32": torch.int32,
    "QUInt8": torch.uint8,
    "QUInt4x2": torch.uint8,
    "QUInt2x4": torch.uint8,
}
_SPARSE_LAYOUTS = ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")

# Returns the file and offset of the storage with a given key. It is called just before each read of that storage.
Locate = Callable[[str], tuple[DataFile, int]]


@dataclasses.dataclass(eq=False, slots=True)
class PickledStorage:
    """A flat run of bytes that a pickle refers to by its key, and that tensors are views of."""

    key: str
    kind: str  # "Float" for a FloatStorage
    nbytes: int
    itemsize: int
    locate: Locate


class View(StoredTensor):
    """A tensor that starts `start` bytes into a storage. Its `strides` count elements, and are None for row-major."""

    __slots__ = ("conjugate", "negative", "start", "storage", "strides")

    def __init__(
        self, storage: PickledStorage, dtype: torch.dtype, start: int, shape: Shape, strides: Shape | None
    ) -> None:
        self.storage = storage
        self.dtype = dtype
        self.start = start
        self.shape = shape
        self.strides = strides
        self.conjugate = False
        self.negative = False

    def boxes(self) -> Sequence[Box]:
        return (Box.whole(self.shape),)

    def pieces(self, box: Box) -> Sequence[Piece]:
        file, offset = self.storage.locate(self.storage.key)
        return (Piece(Box.whole(self.shape), file, offset + self.start, self.strides),)


class TensorBuilder:
    """Makes the tensors of one pickle for an `Unpickler`, and owns the list of their storages.

    Its builders take the arguments of torch's `_rebuild_*` functions. Those come from the file, so any of them may be
    of any type.
    """

    def __init__(self, locate: Locate) -> None:
        self.storages: dict[str, PickledStorage] = {}
        self._locate = locate
        self._views: dict[tuple[Any, ...], View] = {}  # Equal views are one object, which keeps tied weights tied.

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

    def load_persistent(self, identity: Any) -> Any:
        """Turns the pickle's reference to a storage into a flat tensor of all that storage's elements."""
        if identity[0] == "module":  # The legacy format refers to a module's class as ("module", class, file, source).
            return identity[1]
        tag, storage_class, key, _device, count, *legacy = identity
        kind = storage_class.name.rpartition(".")[2].removesuffix("Storage")
        if tag != "storage" or kind not in _STORAGE_DTYPES or type(key) is not str:
            raise ValueError("its pickle refers to something that isn't a storage")
        dtype = _STORAGE_DTYPES[kind]
        shape = checked_shape((count,))
        nbytes = count * dtype.itemsize
        storage = self.storages.setdefault(key, PickledStorage(key, kind, nbytes, dtype.itemsize, self._locate))
        if storage.nbytes != nbytes:
            raise ValueError("its pickle gives one storage two sizes")
        whole = View(storage, dtype, 0, shape, None)
        if legacy and legacy[0] is not None:  # In the legacy format, a storage can be a slice of another.
            _slice_key, offset, size = legacy[0]
            return self._view(whole, offset, (size,), (1,))
        return whole

    def check_expansion(self) -> None:
        """Refuses a pickle whose views repeat elements so often that loading them could exhaust the memory."""
        stored = sum(storage.nbytes for storage in self.storages.values())
        claimed = sum(view.nbytes for view in self._views.values())
        if claimed > max_expansion(stored):
            raise ValueError(f"its tensors claim {claimed} bytes, far more than the {stored} that it holds")

    def _view(self, base: Any, offset: Any, size: Any, stride: Any, dtype: Any = None, flags: Any = None) -> View:
        """Makes a view of `base`, having checked that all its elements lie inside the storage.

        This runs for every tensor, so its checks are inline and its key is a plain tuple.
        """
        if dtype is None:
            dtype = base.dtype
        if type(base) is not View or not isinstance(dtype, torch.dtype) or dtype in QUANTIZED:
            raise ValueError("a tensor has no storage or no dtype")
        shape = checked_shape(size)
        if type(offset) is not int or offset < 0:
            raise ValueError("a tensor has an impossible offset")
        start = base.start + offset * dtype.itemsize

        reach = 1  # the number of elements from the view's first to its last
        for length, step in zip(shape, stride, strict=True):
            if type(step) is not int or step < 0:
                raise ValueError("a tensor has an impossible stride")
            reach += (length - 1) * step
        strides = None
        if 0 not in shape:
            if start + reach * dtype.itemsize > base.storage.nbytes:
                raise ValueError(f"a tensor of shape {list(shape)} reaches beyond its storage")
            if stride != row_major(shape):
                # Nothing has bounded the stride of a dimension of length 1, and it is never used.
                strides = tuple(step if length > 1 else 0 for length, step in zip(shape, stride, strict=True))

        view = View(base.storage, dtype, start, shape, strides)
        if flags:
            view.conjugate = bool(flags.get("conj"))
            view.negative = bool(flags.get("neg"))
            can_be_negated = dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)
            if view.negative and not can_be_negated:
                raise ValueError(f"a {dtype} tensor is marked as negated")
        identity = (base.storage.key, dtype, start, shape, strides, view.conjugate, view.negative)
        return self._views.setdefault(identity, view)

    def _tensor_v2(self, base: Any, offset: Any, size: Any, stride: Any, *rest: Any) -> View:
        """Builds an ordinary tensor. `rest` is requires_grad, the hooks and perhaps the flags."""
        return self._view(base, offset, size, stride, None, *rest[2:])

    def _tensor_v3(self, base: Any, offset: Any, size: Any, stride: Any, *rest: Any) -> Any:
        """Builds a tensor of a newer dtype. `rest` is requires_grad, the hooks, the dtype and perhaps the flags."""
        dtype = rest[2]
        if isinstance(dtype, Global):  # This version of torch doesn't have that dtype.
            return NotImplemented
        return self._view(base, offset, size, stride, dtype, *rest[3:])

    def _quantized(self, base: Any, offset: Any, size: Any, stride: Any, quantizer: Any, *rest: Any) -> Any:
        if base.storage.kind not in ("QInt8", "QUInt8", "QInt32"):  # The other kinds pack several values into a byte.
            return NotImplemented
        _scheme, scales, zero_points, *per_channel = quantizer
        if per_channel:
            axis = per_channel[0]
            expected_types = [View, View, int]
        else:
            axis = None
            expected_types = [float, int]
        if [type(value) for value in quantizer[1:]] != expected_types:
            return NotImplemented
        state = {"values": self._view(base, offset, size, stride), "scales": scales, "zero_points": zero_points}
        return Node("quantized", base.storage.kind.lower(), state, {"axis": axis})


def is_tensor(value: Any) -> bool:
    """Says whether a value from another tool's file is a tensor. Every `Node` in such a file is a kind of tensor."""
    # The usual case comes first, because `isinstance` is slow for an abstract class.
    return type(value) is View or isinstance(value, StoredTensor | Node)


def _sparse(layout: Any, data: Any) -> Node:
    """Builds a sparse tensor. `data` is its dense tensors, its shape and perhaps whether it is coalesced."""
    name = layout.args[0].removeprefix("torch.")
    keys = ("indices", "values") if name == "sparse_coo" else ("compressed", "plain", "values")
    tensors = data[: len(keys)]
    shape, *rest = data[len(keys) :]
    if name not in _SPARSE_LAYOUTS or not all(type(tensor) is View for tensor in tensors):
        raise ValueError("a sparse tensor lacks its layout, indices or values")
    info = {"shape": checked_shape(shape), "coalesced": rest[:1] == [True]}
    return Node("sparse", name, dict(zip(keys, tensors, strict=True)), info)


def _parameter(data: Any = None, requires_grad: Any = True, *rest: Any) -> Any:
    """Builds a parameter. One that isn't a plain dense tensor is read as its data alone."""
    if type(data) is View:
        differentiable = data.dtype.is_floating_point or data.dtype.is_complex
        return Node("parameter", "Parameter", data, {"requires_grad": requires_grad is True and differentiable})
    if isinstance(data, Node | Instance):
        return data
    return NotImplemented


def _from_host(data: Any, dtype: Any, *rest: Any) -> Any:
    """Builds a tensor of a device that has no storages, such as XLA's, which torch saves as a copy on the CPU."""
    if type(data) is View and data.dtype is dtype:
        return data
    return NotImplemented


def _subclass(data: Any, subclass: Any, state: Any) -> Any:
    """Builds a tensor that has a class or attributes of its own."""
    if not is_tensor(data):  # It is a wrapper such as DTensor, whose tensors are in its state.
        return Instance(subclass.name, data.args, state)
    if subclass.name == "torch.Tensor":
        return data
    instance = Instance(subclass.name, (), state)
    instance.hold(data)
    return instance
