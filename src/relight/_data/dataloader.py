"""`relight.DataLoader`: batches that depend on the seed, the epoch and the position, and on nothing else."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import asdict
from itertools import islice, repeat
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler, IterableDataset

from relight._data.fetchers import SeededFetcher, SeededTask
from relight._data.generators import derive_seed
from relight._data.loader import Loader
from relight._data.order import Cursor, Order, RankShare, Split, builtin_order, rank_shares, sampler_order
from relight._data.order_sources import OrderSources, tell_epoch
from relight._data.setups import LENGTH
from relight._data.stateful_workers import StatefulWorkers, check_marks
from relight._data.stream_reader import Streamer, can_seek, log_replay, stream_notes
from relight._data.worker_pool import WorkerPool
from relight._torch.loader_internals import is_datapipe

# Tells a `batch_size` that was left out from one that was given, which would clash with `global_batch_size`.
_UNSET: Any = object()


class DataLoader(Loader):
    """A replacement for torch's loader that resumes in the middle of an epoch, and splits batches among the ranks.

    Put it in the state, and the first pass after a restore goes on with the same order and the same random
    augmentation. For that, the CPU generators of torch, NumPy and `random` are seeded before each sample and before
    `collate_fn`, from the seed, the epoch and the position. The training loop's own random streams are untouched.

    With a map-style dataset, each rank gets a consecutive run of every global batch, so no `DistributedSampler` is
    needed. A resume reads no skipped sample, and may have another number of workers or ranks.

    An iterable dataset divides itself among ranks and workers, as it does with torch's loader, and resumes on the
    same number of both. It resumes by its `state_dict` and `load_state_dict` if it has them, and is otherwise read
    again up to the position.

    Args:
        dataset: A map-style or iterable dataset. Its `set_epoch`, if it has one, is called for each pass.
        batch_size: The number of samples in a batch on each rank, 1 by default. None turns batching off.
        shuffle: Whether each epoch has a new random order.
        sampler: Gives the order for all ranks together. For each pass, its `set_epoch` is called if it has one, and
            it draws from a random stream of its own.
        batch_sampler: Like `sampler`, but gives the global batches.
        num_workers: The number of worker processes. With 0, the training process reads the data. Workers ignore
            SIGTERM, SIGUSR1 and SIGUSR2, so that a job that is being preempted can finish its step and save.
        collate_fn: Makes a batch from a list of samples.
        pin_memory: Whether batches are copied into pinned memory.
        drop_last: Whether an epoch's last global batch is left out if it isn't full.
        timeout: How many seconds to wait for a worker's batch. With 0, there is no limit.
        worker_init_fn: Is called in each new worker, with the worker's number.
        multiprocessing_context: How workers are started.
        generator: A generator whose initial seed is mixed into `seed`. Nothing is drawn from it.
        prefetch_factor: How many batches each worker reads ahead.
        persistent_workers: Whether the workers are kept from one pass to the next.
        pin_memory_device: Is passed on to torch's loader.
        in_order: Must stay True if there are workers, since an order that depends on timing can't be resumed.
        seed: Decides the order and the augmentation. It must be the same on all ranks, as must the seed of
            `generator`. A restore brings back the stored seed.
        global_batch_size: The number of samples in a batch on all ranks together, instead of `batch_size`. It must
            be a multiple of the number of ranks. The global batches then stay the same when that number changes.
        pad: Whether a last batch that doesn't divide among the ranks is filled up with the epoch's first samples.
            With False each sample comes once, so some ranks may get one batch fewer: use that for evaluation.
        group: The data-parallel ranks, as a process group or a 1-D device mesh such as `mesh["dp"]`. By default,
            all ranks.

    Attributes:
        epoch: The 0-based number of the current pass.
        position: The number of batches handed to the loop in the current pass.
        global_batch_size: The number of samples in a batch on all ranks together.
        dataset: The dataset. `batch_size`, `num_workers` and the other attributes of torch's loader are there too.

    Raises:
        ValueError: The sampler splits the data among ranks itself, `global_batch_size` doesn't divide among the
            ranks or comes with `batch_size` or `batch_sampler`, `group` is a mesh of several dimensions, workers
            have `in_order=False`, or torch's loader refuses the arguments.
        TypeError: `dataset` is an iterable datapipe, or `group` is neither a process group nor a device mesh.

    Example:
        loader = relight.DataLoader(dataset, batch_size=4, shuffle=True)
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        with relight.Checkpointer("runs/data", state, every=5) as checkpointer:
            step = checkpointer.resume().step
            while loader.epoch < 2:
                for batch in loader:  # goes on where the last run stopped
                    train_on(batch)
                    step += 1
                    checkpointer.maybe_save(step)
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
        elif batch_size is _UNSET:
            batch_size = 1
        # This loader is never iterated. It is there to check the arguments, fill in their defaults and keep them.
        arguments = torch.utils.data.DataLoader(
            dataset,
            batch_size,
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
        self._has_batch_sampler = batch_sampler is not None
        self._sampler = batch_sampler if self._has_batch_sampler else sampler
        self._sources = OrderSources(self._sampler)
        _refuse_own_sharding(dataset, self._sources)
        self._seed = _mix_seeds(seed, [generator, *self._sources.generators.own])

        # The place in a stream is kept by `_stream_workers`. A map-style dataset has none, and uses `_cursor`.
        self._cursor = Cursor()
        self._stream_workers: StatefulWorkers | None = None
        if isinstance(dataset, IterableDataset):
            self._pool = WorkerPool(Streamer(arguments), arguments)
            self._stream_workers = StatefulWorkers(self._pool)
        else:
            self._pool = WorkerPool(SeededFetcher(arguments), arguments)

    @property
    def global_batch_size(self) -> int | None:
        """The number of samples in a batch on all ranks together, or None if a batch sampler decides that."""
        if self._has_batch_sampler:
            return None
        ranks = self._split().ranks
        if self._global_batch_size is None:
            return (self._loader.batch_size or 1) * ranks
        # The number of ranks may have changed since the loader was built, so the size is checked again.
        return _per_rank(self._global_batch_size, ranks) * ranks

    def __len__(self) -> int:
        """Returns the number of batches that this rank gets in a whole epoch."""
        size = self.global_batch_size
        if size is None or self._stream_workers is not None:
            return len(self._loader)
        return self._split().count_batches(len(self.sampler), size, self.drop_last)

    def _split(self) -> Split:
        # This is asked each time, because trainers often start the process group after the loader is built.
        if not (dist.is_available() and dist.is_initialized()):
            return Split(rank=0, ranks=1, pad=self._pad)
        return Split(rank=dist.get_rank(self._group), ranks=dist.get_world_size(self._group), pad=self._pad)

    def _setup(self) -> dict[str, Any]:
        if self._stream_workers is not None:
            return {
                "kind": "a relight.DataLoader of an iterable dataset",
                "the number of ranks": self._split().ranks,
                "num_workers": self.num_workers,
                "batch_size": self.batch_size,
                "resuming by state_dict": can_seek(self.dataset),
            }
        return {
            "kind": "a relight.DataLoader of a map-style dataset",
            LENGTH: len(self.dataset) if isinstance(self.dataset, Sized) else None,
            "the order": self._describe_order(),
        }

    def _describe_order(self) -> str:
        if self._has_batch_sampler:
            return f"a batch sampler ({self._sources.describe()})"
        if self._sampler is not None:
            return f"a sampler ({self._sources.describe()})"
        return "shuffled" if self._shuffle else "sequential"

    def _place(self) -> dict[str, Any]:
        if self._stream_workers is not None:
            return {"key": self._seed, "workers": self._stream_workers.state_dict()}
        return {
            "key": self._seed,
            # All ranks must store the same position, and one that had no sample in some batch has counted fewer.
            "position": self._cursor.batches,
            "cursor": asdict(self._cursor),
            "global_batch_size": self.global_batch_size,
            "samplers": self._sources.state_dict(),
        }

    def _go_to(self, state: Mapping[str, Any]) -> None:
        self._seed = state["key"]
        if self._stream_workers is not None:
            self._stream_workers.load_state_dict(state["workers"])
        else:
            self._cursor = Cursor(**state["cursor"])
            self._sources.load_state_dict(state["samplers"], opened=True)

    def _check_generators(self, state: Mapping[str, Any]) -> None:
        if self._stream_workers is not None:
            check_marks(state["workers"])

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        if self._stream_workers is not None:
            return stream_notes(state["workers"])
        if state["global_batch_size"] == self.global_batch_size:
            return []
        return [
            f"the global batch size was {state['global_batch_size']} and is now {self.global_batch_size}: "
            "the epoch goes on with the same samples, in other batches"
        ]

    def _rewind(self) -> None:
        self._cursor = Cursor()
        self._sources.close()
        if self._stream_workers is not None:
            self._stream_workers.rewind()

    def _open(self) -> Iterator[Any]:
        split = self._split()
        tell_epoch(self.dataset, self.epoch)
        if self._stream_workers is not None:
            return self._open_stream(self._stream_workers, split)
        return self._open_map_style(split)

    def _open_stream(self, workers: StatefulWorkers, split: Split) -> Iterator[Any]:
        # A stream's batch size for each rank was fixed when the loader was built, from the ranks there were then.
        actual_global_size = (self.batch_size or 1) * split.ranks
        if self._global_batch_size is not None and self._global_batch_size != actual_global_size:
            raise ValueError("With global_batch_size, build the loader after init_process_group().")
        if not can_seek(self.dataset):
            log_replay(self.dataset, self.position)
        seed = derive_seed(self._seed, self.epoch, split.rank)
        return workers.open(repeat(None), self._worker_seed_generator(split.rank), self.epoch, seed)

    def _open_map_style(self, split: Split) -> Iterator[Any]:
        shares = self._shares(split, split.ranks)
        seed = derive_seed(self._seed, "samples", self.epoch)
        # Unlike a generator, `map` can go on after an error, so a loop can skip a bad sample as with torch's loader.
        tasks = map(SeededTask, repeat(self.epoch), repeat(seed), shares)
        replies = self._pool.run(tasks, self._worker_seed_generator(split.rank))
        return map(self._hand_over, replies)

    def _pass_over(self, count: int) -> int:
        if self._stream_workers is not None:
            return super()._pass_over(count)
        self._require_refilled_dataset()
        self._drop_batches()
        tell_epoch(self.dataset, self.epoch)
        # Whole global batches are counted, so that a rank with no sample in one stays in step with the others.
        whole = Split(rank=0, ranks=1, pad=False)
        passed = 0
        for share in islice(self._shares(whole, self._split().ranks), count):
            self._cursor = share.after
            passed += 1
        self._position += passed
        return passed

    def _shares(self, split: Split, ranks: int) -> Iterator[RankShare]:
        """Returns the part that `split` gives this rank of each batch that is left in an epoch for `ranks` ranks."""
        size = self.global_batch_size
        shortest = size if size and self.drop_last else 0
        return rank_shares(self._order(size, ranks), self._cursor, split, shortest)

    def _worker_seed_generator(self, rank: int) -> torch.Generator:
        """Returns the generator from which torch draws the seed that workers start with."""
        # Persistent workers keep the seed of their first epoch, so a resumed run must give them that one too.
        started_in_epoch = 0 if self.persistent_workers else self.epoch
        return torch.Generator().manual_seed(derive_seed(self._seed, "workers", started_in_epoch, rank))

    def _order(self, size: int | None, ranks: int) -> Order:
        """Returns the global batches that are left in this epoch."""
        seed = derive_seed(self._seed, "order", self.epoch)
        if self._sampler is None:
            shuffle_seed = seed if self._shuffle else None
            return builtin_order(len(self.dataset), shuffle_seed, self._cursor, size or 1, ranks)
        self._sources.open()
        self._sources.set_epoch(self.epoch)
        return sampler_order(self._sampler, self._sources.generators, seed, self._cursor, size, ranks)

    def _hand_over(self, reply: tuple[Any, Cursor]) -> Any:
        """Returns a reply's batch. The cursor moves only now, so that prefetched batches don't count."""
        batch, cursor = reply
        self._cursor = cursor
        return batch


def _process_group(group: object) -> "dist.ProcessGroup | None":
    """Checks the `group` argument, and turns a mesh into its process group."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f'group is a mesh of {group.ndim} dimensions. Pass the data-parallel one, as mesh["dp"].')
        return group.get_group()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, or a 1-D DeviceMesh, not {group!r}.")
    return group


def _per_rank(global_batch_size: int, ranks: int) -> int:
    """Returns each rank's batch size, and refuses a global size that doesn't divide among the ranks."""
    if operator.index(global_batch_size) < 1 or global_batch_size % ranks != 0:
        raise ValueError(
            f"global_batch_size must be a positive multiple of the {ranks} ranks, got {global_batch_size}."
        )
    return global_batch_size // ranks


def _mix_seeds(seed: int, generators: Iterable[object]) -> int:
    """Returns one seed made from `seed` and the initial seeds of those `generators` that are torch's."""
    initial_seeds = [generator.initial_seed() for generator in generators if isinstance(generator, torch.Generator)]
    return derive_seed(operator.index(seed), *initial_seeds)


def _refuse_own_sharding(dataset: object, sources: OrderSources) -> None:
    """Refuses a sampler that splits the data among ranks itself, and a dataset that relies on torch to do so."""
    for sampler in sources.all:
        # Other libraries' versions, such as timm's, aren't subclasses but keep the attribute.
        if isinstance(sampler, DistributedSampler) or getattr(sampler, "num_replicas", 1) != 1:
            raise ValueError(
                "relight.DataLoader splits each batch among the ranks by itself, so a DistributedSampler would split "
                "twice. Pass shuffle=True instead, or keep torch's loader and wrap it in relight.resumable()."
            )
    if is_datapipe(dataset) and isinstance(dataset, IterableDataset):
        raise TypeError("Only torch's loader shards a datapipe. Build that one and wrap it in relight.resumable().")
