"""What `self.log` and torchmetrics have gathered so far, on which plateau schedulers and early stopping depend."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from relight._base.tree import map_tree

# The arguments of `log` that Lightning requires to be the same each time that a name is logged.
_SETTINGS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx", "metric_attribute")
_PROGRESS = ("has_reset", "_update_count", "_computed", "_forward_cache")
_SUMS = ("value", "cumulated_batch_size")
_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_current_fx", "_first_loop_iter")


def capture(trainer: Any) -> dict[str, Any]:
    """Returns a copy that later steps don't change."""
    epoch_loop = trainer.fit_loop.epoch_loop
    state = {
        "training": _results_state(epoch_loop._results),
        "validation": _results_state(epoch_loop.val_loop._results),
        "connector": {name: getattr(trainer._logger_connector, name) for name in _CONNECTOR},
        "metrics": {
            name: {key: getattr(metric, key) for key in ("_update_count", *metric._defaults)}
            for name, metric in _torchmetrics(trainer.lightning_module)
        },
    }
    snapshot: dict[str, Any] = copied(state)
    return snapshot


def restore(trainer: Any, state: Mapping[str, Any]) -> None:
    state = on_device(state, trainer.strategy.root_device)
    for name, metric in _torchmetrics(trainer.lightning_module):
        stored = state["metrics"].get(name, {})
        if stored.keys() == {"_update_count", *metric._defaults}:
            for key, value in stored.items():
                setattr(metric, key, value)
    epoch_loop = trainer.fit_loop.epoch_loop
    _restore_results(trainer, epoch_loop._results, state["training"])
    _restore_results(trainer, epoch_loop.val_loop._results, state["validation"])
    for name in _CONNECTOR:
        setattr(trainer._logger_connector, name, state["connector"][name])


def what_is_lost(trainer: Any) -> list[str]:
    """Returns the reasons why `capture` isn't enough."""
    results = trainer.fit_loop.epoch_loop._results.values()
    names = [result.meta.name for result in results if result.meta.on_epoch and result.meta.sync.group is not None]
    return [f"{name} is logged with a sync_dist_group, so its sum over the epoch starts again" for name in names]


def on_device(tree: Any, device: torch.device) -> Any:
    return map_tree(lambda value: value.to(device) if isinstance(value, torch.Tensor) else value, tree)


def copied(tree: Any) -> Any:
    return map_tree(lambda value: value.detach().clone() if isinstance(value, torch.Tensor) else value, tree)


def _torchmetrics(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name, child in module.named_modules():
        if hasattr(child, "metric_state") and hasattr(child, "_defaults"):
            yield name, child


def _results_state(results: Any) -> list[dict[str, Any]]:
    entries = []
    for result in results.values():
        meta = result.meta
        if result.has_reset or meta.sync.group is not None:
            continue
        fields = _PROGRESS + _SUMS if result.is_tensor else _PROGRESS
        settings = {name: getattr(meta, name) for name in _SETTINGS}
        settings.update(reduce_fx=meta.reduce_fx.__name__, sync_dist=meta.sync.should)
        settings.update(rank_zero_only=meta.sync.rank_zero_only)
        entries.append(
            {
                "hook": meta.fx.partition(".")[0],
                "name": meta.name,
                "loader": meta.dataloader_idx,
                "is_tensor": result.is_tensor,
                "settings": settings,
                "fields": {name: getattr(result, name) for name in fields if hasattr(result, name)},
            }
        )
    return entries


def _restore_results(trainer: Any, results: Any, entries: list[dict[str, Any]]) -> None:
    """Has Lightning make each entry by logging it, with the update left out, and then gives it its sums."""
    metrics = dict(_torchmetrics(trainer.lightning_module))
    results.clear()
    results.update_metrics = lambda *_: None
    try:
        for entry in entries:
            value = torch.zeros((), device=trainer.strategy.root_device)
            if not entry["is_tensor"]:
                value = metrics.get(entry["settings"]["metric_attribute"])  # type: ignore[assignment]
            if value is None:  # The module no longer has that metric.
                continue
            results.dataloader_idx = entry["loader"]
            results.log(entry["hook"], entry["name"], value, sync_dist_fn=trainer.strategy.reduce, **entry["settings"])
            result = next(reversed(results.values()))
            result.value = value
            for name in _PROGRESS + _SUMS:
                if name in entry["fields"]:
                    setattr(result, name, entry["fields"][name])
    finally:
        del results.update_metrics
        results.dataloader_idx = None
