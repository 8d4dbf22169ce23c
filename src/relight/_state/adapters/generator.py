"""The adapter for random generators of torch, NumPy and Python."""

import random
from typing import Any

import numpy as np
import torch

from relight._base.tree import Node
from relight._source.stored_tensors import StoredTensor
from relight._state.adapter_interface import Planner
from relight._state.component_graph import ComponentGraph
from relight._state.thunks import Action, do_nothing

_CLASSES = (torch.Generator, random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)


def matches(live: Any) -> bool:
    # `SystemRandom` draws from the operating system, and has no state.
    return isinstance(live, _CLASSES) and not isinstance(live, random.SystemRandom)


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    """The node's name tells the algorithm or the device, since a state suits only a generator of the same."""
    if isinstance(live, torch.Generator):
        return Node("generator", f"torch.Generator on {live.device.type}", live.get_state())
    if isinstance(live, random.Random):
        return Node("generator", "random.Random", live.getstate())
    state: Any
    if isinstance(live, np.random.RandomState):
        state = live.get_state(legacy=False)
        return Node("generator", f"NumPy {state['bit_generator']} RandomState", state)
    state = _bit_generator(live).state
    return Node("generator", f"NumPy {state['bit_generator']} generator", state)


def plan_restore(live: Any, stored: Any, path: str, planner: Planner) -> Action:
    name = capture(live, path, planner.graph).name
    if isinstance(live, torch.Generator) and isinstance(stored, StoredTensor):  # Other tools store the bare state.
        state = planner.plan_value(stored, path)
    elif isinstance(stored, Node) and stored.kind == "generator" and stored.name == name:
        state = planner.plan_value(stored.state, path)
    else:
        planner.findings.differs(path, stored, name)
        return do_nothing
    return lambda: _set_state(live, state())


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        _bit_generator(generator).state = state


def _bit_generator(generator: Any) -> Any:
    """The object that holds the state of a NumPy `Generator` or `BitGenerator`."""
    return getattr(generator, "bit_generator", generator)
