"""Converts between values and the `Node`s that they are stored as.

That covers NumPy values, dataclasses, named tuples, enums and registered classes. `lower` makes the node for a value,
and `build` makes the value again.
"""

import collections
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from relight._base import registry
from relight._base.boxes import Box, Shape
from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.tree import MAX_DEPTH, Node, Opaque, PerRank, children, join, map_tree
from relight._base.tree_codec import MALFORMED, refuse
from relight._source.source import Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._torch import devices, dtypes, tensors

# The kinds of node that an adapter makes, and that only a live object can take back.
STATEFUL = frozenset({"module", "optimizer", "scheduler", "object", "generator"})
# The kinds of node that need one of the user's classes to be rebuilt.
OF_USER_CLASS = frozenset({"dataclass", "namedtuple", "enum", "registered", "subclass", "instance"})
# The types that hold nothing else, so that a walk needn't look into them.
SCALARS = frozenset({int, float, str, bool, type(None)})


def is_dataclass(value: Any) -> bool:
    """Whether `value` is an instance of a dataclass, and not the class itself."""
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


def is_of_kind(cls: type, node: Node) -> bool:
    """Whether instances of `cls` are stored as the kind of node that this is. A name may pass to another kind."""
    if node.kind == "subclass":
        return hasattr(cls, "__tensor_unflatten__")
    if issubclass(cls, enum.Enum):
        return node.kind == "enum"
    if dataclasses.is_dataclass(cls):
        return node.kind == "dataclass"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return node.kind == "namedtuple"
    return node.kind == "instance"


def tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields the tensors in a live value or a stored tree. A tensor has the same path in both."""
    if isinstance(value, torch.Tensor | StoredTensor):
        yield path, value
    elif depth < MAX_DEPTH:
        is_record = is_dataclass(value) or is_named_tuple(value)
        is_own_class = isinstance(value, Node | PerRank)
        for key, child in fields_of(value).items() if is_record and not is_own_class else children(value):
            if type(child) not in SCALARS and child is not value:
                yield from tensors_in(child, join(path, key), depth + 1)


def field_names(cls: Any) -> list[str]:
    """The names of the fields of a dataclass or a class of named tuples."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls._fields)


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of a named tuple or a dataclass instance by name, less any that have never been set."""
    if is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if hasattr(value, field.name)}


def kind_of(value: Any) -> str | None:
    """The kind of node that a value of a user's class is stored as, or None for any other value."""
    registration = registry.for_class(type(value))
    if registration and registration.encode:
        return "registered"
    if isinstance(value, enum.Enum):
        return "enum"
    if is_dataclass(value):
        return "dataclass"
    if is_named_tuple(value):
        return "namedtuple"
    return None


def lower(value: Any, path: str) -> Node | None:
    """The node that `value` is stored as, or None if it is of no kind that this module knows."""
    kind = kind_of(value)
    if kind:
        cls = type(value)
        return Node(kind, cls.__qualname__, _state_of(value, kind), {"module": cls.__module__})
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return _lower_array(value, path)
    if isinstance(value, np.dtype):
        return Node("npdtype", "dtype", np.lib.format.dtype_to_descr(value))
    return None


def pickled_member(stored: Opaque, live: Any) -> Node | None:
    """The node for a pickled member of the enum that `live` is a member of, or None if `stored` is anything else."""
    if not isinstance(live, enum.Enum):
        return None
    cls = type(live)
    match stored.args:
        case (value,) if stored.name.endswith(f".{cls.__qualname__}"):
            return Node("enum", cls.__qualname__, value, {"module": cls.__module__})
        # Some versions of Python pickle a member by its name.
        case (Opaque(name=class_name), str(name)) if stored.name == "builtins.getattr" and name in cls.__members__:
            if class_name.endswith(f".{cls.__qualname__}"):
                return lower(cls[name], "")
    return None


