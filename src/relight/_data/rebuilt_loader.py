"""`resumable` for torch's own loader, which can go on without reading the samples that it skips."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any

import torch
from torch.utils.data import IterableDataset

from relight._data.fetchers import PlainFetcher
from relight._data.generators import check_state, read_state, write_state
from relight._data.stateful_workers import StatefulWorkers, check_marks, notes_on_failed_batches
from relight._data.stream_reader import Streamer, can_seek, log_replay, stream_notes
from relight._data.worker_pool import WorkerPool
from relight._data.wrapped_loader import Wrapper, gaps_note


class Rebuilt(Wrapper):
    """Does the work of a plain torch loader with our own workers, which report their state with each batch.

    The torch loader only supplies the dataset, the sampler and the options, and is never iterated. A resume draws
    the sampler again, skips the keys that were used, and gives each new worker the mark of the one it replaces.
    """

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        super().__init__(loader, logs_keys=True)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        job = Streamer(loader) if self._is_stream else PlainFetcher(loader)
        self._workers = StatefulWorkers(WorkerPool(job, loader))
        # The state of the generator from which the workers' seed was drawn. It is empty until the first pass.
        self._seed_state = b""
        # Whether torch's loader would run this pass with the workers of an earlier one, and so draw no seed.
        self._reuses_workers = False

    def _place(self) -> dict[str, Any]:
        place = {**super()._place(), **self._workers_state()}
        if own := self._dataset_generators.get():
            place["dataset_generators"] = own
        return place

    def _workers_state(self) -> dict[str, Any]:
        return {
            "workers": self._workers.state_dict(),
            "seeds": self._seed_state,
            "reuses_workers": self._reuses_workers,
        }

    def _go_to(self, state: Mapping[str, Any]) -> None:
        super()._go_to(state)
        self._load_workers_state(state)

    def _load_workers_state(self, state: Mapping[str, Any]) -> None:
        self._workers.load_state_dict(state["workers"])
        self._seed_state = state["seeds"]
        self._reuses_workers = state["reuses_workers"]

    def _check_generators(self, state: Mapping[str, Any]) -> None:
        super()._check_generators(state)
        self._check_workers_state(state)

    def _check_workers_state(self, state: Mapping[str, Any]) -> None:
        check_marks(state["workers"])
        generators = self._find_dataset_generators()
        for mark in filter(None, state["workers"]["marks"]):
            generators.check(mark.get("dataset_generators", {}))
        if state["seeds"]:
            check_state(self._seed_source(), state["seeds"])

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        if self._is_stream:
            return stream_notes(state["workers"])
        notes = self._notes_on_late_generators(state, [state["workers"]])
        notes += notes_on_failed_batches(state["workers"])
        if state["journal"]["gaps"]:
            notes.append(gaps_note("sampler"))
        return notes

    def _abandon(self) -> None:
        self._workers.catch_up()

    def _rewind(self) -> None:
        super()._rewind()
        self._workers.rewind()
        has_started_workers = bool(self._seed_state)
        self._reuses_workers = has_started_workers and self._loader.persistent_workers

    def _open(self) -> Iterator[Any]:
        self._dataset_generators = self._find_dataset_generators()
        before_opening = self._dataset_generators.get()
        self._sources.open()
        if self._position > 0:  # The dataset has been told its epoch again, at which it may seed its generator.
            self._dataset_generators.set(before_opening)
        # A stream has no use for the keys, but needs the workers' seed that is drawn along with them.
        keys = self._generator_log.follow(self._draw_as_torch_does, skip=self._workers.taken)
        if self._is_stream:
            keys = repeat(None)
            if not can_seek(self._dataset):
                log_replay(self._dataset, self._position)
        # The pool draws the workers' seed once more, so it gets a copy of the generator as it was for that draw.
        seed_generator = torch.Generator(self._seed_source().device)
        write_state(seed_generator, self._seed_state)
        return self._workers.open(keys, seed_generator)

    def _seed_source(self) -> torch.Generator:
        """Returns the generator from which torch's loader draws its workers' seed."""
        return self._loader.generator or torch.default_generator

    def _draw_as_torch_does(self) -> Iterator[Any]:
        """Opens the sampler and draws the workers' seed in torch's order, so that every later draw stays the same.

        Torch opens the sampler and draws the seed when it makes an iterator. One with workers then opens the sampler
        a second time, and that is all that happens in the later passes of persistent workers.
        """
        loader = self._loader
        sampler: Iterable[Any] = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if self._reuses_workers:
            return iter(sampler)
        keys = iter(sampler)
        self._seed_state = read_state(self._seed_source())
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        if loader.num_workers == 0:
            return keys
        return iter(sampler)
