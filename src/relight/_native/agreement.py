"""The rounds in which ranks agree on who writes what. The decisions themselves are in `partitioner.py`.

Each `judge_*` function runs on rank 0, with one message from every rank or from every distinct group of ranks.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import torch

from relight._base.checksums import digest
from relight._base.errors import UnsupportedValueError
from relight._native import partitioner
from relight._native.partitioner import BoxDigest, Geometry, Inventory, Listing, Partition
from relight._native.schema import Holders, Layout
from relight._ranks.world import Meeting
from relight._source.byte_ranges import content_digests
from relight._state.capture import Captured
from relight._torch.sharding import Sharded


class Agreement:
    """Remembers the partition of the last save, so that ranks make a new one only when their tensors have changed."""

    def __init__(self) -> None:
        self._last: tuple[Inventory, Partition] | None = None

    def reach(
        self, captured: Captured, meeting: Meeting, leaders: Sequence[int]
    ) -> tuple[dict[str, Holders], Layout | None]:
        """Collective. Returns who stores each component's tree, and who writes each tensor.

        There is no layout when one process writes only whole tensors.
        """
        world = meeting.world
        if world.size == 1 and not any(type(data) is Sharded for data in captured.data):
            return dict.fromkeys(captured.trees, 0), None

        inventory = partitioner.inventory(captured, world.members[world.rank])
        has_changed = self._last is None or self._last[0] != inventory
        message = [has_changed, {name: digest(tree) for name, tree in captured.trees.items()}]
        any_has_changed, holders = meeting.decide(message, lambda messages: judge_trees(messages, leaders))
        if any_has_changed or self._last is None:
            self._last = None  # If the next line fails, the old partition must not be used again.
            self._last = inventory, _agree_on_partition(inventory, meeting)
        _, partition = self._last

        differing = partition.layout.differing
        if partition.checked:
            digests = msgspec.msgpack.encode(box_digests(captured, partition.checked))
            differing = differing.union(meeting.decide_on_distinct(digests, judge_digests))
        return holders, msgspec.structs.replace(partition.layout, differing=differing)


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


def box_digests(captured: Captured, checked: Collection[str]) -> list[BoxDigest]:
    """Hashes what this rank holds of the `checked` tensors."""
    places: list[tuple[str, Any]] = []
    views: list[torch.Tensor] = []
    for (_, tensor, *_), data in zip(captured.leaves, captured.data, strict=True):
        if tensor not in checked:
            continue
        if isinstance(data, Sharded):
            places += [(tensor, box) for box in partitioner.boxes_of(data)]
            views += [view for _, view in data.shards]
        elif isinstance(data, torch.Tensor):
            places.append((tensor, None))
            views.append(data)
    return [(tensor, box, hashed) for (tensor, box), hashed in zip(places, content_digests(views), strict=True)]


def _agree_on_partition(inventory: Inventory, meeting: Meeting) -> Partition:
    geometries: list[bytes] = []  # filled on rank 0 only
    meeting.decide(msgspec.msgpack.encode(inventory.geometries), geometries.extend)
    reply = meeting.decide_on_distinct(
        msgspec.msgpack.encode(inventory.catalog),
        lambda catalogs: judge_catalogs(catalogs, geometries),
        (UnsupportedValueError,),
    )
    return msgspec.msgpack.decode(reply, type=Partition)
