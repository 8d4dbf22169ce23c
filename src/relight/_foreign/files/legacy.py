"""What `torch.save` wrote before 1.6: five pickles, and then each storage behind its count of elements."""

import functools
from typing import Any

from relight._base.errors import UnsupportedFormatError
from relight._foreign.files.buffered_reads import visit_spans
from relight._foreign.files.checked_file import CheckedFile
from relight._foreign.files.file_metadata import FileMetadata, unreadable
from relight._foreign.limits import MAX_PICKLE, parsing
from relight._foreign.pickles.tensors import Tensors
from relight._foreign.pickles.unpickler import CutShortError, Unpickler
from relight._storage import FileReader

_MAGIC = 0x1950A86A20F9469CFC6C


def is_legacy(head: bytes) -> bool:
    """The first pickle is a number, which protocol 1 spells out."""
    return _MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%dL" % _MAGIC)


def read_legacy(file: CheckedFile, reader: FileReader) -> FileMetadata:
    with parsing(file.path):
        size = 1 << 20
        while True:  # nothing says how long the pickles are
            try:
                return _read(file, reader, reader.read(0, size))
            except CutShortError:
                if size >= min(file.size, MAX_PICKLE):
                    raise
                size = min(4 * size, MAX_PICKLE)


def _read(file: CheckedFile, reader: FileReader, head: bytes) -> FileMetadata:
    offsets: dict[str, int] = {}
    tensors = Tensors(lambda key: (file, offsets[key]))
    unpickler = Unpickler(head, tensors.builders(), tensors.persistent)
    facts: Any
    _magic, _version, facts, value, keys = (unpickler.load() for _ in range(5))
    if facts["little_endian"] is False:
        raise UnsupportedFormatError(f"{file.path} is big-endian. Load it with torch.load, and save it again.")
    if type(keys) is not list or not all(type(key) is str for key in keys) or sorted(keys) != sorted(tensors.storages):
        raise ValueError("its list of storages doesn't match its tensors")
    position = unpickler.position
    for key in keys:
        offsets[key] = position + 8
        position += 8 + tensors.storages[key].nbytes
    if position > file.size:
        raise ValueError(f"it is cut short, at {file.size} of {position} bytes")
    spans = [(offsets[key] - 8, 8) for key in keys]
    counts = visit_spans(file, reader, spans, lambda source, index: source.read(*spans[index]))
    for key, count in zip(keys, counts, strict=True):
        if int.from_bytes(count, "little") * tensors.storages[key].itemsize != tensors.storages[key].nbytes:
            raise ValueError("a storage's size doesn't match its tensors")
    tensors.check_expansion()
    return FileMetadata(value, functools.partial(unreadable, file), classes=unpickler.classes)
