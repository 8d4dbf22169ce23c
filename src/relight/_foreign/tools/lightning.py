"""Finds the components in what Lightning's `Trainer.save_checkpoint` writes."""

from typing import Any

from relight._foreign.component_names import dig, numbered, renamed
from relight._foreign.source import Arrangement

VERSION_KEY = "pytorch-lightning_version"
# The keys that hold a list of states, with the name that relight numbers to make a component of each.
LISTS = {"optimizer_states": "optimizer", "lr_schedulers": "scheduler"}
# The keys that Lightning's versions have kept the gradient scaler under.
_SCALER_KEYS = ("MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "native_amp_scaling_state")


def arrange(stored: dict[Any, Any]) -> Arrangement | None:
    """Finds the components in a Trainer's checkpoint, or returns None if Lightning didn't write it."""
    if VERSION_KEY not in stored:
        return None
    lists = {key: stored[key] for key in LISTS if isinstance(stored.get(key), list)}
    rest = {key: value for key, value in stored.items() if key not in lists}
    names = {"state_dict": "model"} | {key: "scaler" for key in _SCALER_KEYS if key in stored}
    components = renamed(rest, names)
    for key, states in lists.items():
        for index, state in enumerate(states):
            components[numbered(LISTS[key], index)] = state
    return Arrangement(
        "lightning",
        components,
        step=stored.get("global_step"),
        epoch=_finished_epochs(stored),
        config=stored.get("hyper_parameters"),
    )


def arrange_sharded(stored: dict[Any, Any]) -> Arrangement | None:
    """Finds the components in a DCP folder of the FSDP or model-parallel strategy, or returns None for another's.

    Those strategies keep each optimizer under a key of its own, in place of the usual list.
    """
    if VERSION_KEY not in stored:
        return None
    rest = dict(stored)
    optimizers: list[Any] = []
    while f"optimizer_{len(optimizers)}" in rest:
        optimizers.append(rest.pop(f"optimizer_{len(optimizers)}"))
    return arrange({**rest, "optimizer_states": optimizers})


def _finished_epochs(stored: dict[Any, Any]) -> Any:
    """Counts the epochs by the fit loop's progress, as the Trainer does when it resumes.

    The top-level `epoch` is only a fallback, because it is the same just before and just after an epoch's end.
    """
    loop = dig(stored, "loops", "fit_loop")
    started = dig(loop, "epoch_progress", "current", "started")
    processed = dig(loop, "epoch_progress", "current", "processed")
    if type(started) is not int or type(processed) is not int:
        return stored.get("epoch")
    is_inside_epoch = processed < started
    if is_inside_epoch and dig(loop, "epoch_loop.batch_progress", "is_last_batch") is True:
        return processed + 1
    return processed
