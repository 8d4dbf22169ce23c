"""A deflated member of a zip. torch writes none, but reads them, so people compress their checkpoints."""

import threading
import zlib
from typing import Any, NamedTuple

from relight._foreign.files.checked_file import Member
from relight._foreign.limits import parsing
from relight._source.stored_tensors import DataFile
from relight._storage import FileReader

_STEP = 4 << 20  # inflated bytes between the places that a read can start from
_INPUT = 128 << 10  # each place keeps what was left of this


class _Place(NamedTuple):
    consumed: int
    crc: int
    inflater: Any


class InflatedFile(DataFile):
    """The member's content, as if it were a file."""

    def __init__(self, archive: DataFile, member: Member, size: int) -> None:
        super().__init__(archive.folder, archive.name, size)
        self._archive, self._member = archive, member
        self._places = [_Place(member.start, 0, None)]
        self._lock = threading.Lock()

    def open(self) -> FileReader:
        return self._archive.open()

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        with self._lock, parsing(self.path):
            for step in range(min(start // _STEP, len(self._places) - 1), (stop - 1) // _STEP + 1):
                data, origin = self._inflate(reader, step), step * _STEP
                a, b = max(start, origin), min(stop, origin + len(data))
                if a < b:
                    buffer[a - start : b - start] = data[a - origin : b - origin]

    def finish(self) -> None:
        if self.size and not self._member.verified:
            with self.open() as reader:
                self.read(reader, self.size - 1, self.size, memoryview(bytearray(1)))

    def _inflate(self, reader: FileReader, step: int) -> bytearray:
        consumed, crc, inflater = self._places[step]
        inflater = inflater.copy() if inflater else zlib.decompressobj(-zlib.MAX_WBITS)
        data, size = bytearray(), min(_STEP, self.size - step * _STEP)
        while len(data) < size:
            deflated = reader.read(consumed, min(_INPUT, self._member.stop - consumed))
            more = inflater.decompress(deflated, size - len(data))
            if not more and (not deflated or inflater.eof):
                raise ValueError(f"its record {self._member.name} is cut short")
            consumed += len(deflated) - len(inflater.unconsumed_tail)
            data += more
        crc = zlib.crc32(data, crc)
        if step * _STEP + size == self.size:
            self._member.verified = self._member.crc in (None, crc)
            if not self._member.verified:
                raise ValueError(f"its record {self._member.name} doesn't match its checksum")
        elif step + 1 == len(self._places):
            self._places.append(_Place(consumed, crc, inflater))
        return data
