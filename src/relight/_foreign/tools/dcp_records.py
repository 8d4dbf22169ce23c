"""The data files of a DCP folder, and the tensors that are put together from their records.

A record is a range of a data file that holds one value, or one chunk of a tensor. It is normally a `torch.save` zip.
In DCP's safetensors mode, a file ends with one block of safetensors data, and its chunks are "raw" records in that.
"""

import dataclasses
import itertools
import threading
from collections.abc import Iterator, Sequence

import torch

from relight._base.boxes import Box, Shape
from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.tree import Node
from relight._foreign.files.archive import MAGIC, read_archive
from relight._foreign.files.buffered_reads import NEARBY, BufferedFile, ByteSpan, visit_spans
from relight._foreign.files.checked_file import CheckedFile
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.files.safetensors import read_safetensors
from relight._foreign.limits import damaged, parsing
from relight._foreign.pickles.plain_tree import unwrapped
from relight._source.source import Damage
from relight._source.stored_tensors import Piece, StoredTensor


@dataclasses.dataclass(eq=False, slots=True)
class DcpRecord:
    """Says where one value or chunk is. Its `DcpFile` reads it, and keeps the result."""

    file: "DcpFile"
    key: str  # the flattened name of the value or tensor
    offset: int  # For a raw record, this is where the whole block of safetensors data starts.
    length: int
    is_chunk: bool
    is_raw: bool = False

    def read(self) -> FileMetadata:
        return self.file.read(self)


class DcpFile:
    """One data file. It owns its records' metadata, which it reads when one of them is first needed.

    The thread that opens the folder adds the `records`, and calls `check_records` and `load`. After that, any thread
    may call `read`.
    """

    def __init__(self, data: CheckedFile) -> None:
        self.data = data
        self.records: list[DcpRecord] = []
        self._loaded: dict[DcpRecord, FileMetadata | str] = {}  # A string says what is wrong with the record.
        self._loading = threading.Lock()  # Without it, each thread of a conversion would load all the records.

    def check_records(self) -> None:
        """Sorts the records into file order, and raises ValueError if two claim the same bytes."""
        self.records.sort(key=lambda record: (record.offset, record.is_raw))
        zips = [record for record in self.records if not record.is_raw]
        raw = [record for record in self.records if record.is_raw]
        # The raw records share one offset, after the zips, and are told apart by their keys.
        neighbours = itertools.pairwise(zips + raw[:1])
        overlap = any(first.offset + first.length > second.offset for first, second in neighbours)
        repeats_a_key = len({record.key for record in raw}) < len(raw)
        if overlap or repeats_a_key:
            raise ValueError(f"two values overlap in {self.data.name}")

    def read(self, record: DcpRecord) -> FileMetadata:
        """Returns a record's metadata, or raises `CorruptCheckpointError` if that record is damaged."""
        if record not in self._loaded:
            # Whoever wants one chunk of a file soon wants the others, and fetching them together is far cheaper.
            with self._loading:
                self.load(self.records)
        loaded = self._loaded[record]
        if isinstance(loaded, str):
            raise CorruptCheckpointError(loaded)
        return loaded

    def load(self, records: Sequence[DcpRecord]) -> None:
        """Reads the metadata of those records that haven't been read. A damaged zip keeps its error for `read`."""
        unread = [record for record in records if record not in self._loaded]
        raw = [record for record in unread if record.is_raw]
        zips = [record for record in unread if not record.is_raw]
        if raw:
            self._load_raw(raw)
        if zips:
            self._load_zips(zips)

    def damage(self) -> Iterator[Damage]:
        for record in self.records:
            try:
                for found in self.read(record).damage():
                    yield found._replace(tensors=(record.key,))
            except CorruptCheckpointError as error:
                yield Damage(self.data.path, str(error), (record.key,))

    def _load_raw(self, records: Sequence[DcpRecord]) -> None:
        first = records[0]
        with self.data.open() as reader, parsing(self.data.path):
            block = read_safetensors(self.data, reader, first.offset)
            for record in records:
                # Checking the block reads the whole file, so only one of its records does that.
                damage = block.damage if record is first else _no_damage
                self._loaded[record] = FileMetadata(block.value[record.key], damage)

    def _load_zips(self, records: Sequence[DcpRecord]) -> None:
        def load_zip(source: BufferedFile, index: int) -> None:
            record = records[index]
            try:
                if source.read(record.offset, len(MAGIC)) != MAGIC:
                    raise damaged(self.data.path, f"{record.key} isn't where .metadata says")
                self._loaded[record] = read_archive(self.data, source, record.offset, record.length)
            except (CorruptCheckpointError, UnsupportedFormatError) as error:
                self._loaded[record] = str(error)

        spans = [_span_to_prefetch(record) for record in records]
        with self.data.open() as reader, parsing(self.data.path):
            visit_spans(self.data, reader, spans, load_zip)


class ChunkedTensor(StoredTensor):
    """A tensor that DCP stored as one record for each of its boxes."""

    def __init__(self, dtype: torch.dtype, shape: Shape, chunks: dict[Box, DcpRecord]) -> None:
        self.dtype = dtype
        self.shape = shape
        self._chunks = chunks

    def boxes(self) -> Sequence[Box]:
        return list(self._chunks)

    def pieces(self, box: Box) -> Sequence[Piece]:
        return [self._piece(chunk, record) for chunk, record in self._chunks.items() if chunk.overlap(box)]

    def _piece(self, box: Box, record: DcpRecord) -> Piece:
        """Finds the bytes of the chunk at `box`, having checked that its record holds what the index says."""
        chunk = unwrapped(record.read().value)
        path = record.file.data.path
        if isinstance(chunk, Node):
            raise UnsupportedFormatError(f"{record.key} in {path} is {chunk.kind}. Read it with dcp.load.")
        if not isinstance(chunk, StoredTensor) or chunk.dtype != self.dtype or chunk.shape != box.size:
            raise damaged(path, f"a chunk of {record.key} isn't what .metadata says")
        # The index doesn't have these two flags, so they are known only once a chunk has been read.
        self.conjugate = chunk.conjugate
        self.negative = chunk.negative
        piece = chunk.pieces(Box.whole(box.size))[0]
        return piece._replace(box=box)


def _span_to_prefetch(record: DcpRecord) -> ByteSpan:
    """Returns all of a small zip, but only the start of a large one, which is mostly its tensor."""
    if record.length < NEARBY:
        return ByteSpan(record.offset, record.length)
    return ByteSpan(record.offset, len(MAGIC))


def _no_damage() -> Iterator[Damage]:
    return iter(())
