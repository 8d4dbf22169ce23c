"""Saves and restores workers that have state of their own, such as generators or a place in a stream.

Each reply carries a mark: the worker's state after that batch. The mark is kept when the batch is handed over, so
prefetching doesn't show in a checkpoint. A pass opens with one task for each worker, which can bring its mark back.

`StatefulJob` is the side in the workers, and `StatefulWorkers` the side in the training process.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import torch

from relight._data.generators import GLOBAL
from relight._data.sample_digest import warn_of_other_samples
from relight._data.worker_pool import WorkerJob, WorkerPool

Mark = dict[str, Any]


def check_marks(state: Mapping[str, Any]) -> None:
    """Raises `ValueError` if a generator's state in the stored form of `StatefulWorkers` isn't valid."""
    for mark in filter(None, state["marks"]):
        for states in (mark.get("generators"), mark.get("opened_with")):
            if states:
                GLOBAL.check(states)


def notes_on_failed_batches(state: Mapping[str, Any]) -> list[str]:
    """Returns why a resume from the stored form of `StatefulWorkers` isn't exact, if a worker's mark is stale."""
    if not state.get("stale"):
        return []
    return [
        "a worker's last batch had raised an error, so that worker goes on from before that batch; save once every "
        "worker has given another batch"
    ]


@dataclass(frozen=True)
class Begin:
    """The task with which a worker opens a pass.

    Attributes:
        mark: The state to take on, or None if the worker goes on from the state that it has.
        midway: Whether the mark is from this pass, and not from the end of the one before.
        epoch: The epoch to tell the dataset, if any.
        seed: What to seed each sample from, or None to leave the generators as they are.
    """

    mark: Mark | None
    midway: bool
    epoch: int | None
    seed: int | None


@dataclass(frozen=True)
class Fetch:
    """The task of reading one batch.

    Attributes:
        number: How many such tasks come before it in the pass, for all workers together.
        keys: What the sampler gave for the batch, or None for a stream.
    """

    number: int
    keys: Any


@dataclass(frozen=True)
class WorkerReceipt:
    """A worker's mark after a task, and the task's number if it was a `Fetch`.

    Torch doesn't look inside a class that it doesn't know, so `pin_memory` pins the batch and not the mark.
    """

    number: int
    mark: Mark


class StatefulJob(WorkerJob, ABC):
    """A job that reports its state with every reply, and can take that state on again."""

    def __getitem__(self, task: Begin | Fetch | None) -> tuple[list[Any], WorkerReceipt] | WorkerReceipt:
        """Does a task. A task of None only asks for the mark."""
        if isinstance(task, Fetch):
            batches = self.fetch(task.keys)
            return batches, WorkerReceipt(task.number, self.mark())
        if task is not None:
            self.begin(task)
        return WorkerReceipt(0, self.mark())

    @abstractmethod
    def begin(self, task: Begin) -> None:
        """Opens a pass, from the task's mark if it has one."""

    @abstractmethod
    def fetch(self, keys: Any) -> list[Any]:
        """Returns a list of one batch, or an empty list if this worker has run out."""

    @abstractmethod
    def mark(self) -> Mark:
        """Returns this worker's state.

        A worker that has run out says so with a true value under `ended`. One that finds its place by a replay has a
        digest of its samples under `digest`.
        """


