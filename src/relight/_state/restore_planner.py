"""Plans a restore: pairs each live component with its stored value, and hands the pair to whoever knows its kind.

Planning changes nothing in the live state. It yields a list of reads, and thunks to be called after those.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from relight._base.boxes import Shape
from relight._base.tree import PerRank, differences
from relight._source.stored_tensors import StoredTensor
from relight._state.adapter_interface import Adapter, AdapterTable, PlannedStateDict
from relight._state.component_graph import ComponentGraph, Trainable
from relight._state.findings import Findings, summary
from relight._state.live_classes import LiveClasses
from relight._state.parameter_flags import ParameterFlags, gradient_dtype
from relight._state.restore_options import Device, RestoreOptions
from relight._state.schedules import Schedules
from relight._state.stored_state import ABSENT, StoredState
from relight._state.tensor_targets import TensorTargets, Tie
from relight._state.thunks import Action, Thunk, do_nothing, given
from relight._state.value_planner import Mode, ValuePlanner
from relight._torch import marks
from relight._torch.ddp import Buckets


class StoredBuckets(NamedTuple):
    """The gradient buckets that a DDP wrapper had when it was saved."""

    path: str
    wrapper: torch.nn.Module
    buckets: Buckets


class RestorePlan(NamedTuple):
    """What is left to do on this rank once the checkpoint has been compared with the live state."""

    buckets: Sequence[StoredBuckets]
    targets: TensorTargets  # Holds the reads.
    may_overlap: bool  # Whether targets may share memory in ways that only the values can show to be harmless.
    components: dict[str, Thunk]  # The new value of each component, in the order in which to ask for them.
    last_steps: Sequence[Action]  # What needs every component to be loaded: schedules, gradients and checks.


class _PlannedObject(NamedTuple):
    live: Any  # Holding it keeps another object from getting its `id`.
    stored: Any
    path: str


class RestorePlanner:
    """Plans one restore on one rank, and is the `Planner` that adapters see, where their methods are described.

    It hands plain data to a `ValuePlanner` and the choice of memory to `TensorTargets`. It owns the record of which
    stateful objects have been planned, and the DDP buckets to put back.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        graph: ComponentGraph,
        stored: StoredState,
        adapters: AdapterTable,
        options: RestoreOptions,
        findings: Findings,
    ) -> None:
        self.options = options
        self.graph = graph
        self.stored = stored
        self.findings = findings
        self.flags = ParameterFlags(graph, options, findings)
        self.schedules = Schedules(findings)
        self._checks: list[Action] = []
        self._state = state
        self._planned: dict[int, _PlannedObject] = {}
        self._buckets: list[StoredBuckets] = []
        self._targets = TensorTargets(stored.source, graph, options, findings)
        self._values = ValuePlanner(
            stored=stored,
            graph=graph,
            adapters=adapters,
            classes=LiveClasses(state.values()),
            findings=findings,
            targets=self._targets,
            # A reference cycle would keep every tensor of the restore alive until the garbage collector runs.
            stateful=weakref.proxy(self),
        )

    def plan(self) -> RestorePlan:
        """Plans every component and the pending gradients. Call it once."""
        components = {}
        for name in sorted(self._state, key=lambda name: _turn(self._state[name])):
            stored = self.stored.find_component(name)
            if stored is not ABSENT:
                components[name] = self._values.plan_component(self._state[name], stored, name)
            elif self.options.resuming and self.stored.source.partial:
                self.findings.unfilled(name, "is not in this partial checkpoint")
            else:
                self.findings.absent(name)
        last_steps = [self.schedules.settle, self.flags.settle_freezing, self._plan_gradients(), *self._checks]
        return RestorePlan(self._buckets, self._targets, self._values.has_loose_tensors, components, last_steps)

    def plan_stateful(self, adapter: Adapter, live: Any, stored: Any, path: str) -> Thunk:
        """Plans an object through its adapter. One that is in several places of the state is loaded once."""
        if isinstance(stored, PerRank) and self.stored.is_per_rank(stored):
            self.findings.per_rank(path)
            return given(live)
        if id(live) in self._planned:
            self._expect_same_state(self._planned[id(live)], stored, path)
            return given(live)
        self._planned[id(live)] = _PlannedObject(live, stored, path)
        load = adapter.plan_restore(live, stored, path, self)

        def load_and_return() -> Any:
            load()
            return live

        return load_and_return

    def afterwards(self, check: Action) -> None:
        self._checks.append(check)

    def keep_strides(self, strides: Iterable[tuple[StoredTensor, Shape]]) -> None:
        for stored, wanted in strides:
            self._targets.keep_strides(stored, wanted)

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
        if like is None and isinstance(stored, StoredTensor):
            # An optimizer asks this for the step counter of each of thousands of parameters, and it needs no walk.
            self.findings.fits()
            return given(self._targets.new_target(stored, device=device))
        return self._values.plan_like(
            like, stored, path, Mode(is_live=False, in_place=in_place, device=device, owner=owner)
        )

    def plan_state_dict(self, stored: Any, path: str, like: Any) -> PlannedStateDict:
        claimed_before = len(self._targets.claimed_tensors)
        build = self._values.plan_like(like, stored, path, Mode(is_live=False, prefer_copies=True))
        return PlannedStateDict(build, self._targets.claimed_tensors[claimed_before:])

    def plan_tensor(
        self, live: Any, stored: Any, path: str, *, owner: torch.Tensor | None = None, in_place: bool = True
    ) -> Thunk:
        return self._values.plan_tensor(live, stored, path, owner, in_place)

    def plan_parameter_state(self, parameter: torch.Tensor, live: Any, stored: StoredTensor, is_cast: bool) -> Thunk:
        return self._targets.plan_companion(parameter, live, stored, is_cast)

    def plan_buckets(self, path: str, wrapper: torch.nn.Module, buckets: Buckets) -> None:
        self._buckets.append(StoredBuckets(path, wrapper, buckets))

    def restored_form(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._targets.restored_form(tensor)

    def replaces_tensors(self) -> bool:
        return self._targets.has_replacements()

    def _expect_same_state(self, first: _PlannedObject, stored: Any, path: str) -> None:
        """Checks that an object which is in two places was stored alike in both, since it can take only one state."""
        pairs = list(differences(first.stored, stored))
        only_tensors_differ = all(isinstance(value, StoredTensor) for pair in pairs for value in pair)
        if only_tensors_differ:  # They may yet have the same values, which is checked once planning is done.
            for ours, theirs in pairs:
                self._targets.add_tie(Tie(path, ours, theirs))
        else:
            problem = f"the same object as {first.path} in the live state, but stored with another state"
            self.findings.mismatch(path, problem)

    def _plan_gradients(self) -> Action:
        """Plans the gradients of a checkpoint that was saved in the middle of gradient accumulation."""
        # They belong to a step in progress, so only a restore that goes on with that step wants them.
        continues_training = bool(self.graph.optimizers) or self.options.rng
        if not continues_training:
            return self.flags.settle_gradients
        gradients = self.stored.source.gradients(self.stored.rank)
        if gradients is None:
            return self.flags.settle_gradients
        if self.stored.is_per_rank(gradients):
            self.findings.per_rank("the pending gradients")
            return do_nothing
        planned: list[tuple[torch.Tensor, Thunk]] = []
        for path, parameter in self.graph.trained(even_if_frozen=True).items():
            stored = gradients.get(self.stored.renames.stored_path(path))
            if not parameter.requires_grad and (stored is None or not self.options.resuming):
                continue  # A resume may be about to unfreeze it.
            restored = self.restored_form(parameter)
            place = gradients.get(f"{self.stored.renames.stored_path(path)}/{marks.PLACE}")
            shape = marks.stored_shape(parameter, restored, place)
            if not isinstance(stored, StoredTensor):  # It is sparse, or the parameter had no gradient.
                planned.append((parameter, self.plan_value(stored, path, device=restored.device)))
            elif stored.shape == shape and gradient_dtype(restored) in (stored.dtype, None):
                gradient = self._targets.plan_companion(parameter, parameter.grad, stored, is_cast=False)
                planned.append((parameter, gradient))
            else:
                description = f"{summary(stored)} of shape {list(stored.shape)}"
                self.findings.mismatch(f"{path}.grad", f"stored {description}, which doesn't fit the parameter")

        def set_gradients() -> None:
            for parameter, gradient in planned:
                parameter.grad = gradient()

        return set_gradients


def _turn(component: Any) -> int:
    """Orders the components for planning and for loading.

    Modules go first, so that they claim their own tensors. Optimizers go last, so that loading a scheduler can't
    change a learning rate that has been restored.
    """
    if isinstance(component, torch.nn.Module | Trainable):
        return 0
    if isinstance(component, torch.optim.Optimizer):
        return 2
    return 1
