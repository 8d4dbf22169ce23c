"""Reads what `torch.save` wrote before 1.6: five pickles, and then each storage behind its count of elements."""

import functools
from collections.abc import Mapping

from relight._base.errors import UnsupportedFormatError
from relight._foreign.files.buffered_reads import ByteSpan, visit_spans
from relight._foreign.files.checked_file import CheckedFile
from relight._foreign.files.file_metadata import FileMetadata, find_read_errors
from relight._foreign.limits import MAX_PICKLE, parsing
from relight._foreign.pickles.byte_cursor import CutShortError
from relight._foreign.pickles.tensors import PickledStorage, TensorBuilder
from relight._foreign.pickles.unpickler import Unpickler
from relight._storage import FileReader

_MAGIC = 0x1950A86A20F9469CFC6C  # the value of the first pickle
_COUNT_SIZE = 8  # bytes of the count of elements that comes before each storage


def is_legacy(head: bytes) -> bool:
    """Looks for the magic number, which newer pickle protocols write in binary and protocol 1 writes in digits."""
    return _MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%dL" % _MAGIC)


def read_legacy(file: CheckedFile, reader: FileReader) -> FileMetadata:
    """Reads the pickles. Nothing says how long they are, so it tries again with more of the file until they fit."""
    with parsing(file.path):
        size = 1 << 20
        while True:
            try:
                return _read_from_head(file, reader, reader.read(0, size))
            except CutShortError:
                if size >= min(file.size, MAX_PICKLE):
                    raise
                size = min(4 * size, MAX_PICKLE)


def _read_from_head(file: CheckedFile, reader: FileReader, head: bytes) -> FileMetadata:
    """Reads the file from `head`, its first bytes. Raises `CutShortError` if the pickles go on beyond those."""
    offsets: dict[str, int] = {}  # It is filled below, before any tensor can be read.
    tensors = TensorBuilder(lambda key: (file, offsets[key]))
    unpickler = Unpickler(head, tensors.builders(), tensors.load_persistent)
    unpickler.load()  # the magic number
    unpickler.load()  # the version of the format
    system_info = unpickler.load()
    value = unpickler.load()
    keys = unpickler.load()  # of the storages, in the order that they follow in
    if system_info["little_endian"] is False:
        raise UnsupportedFormatError(f"{file.path} is big-endian. Load it with torch.load, and save it again.")
    is_list_of_keys = type(keys) is list and all(type(key) is str for key in keys)
    if not is_list_of_keys or sorted(keys) != sorted(tensors.storages):
        raise ValueError("its list of storages doesn't match its tensors")

    position = unpickler.position
    for key in keys:
        offsets[key] = position + _COUNT_SIZE
        position = offsets[key] + tensors.storages[key].nbytes
    if position > file.size:
        raise ValueError(f"it is cut short, at {file.size} of {position} bytes")
    _check_counts(file, reader, offsets, tensors.storages)
    tensors.check_expansion()
    return FileMetadata(value, functools.partial(find_read_errors, file), classes=unpickler.classes)


def _check_counts(
    file: CheckedFile, reader: FileReader, offsets: Mapping[str, int], storages: Mapping[str, PickledStorage]
) -> None:
    """Checks that the count before each storage agrees with the size that the pickle gave it."""
    spans = [ByteSpan(offset - _COUNT_SIZE, _COUNT_SIZE) for offset in offsets.values()]
    counts = visit_spans(file, reader, spans, lambda source, index: source.read(*spans[index]))
    for key, count in zip(offsets, counts, strict=True):
        storage = storages[key]
        if int.from_bytes(count, "little") * storage.itemsize != storage.nbytes:
            raise ValueError("a storage's size doesn't match its tensors")
