"""`relight.DataLoader`: batches that depend on the seed, the epoch and the position, and on nothing else."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import asdict
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler, IterableDataset

from relight._data.fetchers import SeededFetcher, SeededTask
from relight._data.generators import derive
from relight._data.loader import Loader
from relight._data.order import Cursor, Order, Split, builtin_order, sampler_order, shares
from relight._data.order_sources import OrderSources, tell_epoch
from relight._data.stateful_workers import StatefulWorkers
from relight._data.stream_reader import Streamer, can_seek, log_replay, stream_notes
from relight._data.worker_pool import WorkerPool
from relight._torch.loader_internals import is_datapipe

_UNSET: Any = object()


class DataLoader(Loader):
    """Takes the arguments of torch's loader, resumes in mid-epoch, and splits each global batch among the ranks.

    Args:
        batch_size: Samples in a batch on each rank.
        sampler, batch_sampler: Give the order, or the global batches, for all ranks together.
        seed: With the epoch and a sample's position, decides the order and seeds the global generators for that
            sample. It must be the same on all ranks.
        global_batch_size: Samples in a batch on all ranks together, instead of `batch_size`.
        pad: Whether a tail that doesn't divide among the ranks is filled up with the epoch's first samples.
        group: The data-parallel ranks, as a process group or a 1-D device mesh. By default, all ranks.

    An iterable dataset divides itself among ranks and workers, as it does with torch's loader.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = _UNSET,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int = 0,
        global_batch_size: int | None = None,
        pad: bool = True,
        group: "dist.ProcessGroup | DeviceMesh | None" = None,
    ) -> None:
        self._pad = pad
        self._group = _process_group(group)
        self._global_batch_size = global_batch_size
        if global_batch_size is not None:
            if batch_size not in (_UNSET, None) or batch_sampler is not None:
                raise ValueError("global_batch_size takes the place of batch_size and batch_sampler: pass only one.")
            batch_size = _per_rank(global_batch_size, self._split().ranks)
        # Never iterated: torch checks the arguments, fills in their defaults and keeps them.
        arguments = torch.utils.data.DataLoader(
            dataset,
            1 if batch_size is _UNSET else batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        super().__init__(arguments)
        self._shuffle = bool(shuffle)
        self._sampler_batches = batch_sampler is not None
        self._sampler = batch_sampler if self._sampler_batches else sampler
        self._parts = OrderSources(self._sampler)
        _check_source(dataset, self._parts)
        given = [each for each in (generator, *self._parts.generators.own) if isinstance(each, torch.Generator)]
        self._key = derive(operator.index(seed), *(each.initial_seed() for each in given))
        streams = isinstance(dataset, IterableDataset)
        self._workers = WorkerPool((Streamer if streams else SeededFetcher)(arguments), arguments)
        self._relay = StatefulWorkers(self._workers) if streams else None
        self._cursor = Cursor()

    @property
    def global_batch_size(self) -> int | None:
        """Samples in a batch on all ranks together, or None if a batch sampler decides."""
        if self._sampler_batches:
            return None
        ranks = self._split().ranks
        if self._global_batch_size is None:
            return (self._loader.batch_size or 1) * ranks
        return _per_rank(self._global_batch_size, ranks) * ranks

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        size = self.global_batch_size
        if size is None or self._relay is not None:
            return len(self._loader)
        return self._split().count(len(self.sampler), size, self.drop_last)

    def _split(self) -> Split:
        # Asked each time, because trainers often start the process group after the loader is built.
        if not (dist.is_available() and dist.is_initialized()):
            return Split(0, 1, self._pad)
        return Split(dist.get_rank(self._group), dist.get_world_size(self._group), self._pad)

    def _setup(self) -> dict[str, Any]:
        if self._relay is not None:
            return {
                "kind": "a relight.DataLoader of an iterable dataset",
                "the number of ranks": self._split().ranks,
                "num_workers": self.num_workers,
                "batch_size": self.batch_size,
                "resuming by state_dict": can_seek(self.dataset),
            }
        order = "shuffled" if self._shuffle else "sequential"
        if self._sampler is not None:
            order = f"a {'batch ' if self._sampler_batches else ''}sampler ({self._parts.describe()})"
        return {
            "kind": "a relight.DataLoader of a map-style dataset",
            "the dataset's length": len(self.dataset) if isinstance(self.dataset, Sized) else None,
            "the order": order,
        }

    def _place(self) -> dict[str, Any]:
        if self._relay is not None:
            return {"key": self._key, "workers": self._relay.state_dict()}
        return {
            "key": self._key,
            # A rank that had no sample in some batch has been handed fewer, and all must store the same.
            "position": self._cursor.batches,
            "cursor": asdict(self._cursor),
            "global_batch_size": self.global_batch_size,
            "samplers": self._parts.state_dict(),
        }

    def _go_to(self, state: Mapping[str, Any]) -> None:
        self._key = state["key"]
        if self._relay is not None:
            self._relay.load_state_dict(state["workers"])
        else:
            self._cursor = Cursor(**state["cursor"])
            self._parts.load_state_dict(state["samplers"], opened=True)

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        if self._relay is not None:
            return stream_notes(state["workers"])
        if state["global_batch_size"] == self.global_batch_size:
            return []
        return [
            f"the global batch size was {state['global_batch_size']} and is now {self.global_batch_size}: "
            "the epoch goes on with the same samples, in other batches"
        ]

    def _rewind(self) -> None:
        self._cursor = Cursor()
        self._parts.close()
        if self._relay is not None:
            self._relay.rewind()

    def _open(self) -> Iterator[Any]:
        split, epoch = self._split(), self.epoch
        # Persistent workers keep their first seed, which a resumed run must give them too.
        born = 0 if self.persistent_workers else epoch
        worker_seeds = torch.Generator().manual_seed(derive(self._key, "workers", born, split.rank))
        tell_epoch(self.dataset, epoch)
        if self._relay is not None:
            if self._global_batch_size not in (None, (self.batch_size or 1) * split.ranks):
                raise ValueError("With global_batch_size, build the loader after init_process_group().")
            if not can_seek(self.dataset):
                log_replay(self.dataset, self.position)
            return self._relay.open(repeat(None), worker_seeds, epoch, derive(self._key, epoch, split.rank))
        size, key = self.global_batch_size, derive(self._key, "samples", epoch)
        shortest = size if size and self.drop_last else 0
        mine = shares(self._order(size, split.ranks), self._cursor, split, shortest)
        return map(self._hand_over, self._workers.run(map(SeededTask, repeat(epoch), repeat(key), mine), worker_seeds))

    def _order(self, size: int | None, ranks: int) -> Order:
        key = derive(self._key, "order", self.epoch)
        if self._sampler is None:
            return builtin_order(len(self.dataset), key if self._shuffle else None, self._cursor, size or 1, ranks)
        self._parts.open()
        self._parts.set_epoch(self.epoch)
        return sampler_order(self._sampler, self._parts.generators, key, self._cursor, size, ranks)

    def _hand_over(self, reply: tuple[Any, Cursor]) -> Any:
        batch, self._cursor = reply
        return batch


def _process_group(group: Any) -> Any:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f'group is a mesh of {group.ndim} dimensions. Pass the data-parallel one, as mesh["dp"].')
        return group.get_group()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, or a 1-D DeviceMesh, not {group!r}.")
    return group


def _per_rank(global_batch_size: int, ranks: int) -> int:
    if operator.index(global_batch_size) < 1 or global_batch_size % ranks:
        raise ValueError(
            f"global_batch_size must be a positive multiple of the {ranks} ranks, got {global_batch_size}."
        )
    return global_batch_size // ranks


def _check_source(dataset: Any, parts: OrderSources) -> None:
    # Other libraries' versions, such as timm's, aren't subclasses but keep the attribute.
    if any(isinstance(part, DistributedSampler) or getattr(part, "num_replicas", 1) != 1 for part in parts.all):
        raise ValueError(
            "relight.DataLoader splits each batch among the ranks by itself, so a DistributedSampler would split "
            "twice. Pass shuffle=True instead, or keep torch's loader and wrap it in relight.resumable()."
        )
    if is_datapipe(dataset) and isinstance(dataset, IterableDataset):
        raise TypeError("Only torch's loader shards a datapipe. Build that one and wrap it in relight.resumable().")
