"""`resumable` for torch's own loader: no skipped sample is read."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any

import torch
from torch.utils.data import IterableDataset

from relight._data.fetchers import PlainFetcher
from relight._data.generators import read_state, write_state
from relight._data.stateful_workers import StatefulWorkers
from relight._data.stream_reader import Streamer, can_seek, log_replay, stream_notes
from relight._data.worker_pool import WorkerPool
from relight._data.wrapped_loader import GAPS, Wrapper


class Rebuilt(Wrapper):
    """Does the work of a plain torch loader with our own workers, which report their state with each batch."""

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        super().__init__(loader, checked=True)
        self._streams = isinstance(loader.dataset, IterableDataset)
        self._relay = StatefulWorkers(WorkerPool((Streamer if self._streams else PlainFetcher)(loader), loader))
        self._seeds = b""
        self._reuses_workers = False

    def _place(self) -> dict[str, Any]:
        return {**super()._place(), **self._workers_state()}

    def _workers_state(self) -> dict[str, Any]:
        return {"workers": self._relay.state_dict(), "seeds": self._seeds, "reuses_workers": self._reuses_workers}

    def _go_to(self, state: Mapping[str, Any]) -> None:
        super()._go_to(state)
        self._load_workers(state)

    def _load_workers(self, state: Mapping[str, Any]) -> None:
        self._relay.load_state_dict(state["workers"])
        self._seeds, self._reuses_workers = state["seeds"], state["reuses_workers"]

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        if self._streams:
            return stream_notes(state["workers"])
        return [GAPS.format("sampler")] if state["journal"]["gaps"] else []

    def _abandon(self) -> None:
        self._relay.catch_up()

    def _rewind(self) -> None:
        super()._rewind()
        self._relay.rewind()
        self._reuses_workers = bool(self._seeds) and self._loader.persistent_workers

    def _open(self) -> Iterator[Any]:
        self._parts.open()
        keys = self._journal.follow(self._draw_as_torch_does, self._relay.taken)
        if self._streams and not can_seek(self._dataset):
            log_replay(self._dataset, self.position)
        seeds = torch.Generator(self._seed_source().device)
        write_state(seeds, self._seeds)
        return self._relay.open(repeat(None) if self._streams else keys, seeds)

    def _seed_source(self) -> torch.Generator:
        return self._loader.generator or torch.default_generator

    def _draw_as_torch_does(self) -> Iterator[Any]:
        """Opens the sampler and draws the workers' seed in torch's order, so that every later draw stays the same."""
        loader = self._loader
        sampler: Iterable[Any] = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if not self._reuses_workers:
            first = iter(sampler)
            self._seeds = read_state(self._seed_source())
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            if loader.num_workers == 0:
                return first
        return iter(sampler)
