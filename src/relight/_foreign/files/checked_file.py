"""Data files that check a zip's CRCs as tensors are read from them."""

import bisect
import dataclasses
import threading
import zlib
from collections.abc import Iterable

from relight._base import progress
from relight._base.memory import ALIGNMENT, allocate, round_up
from relight._base.parallel import run_each
from relight._foreign.files.buffered_reads import ByteSpan, reopen
from relight._foreign.files.crc import PartialCrc
from relight._foreign.limits import damaged
from relight._source.stored_tensors import DataFile
from relight._storage import FileReader, Folder


@dataclasses.dataclass(eq=False, slots=True)
class Member:
    """The range of a zip that holds one record's data."""

    name: str
    start: int
    stop: int
    crc: int | None  # None if the zip was written without CRCs
    verified: bool = False


class CheckedFile(DataFile):
    """A data file that checks the CRCs of a zip's members from the bytes that are being read anyway.

    It checks only the members that it has been told to `expect`, so damage in a neighbour that a read happens to
    include stops nobody. Many threads may call `expect` and `read` at once. `finish` is for after they have returned.
    """

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        super().__init__(folder, name, size)
        # The members whose check is still to come. One gets a PartialCrc when a read covers only some of it.
        self._expected: dict[Member, PartialCrc | None] = {}
        self._in_file_order: list[Member] = []
        self._needs_sorting = False  # whether `_in_file_order` may lack an expected member
        self._lock = threading.Lock()  # keeps two threads from both sorting, or making a PartialCrc for one member

    def open(self) -> FileReader:
        return reopen(self)

    def expect(self, member: Member) -> None:
        """Has the coming reads, or else `finish`, check `member`."""
        can_be_checked = member.crc is not None and member.start < member.stop
        if can_be_checked and member not in self._expected:
            self._expected.setdefault(member, None)  # Another thread may have just begun its CRC.
            self._needs_sorting = True

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        super().read(reader, start, stop, buffer)
        self.note(start, stop, buffer)

    def note(self, start: int, stop: int, buffer: memoryview) -> None:
        for member in self._expected_between(start, stop):
            if start <= member.start and member.stop <= stop:
                self._verify(member, zlib.crc32(buffer[member.start - start : member.stop - start]))
                continue
            partial = self._partial_crc(member)
            if partial is None:
                continue
            is_complete = partial.add(start, buffer[: stop - start])
            if is_complete:
                self._verify(member, partial.value)

    def finish(self) -> None:
        """Reads whatever the reads so far have left out of the expected members, which completes their checks."""
        try:
            # A member that has passed once isn't read again for the sake of each further view of it.
            partials = [self._partial_crc(member) for member in self._expected if not member.verified]
            self.scan(gap for partial in partials if partial for gap in partial.gaps)
        finally:
            self._expected = {}
            self._in_file_order = []

    def scan(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Reads each (start, stop) range in parallel, only to check it, and keeps none of the bytes."""
        window = round_up(self.folder.read_size)
        reads = []
        for range_start, range_stop in ranges:
            aligned_start = range_start // ALIGNMENT * ALIGNMENT
            for start in range(aligned_start, range_stop, window):
                reads.append(ByteSpan(start, min(window, range_stop - start)))
        if not reads:
            return
        threads = min(len(reads), self.folder.threads)
        longest = max(span.size for span in reads)
        buffers = [allocate(longest) for _ in range(threads)]

        def read(span: ByteSpan, thread: int) -> None:
            self.read(reader, span.offset, span.offset + span.size, buffers[thread][: round_up(span.size)])
            progress.advance(span.size)

        with self.open() as reader:
            run_each(read, reads, threads)

    def _expected_between(self, start: int, stop: int) -> list[Member]:
        with self._lock:
            if self._needs_sorting:
                # Other threads add and remove members meanwhile. So the flag is cleared first, and the dict is copied.
                self._needs_sorting = False
                self._in_file_order = sorted(self._expected.copy(), key=lambda member: member.start)
            members = self._in_file_order
        first = bisect.bisect_right(members, start, key=lambda member: member.stop)
        last = bisect.bisect_left(members, stop, key=lambda member: member.start)
        return members[first:last]

    def _partial_crc(self, member: Member) -> PartialCrc | None:
        """Returns the CRC so far of `member`, starting one if need be, or None if its check is already over."""
        with self._lock:
            if member in self._expected and not self._expected[member]:
                self._expected[member] = PartialCrc(member.start, member.stop)
            return self._expected.get(member)

    def _verify(self, member: Member, crc: int) -> None:
        self._expected.pop(member, None)
        member.verified = crc == member.crc
        if not member.verified:
            raise damaged(self.path, f"its record {member.name} doesn't match its checksum")