def _state_of(value: Any, kind: str) -> Any:
    registration = registry.for_class(type(value))
    if registration and registration.encode:
        return registration.encode(value)
    if kind == "enum":
        return value.value
    return fields_of(value)


def _lower_array(value: Any, path: str) -> Node:
    array = np.asarray(value)
    if array.dtype.hasobject:
        if array.dtype != object:
            refuse(path, f"a NumPy array of dtype {array.dtype}", "Store a list instead.")
        return Node("ndarray", "ndarray", array.reshape(-1).tolist(), {"dtype": "|O", "shape": array.shape})
    info = {"dtype": np.lib.format.dtype_to_descr(array.dtype), "shape": array.shape}
    if isinstance(value, np.generic):
        return Node("npscalar", type(value).__name__, array.tobytes(), info)
    return Node("ndarray", "ndarray", _array_as_tensor(array), info)


def _array_as_tensor(array: Any) -> torch.Tensor:
    """A tensor over the array's own memory if torch can view it, or else over a copy.

    An array of a dtype that torch lacks becomes a tensor of its bytes.
    """
    if not _torch_can_view(array):
        array = np.require(array, requirements=["C", "W"])
    if _torch_has_dtype(array):
        return torch.from_numpy(array.view(array.dtype.name))
    if array.nbytes == 0:
        return torch.from_numpy(np.empty(0))
    return torch.from_numpy(np.frombuffer(array, np.uint8))


def _torch_has_dtype(array: Any) -> bool:
    return bool(array.dtype.isnative and array.dtype.name in dtypes.BY_NAME)


def _torch_can_view(array: Any) -> bool:
    if not _torch_has_dtype(array) or not array.flags.writeable:
        return False
    return all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)


def can_read_into(array: Any, node: Node) -> bool:
    """Whether a stored array can be read straight into the memory of a live one."""
    has_same_dtype = np.lib.format.dtype_to_descr(array.dtype) == node.info.get("dtype")
    has_same_shape = array.shape == node.info.get("shape")
    is_plain_memory = array.flags.c_contiguous and array.flags.writeable and not array.dtype.hasobject
    return bool(has_same_dtype and has_same_shape and (is_plain_memory or _torch_can_view(array)))


def _build_array(node: Node) -> Any:
    dtype = np.lib.format.descr_to_dtype(node.info["dtype"])
    data = node.state
    if dtype == np.dtype(object) and isinstance(data, list):
        return np.fromiter(data, object, len(data)).reshape(node.info["shape"])
    if not isinstance(data, bytes):
        data = data.cpu().contiguous().numpy().reshape(-1).view(np.uint8)
    if dtype.hasobject:
        raise ValueError("pointers can't be read from bytes")
    array = np.ndarray(node.info["shape"], dtype, data)
    if node.kind == "npscalar":
        return array.reshape(()).copy()[()]
    return array


def _build_parameter(node: Node) -> torch.Tensor:
    tensor: torch.Tensor = node.state
    if node.name == "Parameter":
        return torch.nn.Parameter(tensor, node.info["requires_grad"])
    return tensor.detach().requires_grad_(node.info["requires_grad"])


# How to build each kind of node without a class of the user's.
_BUILDERS: dict[str, Callable[[Node], Any]] = {
    "ndarray": _build_array,
    "npscalar": _build_array,
    "npdtype": lambda node: np.lib.format.descr_to_dtype(node.state),
    "parameter": _build_parameter,
    "sparse": tensors.build_sparse,
    "quantized": tensors.build_quantized,
    "nested": tensors.build_nested,
    "mkldnn": lambda node: node.state.to_mkldnn(),
    # The rest come back as plain data.
    "namedtuple": lambda node: collections.namedtuple("Stored", node.state, rename=True)(*node.state.values()),
    "subclass": lambda node: node.state["tensors"],
} | dict.fromkeys(STATEFUL | {"dataclass", "enum", "registered", "instance"}, lambda node: node.state)


