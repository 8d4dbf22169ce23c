"""Follows the evaluation loaders that Trainer keeps from one evaluation to the next, for their persistent workers."""

import contextlib
from collections.abc import Mapping
from typing import Any

from relight._base.errors import StateMismatchError
from relight._data.loader import Loader
from relight._integrations.trainer.sharded_loader import with_place


class EvaluationLoaders:
    """The component with their places, by Trainer's names for them. Its class name is stored in checkpoints.

    The pass that starts such workers draws a seed from the training loop's generator, and later passes don't. Trainer
    makes each loader when it first needs it, so a restored place is held until then.
    """

    def __init__(self) -> None:
        self._followers: dict[str, tuple[Any, Loader]] = {}
        self._held: dict[str, Any] = {}

    def follow(self, name: str, loader: Any) -> Loader:
        """Returns what to iterate in place of `loader`."""
        if name not in self._followers or self._followers[name][0] is not loader:
            self._followers[name] = (loader, with_place(loader))
            self._hand_over()
        return self._followers[name][1]

    def state_dict(self) -> dict[str, Any]:
        return self._held | {name: follower.state_dict() for name, (_, follower) in self._followers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._held = dict(state)
        self._hand_over()

    def _hand_over(self) -> None:
        for name, (_, follower) in self._followers.items():
            if name in self._held:
                with contextlib.suppress(StateMismatchError):  # The script now evaluates in another way.
                    follower.load_state_dict(self._held.pop(name))
