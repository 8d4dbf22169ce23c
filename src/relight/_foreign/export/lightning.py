"""Writes the file that Lightning's `Trainer.fit(ckpt_path=...)` reads."""

from typing import Any

from relight._base.tree import Opaque
from relight._foreign.component_names import dig
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import EPOCH, STEP, Conversion, Required
from relight._foreign.export.optimizers import for_a_tool
from relight._foreign.export.publisher import Output
from relight._foreign.tools import lightning

_VERSION = "2.0.0"  # the layout that is written. A later number would make older releases warn
_RESERVED = {
    lightning.VERSION_KEY, "state_dict", "optimizer_states", "lr_schedulers", "epoch", "global_step", "loops",
    "callbacks", "hyper_parameters", "hparams_name", "hparams_type", "MixedPrecision",
}  # fmt: skip


def write(conversion: Conversion) -> Output:
    stored: dict[str, Any] = {lightning.VERSION_KEY: _VERSION, "state_dict": conversion.take_model()}
    conversion.require(step=Required(conversion.step, STEP), epoch=Required(conversion.epoch, EPOCH))
    stored["optimizer_states"] = [for_a_tool(state) for state in conversion.take_series("optimizer")]
    stored["lr_schedulers"] = [for_a_tool(state) for state in conversion.take_series("scheduler")]
    conversion.assign_role("scaler")
    if "scaler" in conversion.parts:
        stored["MixedPrecision"] = conversion.take("scaler")
    if isinstance(conversion.parts.get("hparams_type"), Opaque):  # OmegaConf's class, whose contents are a dict by now
        conversion.note("Stored as a dict, without their class", ["hyper_parameters"])
        del conversion.parts["hparams_type"]
    stored |= _loops_and_callbacks(conversion)
    if not conversion.is_returning:
        conversion.drop_restated("step", "epoch")
    held = ["step", "epoch"]
    settings = conversion.settings()
    if settings is not None:
        stored["hyper_parameters"] = settings
    stored |= {"epoch": conversion.epoch, "global_step": conversion.step}
    stored |= conversion.take_rest(_RESERVED, allowed=())
    if "hyper_parameters" in stored:
        held.append("config")
    conversion.report_left_out(held)
    conversion.check_weights_only(stored)
    return torch_file(stored)


def _loops_and_callbacks(conversion: Conversion) -> dict[str, Any]:
    """Takes the Trainer's loops and callbacks. It makes new loops if there are none, or the counters were changed."""
    state: dict[str, Any] = {}
    has_loops = dig(conversion.parts.get("loops"), "fit_loop") is not None
    if has_loops:
        state = {name: conversion.take(name) for name in ("loops", "callbacks") if name in conversion.parts}
    has_same_counters = conversion.step == conversion.source.step and conversion.epoch == conversion.source.epoch
    if not (has_loops and has_same_counters):
        assert conversion.step is not None and conversion.epoch is not None
        state["loops"] = _loops(conversion.step, conversion.epoch)
        conversion.drop_restated("epoch", "global_step")
    return state


def _loops(step: int, epoch: int) -> dict[str, Any]:
    """Returns the loops' state for a run at the start of an epoch. The Trainer takes its counters from here alone."""

    def progress(total: int, current: int, *stages: str) -> dict[str, Any]:
        stages = ("ready", "completed", *stages)
        return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}

    updates = {"step": progress(step, 0), "zero_grad": progress(step, 0, "started")}
    fit = {
        "state_dict": {},
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": updates},
        "epoch_loop.manual_optimization.optim_step_progress": progress(step, 0),
        "epoch_progress": progress(epoch, epoch, "started", "processed"),
    }
    return {"fit_loop": fit, "validate_loop": {}, "test_loop": {}, "predict_loop": {}}
