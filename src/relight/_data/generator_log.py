"""Runs an iterator again as it ran before, although it shared its generators with the training loop."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

from relight._data.generators import Generators
from relight._data.order import digest, warn_of_other_order
from relight._data.sample_digest import add_to_digest, warn_of_other_samples

T = TypeVar("T")

# An entry takes about 10 kB, so only this many are kept from each end of a pass. The first calls matter because they
# draw the order, and the last ones because they make the batches that were read ahead.
_KEEP_FIRST = 4
_KEEP_LAST = 60


class GeneratorLog:
    """A record of one pass over an iterator, from which its random draws can be repeated.

    The iterator and the training loop take turns at the same generators, so a replay of the iterator alone would
    draw other numbers. The log therefore has an entry, with the states of all generators, for each call that drew
    from a generator after someone else had. A replay puts those states back before it repeats the call.

    Attributes:
        calls: The number of calls so far. Call 0 makes the iterator, and each later one is a `next`.
    """

    def __init__(self, generators: Generators, source: object, *, of_keys: bool) -> None:
        """The items are a sampler's keys if `of_keys`, and otherwise batches. A warning about those names `source`."""
        self._of_keys = of_keys
        self._source = source
        self._generators = generators
        self.clear()

    def clear(self) -> None:
        """Forgets the pass."""
        self.calls = 0
        # The states of all generators before a call, by the number of the call.
        self._entries: dict[int, list[bytes]] = {}
        # The state in which a replay would have left each generator by now, by the number of the generator.
        self._replay_states: dict[int, bytes] = {}
        self._failed_calls: set[int] = set()
        # Whether entries had to be dropped, so that a replay may draw other numbers.
        self._has_gaps = False
        # A digest of the items. It is None if it comes from a checkpoint that has none.
        self._digest: int | None = 0

    def follow(self, start: Callable[[], Iterator[T]], skip: int) -> Iterator[T]:
        """Returns the items of `start()` after the first `skip`, and logs the calls that give them.

        Calls that are in the log already are repeated first, without leaving a trace in the generators.
        """
        if self.calls == 0:
            return _Logged(self, self._record(start))
        return self._replay(start, skip)

    def advance(self, items: Iterator[T]) -> T:
        """Returns `next(items)`, and logs that call."""
        item = self._record(items.__next__)
        self._digest = self._add_to_digest(item, self.calls - 1, self._digest or 0)
        return item

    def state_dict(self) -> dict[str, Any]:
        return {
            "calls": self.calls,
            "entries": dict(self._entries),
            "gaps": self._has_gaps,
            # The first release compares "digest" with 0 unless the items are keys, so batches have another entry.
            "digest": self._digest if self._of_keys else 0,
            **({} if self._of_keys else {"batch_digest": self._digest}),
            "failed": sorted(self._failed_calls),
        }

    def check(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError` if a generator's state in a stored log isn't valid."""
        for states in state["entries"].values():
            self._generators.check(states)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.calls = state["calls"]
        self._entries = dict(state["entries"])
        self._has_gaps = state["gaps"]
        self._digest = state.get("digest" if self._of_keys else "batch_digest")
        self._failed_calls = set(state["failed"])
        self._replay_states = {}

    def _replay(self, start: Callable[[], Iterator[T]], skip: int) -> Iterator[T]:
        """Repeats the logged calls. Returns the items that they gave after the first `skip`, and then new ones."""
        read_ahead = []
        replayed_digest = 0
        ended = False
        with self._generators.borrowed():
            self._recall(0)
            items = start()
            for call in range(1, self.calls):
                self._recall(call)
                try:
                    item = next(items)
                except StopIteration:
                    ended = True
                    break
                except Exception:
                    if call in self._failed_calls:
                        # The training loop saw this error the first time, and went on.
                        continue
                    raise
                replayed_digest = self._add_to_digest(item, call, replayed_digest)
                if call > skip:
                    read_ahead.append(item)
        self._compare(replayed_digest)
        if ended:
            return iter(read_ahead)
        return chain(read_ahead, _Logged(self, items))

    def _recall(self, call: int) -> None:
        """Sets the generators as they were before `call`, if there is an entry for it."""
        if call in self._entries:
            self._generators.set(self._entries[call])

    def _compare(self, replayed_digest: int) -> None:
        """Warns if a replay gave other items than the pass had."""
        differs = self._digest is not None and replayed_digest != self._digest
        # A later replay is compared with this one, from which training goes on.
        self._digest = replayed_digest
        if differs and self._of_keys:
            warn_of_other_order()
        elif differs and not self._has_gaps:
            # With gaps, the batches that are thrown away may be augmented otherwise. The restore reports any harm.
            warn_of_other_samples(self._source)

    def _add_to_digest(self, item: object, call: int, running: int) -> int:
        if not self._of_keys:
            return add_to_digest(running, item, call)
        keys = item if isinstance(item, list) else [item]
        return digest(keys, running)

    def _record(self, call: Callable[[], T]) -> T:
        """Makes a call, and logs it whether it returns or raises."""
        before = self._generators.get()
        try:
            return call()
        except StopIteration:
            raise
        except Exception:
            self._failed_calls.add(self.calls)
            raise
        finally:
            self._note_draws(before, self._generators.get())
            self.calls += 1

    def _note_draws(self, before: list[bytes], after: list[bytes]) -> None:
        """Adds an entry for the current call, unless a replay would draw the same numbers without one."""
        drawn_from = [number for number, state in enumerate(after) if state != before[number]]
        replay_would_agree = all(before[number] == self._replay_states.get(number) for number in drawn_from)
        if replay_would_agree:
            for number in drawn_from:
                self._replay_states[number] = after[number]
            return
        self._entries[self.calls] = before
        self._replay_states = dict(enumerate(after))
        if len(self._entries) > _KEEP_FIRST + _KEEP_LAST:
            oldest_of_the_last = list(self._entries)[_KEEP_FIRST]
            del self._entries[oldest_of_the_last]
            self._has_gaps = True


class _Logged(Iterator[T]):
    """An iterator whose calls go into a log. Unlike a generator, it can go on after one of them has raised."""

    def __init__(self, log: GeneratorLog, items: Iterator[T]) -> None:
        self._log = log
        self._items = items

    def __next__(self) -> T:
        return self._log.advance(self._items)
