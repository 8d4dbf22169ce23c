"""Looks inside a pass of one of Accelerate's loaders that began before relight had seen the loader.

A *pass* is one `for` loop over a loader. Accelerate's `__iter__` is a Python generator, so the position of a pass
exists only in that generator's local variables. A *key* is what the sampler yields for one batch: usually a list of
indices into the dataset.
"""

import collections
import gc
import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

# The options that a loader passes on to the one that continues its pass.
_INHERITED_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


def running_pass(loader: Any) -> Any:
    """Returns the generator that a `for` loop over `loader` is waiting on, or None."""
    code = type(loader).__iter__.__code__
    # The loader doesn't know its generators, but they refer to it, so the garbage collector can find them.
    for referrer in gc.get_referrers(loader):
        if inspect.isgenerator(referrer) and referrer.gi_code is code and is_running(referrer):
            return referrer
    return None


def is_running(generator: Any) -> bool:
    """Whether a pass has given a batch, and has not yet ended."""
    return generator is not None and inspect.getgeneratorstate(generator) == inspect.GEN_SUSPENDED


def position(generator: Any) -> int:
    """Returns the number of batches that a running pass has given."""
    return int(inspect.getgeneratorlocals(generator)["batch_index"]) + 1


def drain_rest(generator: Any) -> tuple[list[Any], list[Any]] | None:
    """Returns what a running pass has yet to give: the batches that were read ahead, and the keys of those after them.

    To find out, it drains the sampler and the workers, and has the pass hand out the results later. So the pass goes on
    to give the same batches. It returns None for a stream, which has no keys, for a stateful loader, and for a loader
    that reads on one rank for all.
    """
    variables = inspect.getgeneratorlocals(generator)
    loader = variables["self"]
    iterator = variables.get("dataloader_iter")
    if loader.end_of_dataloader:
        return [], []
    if iterator is None or isinstance(loader.dataset, IterableDataset) or loader.use_stateful_dataloader:
        return None
    if not hasattr(iterator, "_relight_held"):
        _drain(iterator)
    keys_used = iterator._num_yielded - iterator._relight_first
    read_ahead = [variables["next_batch"], *iterator._relight_held]
    return read_ahead, iterator._relight_keys[keys_used:]


def continued(loader: DataLoader[Any], batches: list[Any], keys: list[Any]) -> Iterator[Any]:
    """Returns an iterator like the loader's own, which gives `batches` and then reads those of `keys`."""
    options = {name: getattr(loader, name) for name in _INHERITED_OPTIONS}
    if loader.batch_sampler is None:
        options.update(sampler=keys, batch_size=None)
    else:
        options.update(batch_sampler=keys)
    iterator = iter(DataLoader(loader.dataset, **options))
    _hold(iterator, batches, keys)
    return iterator


def open_once_as(loader: Any, iterator: Iterator[Any]) -> None:
    """Makes Accelerate's next pass over the torch loader inside its own use `iterator`.

    Accelerate calls `loader.__iter__()` by name. Unlike `iter(loader)`, that finds an attribute of the instance.
    """

    def once() -> Iterator[Any]:
        del loader.__iter__
        return iterator

    loader.__iter__ = once


def forget_early_start(loader: Any) -> None:
    """Drops the pass that a `StatefulDataLoader` began only in order to report its state.

    Accelerate asks for that state when it prepares the loader, which draws the first epoch's order too early.
    """
    if getattr(loader, "_initial_iter_for_state_dict", False):
        loader._initial_iter_for_state_dict = False
        loader._iterator = None


def _drain(iterator: Any) -> None:
    """Turns the future of one of torch's iterators into lists, without changing what it will give."""
    keys = list(iterator._sampler_iter)
    iterator._sampler_iter = iter(keys)
    # The keys that have gone to workers are forgotten, so their batches have to be collected.
    with_workers = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
    batches = [next(iterator) for _ in range(with_workers)]
    _hold(iterator, batches, keys)


def _hold(iterator: Any, batches: list[Any], keys: list[Any]) -> None:
    """Has the iterator give `batches` before its own, which are those of `keys`."""
    # Accelerate already refers to this very object, and `next` looks only at the class, so the class has to change.
    cls = type(iterator)
    iterator.__class__ = type(cls.__name__, (cls,), {"__next__": _next_held_first})
    iterator._relight_held = collections.deque(batches)
    iterator._relight_keys = keys
    iterator._relight_first = iterator._num_yielded  # This is torch's count of batches at the first of `keys`.


def _next_held_first(iterator: Any) -> Any:
    if iterator._relight_held:
        return iterator._relight_held.popleft()
    original_class: Any = type(iterator).__base__
    return original_class.__next__(iterator)
