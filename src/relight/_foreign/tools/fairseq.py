"""`fairseq-train`."""

from typing import Any

from relight._foreign.component_names import dig, renamed
from relight._foreign.source import Arrangement

_OURS = {"last_optimizer_state": "optimizer", "criterion": "criterion", "extra_state": "extra"}


def layout(stored: dict[Any, Any]) -> Arrangement | None:
    if not {"model", "optimizer_history", "extra_state"} <= stored.keys():
        return None
    parts, history = renamed(stored, _OURS), stored["optimizer_history"]
    extra = stored["extra_state"]
    if dig(extra, "ema") is not None and isinstance(extra, dict):
        parts["ema"] = extra["ema"]
        parts["extra"] = {key: value for key, value in extra.items() if key != "ema"}
    if (scheduler := dig(history, -1, "lr_scheduler_state")) is not None:
        parts["scheduler"] = scheduler
    return Arrangement(
        "fairseq",
        parts,
        step=dig(history, -1, "num_updates"),
        epoch=_epoch(extra),
        metrics={name: dig(extra, name) for name in ("val_loss", "best")},
        config=stored["cfg"] if stored.get("cfg") is not None else stored.get("args"),
        history=history,
    )


def _epoch(extra: Any) -> int | None:
    """fairseq counts from 1. An iterator with no version needs the data's length to tell if that epoch is over."""
    epoch = dig(extra, "train_iterator", "epoch")
    epoch = dig(extra, "epoch") if epoch is None else epoch
    return max(epoch - 1, 0) if type(epoch) is int else None
