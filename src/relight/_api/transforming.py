"""Applies the `transform=` and the `dtype=` of a conversion to its source."""

import functools
from typing import Any

import torch

from relight._base.errors import StateMismatchError
from relight._base.tree import Node, walk
from relight._foreign.export.conversion import ConversionOptions
from relight._source.source import Source
from relight._state.restore_options import Transform
from relight._state.transforms.moves import tensors_by_key
from relight._state.transforms.optimizer_owners import holds_weights
from relight._state.transforms.source import TransformedSource
from relight._torch import dtypes


def floating_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """Checks the user's `dtype`, which may be a name."""
    if dtype is None:
        return None
    if not isinstance(dtype, torch.dtype | str):
        raise TypeError(f"dtype must be a torch.dtype or its name, not {dtype!r}")
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not _is_castable(found):
        raise ValueError(f"dtype must be a floating-point dtype, such as bfloat16, float16 or float32, not {dtype!r}")
    return found


def transformed(
    source: Source, transform: Transform, dtype: torch.dtype | None, options: ConversionOptions
) -> tuple[Source, list[str]]:
    """Returns the source that is to be converted, and the notes on what didn't follow its weights."""
    notes = []
    if transform:
        source = changed = TransformedSource(source, transform)
        for name in source.components:
            if options.component in (None, name):
                source.tree(name)  # This rewrites the optimizers, and so finds what there is to say.
        if options.component is None:
            source.gradients(None)
        for path, problem in changed.unmatched.items():
            raise StateMismatchError(f"Nothing was written, because of {path} in {source.path}: {problem}.")
        notes = [f"{path} {clause}." for path, clause in changed.lost.items()]
        notes += [f"{assumption}." for assumption in changed.assumptions]
    if dtype is not None:
        cast = functools.partial(_cast, dtype=dtype)
        source = TransformedSource(source, dict.fromkeys(_models(source, options), cast), follows=False)
    return source, notes


def _models(source: Source, options: ConversionOptions) -> list[str]:
    """The stored components that `dtype` applies to: the chosen one, or the model, or else all that have weights.

    Of a component that holds modules among other things, the result has the paths of those modules.
    """
    chosen = options.component or (options.rename or {}).get("model", "model")
    if chosen != "model" and chosen not in source.components:
        return []  # The conversion refuses that name.
    names = [chosen] if chosen in source.components else source.components
    models = []
    for name in names:
        tree = source.tree(name)
        if holds_weights(tree) or _is_wrapped_model(source, name, chosen):
            models.append(name)
        else:
            models += [path for path, value in walk(tree, name) if isinstance(value, Node) and value.kind == "module"]
    if not models:
        raise ValueError(f"dtype must have weights to cast, and there are none in {', '.join(names)} of {source.path}")
    return models


def _is_wrapped_model(source: Source, name: str, chosen: str) -> bool:
    """Whether the component that is named as the model has tensors, though it isn't laid out as a module's are."""
    return name == chosen and not name.startswith("optimizer") and bool(tensors_by_key(source.tree(name)))


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Casts as `nn.Module.to` does, which leaves a module's extra state alone."""
    if isinstance(value, dict):
        return {
            key: child if str(key).endswith("_extra_state") else _cast(child, dtype) for key, child in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(_cast(child, dtype) for child in value)
    return value.to(dtype) if isinstance(value, torch.Tensor) and _is_castable(value.dtype) else value


def _is_castable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype not in dtypes.PACKED_FLOATS
