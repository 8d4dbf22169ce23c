"""The components for the parts of a Trainer that have no `state_dict`. Their class names are stored in checkpoints."""

import collections
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
from transformers.trainer_callback import ExportableState


@dataclasses.dataclass
class LoopProgress:
    """How far Trainer's loop has come. Trainer works this out from the step, which fails for a stream.

    Attributes:
        epoch: The epoch that the last update was in.
        batches: How many batches that epoch has had.
        is_epoch_over: Whether `on_epoch_end` has been called for it.
        accumulation: The batches to an update.
        was_stopped: Whether an evaluation has ended the training, as early stopping does.
        has_gradients: Whether a stream has ended in the middle of an update, which some versions of Trainer put off.
        loss: The sum of the losses since the last log entry.
        last_logged: The step of that entry.
    """

    accumulation: int
    epoch: int = 0
    batches: int = 0
    is_epoch_over: bool = False
    was_stopped: bool = False
    has_gradients: bool = False
    loss: torch.Tensor = dataclasses.field(default_factory=lambda: torch.zeros(()))
    last_logged: int = 0


class TrainerStateText:
    """`trainer.state`, as the JSON of `trainer_state.json`. As text, a long history of logs is quick to save.

    Attributes:
        restored: What a restore has read. Trainer has to make its state from that.
    """

    def __init__(self, trainer: Any) -> None:
        self.restored: dict[str, Any] = {}
        self._trainer = trainer

    def state_dict(self) -> dict[str, str]:
        state = self._trainer.state
        exported = collections.defaultdict(list)
        for callback in [*self._trainer.callback_handler.callbacks, self._trainer.control]:
            if isinstance(callback, ExportableState):
                exported[type(callback).__name__].append(callback.state())
        fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        fields["stateful_callbacks"] = {name: each[0] if len(each) == 1 else each for name, each in exported.items()}
        return {"json": json.dumps(fields)}

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        self.restored = json.loads(state["json"])


class CallbackStates:
    """The state of each callback that is an `ExportableState`, or that has `state_dict` and `load_state_dict`.

    A callback may make its state in `on_train_begin`, which comes after the restore. So what is restored is held until
    `hand_over`, and no callback is asked for its state before then.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._held: Mapping[str, Any] | None = {}

    def state_dict(self) -> dict[str, Any]:
        if self._held is not None:
            return dict(self._held)
        return {name: _callback_state(callback) for name, callback in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._held = state

    def exported(self) -> str:
        """The states that are `ExportableState`s, in a form that can be compared."""
        return json.dumps([each.state() for each in self._stateful().values() if isinstance(each, ExportableState)])

    def has_other_settings(self) -> bool:
        """Whether a callback was built with other arguments than the one whose state is held."""
        stored = self._held or {}
        return any(
            stored.get(name, {}).get("exported", {}).get("args") != callback.state().get("args")
            for name, callback in self._stateful().items()
            if isinstance(callback, ExportableState)
        )

    def hand_over(self) -> None:
        """Gives the callbacks what has been restored, in place, and from now on saves their live state."""
        stored, self._held = self._held or {}, None
        for name, callback in self._stateful().items():
            state = stored.get(name, {})
            for attribute, value in state.get("exported", {}).get("attributes", {}).items():
                setattr(callback, attribute, value)
            if "state_dict" in state and _has_state_dict(callback):
                callback.load_state_dict(state["state_dict"])

    def _relight_check(self, state: Mapping[str, Any]) -> list[str]:
        """The reasons why a resume from `state` isn't exact."""
        live = self._stateful()
        reasons = [f"the callback {name} is new, and starts afresh" for name in live if name not in state]
        return reasons + [f"the callback {name} is gone" for name in state if name not in live]

    def _stateful(self) -> dict[str, Any]:
        """The callbacks with state, by class and turn. A subclass of Trainer may offer its state in that way too."""
        counts: collections.Counter[str] = collections.Counter()
        found = {}
        for callback in [*self._trainer.callback_handler.callbacks, self._trainer]:
            if isinstance(callback, ExportableState) or _has_state_dict(callback):
                name = type(callback).__name__
                found[f"{name}_{counts[name]}" if counts[name] else name] = callback
                counts[name] += 1
        return found


def _has_state_dict(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def _callback_state(callback: Any) -> dict[str, Any]:
    state = {}
    if isinstance(callback, ExportableState):
        state["exported"] = callback.state()
    if _has_state_dict(callback):
        state["state_dict"] = callback.state_dict()
    return state
