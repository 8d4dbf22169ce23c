"""The iterator of a loader, and what the iterators in one `zip` tell each other."""

import weakref
from collections.abc import Iterator
from typing import Any, Protocol, Self

# The iterators that are still held.
_ALIVE: "weakref.WeakSet[Pass]" = weakref.WeakSet()


class PassOwner(Protocol):
    """What a `Pass` asks of its loader. `Loader` describes these."""

    @property
    def position(self) -> int: ...
    def _current_pass(self) -> "Pass | None": ...
    def _open_pass(self) -> Iterator[Any]: ...
    def _count_batch(self) -> None: ...
    def _end_pass(self) -> None: ...
    def _count_as_begun(self) -> None: ...
    def _note_end_of_zip(self, ended: bool) -> None: ...


class Pass:
    """The iterator of a loader. After a restore or `set_epoch` it goes on from the loader's new place.

    It owns the underlying iterator of batches, so workers that aren't persistent end when it is dropped.

    Attributes:
        ended: Whether it has given its last batch.
    """

    def __init__(self, loader: PassOwner, batches: Iterator[Any] | None) -> None:
        """`batches` are those that follow the loader's place, if they have been opened already."""
        self.ended = False
        self._loader = loader
        self._batches = batches
        self._was_asked = False
        # Whether it was opened in the middle of a pass, as after a restore, and has given no batch since.
        self._is_resuming = batches is not None
        # `zip` makes all its iterators before it asks any for a batch, which is how they know each other.
        self._zipped_with: weakref.WeakSet[Pass] = weakref.WeakSet()
        for other in list(_ALIVE):
            other._meet(self)
        _ALIVE.add(self)

    def open(self) -> Iterator[Any]:
        """Returns the underlying batches, which it first opens at the loader's place if need be."""
        if self._batches is None:
            self._is_resuming = self._loader.position > 0
            self._batches = self._loader._open_pass()
        return self._batches

    def drop_batches(self) -> None:
        """Lets go of the underlying batches. The next `next()` opens them again."""
        self._batches = None

    def end(self) -> None:
        """Makes it give no more batches, because its loader has been moved past the end of its epoch."""
        self.ended = True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.ended:
            raise StopIteration
        if not self._is_current():
            raise RuntimeError(
                "This iterator was abandoned by a later iter() of its loader, which has one place only. "
                "Use a second loader to go over the same data twice at once."
            )
        self._was_asked = True
        try:
            batch = next(self.open())
        except StopIteration:
            self.ended = True
            self._end_zip()
            self._loader._end_pass()
            raise
        self._is_resuming = False
        self._loader._count_batch()
        return batch

    def _is_current(self) -> bool:
        return self._loader._current_pass() is self

    def _meet(self, new: "Pass") -> None:
        """Takes note of an iterator that is being made while this one is held."""
        if not self._is_current():
            return
        # A `zip` that ends drops its iterators, so one that lives to see another pass begin is used by hand.
        self._loader._note_end_of_zip(False)
        if not self._was_asked:
            self._zipped_with.add(new)
            new._zipped_with.add(self)

    def _end_zip(self) -> None:
        """Tells the other loaders of a `zip` that this iterator has ended it.

        One that was restored at its last batch ends the `zip` before the loaders after it are asked for anything.
        Their passes had begun before the save, so the next `iter()` must abandon them, as it did in the unbroken run.
        """
        if self._is_resuming:
            for other in list(_ALIVE):
                if other._is_resuming and other._batches is not None and other._is_current():
                    other._loader._count_as_begun()
        for other in list(self._zipped_with):
            if other._is_current():
                other._loader._note_end_of_zip(True)
