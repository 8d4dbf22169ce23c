"""The zip layout of `torch.save`, written from front to back.

`zipfile` can't say a file's size in advance, which stores need, or align its records, which `mmap=True` needs. Every
record is zip64, so small files take the same path as huge ones.

Each record is a header, its data and a descriptor with the data's CRC. After the records come a directory with an
entry for each, and the end records.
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

_HEADER = struct.Struct("<4s5H3I2H")  # the local file header
_SIZES = struct.Struct("<2H2Q")  # its zip64 extra field
_PADDING = struct.Struct("<2sH")  # the start of torch's extra field, which aligns the data
_DESCRIPTOR = struct.Struct("<4sI2Q")
_ENTRY = struct.Struct("<4s6H3I5H2I")  # an entry of the central directory
_PLACE = struct.Struct("<2H3Q")  # its zip64 extra field
_ZIP64_END = struct.Struct("<4sQ2H2I4Q")
_LOCATOR = struct.Struct("<4sIQI")  # says where the zip64 end record is
_CLASSIC_END = struct.Struct("<4s4H2IH")

_VERSION = 45  # the version of zip that brought zip64
_ZIP64_FIELD = 1  # the tag of an extra field
_IN_ZIP64 = 0xFFFFFFFF  # stands in a 32-bit field for a number that a zip64 field holds
# What a header and a directory entry share: the version that a reader needs, flags for UTF-8 names and for a CRC that
# follows the data, no compression, and the time and date of midnight on 1 January 1980.
_COMMON = (_VERSION, 0x0808, 0, 0, 0x21)

_Data = bytes | Summed


def torch_file(value: Any) -> list[Segment]:
    """Lays out the file that `torch.save` would write for `value`, whose tensors are still unread in the source."""
    pickled = dumps(value)
    records: dict[str, _Data] = {"data.pkl": pickled.data, "byteorder": b"little"}
    records |= {f"data/{key}": Summed(tensor) for key, tensor in enumerate(pickled.tensors)}
    records["version"] = b"3\n"
    segments: list[Segment] = []
    directory: list[Segment] = []
    position = 0
    for key, data in records.items():
        name = f"archive/{key}".encode()
        header = _header(name, position)
        segments += [header, data, _once_summed(data, _DESCRIPTOR.size, _descriptor)]
        entry_size = _ENTRY.size + len(name) + _PLACE.size
        directory.append(_once_summed(data, entry_size, _entry, name, position))
        position += len(header) + size_of(data) + _DESCRIPTOR.size
    return _with_bytes_merged([*segments, *directory, _end(len(records), position, total_size(directory))])


def torch_file_in_memory(value: Any) -> list[Segment]:
    """Calls `torch.save` itself, for a small value whose tensors are in memory."""
    stream = io.BytesIO()
    torch.save(value, stream)
    return [stream.getvalue()]


def _once_summed(data: _Data, size: int, make: Callable[..., bytes], *args: Any) -> Segment:
    """Returns the segment that `make(data, *args)` gives, put off until the CRC of `data` is known."""
    if isinstance(data, bytes):
        return make(data, *args)
    return Late(size, functools.partial(make, data, *args))


def _with_bytes_merged(segments: list[Segment]) -> list[Segment]:
    """Merges neighbouring bytes, so that there are fewer segments to keep and to write."""
    joined: list[Segment] = []
    for kind, run in itertools.groupby(segments, type):
        alike: list[Any] = list(run)
        if kind is bytes:
            joined.append(b"".join(alike))
        else:
            joined += alike
    return joined


def _crc(data: _Data) -> int:
    return zlib.crc32(data) if isinstance(data, bytes) else data.crc


def _header(name: bytes, position: int) -> bytes:
    """Returns the header of a record at `position`, padded so that the data after it is aligned."""
    unpadded_end = position + _HEADER.size + len(name) + _SIZES.size + _PADDING.size
    padding = -unpadded_end % TENSOR_ALIGNMENT
    # The CRC and the sizes are 0 here, and the descriptor has the true ones.
    extra = _SIZES.pack(_ZIP64_FIELD, 16, 0, 0) + _PADDING.pack(b"FB", padding) + bytes(padding)
    return _HEADER.pack(b"PK\3\4", *_COMMON, 0, _IN_ZIP64, _IN_ZIP64, len(name), len(extra)) + name + extra


def _descriptor(data: _Data) -> bytes:
    size = size_of(data)
    return _DESCRIPTOR.pack(b"PK\7\10", _crc(data), size, size)


def _entry(data: _Data, name: bytes, position: int) -> bytes:
    """Returns the directory's entry for the record at `position`."""
    size = size_of(data)
    lengths = (_IN_ZIP64, _IN_ZIP64, len(name), _PLACE.size)
    unused = (0, 0, 0, 0)  # the comment's length, the disk, and two kinds of file attributes
    entry = _ENTRY.pack(b"PK\1\2", _VERSION, *_COMMON, _crc(data), *lengths, *unused, _IN_ZIP64)
    return entry + name + _PLACE.pack(_ZIP64_FIELD, 24, size, size, position)


def _end(count: int, start: int, size: int) -> bytes:
    """Returns the records that follow a directory of `count` entries and `size` bytes, which begins at `start`."""
    zip64 = _ZIP64_END.pack(b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, size, start)
    locator = _LOCATOR.pack(b"PK\6\7", 0, start + size, 1)
    short_count = min(count, 0xFFFF)
    classic = _CLASSIC_END.pack(
        b"PK\5\6", 0, 0, short_count, short_count, min(size, _IN_ZIP64), min(start, _IN_ZIP64), 0
    )
    return zip64 + locator + classic
