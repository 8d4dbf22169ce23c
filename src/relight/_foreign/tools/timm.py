"""Finds the components in what timm's `CheckpointSaver` writes, and in the train state of its `bits` branch."""

from typing import Any

from relight._foreign.component_names import renamed
from relight._foreign.source import Arrangement

_SAVER_NAMES = {"state_dict": "model", "optimizer": "optimizer", "state_dict_ema": "ema", "amp_scaler": "scaler"}
_BITS_NAMES = {"optimizer": "optimizer", "model_ema": "ema", "grad_scaler": "scaler"}


def arrange(stored: dict[Any, Any]) -> Arrangement | None:
    """Finds the components, or returns None if timm didn't write the checkpoint."""
    if {"model", "epoch", "step_count_global", "version"} <= stored.keys():
        return _arrange_bits(stored)
    if {"epoch", "arch", "state_dict"} <= stored.keys():
        return _arrange_saver(stored)
    return None


def _arrange_bits(stored: dict[Any, Any]) -> Arrangement:
    return Arrangement(
        "timm",
        renamed(stored, _BITS_NAMES),
        step=stored["step_count_global"],
        epoch=stored["epoch"],
        metrics=stored.get("metrics"),
        config=stored.get("hparams", stored.get("train_cfg")),
    )


def _arrange_saver(stored: dict[Any, Any]) -> Arrangement:
    version = stored.get("version")
    epoch = stored["epoch"]
    if type(version) is int and type(epoch) is int and version > 1:
        epoch += 1  # From version 2 on, timm stores the index of the epoch that has just run, and not the next one's.
    return Arrangement(
        "timm",
        renamed(stored, _SAVER_NAMES),
        epoch=epoch,
        metrics={"metric": stored.get("metric")},
        config=stored.get("args"),
    )
