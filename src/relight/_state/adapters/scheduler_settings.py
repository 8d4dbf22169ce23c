"""Tells a scheduler's settings from its progress. Its state dict is all of its attributes, so it has both."""

import functools
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from relight._state import held_values
from relight._state.adapters.hyperparameters import are_different, readable
from relight._torch import optimizers

# What torch's own schedulers change as they step. The rest of their attributes are settings, or derived from those.
_PROGRESS = {
    *("last_epoch", "_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial"),
    *("best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"),
}
_NOT_SETTINGS = _PROGRESS | {"_schedulers", "optimizer", "verbose", "_scale_fn_custom"}
# The lists that have an item for each group.
_PER_GROUP = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "base_momentums", "max_momentums")


class Part(NamedTuple):
    """A scheduler, or one that is nested in it as in `SequentialLR`, with its stored state."""

    path: str
    scheduler: Any
    stored: dict[Any, Any]


class Change(NamedTuple):
    """A setting that the user has changed since the checkpoint was saved."""

    path: str
    stored: Any
    live: Any
    holder: dict[Any, Any]  # The stored dict that has it.
    name: str

    def __str__(self) -> str:
        return f"{self.path}: stored {reprlib.repr(readable(self.stored))}, live {reprlib.repr(self.live)}"


def parts(scheduler: Any, stored: Any, path: str) -> Iterator[Part]:
    """Yields a scheduler and those inside it, for as far as the stored state has the same structure."""
    if not isinstance(stored, dict):
        return
    yield Part(path, scheduler, stored)
    nested = stored.get("_schedulers")
    if isinstance(nested, list):
        for position, (inner, state) in enumerate(zip(optimizers.inner_schedulers(scheduler), nested, strict=False)):
            yield from parts(inner, state, f"{path}/_schedulers/{position}")


def nested_classes(scheduler: Any) -> list[str]:
    names = []
    for inner in optimizers.inner_schedulers(scheduler):
        names += [type(inner).__qualname__, *nested_classes(inner)]
    return names


def changes(part: Part) -> list[Change]:
    """The settings of one scheduler that differ, with those of the callable objects that it was given."""
    scheduler = part.scheduler
    live = vars(scheduler)
    arguments = held_values.constructor_arguments(type(scheduler)) | set(_PER_GROUP)
    found = []
    for name, stored in part.stored.items():
        if name not in live or name in _NOT_SETTINGS or name == "lr_lambdas":
            continue
        if _is_torchs_own(type(scheduler)) or _is_named(name, arguments) or name == "_schedule_phases":
            found += _change(f"{part.path}/{name}", stored, live[name], part.stored, name)
    functions = zip(live.get("lr_lambdas", ()), part.stored.get("lr_lambdas") or (), strict=False)
    for position, (function, stored) in enumerate(functions):
        if isinstance(stored, dict) and not held_values.is_code(function):
            for name in held_values.constructor_arguments(type(function)) & stored.keys() & vars(function).keys():
                path = f"{part.path}/lr_lambdas/{position}/{name}"
                found += _change(path, stored[name], vars(function)[name], stored, name)
    return found


def bound_arguments(scheduler: Any) -> dict[str, Any]:
    """The numbers that are bound into a scheduler's `functools.partial` functions, where transformers has its settings.

    A function stays the live one, so these can't be restored. They are recorded to tell whether it is the same.
    """
    found = {}
    for position, function in enumerate(getattr(scheduler, "lr_lambdas", ())):
        if isinstance(function, functools.partial):
            for name, value in (*enumerate(function.args), *function.keywords.items()):
                if type(value) in (int, float):
                    found[f"lr_lambdas/{position}/{name}"] = value
    for position, inner in enumerate(optimizers.inner_schedulers(scheduler)):
        found |= {f"_schedulers/{position}/{path}": value for path, value in bound_arguments(inner).items()}
    return found


def cover_live_groups(part: Part) -> None:
    """Lengthens the stored lists that have an item for each group, if the live optimizer has more groups."""
    for name in _PER_GROUP:
        stored = part.stored.get(name)
        live = getattr(part.scheduler, name, None)
        if isinstance(stored, list) and isinstance(live, list):
            part.stored[name] = stored + held_values.without_code(live[len(stored) :])


def _change(path: str, stored: Any, live: Any, holder: dict[Any, Any], name: str) -> list[Change]:
    live = held_values.without_code(live)
    if name in _PER_GROUP and isinstance(stored, list) and isinstance(live, list):
        # A group that only one side has is no change of a setting.
        differs = are_different(stored[: len(live)], live[: len(stored)])
        live = live + stored[len(live) :]
    else:
        differs = not held_values.is_code(stored) and are_different(held_values.without_code(stored), live)
    return [Change(path, stored, live, holder, name)] if differs else []


def _is_named(attribute: Any, arguments: set[str]) -> bool:
    return str(attribute).lstrip("_") in arguments


def _is_torchs_own(cls: type) -> bool:
    return cls.__module__.startswith("torch.")
