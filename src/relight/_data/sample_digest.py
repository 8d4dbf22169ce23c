"""A quick digest of what a loader gave, by which a replay can tell whether it gives the same again.

It is evidence and not a checksum. It reads a bounded, evenly spread part of each value, so it costs the same for any
size of sample. Digests are stored in checkpoints: a change to what is read needs a new name to store them under.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
import xxhash

from relight._base.errors import CheckpointWarning

_MAX_DEPTH = 8
_MAX_VALUES = 128  # that are read of one sample or batch
_MAX_ITEMS = 16  # of one list or tuple
_MAX_ELEMENTS = 512  # of one tensor, array or string


def add_to_digest(running: int, item: object, number: int) -> int:
    """Returns the digest after `item`, which is a sample or a batch, and has the given `number` in its pass."""
    # Reading from an accelerator waits for it, so that is done for only a few items.
    reads_devices = number.bit_count() <= 1
    digest = xxhash.xxh32(seed=running)
    # An odd value, such as a sparse tensor, fails in the same way in a replay. It must not stop training.
    with suppress(Exception):
        for value in islice(_values(item, 0), _MAX_VALUES):
            digest.update(_excerpt(value, reads_devices))
    return digest.intdigest()


def warn_of_other_samples(source: object) -> None:
    warnings.warn(
        f"The resume is not exact: {type(source).__name__} was read again to find the loader's place, and gave other "
        "samples than before, so the rest of this epoch may repeat or miss some. Make what it gives depend only on "
        "set_epoch() and the global generators, and not on the clock or a count of its own passes. For example, "
        "give its shuffle a seed.",
        CheckpointWarning,
        stacklevel=2,
    )


def _values(value: object, depth: int) -> Iterator[object]:
    """Yields the values in a sample that hold no others, in an order that is the same in every process."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic, str, bytes, Number)):
        yield value
    elif depth < _MAX_DEPTH:
        for part in _parts(value):
            yield from _values(part, depth + 1)


def _parts(value: object) -> Any:
    if isinstance(value, (list, tuple)):
        return value[:: _stride(len(value), _MAX_ITEMS)]
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    # Private fields are bookkeeping, such as where a sample's file is cached.
    return [fields[key] for key in sorted(fields, key=str) if not str(key).startswith("_")]


def _excerpt(value: object, reads_devices: bool) -> bytes:
    if isinstance(value, torch.Tensor):
        if not value.is_cpu and not reads_devices:
            return b""
        elements = value.detach().reshape(-1)[:: _stride(value.numel(), _MAX_ELEMENTS)]
        if elements.is_floating_point():
            elements = elements.float()  # NumPy lacks the narrow ones.
        return elements.numpy(force=True).tobytes()
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return b""
        return value.flat[:: _stride(value.size, _MAX_ELEMENTS)].tobytes()
    if isinstance(value, bytes):
        return value[:: _stride(len(value), _MAX_ELEMENTS)]
    if isinstance(value, str):
        is_location = value.startswith("/") or "://" in value[:12]
        if is_location:
            # The same data may lie in another folder after a restart.
            value = value.rpartition("/")[2]
        return value[:: _stride(len(value), _MAX_ELEMENTS)].encode(errors="replace")
    return str(value).encode()


def _stride(length: int, most: int) -> int:
    # An odd stride doesn't keep landing in one column of an image.
    return -(-length // most) | 1
