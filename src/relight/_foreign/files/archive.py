"""Reads the zip that `torch.save` writes, which is either a whole file or a range of one of DCP's files.

The zip's one top folder holds `data.pkl`, the pickled value, and a record `data/<key>` for each storage.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence

from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.text import shorten
from relight._base.tree import walk
from relight._foreign.files.buffered_reads import BufferedFile, ByteSpan, visit_spans
from relight._foreign.files.checked_file import CheckedFile, Member
from relight._foreign.files.deflated_member import InflatedFile
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import MAX_HEADER, MAX_PICKLE, max_expansion, parsing
from relight._foreign.pickles.tensors import TensorBuilder, View
from relight._foreign.pickles.unpickler import Unpickler
from relight._source.source import Damage
from relight._source.stored_tensors import DataFile

MAGIC = b"PK\x03\x04"
_RECORD_HEADER = struct.Struct("<4s22xHH")  # comes before each record: the magic, and the lengths of name and padding
_BEST_DEFLATION = 1032  # Deflate can't shrink data by a greater factor than this.
_READABLE_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED = 1  # a bit of a record's flags


def read_archive(file: CheckedFile, source: BufferedFile, start: int, size: int) -> FileMetadata:
    """Reads the directory and the pickle of the zip that takes up `size` bytes from `start` in `file`."""
    with parsing(file.path):
        archive = _TorchArchive(file, source, start, size)
    return FileMetadata(archive.value, archive.damage, archive.checksums, archive.classes)


class _TorchArchive:
    """One zip of `torch.save`. It unpickles the value when it is made, and finds each storage when that is read.

    A record is what the zip's directory says about an item. A `Member` is the range of the file that holds that item's
    data. Tensors call back into `_locate` from whichever thread plans a read. Two threads may then look for the same
    member, and both get the one that was found first.
    """

    def __init__(self, file: CheckedFile, source: BufferedFile, start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._stop = start + size
        self._records = _read_directory(file.path, source, start, size)
        self._members: dict[str, Member] = {}
        self._inflated: dict[str, InflatedFile] = {}
        # torch can be told to skip the CRCs, and then writes a zero for each.
        self.checksums = any(record.CRC for record in self._records.values())
        if "byteorder" in self._records and self._read_record(source, "byteorder") != b"little":
            raise UnsupportedFormatError(f"{file.path} is big-endian. Load it with torch.load, and save it again.")

        tensors = TensorBuilder(self._locate)
        unpickler = Unpickler(self._read_record(source, "data.pkl"), tensors.builders(), tensors.load_persistent)
        self.value = unpickler.load()
        self.classes = unpickler.classes
        self._check_storage_sizes(tensors)
        tensors.check_expansion()
        if len(tensors.storages) == 1:
            # Each of DCP's chunks has one storage. Finding it now saves opening the file again for every chunk.
            (key,) = tensors.storages
            self._find_member(source, f"data/{key}")

    def damage(self) -> Iterator[Damage]:
        """Reads every record, and yields each damaged one with the paths of the tensors in it."""
        for name in self._records:
            try:
                self._check_record(name)
            except CorruptCheckpointError as error:
                yield Damage(self._file.path, str(error), self._tensors_in(name))

    def _check_storage_sizes(self, tensors: TensorBuilder) -> None:
        for key, storage in tensors.storages.items():
            record = self._records.get(f"data/{key}")
            if record is None or record.file_size < storage.nbytes:
                raise ValueError(f"its record data/{key} is missing or too short")

    def _tensors_in(self, name: str) -> tuple[str, ...]:
        return tuple(
            path for path, value in walk(self.value) if isinstance(value, View) and f"data/{value.storage.key}" == name
        )

    def _check_record(self, name: str) -> None:
        """Reads a record's data again, even if it has passed before, and raises if it is damaged."""
        member = self._member(name)
        member.verified = False
        record = self._records[name]
        if record.compress_type:
            InflatedFile(self._file, member, record.file_size).finish()
        elif member.crc is None:
            self._file.scan([(member.start, member.stop)])
        else:
            self._file.expect(member)
            self._file.finish()

    def _locate(self, key: str) -> tuple[DataFile, int]:
        """Returns the file and offset of a storage that is about to be read, and has that read check its CRC."""
        name = f"data/{key}"
        member = self._member(name)
        record = self._records[name]
        if record.compress_type:
            if name not in self._inflated:
                self._inflated[name] = InflatedFile(self._file, member, record.file_size)
            return self._inflated[name], 0
        self._file.expect(member)
        return self._file, member.start

    def _member(self, name: str) -> Member:
        if name not in self._members:
            self._find_all_members()
        return self._members[name]

    def _find_all_members(self) -> None:
        """Reads the headers of all the records at once, which takes far fewer requests than one at a time."""
        names = [name for name in self._records if name not in self._members]
        headers = [ByteSpan(self._start + self._records[name].header_offset, _RECORD_HEADER.size) for name in names]
        with self._file.open() as reader, parsing(self._file.path):
            visit_spans(self._file, reader, headers, lambda source, index: self._find_member(source, names[index]))

    def _find_member(self, source: BufferedFile, name: str) -> Member:
        """Reads a record's own header, which alone says where its data starts."""
        record = self._records[name]
        offset = self._start + record.header_offset
        magic, name_size, padding = _RECORD_HEADER.unpack(source.read(offset, _RECORD_HEADER.size))
        start = offset + _RECORD_HEADER.size + name_size + padding
        stop = start + record.compress_size
        if magic != MAGIC or stop > self._stop:
            raise ValueError(f"its record {name} isn't where its directory says")
        crc = record.CRC if self.checksums else None
        return self._members.setdefault(name, Member(name, start, stop, crc))

    def _read_record(self, source: BufferedFile, name: str) -> bytes:
        """Reads, inflates and checks a record that isn't a storage."""
        member = self._find_member(source, name)
        record = self._records[name]
        if record.file_size > min(MAX_PICKLE, max_expansion(record.compress_size)):
            raise ValueError(f"its record {name} claims {record.file_size} bytes, which is over the limit")
        data = source.read(member.start, record.compress_size)
        if record.compress_type:
            # One byte more than it claims is enough to notice a record that is too long.
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, record.file_size + 1)
        if len(data) != record.file_size or member.crc not in (None, zlib.crc32(data)):
            raise ValueError(f"its record {name} doesn't match its checksum")
        return data


