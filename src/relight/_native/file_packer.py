"""Lays tensors out in safetensors files. Only names, dtypes and shapes decide how, so it serves many saves."""

import bisect
import collections
import dataclasses
import math
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from relight._base.boxes import Box
from relight._base.checksums import BLOCK_SIZE
from relight._base.memory import round_up
from relight._native import compression
from relight._native.partitioner import Part
from relight._native.schema import Chunk
from relight._state.capture import Captured
from relight._torch import dtypes
from relight._torch.sharding import Sharded


class Slot(NamedTuple):
    """Where one part lies in its file."""

    part: int
    position: int
    size: int
    dtype: str


@dataclasses.dataclass(frozen=True, eq=False)
class PackedFile:
    """The plan of one data file: its safetensors header, and where each tensor goes after it."""

    component: str
    header: bytes
    size: int
    slots: list[Slot]  # in order, with no gaps
    chunks: msgspec.Raw  # the same places, already encoded for the index

    def slots_in(self, start: int, stop: int) -> Sequence[Slot]:
        """The slots that overlap those bytes of the file."""
        first = bisect.bisect_right(self.slots, start, key=lambda slot: slot.position + slot.size)
        end = bisect.bisect_left(self.slots, stop, key=lambda slot: slot.position)
        return self.slots[first:end]

    def planes_at(self, start: int) -> str:
        """How to compress the block at `start`: in the way that suits the dtype that fills most of it."""
        stop = start + BLOCK_SIZE
        share = collections.Counter({"uint8": 0})
        for slot in self.slots_in(start, stop):
            share[slot.dtype] += min(slot.position + slot.size, stop) - max(slot.position, start)
        dtype = share.most_common(1)[0][0]
        return compression.planes_for(dtype, dtypes.BY_NAME[dtype].itemsize)


class _Unplaced(NamedTuple):
    """A part that has a file, but no position in it yet."""

    part: int
    tensor: str
    dtype: str
    shape: tuple[int, ...]
    box: Box | None
    size: int


def pack(
    captured: Captured,
    parts: Sequence[Part],
    frozen: Collection[int],
    limit: int,
    apart: Collection[Part] = (),
    differing: Collection[str] = (),
) -> list[PackedFile]:
    """Puts `parts` into files that hold one component each, and about `limit` bytes.

    The `frozen` items get files of their own, so that those files are the same from one save to the next. So do the
    parts in `apart`, so that they can be left out, and the `differing` tensors, so that a peer needn't copy replicas
    along with them.
    """
    groups: dict[tuple[str, bool, bool, bool], list[list[_Unplaced]]] = {}
    filled: dict[tuple[str, bool, bool, bool], int] = collections.defaultdict(int)
    for number, (item, shard) in enumerate(parts):
        _, tensor, dtype, shape, _ = captured.leaves[item]
        data = captured.data[item]
        box = None
        if isinstance(data, Sharded) and shard is not None and data.shards[shard][0].size != data.shape:
            box = data.shards[shard][0]
            shape = box.size
        size = math.prod(shape) * dtypes.BY_NAME[dtype].itemsize
        key = (captured.components[item], item in frozen, parts[number] in apart, tensor in differing)
        would_overflow = filled[key] > 0 and filled[key] + size > limit
        if key not in groups or would_overflow:
            groups.setdefault(key, []).append([])
            filled[key] = 0
        groups[key][-1].append(_Unplaced(number, tensor, dtype, tuple(shape), box, size))
        filled[key] += size
    return [_pack_file(component, entries) for (component, *_), files in groups.items() for entries in files]


def _pack_file(component: str, entries: list[_Unplaced]) -> PackedFile:
    # Safetensors allows no gaps, so the widest elements go first to keep every tensor aligned.
    entries.sort(key=lambda entry: -dtypes.BY_NAME[entry.dtype].itemsize)
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets = []
    offset = 0
    for entry in entries:
        key = entry.tensor.removeprefix(f"{component}/")
        if entry.box:
            key += "@" + ",".join(map(str, entry.box.offset))
        while key in table:
            key += "~"
        dtype = dtypes.BY_NAME[entry.dtype]
        shape = entry.shape
        if dtype not in dtypes.TO_SAFETENSORS:  # It goes in as its bytes. The tree has the real dtype.
            shape = (*shape, dtype.itemsize)
        place = (offset, offset + entry.size)
        table[key] = {"dtype": dtypes.TO_SAFETENSORS.get(dtype, "U8"), "shape": shape, "data_offsets": place}
        offsets.append(offset)
        offset += entry.size
    text = msgspec.json.encode(table)
    start = round_up(8 + len(text))  # the data starts on a page, for direct I/O
    header = struct.pack("<Q", start - 8) + text.ljust(start - 8)
    slots = [Slot(entry.part, start + at, entry.size, entry.dtype) for entry, at in zip(entries, offsets, strict=True)]
    chunks = [Chunk(entry.tensor, slot.position, entry.box) for entry, slot in zip(entries, slots, strict=True)]
    return PackedFile(component, header, start + offset, slots, msgspec.Raw(msgspec.json.encode(chunks)))
