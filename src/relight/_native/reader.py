"""Reads one of our checkpoints. An index is read only when something in it is asked for."""

import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

import msgspec
import torch

from relight._base import progress, tree_codec
from relight._base.boxes import Box, Shape
from relight._base.checksums import BLOCK_SIZE, DIGEST_SIZE
from relight._base.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedFormatError
from relight._base.memory import allocate, round_up
from relight._base.parallel import run_each
from relight._base.tree import PerRank
from relight._native import checked_reads, schema
from relight._native.commits import Commit
from relight._native.partitioner import holder_for
from relight._native.schema import Chunk, File, Index, Layout, Share
from relight._native.tree_merger import JOINED, merge
from relight._source.metadata import GENERATORS, GRADIENTS, Origin
from relight._source.source import Damage, Source
from relight._source.stored_tensors import DataFile, Piece, StoredTensor
from relight._state.capture import DECODERS
from relight._storage import FileReader
from relight._torch import dtypes

MAX_ELEMENTS = 1 << 48
MAX_DIMENSIONS = 64


class NativeSource(Source):
    format = "relight"
    can_resume_exactly = True
    records_classes = True
    strips_wrapper_names = False
    has_own_keys = False
    checksums = True

    def __init__(self, commit: Commit) -> None:
        super().__init__()
        root = commit.root
        self.commit, self.path = commit, commit.folder.location
        self.step, self.epoch, self.metrics, self.history = root.step, root.epoch, commit.metrics, root.history
        self.partial, self.world_size = root.partial, root.world_size
        self.components = tuple(name for name in root.components if name not in (GENERATORS, GRADIENTS))
        self.indexes = Indexes(commit)
        self.config = self._decode(root.config, {})
        self._trees: dict[tuple[str, int | None], Any] = {}
        self._tensors: dict[tuple[str, int | None], _Tensor] = {}

    def tree(self, component: str, rank: int | None = None) -> Any:
        if (component, rank) not in self._trees:
            self._trees[component, rank] = self._merged(component, rank)
        return self._trees[component, rank]

    def generators(self, rank: int) -> dict[str, Any] | None:
        if GENERATORS not in self.commit.root.components:
            return None
        # One node's folder has only that node's ranks.
        states = self.tree(GENERATORS, rank if rank in self.commit.root.indexes else min(self.commit.root.indexes))
        return states if isinstance(states, dict) else None

    def gradients(self, rank: int | None) -> dict[str, Any] | None:
        gradients = self.tree(GRADIENTS, rank) if GRADIENTS in self.commit.root.components else None
        if not isinstance(gradients, dict | PerRank | None):
            raise schema.corrupt(self.path, "has a malformed tree for its gradients")
        return cast("dict[str, Any] | None", gradients)

    def origin(self) -> Origin | None:
        return self.commit.root.origin

    def files_of(self, writer: int) -> list[File]:
        return self.indexes.index(writer).files if writer in self.commit.root.indexes else []

    def damage(self) -> Iterator[Damage]:
        commit = self.commit
        for writer in (None, *commit.root.indexes):
            try:
                if writer is None:
                    checked_reads.read_layout(commit)
                files = [] if writer is None else checked_reads.read_index(commit, writer).files
            except CorruptCheckpointError as error:
                yield Damage(commit.folder.path_of(schema.index_name(commit.root.attempt, writer)), str(error))
                continue
            for file in files:
                yield from _File(commit, file).damage()

    def _merged(self, component: str, rank: int | None) -> Any:
        root = self.commit.root
        holders = root.components[component]
        own = holder_for(holders, rank) if rank in root.indexes and rank is not None else None
        trees = []
        if own in root.indexes and own is not None and rank is not None:
            trees.append(self._variant(component, own, rank, is_own=True))
            text = bytes(self.indexes.index(own).trees[component])
            if not any(b'["node","%s"' % kind.encode() in text for kind in JOINED):
                return trees[0]
        others = dict.fromkeys(holder_for(holders, other) for other in root.indexes)
        seen_own = bool(trees)
        trees += [
            self._variant(component, h, h, is_own=False)
            for h in others
            if h in root.indexes and h != own and h is not None
        ]
        if not trees:
            raise CheckpointNotFoundError(f"{self.path} is one node's folder, and {component} is in another's.")
        try:
            return merge(trees, seen_own)
        except tree_codec.MALFORMED as error:
            raise schema.corrupt(self.path, f"has a malformed tree for {component} ({error!r})") from None

    def _variant(self, component: str, holder: int, rank: int, is_own: bool) -> Any:
        """The tree in a holder's index, as `rank` sees it."""
        differing = self.indexes.layout.differing

        def tensor(name: str, dtype: str, shape: list[int], device: str) -> Any:
            key = (name, rank if name in differing else None)
            if (stored := self._tensors.get(key)) is None:
                stored = self._tensors[key] = _Tensor(self.indexes, key, _dtype(dtype), _shape(*shape), str(device))
            return stored if is_own or key[1] is None else PerRank(stored)

        text = self.indexes.index(holder).trees.get(component)
        if text is None:
            raise schema.corrupt(self.path, f"has no tree for {component} where its root says")
        return self._decode(text, {"tensor": tensor})

    def _decode(self, text: msgspec.Raw, more: dict[str, Any]) -> Any:
        try:
            return tree_codec.decode(msgspec.json.decode(text), DECODERS | more)
        except (*tree_codec.MALFORMED, RuntimeError) as error:
            raise schema.corrupt(self.path, f"has a malformed tree ({error!r})") from None


