"""Copies of a model's modules that no wrapper has touched, for libraries that go by the names and classes in it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from relight._torch.wrappers import unwrap


def bare_copy(module: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Any:
    """Copies the tree of modules, and no tensor. Setting an attribute of a copy leaves its original alone.

    `replace` gives what the copy has in the place of each parameter and buffer. By default it has the same ones.
    """
    module = unwrap(module)
    copy: Any = object.__new__(_own_class(type(module)))
    fields = vars(copy)
    fields.update(vars(module))
    fields["_modules"] = {
        name: None if child is None else bare_copy(child, replace) for name, child in module._modules.items()
    }
    for table in ("_parameters", "_buffers"):
        fields[table] = {
            name: replace(tensor) if replace and tensor is not None else tensor
            for name, tensor in fields[table].items()
        }
    return copy


def _own_class(cls: type) -> type:
    """FSDP2 gives a module a new class, whose bases are FSDP's mix-in and then the module's own class."""
    while cls.__module__.startswith("torch.distributed.") and len(cls.__bases__) == 2:
        if issubclass(cls.__bases__[0], nn.Module):
            break
        cls = cls.__bases__[1]
    return cls