def build(node: Node, cls: Any, where: str) -> Any:
    """Builds the value for a node whose `state` has been read.

    `cls` is the user's class, if the node has one and it is known. `where` names the checkpoint in an error.
    """
    if cls is None:
        return _build_without_class(node, where)
    registration = registry.for_class(cls)
    if registration and registration.decode and node.kind in ("registered", "instance"):
        return registration.decode(node.state)
    if node.kind == "instance":
        instance = object.__new__(cls)
        vars(instance).update(node.state)
        return instance
    if node.kind == "subclass":
        return tensors.build_subclass(node, cls)
    if node.kind == "enum":
        return cls(node.state)
    if node.kind == "namedtuple":
        return cls(**node.state)
    return _build_dataclass(cls, node.state)


def _build_without_class(node: Node, where: str) -> Any:
    if node.kind not in _BUILDERS:
        raise UnsupportedFormatError(f"{where} holds a value of the unknown kind {node.kind!r}. Upgrade relight.")
    try:
        return _BUILDERS[node.kind](node)
    except (*MALFORMED, RuntimeError) as error:
        raise CorruptCheckpointError(f"{where} holds a malformed {node.kind} value ({error}).") from None


def _build_dataclass(cls: Any, fields: dict[str, Any]) -> Any:
    # `__init__` is bypassed, since it would run `__post_init__` on values that have been through it already.
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name not in fields and field.default_factory is not dataclasses.MISSING:
            object.__setattr__(instance, field.name, field.default_factory())
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def registered_class(node: Node) -> type | None:
    """The class that the user has registered for a node, if it is registered in the way that the node was stored."""
    if node.kind not in OF_USER_CLASS:
        return None
    registration = registry.for_node(node)
    if not registration:
        return None
    if node.kind == "instance":  # It was stored as its attributes, before its class was registered.
        fits = registration.encode is vars and isinstance(node.state, dict)
    elif registration.decode:
        fits = node.kind == "registered"
    else:
        fits = is_of_kind(registration.cls, node)
    return registration.cls if fits else None


def allocate(
    stored: StoredTensor, device: torch.device | str, where: str, strides: Shape | None = None
) -> torch.Tensor:
    """An uninitialised tensor to read `stored` into. `where` names the checkpoint if the host has no room for it."""
    try:
        if strides:
            return torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=device)
        # torch parses the arguments a third sooner if the size is named.
        return devices.untouched(torch.empty(size=stored.shape, dtype=stored.dtype, device=device))
    except RuntimeError as error:
        if torch.device(device).type != "cpu":
            raise
        raise UnsupportedFormatError(f"{where} holds {stored}, for which this machine has no memory.") from error


def materialize(source: Source, tree: Any, device: torch.device | str = "cpu") -> Any:
    """Turns a stored tree into plain values, with no live state to go by: reads its tensors and builds its nodes.

    What differed between ranks comes back as the first rank's. On the meta device, nothing is read.
    """
    requests: list[Request] = []

    def allocate_tensor(value: Any) -> Any:
        if not isinstance(value, StoredTensor):
            return value
        target = allocate(value, device, source.path)
        requests.append(Request(value, Box.whole(value.shape), target))
        return target

    def build_node(value: Any) -> Any:
        if isinstance(value, Node):
            if value.kind == "generator" and isinstance(value.state, torch.Tensor):
                return value.state.cpu()  # `set_state` takes only a CPU tensor, whatever the device.
            return build(value, registered_class(value), source.path)
        return value.first if isinstance(value, PerRank) else value

    tree = map_tree(allocate_tensor, tree)
    if torch.device(device).type != "meta":
        source.fill(requests)
        source.finish()
    requests.clear()
    try:
        return map_tree(build_node, tree)
    except TypeError as error:
        if "unhashable" not in str(error):
            raise
        raise UnsupportedFormatError(
            f"{source.path} has a dataclass as a key or in a set. Call relight.register on its class first."
        ) from None
