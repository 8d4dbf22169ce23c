"""`relight.follow`: a run's checkpoints, one after another, for an evaluator in another process."""

import time
import warnings
from collections.abc import Iterator

from relight._api.checkpoint import Checkpoint, StorageOptions
from relight._base.errors import CheckpointWarning
from relight._native import commits, parts, schema
from relight._native.commits import Commit, Scan
from relight._native.holds import Claim, Hold
from relight._storage import Folder, Location, locate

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
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r}")
    run = locate(directory, storage_options)
    if commits.is_checkpoint(run):
        raise ValueError(f"{run} is one checkpoint, not a run. Name the folder that holds it.")
    return _follow(run, newest, timeout)


def _follow(run: Folder, newest: bool, timeout: float | None) -> Iterator[Checkpoint]:
    last: Commit | None = None
    passed = 0  # the sequence number of the last checkpoint that was yielded, or found to be going
    with Hold(run) as hold:
        if not newest:
            hold.set(Claim(0, 1 + _HELD_AHEAD))
        while found := _wait_for_later(run, passed, timeout):
            later = [commit for commit in found.current if commit.root.sequence > passed]
            commit = later[-1] if newest else later[0]
            passed = commit.root.sequence
            if hold.take(commit, ahead=0 if newest else _HELD_AHEAD):
                if last and not newest:
                    _warn_of_missed(last, commit, found)
                last = commit
                yield Checkpoint(commit)


def _wait_for_later(run: Folder, sequence: int, timeout: float | None) -> Scan | None:
    """A scan that has a checkpoint after `sequence`, or None if none comes in time."""
    began = time.monotonic()
    while True:
        looked = time.monotonic()
        found = parts.scan(run)
        found = found._replace(commits=parts.arrived(found.commits))
        if any(commit.root.sequence > sequence for commit in found.current):
            return found
        now = time.monotonic()
        left = float("inf") if timeout is None else began + timeout - now
        if left <= 0:
            return None
        # The longer it has waited, and the dearer a look is, the less often it looks.
        pause = max(min((now - began) / 10, _LONGEST_PAUSE), 5 * (now - looked), _SHORTEST_PAUSE)
        time.sleep(min(pause, left))


def _warn_of_missed(last: Commit, commit: Commit, found: Scan) -> None:
    between = range(last.root.sequence + 1, commit.root.sequence)
    set_aside = [each for each in found.commits if each.root.sequence in between and each not in found.current]
    missed = len(between) % schema.SEQUENCE_GAP - len(set_aside)
    if missed > 0:
        warnings.warn(
            f"Missed {missed} of the checkpoints between steps {last.root.step} and {commit.root.step}: they were "
            "pruned or replaced before their turn, or their saves failed. Evaluate faster, or pass newest=True.",
            CheckpointWarning,
            stacklevel=3,
        )
