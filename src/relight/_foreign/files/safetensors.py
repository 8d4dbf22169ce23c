"""One safetensors file."""

import functools
from typing import Any

import msgspec
import torch

from relight._base.errors import UnsupportedFormatError
from relight._foreign.files.checked_file import CheckedFile
from relight._foreign.files.file_metadata import FileMetadata, unreadable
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


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class Weights(dict[str, Any]):
    """Tensors by name, and the strings that the header has beside them."""

    metadata: dict[str, str]


def is_safetensors(head: bytes) -> bool:
    return head[8:].lstrip()[:1] == b"{" and head[5:8] == b"\0\0\0"


def read_safetensors(file: CheckedFile, reader: FileReader, start: int = 0) -> FileMetadata:
    """It runs from `start` to the end of the file."""
    with parsing(file.path):
        length = int.from_bytes(reader.read(start, 8), "little")
        if (data := start + 8 + length) > file.size:
            raise ValueError("it is cut short, inside its header")
        if length > MAX_HEADER:
            raise ValueError(f"its header claims {length} bytes, which is over the limit")
        header = msgspec.json.decode(reader.read(start + 8, length), type=dict[str, msgspec.Raw])
        weights = Weights()
        weights.metadata = msgspec.json.decode(header.pop("__metadata__", b"null"), type=dict[str, str] | None) or {}
        entries = {name: msgspec.json.decode(entry, type=_Entry) for name, entry in header.items()}
        position = 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            weights[name] = tensor = _tensor(file, entry, data + position)
            if entry.data_offsets != (position, position + tensor.nbytes):
                raise ValueError(f"the offsets of {name} don't fit its shape, or leave a gap or an overlap")
            position += tensor.nbytes
        if (end := data + position) != file.size:
            problem = "is cut short" if end > file.size else "goes on after its last tensor"
            raise ValueError(f"it {problem}, with {file.size} bytes where its header says {end}")
    return FileMetadata(weights, functools.partial(unreadable, file))


def _tensor(file: CheckedFile, entry: _Entry, offset: int) -> WholeTensor:
    if entry.dtype not in DTYPES:
        raise UnsupportedFormatError(f"{file.path} has a tensor of dtype {entry.dtype[:20]!r}, which torch lacks.")
    shape = checked_shape(entry.shape)
    if entry.dtype == "F4":  # the header counts values, and torch counts pairs of them
        shape = (*shape[:-1], shape[-1] // 2)
    return WholeTensor(DTYPES[entry.dtype], shape, file, offset)
