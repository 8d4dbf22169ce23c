"""Reads one worker's batches of an iterable dataset, and finds its place in them again."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch.utils.data

from relight._data.generators import GLOBAL, derive_seed, seed_sample
from relight._data.order_sources import has_state, tell_epoch
from relight._data.sample_digest import add_to_digest
from relight._data.stateful_workers import Begin, Mark, StatefulJob, notes_on_failed_batches
from relight._state.hf_datasets import forget_loaded_state, has_shuffle_buffer

_log = logging.getLogger("relight")


def can_seek(dataset: object) -> bool:
    """Whether the dataset's own state is enough to resume from."""
    return has_state(dataset) and not has_shuffle_buffer(dataset)


def log_replay(source: object, batches: int) -> None:
    """Tells the user that `batches` of a dataset or loader will be read again, which may take long."""
    if batches:
        _log.warning(
            "Replaying %d batches of %s to find the loader's place, as it has no state_dict() that tells it exactly.",
            batches,
            type(source).__name__,
        )


@dataclass
class _Place:
    """Where one worker is in its stream: a state of the dataset, and how many fetches have followed it.

    Its fields make up the worker's mark, so they are stored in checkpoints.

    Attributes:
        state: The dataset's state after some batch of this pass. It is None before the first batch, and for a
            dataset that can't seek.
        since: The number of fetches since `state`, or since the start of the pass if there is none.
        fetched: The number of fetches in this pass.
        failed: The numbers of the fetches since `state` that raised an error. It is stored only if there are any.
        ended: Whether the stream has run out.
        earlier: The last state of the pass before, which may hold a count of epochs. It is kept until there is a
            `state` from this pass.
        inherited: Whether the pass before was abandoned, so that the dataset may or may not go on from there. It
            too is kept until there is a `state`.
        opening: The dataset's state when this pass opened, which is its last if the pass is shorter than a batch.
        opened_with: The global generators when this pass opened. It is empty if samples are seeded one by one.
        generators: A worker's global generators when the mark was made. It is empty in that case too.
        digest: A digest of this pass's samples, for a dataset that can't seek. It is None until there is one.
    """

    state: Any = None
    since: int = 0
    fetched: int = 0
    failed: tuple[int, ...] = ()
    ended: bool = False
    earlier: Any = None
    inherited: bool = False
    opening: Any = None
    opened_with: list[bytes] = field(default_factory=list)
    generators: list[bytes] = field(default_factory=list)
    digest: int | None = None

    def last_state(self) -> Any:
        """Returns the dataset's last state before the end of the pass, or None if the pass hasn't ended."""
        if not self.ended:
            return None
        if self.state is None:
            return self.opening
        return self.state

    def was_abandoned(self) -> bool:
        """For a pass that is over, whether it left the dataset's state somewhere in the middle."""
        return self.state is not None and not self.ended


def stream_notes(workers: Mapping[str, Any]) -> list[str]:
    """Returns why a resume may not be exact, given the state of the `StatefulWorkers` that run a `Streamer`."""
    places = [_Place(**mark) for mark in workers["marks"] if mark]
    if workers["midway"]:
        follows_abandoned_pass = any(place.inherited for place in places)
    else:
        follows_abandoned_pass = any(place.was_abandoned() for place in places)
    notes = notes_on_failed_batches(workers)
    if follows_abandoned_pass:
        notes.append(
            "the pass before was abandoned and a copy of the dataset had given no batch since, so that copy starts "
            "from its beginning; save once every worker has given a batch"
        )
    return notes


