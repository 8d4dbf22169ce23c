"""The order of a map-style epoch, the same on every rank, and each rank's share of it."""

import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from numbers import Integral
from typing import Any

import torch

from relight._base.errors import CheckpointWarning
from relight._data.generators import Generators

_CHUNK = 4096


@dataclass(frozen=True)
class Cursor:
    """How much of an epoch all ranks together have been handed. Padding doesn't count."""

    batches: int = 0
    samples: int = 0
    digest: int = 0


@dataclass(frozen=True)
class Split:
    rank: int
    ranks: int
    pad: bool

    def bounds(self, length: int) -> tuple[int, int]:
        """This rank's run of a global batch. Joined in rank order, the runs are the batch."""
        each, extra = divmod(length, self.ranks)
        start = self.rank * each + min(self.rank, extra)
        return start, start + each + (self.rank < extra)

    def padding(self, length: int) -> int:
        return -length % self.ranks if self.pad else 0

    def count(self, samples: int, size: int, drop_last: bool) -> int:
        """The batches that this rank gets in a whole epoch."""
        whole, tail = divmod(samples, size)
        return whole + (not drop_last and tail > (0 if self.pad else self.rank))


@dataclass(frozen=True)
class Order:
    """The global batches left in an epoch."""

    batches: Iterator[list[Any]]
    head: Sequence[Any] = ()
    """The epoch's first keys, to pad with. Without them, a batch is padded with its own."""
    checked: bool = False
    """Whether it comes from user code, which may not repeat itself."""


@dataclass(frozen=True)
class RankShare:
    """One rank's part of a global batch."""

    keys: list[Any]
    start: int
    after: Cursor


def builtin_order(length: int, key: int | None, cursor: Cursor, size: int, ranks: int) -> Order:
    """Shuffled by `key`, or in sequence if it is None. It costs the same to open at any cursor."""
    if key is None:
        return Order(_batched(iter(range(cursor.samples, length)), size), range(min(ranks, length)))
    order = torch.randperm(length, generator=torch.Generator().manual_seed(key), device="cpu")
    chunks = (order[start : start + _CHUNK].tolist() for start in range(cursor.samples, length, _CHUNK))
    return Order(_batched(chain.from_iterable(chunks), size), order[:ranks].tolist())


def sampler_order(
    sampler: Iterable[Any], generators: Generators, key: int, cursor: Cursor, size: int | None, ranks: int
) -> Order:
    """Draws the sampler from its start up to the cursor. With no `size`, it is a batch sampler."""
    with generators.borrowed():
        generators.seed(key)
        drawn = iter(sampler)
        if size is None:
            head = []
            skipped: Iterable[Any] = chain.from_iterable(islice(drawn, cursor.batches))
            batches: Iterator[list[Any]] = map(list, drawn)
        else:
            head = list(islice(drawn, ranks))
            drawn = chain(head, drawn)
            skipped = islice(drawn, cursor.samples)
            batches = _batched(drawn, size)
        found = digest(skipped, 0)
        states = generators.get()
    if found != cursor.digest:
        warn_of_other_order()
    return Order(_privately(batches, generators, states), head, checked=True)


def shares(order: Order, cursor: Cursor, split: Split, shortest: int) -> Iterator[RankShare]:
    """This rank's shares, leaving out a last batch under `shortest` and those in which it has no sample."""
    for keys in order.batches:
        if len(keys) < shortest:
            return
        first = cursor.samples
        cursor = Cursor(cursor.batches + 1, first + len(keys), digest(keys, cursor.digest) if order.checked else 0)
        padded = keys + list(islice(cycle(order.head or keys), split.padding(len(keys))))
        start, stop = split.bounds(len(padded))
        if stop > start:
            yield RankShare(padded[start:stop], first + start, cursor)


def digest(keys: Iterable[Any], running: int) -> int:
    """A checksum of the integer keys, however they are cut into batches. Others have no stable bytes."""
    for key in keys:
        if type(key) is int or isinstance(key, Integral):
            running = zlib.crc32(b"%d," % int(key), running)
    return running


def warn_of_other_order() -> None:
    warnings.warn(
        "The sampler gave another order than before the restore, so the rest of this epoch may repeat or miss "
        "samples. Make its order depend only on set_epoch(), its state_dict() and its generators.",
        CheckpointWarning,
        stacklevel=2,
    )


def _batched(keys: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while batch := list(islice(keys, size)):
        yield batch


def _privately(batches: Iterator[list[Any]], generators: Generators, states: list[bytes]) -> Iterator[list[Any]]:
    """Gives a lazy sampler a random stream of its own. It may be endless, so it can't be drawn in one go."""
    while True:
        with generators.borrowed():
            generators.set(states)
            batch = next(batches, None)
            states = generators.get()
        if batch is None:
            return
        yield batch
