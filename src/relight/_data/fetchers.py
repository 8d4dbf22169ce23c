"""Reads batches of a map-style dataset: with a seed for each sample, or just as torch's loader would."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch.utils.data

from relight._data.dataset_generators import DatasetGenerators
from relight._data.generators import GLOBAL, derive_seed, seed_sample
from relight._data.order import Cursor, RankShare
from relight._data.order_sources import tell_epoch
from relight._data.stateful_workers import Begin, Mark, StatefulJob
from relight._data.worker_pool import WorkerJob


@dataclass(frozen=True)
class SeededTask:
    """Asks a `SeededFetcher` for one batch.

    Attributes:
        epoch: The epoch that the batch belongs to.
        seed: The seed of that epoch's samples.
        share: The samples to read, and their position in the epoch.
    """

    epoch: int
    seed: int
    share: RankShare


class SeededFetcher(WorkerJob):
    """Reads the batches of a `relight.DataLoader`, seeding the global generators before each sample.

    A batch depends on its task alone, so any worker of any run gives the same one, and no worker has state to save.
    """

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        super().__init__(loader)
        # The epoch that a worker's copy of the dataset was last told.
        self._epoch: int | None = None
        self._uses_getitems = self.batched and _has_getitems(self.dataset)
        self._getitems_draws = False

    def __getitem__(self, task: SeededTask) -> tuple[Any, Cursor]:
        """Returns the batch, and where the cursor stands once it has been handed over."""
        # Outside a worker, the global generators are the training loop's.
        with nullcontext() if self.in_worker else GLOBAL.borrowed():
            if self.in_worker and task.epoch != self._epoch:
                self._epoch = task.epoch
                tell_epoch(self.dataset, task.epoch)
            samples = self._read_together(task) if self._uses_getitems else self._read_each(task)
            seed_sample(derive_seed(task.seed, "collate"), task.share.start)
            batch = self.collate(samples if self.batched else samples[0])
        return batch, task.share.after

    def _read_each(self, task: SeededTask) -> list[Any]:
        samples = []
        for position, key in enumerate(task.share.keys, task.share.start):
            seed_sample(task.seed, position)
            if self._getitems_draws:
                samples.append(self.dataset.__getitems__([key])[0])
            else:
                samples.append(self.dataset[key])
        return samples

    def _read_together(self, task: SeededTask) -> Any:
        """Reads the samples with one `__getitems__` call, unless that turns out to draw random numbers.

        A sample would then depend on its neighbours in the batch, which change with the number of ranks. So this
        batch is read again one sample at a time, and so are all later ones.
        """
        if self._getitems_draws:
            return self._read_each(task)
        seed_sample(task.seed, task.share.start)
        before = GLOBAL.get()
        samples = self.dataset.__getitems__(task.share.keys)
        is_list_of_samples = isinstance(samples, list) and len(samples) == len(task.share.keys)
        if is_list_of_samples and GLOBAL.get() != before:
            self._getitems_draws = True
            return self._read_each(task)
        return samples


class PlainFetcher(StatefulJob):
    """Reads batches for `resumable`, just as torch's loader would.

    The dataset draws from the global generators or from its own, so a worker's mark is the state of both. Outside a
    worker the mark is empty, since the training loop shares those generators, and they are saved as it leaves them.
    """

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        super().__init__(loader)
        self._own_generators = DatasetGenerators()
        # Those that a new worker has before its first batch. A resume can't set any other.
        self._restorable: set[str] | None = None

    def begin(self, task: Begin) -> None:
        if not self.in_worker:
            return
        self._own_generators = DatasetGenerators(self.dataset, self.collate)
        if self._restorable is None:
            self._restorable = set(self._own_generators.live())
        if task.mark:
            GLOBAL.set(task.mark["generators"])
            self._own_generators.set(task.mark.get("dataset_generators", {}))

    def fetch(self, keys: Any) -> list[Any]:
        if not self.batched:
            samples = self.dataset[keys]
        elif getattr(self.dataset, "__getitems__", None):
            samples = self.dataset.__getitems__(keys)
        else:
            samples = [self.dataset[key] for key in keys]
        return [self.collate(samples)]

    def mark(self) -> Mark:
        if not self.in_worker:
            return {}
        mark: Mark = {"generators": GLOBAL.get()}
        if own := self._own_generators.get():
            mark["dataset_generators"] = own
            mark["made_late"] = sorted(set(own).difference(self._restorable or ()))
        return mark


def _has_getitems(dataset: Any) -> bool:
    """Whether the dataset has a way of its own to read many samples at once."""
    # A `Subset` has the method whether or not the dataset inside does.
    while getattr(type(dataset), "__getitems__", None) is torch.utils.data.Subset.__getitems__:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
