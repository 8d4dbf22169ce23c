"""The part of a save that training waits for: agree on who writes what, and take the snapshot."""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from relight._native import partitioner
from relight._native.agreement import Agreement
from relight._native.arena_keeper import ArenaKeeper
from relight._native.file_packer import PackedFile, pack
from relight._native.file_writer import Payload
from relight._native.health import HealthCheck
from relight._native.late_comparison import Contents, LateComparison
from relight._native.partitioner import Part
from relight._native.schema import Holders, Layout
from relight._native.snapshot import Arena, ArenaSupplier, Overlap, SnapshotCopy
from relight._native.streamed_payload import StreamedPayload
from relight._ranks.world import Meeting
from relight._source.source import Source
from relight._state import forecast
from relight._state.capture import Captured
from relight._state.component_graph import addresses_of
from relight._torch import devices
from relight._torch.sharding import Sharded

FILE_SIZE = 2 << 30
_INCREMENTAL_FILE_SIZE = 64 << 20  # smaller, because a file is linked or written as a whole


@dataclasses.dataclass(frozen=True, kw_only=True)
class SaveSettings:
    """How to save. With `snapshot`, tensors are copied and written in the background, and otherwise streamed.

    `is_durable` is False for the snapshots in a `Memory` folder, whose files are reused and so are never linked to.
    """

    snapshot: bool = False
    overlap: bool = False
    incremental: bool = False
    compress: bool = False
    is_durable: bool = True


class Staged(NamedTuple):
    """Everything that one rank will write."""

    files: list[PackedFile]
    payload: Payload
    health: HealthCheck
    trees: dict[str, bytes]  # only those that this rank stores
    holders: dict[str, Holders]
    layout: Layout | None
    compress: bool
    overlap: Overlap | None = None  # the part of the snapshot that has yet to be copied
    late: LateComparison | None = None  # While there is one, `files` and `layout` rest on a guess.
    surplus: Collection[PackedFile] = ()  # the files that a write into the `later_leaders`' folder leaves out

    @property
    def is_snapshot(self) -> bool:
        """Whether training may go on while this is written."""
        return isinstance(self.payload, Arena)

    def settled(self) -> "Staged":
        """Collective. Returns what to write, once the ranks have compared what they put off. Call it before a write."""
        if self.late is None:
            return self
        try:
            contents = self.late.amend(Contents(self.files, self.payload, self.health, self.layout))
        except BaseException:
            if self.overlap:
                self.overlap.run()  # Training may be waiting for it.
            raise
        return self._replace(**contents._asdict(), late=None)

    def copying(self) -> contextlib.AbstractContextManager[Payload]:
        """Copies what `overlap` has put off, by the end of the block, and gives the payload to write from."""
        assert self.late is None, "what is written must not rest on a guess"
        if self.overlap:
            return self.overlap.running(self.payload)
        return contextlib.nullcontext(self.payload)


class _Packing(NamedTuple):
    """The files that this rank writes. It stays valid for as long as `key` is the same."""

    key: object
    parts: list[Part]
    files: list[PackedFile]
    health: HealthCheck
    on_host: bool
    surplus: frozenset[PackedFile]

    def tensors_of(self, captured: Captured, layout: Layout | None) -> list[Any]:
        """The tensor for each part."""
        if layout is None:
            return captured.data
        return [partitioner.data_of(captured, part) for part in self.parts]

    def devices_of(self, tensors: list[torch.Tensor]) -> set[torch.device]:
        if self.on_host:
            return {torch.device("cpu")}
        return {tensor.device for tensor in tensors}


