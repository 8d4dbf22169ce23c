"""Looks inside a pass of one of Accelerate's loaders that began before relight had seen the loader."""

import collections
import gc
import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def running_pass(loader: Any) -> Any:
    """The generator that a `for` loop over `loader` is waiting on, or None."""
    code = type(loader).__iter__.__code__
    found = (each for each in gc.get_referrers(loader) if inspect.isgenerator(each) and each.gi_code is code)
    return next((each for each in found if is_running(each)), None)


def is_running(generator: Any) -> bool:
    return generator is not None and inspect.getgeneratorstate(generator) == inspect.GEN_SUSPENDED


def position(generator: Any) -> int:
    return int(inspect.getgeneratorlocals(generator)["batch_index"]) + 1


def rest_of(generator: Any) -> tuple[list[Any], list[Any]] | None:
    """The batches that have been read ahead, and the keys of those after them. The pass goes on unchanged.

    None for a stream, which has no keys, and for a loader that reads on one rank for all.
    """
    variables = inspect.getgeneratorlocals(generator)
    loader, iterator = variables["self"], variables.get("dataloader_iter")
    if loader.end_of_dataloader:
        return [], []
    if iterator is None or isinstance(loader.dataset, IterableDataset) or loader.use_stateful_dataloader:
        return None
    if not hasattr(iterator, "_relight_held"):
        keys = list(iterator._sampler_iter)
        iterator._sampler_iter = iter(keys)
        # What workers have in hand has no keys any more, so it is collected.
        in_hand = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        _hold(iterator, [next(iterator) for _ in range(in_hand)], keys)
    used = iterator._num_yielded - iterator._relight_first
    return [variables["next_batch"], *iterator._relight_held], iterator._relight_keys[used:]


def continued(loader: DataLoader[Any], batches: list[Any], keys: list[Any]) -> Iterator[Any]:
    """An iterator like the loader's own, which gives `batches` and then reads `keys`."""
    names = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(loader, name) for name in (*names, "prefetch_factor")}
    options |= {"sampler": keys, "batch_size": None} if loader.batch_sampler is None else {"batch_sampler": keys}
    iterator = iter(DataLoader(loader.dataset, **options))
    _hold(iterator, batches, keys)
    return iterator


def open_once_as(loader: Any, iterator: Iterator[Any]) -> None:
    """Accelerate calls `loader.__iter__()` by name, which an attribute can answer."""

    def once() -> Iterator[Any]:
        del loader.__iter__
        return iterator

    loader.__iter__ = once


def forget_early_start(loader: Any) -> None:
    """Accelerate asks a `StatefulDataLoader` for its state when it is built, which draws the first epoch's order."""
    if getattr(loader, "_initial_iter_for_state_dict", False):
        loader._initial_iter_for_state_dict, loader._iterator = False, None


def _hold(iterator: Any, batches: list[Any], keys: list[Any]) -> None:
    """Has the iterator give `batches` before its own, which are those of `keys`."""
    iterator.__class__ = type(type(iterator).__name__, (type(iterator),), {"__next__": _next_held_first})
    iterator._relight_held, iterator._relight_keys = collections.deque(batches), keys
    iterator._relight_first = iterator._num_yielded


def _next_held_first(iterator: Any) -> Any:
    held = iterator._relight_held
    return held.popleft() if held else type(iterator).__base__.__next__(iterator)  # type: ignore[union-attr]
