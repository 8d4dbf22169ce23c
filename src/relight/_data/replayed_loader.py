"""`resumable` for any other loader: the pass is run again up to the position."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from relight._data.rebuilt_loader import Rebuilt
from relight._data.stream_reader import log_replay
from relight._data.worker_signals import sheltering
from relight._data.wrapped_loader import GAPS, Wrapper
from relight._torch.loader_internals import delegate_passes, makes_batches_as_torch_does


class Inner(Rebuilt):
    """Does the work of a torch loader with persistent workers that sits inside a replayed one.

    Their generators run on from pass to pass, so a replay must start them as they were when the pass opened.
    """

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        super().__init__(loader)
        self._at_opening: dict[str, Any] | None = None

    def origin(self) -> dict[str, Any]:
        return self._at_opening or self._workers_state()

    def return_to(self, origin: dict[str, Any]) -> None:
        self.close()
        self._load_workers(origin)

    def close(self) -> None:
        self._at_opening = None
        self._start_epoch(self.epoch)

    def _open(self) -> Iterator[Any]:
        batches = super()._open()
        self._at_opening = self._workers_state()
        return batches


class Replayed(Wrapper):
    """Knows nothing of how the loader makes its batches, so it makes them again up to the position."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        persistent = [each for each in self._inner if each.persistent_workers]
        taken_over = [each for each in persistent if makes_batches_as_torch_does(each)]
        self._pools = [Inner(each) for each in taken_over]
        for each, pool in zip(taken_over, self._pools, strict=True):
            # Left in a cycle, the workers would wait for the garbage collector, which closes their queues too early.
            weakref.finalize(self, delegate_passes(each, pool))
        self._loses_generators = len(taken_over) < len(persistent)
        self._unsheltered = [each for each in self._inner if each.num_workers and each not in taken_over]

    def _setup(self) -> dict[str, Any]:
        return {**super()._setup(), "the number of loaders with persistent workers": len(self._pools)}

    def _place(self) -> dict[str, Any]:
        return {**super()._place(), "pools": [pool.origin() for pool in self._pools]}

    def _go_to(self, state: Mapping[str, Any]) -> None:
        super()._go_to(state)
        for pool, origin in zip(self._pools, state["pools"], strict=True):
            pool.return_to(origin)

    def _abandon(self) -> None:
        for pool in self._pools:
            pool._abandon()

    def _rewind(self) -> None:
        super()._rewind()
        for pool in self._pools:
            pool.close()

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        notes = []
        # With torch's and Accelerate's samplers, draws in mid-pass only augment batches that a replay throws away.
        known = all(type(part).__module__.startswith(("torch.", "accelerate.")) for part in self._parts.all)
        if state["journal"]["gaps"] and not (known and self._is_map_style()):
            notes.append(GAPS.format("loader"))
        if state["epoch"] > 0 and self._loses_generators:
            notes.append(
                f"the persistent workers inside {type(self._loader).__name__} start with new generators, so random "
                "augmentation differs; use persistent_workers=False, or relight.DataLoader"
            )
        return notes

    def _open(self) -> Iterator[Any]:
        self._parts.open()
        for pool in self._pools:
            if pool._at_opening:
                pool.return_to(pool.origin())
        log_replay(self._loader if self._dataset is None else self._dataset, self.position)
        return self._journal.follow(lambda: _Sheltered(self._loader, self._unsheltered), self._journal.calls)


class _Sheltered(Iterator[Any]):
    """A wrapped loader may start its workers in `iter`, or only in the first `next`."""

    def __init__(self, loader: Iterable[Any], inner: list[Any]) -> None:
        self._waiting = inner
        with self._sheltering():
            self._batches = iter(loader)

    def __next__(self) -> Any:
        with self._sheltering():
            self._waiting = []
            return next(self._batches)

    @contextmanager
    def _sheltering(self) -> Iterator[None]:
        with ExitStack() as stack:
            for loader in self._waiting:
                stack.enter_context(sheltering(loader))
            yield
