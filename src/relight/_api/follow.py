"""`relight.follow`: a run's checkpoints, one after another, for an evaluator in another process."""

import numbers
import time
import warnings
from collections.abc import Iterator, Sequence

from relight._api.checkpoint import Checkpoint, StorageOptions, warn_of_unreadable
from relight._base.errors import CheckpointWarning
from relight._native import commits, parts, schema
from relight._native.commits import Commit, Scan
from relight._native.holds import Claim, Hold
from relight._storage import SNAPSHOTS, Folder, Location, locate

_HELD_AHEAD = 10
_SHORTEST_PAUSE = 0.05  # seconds
_LONGEST_PAUSE = 5.0


def follow(
    directory: Location, *, newest: bool = False, timeout: float | None = None, storage_options: StorageOptions = None
) -> Iterator[Checkpoint]:
    """Yields each checkpoint of a run in the order of commits, from those that are already there on.

    While the follower lives, the run's writer prunes neither the checkpoint in its hand nor the ten after it. It warns
    if it falls further behind and misses some. A follower that can't write to `directory` holds nothing. It may start
    before the run does, and it is never collective.

    Args:
        directory: The run's folder or URL, or its mirror.
        newest: Whether to skip ahead to the newest checkpoint each time. Only the one in hand is then held.
        timeout: After how many seconds without a new checkpoint to end. With None, it waits for ever.
        storage_options: Credentials and other settings for a bucket.

    Example:
        with relight.Checkpointer("runs/followed", {"model": model}) as checkpointer:
            checkpointer.save(100)

        for checkpoint in relight.follow("runs/followed", timeout=0):
            relight.restore({"model": model}, checkpoint)
            checkpoint.record({"accuracy": 0.9})
    """
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r}")
    run = locate(directory, storage_options)
    entry = run.own_entry()
    if (entry and not entry.is_folder) or commits.is_checkpoint(run):
        raise ValueError(f"{run} is one checkpoint, not a run. Name the folder that holds it.")
    return _checkpoints_of(run, newest, timeout)


def _checkpoints_of(run: Folder, newest: bool, timeout: float | None) -> Iterator[Checkpoint]:
    position = _Position()
    with Hold(run) as hold:
        tally = None
        if not newest:
            hold.set(Claim(0, 1 + _HELD_AHEAD))
            tally = _Tally(run, hold)
        while found := _wait_for_later(run, position, timeout):
            later = position.later_in(found)
            if tally:
                tally.take_in(found, later)
            commit = position.move_past(later if newest else later[:1])
            if hold.take(commit, ahead=0 if newest else _HELD_AHEAD):
                if tally:
                    tally.warn_of_missed_before(commit)
                yield Checkpoint(commit)


class _Position:
    """Which checkpoints of a run have had their turn."""

    def __init__(self) -> None:
        self._sequence = 0
        self._starts: set[str] = set()

    def later_in(self, found: Scan) -> list[Commit]:
        """Returns the checkpoints that have yet to have their turn.

        If a user deletes the newest checkpoints, the next start uses their numbers again. So a checkpoint of a start
        that is new to the follower counts, whatever its number.
        """
        return [
            commit
            for commit in found.current
            if commit.root.sequence > self._sequence or commit.root.start not in self._starts
        ]

    def move_past(self, passed: Sequence[Commit]) -> Commit:
        """Notes that these have had their turn, and returns the last of them."""
        for commit in passed:
            self._starts.update([commit.root.start, *commit.root.ancestors])
        self._sequence = passed[-1].root.sequence
        return passed[-1]


class _Tally:
    """Counts the checkpoints that a follower misses. Those that were pruned before it began are not among them.

    A gap in the sequence numbers shows those that came and went between two scans. But snapshots in memory take
    numbers too, so in a run that has those, a gap counts only where the follower's hold didn't reach.
    """

    def __init__(self, run: Folder, hold: Hold) -> None:
        self._run = run
        self._hold = hold
        self._in_hand: Commit | None = None
        self._has_snapshots = False
        found = _scan_arrived(run)
        warn_of_unreadable(found)
        self._due = {commit.root.sequence for commit in found.current}  # the numbers of those that are to be yielded
        self._highest = max(self._due, default=0)

    def take_in(self, found: Scan, later: Sequence[Commit]) -> None:
        """Notes the checkpoints that have come since the last scan. Call it before the hold moves on."""
        # This is remembered, because a clean end of the run deletes the file.
        self._has_snapshots = self._has_snapshots or self._run.stat(SNAPSHOTS) is not None
        after_snapshots: Sequence[Commit] = ()  # Only snapshots can have had the numbers just before these.
        if self._has_snapshots and self._has_held(found):
            # After the last scan, the hold was one further back for a moment.
            after_snapshots = later[: _HELD_AHEAD - 1]
        for commit in later:
            sequence = commit.root.sequence
            if sequence > self._highest:
                gap = 0 if commit in after_snapshots else _numbers_used_between(self._highest, sequence)
                self._due.update(range(sequence - gap, sequence + 1))
                self._highest = sequence
        self._highest = later[-1].root.sequence  # It falls if numbers are used again.
        self._due -= {commit.root.sequence for commit in found.commits if commit.root.attempt in found.set_aside}

    def warn_of_missed_before(self, commit: Commit) -> None:
        last, self._in_hand = self._in_hand, commit
        missed = sum(sequence < commit.root.sequence for sequence in self._due)
        self._due = {sequence for sequence in self._due if sequence > commit.root.sequence}
        if last and missed:
            warnings.warn(
                f"Missed {missed} of the checkpoints between steps {last.root.step} and {commit.root.step}: they were "
                "pruned or replaced before their turn, unless they were failed saves or snapshots in memory. Evaluate "
                "faster, or pass newest=True.",
                CheckpointWarning,
                stacklevel=3,
            )

    def _has_held(self, found: Scan) -> bool:
        """Whether the writer has kept to the hold, which lapses while a follower on another host is suspended."""
        attempts = {commit.root.attempt for commit in found.commits}
        return self._hold.is_written and (self._in_hand is None or self._in_hand.root.attempt in attempts)


def _numbers_used_between(earlier: int, later: int) -> int:
    """How many sequence numbers went to saves, and weren't merely skipped by a writer that took over the run."""
    count = (later - earlier - 1) % schema.SEQUENCE_GAP
    # A successor skips from the newest checkpoint that it saw, and the superseded writer may have published one more.
    return count if count < schema.SEQUENCE_GAP // 2 else 0


def _wait_for_later(run: Folder, position: _Position, timeout: float | None) -> Scan | None:
    """A scan that has a checkpoint after `position`, or None if none comes in time."""
    began = time.monotonic()
    while True:
        looked = time.monotonic()
        found = _scan_arrived(run)
        if position.later_in(found):
            return found
        now = time.monotonic()
        left = float("inf") if timeout is None else began + timeout - now
        if left <= 0:
            return None
        # The longer it has waited, and the dearer a look is, the less often it looks.
        pause = max(min((now - began) / 10, _LONGEST_PAUSE), 5 * (now - looked), _SHORTEST_PAUSE)
        time.sleep(min(pause, left))


def _scan_arrived(run: Folder) -> Scan:
    found = parts.scan(run)
    return found._replace(commits=parts.arrived(found.commits))
