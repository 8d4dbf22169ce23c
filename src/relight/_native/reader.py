"""Reads one of our checkpoints. An index is read only when something in it is asked for."""

import functools
from collections.abc import Iterator
from typing import Any, cast

import msgspec
import torch

from relight._base import tree_codec
from relight._base.boxes import Shape
from relight._base.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedFormatError
from relight._base.tree import PerRank
from relight._native import checked_reads, schema
from relight._native.commits import Commit
from relight._native.indexes import Indexes, NativeFile, NativeTensor
from relight._native.partitioner import holder_for
from relight._native.schema import File
from relight._native.tree_merger import JOINED, merge
from relight._source.metadata import FILES, GENERATORS, GRADIENTS, Origin
from relight._source.side_files import MAX_SIZE, StoredFiles, problem_with_names
from relight._source.source import Damage, Source
from relight._state.capture import DECODERS
from relight._torch import dtypes

MAX_ELEMENTS = 1 << 48
MAX_DIMENSIONS = 64


class NativeSource(Source):
    """One of our checkpoints, behind the interface that every format has."""

    format = "relight"
    can_resume_exactly = True
    records_classes = True
    strips_wrapper_names = False
    has_own_keys = False
    checksums = True

    def __init__(self, commit: Commit) -> None:
        super().__init__()
        root = commit.root
        self.commit = commit
        self.path = commit.folder.location
        self.step = root.step
        self.epoch = root.epoch
        self.metrics = commit.metrics
        self.history = root.history
        self.partial = root.partial
        self.world_size = root.world_size
        self.components = tuple(name for name in root.components if name not in (GENERATORS, GRADIENTS))
        self.indexes = Indexes(commit)
        self.config = self._decode(root.config, {})
        self._trees: dict[tuple[str, int | None], Any] = {}
        self._tensors: dict[tuple[str, int | None], NativeTensor] = {}

    def tree(self, component: str, rank: int | None = None) -> Any:
        if (component, rank) not in self._trees:
            self._trees[component, rank] = self._merged(component, rank)
        return self._trees[component, rank]

    def generators(self, rank: int) -> dict[str, Any] | None:
        if GENERATORS not in self.commit.root.components:
            return None
        if rank not in self.commit.root.indexes:  # One node's folder has only that node's ranks.
            rank = min(self.commit.root.indexes)
        states = self.tree(GENERATORS, rank)
        return states if isinstance(states, dict) else None

    def gradients(self, rank: int | None) -> dict[str, Any] | None:
        if GRADIENTS not in self.commit.root.components:
            return None
        gradients = self.tree(GRADIENTS, rank)
        if not isinstance(gradients, dict | PerRank | None):
            raise schema.corrupt(self.path, "has a malformed tree for its gradients")
        return cast("dict[str, Any] | None", gradients)

    def origin(self) -> Origin | None:
        return self.commit.root.origin

    def side_files(self) -> StoredFiles:
        root = self.commit.root
        leader = min(root.indexes)
        # The first release let a component have this name.
        if FILES in root.components or FILES not in self.indexes.index(leader).trees:
            return StoredFiles()
        files = self._variant(FILES, leader, leader, is_own=True)
        if not isinstance(files, dict) or not all(map(_is_bytes, files.values())):
            raise schema.corrupt(self.path, "has a malformed tree for its side files")
        if problem := problem_with_names(files):
            raise schema.corrupt(self.path, f"has side files that no save writes: {problem}")
        if sum(file.nbytes for file in files.values()) > MAX_SIZE:
            raise schema.corrupt(self.path, "claims side files that are over the limit")
        return StoredFiles(files)

    def files_of(self, writer: int) -> list[File]:
        """The data files that a rank wrote into this folder."""
        if writer not in self.commit.root.indexes:
            return []
        return self.indexes.index(writer).files

    def damage(self) -> Iterator[Damage]:
        commit = self.commit
        for writer in (None, *commit.root.indexes):
            files = []
            try:
                if writer is None:
                    checked_reads.read_layout(commit)
                else:
                    files = checked_reads.read_index(commit, writer).files
            except CorruptCheckpointError as error:
                yield Damage(commit.folder.path_of(schema.index_name(commit.root.attempt, writer)), str(error))
            for file in files:
                yield from NativeFile(commit, file).damage()

    def _merged(self, component: str, rank: int | None) -> Any:
        """A component's tree as `rank` saved it, joined with the parts of models that only other ranks had."""
        root = self.commit.root
        holders = root.components[component]
        trees = []
        own_holder = None
        if rank is not None and rank in root.indexes:
            own_holder = holder_for(holders, rank)
            if own_holder is not None and own_holder in root.indexes:
                trees.append(self._variant(component, own_holder, rank, is_own=True))
                if not self._has_joined_parts(component, own_holder):
                    return trees[0]  # No other index needs to be read.
        seen_own = bool(trees)
        for holder in dict.fromkeys(holder_for(holders, other) for other in root.indexes):
            if holder is not None and holder in root.indexes and holder != own_holder:
                trees.append(self._variant(component, holder, holder, is_own=False))
        if not trees:
            raise CheckpointNotFoundError(f"{self.path} is one node's folder, and {component} is in another's.")
        try:
            return merge(trees, seen_own)
        except tree_codec.MALFORMED as error:
            raise schema.corrupt(self.path, f"has a malformed tree for {component} ({error!r})") from None

    def _has_joined_parts(self, component: str, holder: int) -> bool:
        """Whether the tree may hold a model or an optimizer. Searching its text is much quicker than walking it."""
        text = bytes(self.indexes.index(holder).trees[component])
        return any(b'["node","%s"' % kind.encode() in text for kind in JOINED)

    def _variant(self, component: str, holder: int, rank: int, is_own: bool) -> Any:
        """The tree in a holder's index, as `rank` sees it."""
        differing = self.indexes.layout.differing

        def tensor(name: str, dtype: str, shape: list[int], device: str) -> Any:
            key = (name, rank if name in differing else None)
            if (stored := self._tensors.get(key)) is None:
                stored = self._tensors[key] = NativeTensor(
                    self.indexes, key, _dtype(dtype), _shape(*shape), str(device)
                )
            if name in differing and not is_own:
                return PerRank(stored)
            return stored

        text = self.indexes.index(holder).trees.get(component)
        if text is None:
            raise schema.corrupt(self.path, f"has no tree for {component} where its root says")
        return self._decode(text, {"tensor": tensor})

    def _decode(self, text: msgspec.Raw, more: dict[str, Any]) -> Any:
        try:
            return tree_codec.decode(msgspec.json.decode(text), DECODERS | more)
        except (*tree_codec.MALFORMED, msgspec.DecodeError, RuntimeError) as error:
            raise schema.corrupt(self.path, f"has a malformed tree ({error!r})") from None


def _is_bytes(value: object) -> bool:
    return isinstance(value, NativeTensor) and value.dtype == torch.uint8 and len(value.shape) == 1


@functools.cache
def _dtype(name: str) -> torch.dtype:
    if name not in dtypes.BY_NAME:
        raise UnsupportedFormatError(f"The checkpoint has a tensor of {name}, which this torch lacks. Upgrade torch.")
    if dtypes.BY_NAME[name] in dtypes.QUANTIZED:
        raise ValueError("a quantized tensor is stored in parts")
    return dtypes.BY_NAME[name]


@functools.lru_cache(maxsize=1024, typed=True)
def _shape(*sizes: int) -> Shape:
    """Checks a stored shape. Thousands of tensors have a few shapes between them, hence the cache."""
    count = 1
    for size in sizes:
        if type(size) is not int or size < 0:
            raise ValueError("a size is not a count")
        count *= size or 1
    if count > MAX_ELEMENTS or len(sizes) > MAX_DIMENSIONS:
        raise ValueError("a tensor is too large")
    return sizes
