"""What the components know about each other: which module a parameter belongs to, and what an optimizer updates."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from relight._base.tree import MAX_DEPTH, children
from relight._base.tree_codec import refuse
from relight._source.metadata import GRADIENTS
from relight._state import values
from relight._state.fingerprints import FrozenWeights
from relight._torch import captured_graphs, ddp, devices, fsdp1, fsdp2, marks, optimizers
from relight._torch.sharding import local_part
from relight._torch.wrappers import Anatomy

# The path of a module in the state, and a parameter's key in that module. A tensor that is itself in the state has its
# own path and an empty key. It is a plain tuple because every save makes one for each parameter.
Name = tuple[str, str]


class Trainable:
    """A model less its frozen parameters, as `relight.trainable` gives it. It copies nothing."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.frozen_weights = FrozenWeights()

    def frozen(self) -> set[str]:
        """The keys of the parameters that are frozen at this moment."""
        return set(Anatomy(self.module).frozen())

    def __repr__(self) -> str:
        return f"relight.trainable({type(self.module).__name__})"


def contents(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields a live value and everything in its containers, with their paths.

    It leaves out scalars inside containers, and doesn't look inside an object that has a `state_dict`.
    """
    yield path, value
    if depth >= MAX_DEPTH or hasattr(value, "state_dict"):
        return
    is_record = values.is_dataclass(value) or values.is_named_tuple(value)
    entries = values.fields_of(value).items() if is_record else children(value)
    for key, child in entries:
        if type(child) not in values.SCALARS and child is not value:
            yield from contents(child, f"{path}/{key}", depth + 1)


class ComponentGraph:
    """The modules, optimizers and trainable tensors in a state, and how they relate. It changes none of them.

    One is made for each save or restore, on the thread that trains, and its answers hold for that moment only. Call
    `reshard_modules` on it before asking about parameters.

    Attributes:
        modules: The anatomy of each module, by its path in the state.
        optimizers: The optimizers, without the proxies that Accelerate and Lightning put around them.
        buckets: For each module's path, the gradient buckets of its DDP wrappers, once they have been recorded.
        is_saving: Whether the state is being saved. If not, a capture leaves out evidence that takes time to gather.
        incomplete: The paths of the tensors of which only some ranks have turned out to hold their shard. The
            gradient or optimizer state of a marked parameter is then saved as each rank's own.
        warnings: What the adapters have found that the user should hear of at a run's first save.
    """

    def __init__(self, state: Mapping[str, Any], is_saving: bool = False, incomplete: Collection[str] = ()) -> None:
        self.is_saving = is_saving
        self.incomplete = incomplete
        self.warnings: list[str] = []
        self.modules: dict[str, Anatomy] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self.buckets: dict[str, list[ddp.Buckets | None]] = {}
        self._loose_parameters: list[tuple[str, torch.Tensor]] = []
        self._anatomies: dict[nn.Module, Anatomy] = {}
        seen_at_depth_limit: set[int] = set()
        for name, component in state.items():
            for path, value in contents(component, name):
                if isinstance(value, nn.Module | Trainable):
                    self.modules[path] = self.anatomy(value)
                elif optimizers.is_optimizer(value):
                    self.optimizers.append(optimizers.unwrap(value))
                elif isinstance(value, torch.Tensor) and value.requires_grad:
                    self._loose_parameters.append((path, value))
                elif path.count("/") >= MAX_DEPTH:
                    # A cycle that branches would take for ever to walk. The encoder will refuse it by name.
                    if id(value) in seen_at_depth_limit:
                        break
                    seen_at_depth_limit.add(id(value))

    def anatomy(self, component: nn.Module | Trainable) -> Anatomy:
        """The anatomy of any module, whether or not it is in `modules`. It is worked out once."""
        module = component.module if isinstance(component, Trainable) else component
        if module not in self._anatomies:
            self._anatomies[module] = Anatomy(module)
        return self._anatomies[module]

    def record_buckets(self, buckets: dict[str, list[ddp.Buckets | None]]) -> None:
        """Keeps what `settle_buckets` returned, so that it is stored with each module."""
        self.buckets = buckets

    def parameters(self) -> Iterator[tuple[Name, torch.Tensor]]:
        """Yields the modules' parameters and the loose tensors that require a gradient, once under each name."""
        for path, anatomy in self.modules.items():
            for key, parameter in anatomy.parameters():
                yield (path, key), parameter
        for path, tensor in self._loose_parameters:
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
        """For each of FSDP1's parameters, by its `id`, the path of its module and the original parameters in it."""
        segments = {}
        for path, anatomy in self.modules.items():
            if fsdp1.is_used(anatomy):
                for parameter, originals in fsdp1.segments(anatomy).items():
                    segments[id(parameter)] = (path, originals)
        return segments

    @functools.cached_property
    def module_addresses(self) -> set[int]:
        """The addresses of the modules' parameters and persistent buffers."""
        addresses = set()
        for anatomy in self.modules.values():
            for _, tensor in (*anatomy.parameters(), *anatomy.buffers(persistent=True)):
                if not nn.parameter.is_lazy(tensor):
                    addresses.add(address_of(tensor))
        return addresses - {0}

    @functools.cached_property
    def offloaded(self) -> set[int]:
        """The `id` of each parameter that FSDP2 keeps on the host."""
        return {id(each) for anatomy in self.modules.values() for each in fsdp2.offloaded_parameters(anatomy)}

    def trained(self, even_if_frozen: bool = False) -> dict[str, torch.Tensor]:
        """Every tensor that may have a gradient, by path.

        A tied parameter goes by its first name. One that only an optimizer holds goes by its position among the
        parameters of all optimizers.
        """
        found = {}
        for (path, key), parameter in reversed(list(self.parameters())):
            if parameter.is_leaf or parameter.retains_grad:  # A loss requires a gradient, but never has one.
                found[id(parameter)] = (f"{path}/{key}", parameter)
        for position, parameter in enumerate(self._optimized_parameters()):
            found.setdefault(id(parameter), (str(position), parameter))
        return {path: parameter for path, parameter in found.values() if even_if_frozen or parameter.requires_grad}

    def gradients(self) -> dict[str, Any]:
        """The pending gradients by path. It refuses those that FSDP has yet to reduce, which can't be restored."""
        for path, anatomy in self.modules.items():
            if fsdp1.has_unreduced_gradients(anatomy) or fsdp2.has_unreduced_gradients(anatomy):
                advice = "Turn gradient synchronisation on for the last backward pass before a save."
                refuse(path, "holding gradients that FSDP has not reduced", advice)
        gradients: dict[str, Any] = {}
        for path, tensor in self.trained().items():
            if tensor.grad is None:
                continue
            if f"{GRADIENTS}/{path}" in self.incomplete and marks.of(tensor):
                gradients[path] = tensor.grad.detach()
                gradients[f"{path}/{marks.PLACE}"] = marks.place_of(tensor)
            else:
                gradients[path] = marks.like(tensor, tensor.grad.detach())
        return gradients

    def with_gradients(self) -> list[torch.Tensor]:
        """The parameters that have a gradient, each once."""
        held = [parameter for _, parameter in self._loose_parameters if parameter.is_leaf]
        held += self._optimized_parameters()
        for anatomy in self.modules.values():
            held += [parameter for _, parameter in anatomy.parameters()]
        return list({id(parameter): parameter for parameter in held if parameter.grad is not None}.values())

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)

    def replicas(self) -> dict[int, int]:
        """For the address of each parameter that DDP keeps equal, the family of ranks on which it is."""
        families: dict[int, int] = {}
        for anatomy in self.modules.values():
            for parameters, family in ddp.trusted_replicas(anatomy):
                families |= dict.fromkeys(addresses_of(parameters), family)
        return families

    def frozen(self) -> set[int]:
        """The addresses of the parameters that training leaves alone."""
        optimized = set(map(id, self._optimized_parameters()))
        addresses = set()
        for _, parameter in self.parameters():
            # With no optimizer in the state, there is no telling which parameters one leaves out.
            is_left_out = optimized and id(parameter) not in optimized
            if is_left_out or not parameter.requires_grad:
                addresses.add(address_of(parameter))
        return addresses

    def stepped(self) -> list[torch.Tensor]:
        """The tensors that only an optimizer's step should change: its parameters and its state.

        It leaves out those of a step that may be replayed from a graph, since no hook can hold that back.
        """
        found: list[torch.Tensor] = []
        replayed: set[int] = set()
        for optimizer in self.optimizers:
            if captured_graphs.may_be_replayed(optimizer):
                replayed.update(map(id, optimizers.parameters(optimizer)))
                continue
            found += optimizers.parameters(optimizer)
            states = [state for state in optimizers.local(optimizer).state.values() if isinstance(state, dict)]
            found += [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]
        if replayed:  # Two optimizers may share a parameter.
            return [tensor for tensor in found if id(tensor) not in replayed]
        return found

    def _optimized_parameters(self) -> list[torch.Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in optimizers.parameters(optimizer)]


