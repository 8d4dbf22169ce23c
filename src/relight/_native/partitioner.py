"""Decides who writes what. Everything here is a pure function of what the ranks say that they hold.

A *family* is a set of ranks that are known to hold parts of one and the same tensor, such as the ranks of a DTensor's
mesh or DDP's replicas. A tensor that several families hold under one name is stored once only if its hashes are equal
at this save. Throughout, a box of None stands for the whole tensor.
"""

import collections
import heapq
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from relight._base.boxes import Box, Shape, tiles
from relight._base.errors import UnsupportedValueError
from relight._base.text import shorten
from relight._native.schema import Holders, Layout, Share
from relight._state.capture import Captured, Leaf
from relight._torch import devices, dtypes, fingerprint
from relight._torch.sharding import Sharded

_WORTH_A_WRITER = 4096  # bytes; every writer is one more index for each reader

BoxDigest = tuple[str, Box | None, bytes]  # a tensor's name, a box of it, and the hash of the values there


class IncompleteTensorsError(UnsupportedValueError):
    """The ranks hold only some shards of `tensors`. All ranks raise it at one point, so their meeting can go on."""

    tensors: frozenset[str] = frozenset()


class Geometry(NamedTuple):
    """Which boxes of a tensor one rank holds, and in which family."""

    family: int
    boxes: tuple[Box | None, ...]


class Listing(NamedTuple):
    """One tensor in a rank's catalog."""

    tensor: str
    dtype: str
    shape: Shape
    geometry: int  # a position in the rank's `Inventory.geometries`
    on_device: bool  # whether it is better compared on its device than on the host
    can_wait: bool  # whether it will stay as it is until the snapshot has been copied behind training


class Inventory(NamedTuple):
    """What one rank holds. Every save takes one, only to compare it with the last, so it is kept in plain lists."""

    leaves: list[Leaf]
    positions: list[int]  # for each leaf, the position of its geometry in `geometries`
    can_wait: list[bool]  # for each leaf
    geometries: list[Geometry]

    @property
    def catalog(self) -> list[Listing]:
        """It is large, but the same for ranks that differ only in their boxes, and so travels once."""
        rows = zip(self.leaves, self.positions, self.can_wait, strict=True)
        return [
            Listing(tensor, dtype, tuple(shape), position, fingerprint.suits(device), can_wait)
            for (_, tensor, dtype, shape, device), position, can_wait in rows
        ]


class Partition(msgspec.Struct, frozen=True):
    """The agreed division of the work. It holds for as long as no rank's inventory changes."""

    layout: Layout  # its `differing` has only the tensors that can't be equal, whatever their values
    checked: frozenset[str]  # the tensors whose hashes must be compared at each save
    on_device: frozenset[str]  # those of them that every holder compares on its device
    postponed: frozenset[str]  # those of them that every holder can compare behind training
    incomplete: frozenset[str] = frozenset()  # the tensors of which some family lacks a shard

    def require_whole_tensors(self) -> None:
        if self.incomplete:
            error = IncompleteTensorsError(
                f"The ranks that are saving don't hold all of {shorten(sorted(self.incomplete), 3)} between them. "
                "Every rank that has a shard of a tensor must have it in its state, and take part in the save."
            )
            error.tensors = self.incomplete
            raise error


class Part(NamedTuple):
    """Something to write: a captured tensor, or one of its shards."""

    item: int
    shard: int | None = None


class _Holding(NamedTuple):
    """What one rank has of one tensor."""

    rank: int
    geometry: Geometry
    shape: Shape


class _Spread(NamedTuple):
    """One way in which tensors are spread over the ranks."""

    number: int  # its position in `Layout.splits`
    shares: list[Share]
    family_count: int
    is_cut_alike: bool  # whether every family cuts the tensor into the same boxes
    is_whole: bool  # whether every family has all of the tensor


class _Load(NamedTuple):
    """A tensor that some holder has to write."""

    size: int
    tensor: str
    split: int


def boxes_of(sharded: Sharded) -> list[Box | None]:
    """The box of each of this rank's shards."""
    return [None if box.size == sharded.shape else box for box, _ in sharded.shards]


def data_of(captured: Captured, part: Part) -> Any:
    """The tensor that a part stands for. It is a stored one in a conversion."""
    data = captured.data[part.item]
    if isinstance(data, Sharded) and part.shard is not None:
        _, shard = data.shards[part.shard]
        return shard
    return data


