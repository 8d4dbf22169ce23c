"""`torch.save`, and the tree that DCP flattens. Both take any keys, so a file's own are put back."""

from typing import Any

from relight._base.tree import empty_like
from relight._foreign.export import optimizers
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.plain_data import lower
from relight._foreign.export.publisher import Output

_FREE = ("torch", "dcp")


def write(job: Conversion) -> Output:
    tree = tree_of(job, "positions")
    job.check_weights_only(tree)
    return torch_file(tree)


def tree_of(job: Conversion, usual_keys: str) -> Any:
    """Between these two formats nothing is rekeyed unasked, as with torch's `format_utils`."""
    is_own = job.origin.format in _FREE and bool(job.origin.keys)
    parts = {name: job.take(name) for name in list(job.parts)}
    if keys := job.options.optimizer_keys or (None if is_own else usual_keys):
        for name, part in parts.items():
            parts[name] = optimizers.by_position(part) if keys == "positions" else _by_name(job, name, parts)
    is_counted = job.options.step is not None or job.options.epoch is not None
    if job.options.component or (job.origin.format == "safetensors" and list(parts) == ["model"] and not is_counted):
        job.leave()
        return next(iter(parts.values()))
    facts = _facts(job, parts, is_own)
    job.leave(*facts, *(("step", "epoch", "metrics", "config") if is_own else ()))
    if not is_own or (is_counted and (job.origin.is_sequence or not all(job.origin.keys.values()))):
        return parts | facts
    tree = _under_own_keys(parts | facts, job.origin.keys)
    return list(tree.values()) if job.origin.is_sequence and all(job.origin.keys.values()) else tree


def _facts(job: Conversion, parts: dict[str, Any], is_own: bool) -> dict[str, Any]:
    source, options = job.source, job.options
    given = {name: count for name in ("step", "epoch") if (count := getattr(options, name)) is not None}
    if is_own:
        return given
    metrics, config = dict(source.metrics) or None, lower(source.config, source)
    known = {"step": job.step, "epoch": job.epoch, "metrics": metrics, "config": config}
    return {
        name: fact
        for name, fact in known.items()
        if fact is not None and (name not in parts or (type(parts[name]) is int and parts[name] == fact))
    } | given


def _under_own_keys(parts: dict[str, Any], keys: dict[str, list[str | int]]) -> Any:
    root: Any = {}
    for name, part in parts.items():
        path = keys.get(name, [name])
        if not path and not isinstance(part, dict):
            return part
        if not path:  # a bare state dict, to which other keys may have been added
            root, others = empty_like(part), root
            root.update(part | others)
            continue
        parent = root
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        parent[path[-1]] = part
    return root


def _by_name(job: Conversion, name: str, parts: dict[str, Any]) -> Any:
    state, model, prefix = parts[name], parts.get("model"), job.options.prefix or ""
    if not optimizers.is_optimizer(state):
        return state
    keys = optimizers.keys_of(state)
    names = keys if any(isinstance(key, str) for key in keys) else optimizers.recorded_names(state)
    if names and prefix and isinstance(model, dict):
        names = [f"{prefix}{key}" if f"{prefix}{key}" in model else key for key in names]
    may_be_sorted = job.origin.format in ("accelerate", "safetensors")
    if not names and (names := optimizers.inferred_names(state, model, may_be_sorted)):
        text = "Stored by position, and named on the assumption that it was built from model.parameters()"
        job.note(f'{text} (optimizer_keys="positions" keeps the numbers)', [name])
    if not names:
        job.note("Keyed by position, since the names can't be told: load it into optimizer.state_dict()", [name])
        return state
    return optimizers.rekeyed(state, dict(zip(keys, names, strict=True)))
