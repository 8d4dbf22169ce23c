"""Torch's loader, used as a pool: task number i goes to worker i modulo their count, and replies come in order."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.utils.data

from relight._data.worker_signals import holding_signals, protecting_workers
from relight._torch.loader_internals import keep_from_forks, show_dataset_to_worker

# The options of the user's loader that say how workers run, and not what they read.
_POOL_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
)


def require_order(loader: torch.utils.data.DataLoader[Any]) -> None:
    """Refuses a loader that hands over batches in whatever order its workers finish them."""
    if loader.num_workers and not loader.in_order:
        raise ValueError("in_order=False makes the order depend on timing, so it can't be resumed. Leave it True.")


class WorkerJob(torch.utils.data.Dataset[Any]):
    """The work that a pool does. Torch takes it for a dataset, so indexing it with a task does the task.

    Each worker process has a copy of its own. With no workers, the original runs in the training process.

    Attributes:
        dataset: The user's dataset.
        collate: The user's `collate_fn`, or torch's default.
        batched: Whether `collate` takes a list of samples. With `batch_size=None` it takes a single one.
        in_worker: Whether tasks are done in worker processes.
    """

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self.batched = loader.batch_sampler is not None
        self.in_worker = loader.num_workers > 0


class WorkerPool:
    """Does the tasks of a job with the workers that the user's loader asks for. That loader is never iterated.

    The pool owns persistent workers. Other workers belong to the iterator that `run` returns, and end with it.

    Attributes:
        count: The number of workers. With none, the training process counts as one.
        dataset: The user's dataset.
        keeps_state_across_passes: Whether the next pass is run by the same copies of the job.
    """

    def __init__(self, job: WorkerJob, loader: torch.utils.data.DataLoader[Any]) -> None:
        require_order(loader)
        self.count = max(loader.num_workers, 1)
        self.keeps_state_across_passes = loader.persistent_workers or loader.num_workers == 0
        self.dataset = job.dataset
        self._job = job
        self._loader = loader
        self._tasks = _Tasks()
        self._runner: torch.utils.data.DataLoader[Any] | None = None

    def run(self, tasks: Iterator[Any], generator: torch.Generator) -> Iterator[Any]:
        """Returns the replies to `tasks`. New workers are seeded from `generator`, and no other is drawn from."""
        if self._runner is None or not self._runner.persistent_workers:
            self._tasks = _Tasks()
            self._runner = self._make_runner()
        runner = self._runner
        runner.generator = generator
        self._tasks.current = tasks
        if runner.num_workers == 0:
            return iter(runner)
        with holding_signals(runner), protecting_workers(runner):
            return keep_from_forks(iter(runner))

    @property
    def has_persistent_workers(self) -> bool:
        """Whether the workers of an earlier `run` are still there."""
        return self._runner is not None and self._runner.persistent_workers

    def stop(self) -> None:
        """Lets persistent workers go, so that the next pass starts new ones."""
        self._runner = None

    def __getstate__(self) -> dict[str, Any]:
        # Processes and running iterators can't be pickled. A copy makes its own in `run`.
        return {**self.__dict__, "_runner": None, "_tasks": None}

    def _make_runner(self) -> torch.utils.data.DataLoader[Any]:
        """Returns a torch loader whose sampler gives the tasks and whose dataset is the job."""
        # The script may have set another `collate_fn` since the last pass.
        self._job.collate = self._loader.collate_fn
        options = {name: getattr(self._loader, name) for name in _POOL_OPTIONS}
        return torch.utils.data.DataLoader(
            self._job,
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_as_is,
            worker_init_fn=partial(_start_worker, self._loader.worker_init_fn),
            **options,
        )


class _Tasks:
    """A sampler that gives the tasks of each pass in turn, since torch doesn't let a loader's sampler be replaced."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Runs in each new worker, and hides the job from user code that asks torch for the worker's dataset."""
    info: Any = torch.utils.data.get_worker_info()
    job: WorkerJob = info.dataset
    show_dataset_to_worker(job.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _as_is(reply: object) -> object:
    """Stands in for `collate_fn`. It isn't a lambda, because spawned workers are sent it as a pickle."""
    return reply