def reshard_modules(graph: ComponentGraph) -> None:
    """Puts back FSDP2's sharded parameters, and marks that were lost. Call it before reading any parameter."""
    for path, anatomy in graph.modules.items():
        fsdp2.reshard(anatomy)
        marks.renew(anatomy, path)


def settle_buckets(graph: ComponentGraph, present: Collection[int]) -> dict[str, list[ddp.Buckets | None]]:
    """Has DDP regroup its gradients now if its next forward pass would, and returns the buckets by module path.

    Every one of the `present` ranks has to call it.
    """
    buckets = {}
    for path, anatomy in graph.modules.items():
        buckets[path] = [ddp.settle(wrapper, present) for wrapper in ddp.regrouping(anatomy)]
    return buckets


def addresses_of(tensors: list[torch.Tensor]) -> set[int]:
    """The `address_of` each tensor that has one. Training waits for this, so ordinary tensors get a short cut."""
    if set(map(type, tensors)) <= {torch.Tensor, nn.Parameter}:
        with contextlib.suppress(RuntimeError):  # One of them is sparse.
            return set(devices.addresses(tensors)) - {0}
    return set(map(address_of, tensors)) - {0}


def address_of(tensor: torch.Tensor) -> int:
    """The address of this rank's part of a dense tensor, or 0 for a tensor that has none."""
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        tensor = local_part(tensor)
        if type(tensor) is not torch.Tensor:
            return 0
    return devices.address(tensor) if tensor.layout is torch.strided else 0
