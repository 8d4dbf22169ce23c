"""What every loader of ours shares: the epoch, the position, and the rules by which they move."""

import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self

from relight._base.errors import StateMismatchError

# The iterators that started in the middle of a pass and are still held.
_RESUMED: "weakref.WeakSet[Pass]" = weakref.WeakSet()


class Loader(ABC):
    """A re-iterable source of batches whose place can be saved.

    Not a subclass of torch's loader on purpose: Accelerate and Lightning rebuild those from their attributes, which
    would drop the place, and they leave any other iterable alone.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._epoch = 0
        self._position = 0
        self._opened = False
        self._begun = False
        # Weak, so that leaving a loop stops its workers.
        self._pass: weakref.ref[Pass] | None = None

    @property
    def epoch(self) -> int:
        """The 0-based number of the current pass."""
        return self._epoch

    @property
    def position(self) -> int:
        """The batches handed over in the current pass. Prefetched ones don't count."""
        return self._position

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of another epoch. Does nothing for the current one, so it is safe after a restore."""
        if operator.index(epoch) < 0:
            raise ValueError(f"An epoch can't be negative, got {epoch}.")
        if epoch != self._epoch:
            self._abandon()
            self._start_epoch(operator.index(epoch))

    def __iter__(self) -> Iterator[Any]:
        if self._begun:
            self._start_epoch(self._epoch + 1)
        elif self._opened and self._position == 0:
            self._start_epoch(self._epoch)
        self._drop_batches()
        current = Pass(self)
        self._pass = weakref.ref(current)
        current.open()
        if self._position:
            _RESUMED.add(current)
        return current

    def state_dict(self) -> dict[str, Any]:
        return {"setup": self._setup(), "epoch": self._epoch, "position": self._position, **self._place()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._relight_check(state)
        self._start_epoch(state["epoch"])
        self._position = state["position"]
        self._go_to(state)

    def _relight_check(self, state: Any) -> list[str]:
        """Raises if `state` can't be used, and otherwise returns the reasons why a resume from it isn't exact."""
        live = self._setup()
        stored = state.get("setup") if isinstance(state, Mapping) else None
        if not isinstance(stored, Mapping):
            raise StateMismatchError(
                "the stored state is that of another tool's loader, whose order can't be reproduced. "
                "Leave the loader out of this restore and call set_epoch() on it."
            )
        names = live if stored.get("kind") == live["kind"] else ["kind"]
        differences = [
            f"{name} was {stored.get(name)} and is now {live[name]}" for name in names if stored.get(name) != live[name]
        ]
        if differences:
            raise StateMismatchError(
                f"the loader can't find its place: {', '.join(differences)}. "
                "Build it as it was, or leave it out of this restore and call set_epoch() on it."
            )
        return self._notes(state)

    def __getattr__(self, name: str) -> Any:
        """`dataset`, `batch_size`, `num_workers` and the other attributes of the loader underneath."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("num_workers", "generator", "in_order"):
            raise ValueError(f"{name} can't be changed once the loader is built. Build another.")
        forwarded = not name.startswith("_") and not hasattr(type(self), name) and hasattr(self._loader, name)
        if forwarded:
            setattr(self._loader, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pass": None}

    def _current_pass(self) -> "Pass | None":
        return self._pass() if self._pass else None

    def _drop_batches(self) -> None:
        if (current := self._current_pass()) is not None:
            current.batches = None

    def _start_epoch(self, epoch: int) -> None:
        self._drop_batches()
        self._epoch, self._position = epoch, 0
        self._opened = self._begun = False
        self._rewind()

    @abstractmethod
    def _setup(self) -> dict[str, Any]:
        """The facts that must be the same for a stored place to mean anything, `kind` among them."""

    @abstractmethod
    def _place(self) -> dict[str, Any]:
        """What `_go_to` needs, as data that later batches won't change."""

    @abstractmethod
    def _go_to(self, state: Mapping[str, Any]) -> None:
        """Takes a stored place, reading and drawing nothing yet."""

    @abstractmethod
    def _rewind(self) -> None:
        """Forgets the place within the pass."""

    @abstractmethod
    def _open(self) -> Iterator[Any]:
        """The rest of the current pass."""

    def _abandon(self) -> None:  # noqa: B027
        """Called before `set_epoch` leaves a pass."""

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        return []


def _end_zip() -> None:
    """A loader was restored at its last batch, so a `zip` ends without asking the loaders after it for anything.

    Their passes had begun before the save, and the next `iter()` must abandon them as it did in the unbroken run.
    """
    for resumed in list(_RESUMED):
        if resumed.batches is not None and resumed._loader.position:
            resumed._loader._begun = True


class Pass:
    """The iterator of a loader. After a restore or `set_epoch` it goes on from the loader's new place."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._ended = False
        self.batches: Iterator[Any] | None = None

    def open(self) -> Iterator[Any]:
        if self.batches is None:
            self._loader._opened = True
            self.batches = self._loader._open()
        return self.batches

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loader = self._loader
        if self._ended:
            raise StopIteration
        if loader._current_pass() is not self:
            raise RuntimeError(
                "This iterator was abandoned by a later iter() of its loader, which has one place only. "
                "Use a second loader to go over the same data twice at once."
            )
        try:
            batch = next(self.open())
        except StopIteration:
            self._ended = True
            if not loader._begun and loader.position:
                _end_zip()
            loader._start_epoch(loader.epoch + 1)
            raise
        loader._begun = True
        loader._position += 1
        return batch
