"""Reads one of our checkpoints. An index is read only when something in it is asked for."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import msgspec
import torch

from relight._base import tree_codec
from relight._base.boxes import Shape
from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.text import shorten
from relight._base.tree import Node, PerRank
from relight._native import checked_reads, coverage, schema
from relight._native.commits import Commit
from relight._native.copy_set import ITS_ROOT, UNREADABLE, Copy, CopySet
from relight._native.indexes import Indexes, NativeFile, NativeTensor
from relight._native.partitioner import holder_for
from relight._native.schema import File
from relight._native.tree_merger import JOINED, merge
from relight._source.metadata import FILES, GENERATORS, GRADIENTS, Origin
from relight._source.side_files import MAX_SIZE, StoredFiles, problem_with_names
from relight._source.source import Damage, Source
from relight._source.stored_tensors import Request
from relight._state.capture import DECODERS
from relight._torch import dtypes

MAX_ELEMENTS = 1 << 48
MAX_DIMENSIONS = 64


class NativeSource(Source):
    """One of our checkpoints, behind the interface that every format has.

    It is given a checkpoint that was found by its path, or else the copies of a checkpoint's parts, nearest first.
    Whatever is damaged in one copy is read from the next.
    """

    format = "relight"
    can_resume_exactly = True
    records_classes = True
    strips_wrapper_names = False
    has_own_keys = False
    checksums = True

    def __init__(self, found: Commit | CopySet) -> None:
        super().__init__()
        self.copies = CopySet.of(found) if isinstance(found, Commit) else found
        commit = self.copies.first_sound(self.copies.copies, ITS_ROOT, lambda commit: commit)
        root = commit.root
        self.commit = commit
        self.path = commit.location
        self.lost_ranks = self.copies.lost
        self.step = root.step
        self.epoch = root.epoch
        self.metrics = commit.metrics
        self.history = root.history
        self.partial = root.partial
        self.world_size = root.world_size
        self.components = tuple(name for name in root.components if name not in (GENERATORS, GRADIENTS))
        self.indexes = Indexes(self.copies, commit)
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
        if rank not in self.copies.present:  # A restore takes these only as the seed of a new stream.
            rank = min(self.copies.present)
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
        leader = min(self.copies.present)
        # The first release let a component have this name.
        if FILES in root.components or FILES not in self.indexes.index(leader).trees:
            return StoredFiles()
        files = self._variant(FILES, leader, leader, is_own=True)
        if not isinstance(files, dict) or not all(map(_is_bytes, files.values())):
            raise schema.corrupt(self.path, "has a malformed tree for its side files")
        stored = StoredFiles(files)
        if problem := problem_with_names(stored.contents):
            raise schema.corrupt(self.path, f"has side files that no save writes: {problem}")
        users_size = sum(file.nbytes for file in stored.contents.values())
        if users_size > MAX_SIZE or any(file.nbytes > MAX_SIZE for file in files.values()):
            raise schema.corrupt(self.path, "claims side files that are over the limit")
        return stored

    def files_of(self, writer: int) -> list[File]:
        """The data files that a rank wrote into the folder of `commit`, unless anything has been found damaged."""
        is_at_hand = writer in self.commit.writers and self.commit.files is None
        if not is_at_hand or self.copies.problems():
            return []
        return self.indexes.index(writer).files

    def fill(self, requests: Sequence[Request]) -> None:
        while True:
            known = len(self.copies.problems())
            try:
                return super().fill(requests)
            except UNREADABLE:
                # A file that has just failed is passed over from now on, so another try may succeed.
                if len(self.copies.copies) == 1 or len(self.copies.problems()) == known:
                    raise

    def gaps(self) -> coverage.Gaps:
        """The tensors of which only lost ranks wrote some values."""
        if not self.lost_ranks:
            return coverage.Gaps([], [], [])
        return coverage.find_gaps(self.indexes.layout, self.copies.present)

    def damage(self) -> Iterator[Damage]:
        is_layout_sound = True
        for copy in self.copies.copies:
            if copy.commit().files is None:  # A peer copy has no layout of its own.
                for damage in _damage_in(copy, None):
                    is_layout_sound = False
                    yield damage
            for writer in sorted(copy.writers):
                yield from _damage_in(copy, writer)
        if self.lost_ranks and is_layout_sound:
            gaps = self.gaps()
            components = [name for name in self.components if self._has_lost_tree(name)]
            if tensors := [*gaps.shared, *gaps.per_rank]:
                yield Damage(self.path, str(self.indexes.incomplete("values of some tensors")), tuple(tensors))
            elif components:
                yield Damage(self.path, str(self.indexes.incomplete(f"values of {shorten(components)}")))

    def _merged(self, component: str, rank: int | None) -> Any:
        """A component's tree as `rank` saved it, joined with the parts of models that only other ranks had."""
        root = self.commit.root
        holders = root.components[component]
        alike = root.alike.get(component, holders)
        if rank in self.lost_ranks:
            raise self.indexes.incomplete(f"the values of rank {rank}")
        trees = []
        own = None
        if rank is not None and rank in self.copies.present:
            own_holder = holder_for(holders, rank)
            if own_holder is not None and own_holder in self.copies.present:
                own = holder_for(alike, rank)
                trees.append(self._variant(component, own_holder, rank, is_own=True))
                if not self._has_joined_parts(component, own_holder):
                    return trees[0]  # No other index needs to be read.
        seen_own = bool(trees)
        others = [variant for name, variant in self._variants(component).items() if name != own]
        trees += [self._variant(component, holder, first, is_own=False) for first, holder in others]
        if not trees or (not seen_own and any(f"{name}/".startswith(f"{component}/") for name in self.gaps().absent)):
            raise self.indexes.incomplete(f"some or all of {component}")
        try:
            merged = merge(trees, seen_own)
        except tree_codec.MALFORMED as error:
            raise schema.corrupt(self.path, f"has a malformed tree for {component} ({error!r})") from None
        if len(others) == 1 and not seen_own and self._has_lost_tree(component):
            [(_, holder)] = others
            if not self._has_joined_parts(component, holder):
                return _as_per_rank(merged)  # Nothing is left to compare it with, but it is known to have differed.
        return merged

    def _variants(self, component: str) -> dict[int, tuple[int, int]]:
        """For each distinct tree that is at hand, the first rank that had it and its nearest holder."""
        root = self.commit.root
        holders = root.components[component]
        alike = root.alike.get(component, holders)
        nearest: dict[int | None, int] = {}
        for copy in self.copies.copies:
            for rank in sorted(copy.node):
                if (holder := holder_for(holders, rank)) in self.copies.present:
                    nearest.setdefault(holder_for(alike, rank), holder)
        variants: dict[int, tuple[int, int]] = {}
        for rank in self.copies.present:
            if (name := holder_for(alike, rank)) is not None and name in nearest:
                variants.setdefault(name, (rank, nearest[name]))
        return variants

    def _has_lost_tree(self, component: str) -> bool:
        """Whether a lost rank is known to have had a tree that no other rank had."""
        alike = self.commit.root.alike.get(component)
        if alike is None:
            return False
        lost = {holder_for(alike, rank) for rank in self.lost_ranks} - {None}
        return bool(lost.difference(holder_for(alike, rank) for rank in self.copies.present))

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


def _as_per_rank(tree: Any) -> Any:
    if isinstance(tree, Node) and tree.kind == "object":  # Its adapter may know how to go on without its own state.
        return Node(tree.kind, tree.name, _as_per_rank(tree.state), tree.info)
    return tree if isinstance(tree, PerRank) else PerRank(tree)


def _damage_in(copy: Copy, writer: int | None) -> Iterator[Damage]:
    """Reads every byte of one rank's part in a copy, or for None its layout."""
    commit = copy.commit()
    files = []
    try:
        if writer is None:
            checked_reads.read_layout(commit)
        else:
            files = [NativeFile(copy, file) for file in checked_reads.read_index(commit, writer).files]
    except CorruptCheckpointError as error:
        yield Damage(commit.folder.path_of(schema.index_name(commit.root.attempt, writer)), str(error))
    for file in files:
        if file.was_copied:
            yield from file.damage()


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
