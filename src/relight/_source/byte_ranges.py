"""Gives a tensor's bytes a range at a time, whatever its strides and device, with no copy of the whole."""

import ctypes
from collections.abc import Sequence

import torch
import xxhash

from relight._base.checksums import BLOCK_SIZE
from relight._base.memory import address_of, allocate, view_of
from relight._source.stored_tensors import Request, StoredTensor
from relight._torch import devices
from relight._torch.tensors import as_boxes


def copy_range(data: torch.Tensor | StoredTensor, start: int, into: memoryview) -> list[Request]:
    """Fills `into` with a tensor's bytes in row-major order, from byte `start` on.

    A live tensor is copied at once. For a stored one nothing is read yet: the result is the requests that fill `into`.
    """
    if isinstance(data, torch.Tensor) and devices.is_raw(data):
        ctypes.memmove(address_of(into), data.data_ptr() + start, len(into))
        return []
    requests = []
    with torch.inference_mode(False):
        flat = torch.frombuffer(into, dtype=torch.uint8).view(data.dtype)
        for box, target in as_boxes(flat, data.shape, start // data.dtype.itemsize):
            if isinstance(data, StoredTensor):
                requests.append(Request(data, box, target))
            else:
                target.copy_(data[box.slices()])
    return requests


def content_digests(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Hashes each tensor's bytes in row-major order, so that neither strides nor the device change the result."""
    buffer = allocate(BLOCK_SIZE)
    digests = []
    for tensor in tensors:
        hasher = xxhash.xxh3_128()
        size = tensor.numel() * tensor.itemsize
        if size and devices.is_raw(tensor):
            hasher.update(view_of(tensor.data_ptr(), size))
        else:
            for start in range(0, size, BLOCK_SIZE):
                block = buffer[: size - start]
                copy_range(tensor, start, block)
                hasher.update(block)
        digests.append(hasher.digest())
    return digests
