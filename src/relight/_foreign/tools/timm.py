"""timm's `CheckpointSaver`, and the train state of its `bits` branch."""

from typing import Any

from relight._foreign.component_names import renamed
from relight._foreign.source import Arrangement


def layout(stored: dict[Any, Any]) -> Arrangement | None:
    version, epoch = stored.get("version"), stored.get("epoch")
    if {"model", "epoch", "step_count_global", "version"} <= stored.keys():
        parts = renamed(stored, {"optimizer": "optimizer", "model_ema": "ema", "grad_scaler": "scaler"})
        config = stored.get("hparams", stored.get("train_cfg"))
        return Arrangement("timm", parts, stored["step_count_global"], epoch, stored.get("metrics"), config)
    if not {"epoch", "arch", "state_dict"} <= stored.keys():
        return None
    if type(version) is int and type(epoch) is int and version > 1:
        epoch += 1  # from version 2 on, it is the epoch that has just run
    ours = {"state_dict": "model", "optimizer": "optimizer", "state_dict_ema": "ema", "amp_scaler": "scaler"}
    metrics = {"metric": stored.get("metric")}
    return Arrangement("timm", renamed(stored, ours), epoch=epoch, metrics=metrics, config=stored.get("args"))
