"""Sees through the wrappers that don't belong in a name: DDP, FSDP1, `torch.compile`, activation checkpointing."""

import collections
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from torch import Tensor, nn

T = TypeVar("T")

# Each wrapper, with the name under which it keeps the module inside it. The classes are known by name, because
# importing them all takes seconds.
_INNER = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
# The parts of a name that only a wrapper adds. A user's own submodule may be called "module".
WRAPPER_PARTS = frozenset(_INNER.values()) - {"module"}


class Stages(nn.Module):
    """Several modules whose keys together are one model's, as `relight.stages` gives them. It copies nothing."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        for number, module in enumerate(modules):
            self.add_module(f"_stage_{number}", module)


def _for_each_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function of a class. A model has thousands of modules, but few classes."""
    return functools.lru_cache(maxsize=4096)(function)


@_for_each_class
def torch_bases(cls: type) -> frozenset[str]:
    """Returns the names of torch's own classes among `cls` and its bases, for a check that needs no import."""
    return frozenset(base.__name__ for base in cls.__mro__ if base.__module__.partition(".")[0] == "torch")


@_for_each_class
def _inner_name(cls: type) -> str | None:
    """Returns the name under which a wrapper of this class keeps its module, or None if it isn't a wrapper."""
    for class_name, inner in _INNER.items():
        if class_name in torch_bases(cls):
            return inner
    return None


def unwrap(module: Any) -> Any:
    """Returns the module inside any outer wrappers. Wrappers around its children stay."""
    while inner := _inner_name(type(module)):
        module = module._modules[inner]
    return module


class Anatomy:
    """A model's submodules, under the names that they would have with no wrapper anywhere.

    Checkpoints use these names, so that a model can be restored under other wrappers than it was saved with. An anatomy
    lists the modules as they were when it was made, and making one changes nothing.

    Training waits while a save walks the model. So the loops here read the modules' private tables directly, which is
    much quicker than `named_modules` and its like.

    Attributes:
        root: The model, with its wrappers.
        modules: Each module that isn't a wrapper, parents first, with the prefix of its keys, such as "blocks.0.". A
            module that the model has under several names comes once under each.
        wrappers: Every wrapper in the model, parents first. A `Stages` is one, around several modules.
    """

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.modules: list[tuple[str, nn.Module]] = []
        self.wrappers: list[nn.Module] = []
        stack: list[tuple[str, Any]] = [("", root)]
        while stack:
            prefix, module = stack.pop()
            while inner := _inner_name(type(module)):
                self.wrappers.append(module)
                module = module._modules[inner]
            below = module._modules
            if type(module) is Stages:
                self.wrappers.append(module)
                stack += [(prefix, stage) for stage in reversed(below.values())]
                continue
            self.modules.append((prefix, module))
            if below:
                stack += [(f"{prefix}{name}.", child) for name, child in reversed(below.items()) if child is not None]

    @functools.cached_property
    def classes(self) -> set[type]:
        """The classes of `modules`, which are few."""
        return {type(module) for _, module in self.modules}

    def clean(self, key: str) -> str:
        """Removes the wrappers' parts from a key of the model's state dict, or of that dict's `_metadata`."""
        if not self.wrappers:
            return key
        module: Any = self.root
        kept = []
        for part in key.split("."):
            # Some wrappers leave their part in keys. Others take it out, and those are stepped through here.
            inner = _inner_name(type(module))
            while inner and inner != part:
                module = module._modules[inner]
                inner = _inner_name(type(module))
            is_wrappers_part = inner is not None or (type(module) is Stages and part in module._modules)
            if not is_wrappers_part:
                kept.append(part)
            if module is not None:
                module = module._modules.get(part)
        return ".".join(kept)

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yields each parameter with its name. A tied parameter comes once under each of its names."""
        for prefix, module in self.modules:
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    yield prefix + name, parameter

    def first_keys(self) -> dict[int, str]:
        """Returns the first name of each parameter, by its `id`."""
        keys: dict[int, str] = {}
        for prefix, module in self.modules:
            for name, parameter in module._parameters.items():
                keys.setdefault(id(parameter), prefix + name)
        keys.pop(id(None), None)
        return keys

    def frozen(self) -> list[str]:
        """Returns the names of the parameters that need no gradient. Every save asks, so this makes no calls."""
        return [
            prefix + name
            for prefix, module in self.modules
            for name, parameter in module._parameters.items()
            if parameter is not None and not parameter.requires_grad
        ]

    def parameters_with_attributes(self) -> list[nn.Parameter]:
        """Returns the parameters on which some library has hung attributes."""
        return [
            parameter
            for _, module in self.modules
            for parameter in module._parameters.values()
            if parameter is not None and parameter.__dict__
        ]

    def buffers(self, persistent: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields, with their names, either the buffers that a state dict has or those that it leaves out."""
        for prefix, module in self.modules:
            for name, buffer in module._buffers.items():
                is_persistent = name not in module._non_persistent_buffers_set
                if buffer is not None and is_persistent == persistent:
                    yield prefix + name, buffer

    def clashing_keys(self) -> list[str]:
        """Returns the keys under which two stages have different things."""
        if not any(type(wrapper) is Stages for wrapper in self.wrappers):
            return []
        with_extra_state = [
            (f"{prefix}_extra_state", module)
            for prefix, module in self.modules
            if _overrides_any(type(module), ("get_extra_state",))
        ]
        owners: dict[str, object] = {}
        entries = (*self.parameters(), *self.buffers(persistent=True), *with_extra_state)
        return list(dict.fromkeys(key for key, owner in entries if owners.setdefault(key, owner) is not owner))

    def wrapped_in(self, class_name: str) -> list[Any]:
        """Returns the wrappers that are instances of the torch class with this name."""
        return [wrapper for wrapper in self.wrappers if class_name in torch_bases(type(wrapper))]

    def state_dict(self) -> dict[str, Any]:
        """Returns what `root.state_dict()` does. If no module has code of its own for that, it is far quicker."""
        state = None if self.wrappers else self.plain_state_dict()
        return self.root.state_dict() if state is None else state

    def plain_state_dict(self) -> dict[str, Any] | None:
        """Returns the state dict under clean keys, or None if any code of a module's or a wrapper's would change it."""
        if any(map(_saves_itself, self.classes)) or not all(map(_adds_only_its_name, self.wrappers)):
            return None
        state: Any = collections.OrderedDict()
        versions = state._metadata = {}
        for prefix, module in self.modules:
            if module._state_dict_hooks or module._state_dict_pre_hooks or "state_dict" in module.__dict__:
                return None
            versions[prefix[:-1]] = {"version": module._version}
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    state[prefix + name] = parameter.detach()
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    state[prefix + name] = buffer.detach()
        return cast(dict[str, Any], state)

    def has_load_logic(self) -> bool:
        """Whether `load_state_dict` would do more than copy tensors."""
        return any(
            module._load_state_dict_pre_hooks
            or module._load_state_dict_post_hooks
            or module._state_dict_hooks
            or _saves_or_loads_itself(type(module))
            for _, module in self.modules
        )

    def rewriting(self) -> tuple[str, ...]:
        """Returns the prefixes of the modules in which code that isn't torch's sees a state dict before it is loaded.

        Such code may rewrite the values under that prefix.
        """
        prefixes = []
        for prefix, module in self.modules:
            hooks = module._load_state_dict_pre_hooks.values()
            functions = [*hooks, type(module)._load_from_state_dict, type(module).load_state_dict]
            if not all(belongs_to_torch(function) for function in functions):
                prefixes.append(prefix)
        return tuple(prefixes)

    def with_foreign_code(self) -> tuple[str, ...]:
        """Returns the prefixes of the modules in whose saving or loading code that isn't torch's takes part."""
        return tuple(
            prefix for prefix, module in self.modules if _has_foreign_methods(type(module)) or has_foreign_hooks(module)
        )

    def versions(self, stored: Any, prefix: str, live: Any) -> Any:
        """Returns the stored versions of the submodules, as `_metadata` for the live model's `load_state_dict`.

        Args:
            stored: The stored state dict. If it has no `_metadata`, the result is None.
            prefix: What the stored keys have before the model's own names.
            live: The live model's state dict. The result has the keys of its `_metadata`, with any wrappers' parts.
        """
        metadata = getattr(stored, "_metadata", None)
        if not isinstance(metadata, dict):
            return None
        versions = {}
        for live_key in getattr(live, "_metadata", {}):
            stored_key = (prefix + self.clean(live_key)).rstrip(".")
            entry = metadata.get(stored_key)
            if isinstance(entry, dict):
                versions[live_key] = dict(entry)
        return versions

    def repad(self) -> None:
        """Has FSDP2 renew its own padded view of each parameter. Call it after parameters have got new memory."""
        if any("FSDPModule" in torch_bases(type(module)) for _, module in self.modules):
            self.root._apply(lambda tensor: tensor)  # FSDP2 overrides `_apply`, and renews the views there.


