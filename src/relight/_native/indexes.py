"""Finds where the bytes of a stored tensor are, and reads only the indexes that this takes."""

import math
import threading
from collections.abc import Iterator, Sequence

import torch

from relight._base import progress
from relight._base.boxes import Box, Shape
from relight._base.checksums import BLOCK_SIZE, DIGEST_SIZE
from relight._base.errors import CheckpointNotFoundError, CorruptCheckpointError
from relight._base.memory import allocate, round_up
from relight._base.parallel import run_each
from relight._native import checked_reads, schema
from relight._native.commits import Commit
from relight._native.schema import Chunk, File, Index, Layout, Share
from relight._source.source import Damage
from relight._source.stored_tensors import DataFile, Piece, StoredTensor
from relight._storage import FileReader


class Indexes:
    """The indexes and the layout of one checkpoint, each read on first use. Any thread may ask."""

    def __init__(self, commit: Commit) -> None:
        self.commit = commit
        self._indexes: dict[int, Index] = {}
        self._chunks: dict[int, dict[tuple[str, Box | None], tuple[NativeFile, int]]] = {}
        self._layout: Layout | None = None
        self._overlaps: dict[tuple[int, Box], list[Share]] = {}
        self._lock = threading.RLock()

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = checked_reads.read_layout(self.commit)
        return self._layout

    def index(self, writer: int) -> Index:
        with self._lock:
            if writer not in self._indexes:
                self._indexes[writer] = checked_reads.read_index(self.commit, writer)
            return self._indexes[writer]

    def place(self, writer: int, tensor: str, box: Box | None) -> "tuple[NativeFile, int]":
        """The file and the position at which `writer` put that box of a tensor."""
        if writer not in self._chunks:
            with self._lock:
                files = [NativeFile(self.commit, file) for file in self.index(writer).files]
                found = {(chunk.tensor, chunk.box): (file, chunk.position) for file in files for chunk in file.chunks()}
                self._chunks.setdefault(writer, found)
        if place := self._chunks[writer].get((tensor, box)):
            return place
        raise schema.corrupt(self.commit.folder.location, f"has no place for {tensor} in the index of rank {writer}")

    def shares(self, split: int, box: Box) -> list[Share]:
        """The shares of a split that overlap `box`. Many tensors are asked for alike, so answers are remembered."""
        if (split, box) not in self._overlaps:
            self._overlaps[split, box] = [share for share in self.layout.splits[split] if _overlaps(share, box)]
        return self._overlaps[split, box]


def _overlaps(share: Share, box: Box) -> bool:
    if share.box is None:
        return True
    has_same_dimensions = len(share.box.offset) == len(share.box.size) == len(box.size)
    return has_same_dimensions and bool(share.box.overlap(box))


class NativeTensor(StoredTensor):
    """A tensor in one of our checkpoints. `key` is its name, and whose copy it is if the ranks' copies differed."""

    def __init__(self, indexes: Indexes, key: tuple[str, int | None], dtype: torch.dtype, shape: Shape, device: str):
        self._indexes = indexes
        self._name, self._rank = key
        self.dtype = dtype
        self.shape = shape
        self.device = device

    def boxes(self) -> Sequence[Box]:
        whole = Box.whole(self.shape)
        return [box or whole for box, _ in self._writers(whole)]

    def pieces(self, box: Box) -> Sequence[Piece]:
        pieces = []
        for part, writer in self._writers(box):
            if writer is None:
                raise CheckpointNotFoundError(
                    f"{self._indexes.commit.folder} is one node's folder, and lacks a part of {self._name}. With "
                    "each_node=True, a rank has to resume on a node that has its shards."
                )
            file, position = self._indexes.place(writer, self._name, part)
            if part is None:
                part = box if box.size == self.shape else Box.whole(self.shape)
            if position + math.prod(part.size) * self.dtype.itemsize > file.size:
                raise schema.corrupt(file.path, f"is too small for {self._name}")
            pieces.append(Piece(part, file, position))
        return pieces

    def was_held(self, box: Box, rank: int) -> bool:
        place = self._indexes.layout.tensors.get(self._name)
        if place is None or not box.numel:
            return True
        split, _ = place
        whole = Box.whole(self.shape)
        return any((share.box or whole) == box and rank in share.ranks for share in self._indexes.shares(split, box))

    def _writers(self, box: Box) -> list[tuple[Box | None, int | None]]:
        """Each stored box that overlaps `box`, with the rank that wrote it into this folder, if one did."""
        layout = self._indexes.layout
        present = self._indexes.commit.root.indexes
        if self._name not in layout.tensors:
            return [(None, next(iter(present)))]
        split, turn = layout.tensors[self._name]
        family = None if self._rank is None else checked_reads.family_in(layout.splits[split], self._rank)
        return [
            (share.box, checked_reads.writer_of(share, turn, family, present))
            for share in self._indexes.shares(split, box)
            if family is None or family in share.families
        ]


class NativeFile(DataFile):
    """One of our data files. Every block is checked against its digest as it is read."""

    block_size = BLOCK_SIZE

    def __init__(self, commit: Commit, file: File) -> None:
        super().__init__(commit.folder, file.name, file.size)
        self._commit = commit
        self._file = file

    def chunks(self) -> list[Chunk]:
        return schema.parse(self._file.chunks, list[Chunk], f"The index of {self.path}")

    def open(self) -> FileReader:
        return checked_reads.open_data(self._commit, self._file)

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        checked_reads.read_blocks(self._commit, self._file, reader, start, stop, buffer)

    def damage(self) -> Iterator[Damage]:
        """Reads every block. If any is bad, it yields the first problem and the tensors that are hit."""
        buffers: dict[int, memoryview] = {}

        def check(start: int, thread: int) -> str | None:
            stop = min(start + BLOCK_SIZE, self.size)
            if thread not in buffers:
                buffers[thread] = allocate(min(BLOCK_SIZE, self.size))
            progress.advance(stop - start)
            try:
                self.read(reader, start, stop, buffers[thread][: round_up(stop - start)])
            except CorruptCheckpointError as error:
                return str(error)
            return None

        try:
            with self.open() as reader:
                problems = run_each(check, range(0, self.size, BLOCK_SIZE), self.folder.threads)
        except CorruptCheckpointError as error:
            problems = [str(error)] * (len(self._file.digests) // DIGEST_SIZE)
        if problem := next(filter(None, problems), None):
            chunks = self.chunks()
            ends = [chunk.position for chunk in chunks[1:]] + [self.size]
            hit = (
                chunk.tensor
                for chunk, end in zip(chunks, ends, strict=False)
                if any(problems[chunk.position // BLOCK_SIZE : schema.block_count(end)])
            )
            yield Damage(self.path, problem, tuple(dict.fromkeys(hit)))
