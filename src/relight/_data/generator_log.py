"""Runs an iterator again as it ran before, although it shared its generators with the training loop."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

from relight._data.generators import Generators
from relight._data.order import digest, warn_of_other_order

T = TypeVar("T")

# Orders are drawn by the first calls, and batches that were read ahead by the last.
_FIRST, _LAST = 4, 60


class GeneratorLog:
    """The state of the generators before each call that drew from them after someone else had.

    Call 0 makes the iterator, and each later one is a `next`. If `checked`, the items are a sampler's keys, and a
    replay that gives others is reported.
    """

    def __init__(self, generators: Generators, *, checked: bool) -> None:
        self._checked = checked
        self._generators = generators
        self.clear()

    def clear(self) -> None:
        self.calls = 0
        self._entries: dict[int, list[bytes]] = {}
        # How a replay would have left each generator by now.
        self._left: dict[int, bytes] = {}
        self._failed: set[int] = set()
        self._gaps = False
        self._digest = 0

    def follow(self, start: Callable[[], Iterator[T]], skip: int) -> Iterator[T]:
        """The items of `start()` after the first `skip`. Calls that were made before are made again, in private."""
        if self.calls == 0:
            return _Recorded(self, self._record(start))
        ahead, found, ended = [], 0, False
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
                    # The training loop saw this error the first time, and went on.
                    if call in self._failed:
                        continue
                    raise
                found = self._fold(item, found)
                if call > skip:
                    ahead.append(item)
        if found != self._digest:
            warn_of_other_order()
        return iter(ahead) if ended else chain(ahead, _Recorded(self, items))

    def advance(self, items: Iterator[T]) -> T:
        item = self._record(items.__next__)
        self._digest = self._fold(item, self._digest)
        return item

    def _fold(self, item: Any, running: int) -> int:
        return digest(item if isinstance(item, list) else [item], running) if self._checked else 0

    def _record(self, call: Callable[[], T]) -> T:
        before = self._generators.get()
        try:
            return call()
        except StopIteration:
            raise
        except Exception:
            self._failed.add(self.calls)
            raise
        finally:
            self._note_draws(before, self._generators.get())
            self.calls += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "calls": self.calls,
            "entries": dict(self._entries),
            "gaps": self._gaps,
            "digest": self._digest,
            "failed": sorted(self._failed),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.calls, self._entries, self._gaps = state["calls"], dict(state["entries"]), state["gaps"]
        self._digest, self._failed, self._left = state["digest"], set(state["failed"]), {}

    def _note_draws(self, before: list[bytes], after: list[bytes]) -> None:
        drawn = [number for number, state in enumerate(after) if state != before[number]]
        if all(before[number] == self._left.get(number) for number in drawn):
            self._left.update((number, after[number]) for number in drawn)
            return
        self._entries[self.calls], self._left = before, dict(enumerate(after))
        if len(self._entries) > _FIRST + _LAST:
            del self._entries[list(self._entries)[_FIRST]]
            self._gaps = True

    def _recall(self, call: int) -> None:
        if call in self._entries:
            self._generators.set(self._entries[call])


class _Recorded(Iterator[T]):
    def __init__(self, journal: GeneratorLog, items: Iterator[T]) -> None:
        self._journal = journal
        self._items = items

    def __next__(self) -> T:
        return self._journal.advance(self._items)
