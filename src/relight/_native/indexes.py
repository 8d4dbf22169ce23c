"""Finds where the bytes of a stored tensor are, and reads only the indexes that this takes."""

import functools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence

import torch

from relight._base import progress
from relight._base.boxes import Box, Shape
from relight._base.checksums import BLOCK_SIZE, DIGEST_SIZE
from relight._base.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from relight._base.memory import allocate, round_up
from relight._base.parallel import run_each
from relight._native import checked_reads, partitioner, schema
from relight._native.commits import Commit
from relight._native.copy_set import ITS_ROOT, UNREADABLE, Copy, CopySet, gravest
from relight._native.schema import Chunk, File, Index, Layout, Share
from relight._ranks.wording import name_ranks
from relight._source.source import Damage
from relight._source.stored_tensors import DataFile, Piece, StoredTensor
from relight._storage import FileReader


class Indexes:
    """The indexes and the layout of one checkpoint, each read on first use from the nearest sound copy.

    Any thread may ask.
    """

    def __init__(self, copies: CopySet, commit: Commit) -> None:
        self.copies = copies
        self.commit = commit
        self._indexes: dict[int, Index] = {}
        self._chunks: dict[tuple[Copy, int], dict[tuple[str, Box | None], tuple[NativeFile, int]]] = {}
        self._layout: Layout | None = None
        self._overlaps: dict[tuple[int, Box], list[Share]] = {}
        self._lock = threading.RLock()

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            name = schema.index_name(self.commit.root.attempt, None)
            self._layout = self.copies.first_sound(self.copies.copies, name, checked_reads.read_layout)
        return self._layout

    def index(self, writer: int) -> Index:
        with self._lock:
            if writer not in self._indexes:
                self._indexes[writer] = self.copies.first_sound(
                    self.copies.with_part_of(writer),
                    schema.index_name(self.commit.root.attempt, writer),
                    lambda commit: checked_reads.read_index(commit, writer),
                )
            return self._indexes[writer]

    def place(self, writers: Iterable[tuple[Copy, int]], tensor: str, box: Box | None) -> "tuple[NativeFile, int]":
        """The file and the position of that box of a tensor, in the first copy that isn't known to fail.

        `writers` pairs each copy with the rank that wrote the box there.
        """
        is_only_copy = len(self.copies.copies) == 1
        problems: list[CheckpointError] = []
        skipped = None
        for copy, writer in writers:
            try:
                place = (self._chunks.get((copy, writer)) or self._read_chunks(copy, writer)).get((tensor, box))
            except UNREADABLE as error:
                problems.append(error)
                continue
            if place is None:
                problem = f"has no place for {tensor} in the index of rank {writer}"
                raise schema.corrupt(self.commit.location, problem)
            file, _ = place
            if not file.was_copied:
                skipped = file
            elif is_only_copy or file.name not in copy.problems:
                return place
            else:
                problems.append(copy.problems[file.name])
        if skipped:
            problems.append(schema.corrupt(skipped.path, "is missing"))
        if problems:
            raise gravest(problems)
        raise self.incomplete(f"a part of {tensor}")

    @functools.cached_property
    def sole_places(self) -> "dict[tuple[str, Box | None], tuple[NativeFile, int]]":
        """Every place, if there is no writer or copy to choose among. Otherwise it is empty, and `place` has to."""
        copies = self.copies
        if self.commit.root.layout or len(copies.copies) != 1 or list(copies.present) != [0]:
            return {}
        [copy] = copies.copies
        return self._read_chunks(copy, 0) if copy.commit().files is None else {}

    def incomplete(self, what: str) -> CheckpointNotFoundError:
        """The error for something that only lost ranks wrote. `what` follows the word "lacks"."""
        is_joined = self.commit.joined_at or len(self.copies.copies) > 1
        kind = "has only some nodes' parts" if is_joined else "is one node's folder"
        return CheckpointNotFoundError(
            f"{self.commit.location} {kind}, and lacks {what}. What {name_ranks(self.copies.lost)} wrote is not there. "
            "Open a mirror that has every node's parts, or resume with each_node=True on the nodes that have them."
        )

    def _read_chunks(self, copy: Copy, writer: int) -> "dict[tuple[str, Box | None], tuple[NativeFile, int]]":
        with self._lock:
            if ITS_ROOT in copy.problems:
                raise gravest([copy.problems[ITS_ROOT]])
            files = [NativeFile(copy, file) for file in self.index(writer).files]
            found = {(chunk.tensor, chunk.box): (file, chunk.position) for file in files for chunk in file.chunks()}
            return self._chunks.setdefault((copy, writer), found)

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
        # One process may have saved thousands of small tensors, and each is asked for whole.
        place = self._indexes.sole_places.get((self._name, None))
        if place and box.size == self.shape:
            file, position = place
            if position + math.prod(self.shape) * self.dtype.itemsize <= file.size:
                return (Piece(box, file, position),)
        pieces = []
        for part, writers in self._writers(box):
            file, position = self._indexes.place(writers, self._name, part)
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

    def _writers(self, box: Box) -> list[tuple[Box | None, Iterable[tuple[Copy, int]]]]:
        """Each stored box that overlaps `box`, with the copies that have it and the rank that wrote it into each."""
        layout = self._indexes.layout
        copies = self._indexes.copies
        if self._name not in layout.tensors:
            only = next(iter(copies.present))
            return [(None, [(copy, only) for copy in copies.copies])]
        split, turn = layout.tensors[self._name]
        family = None if self._rank is None else partitioner.family_in(layout.splits[split], self._rank)
        return [
            (share.box, _writers_in(copies.holding(share), share, turn, family))
            for share in self._indexes.shares(split, box)
            if family is None or family in share.families
        ]


def _writers_in(copies: Sequence[Copy], share: Share, turn: int, family: int | None) -> Iterator[tuple[Copy, int]]:
    """Every node that held a box wrote it, so a replica on another node is as good as a copy."""
    for copy in copies:
        writer = partitioner.writer_in_turn(share, turn, family, copy.node)
        if writer is not None and writer in copy.writers:
            yield copy, writer


class NativeFile(DataFile):
    """One of our data files. Every block is checked against its digest as it is read."""

    block_size = BLOCK_SIZE

    def __init__(self, copy: Copy, file: File) -> None:
        commit = copy.commit()
        super().__init__(commit.folder, file.name, file.size)
        self.was_copied = commit.files is None or file.name in commit.files
        self._copy = copy
        self._commit = commit
        self._file = file

    def chunks(self) -> list[Chunk]:
        return schema.parse(self._file.chunks, list[Chunk], f"The index of {self.path}")

    def open(self) -> FileReader:
        return self._copy.attempt(self.name, lambda: checked_reads.open_data(self._commit, self._file))

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        commit, file = self._commit, self._file
        self._copy.attempt(self.name, lambda: checked_reads.read_blocks(commit, file, reader, start, stop, buffer))

    def in_place(self, reader: FileReader, start: int, stop: int) -> memoryview | None:
        commit, file = self._commit, self._file
        return self._copy.attempt(self.name, lambda: checked_reads.mapped_blocks(commit, file, reader, start, stop))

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
