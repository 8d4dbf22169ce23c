"""The file that timm's `resume_checkpoint` reads."""

import argparse
from typing import Any

from relight._base.tree import Node
from relight._foreign.component_names import dig
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import EPOCH, Conversion
from relight._foreign.export.optimizers import for_a_tool
from relight._foreign.export.publisher import Output
from relight._foreign.tools import lightning

_KEYS = {"optimizer": "optimizer", "scaler": "amp_scaler", "ema": "state_dict_ema"}
_RESERVED = {"state_dict", "version", "epoch", "arch", "args", "metric", lightning.VERSION_KEY, *_KEYS.values()}


def write(job: Conversion) -> Output:
    for role in ("model", "optimizer", "scaler"):
        job.cast(role)
    arch = _arch(job)
    stored: dict[str, Any] = {"state_dict": job.take_model()}
    job.require(epoch=(job.epoch, EPOCH), arch=(arch, "the name that timm.create_model takes"))
    assert job.epoch is not None
    stored |= {"epoch": job.epoch - 1, "arch": arch, "version": 2}  # version 2 names the epoch that has just run
    stored |= {key: for_a_tool(job.take(name)) for name, key in _KEYS.items() if name in job.parts}
    if (settings := job.settings()) is not None:
        stored["args"] = argparse.Namespace(**settings)
        job.parts.pop("args", None)
    metrics = job.source.metrics
    if "metric" in metrics:
        stored["metric"] = metrics["metric"]
    job.drop_restated("epoch", "arch")
    stored = job.take_rest(_RESERVED, (argparse.Namespace,)) | stored
    job.leave("epoch", *["config"] * (settings is not None), *["metrics"] * (set(metrics) <= {"metric"}))
    job.check_weights_only(stored, allowed=(argparse.Namespace,))
    return torch_file(stored)


def _arch(job: Conversion) -> str | None:
    """Where it is told no name, timm itself writes the class's."""
    model = job.parts.get("model")
    recorded = (job.parts.get("arch"), dig(job.source.config, "architecture"))  # the latter, on the Hugging Face Hub
    names = (job.options.arch, *recorded, model.name.lower() if isinstance(model, Node) else None)
    return next((name for name in names if isinstance(name, str)), None)
