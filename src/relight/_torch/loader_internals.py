"""The private parts of torch's `DataLoader` that relight's loaders need."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.utils.data
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

_OWNED_ITERATORS: "weakref.WeakSet[Any]" = weakref.WeakSet()


def keep_from_forks(iterator: Iterator[Any]) -> Iterator[Any]:
    """Returns one of torch's iterators, whose workers a forked process will now leave alone.

    A dropped iterator in a reference cycle waits for the garbage collector. A process that is forked meanwhile may
    collect its own copy, which would try to stop workers that aren't its children, and print an error.
    """
    _OWNED_ITERATORS.add(iterator)
    return iterator


def _disown_iterators() -> None:
    for iterator in _OWNED_ITERATORS:
        iterator._shutdown = True


os.register_at_fork(after_in_child=_disown_iterators)


def show_dataset_to_worker(dataset: Any) -> None:
    """Makes `get_worker_info().dataset` the user's dataset, where torch would show our wrapper of it."""
    # The worker's info refuses ordinary assignment.
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def is_datapipe(dataset: Any) -> bool:
    """Whether the dataset is a datapipe, which torch's loader shards and seeds in ways of its own."""
    return isinstance(dataset, (IterDataPipe, MapDataPipe))


def makes_batches_as_torch_does(loader: Any) -> bool:
    """Whether the loader's public attributes say all about the batches that torch's `__iter__` would give."""
    # `type` sees through Accelerate's loaders, whose `__class__` claims to be torch's.
    hooks = ("_get_iterator", "_index_sampler", "_auto_collation")
    unchanged = all(getattr(type(loader), hook, None) is getattr(DataLoader, hook) for hook in hooks)
    return unchanged and not is_datapipe(loader.dataset)


class _Delegate(Iterator[Any]):
    """Takes the place of a loader's own iterator, and yields the batches of another source.

    A loader with persistent workers keeps one iterator, and calls its `_reset` at the start of each pass. That lets us
    change what the loader yields without changing its class.
    """

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source
        self._batches: Iterator[Any] = iter(())

    def _reset(self, loader: Any) -> None:
        self._batches = iter(self._source)

    def __next__(self) -> Any:
        return next(self._batches)


def delegate_passes(loader: DataLoader[Any], source: Iterable[Any]) -> Callable[[], None]:
    """Makes a loader with persistent workers yield the batches of `source`. Returns a function that undoes this."""
    delegate: Any = _Delegate(source)
    loader._iterator = delegate

    def undo() -> None:
        if loader._iterator is delegate:
            loader._iterator = None

    return undo