def _read_directory(path: str, source: BufferedFile, start: int, size: int) -> dict[str, zipfile.ZipInfo]:
    """Returns the zip's records by their names inside its top folder, having checked that they can be read."""
    try:
        with zipfile.ZipFile(_ZipWindow(source, start, size)) as archive:
            listed = archive.infolist()
    except zipfile.BadZipFile as error:
        raise ValueError(
            "it is cut short, as by an interrupted save or download, or its directory is broken"
        ) from error
    listed.sort(key=lambda record: record.header_offset)
    _check_record_sizes(listed, size)
    top = _top_folder(path, [record.filename for record in listed])
    records = {record.filename.removeprefix(top): record for record in listed if record.filename.startswith(top)}
    if "constants.pkl" in records:
        raise UnsupportedFormatError(
            f"{path} is a TorchScript archive, which is a program. If you trust it, save its weights with "
            "torch.save(torch.jit.load(path).state_dict(), new_path)."
        )
    for name, record in records.items():
        if record.compress_type not in _READABLE_COMPRESSIONS or record.flag_bits & _ENCRYPTED:
            raise ValueError(f"its record {name} is encrypted, or compressed in a way that torch doesn't read")
    return records


def _check_record_sizes(records: Sequence[zipfile.ZipInfo], zip_size: int) -> None:
    """Checks that each record ends before the next starts, and could hold what it claims. They come in file order."""
    ends = [record.header_offset for record in records[1:]] + [zip_size]
    for record, end in zip(records, ends, strict=False):
        latest_start = end - _RECORD_HEADER.size - record.compress_size
        if not 0 <= record.header_offset <= latest_start:
            raise ValueError(f"its record {record.filename} overlaps another, or lies outside the file")
        capacity = record.compress_size
        if record.compress_type:
            capacity *= _BEST_DEFLATION
        if record.compress_type in _READABLE_COMPRESSIONS and record.file_size > capacity:
            raise ValueError(f"its record {record.filename} claims more bytes than it has")


def _top_folder(path: str, names: Sequence[str]) -> str:
    """Returns the folder that holds data.pkl, with its slash. torch names it after the file that it first wrote."""
    for name in names:
        folder, slash, rest = name.partition("/")
        if rest == "data.pkl":
            return folder + slash
    written_by_torch = any(name.endswith(("/byteorder", "/version")) for name in names)
    if written_by_torch:
        raise ValueError("it has no record data.pkl")
    shown = shorten((name[:80] for name in names), limit=3)
    raise UnsupportedFormatError(f"{path} is a zip that torch.save didn't write (of {shown}). Unpack it first.")


class _ZipWindow(io.RawIOBase):
    """Shows a range of a file as a file of its own, so that `zipfile` can find the directory at its end."""

    def __init__(self, source: BufferedFile, start: int, size: int) -> None:
        self._source = source
        self._start = start
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset
        if whence == io.SEEK_CUR:
            position += self._position
        elif whence == io.SEEK_END:
            position += self._size
        if not 0 <= position <= self._size:
            raise zipfile.BadZipFile
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        if size < 0 or size > left:
            size = left
        if size > MAX_HEADER:
            raise ValueError(f"its directory claims {size} bytes, which is over the limit")
        offset = self._start + self._position
        self._position += size
        return self._source.read(offset, size)
