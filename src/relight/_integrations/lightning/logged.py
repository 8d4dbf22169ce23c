"""What `self.log` and torchmetrics have gathered so far, on which plateau schedulers and early stopping depend."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from relight._base.tree import map_tree
from relight._integrations.lightning.hooks import is_plain
from relight._integrations.lightning.overrides import Method, muted, override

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
        "connector": {name: _plain_part(getattr(trainer._logger_connector, name)) for name in _CONNECTOR},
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


def _plain_part(value: Any) -> Any:
    """Scripts put whatever they like into `callback_metrics`, and that must not fail a save."""
    if isinstance(value, dict):
        return {name: item for name, item in value.items() if is_plain(item)}
    return value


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
        settings.update(sync_dist=meta.sync.should, rank_zero_only=meta.sync.rank_zero_only)
        entries.append(
            {
                "hook": meta.fx.partition(".")[0],
                "name": meta.name,
                "loader": meta.dataloader_idx,
                "is_tensor": result.is_tensor,
                "settings": settings,
                "reduction": meta.reduce_fx.__name__,
                "is_reduced_by_python": meta.reduce_fx in (sum, min, max),
                "fields": {name: getattr(result, name) for name in fields if hasattr(result, name)},
            }
        )
    return entries


def _restore_results(trainer: Any, results: Any, entries: list[dict[str, Any]]) -> None:
    """Has Lightning make each entry by logging it, with the update left out, and then gives it its sums."""
    metrics = dict(_torchmetrics(trainer.lightning_module))
    results.clear()
    for entry in entries:
        value: Any = torch.zeros((), device=trainer.strategy.root_device)
        if not entry["is_tensor"]:
            value = metrics.get(entry["settings"]["metric_attribute"])
        if value is None:  # The module no longer has that metric.
            continue
        reduction = entry["reduction"]
        if entry["is_reduced_by_python"]:
            reduction = {"sum": sum, "min": min, "max": max}[reduction]
        results.dataloader_idx = entry["loader"]
        settings = entry["settings"] | {"reduce_fx": reduction, "sync_dist_fn": trainer.strategy.reduce}
        with muted([results], "update_metrics"):
            results.log(entry["hook"], entry["name"], value, **settings)
        result = next(reversed(results.values()))
        result.value = value
        for name in _PROGRESS + _SUMS:
            if name in entry["fields"]:
                setattr(result, name, entry["fields"][name])
    results.dataloader_idx = None
    if entries:
        override(results, "log", functools.partial(_log_after_resume, results, {entry["name"] for entry in entries}))


def _log_after_resume(
    results: Any, unseen: set[str], original: Method, hook: str, name: str, *arguments: Any, **settings: Any
) -> None:
    """Lets a restored entry go if the script now logs it with other arguments, which Lightning would refuse."""
    try:
        original(hook, name, *arguments, **settings)
    except Exception as error:
        if name not in unseen or type(error).__name__ != "MisconfigurationException":
            raise
        for key in [key for key, result in results.items() if result.meta.name == name]:
            del results[key]
        original(hook, name, *arguments, **settings)
    unseen.discard(name)
    if not unseen:
        vars(results).pop("log", None)
