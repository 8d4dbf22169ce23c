"""`relight.resumable`, which chooses the wrapper that gives someone else's loader a place and an exact resume."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

from torch.utils.data import DataLoader, IterableDataset

from relight._data import prepared_loader
from relight._data.loader import Loader
from relight._data.rebuilt_loader import Rebuilt
from relight._data.replayed_loader import Replayed
from relight._data.stream_reader import can_seek
from relight._torch.loader_internals import makes_batches_as_torch_does


def resumable(loader: Iterable[Any]) -> Loader:
    """Wraps a loader that other code built, so that it can be saved and resumes in the middle of an epoch.

    The result yields what `loader` would have, draw for draw. Put the result in the state, and iterate only the
    result. It resumes on the same number of workers and ranks; `relight.DataLoader` can resume on others.

    Torch's own loader over a map-style dataset resumes without reading the samples that it skips, and so does one
    over an iterable dataset that has `state_dict` and `load_state_dict`. Anything else is read again up to its
    position, which is logged.

    The epoch of a `DistributedSampler` doesn't move by itself: call `loader.set_epoch(loader.epoch)` on the result
    before each pass. With Accelerate, prepare the loader first and wrap it afterwards.

    Args:
        loader: A torch `DataLoader`, one that Accelerate has prepared, or anything else that can be iterated many
            times. One of relight's own loaders is returned as it is.

    Returns:
        A loader with `epoch`, `position`, `set_epoch`, `skip`, `state_dict` and `load_state_dict`, like those of
        `relight.DataLoader`. Its other attributes are those of `loader`.

    Raises:
        TypeError: `loader` isn't iterable, or is an iterator, which gives only one pass.
        ValueError: `loader` has workers and `in_order=False`, so that its order depends on timing.

    Example:
        loader = relight.resumable(torch.utils.data.DataLoader(dataset, batch_size=4, shuffle=True))
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        with relight.Checkpointer("runs/wrapped", state, every=5) as checkpointer:
            step = checkpointer.resume().step
            for batch in loader:  # goes on where the last run stopped
                train_on(batch)
                step += 1
                checkpointer.maybe_save(step)
    """
    if isinstance(loader, Loader):
        return loader
    if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
        raise TypeError(f"resumable() needs a loader that can be iterated many times, not a {type(loader).__name__}.")
    if prepared_loader.is_prepared(loader):
        return prepared_loader.wrap(loader)
    if _is_plain_torch_loader(loader) and not _needs_generator_log(loader):
        return Rebuilt(loader)
    return Replayed(loader)


def _is_plain_torch_loader(loader: Iterable[Any]) -> TypeGuard[DataLoader[Any]]:
    """Whether it is torch's loader, or a subclass that changes nothing about how batches are made."""
    return type(loader).__iter__ is DataLoader.__iter__ and makes_batches_as_torch_does(loader)


def _needs_generator_log(loader: DataLoader[Any]) -> bool:
    """Whether it reads a stream that has no usable state, in the training process.

    Such a stream must be read again, and it shared the training loop's generators. Only `Replayed` logs those for
    each batch.
    """
    return isinstance(loader.dataset, IterableDataset) and not loader.num_workers and not can_seek(loader.dataset)
