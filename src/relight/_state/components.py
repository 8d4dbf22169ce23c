"""The user's `state`: a mapping or a dataclass instance, from names to components."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any, cast

from relight._ranks.world import World
from relight._source.metadata import GENERATORS, GRADIENTS
from relight._state import values
from relight._state.adapter_interface import AdapterTable
from relight._state.capture import Captured, EncodingCache, capture
from relight._state.component_graph import ComponentGraph, reshard_modules
from relight._torch import generators


class _Fields(MutableMapping[str, Any]):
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
    if values.is_dataclass(state):
        if changing and state.__dataclass_params__.frozen:
            raise TypeError("state is a frozen dataclass, so a restore couldn't update it")
        state = _Fields(state)
    if not isinstance(state, MutableMapping if changing else Mapping):
        raise TypeError(f'state must be a dict, as in {{"model": model}}, or a dataclass; not {type(state).__name__}')
    for name in state:
        if not isinstance(name, str):
            raise TypeError(f"the names in state must be strings, not {name!r}")
        if name in ("", GENERATORS, GRADIENTS) or not name.isprintable():
            raise ValueError(f"{name!r} can't be the name of a component")
    return cast(MutableMapping[str, Any], state)


def capture_run(
    state: Mapping[str, Any],
    adapters: AdapterTable,
    world: World,
    only: Collection[str] | None = None,
    gradients: bool = False,
    cache: EncodingCache | None = None,
) -> Captured:
    """The components, and what belongs to the run but to none of them."""
    graph = ComponentGraph(state)
    reshard_modules(graph)
    graph.settle_buckets(world.members)
    chosen = {name: component for name, component in state.items() if only is None or name in only}
    chosen[GENERATORS] = generators.capture()
    if gradients and only is None:
        chosen[GRADIENTS] = graph.gradients()
    return capture(chosen, adapters, graph, cache=cache)


def rehearse(state: Mapping[str, Any], adapters: AdapterTable) -> Captured:
    """Raises now what a save would raise hours later."""
    graph = ComponentGraph(state)
    reshard_modules(graph)
    return capture(state, adapters, graph, rehearsal=True)
