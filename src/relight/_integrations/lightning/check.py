"""The side of `relight check` for a script that fits an attached trainer."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from relight import _check
from relight._check.probe import Probe, probe_for
from relight._integrations.lightning import keys, latest
from relight._integrations.lightning.overrides import is_a
from relight._integrations.lightning.store import Store, live_state
from relight._state.report import Restored


def check_for(trainer: Any, store: Store, has_path: bool) -> "Check | None":
    """Returns None unless `relight check` is running the script. `has_path` says whether it gave a `ckpt_path`."""
    return Check(trainer, store, has_path) if _check.VARIABLE in os.environ else None


class Check:
    """Keeps one fit away from the script's real folders, and shows its state to a probe after each update."""

    def __init__(self, trainer: Any, store: Store, has_path: bool) -> None:
        self._trainer = trainer
        self._has_path = has_path
        home = latest.homes_of(trainer, store)[0]
        self._probe: Probe = probe_for(home.location, _LiveState(trainer), store.world(trainer.strategy))
        self._directory = os.path.realpath(self._probe.directory)
        for number, saver in enumerate(latest.savers_of(trainer)):
            saver.dirpath = os.path.join(self._directory, str(number))
            saver.setup(trainer, trainer.lightning_module, "fit")
        store.divert(self._directory, self._probe.mirror)
        self._stop_path = os.path.join(self._directory, "stop.ckpt")

    def last_checkpoints(self) -> list[str]:
        """What "last" means here: the checkpoint of the stop, which the script's own schedule may not have had."""
        return [self._stop_path] if os.path.exists(self._stop_path) else []

    def begin(self, restored: Restored) -> None:
        """Called once the state is ready for the first step."""
        if self._has_path:
            self._probe.resumed(restored)

    def end_batch(self) -> None:
        trainer = self._trainer
        self._probe.reached(trainer.global_step, lambda: trainer.save_checkpoint(self._stop_path))


class _LiveState(Mapping[str, Any]):
    """The trainer's components, found afresh each time, since Lightning makes some of them after the probe."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def __getitem__(self, name: str) -> Any:
        return self._components()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._components())

    def __len__(self) -> int:
        return len(self._components())

    def _components(self) -> dict[str, Any]:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        # The states of these hold paths and times, which differ harmlessly.
        callbacks = [each for each in trainer.callbacks if not is_a(each, "Checkpoint", "Timer", "ProgressBar")]
        components = live_state(trainer.strategy) | keys.numbered_all("scheduler", schedulers)
        components["callbacks"] = {callback.state_key: callback for callback in callbacks}
        if trainer.datamodule is not None:
            components["datamodule"] = trainer.datamodule
        return components
