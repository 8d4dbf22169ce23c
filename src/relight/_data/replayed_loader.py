"""`resumable` for a loader whose workings we don't know: the pass is run again up to the position."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import DataLoader

from relight._data.rebuilt_loader import Rebuilt
from relight._data.stream_reader import log_replay
from relight._data.worker_signals import protecting_workers
from relight._data.wrapped_loader import Wrapper, gaps_note
from relight._torch.loader_internals import delegate_passes, makes_batches_as_torch_does


class InnerLoader(Rebuilt):
    """Does the work of a torch loader with persistent workers that sits inside a `Replayed` one.

    The generators of such workers run on from pass to pass, so a replay must start them as they were when the pass
    opened. This class keeps that state.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._at_opening: dict[str, Any] | None = None

    def replay_state(self) -> dict[str, Any]:
        """Returns the workers' state from when the pass opened, or their current state between two passes."""
        if self._at_opening is not None:
            return self._at_opening
        return self._workers_state()

    def load_replay_state(self, state: dict[str, Any]) -> None:
        """Has the next pass start with workers in a state that `replay_state` returned."""
        self.close()
        self._load_workers_state(state)

    def return_to_opening(self) -> None:
        """If a pass is open, has the next one start as that one did."""
        if self._at_opening is not None:
            self.load_replay_state(self._at_opening)

    def close(self) -> None:
        """Ends the pass."""
        self._at_opening = None
        self._start_epoch(self.epoch)

    def _open(self) -> Iterator[Any]:
        batches = super()._open()
        self._at_opening = self._workers_state()
        return batches


class Replayed(Wrapper):
    """Iterates any loader, and resumes by making its batches again up to the position and throwing them away.

    A replay can't bring back the generators of persistent workers. So wherever a plain torch loader inside has such
    workers, an `InnerLoader` takes over its passes for as long as this object lives.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        persistent = [each for each in self._torch_loaders if each.persistent_workers]
        taken_over = [each for each in persistent if makes_batches_as_torch_does(each)]
        self._inner_loaders = [InnerLoader(each) for each in taken_over]
        for torch_loader, inner in zip(taken_over, self._inner_loaders, strict=True):
            hand_back = delegate_passes(torch_loader, inner)
            # The two now refer to each other. Left like that, the workers would wait for the garbage collector,
            # which closes their queues too early.
            weakref.finalize(self, hand_back)
        self._loses_generators = len(taken_over) < len(persistent)
        # These start workers by themselves, which don't ignore preemption signals as those of our pools do.
        self._with_own_workers = [each for each in self._torch_loaders if each.num_workers and each not in taken_over]
        # A replay draws from the dataset's own generators again, so it needs them as they were when the pass opened.
        self._opened_with: dict[str, bytes] | None = None

    def _setup(self) -> dict[str, Any]:
        return {**super()._setup(), "the number of loaders with persistent workers": len(self._inner_loaders)}

    def _place(self) -> dict[str, Any]:
        place = {**super()._place(), "pools": [inner.replay_state() for inner in self._inner_loaders]}
        own = self._opened_with
        if own is None and self._position == 0:
            own = self._dataset_generators.get()
        if own:
            place["dataset_generators"] = own
        return place

    def _go_to(self, state: Mapping[str, Any]) -> None:
        super()._go_to(state)
        if self._position > 0:
            self._opened_with = state.get("dataset_generators")
        for inner, stored in zip(self._inner_loaders, state["pools"], strict=True):
            inner.load_replay_state(stored)

    def _check_generators(self, state: Mapping[str, Any]) -> None:
        super()._check_generators(state)
        for inner, stored in zip(self._inner_loaders, state["pools"], strict=True):
            inner._check_workers_state(stored)

    def _abandon(self) -> None:
        for inner in self._inner_loaders:
            inner._abandon()

    def _rewind(self) -> None:
        super()._rewind()
        self._opened_with = None
        for inner in self._inner_loaders:
            inner.close()

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        notes = self._notes_on_late_generators(state, [pool["workers"] for pool in state["pools"]])
        if state["journal"]["gaps"] and not self._gaps_are_harmless():
            notes.append(gaps_note("loader"))
        if state["epoch"] > 0 and self._loses_generators:
            notes.append(
                f"the persistent workers inside {type(self._loader).__name__} start with new generators, so random "
                "augmentation differs; use persistent_workers=False, or relight.DataLoader"
            )
        return notes

    def _gaps_are_harmless(self) -> bool:
        """Whether the draws in the middle of a pass only augment batches that a replay throws away.

        That holds for torch's and Accelerate's samplers, whose order is settled when the pass opens.
        """
        modules = [type(source).__module__ for source in self._sources.all]
        all_are_known = all(module.startswith(("torch.", "accelerate.")) for module in modules)
        return all_are_known and self._is_map_style()

    def _open(self) -> Iterator[Any]:
        self._sources.open()
        self._dataset_generators = self._find_dataset_generators()
        if self._opened_with is None:
            self._opened_with = self._dataset_generators.get()
        else:
            self._dataset_generators.set(self._opened_with)
        for inner in self._inner_loaders:
            inner.return_to_opening()
        log_replay(self._replayed_source(), self._position)
        # Every batch in the log was handed over, so a replay skips them all.
        return self._generator_log.follow(self._start_batches, skip=self._generator_log.calls)

    def _start_batches(self) -> Iterator[Any]:
        return _ProtectedBatches(self._loader, self._with_own_workers)


class _ProtectedBatches(Iterator[Any]):
    """The batches of a wrapped loader, whose workers are made to ignore preemption signals.

    Such a loader may start its workers in `iter`, or only in the first `next`, so both calls are covered.
    """

    def __init__(self, loader: Iterable[Any], torch_loaders: list[DataLoader[Any]]) -> None:
        self._may_start_workers = torch_loaders
        with self._protecting_new_workers():
            self._batches = iter(loader)

    def __next__(self) -> Any:
        with self._protecting_new_workers():
            self._may_start_workers = []
            return next(self._batches)

    @contextmanager
    def _protecting_new_workers(self) -> Iterator[None]:
        with ExitStack() as stack:
            for torch_loader in self._may_start_workers:
                stack.enter_context(protecting_workers(torch_loader))
            yield
