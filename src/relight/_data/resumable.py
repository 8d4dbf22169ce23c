"""`relight.resumable`: a place and an exact resume for a loader that someone else built, whose stream stays as is."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from relight._data import prepared_loader
from relight._data.loader import Loader
from relight._data.rebuilt_loader import Rebuilt
from relight._data.replayed_loader import Replayed
from relight._data.stream_reader import can_seek
from relight._torch.loader_internals import makes_batches_as_torch_does


def resumable(loader: Iterable[Any]) -> Loader:
    """Gives `loader` an epoch, a position and a state, for the same number of workers and ranks.

    The result yields what `loader` would have, and forwards its other attributes. Iterate only the result.
    """
    if isinstance(loader, Loader):
        return loader
    if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
        raise TypeError(f"resumable() needs a loader that can be iterated many times, not a {type(loader).__name__}.")
    if prepared_loader.is_prepared(loader):
        return prepared_loader.wrap(loader)
    if type(loader).__iter__ is not torch.utils.data.DataLoader.__iter__ or not makes_batches_as_torch_does(loader):
        return Replayed(loader)
    plain: Any = loader
    # Without workers or a state, a stream lives on the training loop's generators, and only the journal has those.
    shares_generators = isinstance(plain.dataset, IterableDataset) and not plain.num_workers
    return Replayed(plain) if shares_generators and not can_seek(plain.dataset) else Rebuilt(plain)