def load_leniently(module: nn.Module, state: dict[str, Any]) -> Any:
    """Calls `load_state_dict`, with `strict=False` if it takes that. An override, such as an EMA's, may not."""
    try:
        inspect.signature(module.load_state_dict).bind(state, strict=False)
    except TypeError:
        return module.load_state_dict(state)
    return module.load_state_dict(state, strict=False)


def has_foreign_hooks(module: nn.Module) -> bool:
    """Whether a hook that isn't torch's runs when the module makes or loads a state dict."""
    tables = (module._state_dict_hooks, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks)
    return any(tables) and not all(belongs_to_torch(hook) for table in tables for hook in table.values())


@_for_each_class
def _has_foreign_methods(cls: Any) -> bool:
    saving = (cls.state_dict, cls._save_to_state_dict, cls.get_extra_state)
    loading = (cls.load_state_dict, cls._load_from_state_dict, cls.set_extra_state)
    return not all(map(belongs_to_torch, saving + loading))


def belongs_to_torch(function: Any) -> bool:
    """Whether a function, a method or a hook is torch's own code."""
    function = getattr(function, "hook", function)  # torch wraps the hooks that are given their module.
    function = getattr(function, "func", function)  # It may be a `functools.partial`.
    return str(getattr(function, "__module__", "")).startswith("torch.")


def _adds_only_its_name(wrapper: nn.Module) -> bool:
    """Whether a wrapper's state dict is that of its one module under longer keys, as DDP's is."""
    is_hooked = wrapper._state_dict_hooks or wrapper._state_dict_pre_hooks or "state_dict" in vars(wrapper)
    holds_more = wrapper._parameters or wrapper._buffers or len(wrapper._modules) != 1
    return not (is_hooked or holds_more or _saves_itself(type(wrapper)))


@_for_each_class
def _saves_itself(cls: type) -> bool:
    return _overrides_any(cls, ("state_dict", "_save_to_state_dict", "get_extra_state"))


@_for_each_class
def _saves_or_loads_itself(cls: type) -> bool:
    return _saves_itself(cls) or _overrides_any(cls, ("load_state_dict", "_load_from_state_dict", "set_extra_state"))


def _overrides_any(cls: type, methods: tuple[str, ...]) -> bool:
    return any(getattr(cls, method) is not getattr(nn.Module, method) for method in methods)
