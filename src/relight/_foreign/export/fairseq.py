"""Writes the file that `fairseq-train --restore-file` reads."""

from typing import Any

from relight._base.tree import Node
from relight._foreign.component_names import dig
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import EPOCH, STEP, Conversion, Required
from relight._foreign.export.optimizers import by_position
from relight._foreign.export.publisher import Output
from relight._foreign.tools import lightning

# For each of torch's optimizers, the class of fairseq's that keeps the same state.
_OPTIMIZERS = {
    "Adam": "FairseqAdam",
    "AdamW": "FairseqAdam",
    "SGD": "SGD",
    "Adagrad": "Adagrad",
    "Adadelta": "Adadelta",
}
_RESERVED = {
    "args", "cfg", "extra_state", "last_optimizer_state", "optimizer_history", "task_state", lightning.VERSION_KEY
}  # fmt: skip


def write(conversion: Conversion) -> Output:
    conversion.assign_role("optimizer")
    conversion.assign_role("scheduler")
    stored: dict[str, Any] = {
        "args": None,
        "model": conversion.take_model(),
        "optimizer_history": _optimizer_history(conversion),
        "criterion": conversion.take("criterion") or None,
        "extra_state": _extra_state(conversion),
    }
    if "optimizer" in conversion.parts:
        stored["last_optimizer_state"] = by_position(conversion.take("optimizer"))
    if isinstance(conversion.parts.get("task_state"), dict):
        stored["task_state"] = conversion.take("task_state")
    conversion.drop_restated("step", "epoch")
    stored |= conversion.take_rest(_RESERVED)
    held = ["step", "epoch"]
    if conversion.is_returning:
        held += ["config", "metrics", "history"]
    conversion.report_left_out(held)
    return torch_file(stored)


def _optimizer_history(conversion: Conversion) -> list[Any]:
    """Returns the list from whose last entry fairseq reads the step, the scheduler's state and two class names."""
    has_history = isinstance(dig(conversion.parts.get("optimizer_history"), -1), dict)
    history = conversion.take("optimizer_history") if has_history else [{}]
    *earlier, last = history
    criterion = conversion.options.criterion_name or last.get("criterion_name") or _criterion_name(conversion)
    optimizer = conversion.options.optimizer_name or last.get("optimizer_name") or _optimizer_name(conversion)
    if "optimizer" not in conversion.parts:  # fairseq compares the names only before it loads an optimizer.
        criterion = criterion or ""
        optimizer = optimizer or ""
    conversion.require(
        step=Required(conversion.step, STEP),
        epoch=Required(conversion.epoch, EPOCH),
        criterion_name=Required(criterion, 'the class of the run\'s criterion, such as "CrossEntropyCriterion"'),
        optimizer_name=Required(optimizer, 'the class of its optimizer, such as "FairseqAdam"'),
    )
    scheduler = conversion.take("scheduler")
    if not has_history:
        if scheduler:
            conversion.note("fairseq goes by its own --lr-scheduler, not by the state of", ["scheduler"])
        if not isinstance(scheduler, dict):
            scheduler = {}
        scheduler = {"best": None} | scheduler  # fairseq's schedulers expect this key.
    current = {
        "criterion_name": criterion,
        "optimizer_name": optimizer,
        "lr_scheduler_state": scheduler,
        "num_updates": conversion.step,
    }
    return [*earlier, last | current]


def _criterion_name(conversion: Conversion) -> str | None:
    """Finds the criterion's class in the run's history, if its last start records exactly one."""
    criteria = dig(list(conversion.source.history), -1, "criteria")
    if not isinstance(criteria, dict):
        return None
    names = [name for name in criteria.values() if str(name).endswith("Criterion")]
    return names[0] if len(names) == 1 else None


def _optimizer_name(conversion: Conversion) -> str | None:
    """Returns the class of fairseq's that can load the optimizer's state, if one is known."""
    optimizer = conversion.parts.get("optimizer")
    if not isinstance(optimizer, Node):
        return None
    if optimizer.name.startswith("Fairseq"):
        return optimizer.name
    return _OPTIMIZERS.get(optimizer.name)


def _extra_state(conversion: Conversion) -> dict[str, Any]:
    """Returns the dict from which fairseq reads its place in the data, and the averaged weights."""
    has_iterator = isinstance(dig(conversion.parts.get("extra"), "train_iterator"), dict)
    extra: dict[str, Any] = {}
    if has_iterator or (conversion.is_returning and "extra" in conversion.parts):
        extra = conversion.take("extra")
    if not has_iterator or conversion.epoch != conversion.source.epoch:
        assert conversion.epoch is not None
        epoch = conversion.epoch + 1  # fairseq counts epochs from 1.
        extra["train_iterator"] = {"version": 2, "epoch": epoch, "iterations_in_epoch": 0, "shuffle": True}
    if "ema" in conversion.parts:
        extra["ema"] = conversion.take("ema")
    return extra
