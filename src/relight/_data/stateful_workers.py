"""Workers that have state of their own.

Each reply carries a mark: the worker's state after that batch. The mark is kept when the batch is handed over, so
prefetching doesn't show in a checkpoint. A pass opens with one task for each worker, which can bring its mark back.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import torch

from relight._data.worker_pool import WorkerJob, WorkerPool

Mark = dict[str, Any]


@dataclass(frozen=True)
class Begin:
    mark: Mark | None
    """The state to take on, for a worker that doesn't have it already."""
    midway: bool
    """Whether the mark is from this pass, and not from the end of the one before."""
    epoch: int | None
    key: int | None
    """What to seed each sample from, if at all."""


@dataclass(frozen=True)
class Fetch:
    number: int
    keys: Any


@dataclass(frozen=True)
class Receipt:
    number: int
    mark: Mark


class StatefulJob(WorkerJob, ABC):
    def __getitem__(self, task: Begin | Fetch | None) -> Any:
        if isinstance(task, Fetch):
            # A receipt is opaque to torch, which therefore pins the batch and not the mark.
            return self.fetch(task.keys), Receipt(task.number, self.mark())
        if task is not None:
            self.begin(task)
        return Receipt(0, self.mark())

    @abstractmethod
    def begin(self, task: Begin) -> None: ...

    @abstractmethod
    def fetch(self, keys: Any) -> list[Any]:
        """One batch, or none if this worker has run out."""

    @abstractmethod
    def mark(self) -> Mark: ...


class StatefulWorkers:
    """The training process's side: the latest mark of each worker, and whose turn it is."""

    def __init__(self, workers: WorkerPool) -> None:
        self._workers = workers
        self._marks: list[Mark | None] = [None] * workers.count
        self._midway = False
        self._restored = False
        self.taken = 0

    def open(
        self, keys: Iterable[Any], generator: torch.Generator, epoch: int | None = None, key: int | None = None
    ) -> Iterator[Any]:
        """The batches for `keys`, which start at task number `taken`."""
        workers = self._workers.count
        marks = self._marks if self._midway or self._restored else [None] * workers
        begins = [
            Begin(mark, self._midway, epoch, None if key is None else key + number) for number, mark in enumerate(marks)
        ]
        # Torch always starts with worker 0, so those whose turn has passed sit one round out.
        idle = [None] * (self.taken % workers)
        replies = self._workers.run(chain(begins, idle, map(Fetch, count(self.taken), keys)), generator)
        self._marks = [receipt.mark for receipt in islice(replies, workers + len(idle))][:workers]
        self._midway, self._restored = True, False
        return _Batches(self, replies)

    def catch_up(self) -> None:
        """Persistent workers finish what they prefetched for an abandoned pass, and go on from there."""
        if self._midway and self._workers.waiting:
            receipts = self._workers.run(iter([None] * self._workers.count), torch.Generator())
            self._marks = [receipt.mark for receipt in receipts]

    def rewind(self) -> None:
        self._midway, self.taken = False, 0
        if not self._workers.last_across_passes:
            self._marks = [None] * self._workers.count

    def state_dict(self) -> dict[str, Any]:
        return {"marks": list(self._marks), "midway": self._midway, "taken": self.taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._workers.stop()
        self._marks, self._midway, self.taken = list(state["marks"]), state["midway"], state["taken"]
        self._restored = True

    def accept(self, receipt: Receipt) -> None:
        self._marks[receipt.number % len(self._marks)] = receipt.mark
        self.taken = receipt.number + 1

    def exhausted(self) -> bool:
        return all(mark and mark.get("ended") for mark in self._marks)


class _Batches(Iterator[Any]):
    """Not a generator, so that a loop can go on after a bad sample's error as it can with torch's loader."""

    def __init__(self, relay: StatefulWorkers, replies: Iterator[Any]) -> None:
        self._relay = relay
        self._replies = replies

    def __next__(self) -> Any:
        while not self._relay.exhausted():
            batches, receipt = next(self._replies)
            self._relay.accept(receipt)
            if batches:
                return batches[0]
        raise StopIteration
