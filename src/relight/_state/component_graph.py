"""What the components know about each other: which module a parameter belongs to, and what an optimizer updates."""

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from relight._base.tree import MAX_DEPTH, children
from relight._base.tree_codec import refuse
from relight._state import values
from relight._torch import ddp, devices, fsdp1, fsdp2, optimizers
from relight._torch.sharding import local_part
from relight._torch.wrappers import Anatomy

Name = tuple[str, str]  # a module's path in the state, and a key in it; for a tensor in the state, its path and ""

_SCALARS = (int, float, str, bool, type(None))


class Trainable:
    """A model less its frozen parameters, as `relight.trainable` gives it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def frozen(self) -> set[str]:
        return {key for key, parameter in Anatomy(self.module).parameters() if not parameter.requires_grad}

    def __repr__(self) -> str:
        return f"relight.trainable({type(self.module).__name__})"


def contents(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A live value and everything in its containers, with paths. It doesn't look inside components."""
    yield path, value
    is_record = values.is_dataclass(value) or values.is_named_tuple(value)
    if depth < MAX_DEPTH and not hasattr(value, "state_dict"):
        for key, child in values.fields_of(value).items() if is_record else children(value):
            if type(child) not in _SCALARS and child is not value:
                yield from contents(child, f"{path}/{key}", depth + 1)


class ComponentGraph:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.modules: dict[str, Anatomy] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self.buckets: dict[str, list[ddp.Buckets | None]] = {}
        self._tensors: list[tuple[str, torch.Tensor]] = []
        self._anatomies: dict[nn.Module, Anatomy] = {}
        seen: set[int] = set()
        for name, component in state.items():
            for path, value in contents(component, name):
                if isinstance(value, nn.Module | Trainable):
                    self.modules[path] = self.anatomy(value)
                elif isinstance(value, torch.optim.Optimizer):
                    self.optimizers.append(optimizers.unwrap(value))
                elif isinstance(value, torch.Tensor) and value.requires_grad:
                    self._tensors.append((path, value))
                elif path.count("/") >= MAX_DEPTH:
                    if id(value) in seen:  # a cycle, which the encoder will name
                        break
                    seen.add(id(value))

    def anatomy(self, component: nn.Module | Trainable) -> Anatomy:
        module = component.module if isinstance(component, Trainable) else component
        if module not in self._anatomies:
            self._anatomies[module] = Anatomy(module)
        return self._anatomies[module]

    def settle_buckets(self, present: Collection[int]) -> None:
        """Notes how DDP groups gradients. Every one of the `present` ranks has to call it."""
        self.buckets = {
            path: [ddp.settle(w, present) for w in ddp.regrouping(anatomy)] for path, anatomy in self.modules.items()
        }

    def parameters(self) -> Iterator[tuple[Name, torch.Tensor]]:
        for path, anatomy in self.modules.items():
            for key, parameter in anatomy.parameters():
                yield (path, key), parameter
        for path, tensor in self._tensors:
            yield (path, ""), tensor

    @functools.cached_property
    def names(self) -> dict[int, list[Name]]:
        """Every name of each parameter, by its `id`."""
        names: dict[int, list[Name]] = {}
        for name, parameter in self.parameters():
            names.setdefault(id(parameter), []).append(name)
        return names

    @functools.cached_property
    def segments(self) -> dict[int, tuple[str, list[fsdp1.Segment]]]:
        """The original parameters inside each of FSDP1's, by its `id`, with their module's path."""
        return {
            id(parameter): (path, parts)
            for path, anatomy in self.modules.items()
            if fsdp1.is_used(anatomy)
            for parameter, parts in fsdp1.segments(anatomy).items()
        }

    @functools.cached_property
    def module_addresses(self) -> set[int]:
        """Where the modules' parameters and buffers are."""
        owned = (pair for a in self.modules.values() for pair in (*a.parameters(), *a.buffers(persistent=True)))
        return {address_of(tensor) for _, tensor in owned if not nn.parameter.is_lazy(tensor)} - {0}

    def trained(self) -> dict[str, torch.Tensor]:
        """Whatever may have a gradient, by path. One that is in no module goes by its place among the optimizers'."""
        found = {id(p): (f"{path}/{key}", p) for (path, key), p in reversed(list(self.parameters()))}
        every = (p for optimizer in self.optimizers for p in optimizers.parameters(optimizer))
        for position, parameter in enumerate(every):
            found.setdefault(id(parameter), (str(position), parameter))
        return {path: parameter for path, parameter in found.values() if parameter.requires_grad}

    def gradients(self) -> dict[str, torch.Tensor]:
        for path, anatomy in self.modules.items():
            if fsdp1.has_unreduced_gradients(anatomy) or fsdp2.has_unreduced_gradients(anatomy):
                advice = "Turn gradient synchronisation on for the last backward pass before a save."
                refuse(path, "holding gradients that FSDP has not reduced", advice)
        return {path: p.grad.detach() for path, p in self.trained().items() if p.grad is not None}

    def replicas(self) -> dict[int, int]:
        """The family of each tensor that is known to be replicated, by address."""
        found = (pair for anatomy in self.modules.values() for pair in ddp.replicas(anatomy))
        return {address_of(parameter): family for parameter, family in found if address_of(parameter)}

    def frozen(self) -> set[int]:
        """The addresses of the parameters that training leaves alone."""
        stepped = {id(p) for optimizer in self.optimizers for p in optimizers.parameters(optimizer)}
        return {
            address_of(parameter)
            for _, parameter in self.parameters()
            if not parameter.requires_grad or (stepped and id(parameter) not in stepped)
        }

    def stepped(self) -> list[torch.Tensor]:
        """What only an optimizer's step should change: its parameters and its state."""
        found: list[torch.Tensor] = []
        for optimizer in self.optimizers:
            found += optimizers.parameters(optimizer)
            for state in optimizers.local(optimizer).state.values():
                if isinstance(state, dict):
                    found += [value for value in state.values() if isinstance(value, torch.Tensor)]
        return found


def reshard_modules(graph: ComponentGraph) -> None:
    """Has FSDP2 put back the sharded parameters that the optimizer knows. Call it before reading any parameter."""
    for anatomy in graph.modules.values():
        fsdp2.reshard(anatomy)


def address_of(tensor: torch.Tensor) -> int:
    """Where this rank's part of a dense tensor is, or 0."""
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        tensor = local_part(tensor)
        if type(tensor) is not torch.Tensor:
            return 0
    return devices.address(tensor) if tensor.layout is torch.strided else 0