class StatefulWorkers:
    """Runs a `StatefulJob` in a pool, and owns the latest mark of each worker and the count of whose turn it is.

    Attributes:
        taken: How many `Fetch` tasks of this pass have had their reply taken. Prefetched ones don't count.
    """

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._marks = self._no_marks()
        # Whether the marks are from the current pass.
        self._midway = False
        # Whether the marks come from a checkpoint, so that no worker has them yet.
        self._restored = False
        # The workers whose last task raised an error, which brings no mark with it.
        self._stale: set[int] = set()
        self.taken = 0

    def open(
        self, keys: Iterable[Any], generator: torch.Generator, epoch: int | None = None, seed: int | None = None
    ) -> Iterator[Any]:
        """Opens the pass in every worker, and returns the batches that are left in it.

        Args:
            keys: The keys of each batch, from task number `taken` on.
            generator: What new workers are seeded from.
            epoch: The epoch to tell each worker's dataset, if any.
            seed: What the workers seed each sample from, if at all.
        """
        begins = self._begin_tasks(epoch, seed)
        # Torch always starts with worker 0, so the workers whose turn has passed sit one round out.
        idle = [None] * (self.taken % self._pool.count)
        fetches = map(Fetch, count(self.taken), keys)
        replies = self._pool.run(chain(begins, idle, fetches), generator)
        receipts = list(islice(replies, len(begins) + len(idle)))
        marks = [receipt.mark for receipt in receipts[: len(begins)]]
        if self._midway and any(map(_gave_other_samples, self._marks, marks)):
            warn_of_other_samples(self._pool.dataset)
        self._replace_marks(marks)
        self._midway = True
        self._restored = False
        return _Batches(self, replies)

    def catch_up(self) -> None:
        """Asks persistent workers for their marks as a pass is abandoned.

        They finish what they had prefetched and go on from there, so the marks that were handed over are stale.
        """
        if self._midway and self._pool.has_persistent_workers:
            requests = [None] * self._pool.count
            receipts = self._pool.run(iter(requests), torch.Generator())
            self._replace_marks(receipt.mark for receipt in receipts)

    def rewind(self) -> None:
        """Ends the pass. The marks are kept only if the workers carry their state into the next one."""
        self._midway = False
        self.taken = 0
        if not self._pool.keeps_state_across_passes:
            self._replace_marks(self._no_marks())

    def state_dict(self) -> dict[str, Any]:
        marks = [mark and dict(mark) for mark in self._marks]
        # The first release refuses a mark with an entry that it doesn't know, so the digests are stored beside them.
        digests = [mark.pop("digest", None) if mark else None for mark in marks]
        state = {"marks": marks, "digests": digests, "midway": self._midway, "taken": self.taken}
        if self._stale:
            state["stale"] = True
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pool.stop()
        self._replace_marks(state["marks"])
        for worker, digest in enumerate(state.get("digests", ())):
            if digest is not None:
                self._marks[worker] = {**state["marks"][worker], "digest": digest}
        self._midway = state["midway"]
        self.taken = state["taken"]
        self._restored = True

    def accept(self, receipt: WorkerReceipt) -> None:
        """Keeps the mark of a batch that is being handed over."""
        for failed_task in range(self.taken, receipt.number):
            self._stale.add(failed_task % self._pool.count)
        worker = receipt.number % self._pool.count
        self._stale.discard(worker)
        self._marks[worker] = receipt.mark
        self.taken = receipt.number + 1

    def exhausted(self) -> bool:
        """Whether every worker has come to the end of its stream."""
        return all(mark and mark.get("ended") for mark in self._marks)

    def _replace_marks(self, marks: Iterable[Mark | None]) -> None:
        self._marks = list(marks)
        self._stale = set()

    def _no_marks(self) -> list[Mark | None]:
        return [None] * self._pool.count

    def _begin_tasks(self, epoch: int | None, seed: int | None) -> list[Begin]:
        workers_need_marks = self._midway or self._restored
        marks = self._marks if workers_need_marks else self._no_marks()
        tasks = []
        for worker, mark in enumerate(marks):
            worker_seed = None if seed is None else seed + worker
            tasks.append(Begin(mark, self._midway, epoch, worker_seed))
        return tasks


def _gave_other_samples(before: Mark | None, replayed: Mark) -> bool:
    """Whether a worker's replay differs from its pass. A checkpoint without a digest is no evidence of that."""
    return before is not None and before.get("digest") not in (None, replayed.get("digest"))


class _Batches(Iterator[Any]):
    """The batches in the workers' replies.

    It is not a generator, so that a loop can go on after a bad sample's error, as it can with torch's loader.
    """

    def __init__(self, workers: StatefulWorkers, replies: Iterator[tuple[list[Any], WorkerReceipt]]) -> None:
        self._workers = workers
        self._replies = replies

    def __next__(self) -> Any:
        while not self._workers.exhausted():
            batches, receipt = next(self._replies)
            self._workers.accept(receipt)
            if batches:
                return batches[0]
        raise StopIteration
