"""What Trainer's loop iterates in one epoch."""

import itertools
from collections.abc import Iterator
from typing import Any

from relight._data.loader import Loader


class EpochBatches:
    """Gives the batches that are left of an epoch, and counts them. Its other attributes are those of `original`.

    Trainer tells `original` the epoch, just as it does without relight, so the same samplers and datasets hear of it.

    Args:
        original: Trainer's loader.
        loader: What keeps the place of `original`. It may have gone on to the next epoch, and then gives nothing.
        taken: How many batches the epoch has already had.

    Attributes:
        taken: The same count, as it goes up.
    """

    def __init__(self, original: Any, loader: Loader, epoch: int, taken: int) -> None:
        self.taken = taken
        self._original = original
        self._loader = loader
        self._epoch = epoch
        self._is_stopped = False
        if loader.epoch < epoch:
            _move_to(loader, epoch)

    def stop(self) -> None:
        """Gives no more batches, and leaves the loader where it is."""
        self._is_stopped = True

    def has_given_all(self) -> bool:
        """Whether Trainer will take no more, because it has had as many as the loader's length."""
        try:
            return self.taken >= len(self._original)
        except TypeError:
            return False

    def end(self) -> None:
        """Moves the loader on to the next epoch, so that a resume needn't read this one again."""
        _move_to(self._loader, self._epoch + 1)

    def __iter__(self) -> Iterator[Any]:
        if self._is_stopped or self._loader.epoch > self._epoch:
            return iter(())
        behind = self.taken - self._loader.position  # The loader's place wasn't in the checkpoint.
        return self._counted(itertools.islice(iter(self._loader), max(behind, 0), None))

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name == "set_epoch" and self._loader.epoch > self._epoch:
            raise AttributeError(name)  # It would take one of relight's own loaders back.
        return getattr(self._original, name)

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self.taken += 1
            yield batch
            if self._loader.epoch > self._epoch:
                return


def _move_to(loader: Loader, epoch: int) -> None:
    """Moves to the start of an epoch. A wrapper's own `set_epoch` would tell samplers that stock Trainer doesn't."""
    Loader.set_epoch(loader, epoch)
