"""Joins live settings with a stored schedule, for `hyperparameters="live"`.

A group's learning rate is a setting only until a scheduler has stepped. From then on it is also progress, and has to
be worked out from both sides. That needs the optimizer and its schedulers together, so it happens after all are loaded.
"""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from relight._state.findings import Findings
from relight._state.thunks import Action, Thunk
from relight._torch import optimizers

Group = dict[str, Any]  # An entry of `param_groups`.

# The settings that schedulers leave in a group.
GROUP_SETTINGS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")


class Schedule(NamedTuple):
    """A live scheduler whose state is in the checkpoint."""

    scheduler: Any
    stored_position: Any  # Its stored `last_epoch`.
    has_changed: bool  # Whether the user has given it other settings.
    load: Action  # Loads its stored progress, and keeps its live settings.


class StoredGroup(NamedTuple):
    """The stored settings for a live group, which are not going to be loaded as they are."""

    path: str
    optimizer: torch.optim.Optimizer
    number: int
    stored: Thunk
    has_changed: bool  # Whether any of its `GROUP_SETTINGS` has.
    rate_ratio: float | None  # The live first learning rate over the stored one, if both are known.

    @property
    def live(self) -> Group:
        """It is looked up each time, because some optimizers replace their groups when they load."""
        return self.optimizer.param_groups[self.number]


class Schedules:
    """Collects the schedulers and the groups of one restore, by optimizer, and then sets the learning rates."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._schedules: dict[int, list[Schedule]] = {}
        self._groups: dict[int, list[StoredGroup]] = {}
        self._unscheduled: dict[int, list[Action]] = {}

    def add_schedule(self, schedule: Schedule) -> None:
        optimizer = optimizers.unwrap(schedule.scheduler.optimizer)
        self._schedules.setdefault(self._key(optimizer), []).append(schedule)

    def add_group(self, group: StoredGroup, if_unscheduled: Action) -> None:
        """Records a group. `if_unscheduled` is called if no scheduler of its optimizer turns out to be restored."""
        self._groups.setdefault(self._key(group.optimizer), []).append(group)
        self._unscheduled.setdefault(self._key(group.optimizer), []).append(if_unscheduled)

    def settle(self) -> None:
        for key, actions in self._unscheduled.items():
            if key not in self._schedules:
                for action in actions:
                    action()
        for key, schedules in self._schedules.items():
            groups = self._groups.get(key, [])
            has_changed = any(each.has_changed for each in schedules) or any(each.has_changed for each in groups)
            if has_changed and len(schedules) == 1 and _can_replay(schedules[0]):
                _replay(schedules[0])
                continue
            for schedule in schedules:
                schedule.load()
            for group in groups:
                self._carry_rate_over(group, schedules)
            if has_changed or any(group.rate_ratio != 1 for group in groups):
                for schedule in schedules:
                    optimizers.refresh_last_rates(schedule.scheduler)

    def _carry_rate_over(self, group: StoredGroup, schedules: list[Schedule]) -> None:
        """Gives a group its stored rate, scaled by as much as the user has changed the first one."""
        stored = group.stored()
        live = group.live
        if "lr" not in stored:
            return
        ratio = group.rate_ratio
        if ratio is None and stored.get("initial_lr") and "initial_lr" in live:
            ratio = float(live["initial_lr"]) / float(stored["initial_lr"])
        if ratio is None:
            ratio = self._guess_ratio(group, float(stored["lr"]), schedules)
        elif ratio != 1 and not group.has_changed:
            self._findings.inexact(f"{group.path}/lr: the live value is kept, and reduced as far as the stored one was")
        if ratio is not None:
            optimizers.set_setting(live, "lr", stored["lr"] if ratio == 1 else stored["lr"] * ratio)
        if "max_momentum" in live and "max_momentum" in stored:
            if "betas" in live:
                live["betas"] = (stored["betas"][0], *live["betas"][1:])
            else:
                live["momentum"] = stored["momentum"]

    def _guess_ratio(self, group: StoredGroup, stored_rate: float, schedules: list[Schedule]) -> float | None:
        """Decides for a scheduler that keeps no first rate, such as ReduceLROnPlateau. None keeps the live rate."""
        live_rate = float(group.live["lr"])
        if stored_rate == live_rate:
            return 1
        difference = f"{group.path}/lr: stored {stored_rate}, live {live_rate}"
        if any(_could_have_reached(each.scheduler, live_rate, stored_rate) for each in schedules):
            self._findings.note(
                f"{difference}; the stored value is used, as the scheduler's own reduction of the live one. "
                "To change it, set the group's lr after the restore"
            )
            return 1
        self._findings.inexact(f"{difference}; the live value is kept")
        return None

    def _key(self, optimizer: Any) -> int:
        """An optimizer and one that it wraps share their groups, and a scheduler may have been given either."""
        return id(optimizer.param_groups[0])


def _could_have_reached(scheduler: Any, first: float, rate: float) -> bool:
    factor = getattr(scheduler, "factor", None)
    if rate in getattr(scheduler, "min_lrs", ()):
        return True
    if not (isinstance(factor, float) and 0 < factor < 1 and first > 0 and rate > 0):
        return False
    reductions = math.log(rate / first, factor)
    return reductions > 0 and math.isclose(reductions, round(reductions), abs_tol=1e-6)


def _can_replay(schedule: Schedule) -> bool:
    """Whether the live scheduler gets to the stored point by stepping, with nothing but its own settings to go by."""
    scheduler = schedule.scheduler
    position = getattr(scheduler, "last_epoch", None)
    if not isinstance(position, int) or not isinstance(schedule.stored_position, int):
        return False
    group_count = len(scheduler.optimizer.param_groups)
    knows_every_group = len(getattr(scheduler, "_last_lr", ())) == group_count
    return position <= schedule.stored_position and knows_every_group and _needs_no_argument(scheduler.step)


def _needs_no_argument(step: Callable[..., Any]) -> bool:
    return inspect.signature(step).parameters.keys() <= {"epoch"}


def _replay(schedule: Schedule) -> None:
    """Steps the live scheduler to the stored point, as if the run had always had the live settings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # torch warns that the optimizer hasn't stepped.
        for _ in range(schedule.stored_position - schedule.scheduler.last_epoch):
            schedule.scheduler.step()
