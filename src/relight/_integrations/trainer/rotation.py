"""`save_total_limit`, over stock Trainer's checkpoints and ours alike."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from relight._api.checkpoint import Checkpoint, commit_of
from relight._base.errors import CheckpointNotFoundError
from relight._foreign.tools.trainer import STATE
from relight._integrations.trainer import stock_folders
from relight._native import commits, schema
from relight._native.commits import Commit


def surplus(steps: Sequence[int], best: int | None, limit: int | None) -> list[int]:
    """Which of `steps`, oldest first, are over the limit. The newest and the best count towards it, and always stay."""
    if limit is None or limit <= 0:
        return []
    others = [step for step in steps[:-1] if step != best]
    return others[: max(len(steps) - limit, 0)]


def best_named_by(commit: Commit) -> int | None:
    """The step of the checkpoint that was the best when this one was saved, according to its plain files."""
    with contextlib.suppress(CheckpointNotFoundError, ValueError, KeyError, TypeError):
        state = json.loads(commit.folder.read(STATE, schema.MAX_INDEX_SIZE))
        return schema.step_of(Path(state["best_model_checkpoint"]).name)
    return None


class Rotation:
    """Knows which steps have a checkpoint, and lets older ones go once a newer one is durable.

    The training thread calls `take_in`, `plan` and `sweep` while no save is under way. The save thread calls
    `committed`, and any thread may call `keeps`, which reads only sets that are replaced in one assignment.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._steps: list[int] = []
        self._over_the_limit: set[int] = set()
        self._unwanted: frozenset[int] = frozenset()
        self._once_best: frozenset[int | None] = frozenset()

    def __contains__(self, step: object) -> bool:
        return step in self._steps

    def take_in(self, whole: Iterable[int], unfinished: Iterable[int], best: int | None) -> None:
        """Takes the steps that the run has as it starts. What a kill cut short takes no checkpoint's place."""
        self._steps = sorted(set(whole))
        self._once_best = frozenset({best})
        if self._limit is not None and self._limit > 0:
            self._over_the_limit = set(unfinished).difference(self._steps)

    def plan(self, step: int, best: int | None) -> None:
        """Notes that `step` is about to be saved, and decides what its commit lets go."""
        steps = [*(other for other in self._steps if other != step), step]
        self._once_best |= {best}
        self._over_the_limit.update(surplus(steps, best, self._limit))
        self._over_the_limit.discard(step)
        self._steps = [other for other in steps if other not in self._over_the_limit]

    def committed(self) -> None:
        self._unwanted = frozenset(self._over_the_limit)

    def keeps(self, checkpoint: Checkpoint) -> bool:
        """The policy for the `Checkpointer`, which deletes our own files."""
        if checkpoint.step not in self._unwanted:
            return True
        if checkpoint.step not in self._once_best:
            return False
        # A mirror that is behind still needs the checkpoint that its own newest takes for the best.
        in_same_place = commits.scan(commit_of(checkpoint).folder.parent()).current
        return bool(in_same_place) and best_named_by(in_same_place[-1]) == checkpoint.step

    def sweep(self, output_dir: Path) -> None:
        """Deletes the unwanted folders of stock Trainer's, and what callbacks had added to those of ours."""
        for step, folder in stock_folders.steps_in(output_dir).items():
            if step in self._unwanted:
                with contextlib.suppress(OSError):  # The next sweep tries again.
                    stock_folders.delete(folder)
