"""Tensors that aren't one dense array: taking them apart, putting them together, and changing one in place."""

import warnings
from typing import Any

import torch

from relight._base.tree import Node
from relight._base.tree_codec import describe, refuse
from relight._torch import dtypes

_ROW_MAJOR = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = {
    str(layout).removeprefix("torch."): layout
    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) is torch.Tensor or (isinstance(tensor, torch.nn.Parameter) and not has_inner(tensor))
    return plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def has_inner(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether it is an `expand` of something smaller, and so can't be written."""
    strides = tensor.stride()
    return 0 in strides and any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True))


def extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view that `copy_` takes, which it doesn't for every dtype."""
    if tensor.dtype in dtypes.TO_SAFETENSORS or tensor.is_complex():
        return tensor
    return tensor.view(_INTEGERS[tensor.itemsize])


def take_apart(tensor: Any, path: str) -> Node:
    """A tensor that isn't dense, as dense ones."""
    if tensor.is_nested:
        if tensor.layout is torch.jagged and tensor._ragged_idx != 1:
            refuse(path, "a transposed jagged tensor", "Make it contiguous first.")
        parts = [part.detach() for part in tensor.unbind()]
        return Node("nested", str(tensor.layout).removeprefix("torch."), parts, {"dtype": tensor.dtype})
    if has_inner(tensor):
        names, context = tensor.__tensor_flatten__()
        state = {"tensors": {name: getattr(tensor, name).detach() for name in names}, "context": context}
        info = {"module": type(tensor).__module__, "shape": tuple(tensor.shape), "strides": tensor.stride()}
        return Node("subclass", type(tensor).__qualname__, state, info)
    if type(tensor) is not torch.Tensor:
        refuse(path, f"{describe(tensor)}, a tensor subclass without __tensor_flatten__")
    if tensor.is_quantized:
        if tensor.dtype in (torch.quint4x2, torch.quint2x4):
            refuse(path, f"a tensor of packed {tensor.dtype}", "Store it as quint8 instead.")
        by_channel = tensor.qscheme() != torch.per_tensor_affine
        state = {
            "values": tensor.int_repr(),
            "scales": tensor.q_per_channel_scales() if by_channel else tensor.q_scale(),
            "zero_points": tensor.q_per_channel_zero_points() if by_channel else tensor.q_zero_point(),
        }
        axis = tensor.q_per_channel_axis() if by_channel else None
        return Node("quantized", dtypes.NAMES[tensor.dtype], state, {"axis": axis})
    if tensor.is_mkldnn:
        return Node("mkldnn", "mkldnn", tensor.to_dense())
    info = {"shape": tuple(tensor.shape)}
    if tensor.layout is torch.sparse_coo:
        state = {"indices": tensor._indices(), "values": tensor._values()}
        info["coalesced"] = tensor.is_coalesced()
    elif tensor.layout in _ROW_MAJOR:
        state = {"compressed": tensor.crow_indices(), "plain": tensor.col_indices(), "values": tensor.values()}
    else:
        state = {"compressed": tensor.ccol_indices(), "plain": tensor.row_indices(), "values": tensor.values()}
    return Node("sparse", str(tensor.layout).removeprefix("torch."), state, info)


def build_sparse(node: Node) -> torch.Tensor:
    # Indices come from a file, and torch doesn't check them again when it uses them.
    state, shape, layout = node.state, node.info["shape"], _LAYOUTS[node.name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that these layouts are in beta
        if layout is torch.sparse_coo:
            coalesced = bool(node.info.get("coalesced"))
            return torch.sparse_coo_tensor(
                state["indices"], state["values"], shape, is_coalesced=coalesced, check_invariants=True
            )
        return torch.sparse_compressed_tensor(
            state["compressed"], state["plain"], state["values"], shape, layout=layout, check_invariants=True
        )


def build_quantized(node: Node) -> torch.Tensor:
    values, scales, zero_points = (node.state[key] for key in ("values", "scales", "zero_points"))
    if node.info["axis"] is None:
        return torch._make_per_tensor_quantized_tensor(values, scales, zero_points)
    return torch._make_per_channel_quantized_tensor(values, scales, zero_points, node.info["axis"])


def build_nested(node: Node) -> torch.Tensor:
    layout = torch.jagged if node.name == "jagged" else torch.strided
    return torch.nested.nested_tensor(node.state, dtype=node.info["dtype"], layout=layout)


def build_subclass(node: Node, cls: Any) -> torch.Tensor:
    tensor: torch.Tensor = cls.__tensor_unflatten__(
        node.state["tensors"], node.state["context"], torch.Size(node.info["shape"]), node.info["strides"]
    )
    return tensor


def become(live: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Gives `live` the contents of `new`, whatever its device, shape or layout. Optimizers and ties hold `live`."""
    if torch.nn.parameter.is_lazy(live):
        live.materialize(new.shape)
        live.data = new
        return live
    attributes = {} if has_inner(live) else dict(vars(live))
    new = new.detach()
    if isinstance(live, torch.nn.Parameter):
        new = torch.nn.Parameter(new, live.requires_grad)
        if not has_inner(live):
            new.__class__ = type(live)
    else:
        new.requires_grad_(live.requires_grad)
    if live.is_meta and type(new) is type(live) and not has_inner(live):
        # `swap_tensors` refuses a tensor that anything else refers to, as RNNs and `weight_norm` do to their weights.
        torch._C._swap_tensor_impl(live, new)
        return live
    vars(new).update(attributes)
    torch.utils.swap_tensors(live, new)
    return live