class Streamer(StatefulJob):
    """Reads batches from one worker's copy of an iterable dataset, and owns the iterator over it and its place.

    To find a place again, it loads the dataset's state if there is one, and repeats the fetches that followed.
    For a `relight.DataLoader` it seeds the global generators before each sample. For `resumable` it gets no seed,
    and their states are part of the place instead.
    """

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        super().__init__(loader)
        self._can_seek = can_seek(self.dataset)
        self._batch_size = loader.batch_size or 1
        self._shortest_batch = self._batch_size if loader.drop_last else 1
        self._seed: int | None = None
        self._place = _Place()
        self._samples: Iterator[Any] = iter(())

    def begin(self, task: Begin) -> None:
        self._seed = None if task.seed is None else derive_seed(task.seed)
        # With a mark, this copy of the dataset hasn't been through what the mark describes, and must catch up.
        has_mark = task.mark is not None
        known = self._place if task.mark is None else _Place(**task.mark)
        earlier = known.earlier if task.midway else known.last_state()
        if has_mark and earlier is not None:
            self._end_earlier_pass(earlier)
        forget_loaded_state(self.dataset)
        if task.epoch is not None:
            tell_epoch(self.dataset, task.epoch)
        if task.midway:
            self._seek(known)
        if has_mark and known.generators:
            GLOBAL.set(known.generators)
        if not task.midway:
            self._start_pass(earlier, inherited=known.was_abandoned())

    def fetch(self, keys: None) -> list[Any]:
        place = self._place
        if place.ended:
            return []
        number = place.fetched
        place.since += 1
        try:
            with self._sparing_the_training_loop():
                batches = self._read_batch()
        except Exception:
            place.failed += (number,)
            raise
        # A state taken after the end could mean "all read" or "start again", depending on the dataset.
        if self._can_seek and not place.ended:
            self._place = _Place(state=self._dataset_state(), fetched=place.fetched, opened_with=place.opened_with)
        return batches

    def mark(self) -> Mark:
        generators_are_state = self.in_worker and self._seed is None
        generators = GLOBAL.get() if generators_are_state else []
        mark = {**vars(self._place), "generators": generators}
        if not self._place.failed:
            del mark["failed"]  # The first release refuses a mark with an entry that it doesn't know.
        return mark

    def __getstate__(self) -> dict[str, Any]:
        # The dataset's iterator is usually a generator, which can't be pickled.
        return {**self.__dict__, "_samples": iter(())}

    def _start_pass(self, earlier: Any, inherited: bool) -> None:
        """Opens the stream at its start. The arguments become the fields of `_Place` with the same names."""
        opened_with = GLOBAL.get() if self._seed is None else []
        self._place = _Place(earlier=earlier, opened_with=opened_with)
        with self._sparing_the_training_loop():
            self._open_stream()
        self._place.inherited = inherited
        if self._can_seek:
            self._place.opening = self._dataset_state()

    def _seek(self, place: _Place) -> None:
        """Opens the stream at a place in the middle of a pass."""
        with GLOBAL.borrowed():
            if place.opened_with:
                GLOBAL.set(place.opened_with)
            if place.state is not None:
                self.dataset.load_state_dict(copy.deepcopy(place.state))
            first = place.fetched - place.since
            self._place = _Place(fetched=first)
            self._open_stream()
            for number in range(first, place.fetched):
                try:
                    self._read_batch()
                except Exception:
                    # The training loop saw the error of a failed fetch the first time, and went on.
                    if number not in place.failed:
                        raise
        # The training process compares this with the digest that it holds.
        self._place = replace(place, digest=self._place.digest)

    def _end_earlier_pass(self, state: Any) -> None:
        """Takes the dataset through the end of the pass before, so that it does whatever it does there.

        `state` is the last one of that pass, so less than a batch is left to read.
        """
        with GLOBAL.borrowed():
            self.dataset.load_state_dict(copy.deepcopy(state))
            for _ in islice(self.dataset, self._batch_size):
                pass

    def _open_stream(self) -> None:
        self._seed_generators("open", 0)
        self._samples = iter(self.dataset)

    def _read_batch(self) -> list[Any]:
        """Returns a list of one batch, or an empty list if the stream ends before it has given enough samples."""
        place = self._place
        start = place.fetched * self._batch_size
        place.fetched += 1
        samples = []
        for position in range(start, start + self._batch_size):
            self._seed_generators("sample", position)
            try:
                samples.append(next(self._samples))
            except StopIteration:
                place.ended = True
                break
            if not self._can_seek:
                place.digest = add_to_digest(place.digest or 0, samples[-1], position)
        if len(samples) < self._shortest_batch:
            return []
        self._seed_generators("collate", start)
        return [self.collate(samples if self.batched else samples[0])]

    def _dataset_state(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict())

    def _seed_generators(self, purpose: str, position: int) -> None:
        if self._seed is not None:
            seed_sample(derive_seed(self._seed, purpose), position)

    def _sparing_the_training_loop(self) -> AbstractContextManager[None]:
        """Borrows the global generators if the block will seed them and they are the training loop's."""
        if self.in_worker or self._seed is None:
            return nullcontext()
        return GLOBAL.borrowed()
