"""Checks the user's `state` argument, and captures it together with the rest of a run's state.

`state` is a mapping or a dataclass instance. Each of its entries is called a component.
"""

import dataclasses
import warnings
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any, cast

from relight._base.errors import CheckpointWarning
from relight._ranks.world import World
from relight._source.metadata import FILES, GENERATORS, GRADIENTS
from relight._state import values
from relight._state.adapter_interface import AdapterTable
from relight._state.capture import Captured, EncodingCache, capture
from relight._state.component_graph import ComponentGraph, reshard_modules, settle_buckets
from relight._torch import generators


class _Fields(MutableMapping[str, Any]):
    """A dataclass instance seen as a mapping. Setting an item sets the field."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance

    def __getitem__(self, name: str) -> Any:
        return values.fields_of(self._instance)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._instance, name, value)

    def __delitem__(self, name: str) -> None:
        raise TypeError("a dataclass keeps its fields")

    def __iter__(self) -> Iterator[str]:
        return iter(values.fields_of(self._instance))

    def __len__(self) -> int:
        return len(dataclasses.fields(self._instance))


def components_of(state: Any, changing: bool) -> MutableMapping[str, Any]:
    """Checks `state` and returns it as a mapping. `changing` says that a restore will assign to its entries."""
    if values.is_dataclass(state):
        if changing and state.__dataclass_params__.frozen:
            raise TypeError("state is a frozen dataclass, so a restore couldn't update it")
        state = _Fields(state)
    required = MutableMapping if changing else Mapping
    if not isinstance(state, required):
        raise TypeError(f'state must be a dict, as in {{"model": model}}, or a dataclass; not {type(state).__name__}')
    for name in state:
        if not isinstance(name, str):
            raise TypeError(f"the names in state must be strings, not {name!r}")
        if name in ("", GENERATORS, GRADIENTS, FILES) or not name.isprintable():
            raise ValueError(f"{name!r} can't be the name of a component")
    return cast(MutableMapping[str, Any], state)


def capture_run(
    state: Mapping[str, Any],
    adapters: AdapterTable,
    world: World,
    only: Collection[str] | None = None,
    gradients: bool = False,
    cache: EncodingCache | None = None,
    incomplete: Collection[str] = (),
) -> Captured:
    """Captures the components for a save, with the global generators and, if asked for, the pending gradients.

    It first brings FSDP2 and DDP to rest, so every rank of `world` has to call it. `only` names the components of a
    partial checkpoint, which holds no gradients. `incomplete` is as for `ComponentGraph`.
    """
    graph = ComponentGraph(state, is_saving=True, incomplete=incomplete)
    reshard_modules(graph)
    graph.record_buckets(settle_buckets(graph, world.members))
    chosen = {name: component for name, component in state.items() if only is None or name in only}
    chosen[GENERATORS] = generators.capture()
    if gradients and only is None:
        chosen[GRADIENTS] = graph.gradients()
    captured = capture(chosen, adapters, graph, cache=cache)
    warned = cache.warned if cache else set()
    for warning in graph.warnings:
        if warning not in warned:
            warned.add(warning)
            warnings.warn(warning, CheckpointWarning, stacklevel=2)
    return captured


def with_side_files(captured: Captured, files: Mapping[str, Any]) -> Captured:
    """Adds side files, each a vector of bytes, to what has been captured."""
    if not files:
        return captured
    added = capture({FILES: files}, AdapterTable())
    return dataclasses.replace(
        captured,
        trees=captured.trees | added.trees,
        leaves=captured.leaves + added.leaves,
        data=captured.data + added.data,
        components=captured.components + added.components,
    )


def rehearse(state: Mapping[str, Any], adapters: AdapterTable, cache: EncodingCache | None = None) -> Captured:
    """Captures the components without saving them, to raise now what a save would raise hours later.

    Like a save, it first has FSDP2 reshard its parameters.
    """
    graph = ComponentGraph(state)
    reshard_modules(graph)
    return capture(state, adapters, graph, rehearsal=True, cache=cache)
