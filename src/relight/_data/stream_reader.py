"""Reads one worker's batches of an iterable dataset, and finds its place in them again."""

import copy
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch.utils.data

from relight._data.generators import GLOBAL, derive, seed_sample
from relight._data.order_sources import has_state, tell_epoch
from relight._data.stateful_workers import Begin, Mark, StatefulJob
from relight._state.hf_datasets import forget_loaded_state, has_shuffle_buffer

_log = logging.getLogger("relight")


def can_seek(dataset: Any) -> bool:
    """Whether the dataset's own state is enough to resume from."""
    return has_state(dataset) and not has_shuffle_buffer(dataset)


def log_replay(source: Any, batches: int) -> None:
    if batches:
        _log.warning(
            "Replaying %d batches of %s to find the loader's place, as it has no state_dict() that tells it exactly.",
            batches,
            type(source).__name__,
        )


@dataclass
class _Place:
    """The dataset's state at some batch, and how many fetches followed. With no state, they count from the start."""

    state: Any = None
    since: int = 0
    fetched: int = 0
    ended: bool = False
    earlier: Any = None
    """Until there is a state from this pass: the last one of the pass before, which may hold a count of epochs."""
    inherited: bool = False
    """Until then too: whether the pass before was abandoned, so that this one may or may not go on from there."""
    opening: Any = None
    """The state when this pass opened, which is its last one if the pass is shorter than a batch."""
    opened_with: list[bytes] = field(default_factory=list)
    generators: list[bytes] = field(default_factory=list)

    def last_state(self) -> Any:
        if not self.ended:
            return None
        return self.opening if self.state is None else self.state

    def was_abandoned(self) -> bool:
        return self.state is not None and not self.ended


def stream_notes(relay: Mapping[str, Any]) -> list[str]:
    """Why a resume from this state of a `Relay` of `Streamer`s may not be exact."""
    places = [_Place(**mark) for mark in relay["marks"] if mark]
    if not any(place.inherited if relay["midway"] else place.was_abandoned() for place in places):
        return []
    return [
        "the pass before was abandoned and a copy of the dataset had given no batch since, so that copy starts "
        "from its beginning; save once every worker has given a batch"
    ]


class Streamer(StatefulJob):
    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        super().__init__(loader)
        self.seeks = can_seek(self.dataset)
        self._size = loader.batch_size or 1
        self._shortest = self._size if loader.drop_last else 1
        self._key: int | None = None
        self._place = _Place()
        self._samples: Iterator[Any] = iter(())

    def begin(self, task: Begin) -> None:
        self._key = None if task.key is None else derive(task.key)
        known = self._place if task.mark is None else _Place(**task.mark)
        earlier = known.earlier if task.midway else known.last_state()
        if task.mark is not None and earlier is not None:
            self._end_earlier_pass(earlier)
        forget_loaded_state(self.dataset)
        if task.epoch is not None:
            tell_epoch(self.dataset, task.epoch)
        if task.midway:
            self._seek(known)
        if task.mark is not None and known.generators:
            GLOBAL.set(known.generators)
        if not task.midway:
            self._place = _Place(earlier=earlier, opened_with=GLOBAL.get() if self._key is None else [])
            with self._own_generators():
                self._open()
            self._place.inherited = known.was_abandoned()
            self._place.opening = self._dataset_state() if self.seeks else None

    def fetch(self, keys: None) -> list[Any]:
        if self._place.ended:
            return []
        with self._own_generators():
            batches = self._read()
        place = self._place
        place.since += 1
        # A state taken after the end could mean "all read" or "start again", depending on the dataset.
        if self.seeks and not place.ended:
            self._place = _Place(self._dataset_state(), fetched=place.fetched, opened_with=place.opened_with)
        return batches

    def mark(self) -> Mark:
        return {**vars(self._place), "generators": GLOBAL.get() if self.in_worker and self._key is None else []}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_samples": iter(())}

    def _dataset_state(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict())

    def _own_generators(self) -> AbstractContextManager[None]:
        return nullcontext() if self.in_worker or self._key is None else GLOBAL.borrowed()

    def _seed(self, purpose: str, position: int) -> None:
        if self._key is not None:
            seed_sample(derive(self._key, purpose), position)

    def _open(self) -> None:
        self._seed("open", 0)
        self._samples = iter(self.dataset)

    def _read(self) -> list[Any]:
        place, samples = self._place, []
        start = place.fetched * self._size
        place.fetched += 1
        for position in range(start, start + self._size):
            self._seed("sample", position)
            try:
                samples.append(next(self._samples))
            except StopIteration:
                place.ended = True
                break
        if len(samples) < self._shortest:
            return []
        self._seed("collate", start)
        return [self.collate(samples if self.batched else samples[0])]

    def _seek(self, place: _Place) -> None:
        with GLOBAL.borrowed():
            if place.opened_with:
                GLOBAL.set(place.opened_with)
            if place.state is not None:
                self.dataset.load_state_dict(copy.deepcopy(place.state))
            self._place = _Place(fetched=place.fetched - place.since)
            self._open()
            for _ in range(place.since):
                self._read()
        self._place = place

    def _end_earlier_pass(self, state: Any) -> None:
        """Less than a batch was left after `state`. Reading it lets the dataset do whatever it does at its end."""
        with GLOBAL.borrowed():
            self.dataset.load_state_dict(copy.deepcopy(state))
            deque(islice(self.dataset, self._size), maxlen=0)
