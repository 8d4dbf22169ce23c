"""What every loader of ours shares: the epoch, the position, and the rules by which they move."""

import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from relight._data import setups
from relight._data.breaks import BreakRecord
from relight._data.passes import Pass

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
        self._breaks = BreakRecord()
        # The batches that `skip` opened outside a loop, for the next loop to go on with.
        self._held: Iterator[Any] | None = None
        # How many batches `skip` has left to be passed over when the pass opens.
        self._owed = 0
        # The length that the dataset must have when the pass opens, if a restore was yet to refill it.
        self._awaited_length: int | None = None

    @property
    def epoch(self) -> int:
        """The 0-based number of the current pass.

        It goes up when a pass ends, or when `iter()` abandons a pass that has given a batch.
        """
        return self._epoch

    @property
    def position(self) -> int:
        """The number of batches handed to the loop in the current pass, or skipped. Prefetched ones don't count."""
        return self._position + self._owed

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
            self._breaks.warn_if_resumed_wrongly(self._position)
            self._abandon()
            self._start_epoch(operator.index(epoch))

    def skip(self, n: int) -> None:
        """Passes over the next `n` batches. The batches after them are what they would have been.

        It goes on into the next epoch if need be, and a running `for` loop then ends as it does after any epoch. A
        `relight.DataLoader` over a map-style dataset reads none of the batches, and any other loader reads them all.
        On several ranks, call it on each.

        Args:
            n: The number of batches.

        Raises:
            ValueError: `n` is negative, or the loader has no batches at all.

        Example:
            loader = relight.DataLoader(dataset, batch_size=4, shuffle=True)
            loader.skip(len(loader) + 1)
            assert (loader.epoch, loader.position) == (1, 1)
        """
        remaining = operator.index(n)
        if remaining < 0:
            raise ValueError(f"skip() can't go back, got {n}. Restore an earlier checkpoint for that.")
        if remaining == 0:
            return
        if self._current_pass() is None:
            self._leave_last_pass()
        remaining += self._owed
        self._owed = 0
        last_pass_was_empty = False
        while not self._awaits_epoch():
            remaining -= self._pass_over(remaining)
            if remaining == 0:
                return
            # One empty pass proves nothing: a stream may go on from a `break` that came at its last batch.
            if self._position == 0 and last_pass_was_empty:
                raise ValueError("skip() found no batch in a whole epoch of this loader.")
            last_pass_was_empty = self._position == 0
            self._skip_to_epoch(self._epoch + 1)
        self._owed = remaining

    def __iter__(self) -> Iterator[Any]:
        """Starts a pass. The first one after a restore starts at the restored place.

        A loader has one place, so an earlier iterator that hasn't ended raises `RuntimeError` from now on.
        """
        self._leave_last_pass()
        held = self._held
        self._drop_batches()
        current = Pass(self, held)
        self._pass = weakref.ref(current)
        current.open()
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
        state = {"setup": self._setup(), "epoch": self._epoch, "position": self._position}
        is_over = self._pass_is_over()
        if is_over:
            # The next `iter()` would do this too. What is stored is then the start of the coming pass.
            self._abandon()
            self._rewind()
            ended = {"epoch": self._epoch, "position": self._position}
            state.update(epoch=self._epoch_after_break(), position=0, ended=ended)
        if self._owed:
            state.update(owed=self._owed, setup=setups.with_batches_to_skip(self._setup()))
        breaks = self._breaks.state_dict(self._position, left=self._pass_was_left() and not is_over)
        return {**state, **breaks, **self._place()}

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
        self._take_place(state, refilled=False)

    def _relight_check(self, state: Any, *, refilled: bool = False) -> list[str]:
        """Raises if `state` can't be used, and otherwise returns the reasons why a resume from it isn't exact.

        A restore calls it before it changes anything. `refilled` says that the same restore will refill the dataset.
        """
        notes = setups.require_fit(state, self._setup(), any_length=refilled)
        self._check_generators(state)
        return notes + self._notes(state)

    def _take_place(self, state: Mapping[str, Any], *, refilled: bool) -> None:
        """Moves to a stored place that has been checked."""
        self._start_epoch(state["epoch"])
        self._position = state["position"]
        self._go_to(state)
        self._owed = state.get("owed", 0)
        self._breaks.load_state_dict(state)
        if refilled and self._position > 0:
            self._awaited_length = state["setup"][setups.LENGTH]
        if "ended" in state:
            self._epoch = state["ended"]["epoch"]
            self._position = state["ended"]["position"]
            self._begun = True
            self._end_running_pass()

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
        return {**self.__dict__, "_pass": None, "_held": None, "_breaks": BreakRecord()}

    def _start_epoch(self, epoch: int) -> None:
        self._drop_batches()
        self._epoch = epoch
        self._position = 0
        self._opened = False
        self._begun = False
        self._owed = 0
        self._awaited_length = None
        self._breaks.start_epoch()
        self._rewind()

    def _leave_last_pass(self) -> None:
        """Moves on from the last iterator, which the script is done with."""
        if self._begun:
            # The last loop was left early, which ends its epoch.
            self._breaks.abandon(self._position)
            self._abandon()
            self._start_epoch(self._epoch_after_break())
        elif self._opened and self._position == 0:
            # The last iterator gave no batch, so its epoch starts afresh.
            self._abandon()
            self._start_epoch(self._epoch)

    def _close_pass(self) -> None:
        """Does now what the next `iter()` would, for a caller who knows that the current pass is done with."""
        if self._opened:
            self._abandon()
            self._start_epoch(self._epoch_after_break() if self._begun else self._epoch)

    def _pass_was_left(self) -> bool:
        return self._begun and self._current_pass() is None

    def _pass_is_over(self) -> bool:
        return self._pass_was_left() and self._breaks.ends_epoch(self._position)

    def _epoch_to_resume_in(self) -> int:
        return self._epoch_after_break() if self._pass_is_over() else self.epoch

    def _awaits_epoch(self) -> bool:
        """Whether the pass hasn't begun, and its order and length depend on an epoch that the script may yet set."""
        return self._script_sets_epoch() and not self._opened and self._position == 0

    def _skip_to_epoch(self, epoch: int) -> None:
        # A running loop ends, so that a script which counts the epochs itself stays in step.
        self._end_running_pass()
        self._start_epoch(epoch)

    def _end_running_pass(self) -> None:
        current = self._current_pass()
        if current is not None:
            current.end()

    def _require_refilled_dataset(self) -> None:
        if self._awaited_length is not None:
            setups.require_length(self._awaited_length, self._setup())
            self._awaited_length = None

    def _discard(self, batches: Iterator[Any], count: int) -> int:
        """Reads up to `count` batches and throws them away. Returns how many there were."""
        start = self._position
        for _ in islice(batches, count):
            self._position += 1
        return self._position - start

    def _drop_batches(self) -> None:
        """Has the running iterator, if there is one, let go of the batches that follow the old place."""
        self._held = None
        current = self._current_pass()
        if current is not None:
            current.drop_batches()

    # A `Pass` reports to its loader through these.

    def _current_pass(self) -> Pass | None:
        """Returns the iterator that may still ask for batches, if the script holds one."""
        current = None if self._pass is None else self._pass()
        if current is None or current.ended:
            return None
        return current

    def _open_pass(self) -> Iterator[Any]:
        self._require_refilled_dataset()
        self._opened = True
        batches = self._open()
        owed, self._owed = self._owed, 0
        self._owed = owed - self._discard(batches, owed)
        return iter(()) if self._owed else batches

    def _count_batch(self) -> None:
        self._begun = True
        self._position += 1
        self._breaks.zip_has_ended = False

    def _end_pass(self) -> None:
        owed = self._owed
        self._start_epoch(self.epoch + 1)
        self._owed = owed

    def _note_end_of_zip(self, ended: bool) -> None:
        self._breaks.zip_has_ended = ended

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
        """Does whatever must happen before a pass is left short of its end."""

    def _epoch_after_break(self) -> int:
        """Returns the epoch of the pass that follows an abandoned one."""
        return self._epoch + 1

    def _script_sets_epoch(self) -> bool:
        """Whether it is up to the script to tell the sampler or the dataset each new epoch."""
        return False

    def _pass_over(self, count: int) -> int:
        """Moves on by up to `count` batches within the current pass. Returns how many there were."""
        current = self._current_pass()
        if current is not None:
            return self._discard(current.open(), count)
        if self._held is None:
            self._held = self._open_pass()
        return self._discard(self._held, count)

    @abstractmethod
    def _check_generators(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError` if a generator's state in a stored place, whose setup fits, isn't valid."""

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        """Returns the reasons why a resume from `state`, whose setup fits, isn't exact."""
        return []
