"""Reads a deflated member of a zip. torch never writes one, but it reads them, so people compress their checkpoints."""

import threading
import zlib
from typing import NamedTuple

from relight._foreign.files.checked_file import Member
from relight._foreign.limits import parsing
from relight._source.stored_tensors import DataFile
from relight._storage import FileReader

_SEGMENT_SIZE = 4 << 20  # inflated bytes between the points that a read can start from
_INPUT_SIZE = 128 << 10  # deflated bytes in one request; small, because each saved inflater keeps its unused input


class _RestartPoint(NamedTuple):
    """What it takes to inflate from the start of one segment."""

    offset: int  # of the next deflated byte, in the zip's file
    crc: int  # of everything that was inflated before this point
    inflater: "zlib._Decompress | None"  # None for the first segment


class InflatedFile(DataFile):
    """Shows the inflated content of a member as if it were a file.

    Deflated data can only be read from its beginning, so this keeps a restart point for each segment that it has
    reached. Any thread may call `read`, and they take turns.
    """

    def __init__(self, archive: DataFile, member: Member, size: int) -> None:
        super().__init__(archive.folder, archive.name, size)
        self._archive = archive
        self._member = member
        self._restart_points = [_RestartPoint(member.start, 0, None)]
        self._lock = threading.Lock()

    def open(self) -> FileReader:
        return self._archive.open()

    def content_name(self) -> None:
        return None

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        with self._lock, parsing(self.path):
            furthest_reached = len(self._restart_points) - 1
            first_segment = min(start // _SEGMENT_SIZE, furthest_reached)
            last_segment = (stop - 1) // _SEGMENT_SIZE
            for segment in range(first_segment, last_segment + 1):
                data = self._inflate(reader, segment)
                origin = segment * _SEGMENT_SIZE
                low = max(start, origin)
                high = min(stop, origin + len(data))
                if low < high:
                    buffer[low - start : high - start] = data[low - origin : high - origin]

    def finish(self) -> None:
        """Reads the last byte, since the CRC can only be checked by inflating to the end."""
        if self.size and not self._member.verified:
            with self.open() as reader:
                self.read(reader, self.size - 1, self.size, memoryview(bytearray(1)))

    def _inflate(self, reader: FileReader, segment: int) -> bytearray:
        """Inflates one segment. It also notes where the next one starts, or after the last one checks the CRC."""
        offset, crc, saved_inflater = self._restart_points[segment]
        inflater = saved_inflater.copy() if saved_inflater else zlib.decompressobj(-zlib.MAX_WBITS)
        bytes_left = self.size - segment * _SEGMENT_SIZE
        size = min(_SEGMENT_SIZE, bytes_left)
        data = bytearray()
        while len(data) < size:
            deflated = reader.read(offset, min(_INPUT_SIZE, self._member.stop - offset))
            inflated = inflater.decompress(deflated, size - len(data))
            is_exhausted = not deflated or inflater.eof
            if is_exhausted and not inflated:
                raise ValueError(f"its record {self._member.name} is cut short")
            offset += len(deflated) - len(inflater.unconsumed_tail)
            data += inflated
        crc = zlib.crc32(data, crc)
        if size == bytes_left:
            self._member.verified = self._member.crc in (None, crc)
            if not self._member.verified:
                raise ValueError(f"its record {self._member.name} doesn't match its checksum")
        elif segment + 1 == len(self._restart_points):
            self._restart_points.append(_RestartPoint(offset, crc, inflater))
        return data
