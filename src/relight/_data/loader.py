"""What every loader of ours shares: the epoch, the position, and the rules by which they move."""

import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self

from relight._base.errors import StateMismatchError

# The iterators that started in the middle of a pass and are still held.
_RESUMED_PASSES: "weakref.WeakSet[Pass]" = weakref.WeakSet()

# The order and the stored place depend on these, so they are fixed when the loader is built.
_FIXED_ATTRIBUTES = ("num_workers", "generator", "in_order")


class Loader(ABC):
    """A re-iterable source of batches whose place can be saved.

    It owns the epoch and the position. A subclass makes the batches and keeps the rest of the place, through the
    methods at the end of this class. Public attributes that it lacks are those of the loader underneath.

    It is not a subclass of torch's loader on purpose: Accelerate and Lightning rebuild those from their attributes,
    which would drop the place, and they leave any other iterable alone.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._epoch = 0
        self._position = 0
        # Whether `_open` has been called for the current pass.
        self._opened = False
        # Whether this process has handed over a batch of the current pass. A restored position doesn't count.
        self._begun = False
        # The reference is weak, so that leaving a loop drops its iterator and thereby stops its workers.
        self._pass: weakref.ref[Pass] | None = None

    @property
    def epoch(self) -> int:
        """The 0-based number of the current pass.

        It goes up when a pass ends, or when `iter()` abandons a pass that has given a batch.
        """
        return self._epoch

    @property
    def position(self) -> int:
        """The number of batches handed to the loop in the current pass. Prefetched batches don't count."""
        return self._position

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of another epoch.

        For the current epoch it does nothing, so a loop that calls it before each pass keeps a restored place.

        Args:
            epoch: The 0-based number of the epoch.

        Raises:
            ValueError: `epoch` is negative.

        Example:
            loader = relight.DataLoader(dataset, batch_size=4, shuffle=True)
            for epoch in range(loader.epoch, 2):
                loader.set_epoch(epoch)
                for batch in loader:
                    train_on(batch)
        """
        if operator.index(epoch) < 0:
            raise ValueError(f"An epoch can't be negative, got {epoch}.")
        if epoch != self._epoch:
            self._abandon()
            self._start_epoch(operator.index(epoch))

    def __iter__(self) -> Iterator[Any]:
        """Starts a pass. The first one after a restore starts at the restored place.

        A loader has one place, so an earlier iterator that hasn't ended raises `RuntimeError` from now on.
        """
        if self._begun:
            # The last loop was left early, which ends its epoch.
            self._start_epoch(self._epoch + 1)
        elif self._opened and self._position == 0:
            # The last iterator gave no batch, so its epoch starts afresh.
            self._start_epoch(self._epoch)
        self._drop_batches()
        current = Pass(self)
        self._pass = weakref.ref(current)
        current.open()
        if self._position > 0:
            _RESUMED_PASSES.add(current)
        return current

    def state_dict(self) -> dict[str, Any]:
        """Returns the loader's place. relight calls this for a loader that is in the state.

        Returns:
            A dict that later batches don't change. It holds `epoch`, `position`, and more that only
            `load_state_dict` should read.

        Example:
            loader = relight.DataLoader(dataset, batch_size=4, shuffle=True)
            train_on(next(iter(loader)))
            assert loader.state_dict()["position"] == 1
        """
        return {"setup": self._setup(), "epoch": self._epoch, "position": self._position, **self._place()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves to a stored place, from which the next batch will come. It reads no data yet.

        Args:
            state: What `state_dict` returned, for this loader or one that was built in the same way.

        Raises:
            StateMismatchError: `state` is from another tool's loader, or from one that was built so differently
                that its place means nothing here.

        Example:
            loader = relight.DataLoader(dataset, batch_size=4, shuffle=True)
            train_on(next(iter(loader)))
            again = relight.DataLoader(dataset, batch_size=4, shuffle=True)
            again.load_state_dict(loader.state_dict())
            assert len(list(again)) == len(loader) - 1
        """
        self._relight_check(state)
        self._start_epoch(state["epoch"])
        self._position = state["position"]
        self._go_to(state)

    def _relight_check(self, state: object) -> list[str]:
        """Raises if `state` can't be used, and otherwise returns the reasons why a resume from it isn't exact.

        A restore looks this method up by name, and calls it before it changes anything.
        """
        live = self._setup()
        if not isinstance(state, Mapping) or not isinstance(state.get("setup"), Mapping):
            raise StateMismatchError(
                "the stored state is that of another tool's loader, whose order can't be reproduced. "
                "Leave the loader out of this restore and call set_epoch() on it."
            )
        differences = _differences(state["setup"], live)
        if differences:
            raise StateMismatchError(
                f"the loader can't find its place: {', '.join(differences)}. "
                "Build it as it was, or leave it out of this restore and call set_epoch() on it."
            )
        return self._notes(state)

    def __getattr__(self, name: str) -> Any:
        """Gives `dataset`, `batch_size`, `num_workers` and the other public attributes of the loader underneath."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_ATTRIBUTES:
            raise ValueError(f"{name} can't be changed once the loader is built. Build another.")
        is_ours = name.startswith("_") or hasattr(type(self), name)
        if not is_ours and hasattr(self._loader, name):
            setattr(self._loader, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A weak reference can't be pickled, and a copy has no running iterator anyway.
        return {**self.__dict__, "_pass": None}

    def _start_epoch(self, epoch: int) -> None:
        self._drop_batches()
        self._epoch = epoch
        self._position = 0
        self._opened = False
        self._begun = False
        self._rewind()

    def _drop_batches(self) -> None:
        """Has the running iterator, if there is one, let go of the batches that follow the old place."""
        current = self._current_pass()
        if current is not None:
            current.drop_batches()

    # A `Pass` reports to its loader through these.

    def _current_pass(self) -> "Pass | None":
        if self._pass is None:
            return None
        return self._pass()

    def _open_pass(self) -> Iterator[Any]:
        self._opened = True
        return self._open()

    def _count_batch(self) -> None:
        self._begun = True
        self._position += 1

    def _end_pass(self) -> None:
        was_restored_at_the_end = not self._begun and self.position > 0
        if was_restored_at_the_end:
            _end_zip()
        self._start_epoch(self.epoch + 1)

    def _count_as_begun(self) -> None:
        """Has the next `iter()` abandon a restored pass, as if this process had taken its batches."""
        if self.position > 0:
            self._begun = True

    # A subclass supplies these.

    @abstractmethod
    def _setup(self) -> dict[str, Any]:
        """Returns the facts that must be the same for a stored place to mean anything, `kind` among them.

        Both the names and the values are stored in checkpoints, and shown to the user when they differ.
        """

    @abstractmethod
    def _place(self) -> dict[str, Any]:
        """Returns what `_go_to` needs, as data that later batches won't change."""

    @abstractmethod
    def _go_to(self, state: Mapping[str, Any]) -> None:
        """Takes on a stored place, without reading data or drawing random numbers yet."""

    @abstractmethod
    def _rewind(self) -> None:
        """Forgets the place within the pass."""

    @abstractmethod
    def _open(self) -> Iterator[Any]:
        """Returns the batches that are left in the current pass."""

    def _abandon(self) -> None:  # noqa: B027
        """Does whatever must happen before `set_epoch` leaves a pass."""

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        """Returns the reasons why a resume from `state`, whose setup fits, isn't exact."""
        return []


