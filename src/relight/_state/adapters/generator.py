"""Random generators of torch, NumPy and Python."""

import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from relight._base.tree import Node
from relight._source.stored_tensors import StoredTensor
from relight._state.component_graph import ComponentGraph

if TYPE_CHECKING:
    from relight._state.restore_planner import RestorePlanner

_CLASSES = (torch.Generator, random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)


def matches(live: Any) -> bool:
    return isinstance(live, _CLASSES) and not isinstance(live, random.SystemRandom)


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    state: Any
    if isinstance(live, torch.Generator):
        return Node("generator", f"torch.Generator on {live.device.type}", live.get_state())
    if isinstance(live, random.Random):
        return Node("generator", "random.Random", live.getstate())
    state = live.get_state(legacy=False) if isinstance(live, np.random.RandomState) else _bits(live).state
    kind = "RandomState" if isinstance(live, np.random.RandomState) else "generator"
    return Node("generator", f"NumPy {state['bit_generator']} {kind}", state)


def fit(live: Any, stored: Any, path: str, planner: "RestorePlanner") -> Callable[[], None]:
    name = capture(live, path, planner.graph).name
    bare_state = isinstance(live, torch.Generator) and isinstance(stored, StoredTensor)  # from another tool's file
    if not bare_state and not (isinstance(stored, Node) and stored.kind == "generator" and stored.name == name):
        return planner.differs(path, stored, name)
    state = planner.rebuild(stored if bare_state else stored.state, path)

    def apply() -> None:
        if isinstance(live, torch.Generator):
            live.set_state(state().cpu())
        elif isinstance(live, random.Random):
            live.setstate(state())
        elif isinstance(live, np.random.RandomState):
            live.set_state(state())
        else:
            _bits(live).state = state()

    return apply


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)