class Stager:
    """Gets captured state ready to be written. It owns the arena that holds the snapshot.

    What it works out is kept for the next save, which is nearly always of the same tensors. The training thread calls
    it, and must not call it again until the last `Staged` has been written, because the arena is reused.
    """

    def __init__(self, settings: SaveSettings) -> None:
        self._settings = settings
        self._agreement = Agreement()
        self._packing: _Packing | None = None
        self._arena_keeper = ArenaKeeper()

    def stage(
        self,
        captured: Captured,
        meeting: Meeting,
        leaders: Sequence[int],
        source: Source | None = None,
        arena_for: ArenaSupplier | None = None,
        later_leaders: Sequence[int] | None = None,
    ) -> Staged:
        """Collective. `source`, `arena_for` and `later_leaders` are those of the `SaveRequest`."""
        rank = meeting.world.rank
        later_leaders = later_leaders or leaders
        stepped = self._stepped(captured)
        lasting = addresses_of(stepped)
        holders, layout, comparison = self._agreement.reach(captured, meeting, leaders, lasting)
        packing = self._pack(captured, layout, rank, leaders, later_leaders)

        tensors = packing.tensors_of(captured, layout)
        trees = {
            name: tree for name, tree in captured.trees.items() if partitioner.holder_for(holders[name], rank) == rank
        }

        payload: Payload
        overlap = None
        if arena_for is None and self._settings.snapshot:
            arena_for = self._arena_keeper.arena_for
        if arena_for and (arena := arena_for(packing.files, packing.devices_of(tensors))):
            payload = arena
            overlap = self._take_snapshot(arena, packing, tensors, stepped, lasting)
        else:
            payload = StreamedPayload(tensors, source)
        late = None
        if comparison:
            missing_parts = functools.partial(_missing_parts, packing, captured, rank, leaders, later_leaders)
            in_use = {torch.device("cpu")} if packing.on_host else forecast.devices_of(captured)
            late = LateComparison(comparison, captured, in_use, missing_parts, FILE_SIZE)
        staged = Staged(packing.files, payload, packing.health, trees, holders, layout, self._settings.compress)
        return staged._replace(overlap=overlap, late=late, surplus=packing.surplus)

    def prepare(self, captured: Captured, others: int, world_size: int, meeting: Meeting | None) -> None:
        """Gets ready to save the like of `captured`, and `others` bytes more. The arena is made behind training.

        With a `meeting` it is collective. Without one, a rank among several can't tell which tensors it will write.
        """
        files: list[PackedFile] = []
        tensors: list[Any] = []
        is_alone = world_size == 1 and Sharded not in set(map(type, captured.data))
        layout = None
        if meeting and not is_alone:
            layout = self._agreement.foresee(captured, meeting, addresses_of(self._stepped(captured)))
        if is_alone or layout:
            one_folder = [0] * world_size
            packing = self._pack(captured, layout, meeting.world.rank if meeting else 0, one_folder, one_folder)
            files = packing.files
            tensors = packing.tensors_of(captured, layout)
        size = max(forecast.snapshot_size(captured, others, world_size), Arena.size_for(files))
        self._arena_keeper.prepare(size, forecast.devices_of(captured), lambda arena: arena.views(files, tensors))

    def release(self) -> None:
        """Gives up the arena's memory. The next save allocates it again."""
        self._arena_keeper.release()
        self._packing = None

    def _stepped(self, captured: Captured) -> list[torch.Tensor]:
        return captured.graph.stepped() if self._settings.overlap else []

    def _pack(
        self, captured: Captured, layout: Layout | None, rank: int, leaders: Sequence[int], later_leaders: Sequence[int]
    ) -> _Packing:
        frozen: set[int] = set()
        file_size = FILE_SIZE
        if self._settings.incremental:
            frozen = _frozen_items(captured)
            file_size = _INCREMENTAL_FILE_SIZE

        key = (captured.leaves, captured.components, frozen, layout, list(leaders), list(later_leaders))
        if self._packing is None or self._packing.key != key:
            parts, apart = _own_parts(captured, layout, rank, leaders, later_leaders)
            on_host = all(device == "cpu" for *_, device in captured.leaves)
            differing = layout.differing if layout and any(leaders) else ()
            files = pack(captured, parts, frozen, file_size, apart, differing)
            surplus = frozenset(file for file in files if parts[file.slots[0].part] in apart)
            self._packing = _Packing(key, parts, files, HealthCheck(captured, parts, files), on_host, surplus)
        return self._packing

    def _take_snapshot(
        self,
        arena: Arena,
        packing: _Packing,
        tensors: list[torch.Tensor],
        stepped: list[torch.Tensor],
        lasting: set[int],
    ) -> Overlap | None:
        views = arena.views(packing.files, tensors)
        if self._settings.overlap:
            return _copy_with_overlap(views, tensors, stepped, lasting, packing.on_host)
        SnapshotCopy(views, tensors, packing.on_host).run()
        return None


def _same_folder(leaders: Sequence[int], rank: int) -> set[int]:
    return {other for other, leader in enumerate(leaders) if leader == leaders[rank]}


def _own_parts(
    captured: Captured, layout: Layout | None, rank: int, leaders: Sequence[int], later_leaders: Sequence[int]
) -> tuple[list[Part], set[Part]]:
    """What `rank` has to write, now or later, and those of the parts that it doesn't have to write later."""
    if layout is None:
        return [Part(item) for item in range(len(captured.leaves))], set()
    now = partitioner.own_parts(captured, layout, rank, _same_folder(leaders, rank))
    if later_leaders == leaders:
        return now, set()
    later = partitioner.own_parts(captured, layout, rank, _same_folder(later_leaders, rank))
    return list(dict.fromkeys([*now, *later])), set(now).difference(later)


def _missing_parts(
    packing: _Packing,
    captured: Captured,
    rank: int,
    leaders: Sequence[int],
    later_leaders: Sequence[int],
    layout: Layout,
) -> list[Part]:
    """What `rank` has to write under `layout`, now or later, and wouldn't write there with only `packing`."""
    parts, not_later = _own_parts(captured, layout, rank, leaders, later_leaders)
    packed = set(packing.parts)
    left_out_later = {packing.parts[slot.part] for file in packing.surplus for slot in file.slots} - not_later
    return [part for part in parts if part not in packed or part in left_out_later]


def _copy_with_overlap(
    views: list[torch.Tensor],
    tensors: list[torch.Tensor],
    stepped: list[torch.Tensor],
    lasting: set[int],
    on_host: bool,
) -> Overlap:
    """Copies everything now, except what is at the `lasting` addresses of the tensors that only a step changes."""
    can_wait = list(map(lasting.__contains__, devices.addresses(tensors)))

    def copy_of(is_chosen: list[bool]) -> SnapshotCopy:
        targets = list(itertools.compress(views, is_chosen))
        return SnapshotCopy(targets, list(itertools.compress(tensors, is_chosen)), on_host)

    if not all(can_wait):
        copy_of(list(map(operator.not_, can_wait))).run()
    return Overlap(copy_of(can_wait), list(itertools.compress(range(len(tensors)), can_wait)), stepped)


def _frozen_items(captured: Captured) -> set[int]:
    """The positions in `captured` of the parameters that training leaves alone."""
    addresses = captured.graph.frozen() - {0}
    frozen = set()
    for item, data in enumerate(captured.data):
        if isinstance(data, Sharded) and data.shards:
            _, data = data.shards[0]
        if isinstance(data, torch.Tensor) and devices.address(data) in addresses:
            frozen.add(item)
    return frozen
