"""Compares composite tensors: sparse, quantized, nested and subclassed ones, which are stored as dense parts."""

from typing import Any

import torch

from relight._base.tree import Node
from relight._state.findings import difference
from relight._torch import dtypes, tensors
from relight._torch.sharding import Sharded, as_sharded, is_dtensor


def takes_dense(live: Any, path: str) -> bool:
    """Whether a live tensor is no composite one, so that it is restored from a single stored tensor."""
    return (
        isinstance(live, Sharded)
        or tensors.is_dense(live)
        or torch.nn.parameter.is_lazy(live)
        or as_sharded(live, path) is not None
    )


def problem_with(live: torch.Tensor | Sharded, stored: Any, path: str) -> str | None:
    """Why `live` can't be restored from `stored` as a composite tensor, or None if it can.

    The kind, the class and the shape have to agree. The number of values may differ, as between sparse tensors.
    """
    if isinstance(live, Sharded) or tensors.is_dense(live) or is_dtensor(live):
        return difference(stored, "a dense tensor")
    parts = tensors.take_apart(live.detach(), path)
    is_same_kind = isinstance(stored, Node) and stored.kind == parts.kind and stored.name == parts.name
    if not is_same_kind:
        return difference(stored, f"a {parts.name} tensor")
    if parts.kind == "nested":  # It has no single shape.
        return None
    stored_values = stored.state.get("values") if isinstance(stored.state, dict) else stored.state
    shape = stored.info.get("shape", getattr(stored_values, "shape", ()))
    if tuple(shape) != tuple(live.shape):
        return f"stored {list(shape)}, live {list(live.shape)}"
    if parts.kind == "sparse" and getattr(stored_values, "dtype", None) != live.dtype:
        return difference(stored_values, f"a {dtypes.NAMES[live.dtype]} tensor")
    return None
