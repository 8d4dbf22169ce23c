"""Torch's loader, used as a pool: task number i goes to worker i modulo their count, and replies come in order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.utils.data

from relight._data.worker_signals import holding_signals, sheltering
from relight._torch.loader_internals import show_dataset_to_worker

_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
)


def require_order(loader: torch.utils.data.DataLoader[Any]) -> None:
    if loader.num_workers and not loader.in_order:
        raise ValueError("in_order=False makes the order depend on timing, so it can't be resumed. Leave it True.")


class WorkerJob(torch.utils.data.Dataset[Any]):
    """What each worker has a copy of. Indexing it with a task does the task."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self.batched = loader.batch_sampler is not None
        self.in_worker = loader.num_workers > 0


class WorkerPool:
    def __init__(self, job: WorkerJob, loader: torch.utils.data.DataLoader[Any]) -> None:
        require_order(loader)
        self.count = max(loader.num_workers, 1)
        self.last_across_passes = loader.persistent_workers or loader.num_workers == 0
        self._job = job
        self._loader = loader
        self._tasks = _Tasks()
        self._pool: torch.utils.data.DataLoader[Any] | None = None

    def run(self, tasks: Iterator[Any], generator: torch.Generator) -> Iterator[Any]:
        """The replies to `tasks`. New workers are seeded from `generator`, and nothing else is drawn from."""
        if self._pool is None or not self._pool.persistent_workers:
            self._tasks = _Tasks()
            self._job.collate = self._loader.collate_fn
            options = {name: getattr(self._loader, name) for name in _OPTIONS}
            options["worker_init_fn"] = partial(_start, self._loader.worker_init_fn)
            self._pool = torch.utils.data.DataLoader(self._job, None, sampler=self._tasks, collate_fn=_as_is, **options)
        pool = self._pool
        pool.generator = generator
        self._tasks.current = tasks
        if pool.num_workers == 0:
            return iter(pool)
        with holding_signals(pool), sheltering(pool):
            return iter(pool)

    @property
    def waiting(self) -> bool:
        """Whether there are persistent workers from an earlier `run`."""
        return self._pool is not None and self._pool.persistent_workers

    def stop(self) -> None:
        """Lets persistent workers go, so that the next pass starts new ones."""
        self._pool = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pool": None, "_tasks": None}


class _Tasks:
    """Torch fixes a loader's sampler for good, so this one stands for the tasks of each pass in turn."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


def _start(initialize: Callable[[int], None] | None, worker: int) -> None:
    info: Any = torch.utils.data.get_worker_info()
    show_dataset_to_worker(info.dataset.dataset)
    if initialize is not None:
        initialize(worker)


def _as_is(reply: Any) -> Any:
    return reply
