"""Lightning's `Trainer.save_checkpoint`."""

from typing import Any

from relight._foreign.component_names import dig, numbered, renamed
from relight._foreign.source import Arrangement

VERSION_KEY = "pytorch-lightning_version"
LISTS = {"optimizer_states": "optimizer", "lr_schedulers": "scheduler"}
_SCALERS = ("MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "native_amp_scaling_state")


def layout(stored: dict[Any, Any]) -> Arrangement | None:
    if VERSION_KEY not in stored:
        return None
    lists = {key: stored[key] for key in LISTS if isinstance(stored.get(key), list)}
    ours = {"state_dict": "model"} | {key: "scaler" for key in _SCALERS if key in stored}
    parts = renamed({key: value for key, value in stored.items() if key not in lists}, ours)
    for key, states in lists.items():
        parts |= {numbered(LISTS[key], index): state for index, state in enumerate(states)}
    config = stored.get("hyper_parameters")
    return Arrangement("lightning", parts, stored.get("global_step"), _epoch(stored), config=config)


def sharded_layout(stored: dict[Any, Any]) -> Arrangement | None:
    """Its FSDP and model-parallel strategies give DCP the model and each optimizer under keys of their own."""
    if VERSION_KEY not in stored:
        return None
    stored, optimizers = dict(stored), list[Any]()
    while (key := f"optimizer_{len(optimizers)}") in stored:
        optimizers.append(stored.pop(key))
    return layout({**stored, "optimizer_states": optimizers})


def _epoch(stored: dict[Any, Any]) -> Any:
    """The top-level `epoch` is the same on both sides of an epoch's end, so the Trainer goes by its loops."""
    loop = dig(stored, "loops", "fit_loop")
    started, processed = (dig(loop, "epoch_progress", "current", key) for key in ("started", "processed"))
    if type(started) is not int or type(processed) is not int:
        return stored.get("epoch")
    return processed + (processed < started and dig(loop, "epoch_loop.batch_progress", "is_last_batch") is True)
