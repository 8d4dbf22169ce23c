"""What the two kinds of `resumable` loader, `Rebuilt` and `Replayed`, share."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from relight._data.dataset_generators import DatasetGenerators
from relight._data.generator_log import GeneratorLog
from relight._data.generators import check_state, read_state, write_state
from relight._data.loader import Loader
from relight._data.order_sources import OrderSources
from relight._data.setups import LENGTH
from relight._data.worker_pool import require_order


def gaps_note(culprit: str) -> str:
    """Returns the note for a `GeneratorLog` that had to drop entries. `culprit` is what drew the numbers."""
    return (
        f"the {culprit} shared the global generators with the training loop for too long to be replayed draw for "
        "draw, so an order that depends on them differs; give it a generator of its own, or use relight.DataLoader"
    )


class Wrapper(Loader):
    """A loader around one that someone else built, whose batches and random draws it leaves as they are.

    It keeps the part of the place that lives in the training process: the samplers, their generators, and the log of
    what the pass drew from those. The name of each subclass is stored in checkpoints, so it must stay.
    """

    def __init__(self, loader: Any, *, logs_keys: bool = False) -> None:
        """`logs_keys` says that the log follows a sampler's keys, and not batches."""
        super().__init__(loader)
        self._dataset: Any = getattr(loader, "dataset", None)
        self._sources = OrderSources(loader, self._dataset)
        # These are the training process's. Each worker's are in its mark.
        self._dataset_generators = self._find_dataset_generators()
        self._generator_log = GeneratorLog(self._sources.generators, self._replayed_source(), of_keys=logs_keys)
        # Accelerate's loaders keep a real one inside, and claim to be torch's themselves, which fools `isinstance`.
        self._torch_loaders: list[torch.utils.data.DataLoader[Any]] = [
            source for source in self._sources.all if issubclass(type(source), torch.utils.data.DataLoader)
        ]
        for torch_loader in self._torch_loaders:
            require_order(torch_loader)

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of another epoch, and passes the epoch on to the samplers and the dataset.

        Their epochs don't move by themselves, just as with the bare loader. In the middle of the current epoch this
        does nothing, so a loop that calls it before each pass keeps a restored place.

        Args:
            epoch: The 0-based number of the epoch.

        Raises:
            ValueError: `epoch` is negative.

        Example:
            sampler = torch.utils.data.DistributedSampler(dataset, num_replicas=1, rank=0)
            loader = relight.resumable(torch.utils.data.DataLoader(dataset, batch_size=4, sampler=sampler))
            while loader.epoch < 2:
                loader.set_epoch(loader.epoch)
                for batch in loader:
                    train_on(batch)
        """
        super().set_epoch(epoch)
        if self._position == 0:
            self._sources.set_epoch(epoch)

    def _setup(self) -> dict[str, Any]:
        is_distributed = dist.is_available() and dist.is_initialized()
        batch_sampler = getattr(self._loader, "batch_sampler", None)
        return {
            "kind": f"a resumable() loader, {type(self).__name__.lower()}",
            "the number of ranks": dist.get_world_size() if is_distributed else 1,
            "num_workers": sum(torch_loader.num_workers for torch_loader in self._torch_loaders),
            "batch_size": getattr(batch_sampler, "batch_size", None),
            LENGTH: len(self._dataset) if self._is_map_style() else None,
            "what it is made of": self._sources.describe(),
        }

    def _replayed_source(self) -> object:
        """Returns what a message about a replay names."""
        return self._loader if self._dataset is None else self._dataset

    def _is_map_style(self) -> bool:
        return isinstance(self._dataset, Sized) and not isinstance(self._dataset, IterableDataset)

    def _find_dataset_generators(self) -> DatasetGenerators:
        if isinstance(self._dataset, IterableDataset):  # A stream has a state of its own, or is read again.
            return DatasetGenerators()
        return DatasetGenerators(self._dataset, getattr(self._loader, "collate_fn", None))

    def _notes_on_late_generators(self, state: Mapping[str, Any], pools: Iterable[Mapping[str, Any]]) -> list[str]:
        """Names the stored generators that don't exist yet, here or in the workers whose states are `pools`."""
        paths = set(state.get("dataset_generators", {})).difference(self._find_dataset_generators().live())
        for workers in pools:
            for mark in filter(None, workers["marks"]):
                paths.update(mark.get("made_late", ()))
        return [
            f"the generator {path} is made only when it is first used, so it starts again; make it beforehand, or "
            "draw from the global generators"
            for path in sorted(paths)
        ]

    def _place(self) -> dict[str, Any]:
        return {
            "parts": self._sources.state_dict(),
            "generators": [read_state(generator) for generator in self._sources.generators.own],
            "journal": self._generator_log.state_dict(),
        }

    def _go_to(self, state: Mapping[str, Any]) -> None:
        self._generator_log.load_state_dict(state["journal"])
        self._sources.load_state_dict(state["parts"], opened=self._generator_log.calls > 0)
        for generator, stored in zip(self._sources.generators.own, state["generators"], strict=True):
            write_state(generator, stored)
        self._dataset_generators = self._find_dataset_generators()
        self._dataset_generators.set(state.get("dataset_generators", {}))

    def _check_generators(self, state: Mapping[str, Any]) -> None:
        for generator, stored in zip(self._sources.generators.own, state["generators"], strict=True):
            check_state(generator, stored)
        self._find_dataset_generators().check(state.get("dataset_generators", {}))
        self._generator_log.check(state["journal"])

    def _script_sets_epoch(self) -> bool:
        return self._sources.have_epochs

    def _rewind(self) -> None:
        self._sources.close()
        self._generator_log.clear()
