"""Data files that check a zip's CRCs as tensors are read from them."""

import bisect
import dataclasses
import threading
import zlib
from collections.abc import Iterable

from relight._base import progress
from relight._base.memory import ALIGNMENT, allocate, round_up
from relight._base.parallel import run_each
from relight._foreign.files.buffered_reads import reopen
from relight._foreign.files.crc import PartialCrc
from relight._foreign.limits import damaged
from relight._source.stored_tensors import DataFile
from relight._storage import FileReader, Folder


@dataclasses.dataclass(eq=False, slots=True)
class Member:
    """A range of a file that has a CRC of its own."""

    name: str
    start: int
    stop: int
    crc: int | None
    verified: bool = False


class CheckedFile(DataFile):
    """Checks the members that it is told to `expect`, and not the neighbours that a read happens to include."""

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        super().__init__(folder, name, size)
        self._expected: dict[Member, PartialCrc | None] = {}  # None until a read has only part of it
        self._ordered: list[Member] | None = None
        self._lock = threading.Lock()

    def open(self) -> FileReader:
        return reopen(self)

    def expect(self, member: Member) -> None:
        if member.crc is not None and member.start < member.stop and member not in self._expected:
            self._expected[member] = None
            self._ordered = None

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        super().read(reader, start, stop, buffer)
        if (ordered := self._ordered) is None:
            ordered = self._ordered = sorted(self._expected.copy(), key=lambda member: member.start)
        first = bisect.bisect_right(ordered, start, key=lambda member: member.stop)
        last = bisect.bisect_left(ordered, stop, key=lambda member: member.start)
        for member in ordered[first:last]:
            if start <= member.start and member.stop <= stop:
                self._conclude(member, zlib.crc32(buffer[member.start - start : member.stop - start]))
            elif (partial := self._partial(member)) and partial.add(start, buffer[: stop - start]):
                self._conclude(member, partial.value)

    def finish(self) -> None:
        # A member that passed once isn't read again for the sake of each further view of it.
        try:
            partials = [self._partial(member) for member in self._expected if not member.verified]
            self.scan(gap for partial in partials if partial for gap in partial.gaps)
        finally:
            self._expected, self._ordered = {}, None

    def scan(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Reads ranges only to check them."""
        window = round_up(self.folder.read_size)
        reads = [
            (start, min(start + window, stop))
            for first, stop in ranges
            for start in range(first // ALIGNMENT * ALIGNMENT, stop, window)
        ]
        if not reads:
            return
        buffers = [allocate(max(b - a for a, b in reads)) for _ in reads[: self.folder.threads]]

        def read(span: tuple[int, int], thread: int) -> None:
            self.read(reader, *span, buffers[thread][: round_up(span[1] - span[0])])
            progress.advance(span[1] - span[0])

        with self.open() as reader:
            run_each(read, reads, len(buffers))

    def _partial(self, member: Member) -> PartialCrc | None:
        with self._lock:
            if member in self._expected and not self._expected[member]:
                self._expected[member] = PartialCrc(member.start, member.stop)
            return self._expected.get(member)

    def _conclude(self, member: Member, crc: int) -> None:
        self._expected.pop(member, None)
        member.verified = crc == member.crc
        if not member.verified:
            raise damaged(self.path, f"its record {member.name} doesn't match its checksum")
