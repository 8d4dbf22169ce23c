"""The adapter for random generators of torch, NumPy and Python."""

import math
import random
from typing import Any

import numpy as np
import torch

from relight._base.boxes import Box
from relight._base.tree import Node, map_tree, walk
from relight._source.source import Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._state import values
from relight._state.adapter_interface import Planner
from relight._state.component_graph import ComponentGraph
from relight._state.thunks import Action, do_nothing
from relight._torch.generator_checks import require_sound

# A state is read while the restore is planned, so a tensor that is too large to be one must be refused unread.
_MAX_ELEMENTS = 1 << 16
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
        tree = stored
    elif isinstance(stored, Node) and stored.kind == "generator" and stored.name == name:
        tree = stored.state
    else:
        planner.findings.differs(path, stored, name)
        return do_nothing
    if planner.stored.is_per_rank(tree):
        planner.findings.per_rank(path)
        return do_nothing
    if any(isinstance(value, StoredTensor) and math.prod(value.shape) > _MAX_ELEMENTS for _, value in walk(tree)):
        planner.findings.mismatch(path, "its state is not valid (it is far too large)")
        return do_nothing
    # The state is small, and only its values can show whether it is safe to use.
    state = _read(planner.stored.source, tree)
    try:
        require_sound(live, state)
    except ValueError as error:
        planner.findings.mismatch(path, str(error))
        return do_nothing
    planner.findings.fits()
    return lambda: _set_state(live, state)


def _read(source: Source, tree: Any) -> Any:
    """Reads a stored state now. Finishing the source, which ranks may have to do together, is left to the restore."""

    def build(value: Any) -> Any:
        if isinstance(value, StoredTensor):
            target = values.allocate(value, "cpu", source.path)
            source.fill([Request(value, Box.whole(value.shape), target)])
            return target
        if isinstance(value, Node):
            return values.build(value, None, source.path)
        return value

    return map_tree(build, tree)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        _bit_generator(generator).state = state


def _bit_generator(generator: Any) -> Any:
    """The object that holds the state of a NumPy `Generator` or `BitGenerator`."""
    return getattr(generator, "bit_generator", generator)
