"""The zip layout of `torch.save`, written from front to back.

`zipfile` can't say a file's size in advance, which stores need, or align its records, which `mmap=True` needs. Every
record is zip64, so small files take the same path as huge ones.
"""

import functools
import io
import itertools
import struct
import zlib
from collections.abc import Callable
from typing import Any

import torch

from relight._foreign.export.pickler import dumps
from relight._foreign.export.segments import TENSOR_ALIGNMENT, Late, Segment, Summed, size_of, total_size

_HEADER = struct.Struct("<4s5H3I2H")
_SIZES = struct.Struct("<2H2Q")
_PADDING = struct.Struct("<2sH")
_DESCRIPTOR = struct.Struct("<4sI2Q")
_ENTRY = struct.Struct("<4s6H3I5H2I")
_PLACE = struct.Struct("<2H3Q")
_END = struct.Struct("<4sQ2H2I4Q4sIQI4s4H2IH")  # the zip64 record, its locator, and the classic record

_ZIP64, _ELSEWHERE = 45, 0xFFFFFFFF
_COMMON = (_ZIP64, 0x0808, 0, 0, 0x21)  # UTF-8 names, the CRC after the data, no compression, 1 January 1980


def torch_file(value: Any) -> list[Segment]:
    pickled, tensors = dumps(value)
    records: dict[str, bytes | Summed] = {"data.pkl": pickled, "byteorder": b"little"}
    records |= {f"data/{key}": Summed(tensor) for key, tensor in enumerate(tensors)}
    records["version"] = b"3\n"
    segments: list[Segment] = []
    directory: list[Segment] = []
    position = 0
    for key, data in records.items():
        name = f"archive/{key}".encode()
        header = _header(name, position)
        segments += [header, data, _with_crc(data, _DESCRIPTOR.size, _descriptor)]
        directory.append(_with_crc(data, _ENTRY.size + len(name) + _PLACE.size, _entry, name, position))
        position += len(header) + size_of(data) + _DESCRIPTOR.size
    return _joined([*segments, *directory, _end(len(records), position, total_size(directory))])


def _with_crc(data: bytes | Summed, size: int, make: Callable[..., bytes], *args: Any) -> Segment:
    return make(data, *args) if isinstance(data, bytes) else Late(size, functools.partial(make, data, *args))


def _joined(segments: list[Segment]) -> list[Segment]:
    joined: list[Any] = []
    for kind, run in itertools.groupby(segments, type):
        alike: list[Any] = list(run)
        joined += [b"".join(alike)] if kind is bytes else alike
    return joined


def _crc(data: bytes | Summed) -> int:
    return zlib.crc32(data) if isinstance(data, bytes) else data.crc


def _header(name: bytes, position: int) -> bytes:
    padding = -(position + _HEADER.size + len(name) + _SIZES.size + _PADDING.size) % TENSOR_ALIGNMENT
    extra = _SIZES.pack(1, 16, 0, 0) + _PADDING.pack(b"FB", padding) + bytes(padding)
    return _HEADER.pack(b"PK\3\4", *_COMMON, 0, _ELSEWHERE, _ELSEWHERE, len(name), len(extra)) + name + extra


def _descriptor(data: bytes | Summed) -> bytes:
    return _DESCRIPTOR.pack(b"PK\7\10", _crc(data), size_of(data), size_of(data))


def _entry(data: bytes | Summed, name: bytes, position: int) -> bytes:
    sizes = (_ELSEWHERE, _ELSEWHERE, len(name), _PLACE.size)
    entry = _ENTRY.pack(b"PK\1\2", _ZIP64, *_COMMON, _crc(data), *sizes, 0, 0, 0, 0, _ELSEWHERE)
    return entry + name + _PLACE.pack(1, 24, size_of(data), size_of(data), position)


def _end(count: int, start: int, size: int) -> bytes:
    record = (b"PK\6\6", 44, _ZIP64, _ZIP64, 0, 0, count, count, size, start)
    locator = (b"PK\6\7", 0, start + size, 1)
    few = min(count, 0xFFFF)
    return _END.pack(*record, *locator, b"PK\5\6", 0, 0, few, few, min(size, _ELSEWHERE), min(start, _ELSEWHERE), 0)


def torch_file_in_memory(value: Any) -> list[Segment]:
    """For a small value whose tensors are real."""
    stream = io.BytesIO()
    torch.save(value, stream)
    return [stream.getvalue()]
