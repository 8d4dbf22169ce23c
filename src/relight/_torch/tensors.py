"""Takes apart and rebuilds the tensors that aren't one dense array, and changes a live tensor in place.

Sparse, quantized, nested and subclassed tensors are stored as a `Node` whose state holds dense ones. The kinds and
keys of those nodes are part of the format: see docs/format.md.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from relight._base.boxes import Box, boxes_of_range
from relight._base.tree import Node
from relight._base.tree_codec import describe, refuse
from relight._torch import dtypes

Stamp = tuple[int, int, int]

_ROW_MAJOR = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = {
    str(layout).removeprefix("torch."): layout
    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}
_INTEGER_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided tensor or parameter, which can be stored without taking it apart."""
    is_plain = type(tensor) is torch.Tensor or (isinstance(tensor, torch.nn.Parameter) and not has_inner(tensor))
    return is_plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def has_inner(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that wraps other tensors, and can name them through `__tensor_flatten__`."""
    return hasattr(tensor, "__tensor_flatten__")


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether the tensor is an `expand` of something smaller, and so can't be written."""
    strides = tensor.stride()
    if 0 not in strides:
        return False
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, strides, strict=True))


def extent(tensor: torch.Tensor) -> int:
    """Returns the number of bytes from the tensor's first element to the end of its last, with any gaps."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last_element + 1) * tensor.itemsize


def as_boxes(flat: torch.Tensor, shape: Sequence[int], first: int) -> Iterator[tuple[Box, torch.Tensor]]:
    """Cuts up `flat`, which stands for the elements of a tensor of `shape` from number `first` on, in row-major order.

    It yields each box of that tensor with the view of `flat` that has its elements.
    """
    done = 0
    for box in boxes_of_range(tuple(shape), first, first + len(flat)):
        yield box, flat[done : done + box.numel].view(box.size)
        done += box.numel


def stamp(tensor: torch.Tensor) -> Stamp:
    """Returns what changes whenever torch sees a tensor written to, or given other memory."""
    version = 0 if tensor.is_inference() else tensor._version
    address = tensor.data_ptr() if is_dense(tensor) and tensor.device.type != "xla" else 0
    return id(tensor), version, address


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view that `copy_` accepts. It refuses some rare dtypes, so those are viewed as integers."""
    if tensor.dtype in dtypes.TO_SAFETENSORS or tensor.is_complex():
        return tensor
    return tensor.view(_INTEGER_BY_SIZE[tensor.itemsize])


def take_apart(tensor: torch.Tensor, path: str) -> Node:
    """Describes a tensor that isn't dense as a node of dense ones, or refuses it. `path` is for errors."""
    if tensor.is_nested:
        return _take_apart_nested(tensor, path)
    if has_inner(tensor):
        return _take_apart_subclass(tensor)
    if type(tensor) is not torch.Tensor:
        refuse(path, f"{describe(tensor)}, a tensor subclass without __tensor_flatten__")
    if tensor.is_quantized:
        return _take_apart_quantized(tensor, path)
    if tensor.is_mkldnn:
        return Node("mkldnn", "mkldnn", tensor.to_dense())
    return _take_apart_sparse(tensor)


def _layout_name(tensor: torch.Tensor) -> str:
    return str(tensor.layout).removeprefix("torch.")


def _take_apart_nested(tensor: Any, path: str) -> Node:
    if tensor.layout is torch.jagged and tensor._ragged_idx != 1:
        refuse(path, "a transposed jagged tensor", "Make it contiguous first.")
    parts = [part.detach() for part in tensor.unbind()]
    return Node("nested", _layout_name(tensor), parts, {"dtype": tensor.dtype})


def _take_apart_subclass(tensor: Any) -> Node:
    names, context = tensor.__tensor_flatten__()
    state = {"tensors": {name: getattr(tensor, name).detach() for name in names}, "context": context}
    info = {"module": type(tensor).__module__, "shape": tuple(tensor.shape), "strides": tensor.stride()}
    return Node("subclass", type(tensor).__qualname__, state, info)