@functools.cache
def _dtype(name: str) -> torch.dtype:
    if name not in dtypes.BY_NAME:
        raise UnsupportedFormatError(f"The checkpoint has a tensor of {name}, which this torch lacks. Upgrade torch.")
    if dtypes.BY_NAME[name] in dtypes.QUANTIZED:
        raise ValueError("a quantized tensor is stored in parts")
    return dtypes.BY_NAME[name]


@functools.lru_cache(maxsize=1024, typed=True)
def _shape(*sizes: int) -> Shape:
    count = 1
    for size in sizes:
        if type(size) is not int or size < 0:
            raise ValueError("a size is not a count")
        count *= size or 1
    if count > MAX_ELEMENTS or len(sizes) > MAX_DIMENSIONS:
        raise ValueError("a tensor is too large")
    return sizes


class Indexes:
    """The indexes and the layout, each read on first use."""

    def __init__(self, commit: Commit) -> None:
        self.commit = commit
        self._indexes: dict[int, Index] = {}
        self._chunks: dict[int, dict[tuple[str, Box | None], tuple[_File, int]]] = {}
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

    def place(self, writer: int, tensor: str, box: Box | None) -> "tuple[_File, int]":
        if writer not in self._chunks:
            with self._lock:
                files = [_File(self.commit, file) for file in self.index(writer).files]
                found = {(c.tensor, c.box): (file, c.position) for file in files for c in file.chunks()}
                self._chunks.setdefault(writer, found)
        if place := self._chunks[writer].get((tensor, box)):
            return place
        raise schema.corrupt(self.commit.folder.location, f"has no place for {tensor} in the index of rank {writer}")

    def shares(self, split: int, box: Box) -> list[Share]:
        """Those that overlap `box`. Tensors that are split alike are mostly asked for alike, so it is remembered."""
        if (split, box) not in self._overlaps:
            self._overlaps[split, box] = [
                share
                for share in self.layout.splits[split]
                if share.box is None
                or (len(share.box.offset) == len(share.box.size) == len(box.size) and share.box.overlap(box))
            ]
        return self._overlaps[split, box]


class _Tensor(StoredTensor):
    def __init__(self, indexes: Indexes, key: tuple[str, int | None], dtype: torch.dtype, shape: Shape, device: str):
        self._indexes, (self._name, self._rank) = indexes, key
        self.dtype, self.shape, self.device = dtype, shape, device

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
        place, whole = self._indexes.layout.tensors.get(self._name), Box.whole(self.shape)
        if place is None or not box.numel:
            return True
        return any((share.box or whole) == box and rank in share.ranks for share in self._indexes.shares(place[0], box))

    def _writers(self, box: Box) -> list[tuple[Box | None, int | None]]:
        layout, present = self._indexes.layout, self._indexes.commit.root.indexes
        if self._name not in layout.tensors:
            return [(None, next(iter(present)))]
        split, turn = layout.tensors[self._name]
        family = None if self._rank is None else checked_reads.family_in(layout.splits[split], self._rank)
        return [
            (share.box, checked_reads.writer_of(share, turn, family, present))
            for share in self._indexes.shares(split, box)
            if family is None or family in share.families
        ]


class _File(DataFile):
    block_size = BLOCK_SIZE

    def __init__(self, commit: Commit, file: File) -> None:
        super().__init__(commit.folder, file.name, file.size)
        self._commit, self._file = commit, file

    def chunks(self) -> list[Chunk]:
        return schema.parse(self._file.chunks, list[Chunk], f"The index of {self.path}")

    def open(self) -> FileReader:
        return checked_reads.open_data(self._commit, self._file)

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        checked_reads.read_blocks(self._commit, self._file, reader, start, stop, buffer)

    def damage(self) -> Iterator[Damage]:
        buffers: dict[int, memoryview] = {}

        def check(start: int, thread: int) -> str | None:
            stop = min(start + BLOCK_SIZE, self.size)
            buffer = buffers.get(thread) or buffers.setdefault(thread, allocate(min(BLOCK_SIZE, self.size)))
            progress.advance(stop - start)
            try:
                self.read(reader, start, stop, buffer[: round_up(stop - start)])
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
                if any(problems[chunk.position // BLOCK_SIZE : -(-end // BLOCK_SIZE)])
            )
            yield Damage(self.path, problem, tuple(dict.fromkeys(hit)))
