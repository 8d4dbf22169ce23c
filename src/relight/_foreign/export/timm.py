"""Writes the file that timm's `resume_checkpoint` reads."""

import argparse
from typing import Any

from relight._base.tree import Node
from relight._foreign.component_names import dig
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import EPOCH, Conversion, Required
from relight._foreign.export.optimizers import for_a_tool
from relight._foreign.export.publisher import Output
from relight._foreign.tools import lightning

_KEYS = {"optimizer": "optimizer", "scaler": "amp_scaler", "ema": "state_dict_ema"}  # timm's, by our names
_RESERVED = {"state_dict", "version", "epoch", "arch", "args", "metric", lightning.VERSION_KEY, *_KEYS.values()}


def write(conversion: Conversion) -> Output:
    for role in ("model", "optimizer", "scaler"):
        conversion.assign_role(role)
    arch = _arch(conversion)
    stored: dict[str, Any] = {"state_dict": conversion.take_model()}
    conversion.require(
        epoch=Required(conversion.epoch, EPOCH),
        arch=Required(arch, "the name that timm.create_model takes"),
    )
    assert conversion.epoch is not None
    stored |= {"epoch": conversion.epoch - 1, "arch": arch, "version": 2}  # Version 2 names the epoch that just ran.
    for name, key in _KEYS.items():
        if name in conversion.parts:
            stored[key] = for_a_tool(conversion.take(name))

    held = ["epoch"]
    settings = conversion.settings()
    if settings is not None:
        stored["args"] = argparse.Namespace(**settings)
        conversion.parts.pop("args", None)
        held.append("config")
    metrics = conversion.source.metrics
    if "metric" in metrics:
        stored["metric"] = metrics["metric"]
    if set(metrics) <= {"metric"}:
        held.append("metrics")

    conversion.drop_restated("epoch", "arch")
    stored = conversion.take_rest(_RESERVED, allowed=(argparse.Namespace,)) | stored
    conversion.report_left_out(held)
    conversion.check_weights_only(stored, allowed=(argparse.Namespace,))
    return torch_file(stored)


def _arch(conversion: Conversion) -> str | None:
    """Finds the name of the architecture in the options or the source, or else falls back on the model's class."""
    in_hub_config = dig(conversion.source.config, "architecture")
    for name in (conversion.options.arch, conversion.parts.get("arch"), in_hub_config):
        if isinstance(name, str):
            return name
    model = conversion.parts.get("model")
    if isinstance(model, Node):
        return model.name.lower()  # as timm itself does when it is told no name
    return None
