"""Gives a tensor's bytes a range at a time, whatever its strides and device, with no copy of the whole."""

import ctypes
from collections.abc import Sequence

import torch
import xxhash

from relight._base.boxes import boxes_of_range
from relight._base.checksums import BLOCK_SIZE
from relight._base.memory import address_of, allocate, view_of
from relight._source.stored_tensors import Request, StoredTensor
from relight._torch import devices


def copy_range(data: torch.Tensor | StoredTensor, start: int, into: memoryview) -> list[Request]:
    """Copies a live tensor's bytes from `start` on. For a stored one, returns the requests that would."""
    if isinstance(data, torch.Tensor) and devices.is_raw(data):
        ctypes.memmove(address_of(into), data.data_ptr() + start, len(into))
        return []
    requests, done = [], 0
    with torch.inference_mode(False):
        flat, first = torch.frombuffer(into, dtype=torch.uint8).view(data.dtype), start // data.dtype.itemsize
        for box in boxes_of_range(tuple(data.shape), first, first + len(flat)):
            target = flat[done : done + box.numel].view(box.size)
            done += box.numel
            if isinstance(data, StoredTensor):
                requests.append(Request(data, box, target))
            else:
                target.copy_(data[box.slices()])
    return requests


def content_digests(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    buffer, digests = allocate(BLOCK_SIZE), []
    for tensor in tensors:
        hasher, size = xxhash.xxh3_128(), tensor.numel() * tensor.itemsize
        if size and devices.is_raw(tensor):
            hasher.update(view_of(tensor.data_ptr(), size))
        else:
            for start in range(0, size, BLOCK_SIZE):
                copy_range(tensor, start, buffer[: size - start])
                hasher.update(buffer[: size - start])
        digests.append(hasher.digest())
    return digests
