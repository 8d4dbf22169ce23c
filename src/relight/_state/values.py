"""Data that is stored as a `Node`: NumPy values, dataclasses, named tuples, enums and registered classes."""

import collections
import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from relight._base import registry
from relight._base.boxes import Box
from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.tree import Node, PerRank, map_tree
from relight._base.tree_codec import MALFORMED, refuse
from relight._source.source import Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._torch import devices, dtypes, tensors

STATEFUL = frozenset({"module", "optimizer", "scheduler", "object", "generator"})
OF_USER_CLASS = frozenset({"dataclass", "namedtuple", "enum", "registered", "subclass"})


def is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_self_describing(cls: type) -> bool:
    """Whether instances can be stored and rebuilt with no help from the user."""
    return (
        dataclasses.is_dataclass(cls)
        or issubclass(cls, enum.Enum)
        or hasattr(cls, "_fields")
        or hasattr(cls, "__tensor_unflatten__")
    )


def fields_of(value: Any) -> dict[str, Any]:
    if is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True))
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}


def kind_of(value: Any) -> str | None:
    """The kind of node that a value of a user's class is stored as."""
    registration = registry.for_class(type(value))
    if registration and registration.encode:
        return "registered"
    if isinstance(value, enum.Enum):
        return "enum"
    return "dataclass" if is_dataclass(value) else "namedtuple" if is_named_tuple(value) else None


def lower(value: Any, path: str) -> Node | None:
    if kind := kind_of(value):
        cls = type(value)
        if (registration := registry.for_class(cls)) and registration.encode:
            state = registration.encode(value)
        else:
            state = value.value if kind == "enum" else fields_of(value)
        return Node(kind, cls.__qualname__, state, {"module": cls.__module__})
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return _lower_array(value, path)
    if isinstance(value, np.dtype):
        return Node("npdtype", "dtype", np.lib.format.dtype_to_descr(value))
    return None


def _lower_array(value: Any, path: str) -> Node:
    array = np.asarray(value)
    if array.dtype.hasobject:
        if array.dtype != object:
            refuse(path, f"a NumPy array of dtype {array.dtype}", "Store a list instead.")
        return Node("ndarray", "ndarray", array.reshape(-1).tolist(), {"dtype": "|O", "shape": array.shape})
    info = {"dtype": np.lib.format.dtype_to_descr(array.dtype), "shape": array.shape}
    if isinstance(value, np.generic):
        return Node("npscalar", type(value).__name__, array.tobytes(), info)
    in_torch = array.dtype.isnative and array.dtype.name in dtypes.BY_NAME
    if not (in_torch and array.flags.writeable and all(s >= 0 and s % array.itemsize == 0 for s in array.strides)):
        array = np.require(array, requirements=["C", "W"])
    data = array.view(array.dtype.name) if in_torch else np.frombuffer(array, np.uint8) if array.nbytes else np.empty(0)
    return Node("ndarray", "ndarray", torch.from_numpy(data), info)


def can_read_into(array: Any, node: Node) -> bool:
    stored = node.info.get("dtype"), node.info.get("shape")
    alike = (np.lib.format.dtype_to_descr(array.dtype), array.shape) == stored
    return bool(alike and array.flags.c_contiguous and array.flags.writeable and not array.dtype.hasobject)


def _build_array(node: Node) -> Any:
    dtype, data = np.lib.format.descr_to_dtype(node.info["dtype"]), node.state
    if dtype == np.dtype(object) and isinstance(data, list):
        return np.fromiter(data, object, len(data)).reshape(node.info["shape"])
    buffer = data if isinstance(data, bytes) else data.cpu().contiguous().numpy().reshape(-1).view(np.uint8)
    if dtype.hasobject:
        raise ValueError("pointers can't be read from bytes")
    array = np.ndarray(node.info["shape"], dtype, buffer)
    return array.reshape(()).copy()[()] if node.kind == "npscalar" else array


def _build_parameter(node: Node) -> torch.Tensor:
    tensor: torch.Tensor = node.state
    if node.name == "Parameter":
        return torch.nn.Parameter(tensor, node.info["requires_grad"])
    return tensor.detach().requires_grad_(node.info["requires_grad"])


_BUILDERS: dict[str, Callable[[Node], Any]] = {
    "ndarray": _build_array,
    "npscalar": _build_array,
    "npdtype": lambda node: np.lib.format.descr_to_dtype(node.state),
    "parameter": _build_parameter,
    "sparse": tensors.build_sparse,
    "quantized": tensors.build_quantized,
    "nested": tensors.build_nested,
    "mkldnn": lambda node: node.state.to_mkldnn(),
    # With no class to rebuild them as:
    "namedtuple": lambda node: collections.namedtuple("Stored", node.state, rename=True)(*node.state.values()),
    "subclass": lambda node: node.state["tensors"],
} | dict.fromkeys(STATEFUL | {"dataclass", "enum", "registered"}, lambda node: node.state)


def build(node: Node, cls: Any, where: str) -> Any:
    """The value for a node whose `state` has been read. `cls` is the user's class, if there is one and it is known."""
    if cls is None:
        if node.kind not in _BUILDERS:
            raise UnsupportedFormatError(f"{where} holds a value of the unknown kind {node.kind!r}. Upgrade relight.")
        try:
            return _BUILDERS[node.kind](node)
        except (*MALFORMED, RuntimeError) as error:
            raise CorruptCheckpointError(f"{where} holds a malformed {node.kind} value ({error}).") from None
    if node.kind == "registered":
        registration = registry.for_class(cls)
        assert registration and registration.decode
        return registration.decode(node.state)
    if node.kind == "subclass":
        return tensors.build_subclass(node, cls)
    if node.kind == "enum":
        return cls(node.state)
    if node.kind == "namedtuple":
        return cls(**node.state)
    # Not through `__init__`, which would run `__post_init__` on values that have been through it.
    value = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name not in node.state and field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
    for name, field in node.state.items():
        object.__setattr__(value, name, field)
    return value


def registered_class(node: Node) -> type | None:
    registration = registry.for_node(node) if node.kind in OF_USER_CLASS else None
    return registration.cls if registration and (node.kind == "registered") == bool(registration.decode) else None


def allocate(stored: StoredTensor, device: torch.device | str, where: str) -> torch.Tensor:
    try:
        return devices.untouched(torch.empty(stored.shape, dtype=stored.dtype, device=device))
    except RuntimeError as error:
        if torch.device(device).type != "cpu":
            raise
        raise UnsupportedFormatError(f"{where} holds {stored}, for which this machine has no memory.") from error


def materialize(source: Source, tree: Any, device: torch.device | str = "cpu") -> Any:
    """A stored tree with its tensors read and its nodes built. What differed between ranks is the first rank's."""
    requests: list[Request] = []

    def prepare(value: Any) -> Any:
        if not isinstance(value, StoredTensor):
            return value
        requests.append(Request(value, Box.whole(value.shape), allocate(value, device, source.path)))
        return requests[-1].target

    def complete(value: Any) -> Any:
        if isinstance(value, Node):
            if value.kind == "generator" and isinstance(value.state, torch.Tensor):
                return value.state.cpu()
            return build(value, registered_class(value), source.path)
        return value.first if isinstance(value, PerRank) else value

    tree = map_tree(prepare, tree)
    if torch.device(device).type != "meta":
        source.fill(requests)
        source.finish()
    requests.clear()
    try:
        return map_tree(complete, tree)
    except TypeError as error:
        if "unhashable" not in str(error):
            raise
        raise UnsupportedFormatError(
            f"{source.path} has a dataclass as a key or in a set. Call relight.register on its class first."
        ) from None
