"""The rounds in which ranks agree on who writes what. The decisions themselves are in `partitioner.py`.

Each `judge_*` function runs on rank 0, with one message from every rank or from every distinct group of ranks.
"""

import collections
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from relight._base.boxes import Box
from relight._base.checksums import digest
from relight._native import partitioner
from relight._native.arena_keeper import fits_in_memory
from relight._native.partitioner import BoxDigest, Geometry, Inventory, Listing, Partition
from relight._native.schema import Holders, Layout
from relight._ranks.world import Meeting
from relight._source.byte_ranges import content_digests
from relight._state.capture import Captured
from relight._torch.fingerprint import fingerprints
from relight._torch.sharding import Sharded


class Agreed(NamedTuple):
    """Who stores each component's tree, and who writes each tensor.

    Attributes:
        layout: It is None when one process writes only whole tensors. While there is a `comparison`, it is a guess.
        comparison: What the ranks have yet to compare, if anything. All finish it at one point of the meeting.
    """

    holders: dict[str, Holders]
    layout: Layout | None
    comparison: "Comparison | None" = None


class Agreement:
    """Remembers the partition of the last save, so that ranks make a new one only when their tensors have changed.

    The training thread calls it, and not again until the last save's `Comparison` has ended.
    """

    def __init__(self) -> None:
        self._last: tuple[Inventory, Partition] | None = None
        self._comparison: Comparison | None = None

    def reach(
        self, captured: Captured, meeting: Meeting, leaders: Sequence[int], lasting: Collection[int] = ()
    ) -> Agreed:
        """Collective. `lasting` has the addresses of the tensors that may be compared behind training."""
        world = meeting.world
        if world.size == 1 and Sharded not in map(type, captured.data):
            return Agreed(dict.fromkeys(captured.trees, 0), None)

        inventory = partitioner.inventory(captured, world.members[world.rank], lasting)
        has_changed = self._last is None or self._last[0] != inventory
        message = [has_changed, {name: digest(tree) for name, tree in captured.trees.items()}]
        any_has_changed, holders = meeting.decide(message, lambda messages: judge_trees(messages, leaders))
        if any_has_changed or self._last is None:
            self._last = None  # If the next line fails, the old partition must not be used again.
            self._last = inventory, _agree_on_partition(inventory, captured, meeting)
        _, partition = self._last

        layout = partition.layout
        if urgent := partition.checked - partition.postponed:
            digests = box_digests(captured, urgent, partition.on_device)
            layout = _with_differing(layout, _find_differing(digests, meeting))
        if not partition.postponed:
            return Agreed(holders, layout)
        guess = partition.postponed.intersection(self._comparison.differing if self._comparison else ())
        self._comparison = Comparison(partition, layout, meeting)
        return Agreed(holders, _with_differing(layout, guess), self._comparison)

    def foresee(self, captured: Captured, meeting: Meeting, lasting: Collection[int]) -> Layout:
        """Collective. Makes the partition ahead of the first save. Returns its layout if no replica will differ."""
        world = meeting.world
        inventory = partitioner.inventory(captured, world.members[world.rank], lasting)
        self._last = None
        partition = _agree_on_partition(inventory, captured, meeting)
        self._last = inventory, partition
        return partition.layout


class Comparison:
    """The comparison of a partition's postponed tensors. Whichever thread has the meeting calls `finish`, once.

    Attributes:
        differing: Those that have turned out to differ between ranks.
    """

    def __init__(self, partition: Partition, layout: Layout, meeting: Meeting) -> None:
        self._partition = partition
        self._layout = layout
        self._meeting = meeting
        self.differing: Sequence[str] = ()

    def finish(self, captured: Captured) -> Layout:
        """Collective. Returns the true layout. The tensors are read on the calling thread's current streams."""
        digests = box_digests(captured, self._partition.postponed, self._partition.on_device)
        self.differing = _find_differing(digests, self._meeting)
        return _with_differing(self._layout, self.differing)


def judge_trees(messages: list[Any], leaders: Sequence[int]) -> tuple[bool, dict[str, Holders]]:
    """Whether any rank's tensors have changed, and who stores each tree."""
    any_has_changed = any(has_changed for has_changed, _ in messages)
    return any_has_changed, partitioner.choose_holders([digests for _, digests in messages], leaders)


def judge_catalogs(catalogs: list[tuple[list[int], bytes]], geometries: list[bytes]) -> bytes:
    """The encoded `Partition` for these catalogs, each with its ranks, and for every rank's geometries."""
    decoded = [(ranks, msgspec.msgpack.decode(catalog, type=list[Listing])) for ranks, catalog in catalogs]
    decoder = msgspec.msgpack.Decoder(list[Geometry])
    return msgspec.msgpack.encode(partitioner.make_partition(decoded, [decoder.decode(own) for own in geometries]))


def judge_digests(reports: list[tuple[list[int], bytes]]) -> list[str]:
    """The tensors whose values differ between ranks."""
    if len(reports) == 1:
        return []
    decoder = msgspec.msgpack.Decoder(list[BoxDigest])
    return partitioner.find_differing([decoder.decode(report) for _, report in reports])


def box_digests(captured: Captured, checked: Collection[str], on_device: Collection[str] = ()) -> list[BoxDigest]:
    """Hashes what this rank holds of the `checked` tensors. Those in `on_device` stay where they are."""
    groups: dict[tuple[torch.device, bool], list[_Held]] = collections.defaultdict(list)
    for each in _boxes_held(captured, checked):
        groups[each.values.device, each.tensor in on_device].append(each)
    digests = []
    for (_, stays), group in groups.items():
        hash_all = fingerprints if stays else content_digests
        hashes = hash_all([each.values for each in group])
        digests += [(each.tensor, each.box, hashed) for each, hashed in zip(group, hashes, strict=True)]
    return digests


class _Held(NamedTuple):
    """A box of a tensor that this rank holds."""

    tensor: str
    box: Box | None
    values: torch.Tensor


def _boxes_held(captured: Captured, tensors: Collection[str]) -> list[_Held]:
    held = []
    for (_, tensor, _, _, _), data in zip(captured.leaves, captured.data, strict=True):
        if tensor not in tensors:
            continue
        if isinstance(data, Sharded):
            boxes = partitioner.boxes_of(data)
            held += [_Held(tensor, box, view) for box, (_, view) in zip(boxes, data.shards, strict=True)]
        elif isinstance(data, torch.Tensor):
            held.append(_Held(tensor, None, data))
    return held


def _find_differing(digests: list[BoxDigest], meeting: Meeting) -> list[str]:
    return meeting.decide_on_distinct(msgspec.msgpack.encode(digests), judge_digests)


def _with_differing(layout: Layout, more: Collection[str]) -> Layout:
    return msgspec.structs.replace(layout, differing=layout.differing.union(more))


def _agree_on_partition(inventory: Inventory, captured: Captured, meeting: Meeting) -> Partition:
    geometries: list[bytes] = []  # filled on rank 0 only
    meeting.decide(msgspec.msgpack.encode(inventory.geometries), geometries.extend)
    reply = meeting.decide_on_distinct(
        msgspec.msgpack.encode(inventory.catalog), lambda catalogs: judge_catalogs(catalogs, geometries)
    )
    partition = msgspec.msgpack.decode(reply, type=Partition)
    partition.require_whole_tensors()
    if partition.postponed:
        # Should all of those tensors turn out to differ, each rank will need a copy of its own.
        size = sum(held.values.nbytes for held in _boxes_held(captured, partition.postponed))
        if not meeting.decide(fits_in_memory(size), all):
            return msgspec.structs.replace(partition, postponed=frozenset())
    return partition
