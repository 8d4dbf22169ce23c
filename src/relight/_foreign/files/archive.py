"""The zip layout of `torch.save`: a whole file, or a range of one of DCP's."""

import io
import itertools
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.tree import walk
from relight._foreign.files.buffered_reads import Buffered, visit_spans
from relight._foreign.files.checked_file import CheckedFile, Member
from relight._foreign.files.deflated_member import InflatedFile
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import MAX_HEADER, MAX_PICKLE, max_expansion, parsing
from relight._foreign.pickles.tensors import Tensors, View
from relight._foreign.pickles.unpickler import Unpickler
from relight._source.source import Damage
from relight._source.stored_tensors import DataFile

MAGIC = b"PK\x03\x04"
_HEADER = struct.Struct("<4s22xHH")  # before each record: the magic, and the lengths of its name and padding
_BEST_DEFLATION = 1032


def read_archive(file: CheckedFile, source: Buffered, start: int, size: int) -> FileMetadata:
    with parsing(file.path):
        archive = _Archive(file, source, start, size)
    return FileMetadata(archive.value, archive.damage, archive.checksums, archive.classes)


class _Archive:
    def __init__(self, file: CheckedFile, source: Buffered, start: int, size: int) -> None:
        self._file, self._start, self._stop = file, start, start + size
        self._records = _directory(file.path, source, start, size)
        self._members: dict[str, Member] = {}
        self._inflated: dict[str, InflatedFile] = {}
        self.checksums = any(record.CRC for record in self._records.values())  # torch can be told to write zeros
        if "byteorder" in self._records and self._read(source, "byteorder") != b"little":
            raise UnsupportedFormatError(f"{file.path} is big-endian. Load it with torch.load, and save it again.")
        tensors = Tensors(self._locate)
        unpickler = Unpickler(self._read(source, "data.pkl"), tensors.builders(), tensors.persistent)
        self.value, self.classes = unpickler.load(), unpickler.classes
        for key, storage in tensors.storages.items():
            record = self._records.get(f"data/{key}")
            if record is None or record.file_size < storage.nbytes:
                raise ValueError(f"its record data/{key} is missing or too short")
        tensors.check_expansion()
        if len(tensors.storages) == 1:  # as in each of DCP's chunks, where this saves opening the file again
            self._find(source, f"data/{next(iter(tensors.storages))}")

    def damage(self) -> Iterator[Damage]:
        for name in self._records:
            try:
                self._check(name)
            except CorruptCheckpointError as error:
                views = ((path, value) for path, value in walk(self.value) if isinstance(value, View))
                paths = tuple(path for path, view in views if f"data/{view.storage.key}" == name)
                yield Damage(self._file.path, str(error), paths)

    def _check(self, name: str) -> None:
        member = self._member(name)
        member.verified = False
        if self._records[name].compress_type:
            InflatedFile(self._file, member, self._records[name].file_size).finish()
        elif member.crc is None:
            self._file.scan([(member.start, member.stop)])
        else:
            self._file.expect(member)
            self._file.finish()

    def _locate(self, key: str) -> tuple[DataFile, int]:
        name = f"data/{key}"
        member, record = self._member(name), self._records[name]
        if record.compress_type:
            if name not in self._inflated:
                self._inflated[name] = InflatedFile(self._file, member, record.file_size)
            return self._inflated[name], 0
        self._file.expect(member)
        return self._file, member.start

    def _member(self, name: str) -> Member:
        """Only a record's own header says where its data starts. The first need reads them all, in few requests."""
        if name not in self._members:
            names = [other for other in self._records if other not in self._members]
            spans = [(self._start + self._records[other].header_offset, _HEADER.size) for other in names]
            with self._file.open() as reader, parsing(self._file.path):
                visit_spans(self._file, reader, spans, lambda source, index: self._find(source, names[index]))
        return self._members[name]

    def _find(self, source: Buffered, name: str) -> Member:
        record = self._records[name]
        offset = self._start + record.header_offset
        magic, name_size, padding = _HEADER.unpack(source.read(offset, _HEADER.size))
        start = offset + _HEADER.size + name_size + padding
        if magic != MAGIC or start + record.compress_size > self._stop:
            raise ValueError(f"its record {name} isn't where its directory says")
        member = Member(name, start, start + record.compress_size, record.CRC if self.checksums else None)
        return self._members.setdefault(name, member)

    def _read(self, source: Buffered, name: str) -> bytes:
        member, record = self._find(source, name), self._records[name]
        if record.file_size > min(MAX_PICKLE, max_expansion(record.compress_size)):
            raise ValueError(f"its record {name} claims {record.file_size} bytes, which is over the limit")
        data = source.read(member.start, record.compress_size)
        if record.compress_type:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, record.file_size + 1)
        if len(data) != record.file_size or member.crc not in (None, zlib.crc32(data)):
            raise ValueError(f"its record {name} doesn't match its checksum")
        return data


def _directory(path: str, source: Buffered, start: int, size: int) -> dict[str, zipfile.ZipInfo]:
    """The records, by their names inside the top folder."""
    try:
        with zipfile.ZipFile(_Range(source, start, size)) as archive:
            listed = archive.infolist()
    except zipfile.BadZipFile as error:
        raise ValueError(
            "it is cut short, as by an interrupted save or download, or its directory is broken"
        ) from error
    listed.sort(key=lambda record: record.header_offset)
    ends = [record.header_offset for record in listed[1:]] + [size]
    for record, end in zip(listed, ends, strict=False):
        most = record.compress_size * (_BEST_DEFLATION if record.compress_type else 1)
        if not 0 <= record.header_offset <= end - _HEADER.size - record.compress_size:
            raise ValueError(f"its record {record.filename} overlaps another, or lies outside the file")
        if record.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) and record.file_size > most:
            raise ValueError(f"its record {record.filename} claims more bytes than it has")
    names = [record.filename for record in listed]
    top = next((name.removesuffix("data.pkl") for name in names if name.partition("/")[2] == "data.pkl"), None)
    if top is None:
        if any(name.endswith(("/byteorder", "/version")) for name in names):
            raise ValueError("it has no record data.pkl")
        shown = ", ".join(name[:80] for name in itertools.islice(names, 3))
        raise UnsupportedFormatError(f"{path} is a zip that torch.save didn't write (of {shown}). Unpack it first.")
    records = {record.filename.removeprefix(top): record for record in listed if record.filename.startswith(top)}
    if "constants.pkl" in records:
        raise UnsupportedFormatError(
            f"{path} is a TorchScript archive, which is a program. If you trust it, save its weights with "
            "torch.save(torch.jit.load(path).state_dict(), new_path)."
        )
    for name, record in records.items():
        if record.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or record.flag_bits & 1:
            raise ValueError(f"its record {name} is encrypted, or compressed in a way that torch doesn't read")
    return records


class _Range(io.RawIOBase):
    """Part of a file, for `zipfile` to find the directory in."""

    def __init__(self, source: Buffered, start: int, size: int) -> None:
        self._source, self._start, self._size, self._position = source, start, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if not 0 <= position <= self._size:
            raise zipfile.BadZipFile
        self._position = position
        return position

    def read(self, size: Any = -1) -> bytes:
        left = self._size - self._position
        size = left if size < 0 else min(size, left)
        if size > MAX_HEADER:
            raise ValueError(f"its directory claims {size} bytes, which is over the limit")
        self._position += size
        return self._source.read(self._start + self._position - size, size)
