"""Lossless compression of one block. Exponents compress well and mantissas don't, so floats are taken apart."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

RAW = "raw"

# How a block is split into planes: the bytes in an element, and whether the sign is first rotated to the bottom,
# which leaves an 8-bit exponent alone in the top byte.
_PLANES = {"1": (1, False), "2": (2, False), "4": (4, False), "8": (8, False), "2r": (2, True), "4r": (4, True)}
_LENGTH = struct.Struct("<I")
# Exponents have a skewed distribution and no repeats. Short chance matches cost more than entropy coding alone.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, target_length=0, write_content_size=True
)


def planes_for(dtype: str, itemsize: int) -> str:
    """The name of the split into planes that suits a dtype."""
    return {"float32": "4r", "complex64": "4r", "bfloat16": "2r"}.get(dtype, str(min(itemsize, 8)))


def compress(block: memoryview, planes: str) -> tuple[str, bytes | memoryview]:
    """Returns the name of the split that was used, and the bytes. A block that doesn't shrink stays as it is."""
    width, rotate = _PLANES[planes]
    whole = len(block) // width * width
    elements = np.frombuffer(block[:whole], f"<u{width}")
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    parts: list[bytes | memoryview] = []
    for plane in _split(elements, rotate):
        packed = compressor.compress(plane.data)
        parts += [_LENGTH.pack(len(packed)), packed]
    data = b"".join([*parts, block[whole:]])
    if len(data) < len(block):
        return planes, data
    return RAW, block


def _split(elements: NDArray[Any], rotate: bool) -> Iterator[NDArray[np.uint8]]:
    """Yields each byte plane in turn, in one reused array. Temporaries of a block's size would cost page faults."""
    bits = 8 * elements.itemsize
    plane = elements.astype(np.uint8)
    if rotate:
        plane += plane
        plane |= elements >= 1 << (bits - 1)
    yield plane
    for shift in range(8, bits, 8):
        np.right_shift(elements, shift - 1 if rotate else shift, out=plane, casting="unsafe")
        yield plane


def decompress(data: memoryview, planes: str, block: memoryview) -> None:
    """Fills `block` with what `compress` was given. Malformed data is a `ValueError`."""
    if planes == RAW:
        block[:] = data
        return
    try:
        width, rotate = _PLANES[planes]
        count = len(block) // width
        elements = np.frombuffer(block[: count * width], f"<u{width}")
        columns = elements.view(np.uint8).reshape(count, width)
        for plane in range(width):
            end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
            packed, data = data[_LENGTH.size : end], data[end:]
            if zstandard.frame_content_size(packed) != count:
                raise ValueError("a plane has the wrong size")
            columns[:, plane] = np.frombuffer(zstandard.ZstdDecompressor().decompress(packed), np.uint8)
    except (KeyError, struct.error, zstandard.ZstdError) as error:
        raise ValueError(str(error)) from None
    if rotate:
        np.bitwise_or(elements >> 1, elements << (8 * width - 1), out=elements)
    block[count * width :] = data