class Pass:
    """The iterator of a loader. After a restore or `set_epoch` it goes on from the loader's new place.

    It owns the underlying iterator of batches, so workers that aren't persistent end when it is dropped.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._ended = False
        self._batches: Iterator[Any] | None = None

    def open(self) -> Iterator[Any]:
        """Returns the underlying batches, which it first opens at the loader's place if need be."""
        if self._batches is None:
            self._batches = self._loader._open_pass()
        return self._batches

    def drop_batches(self) -> None:
        """Lets go of the underlying batches. The next `next()` opens them again."""
        self._batches = None

    def count_as_begun(self) -> None:
        """Has the loader treat this pass as one that has given a batch, unless it has moved on from it."""
        if self._batches is not None:
            self._loader._count_as_begun()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        if self._loader._current_pass() is not self:
            raise RuntimeError(
                "This iterator was abandoned by a later iter() of its loader, which has one place only. "
                "Use a second loader to go over the same data twice at once."
            )
        try:
            batch = next(self.open())
        except StopIteration:
            self._ended = True
            self._loader._end_pass()
            raise
        self._loader._count_batch()
        return batch


def _differences(stored: Mapping[str, Any], live: Mapping[str, Any]) -> list[str]:
    """Describes each fact in which two setups differ."""
    names = list(live)
    if stored.get("kind") != live["kind"]:
        # Each kind of loader has facts of its own, so the others can't be compared.
        names = ["kind"]
    return [
        f"{name} was {stored.get(name)} and is now {live[name]}" for name in names if stored.get(name) != live[name]
    ]


def _end_zip() -> None:
    """Brings the other loaders of a `zip` into line with one that was restored at its last batch.

    That loader ends the `zip` before the loaders after it are asked for anything. Their passes had begun before the
    save, so the next `iter()` must abandon them, as it did in the unbroken run.
    """
    for resumed in list(_RESUMED_PASSES):
        resumed.count_as_begun()
