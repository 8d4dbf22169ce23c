"""The part of a save that training waits for: agree on who writes what, and take the snapshot.

What it works out is kept for the next save, which is nearly always of the same tensors.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from relight._base.boxes import Box
from relight._base.checksums import digest
from relight._base.errors import UnsupportedValueError
from relight._native import partitioner
from relight._native.file_packer import PackedFile, pack
from relight._native.file_writer import Payload
from relight._native.partitioner import Geometry, Inventory, Listing, Part, Partition
from relight._native.schema import Holders, Layout
from relight._native.snapshot import Arena, Overlap, SnapshotCopy
from relight._native.streamed_payload import StreamedPayload
from relight._ranks.world import Meeting
from relight._source.byte_ranges import content_digests
from relight._source.source import Source
from relight._state.capture import Captured
from relight._state.component_graph import address_of
from relight._torch import devices
from relight._torch.sharding import Sharded

_FILE_SIZE = 2 << 30
_INCREMENTAL_FILE_SIZE = 64 << 20  # a file is linked or written as a whole


@dataclasses.dataclass(frozen=True, kw_only=True)
class SaveSettings:
    snapshot: bool = False  # rather than stream from the live tensors
    overlap: bool = False
    incremental: bool = False
    compress: bool = False


class Staged(NamedTuple):
    """Everything that one rank will write."""

    files: list[PackedFile]
    payload: Payload
    trees: dict[str, bytes]  # those that this rank stores
    holders: dict[str, Holders]
    layout: Layout | None
    compress: bool
    overlap: Overlap | None = None


class _Packing(NamedTuple):
    key: Any
    parts: list[Part]
    files: list[PackedFile]
    on_host: bool
    is_everything: bool


class Stager:
    def __init__(self, settings: SaveSettings) -> None:
        self._settings = settings
        self._agreed: tuple[Inventory, Partition] | None = None
        self._packing: _Packing | None = None
        self._arena: Arena | None = None

    def stage(self, captured: Captured, meeting: Meeting, nodes: Sequence[int], source: Source | None = None) -> Staged:
        """`nodes` has, for each rank, the first rank that shares its folder. `source` reads any stored tensors."""
        rank = meeting.world.rank
        present = {other for other, node in enumerate(nodes) if node == nodes[rank]}
        holders, layout = self._agree(captured, meeting, nodes)
        packing = self._pack(captured, layout, rank, present)
        parts: Any = captured.data if packing.is_everything else [_data(captured, part) for part in packing.parts]
        trees = {
            name: tree for name, tree in captured.trees.items() if partitioner.holder_for(holders[name], rank) == rank
        }
        payload, overlap = (
            self._snapshot(captured, packing, parts)
            if self._settings.snapshot
            else (StreamedPayload(parts, source), None)
        )
        return Staged(packing.files, payload, trees, holders, layout, self._settings.compress, overlap)

    def release(self) -> None:
        self._arena = self._packing = None

    def _agree(
        self, captured: Captured, meeting: Meeting, nodes: Sequence[int]
    ) -> tuple[dict[str, Holders], Layout | None]:
        world = meeting.world
        if world.size == 1 and not any(type(data) is Sharded for data in captured.data):
            return dict.fromkeys(captured.trees, 0), None  # each tensor is whole, and in the one index
        inventory = partitioner.inventory(captured, world.members[world.rank])
        changed = self._agreed is None or self._agreed[0] != inventory
        message = [changed, {name: digest(tree) for name, tree in captured.trees.items()}]
        replan, holders = meeting.decide(message, lambda messages: judge_trees(messages, nodes))
        if replan or self._agreed is None:
            self._agreed = None
            self._agreed = inventory, _plan(inventory, meeting)
        plan = self._agreed[1]
        report = msgspec.msgpack.encode(_report(captured, plan.checked))
        differing = meeting.decide_on_distinct(report, judge_reports) if plan.checked else ()
        return holders, msgspec.structs.replace(plan.layout, differing=plan.layout.differing.union(differing))

    def _pack(self, captured: Captured, layout: Layout | None, rank: int, present: Collection[int]) -> _Packing:
        frozen: set[int] = set()
        if self._settings.incremental:
            addresses = captured.graph.frozen()
            frozen = {item for item, data in enumerate(captured.data) if _address(data) in addresses}
        key = (captured.leaves, captured.components, frozen, layout)
        if self._packing is None or self._packing.key != key:
            if layout is None:
                parts = [Part(item) for item in range(len(captured.leaves))]
            else:
                parts = partitioner.own_parts(captured, layout, rank, present)
            files = pack(captured, parts, frozen, _INCREMENTAL_FILE_SIZE if self._settings.incremental else _FILE_SIZE)
            on_host = all(leaf[4] == "cpu" for leaf in captured.leaves)
            self._packing = _Packing(key, parts, files, on_host, layout is None)
        return self._packing

    def _snapshot(
        self, captured: Captured, packing: _Packing, parts: list[torch.Tensor]
    ) -> tuple[Arena, Overlap | None]:
        if self._arena is None or not self._arena.holds(packing.files):
            self._arena = None  # first, so that there are never two
            self._arena = Arena(Arena.size_for(packing.files), {part.device for part in parts})
        views = self._arena.views(packing.files, parts)
        if not self._settings.overlap:
            SnapshotCopy(views, parts, packing.on_host).run()
            return self._arena, None
        stepped = captured.graph.stepped()
        held = set(map(address_of, stepped)) - {0}
        now: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        later: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        for view, part in zip(views, parts, strict=True):
            targets, sources = later if devices.address(part) in held else now
            targets.append(view)
            sources.append(part)
        SnapshotCopy(*now, packing.on_host).run()
        return self._arena, Overlap(SnapshotCopy(*later, packing.on_host), stepped)


def judge_trees(messages: list[Any], nodes: Sequence[int]) -> tuple[bool, dict[str, Holders]]:
    return any(changed for changed, _ in messages), partitioner.choose_holders([own for _, own in messages], nodes)


def judge_catalogs(catalogs: list[tuple[list[int], bytes]], geometries: list[bytes]) -> bytes:
    decoded = [(ranks, msgspec.msgpack.decode(catalog, type=list[Listing])) for ranks, catalog in catalogs]
    decoder = msgspec.msgpack.Decoder(list[Geometry])
    return msgspec.msgpack.encode(partitioner.make_partition(decoded, [decoder.decode(own) for own in geometries]))


def judge_reports(reports: list[tuple[list[int], bytes]]) -> list[str]:
    decoder = msgspec.msgpack.Decoder(list[tuple[str, Box | None, bytes]])
    return partitioner.find_differing([decoder.decode(report) for _, report in reports]) if len(reports) > 1 else []


def _plan(inventory: Inventory, meeting: Meeting) -> Partition:
    geometries: list[bytes] = []
    meeting.decide(msgspec.msgpack.encode(inventory.geometries), geometries.extend)
    catalog = msgspec.msgpack.encode(inventory.catalog)
    plan = meeting.decide_on_distinct(catalog, lambda all_: judge_catalogs(all_, geometries), (UnsupportedValueError,))
    return msgspec.msgpack.decode(plan, type=Partition)


def _report(captured: Captured, checked: Collection[str]) -> list[tuple[str, Box | None, bytes]]:
    found: list[tuple[str, Box | None, torch.Tensor]] = []
    for leaf, data in zip(captured.leaves, captured.data, strict=True):
        if leaf[1] in checked and isinstance(data, Sharded):
            found += [(leaf[1], box if box.size != data.shape else None, view) for box, view in data.shards]
        elif leaf[1] in checked and isinstance(data, torch.Tensor):
            found.append((leaf[1], None, data))
    digests = content_digests([view for _, _, view in found])
    return [(tensor, box, hashed) for (tensor, box, _), hashed in zip(found, digests, strict=True)]


def _data(captured: Captured, part: Part) -> Any:
    data = captured.data[part.item]
    return data.shards[part.shard][1] if isinstance(data, Sharded) and part.shard is not None else data


def _address(data: Any) -> int | None:
    if isinstance(data, Sharded):
        data = data.shards[0][1] if data.shards else None
    return (devices.address(data) or None) if isinstance(data, torch.Tensor) else None
