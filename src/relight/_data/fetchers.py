"""Reads batches of a map-style dataset: with a seed for each sample, or just as torch's loader would."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch.utils.data

from relight._data.generators import GLOBAL, derive, seed_sample
from relight._data.order import Cursor, RankShare
from relight._data.order_sources import tell_epoch
from relight._data.stateful_workers import Begin, Mark, StatefulJob
from relight._data.worker_pool import WorkerJob


@dataclass(frozen=True)
class SeededTask:
    epoch: int
    key: int
    share: RankShare


class SeededFetcher(WorkerJob):
    """A batch depends on its task alone, so any worker of any run gives the same one."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        super().__init__(loader)
        self._epoch: int | None = None
        self._reads_batches = self.batched and _reads_batches(self.dataset)
        self._draws = False

    def __getitem__(self, task: SeededTask) -> tuple[Any, Cursor]:
        with nullcontext() if self.in_worker else GLOBAL.borrowed():
            if self.in_worker and task.epoch != self._epoch:
                self._epoch = task.epoch
                tell_epoch(self.dataset, task.epoch)
            samples = self._read_batch(task) if self._reads_batches else self._read_each(task)
            seed_sample(derive(task.key, "collate"), task.share.start)
            return self.collate(samples if self.batched else samples[0]), task.share.after

    def _read_each(self, task: SeededTask) -> list[Any]:
        samples = []
        for position, key in enumerate(task.share.keys, task.share.start):
            seed_sample(task.key, position)
            samples.append(self.dataset.__getitems__([key])[0] if self._draws else self.dataset[key])
        return samples

    def _read_batch(self, task: SeededTask) -> Any:
        """One `__getitems__` call, unless it turns out to draw: then a sample would depend on its neighbours."""
        if not self._draws:
            seed_sample(task.key, task.share.start)
            before = GLOBAL.get()
            samples = self.dataset.__getitems__(task.share.keys)
            separable = isinstance(samples, list) and len(samples) == len(task.share.keys)
            if not separable or GLOBAL.get() == before:
                return samples
            self._draws = True
        return self._read_each(task)


class PlainFetcher(StatefulJob):
    """Draws from whatever the generators hold, so a worker's mark is their state."""

    def begin(self, task: Begin) -> None:
        if self.in_worker and task.mark:
            GLOBAL.set(task.mark["generators"])

    def fetch(self, keys: Any) -> list[Any]:
        if not self.batched:
            return [self.collate(self.dataset[keys])]
        if getattr(self.dataset, "__getitems__", None):
            return [self.collate(self.dataset.__getitems__(keys))]
        return [self.collate([self.dataset[key] for key in keys])]

    def mark(self) -> Mark:
        return {"generators": GLOBAL.get()} if self.in_worker else {}


def _reads_batches(dataset: Any) -> bool:
    # A subset has the method whether or not the dataset inside does.
    while getattr(type(dataset), "__getitems__", None) is torch.utils.data.Subset.__getitems__:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
