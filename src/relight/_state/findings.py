"""Collects what a restore finds as it compares a checkpoint with the live state, and words it for the user."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from relight._base.errors import StateMismatchError
from relight._base.text import shorten
from relight._base.tree import Node, Opaque
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state.report import Restored

_WIDEST_PATH_COLUMN = 60
_MOST_NOTES = 10
_MOST_ALIKE = 3  # More notes than this that say the same of different paths become one.


class _Problem(NamedTuple):
    path: str
    description: str


class Findings:
    """Everything that one rank has to tell the user about one restore. It ends as an error or as a `Restored`.

    A finding has one of three weights. A problem means that a live value stays as it is, and fails a strict restore.
    An inexactness fails nothing, but the run won't go on bit for bit. A note is only information.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._problems: list[_Problem] = []
        self._missing: list[str] = []
        self._excused: set[str] = set()
        self._unexpected: list[str] = []
        self._first_ranks_buffers: list[str] = []
        self._notes: list[str] = []
        self._reasons: set[str] = set()  # The notes that make the restore inexact.
        self._is_refused = False
        self._advice: list[str] = []
        self._anything_fits = False

    # What planners and adapters report.

    def fits(self) -> None:
        """Records that some value fits. Even a restore that isn't strict fails if none does."""
        self._anything_fits = True

    def mismatch(self, path: str, problem: str) -> None:
        """Records the problem that keeps the live value at `path` from being restored."""
        self._problems.append(_Problem(path, problem))
        self._missing.append(path)

    def refuse(self, path: str, problem: str) -> None:
        """Records a problem that fails the restore even if it isn't strict."""
        self.mismatch(path, problem)
        self._is_refused = True

    def differs(self, path: str, stored: Any, live: str) -> None:
        """Records the problem that `stored` is another kind of thing than the one that `live` describes."""
        self.mismatch(path, difference(stored, live))

    def absent(self, path: str) -> None:
        """Records the problem that the checkpoint has nothing for a live value."""
        if path not in self._excused:
            self.mismatch(path, "not in the checkpoint")

    def excuse(self, paths: Iterable[str]) -> None:
        """Says, before planning, which live values need nothing from the checkpoint. They won't count as missing."""
        self._excused.update(paths)

    def per_rank(self, path: str) -> None:
        """Records the problem that each rank stored its own value, and the number of ranks has changed since."""
        ranks = self._source.world_size
        if self._source.lost_ranks:
            self.mismatch(path, f"differs between the {ranks} ranks that saved it, and some of their values are lost")
            self.advise("Bring back the node that has them, or leave that out of the state.")
            return
        self.mismatch(path, f"differs between the {ranks} ranks that saved it, and can't be split anew")
        self.advise(f"Resume on {ranks} ranks, or leave that out and read it with relight.load(path, rank=).")

    def unused(self, path: str) -> None:
        """Records a stored value that nothing here takes. It becomes a problem if no other rank takes it either."""
        self._unexpected.append(path)

    def unfilled(self, path: str, reason: str) -> None:
        """Records a live value that the checkpoint isn't meant to hold. It is missing, but that is no problem."""
        if path not in self._excused:
            self._missing.append(path)
            self.inexact(f"{path} {reason}")

    def first_ranks_buffer(self, path: str) -> None:
        """Records a buffer that differed between ranks and takes rank 0's value. All of them share one note."""
        self._first_ranks_buffers.append(path)

    def inexact(self, note: str) -> None:
        """Records why training won't go on exactly as it would have."""
        self._reasons.add(note)
        self._notes.append(note)

    def note(self, note: str) -> None:
        """Records something that the user should know, though the restore is still exact."""
        self._notes.append(note)

    def advise(self, advice: str) -> None:
        """Adds a sentence to the error, should there be one."""
        if advice not in self._advice:
            self._advice.append(advice)

    # How the restorer concludes.

    @property
    def missing(self) -> Sequence[str]:
        return self._missing

    @property
    def unexpected(self) -> Sequence[str]:
        return self._unexpected

    def why_inexact(self) -> str | None:
        """The notes in one line, or None if the restore is exact."""
        return shorten(self._short_notes(), 3) if self._reasons else None

    def note_first_ranks_buffers(self) -> None:
        """Writes the one note about all the buffers that were passed to `first_ranks_buffer`."""
        if self._first_ranks_buffers:
            self.inexact(f"buffers that differed between ranks are rank 0's: {shorten(self._first_ranks_buffers)}")

    def narrow_unexpected(self, taken_by_no_rank: list[str]) -> None:
        """Replaces the stored paths that this rank doesn't take with those that no rank takes."""
        self._unexpected = taken_by_no_rank

    def raise_unless_acceptable(self, strict: bool) -> None:
        """Raises a `StateMismatchError` that lists every problem, unless the restore may go on in spite of them."""
        if not self._problems and not self._unexpected:
            return
        if self._is_refused:
            raise self._error("Leave it out of the state to restore the rest.")
        if strict:
            raise self._error("Pass strict=False to load what fits, or rename= if a module has moved.")
        if not self._anything_fits:
            raise self._error("Nothing at all fits. Check the path, or pass rename= if names have changed.")

    def accept_problems(self) -> None:
        """Turns each problem into a note, for a restore that goes on in spite of them."""
        for problem in self._problems:
            self.inexact(f"{problem.path}: {problem.description}")
        if self._unexpected:
            self.inexact(f"not in the live state: {shorten(self._unexpected)}")

    def report(self) -> Restored:
        return Restored(
            step=self._source.step or 0,
            epoch=self._source.epoch or 0,
            path=self._source.path,
            missing=list(dict.fromkeys(self._missing)),
            unexpected=self._unexpected,
            exact=not self._reasons,
            notes=self._short_notes(),
        )

    def _short_notes(self) -> list[str]:
        """The notes without repetition, in a few lines however many values they are about."""
        alike: dict[str, list[str]] = {}
        for note in dict.fromkeys(self._notes):
            alike.setdefault(_split(note)[1], []).append(note)
        notes = []
        reasons = []
        for words, group in alike.items():
            lines = group
            if len(group) > _MOST_ALIKE:
                lines = [shorten([_split(note)[0] for note in group], _MOST_ALIKE) + words]
            notes += lines
            if not self._reasons.isdisjoint(group):
                reasons += lines
        if len(notes) <= _MOST_NOTES:
            return notes
        shown = list(dict.fromkeys(reasons + notes))[: _MOST_NOTES - 1]  # Why it is inexact matters most.
        return [*shown, f"and {len(notes) - len(shown)} more notes"]

    def _error(self, last_line: str) -> StateMismatchError:
        problems = self._problems + [_Problem(path, "not in the live state") for path in self._unexpected]
        width = min(max(len(problem.path) for problem in problems), _WIDEST_PATH_COLUMN)
        lines = [f"{self._source.path} does not fit the live state. Nothing was changed."]
        lines += [f"  {problem.path:{width}}  {problem.description}" for problem in problems]
        lines += self._advice
        lines.append(last_line)
        return StateMismatchError("\n".join(lines))


def _split(note: str) -> tuple[str, str]:
    """The path with which a note begins, and what it says of it."""
    path, _, _ = note.partition(" ")
    path = path.removesuffix(":")
    return path, note.removeprefix(path)


def difference(stored: Any, live: str) -> str:
    """Words a difference in kind, as in "stored a list, live a module"."""
    return f"stored {summary(stored)}, live {live}"


def summary(value: Any) -> str:
    """A few words for the kind of a stored or live value, such as "a float32 tensor"."""
    if isinstance(value, StoredTensor | torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor"
    if isinstance(value, Node):
        if value.kind in ("sparse", "quantized", "nested"):
            return f"a {value.name} tensor"
        return value.name
    if isinstance(value, Opaque):
        return f"a pickled {value.name}"
    if value is None:
        return "None"
    return f"a {type(value).__name__}"
