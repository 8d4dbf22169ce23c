"""The file that `Trainer.fit(ckpt_path=...)` reads."""

from typing import Any

from relight._base.tree import Opaque
from relight._foreign.component_names import dig
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import EPOCH, STEP, Conversion
from relight._foreign.export.optimizers import for_a_tool
from relight._foreign.export.publisher import Output
from relight._foreign.tools import lightning

_VERSION = "2.0.0"  # the layout that is written. A later number would make older releases warn
_RESERVED = {
    lightning.VERSION_KEY, "state_dict", "optimizer_states", "lr_schedulers", "epoch", "global_step", "loops",
    "callbacks", "hyper_parameters", "hparams_name", "hparams_type", "MixedPrecision",
}  # fmt: skip


def write(job: Conversion) -> Output:
    stored: dict[str, Any] = {lightning.VERSION_KEY: _VERSION, "state_dict": job.take_model()}
    job.require(step=(job.step, STEP), epoch=(job.epoch, EPOCH))
    assert job.step is not None and job.epoch is not None
    stored["optimizer_states"] = [for_a_tool(state) for state in job.take_series("optimizer")]
    stored["lr_schedulers"] = [for_a_tool(state) for state in job.take_series("scheduler")]
    job.cast("scaler")
    if "scaler" in job.parts:
        stored["MixedPrecision"] = job.take("scaler")
    if isinstance(job.parts.get("hparams_type"), Opaque):  # OmegaConf's class, whose contents are a dict by now
        job.note("Stored as a dict, without their class", ["hyper_parameters"])
        del job.parts["hparams_type"]
    has_loops = dig(job.parts.get("loops"), "fit_loop") is not None
    if has_loops:
        stored |= {name: job.take(name) for name in ("loops", "callbacks") if name in job.parts}
    if not (has_loops and (job.step, job.epoch) == (job.source.step, job.source.epoch)):
        stored["loops"] = _loops(job.step, job.epoch)
        job.drop_restated("epoch", "global_step")
    if not job.is_returning:
        job.drop_restated("step", "epoch")
    if (settings := job.settings()) is not None:
        stored["hyper_parameters"] = settings
    stored |= {"epoch": job.epoch, "global_step": job.step} | job.take_rest(_RESERVED, allowed=())
    job.leave("step", "epoch", *["config"] * ("hyper_parameters" in stored))
    job.check_weights_only(stored)
    return torch_file(stored)


def _loops(step: int, epoch: int) -> dict[str, Any]:
    """The Trainer takes its counters from here alone. These are those of a run at the start of an epoch."""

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
