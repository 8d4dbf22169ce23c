"""Reads one safetensors file: the length of a JSON header, that header, and then the tensors' bytes."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from relight._base.errors import UnsupportedFormatError
from relight._foreign.files.checked_file import CheckedFile
from relight._foreign.files.file_metadata import FileMetadata, find_read_errors
from relight._foreign.limits import MAX_HEADER, checked_shape, parsing
from relight._source.stored_tensors import WholeTensor
from relight._storage import FileReader
from relight._torch.dtypes import FROM_SAFETENSORS

DTYPES = {
    **FROM_SAFETENSORS,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
_LENGTH_SIZE = 8  # bytes of the header's length


class _HeaderEntry(msgspec.Struct):
    """What the header says about one tensor. Its offsets count from the end of the header."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class SafetensorsDict(dict[str, Any]):
    """The tensors of a safetensors file by name. `metadata` has the strings that the header holds beside them."""

    metadata: dict[str, str]


def is_safetensors(head: bytes) -> bool:
    """The format has no magic number, so this looks for a plausible length that is followed by a JSON object."""
    has_small_length = head[5:_LENGTH_SIZE] == b"\0\0\0"
    return has_small_length and head[_LENGTH_SIZE:].lstrip().startswith(b"{")


def read_safetensors(file: CheckedFile, reader: FileReader, start: int = 0) -> FileMetadata:
    """Reads the header of the safetensors data that runs from `start` to the end of the file."""
    with parsing(file.path):
        header_size = int.from_bytes(reader.read(start, _LENGTH_SIZE), "little")
        header_start = start + _LENGTH_SIZE
        data_start = header_start + header_size
        if data_start > file.size:
            raise ValueError("it is cut short, inside its header")
        if header_size > MAX_HEADER:
            raise ValueError(f"its header claims {header_size} bytes, which is over the limit")
        header = msgspec.json.decode(reader.read(header_start, header_size), type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(header.pop("__metadata__", b"null"), type=dict[str, str] | None)
        entries = {name: msgspec.json.decode(entry, type=_HeaderEntry) for name, entry in header.items()}
        weights = _locate_tensors(file, entries, data_start)
        weights.metadata = metadata or {}
    return FileMetadata(weights, functools.partial(find_read_errors, file))


def _locate_tensors(file: CheckedFile, entries: Mapping[str, _HeaderEntry], data_start: int) -> SafetensorsDict:
    """Makes the tensors in file order, and checks that they fill the file exactly from `data_start` on."""
    weights = SafetensorsDict()
    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        tensor = _make_tensor(file, entry, data_start + position)
        if entry.data_offsets != (position, position + tensor.nbytes):
            raise ValueError(f"the offsets of {name} don't fit its shape, or leave a gap or an overlap")
        weights[name] = tensor
        position += tensor.nbytes
    end = data_start + position
    if end != file.size:
        problem = "is cut short" if end > file.size else "goes on after its last tensor"
        raise ValueError(f"it {problem}, with {file.size} bytes where its header says {end}")
    return weights


def _make_tensor(file: CheckedFile, entry: _HeaderEntry, offset: int) -> WholeTensor:
    if entry.dtype not in DTYPES:
        raise UnsupportedFormatError(f"{file.path} has a tensor of dtype {entry.dtype[:20]!r}, which torch lacks.")
    shape = checked_shape(entry.shape)
    if entry.dtype == "F4":  # The header counts 4-bit values, and torch counts pairs of them.
        shape = (*shape[:-1], shape[-1] // 2)
    return WholeTensor(DTYPES[entry.dtype], shape, file, offset)
