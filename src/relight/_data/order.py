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

# A permutation is turned into Python's integers this many at a time, since they take far more memory than a tensor.
_CHUNK = 4096


@dataclass(frozen=True)
class Cursor:
    """How much of an epoch all ranks together have been handed. Its fields are stored in checkpoints.

    Attributes:
        batches: The number of global batches.
        samples: The number of samples in them, without padding.
        digest: A checksum of their keys if the order is a sampler's, and otherwise 0.
    """

    batches: int = 0
    samples: int = 0
    digest: int = 0


@dataclass(frozen=True)
class Split:
    """How a global batch is divided among the data-parallel ranks, as seen by one of them.

    Attributes:
        rank: This rank's number among them.
        ranks: How many there are.
        pad: Whether a batch that doesn't divide evenly is filled up until it does.
    """

    rank: int
    ranks: int
    pad: bool

    def bounds(self, length: int) -> tuple[int, int]:
        """Returns where this rank's run of a global batch starts and stops. In rank order, the runs make the batch."""
        each, left_over = divmod(length, self.ranks)
        # The first ranks take one left-over sample each.
        start = self.rank * each + min(self.rank, left_over)
        stop = start + each
        if self.rank < left_over:
            stop += 1
        return start, stop

    def padding(self, length: int) -> int:
        """Returns how many samples are added to a global batch of `length`."""
        if not self.pad:
            return 0
        return -length % self.ranks

    def count_batches(self, samples: int, global_batch_size: int, drop_last: bool) -> int:
        """Returns how many batches this rank gets in a whole epoch of `samples`."""
        whole, tail = divmod(samples, global_batch_size)
        if drop_last or tail == 0:
            return whole
        if self.pad or self.rank < tail:
            return whole + 1
        return whole


@dataclass(frozen=True)
class Order:
    """The global batches that are left in an epoch.

    Attributes:
        batches: The keys of each batch.
        head: The epoch's first keys, to pad with. If there are none, a batch is padded with its own.
        checked: Whether the cursor keeps a checksum of the keys, because they come from user code that may not
            repeat itself.
    """

    batches: Iterator[list[Any]]
    head: Sequence[Any] = ()
    checked: bool = False


@dataclass(frozen=True)
class RankShare:
    """One rank's part of a global batch.

    Attributes:
        keys: The keys of its samples.
        start: The position of its first sample in the epoch's global order.
        after: Where the cursor stands once the batch has been handed over.
    """

    keys: list[Any]
    start: int
    after: Cursor


def builtin_order(length: int, seed: int | None, cursor: Cursor, size: int, ranks: int) -> Order:
    """Returns the indices after the cursor in batches of `size`: shuffled by `seed`, or in sequence if it is None.

    It costs the same to open at any cursor.
    """
    if seed is None:
        indices = iter(range(cursor.samples, length))
        return Order(_batched(indices, size), head=range(min(ranks, length)))
    order = torch.randperm(length, generator=torch.Generator().manual_seed(seed), device="cpu")
    chunks = (order[start : start + _CHUNK].tolist() for start in range(cursor.samples, length, _CHUNK))
    return Order(_batched(chain.from_iterable(chunks), size), head=order[:ranks].tolist())


def sampler_order(
    sampler: Iterable[Any], generators: Generators, seed: int, cursor: Cursor, size: int | None, ranks: int
) -> Order:
    """Returns a sampler's keys after the cursor in batches of `size`. With no `size`, it is a batch sampler.

    The sampler is drawn from its start, with `generators` seeded from `seed`. If the keys before the cursor aren't
    those that were handed over, the user is warned.
    """
    with generators.borrowed():
        generators.seed(seed)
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
        # This uses up `skipped`, which moves `batches` on to the cursor.
        skipped_digest = digest(skipped, 0)
        states = generators.get()
    if skipped_digest != cursor.digest:
        warn_of_other_order()
    return Order(_draw_privately(batches, generators, states), head, checked=True)


def rank_shares(order: Order, cursor: Cursor, split: Split, shortest: int) -> Iterator[RankShare]:
    """Yields this rank's share of each batch of `order`, which starts at `cursor`.

    It stops at a batch of fewer than `shortest` samples, and leaves out those in which this rank has no sample.
    """
    for keys in order.batches:
        if len(keys) < shortest:
            return
        batch_start = cursor.samples
        checksum = digest(keys, cursor.digest) if order.checked else 0
        cursor = Cursor(batches=cursor.batches + 1, samples=batch_start + len(keys), digest=checksum)
        padding = islice(cycle(order.head or keys), split.padding(len(keys)))
        padded = [*keys, *padding]
        start, stop = split.bounds(len(padded))
        if stop > start:
            yield RankShare(padded[start:stop], start=batch_start + start, after=cursor)


def digest(keys: Iterable[object], running: int) -> int:
    """Adds `keys` to a running checksum, which doesn't depend on how they are cut into batches.

    Only integers count, since other keys have no bytes that are sure to be the same in another process.
    """
    for key in keys:
        # This runs for every sample, and the first test is much quicker than the second.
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


def _draw_privately(batches: Iterator[list[Any]], generators: Generators, states: list[bytes]) -> Iterator[list[Any]]:
    """Yields `batches`, drawing each from a random stream of their own that starts at `states`.

    A sampler may draw as it goes and may be endless, so its batches can't all be drawn beforehand.
    """
    while True:
        with generators.borrowed():
            generators.set(states)
            batch = next(batches, None)
            states = generators.get()
        if batch is None:
            return
        yield batch
