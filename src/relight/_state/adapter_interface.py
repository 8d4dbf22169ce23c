"""The two sides of an adapter: what it does for relight, and what it may ask of the restore planner.

An adapter saves and restores one kind of live object, such as a module or an optimizer. A new kind is one file in
`adapters/` with the three functions of `Adapter`, and one line in `_api/adapter_table.py`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from relight._base.boxes import Shape
from relight._base.tree import Node
from relight._source.stored_tensors import StoredTensor
from relight._state.component_graph import ComponentGraph
from relight._state.findings import Findings
from relight._state.parameter_flags import ParameterFlags
from relight._state.restore_options import Device, RestoreOptions
from relight._state.schedules import Schedules
from relight._state.stored_state import StoredState
from relight._state.thunks import Action, Thunk
from relight._torch.ddp import Buckets


class PlannedStateDict(NamedTuple):
    """A state dict that is planned for a user's own `load_state_dict`."""

    build: Thunk
    filled_in_place: list[torch.Tensor]  # The object's own tensors that are read into, for want of room for copies.


class Planner(Protocol):
    """All that an adapter may use of the restore planner.

    No method changes the live state or reads a tensor. A `plan_` method checks a stored value, reports to `findings`
    what doesn't fit, and queues the reads. The thunk that it returns may be called only inside the adapter's action.
    Every `path` is a path in the live state, and is what the user sees in messages.
    """

    @property
    def options(self) -> RestoreOptions:
        """What the caller of the restore asked for."""

    @property
    def graph(self) -> ComponentGraph:
        """How the live components relate, such as which module each of an optimizer's parameters belongs to."""

    @property
    def stored(self) -> StoredState:
        """The rest of the checkpoint, the user's renames, and what the format records."""

    @property
    def findings(self) -> Findings:
        """Where to report what doesn't fit, or makes the restore inexact."""

    @property
    def flags(self) -> ParameterFlags:
        """Where to report which parameters were frozen, or had gradients, in the saved run."""

    @property
    def schedules(self) -> Schedules:
        """Where optimizers and their schedulers meet, if the live hyperparameters are to win."""

    def afterwards(self, check: Action) -> None:
        """Has a check made once every component has been loaded."""

    def keep_strides(self, strides: Iterable[tuple[StoredTensor, Shape]]) -> None:
        """Says which strides some stored tensors are to have. Call it before planning them."""

    def plan_value(
        self,
        stored: Any,
        path: str,
        like: Any = None,
        *,
        in_place: bool = True,
        device: Device | None = None,
        owner: type | None = None,
    ) -> Thunk:
        """Plans any stored value, which comes back in new containers.

        `like` is a live value of the same structure, which gives classes, devices and sharding. If `in_place`, its
        tensors are read into where they fit. Tensors that have no counterpart in it go to `device`. `owner` is the
        class of the optimizer whose state it is, and lets its helper objects be rebuilt.
        """

    def plan_state_dict(self, stored: Any, path: str, like: Any) -> PlannedStateDict:
        """Plans a value as `plan_value` does, for a `load_state_dict` that relight knows nothing about.

        Such a method may clear its tensors before it copies, so it is given other tensors while there is room.
        """

    def plan_tensor(
        self, live: Any, stored: Any, path: str, *, owner: torch.Tensor | None = None, in_place: bool = True
    ) -> Thunk:
        """Plans a live tensor or `Sharded` whose shape and dtype the stored one has to match.

        `owner` is the parameter or buffer that `live` is a detached view of. Without `in_place`, the values are read
        into a new tensor like the live one.
        """

    def plan_parameter_state(self, parameter: torch.Tensor, live: Any, stored: StoredTensor, is_cast: bool) -> Thunk:
        """Plans a tensor of optimizer state, which gets the device, strides and sharding of its parameter.

        `live` is what the optimizer holds in its place now, or None. With `is_cast`, it gets the parameter's dtype too.
        """

    def plan_buckets(self, path: str, wrapper: torch.nn.Module, buckets: Buckets) -> None:
        """Plans to give a DDP wrapper the gradient buckets that it had. The ranks do that together, before reading."""

    def restored_form(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that tells a live one's device and shape after the restore.

        That is `tensor` itself, except for a meta or lazy one, whose real replacement is returned.
        """

    def replaces_tensors(self) -> bool:
        """Whether the restore gives new memory to any live tensor. The answer is final only inside an action."""


class Adapter(Protocol):
    """Saves and restores one kind of live object. A Python module with these three functions is an adapter too."""

    def matches(self, live: Any) -> bool:
        """Whether this adapter handles `live`."""

    def capture(self, live: Any, path: str, graph: ComponentGraph) -> Node:
        """Returns the state of `live`. Its tensors are the live ones, and not copies."""

    def plan_restore(self, live: Any, stored: Any, path: str, planner: Planner) -> Action:
        """Checks `stored` against `live` and asks `planner` for its tensors, without loading anything yet.

        The action that it returns loads the state. It is called once every tensor has been read, and not at all if
        the restore is refused. `stored` may come from another tool's file, so it can be anything.
        """


class AdapterTable:
    """Adapters in the order in which they are asked. The first one that matches an object handles it."""

    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self._adapters = tuple(adapters)

    def find(self, live: object) -> Adapter | None:
        """The adapter for `live`, or None if it is plain data."""
        for adapter in self._adapters:
            if adapter.matches(live):
                return adapter
        return None
