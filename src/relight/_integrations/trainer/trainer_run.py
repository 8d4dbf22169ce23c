"""The `Checkpointer` of a Trainer, whose run is `output_dir`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from relight._api.checkpoint import commit_of
from relight._api.saver import SaveRequest
from relight._base.errors import CheckpointError, CheckpointNotFoundError
from relight._native.commits import Commit
from relight._run.checkpointer import Checkpointer
from relight._run.run_view import ANYWHERE

T = TypeVar("T")
PlainFiles = Callable[[Commit], Mapping[str, bytes]]

TRAINER_STATE = "trainer_state"


class TrainerRun(Checkpointer):
    """Saves into `checkpoint-N` with plain files, and sends the saves that it wants itself through Trainer.

    Args:
        ask_trainer: Has Trainer save, which ends in a call of `save_for_trainer`.
    """

    def __init__(
        self, directory: str, state: MutableMapping[str, Any], ask_trainer: Callable[[], None], **options: Any
    ) -> None:
        super().__init__(directory, state, **options)
        self._ask_trainer = ask_trainer
        self._plain_files: PlainFiles | None = None
        if self._probe:
            self._probe.watch(_WithoutLogs(state))

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def folder_of_check(self) -> str | None:
        """The folder that `relight check` has put in place of `output_dir`, if it is running the script."""
        return str(self._probe.directory) if self._probe else None

    def ask_first(self, purpose: str, answer: Callable[[], T]) -> T:
        """Collective. Gives every rank what `answer` returns or raises on rank 0."""
        with self._world.meet(purpose) as meeting:
            return meeting.ask_first(answer)

    def on_any_rank(self, is_true: bool) -> bool:
        """Collective. Whether some rank has passed True."""
        with self._world.meet("go on after a save") as meeting:
            return meeting.decide(is_true, any)

    def wait_for_mirror(self, step: int) -> None:
        """Collective. Returns once the mirror has `step`, or has failed to copy it, of which it warns by itself."""
        self.wait()
        with contextlib.suppress(CheckpointNotFoundError):
            self.record(step, {})  # This wakes the mirror, which after a resume would wait for the next commit.
        with contextlib.suppress(CheckpointError):
            self._run.drain()

    def standing(self) -> list[Commit]:
        """The run's checkpoints in any place, oldest first, without those that are set aside."""
        return list(map(commit_of, self._run.view(self._world.rank).standing(ANYWHERE, partial=False)))

    def save(self, step: int, **_: Any) -> None:
        """Called for a signal, and by `relight check`."""
        self._ask_trainer()

    def save_for_trainer(self, step: int, epoch: int, metrics: Mapping[str, float], plain_files: PlainFiles) -> None:
        self._plain_files = plain_files
        super().save(step, epoch=epoch, metrics=metrics)

    def _save(self, step: int, request: SaveRequest) -> None:
        label = dataclasses.replace(request.label, plain_files=self._plain_files)
        super()._save(step, dataclasses.replace(request, label=label))


class _WithoutLogs(Mapping[str, Any]):
    """The state as `relight check` compares it. Trainer's logs hold timings, which differ between any two runs."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state

    def __getitem__(self, name: str) -> Any:
        return self._state[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._state if name != TRAINER_STATE)

    def __len__(self) -> int:
        return sum(1 for _ in self)