def inventory(captured: Captured, global_rank: int, lasting: Collection[int] = ()) -> Inventory:
    """Lists this rank's tensors. One that isn't known to be shared with other ranks is in a family of its own.

    `lasting` has the addresses of the tensors that may be read behind training.
    """
    replicas = captured.graph.replicas()
    # Negative, since rank 0 alone and a group that starts with rank 0 are different families.
    own_family = -1 - global_rank
    numbers: dict[tuple[int, tuple[Box | None, ...], Shape | None], int] = {}  # by family, boxes and whole shape
    positions = []
    can_wait = []
    for data in captured.data:
        if isinstance(data, Sharded):
            # A rank with no shard still belongs to the family, so it lists an empty box.
            boxes = boxes_of(data) or [Box.whole((0,) * max(len(data.shape), 1))]
            positions.append(numbers.setdefault((data.family, tuple(boxes), data.shape), len(numbers)))
            addresses = (devices.address(shard) for _, shard in data.shards if shard.numel())
            can_wait.append(bool(lasting) and all(address in lasting for address in addresses))
        else:
            address = devices.address(data) if isinstance(data, torch.Tensor) else 0
            positions.append(numbers.setdefault((replicas.get(address, own_family), (None,), None), len(numbers)))
            can_wait.append(address in lasting)
    return Inventory(captured.leaves, positions, can_wait, [Geometry(family, held) for family, held, _ in numbers])


def make_partition(
    catalogs: Sequence[tuple[list[int], list[Listing]]], geometries: Sequence[list[Geometry]]
) -> Partition:
    """`catalogs` has each distinct catalog with its ranks, and `geometries` has an item for each rank."""
    listings: dict[str, list[tuple[int, Listing]]] = collections.defaultdict(list)
    for catalog_number, (_, catalog) in enumerate(catalogs):
        for listing in catalog:
            listings[listing.tensor].append((catalog_number, listing))

    # Most tensors are spread like some other, so each distinct way is worked out once.
    splits: dict[tuple[tuple[int, int], ...], _Spread] = {}
    loads: dict[tuple[int, int], list[_Load]] = collections.defaultdict(list)  # by first holder and count of holders
    checked: set[str] = set()
    differing: set[str] = set()
    incomplete: set[str] = set()
    for tensor, listed in listings.items():
        signature = tuple((catalog_number, listing.geometry) for catalog_number, listing in listed)
        if signature not in splits:
            holdings = [
                _Holding(rank, geometries[rank][listing.geometry], listing.shape)
                for catalog_number, listing in listed
                for rank in catalogs[catalog_number][0]
            ]
            splits[signature] = _make_split(len(splits), holdings)
        split = splits[signature]
        if not split.is_whole:
            incomplete.add(tensor)

        has_one_type = len({(listing.dtype, listing.shape) for _, listing in listed}) == 1
        if not (split.is_cut_alike and has_one_type):
            differing.add(tensor)
        elif split.family_count > 1:
            checked.add(tensor)

        _, first = listed[0]
        holders = split.shares[0].ranks
        size = math.prod(first.shape) * dtypes.BY_NAME[first.dtype].itemsize // len(split.shares)
        loads[holders[0], len(holders)].append(_Load(size, tensor, split.number))

    turns: dict[str, tuple[int, int]] = {}
    for (_, holder_count), load in loads.items():
        turns |= _take_turns(load, holder_count)
    layout = Layout([split.shares for split in splits.values()], turns, frozenset(differing))
    on_device = {tensor for tensor in checked if all(listing.on_device for _, listing in listings[tensor])}
    postponed = {tensor for tensor in checked if all(listing.can_wait for _, listing in listings[tensor])}
    return Partition(layout, frozenset(checked), frozenset(on_device), frozenset(postponed), frozenset(incomplete))


def _make_split(number: int, holdings: list[_Holding]) -> _Spread:
    """Groups the ranks by the boxes that they hold of one tensor."""
    shares: dict[Box | None, Share] = {}
    shapes: dict[int, Shape] = {}
    cuts: dict[int, set[Box | None]] = {}
    for rank, (family, boxes), shape in sorted(holdings, key=lambda holding: holding.rank):
        shapes.setdefault(family, shape)
        cuts.setdefault(family, set()).update(box for box in boxes if box is None or box.numel)
        for box in boxes:
            if box not in shares:
                shares[box] = Share(box, [], [])
            shares[box].ranks.append(rank)
            shares[box].families.append(family)

    is_whole = True
    for family, cut in cuts.items():
        whole = Box.whole(shapes[family])
        if cut != {None} and not tiles([box or whole for box in cut], whole):
            is_whole = False
    is_cut_alike = len({frozenset(cut) for cut in cuts.values()}) == 1
    return _Spread(number, list(shares.values()), len(cuts), is_cut_alike, is_whole)