def _take_apart_quantized(tensor: torch.Tensor, path: str) -> Node:
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):
        refuse(path, f"a tensor of packed {tensor.dtype}", "Store it as quint8 instead.")
    state: dict[str, Any] = {"values": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        state["scales"] = tensor.q_scale()
        state["zero_points"] = tensor.q_zero_point()
        axis = None
    else:
        state["scales"] = tensor.q_per_channel_scales()
        state["zero_points"] = tensor.q_per_channel_zero_points()
        axis = tensor.q_per_channel_axis()
    return Node("quantized", dtypes.NAMES[tensor.dtype], state, {"axis": axis})


def _take_apart_sparse(tensor: torch.Tensor) -> Node:
    info: dict[str, Any] = {"shape": tuple(tensor.shape)}
    if tensor.layout is torch.sparse_coo:
        # The public `indices` and `values` refuse a tensor that isn't coalesced.
        state = {"indices": tensor._indices(), "values": tensor._values()}
        info["coalesced"] = tensor.is_coalesced()
    elif tensor.layout in _ROW_MAJOR:
        state = {"compressed": tensor.crow_indices(), "plain": tensor.col_indices(), "values": tensor.values()}
    else:
        state = {"compressed": tensor.ccol_indices(), "plain": tensor.row_indices(), "values": tensor.values()}
    return Node("sparse", _layout_name(tensor), state, info)


def build_sparse(node: Node) -> torch.Tensor:
    """Rebuilds a sparse tensor, and checks its indices: they come from a file, and torch would use them blindly."""
    state = node.state
    shape = node.info["shape"]
    layout = _LAYOUTS[node.name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # torch warns that these layouts are in beta.
        if layout is torch.sparse_coo:
            coalesced = bool(node.info.get("coalesced"))
            return torch.sparse_coo_tensor(
                state["indices"], state["values"], shape, is_coalesced=coalesced, check_invariants=True
            )
        return torch.sparse_compressed_tensor(
            state["compressed"], state["plain"], state["values"], shape, layout=layout, check_invariants=True
        )


def build_quantized(node: Node) -> torch.Tensor:
    values = node.state["values"]
    scales = node.state["scales"]
    zero_points = node.state["zero_points"]
    if node.info["axis"] is None:
        return torch._make_per_tensor_quantized_tensor(values, scales, zero_points)
    return torch._make_per_channel_quantized_tensor(values, scales, zero_points, node.info["axis"])


def build_nested(node: Node) -> torch.Tensor:
    layout = torch.jagged if node.name == "jagged" else torch.strided
    return torch.nested.nested_tensor(node.state, dtype=node.info["dtype"], layout=layout)


def build_subclass(node: Node, cls: Any) -> torch.Tensor:
    """Rebuilds a tensor as an instance of `cls`, which the caller must take from live or registered code."""
    tensor: torch.Tensor = cls.__tensor_unflatten__(
        node.state["tensors"], node.state["context"], torch.Size(node.info["shape"]), node.info["strides"]
    )
    return tensor


def become(live: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Gives `live` the contents of `new`, whatever its device, shape or layout, and returns `live`.

    It has to stay the same Python object, because optimizers and tied modules refer to it.
    """
    if torch.nn.parameter.is_lazy(live):
        live.materialize(new.shape)
        live.data = new
        return live
    # Users hang attributes on parameters. Those of a wrapping subclass are its old contents, and must go.
    attributes = {} if has_inner(live) else dict(vars(live))
    new = _dressed_like(live, new)
    if live.is_meta and type(new) is type(live) and not has_inner(live):
        # `swap_tensors` refuses a tensor that anything else refers to, as RNNs and `weight_norm` do to their weights.
        torch._C._swap_tensor_impl(live, new)
        return live
    vars(new).update(attributes)
    torch.utils.swap_tensors(live, new)
    return live


def _dressed_like(live: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Returns a view of `new` that is a parameter if `live` is one, and requires a gradient if `live` does."""
    new = new.detach()
    if not isinstance(live, torch.nn.Parameter):
        return new.requires_grad_(live.requires_grad)
    parameter = torch.nn.Parameter(new, live.requires_grad)
    if not has_inner(live):
        parameter.__class__ = type(live)
    return parameter
