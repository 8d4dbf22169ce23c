"""Who writes what. The ranks agree on it once, and afterwards only confirm that their tensors are the same ones.

A tensor that several families of ranks hold under one name is stored once only if its hashes are equal at this save.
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
from relight._native.checked_reads import family_in, writer_of
from relight._native.schema import Holders, Layout, Share
from relight._state.capture import Captured
from relight._torch import devices, dtypes
from relight._torch.sharding import Sharded

_WORTH_A_WRITER = 4096  # bytes; every writer is one more index for each reader


class Geometry(NamedTuple):
    """What one rank holds of a tensor."""

    family: int
    boxes: tuple[Box | None, ...]  # None for all of it


class Listing(NamedTuple):
    tensor: str
    dtype: str
    shape: Shape
    geometry: int


class Inventory(NamedTuple):
    """The catalog is the same on ranks that differ only in which boxes they hold."""

    catalog: list[Listing]
    geometries: list[Geometry]


class Partition(msgspec.Struct, frozen=True):
    layout: Layout  # whose `differing` has only what can't be equal
    checked: frozenset[str]


class Part(NamedTuple):
    """Something to write: a captured tensor, or one of its shards."""

    item: int
    shard: int | None = None


def inventory(captured: Captured, own_family: int) -> Inventory:
    replicas = captured.graph.replicas()
    numbers: dict[tuple[Geometry, Shape | None], int] = {}
    catalog = []
    for (_, tensor, dtype, shape, _), data in zip(captured.leaves, captured.data, strict=True):
        if isinstance(data, Sharded):
            boxes = tuple(box if box.size != shape else None for box, _ in data.shards)
            key = Geometry(data.family, boxes or (Box.whole((0,) * max(len(shape), 1)),)), shape
            catalog.append(Listing(tensor, dtype, shape, numbers.setdefault(key, len(numbers))))
        else:
            known = replicas.get(devices.address(data)) if replicas and isinstance(data, torch.Tensor) else None
            # Negative, since rank 0 alone and a group that starts with rank 0 are different families.
            geometry = Geometry(-1 - own_family if known is None else known, (None,))
            catalog.append(Listing(tensor, dtype, tuple(shape), numbers.setdefault((geometry, None), len(numbers))))
    return Inventory(catalog, [geometry for geometry, _ in numbers])


def make_partition(
    catalogs: Sequence[tuple[list[int], list[Listing]]], geometries: Sequence[list[Geometry]]
) -> Partition:
    """`catalogs` has each distinct catalog with its ranks, and `geometries` an item for each rank."""
    uses: dict[str, list[tuple[int, Listing]]] = collections.defaultdict(list)
    for number, (_, catalog) in enumerate(catalogs):
        for listing in catalog:
            uses[listing.tensor].append((number, listing))
    splits: list[list[Share]] = []
    known: dict[Any, tuple[int, set[frozenset[Box | None]], int]] = {}
    pools: dict[tuple[int, int], list[tuple[int, str, int]]] = collections.defaultdict(list)
    checked, differing = set(), set()
    for tensor, used in uses.items():
        signature = tuple((number, listing.geometry) for number, listing in used)
        if signature not in known:
            held = [(rank, geometries[rank][one.geometry], one.shape) for n, one in used for rank in catalogs[n][0]]
            split, families = _split(tensor, sorted(held, key=lambda holding: holding[0]))
            known[signature] = (len(splits), set(families), len(families))
            splits.append(split)
        number, cuts, family_count = known[signature]
        if len(cuts) > 1 or len({(listing.dtype, listing.shape) for _, listing in used}) > 1:
            differing.add(tensor)
        elif family_count > 1:
            checked.add(tensor)
        first, holders = used[0][1], splits[number][0].ranks
        size = math.prod(first.shape) * dtypes.BY_NAME[first.dtype].itemsize // len(splits[number])
        pools[holders[0], len(holders)].append((size, tensor, number))
    turns = {tensor: place for (_, count), pool in pools.items() for tensor, place in _take_turns(pool, count).items()}
    return Partition(Layout(splits, turns, frozenset(differing)), frozenset(checked))


def _split(tensor: str, held: list[tuple[int, Geometry, Shape]]) -> tuple[list[Share], list[frozenset[Box | None]]]:
    """The shares of a tensor, and the boxes that each family cuts it into."""
    shares: dict[Box | None, Share] = {}
    families: dict[int, tuple[Shape, set[Box | None]]] = {}
    for rank, (family, boxes), shape in held:
        families.setdefault(family, (shape, set()))[1].update(box for box in boxes if box is None or box.numel)
        for box in boxes:
            share = shares.get(box) or shares.setdefault(box, Share(box, [], []))
            share.ranks.append(rank)
            share.families.append(family)
    for shape, cut in families.values():
        if cut != {None} and not tiles([box or Box.whole(shape) for box in cut], Box.whole(shape)):
            raise UnsupportedValueError(
                f"The ranks that are saving don't hold all of {tensor} between them. Every rank that has a shard of it "
                "must have it in its state, and take part in the save."
            )
    return list(shares.values()), [frozenset(cut) for _, cut in families.values()]


def _take_turns(pool: list[tuple[int, str, int]], holders: int) -> dict[str, tuple[int, int]]:
    """Gives each tensor, the largest first, to the holder with the least to write."""
    count = max(1, min(holders, sum(size for size, _, _ in pool) // _WORTH_A_WRITER))
    loads, places = [(0, turn) for turn in range(count)], {}
    for size, tensor, split in sorted(pool, reverse=True):
        load, turn = loads[0]
        heapq.heapreplace(loads, (load + size, turn))
        places[tensor] = (split, turn)
    return places


def find_differing(reports: Sequence[Sequence[tuple[str, Any, bytes]]]) -> list[str]:
    """Each report has the hash of every box that some ranks hold of the tensors to be checked."""
    first: dict[tuple[str, Any], bytes] = {}
    return sorted(
        {tensor for report in reports for tensor, box, h in report if first.setdefault((tensor, box), h) != h}
    )


def own_parts(captured: Captured, layout: Layout, rank: int, present: Collection[int]) -> list[Part]:
    """What `rank` writes into a folder that the `present` ranks use."""
    mine: dict[tuple[int, int, bool], set[Box | None]] = {}
    parts = []
    for item, (leaf, data) in enumerate(zip(captured.leaves, captured.data, strict=True)):
        key = number, turn, differs = *layout.tensors[leaf[1]], leaf[1] in layout.differing
        if key not in mine:
            split = layout.splits[number]
            family = family_in(split, rank) if differs else None
            mine[key] = {s.box for s in split if rank in s.ranks and writer_of(s, turn, family, present) == rank}
        if isinstance(data, Sharded):
            boxes = (box if box.size != data.shape else None for box, _ in data.shards)
            parts += [Part(item, shard) for shard, box in enumerate(boxes) if box in mine[key]]
        elif None in mine[key]:
            parts.append(Part(item))
    return parts


def choose_holders(digests: Sequence[dict[str, bytes]], nodes: Sequence[int]) -> dict[str, Holders]:
    """For each component, which rank stores each rank's tree: the first on its node that has the same one."""
    holders: dict[str, Holders] = {}
    for name in dict.fromkeys(name for own in digests for name in own):
        first: dict[tuple[int, bytes], int] = {}
        ranks = [first.setdefault((nodes[r], own[name]), r) if name in own else None for r, own in enumerate(digests)]
        if len(first) == 1 and ranks[0] is not None and None not in ranks:
            holders[name] = ranks[0]
        else:
            holders[name] = "own" if len(first) == len(ranks) else ranks
    return holders


def holder_for(holders: Holders, rank: int) -> int | None:
    return holders[rank] if isinstance(holders, list) else rank if holders == "own" else holders
