"""The file that `fairseq-train --restore-file` reads."""

from typing import Any

from relight._base.tree import Node
from relight._foreign.component_names import dig
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import EPOCH, STEP, Conversion
from relight._foreign.export.optimizers import by_position
from relight._foreign.export.publisher import Output
from relight._foreign.tools import lightning

# The classes of fairseq's that keep the same state as torch's.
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


def write(job: Conversion) -> Output:
    job.cast("optimizer")
    job.cast("scheduler")
    stored: dict[str, Any] = {"args": None, "model": job.take_model(), "optimizer_history": _history(job)}
    stored |= {"criterion": job.take("criterion") or None, "extra_state": _extra_state(job)}
    if "optimizer" in job.parts:
        stored["last_optimizer_state"] = by_position(job.take("optimizer"))
    if isinstance(job.parts.get("task_state"), dict):
        stored["task_state"] = job.take("task_state")
    job.drop_restated("step", "epoch")
    stored |= job.take_rest(_RESERVED)
    job.leave("step", "epoch", *("config", "metrics", "history") * job.is_returning)
    return torch_file(stored)


def _history(job: Conversion) -> list[Any]:
    has_history = isinstance(dig(job.parts.get("optimizer_history"), -1), dict)
    *earlier, last = job.take("optimizer_history") if has_history else [{}]
    criterion = job.options.criterion_name or last.get("criterion_name") or _criterion_name(job)
    optimizer = job.options.optimizer_name or last.get("optimizer_name") or _optimizer_name(job)
    if "optimizer" not in job.parts:  # fairseq compares the names only before it loads an optimizer
        criterion, optimizer = criterion or "", optimizer or ""
    job.require(
        step=(job.step, STEP),
        epoch=(job.epoch, EPOCH),
        criterion_name=(criterion, 'the class of the run\'s criterion, such as "CrossEntropyCriterion"'),
        optimizer_name=(optimizer, 'the class of its optimizer, such as "FairseqAdam"'),
    )
    scheduler = job.take("scheduler")
    if not has_history:
        job.note("fairseq goes by its own --lr-scheduler, not by the state of", ["scheduler"] if scheduler else [])
        scheduler = {"best": None} | (scheduler if isinstance(scheduler, dict) else {})
    names = {"criterion_name": criterion, "optimizer_name": optimizer}
    return [*earlier, last | names | {"lr_scheduler_state": scheduler, "num_updates": job.step}]


def _criterion_name(job: Conversion) -> str | None:
    criteria = dig(list(job.source.history), -1, "criteria")
    names = (
        [name for name in criteria.values() if str(name).endswith("Criterion")] if isinstance(criteria, dict) else []
    )
    return names[0] if len(names) == 1 else None


def _optimizer_name(job: Conversion) -> str | None:
    optimizer = job.parts.get("optimizer")
    if not isinstance(optimizer, Node):
        return None
    return optimizer.name if optimizer.name.startswith("Fairseq") else _OPTIMIZERS.get(optimizer.name)


def _extra_state(job: Conversion) -> dict[str, Any]:
    is_fairseqs = isinstance(dig(job.parts.get("extra"), "train_iterator"), dict)
    extra: dict[str, Any] = job.take("extra") if is_fairseqs or (job.is_returning and "extra" in job.parts) else {}
    if not is_fairseqs or job.epoch != job.source.epoch:
        assert job.epoch is not None
        extra["train_iterator"] = {"version": 2, "epoch": job.epoch + 1, "iterations_in_epoch": 0, "shuffle": True}
    if "ema" in job.parts:
        extra["ema"] = job.take("ema")
    return extra
