"""Fills the buffers that no checkpoint holds, such as rotary frequencies, in a transformers model built on `meta`."""

from typing import Any, NamedTuple

import torch
from torch import nn

from relight._state.component_graph import ComponentGraph
from relight._state.findings import Findings
from relight._state.pretrained import transformers_rules
from relight._state.tensor_targets import TensorTargets
from relight._torch import tensors
from relight._torch.bare_copies import bare_copy
from relight._torch.wrappers import Anatomy


class ComputedBuffer(NamedTuple):
    buffer: torch.Tensor
    value: torch.Tensor


def plan_buffers(graph: ComponentGraph, findings: Findings) -> list[ComputedBuffer]:
    """Finds the buffers that `fill_buffers` can fill, and tells `findings` that those won't be missing."""
    planned = []
    for path, anatomy in graph.modules.items():
        values = _computed(anatomy)
        if values:
            buffers = dict(anatomy.buffers(persistent=False))
            planned += [ComputedBuffer(buffers[key], value) for key, value in values.items()]
            findings.excuse(f"{path}/{key}" for key in values)
    return planned


def fill_buffers(planned: list[ComputedBuffer], targets: TensorTargets) -> None:
    for buffer, value in planned:
        if buffer.is_meta:  # It isn't if it has been filled under another name.
            tensors.become(buffer, targets.restored_form(buffer).copy_(value))


def _computed(anatomy: Anatomy) -> dict[str, torch.Tensor]:
    """Returns the values that transformers gives the non-persistent buffers that are on `meta`. It changes nothing."""
    on_meta = {key: buffer for key, buffer in anatomy.buffers(persistent=False) if buffer.is_meta}
    if not on_meta:
        return {}
    models = {prefix: module for prefix, module in anatomy.modules if transformers_rules.matches(module)}
    values = {}
    for prefix, module in anatomy.modules:
        names = [name for name, _ in module.named_buffers(recurse=False) if prefix + name in on_meta]
        around = [outer for outer in models if prefix.startswith(outer)]
        if not names or not around:
            continue
        model = models[max(around, key=len)]
        # A buffer that the model leaves alone, wholly or in part, shows by keeping what it started with.
        from_zeros = _initialised(model, module, names, 0)
        from_ones = _initialised(model, module, names, 1)
        for name in from_zeros.keys() & from_ones.keys():
            if from_zeros[name].shape == on_meta[prefix + name].shape and from_zeros[name].equal(from_ones[name]):
                values[prefix + name] = from_zeros[name]
    return values


def _initialised(model: Any, module: nn.Module, names: list[str], start: int) -> dict[str, torch.Tensor]:
    """Initialises a copy of `module` in which only those buffers have memory, and returns the buffers."""
    copy = bare_copy(module, _meta_like)
    for name in names:
        setattr(copy, name, torch.full_like(getattr(copy, name), start, device="cpu"))
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
            torch.default_generator.manual_seed(start)  # Random values then differ too.
            transformers_rules.initialise(model, copy)
    except Exception:  # The model's code needs real weights. The restore reports that the buffers are left on `meta`.
        return {}
    return {name: buffer for name, buffer in copy.named_buffers(recurse=False) if name in names and not buffer.is_meta}


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
