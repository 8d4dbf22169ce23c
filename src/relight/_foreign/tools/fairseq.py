"""Finds the components in what `fairseq-train` writes."""

from typing import Any

from relight._foreign.component_names import dig, renamed
from relight._foreign.source import Arrangement

_COMPONENT_NAMES = {"last_optimizer_state": "optimizer", "criterion": "criterion", "extra_state": "extra"}


def arrange(stored: dict[Any, Any]) -> Arrangement | None:
    """Finds the components, or returns None if fairseq didn't write the checkpoint."""
    if not {"model", "optimizer_history", "extra_state"} <= stored.keys():
        return None
    components = renamed(stored, _COMPONENT_NAMES)
    extra = stored["extra_state"]
    if dig(extra, "ema") is not None and isinstance(extra, dict):
        components["ema"] = extra["ema"]
        components["extra"] = {key: value for key, value in extra.items() if key != "ema"}
    history = stored["optimizer_history"]
    scheduler = dig(history, -1, "lr_scheduler_state")
    if scheduler is not None:
        components["scheduler"] = scheduler
    config = stored.get("cfg")
    if config is None:  # Before fairseq used Hydra, it stored its command line's arguments.
        config = stored.get("args")
    return Arrangement(
        "fairseq",
        components,
        step=dig(history, -1, "num_updates"),
        epoch=_finished_epochs(extra),
        metrics={name: dig(extra, name) for name in ("val_loss", "best")},
        config=config,
        history=history,
    )


def _finished_epochs(extra: Any) -> int | None:
    """Counts the epochs before the one that fairseq is in, which it numbers from 1.

    An old iterator, which has no version, may be at the very end of that epoch. Only the data's length could tell.
    """
    epoch = dig(extra, "train_iterator", "epoch")
    if epoch is None:
        epoch = dig(extra, "epoch")
    if type(epoch) is not int:
        return None
    return max(epoch - 1, 0)
