"""Records how the tensors of a state lie in memory. Kernels choose their order of summing by that.

A checkpoint holds every tensor in row-major order. A restore gives it its parameter's strides if it has that shape,
and row-major ones if not. Only the strides that differ from those are recorded, by path, among a node's facts.
"""

import itertools
import math
from typing import Any

import torch

from relight._base.boxes import Box, Shape
from relight._source.stored_tensors import StoredTensor
from relight._state import values

FACT = "orders"
# A slice of a larger matrix gets its gaps back only up to this many elements, since a checkpoint could ask for any.
_LARGEST_WITH_GAPS = 1 << 24


def unusual(state: Any, parameter: torch.Tensor | None = None) -> dict[str, Shape]:
    """The strides of each tensor in a live state that a restore wouldn't give it unless it was told."""
    found = {}
    for path, tensor in values.tensors_in(state):
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
            continue
        if parameter is not None and parameter.layout is torch.strided and parameter.shape == tensor.shape:
            is_usual = tensor.stride() == parameter.stride() or (tensor.is_contiguous() and parameter.is_contiguous())
        else:
            is_usual = tensor.is_contiguous()
        if not is_usual:
            found[path] = tensor.stride()
    return found


def are_all_row_major(states: Any, parameters: list[torch.Tensor]) -> bool:
    """Whether these dicts hold only plain row-major tensors, and the parameters are row-major too.

    That is so for nearly every optimizer. Training waits for this, so it uses `map`, which runs no Python code.
    """
    try:
        held = list(itertools.chain.from_iterable(map(dict.values, states)))
        types = set(map(type, held))
        if not types <= {torch.Tensor, int, float, type(None)}:
            return False
        if types != {torch.Tensor}:
            held = [value for value in held if type(value) is torch.Tensor]
        return all(map(torch.Tensor.is_contiguous, itertools.chain(held, parameters)))
    except (TypeError, RuntimeError, ValueError):  # A state is no dict, or a tensor is sparse or lazy.
        return False


def recorded(stored: Any, record: Any) -> list[tuple[StoredTensor, Shape]]:
    """Pairs the tensors of a stored state with the strides that `unusual` found for them."""
    if not record or not isinstance(record, dict):
        return []
    found: list[tuple[StoredTensor, Any]] = [(tensor, record.get(path)) for path, tensor in values.tensors_in(stored)]
    return [(tensor, _safe(tensor.shape, strides)) for tensor, strides in found if _can_have(tensor, strides)]


def in_file(stored: Any, parameter_shape: Shape | None) -> list[tuple[StoredTensor, Shape]]:
    """Pairs the tensors of a stored state with their strides in another tool's file, which may be the saved run's."""
    found = []
    for _, tensor in values.tensors_in(stored):
        # With more dimensions, the strides are the stored model's memory format, and the live model's must win.
        follows_parameter = len(tensor.shape) > 2 and tensor.shape == parameter_shape
        if len(tensor.shape) < 2 or follows_parameter or len(tensor.boxes()) != 1:
            continue
        for piece in tensor.pieces(Box.whole(tensor.shape)):
            if piece.strides and _can_have(tensor, piece.strides):
                found.append((tensor, _safe(tensor.shape, piece.strides)))
    return found


def _can_have(tensor: StoredTensor, strides: Any) -> bool:
    if not isinstance(strides, tuple) or len(strides) != len(tensor.shape) or 0 in tensor.shape:
        return False
    return all(type(stride) is int and 0 < stride < 1 << 48 for stride in strides)


def _safe(shape: Shape, strides: Shape) -> Shape:
    """The strides themselves, or dense ones in the same order if elements would overlap or lie too far apart."""
    innermost_first = sorted(range(len(shape)), key=strides.__getitem__)
    dense = list(strides)
    elements = 1
    extent = 1
    overlaps = False
    for dimension in innermost_first:
        overlaps |= shape[dimension] > 1 and strides[dimension] < extent
        extent += (shape[dimension] - 1) * strides[dimension]
        dense[dimension] = elements
        elements *= shape[dimension]
    if overlaps or extent > max(math.prod(shape), _LARGEST_WITH_GAPS):
        return tuple(dense)
    return strides
