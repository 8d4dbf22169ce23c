"""Writes a `torch.save` file, and builds the tree that the DCP writer flattens.

In these two formats the user's script chooses the keys, so a state that came from either gets its own keys back.
"""

from typing import Any, Literal

from relight._base.tree import empty_like
from relight._foreign.component_names import is_keyed_optimizer, keys_of, rekeyed
from relight._foreign.export import optimizers
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.plain_data import as_plain_data
from relight._foreign.export.publisher import Output
from relight._foreign.source import KeyPath

_HANDWRITTEN = ("torch", "dcp")


def write(conversion: Conversion) -> Output:
    tree = tree_of(conversion, "positions")
    conversion.check_weights_only(tree)
    return torch_file(tree)


def tree_of(conversion: Conversion, usual_keys: Literal["names", "positions"]) -> Any:
    """Takes every component, and returns the one value that the output is to hold.

    `usual_keys` is how the format keys an optimizer's state. A state that has its own keys is rekeyed only if the user
    asks for it, as with torch's `format_utils`.
    """
    origin = conversion.origin
    options = conversion.options
    has_own_keys = origin.format in _HANDWRITTEN and bool(origin.keys)
    components = {name: conversion.take(name) for name in list(conversion.parts)}

    optimizer_keys = options.optimizer_keys
    if optimizer_keys is None and not has_own_keys:
        optimizer_keys = usual_keys
    for name, tree in components.items():
        if optimizer_keys == "positions":
            components[name] = optimizers.by_position(tree)
        elif optimizer_keys == "names":
            components[name] = _by_name(conversion, name, components)

    is_counter_given = options.step is not None or options.epoch is not None
    is_bare_weights = origin.format == "safetensors" and list(components) == ["model"] and not is_counter_given
    if options.component or is_bare_weights:
        conversion.report_left_out()
        return next(iter(components.values()))

    if not has_own_keys:
        labels = _known_labels(conversion, components) | _given_counters(conversion)
        conversion.report_left_out(labels)
        return components | labels

    # Whatever labels the original file had are among its components.
    conversion.report_left_out(["step", "epoch", "metrics", "config"])
    components |= _given_counters(conversion)
    is_one_value = not all(origin.keys.values())  # A component with an empty path was the whole file.
    has_room_for_counters = not (origin.is_sequence or is_one_value)
    if is_counter_given and not has_room_for_counters:
        return components
    tree = _under_own_keys(components, origin.keys)
    if origin.is_sequence and not is_one_value:
        has_only_positions = all(type(key) is int for key in tree)  # A component with a new name has none.
        return [tree[key] for key in (sorted(tree) if has_only_positions else tree)]
    return tree


def _given_counters(conversion: Conversion) -> dict[str, int]:
    counters = {"step": conversion.options.step, "epoch": conversion.options.epoch}
    return {name: count for name, count in counters.items() if count is not None}


def _known_labels(conversion: Conversion, components: dict[str, Any]) -> dict[str, Any]:
    """Returns the step, the epoch, the metrics and the config, except any that would replace a different component."""
    source = conversion.source
    known = {
        "step": conversion.step,
        "epoch": conversion.epoch,
        "metrics": dict(source.metrics) or None,
        "config": as_plain_data(source.config, source),
    }
    labels = {}
    for name, label in known.items():
        if label is None:
            continue
        is_same_counter = type(components.get(name)) is int and components[name] == label
        if name not in components or is_same_counter:
            labels[name] = label
    return labels


def _under_own_keys(components: dict[str, Any], keys: dict[str, list[str | int]]) -> Any:
    """Puts each component at the path of keys that it had in the original file."""
    paths = {name: tuple(keys.get(name, [name])) for name in components}
    _refuse_overlaps(paths)
    root: Any = {}
    for name, tree in components.items():
        path = paths[name]
        if path:
            parent = root
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = tree
        elif isinstance(tree, dict):  # The file was a bare state dict, to which other keys may have been added.
            merged = empty_like(tree)
            merged.update(tree | root)
            root = merged
        else:
            return tree
    return root


def _refuse_overlaps(paths: dict[str, KeyPath]) -> None:
    """Raises if a component's new name is a key that another goes back under, since one would replace the other."""
    owners = {path: name for name, path in paths.items()}
    for name, path in paths.items():
        for length in range(1, len(path) + 1):
            other = owners.get(path[:length], name)
            if other != name:
                raise ValueError(
                    f"{name!r} and {other!r} would both be written under the key {path[length - 1]!r}, which the "
                    "source uses for one of them. Choose another name in rename="
                )


def _by_name(conversion: Conversion, name: str, components: dict[str, Any]) -> Any:
    """Returns a component, with its state keyed by parameter name if it is an optimizer whose names can be found."""
    state = components[name]
    if not is_keyed_optimizer(state):
        return state
    model = components.get("model")
    keys = keys_of(state)
    has_names = any(isinstance(key, str) for key in keys)
    names = keys if has_names else optimizers.recorded_names(state)
    prefix = conversion.options.prefix
    if names and prefix and isinstance(model, dict):
        names = [f"{prefix}{key}" if f"{prefix}{key}" in model else key for key in names]
    if not names:
        may_be_sorted = conversion.origin.format in ("accelerate", "safetensors")
        names = optimizers.inferred_names(state, model, may_be_sorted)
        if not names:
            text = "Keyed by position, since the names can't be told: load it into optimizer.state_dict()"
            conversion.note(text, [name])
            return state
        text = "Stored by position, and named on the assumption that it was built from model.parameters()"
        conversion.note(f'{text} (optimizer_keys="positions" keeps the numbers)', [name])
    return rekeyed(state, dict(zip(keys, names, strict=True)))
