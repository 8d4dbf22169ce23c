"""Marks on plain tensors that are one rank's shard of a larger one, which torch itself knows nothing about.

A mark is an attribute of its tensor. `Module.to`, `to_empty` and `deepcopy` may put a new tensor in the place of that
one, so the module that holds it keeps the mark too, and `renew` puts it back.
"""

import gc
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from relight._base.boxes import Box, Shape
from relight._base.tree_codec import refuse
from relight._torch import tensors
from relight._torch.sharding import Sharded
from relight._torch.wrappers import Anatomy

PLACE = "place"  # The name under which a `place_of` is stored.

# Both attributes hold plain tuples, so that a pickle of a tensor or a module needs none of our classes.
_ON_TENSOR = "_relight_mark"
_ON_MODULE = "_relight_marks"

# A tensor has no link to its module. So from the first mark on, this has every module that holds a tensor, by `id`.
_holders: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
_hooks: list[Any] = []


class Mark(NamedTuple):
    """Where a tensor lies in the whole one."""

    shape: Shape  # The shape of the whole tensor.
    offset: Shape
    size: Shape
    family: int
    dims: tuple[int, ...]  # The dimensions along which it is cut.

    @property
    def box(self) -> Box:
        return Box(self.offset, self.size)

    def view(self, local: torch.Tensor) -> Sharded:
        """Shows the marked tensor, or one that is laid out like it, as a part of the whole."""
        shards = [(self.box, local.detach())] if local.numel() else []
        return Sharded(local.dtype, self.shape, shards, self.family, local.device.type, id(local), local)


def in_use() -> bool:
    """Whether this process has marked any tensor. If not, saves and restores needn't look for marks."""
    return bool(_hooks)


def add(tensor: torch.Tensor, mark: Mark) -> None:
    if not _hooks:
        _holders.update({id(value): value for value in gc.get_objects() if _holds_tensors(value)})
        _hooks.append(torch_module.register_module_parameter_registration_hook(_on_registration))
        _hooks.append(torch_module.register_module_buffer_registration_hook(_on_registration))
    vars(tensor)[_ON_TENSOR] = tuple(mark)
    for module in list(_holders.values()):
        for table in (module._parameters, module._buffers):
            for name, held in table.items():
                if held is tensor:
                    _on_registration(module, name, tensor)


def of(value: Any) -> Mark | None:
    """The mark of a tensor. It is None for any other value, and for a tensor that has none."""
    if not _hooks or not isinstance(value, torch.Tensor) or _ON_TENSOR not in vars(value):
        return None
    return Mark(*vars(value)[_ON_TENSOR])


def checked(tensor: Any, path: str) -> Mark | None:
    """The mark of a tensor, which is refused if it no longer is what was marked."""
    mark = of(tensor)
    if mark and not (tensors.is_dense(tensor) and tensor.shape == mark.size):
        advice = "mark_sharded takes plain tensors only, and not under FSDP. If the shard has changed, mark it again."
        refuse(path, f"no longer the plain tensor of shape {list(mark.size)} that was marked as sharded", advice)
    return mark


def place_of(tensor: torch.Tensor) -> list[list[int]] | None:
    """The offset and the size of a marked tensor. They are stored with whatever fits only that one piece."""
    mark = of(tensor)
    return [list(mark.offset), list(mark.size)] if mark else None


def stored_shape(tensor: torch.Tensor, restored: torch.Tensor, place: object) -> Shape:
    """The shape that a stored gradient needs to fit `tensor`, given the `place` that was stored with it, if any."""
    mark = of(tensor)
    if mark and place != place_of(tensor):
        return mark.shape
    return tuple(restored.shape)


def pass_on(marked: Any, companion: Any) -> None:
    """Gives another tensor the mark of one that it stands for."""
    if mark := of(marked):
        vars(companion)[_ON_TENSOR] = tuple(mark)


def like(parameter: torch.Tensor, value: Any) -> Any:
    """A gradient or optimizer state as a part of the whole, if it has a marked parameter's shape, or else as it is."""
    mark = of(parameter)
    if mark and isinstance(value, torch.Tensor) and tensors.is_dense(value) and value.shape == mark.size:
        return mark.view(value)
    return value


def renew(anatomy: Anatomy, path: str) -> dict[str, torch.Tensor]:
    """Puts back the marks of a model's tensors that have been replaced, and returns the marked tensors by key."""
    if not _hooks:
        return {}
    marked = {}
    for prefix, module in anatomy.modules:
        kept = vars(module).get(_ON_MODULE, {})
        # FSDP1 turns a parameter into a plain attribute.
        held = {name: vars(module).get(name) for name in kept}
        held.update([*module._parameters.items(), *module._buffers.items()])  # A scripted module's are no dicts.
        for name, tensor in held.items():
            if not isinstance(tensor, torch.Tensor):
                continue
            if name in kept:
                vars(tensor).setdefault(_ON_TENSOR, kept[name])
            if checked(tensor, f"{path}/{prefix}{name}"):
                marked[prefix + name] = tensor
    return marked


def _holds_tensors(value: Any) -> bool:
    # `isinstance` would ask each object for its `__class__`, which makes proxies do work.
    return issubclass(type(value), nn.Module) and bool(vars(value).get("_parameters") or vars(value).get("_buffers"))


def _on_registration(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    _holders[id(module)] = module
    if mark := of(tensor):
        # The dict is replaced, because shallow copies of a module share it.
        vars(module)[_ON_MODULE] = vars(module).get(_ON_MODULE, {}) | {name: tuple(mark)}