def _take_turns(loads: list[_Load], holder_count: int) -> dict[str, tuple[int, int]]:
    """Gives each tensor, the largest first, to the holder with the least to write. Returns its split and its turn."""
    total = sum(load.size for load in loads)
    writer_count = max(1, min(holder_count, total // _WORTH_A_WRITER))
    writers = [(0, turn) for turn in range(writer_count)]  # a heap of bytes to write, and whose they are
    places = {}
    for size, tensor, split in sorted(loads, reverse=True):
        assigned, turn = writers[0]
        heapq.heapreplace(writers, (assigned + size, turn))
        places[tensor] = (split, turn)
    return places


def find_differing(reports: Sequence[Sequence[BoxDigest]]) -> list[str]:
    """The tensors of which two reports give different hashes for the same box."""
    first_seen: dict[tuple[str, Box | None], bytes] = {}
    differing = set()
    for report in reports:
        for tensor, box, hashed in report:
            if first_seen.setdefault((tensor, box), hashed) != hashed:
                differing.add(tensor)
    return sorted(differing)


def writer_in_turn(share: Share, turn: int, family: int | None, present: Collection[int]) -> int | None:
    """Which of the ranks that hold a box writes it, into the folder that the `present` ranks use.

    `family` is None if every family has the same values. The result is None if no rank there holds the box.
    """
    holders = [
        rank for rank, own in zip(share.ranks, share.families, strict=True) if rank in present and family in (None, own)
    ]
    if not holders:
        return None
    return holders[turn % len(holders)]


def family_in(split: list[Share], rank: int) -> int | None:
    """The family that `rank` belongs to in a split, or None if it held no part."""
    for share in split:
        if rank in share.ranks:
            return share.families[share.ranks.index(rank)]
    return None


def own_parts(captured: Captured, layout: Layout, rank: int, same_folder: Collection[int]) -> list[Part]:
    """What `rank` writes into the folder that the ranks in `same_folder` use."""
    own_boxes: dict[tuple[int, int, bool], set[Box | None]] = {}
    parts = []
    for item, ((_, tensor, *_), data) in enumerate(zip(captured.leaves, captured.data, strict=True)):
        split_number, turn = layout.tensors[tensor]
        differs = tensor in layout.differing
        key = (split_number, turn, differs)
        if key not in own_boxes:
            shares = layout.splits[split_number]
            family = family_in(shares, rank) if differs else None
            own_boxes[key] = {
                share.box
                for share in shares
                if rank in share.ranks and writer_in_turn(share, turn, family, same_folder) == rank
            }
        if isinstance(data, Sharded):
            parts += [Part(item, shard) for shard, box in enumerate(boxes_of(data)) if box in own_boxes[key]]
        elif None in own_boxes[key]:
            parts.append(Part(item))
    return parts


def choose_holders(digests: Sequence[dict[str, bytes]], leaders: Sequence[int]) -> dict[str, Holders]:
    """For each component, which rank stores each rank's tree: the first on its node that has the same one.

    `digests` has, for each rank, the hash of each of its components' trees.
    """
    holders: dict[str, Holders] = {}
    for name in dict.fromkeys(name for own in digests for name in own):
        first_with: dict[tuple[int, bytes], int] = {}
        by_rank: list[int | None] = []
        for rank, own in enumerate(digests):
            if name in own:
                by_rank.append(first_with.setdefault((leaders[rank], own[name]), rank))
            else:
                by_rank.append(None)

        if len(first_with) == 1 and None not in by_rank:
            holders[name] = 0
        elif len(first_with) == len(by_rank):
            holders[name] = "own"
        else:
            holders[name] = by_rank
    return holders


def holder_for(holders: Holders, rank: int) -> int | None:
    """The rank whose index has the tree that `rank` saved, or None if `rank` had no such component."""
    if isinstance(holders, list):
        return holders[rank]
    if holders == "own":
        return rank
    return holders
