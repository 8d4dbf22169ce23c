"""Trainer calls `on_epoch_begin` again when it resumes in the middle of an epoch. This keeps it from counting twice."""

import copy
from typing import Any

from relight._state import read_back
from relight._torch.optimizers import copy_settings
from relight._torch.sharding import local_part


class BeforeRepeat:
    """Notes how the restored trainer stands just before that call.

    Args:
        callbacks: Those that are about to be called.
    """

    def __init__(self, trainer: Any, callbacks: list[Any]) -> None:
        self._trainer = trainer
        self._settings = [copy_settings(group) for group in trainer.optimizer.param_groups]
        self._scheduler = None
        self._digests = None
        if any(map(_may_change_training, callbacks)):
            self._scheduler = copy.deepcopy(trainer.lr_scheduler.state_dict())
            self._digests = self._digests_of_weights()

    def put_back_settings(self) -> None:
        """Undoes what the callbacks have done to the optimizer's settings and to the scheduler."""
        if self._scheduler is None:
            return
        self._trainer.lr_scheduler.load_state_dict(self._scheduler)
        for group, settings in zip(self._trainer.optimizer.param_groups, self._settings, strict=False):
            group.update(settings)

    def have_weights_changed(self) -> bool:
        return self._digests is not None and self._digests != self._digests_of_weights()

    def _digests_of_weights(self) -> read_back.Digests:
        model = self._trainer.model
        tensors = [*model.named_parameters(), *model.named_buffers()]
        return read_back.digests_of({name: local_part(tensor) for name, tensor in tensors})


def _may_change_training(callback: Any) -> bool:
    """Whether it has an `on_epoch_begin` that doesn't come from transformers."""
    module = getattr(callback.on_epoch_begin, "__module__", None) or ""
    return not module.startswith("transformers.")
