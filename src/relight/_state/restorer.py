"""A restore from start to end: check everything, agree with the other ranks, read, and only then apply."""

import itertools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import msgspec
import torch

from relight._base.errors import CheckpointError, CorruptCheckpointError, StateMismatchError
from relight._base.memory import collector_paused
from relight._base.tree import children
from relight._ranks.world import Meeting, World
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state.adapter_interface import AdapterTable
from relight._state.component_graph import ComponentGraph, Trainable, reshard_modules
from relight._state.report import Restored, Thunk
from relight._state.restore_options import RestoreOptions
from relight._state.restore_planner import ABSENT, RestorePlanner
from relight._torch import ddp, devices, generators

PARTLY_LOADED = "The live state is partly loaded: restore again before using it."


@collector_paused()
def restore(
    state: MutableMapping[str, Any],
    adapters: AdapterTable,
    open_source: Callable[[], Source],
    options: RestoreOptions,
    meeting: Meeting,
) -> Restored:
    """If any rank finds corruption, every rank raises `CorruptCheckpointError`, and `meeting` can go on."""
    world = meeting.world
    with devices.inference_mode(False):  # training couldn't update a tensor that was made in that mode
        planner, thunks = _together(meeting, lambda: _plan(state, adapters, open_source(), options, world))
    source = planner.source
    _judge(planner, meeting)
    _regroup(planner, world)
    try:
        _together(meeting, lambda: _read(planner))
        with devices.inference_mode(any(map(torch.Tensor.is_inference, planner.written))):
            for name, thunk in thunks.items():
                if (value := thunk()) is not state.get(name, ABSENT) and name in state:
                    state[name] = value
    except CheckpointError as error:
        error.args = (f"{error} {PARTLY_LOADED}",)
        raise
    except Exception as error:  # a component's own `load_state_dict` refused
        raise StateMismatchError(
            f"Restoring {source.path} failed with {type(error).__name__}: {error}\n{PARTLY_LOADED}"
        ) from error
    if options.rng:
        _restore_generators(planner, world)
    elif not source.can_resume_exactly:
        planner.inexact(f"the global generators were not restored from this {source.format} checkpoint")
    _agree_on_exactness(planner, meeting)
    report = (planner.missing, planner.unexpected, planner.exact, planner.notes)
    return Restored(source.step or 0, source.epoch or 0, source.path, *report)


def _together(meeting: Meeting, work: Callable[[], Any]) -> Any:
    def first_damage(problems: list[str | None]) -> str | None:
        return next((f"{problem} (Found by rank {rank}.)" for rank, problem in enumerate(problems) if problem), None)

    try:
        result = work()
    except CorruptCheckpointError as error:
        meeting.decide(str(error), first_damage)
        raise
    if problem := meeting.decide(None, first_damage):
        raise CorruptCheckpointError(problem)
    return result


def _plan(
    state: Mapping[str, Any], adapters: AdapterTable, source: Source, options: RestoreOptions, world: World
) -> tuple[RestorePlanner, dict[Any, Thunk]]:
    same_ranks = source.world_size in (None, world.size)
    graph = ComponentGraph(state)
    reshard_modules(graph)
    planner = RestorePlanner(source, state, adapters, graph, options, world.rank if same_ranks else None)
    thunks: dict[Any, Thunk] = {}
    try:
        # Modules first, since they claim their tensors; optimizers last, so that no scheduler's load moves a rate.
        for name in sorted(state, key=lambda name: _order(state[name])):
            stored = planner.find(planner.names.component(name))
            if stored is ABSENT and options.resuming and source.partial:
                planner.missing.append(name)
                planner.inexact(f"{name} is not in this partial checkpoint")
            elif stored is ABSENT:
                planner.absent(name)
            else:
                thunks[name] = planner.component(state[name], stored, name)
        thunks[None] = _gradients(planner)
        _compare_twins(planner)
        _note_circumstances(planner, state, world)
        planner.generators = source.generators(0 if planner.rank is None else world.rank) if options.rng else None
    finally:
        source.finish()
    return planner, thunks


def _order(component: Any) -> int:
    if isinstance(component, torch.nn.Module | Trainable):
        return 0
    return 2 if isinstance(component, torch.optim.Optimizer) else 1


def _gradients(planner: RestorePlanner) -> Thunk:
    # They belong to a step in progress, so only a restore that goes on with that step wants them.
    stored = planner.source.gradients(planner.rank) if planner.graph.optimizers or planner.options.rng else None
    if stored is None or planner.is_per_rank(stored, "the pending gradients"):
        return lambda: None
    pending: list[tuple[torch.Tensor, Thunk]] = []
    for path, parameter in planner.graph.trained().items():
        gradient = stored.get(planner.names.stored(path))
        future = planner.future(parameter)
        if not isinstance(gradient, StoredTensor):
            pending.append((parameter, planner.rebuild(gradient, path, device=future.device)))
        elif (gradient.shape, gradient.dtype) == (tuple(future.shape), future.dtype):
            pending.append((parameter, planner.companion(future, parameter.grad, gradient)))
        else:
            planner.mismatch(f"{path}.grad", f"stored {gradient}, which doesn't fit the parameter")

    def apply() -> None:
        for parameter, thunk in pending:
            parameter.grad = thunk()

    return apply


def _compare_twins(planner: RestorePlanner) -> None:
    """Some tools store a tied weight once for each name. If the copies differ, the live tie would lose one."""
    for path, first, second in planner.twins:
        slabs = zip(planner.source.stream(first), planner.source.stream(second), strict=False)
        alike = (first.dtype, first.shape) == (second.dtype, second.shape)
        if not (alike and all(torch.equal(_bytes(a), _bytes(b)) for (_, a), (_, b) in slabs)):
            planner.mismatch(path, "tied to another tensor in the live state, but stored with other values")


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)


def _note_circumstances(planner: RestorePlanner, state: Mapping[str, Any], world: World) -> None:
    source = planner.source
    if any(path in state for path in planner.missing):
        taken = {planner.names.component(name) for name in state}
        free = [name for name in source.components if name not in taken]
        planner.advice.append(f"The checkpoint has: {', '.join(source.components)}.")
        if free and (lost := [name for name in state if planner.find(planner.names.component(name)) is ABSENT]):
            example = {name: _likeliest(name, state[name], free, planner) for name in lost}
            planner.advice.append(f"To take one of those, pass for example rename={example}.".replace("'", '"'))
    for note in source.notes:
        planner.inexact(note)
    if planner.rank is None:
        planner.inexact(f"saved by {source.world_size} ranks and restored on {world.size}, so sums and batches differ")
    elif world.size > 1 and not all(stored.was_held(box, world.rank) for stored, box, _ in planner.requests):
        planner.inexact("the tensors were split among the ranks in another way, so sums differ")
    if buffers := planner.first_ranks_buffers:
        planner.inexact(f"buffers that differed between ranks are rank 0's: {_some(buffers)}")
    if not source.can_resume_exactly or planner.options.resuming:
        used = [planner.names.component(name) + "/" for name in state]
        planner.left_over = [name for name in source.components if not any(u.startswith(name + "/") for u in used)]


def _likeliest(name: str, live: Any, free: list[str], planner: RestorePlanner) -> str:
    """The stored part that has the most keys in common with a live component."""
    keys = set(live.state_dict()) if hasattr(live, "state_dict") else set()

    def likeness(candidate: str) -> tuple[int, bool]:
        stored = planner.find(candidate)
        stored = getattr(stored, "state", stored)
        return len(keys & stored.keys()) if isinstance(stored, dict) else -1, name in candidate or candidate in name

    below = [f"{part}/{key}" for part in free for key, _ in itertools.islice(children(planner.find(part)), 16)]
    return max([*free, *(path for path in below if likeness(path)[0] > 0)], key=likeness)


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _judge(planner: RestorePlanner, meeting: Meeting) -> None:
    """Raises, before anything has changed on any rank, unless the checkpoint fits well enough."""
    unexpected = planner.unexpected = _taken_by_none(planner.unexpected, meeting)
    if left_over := _taken_by_none(planner.left_over, meeting):
        planner.inexact(f"not carried over: {_some(left_over)}")
    strict = planner.options.strict
    if (planner.problems or unexpected) and (strict or not planner.fitted):
        raise planner.error(planner.source.path, strict)
    meeting.barrier()
    for path, problem in planner.problems:
        planner.inexact(f"{path}: {problem}")
    if unexpected:
        planner.inexact(f"not in the live state: {_some(unexpected)}")


def _taken_by_none(paths: list[str], meeting: Meeting) -> list[str]:
    """A pipeline stage takes only its own part of a checkpoint."""

    def intersect(groups: list[tuple[list[int], bytes]]) -> list[str]:
        return sorted(set.intersection(*(set(msgspec.msgpack.decode(message)) for _, message in groups)))

    if meeting.world.size == 1:
        return sorted(paths)
    return meeting.decide_on_distinct(msgspec.msgpack.encode(sorted(paths)), intersect)


def _regroup(planner: RestorePlanner, world: World) -> None:
    for path, wrapper, buckets in planner.buckets:
        if not ddp.regroup(wrapper, buckets, world.members):
            planner.inexact(
                f"{path}: DDP could not be given the gradient buckets that it had, so its first step sums in another "
                "order. With find_unused_parameters=True it never changes them"
            )


def _read(planner: RestorePlanner) -> None:
    devices.mark_changed(planner.written)
    try:
        planner.source.fill(planner.requests)
        if planner.has_loose_tensors:
            _check_overlaps(planner)
    finally:
        planner.source.finish()


def _check_overlaps(planner: RestorePlanner) -> None:
    """Views of one buffer can each keep their values only if they overlapped in the same way when they were saved."""
    for stored, target in planner.overlapping():
        for box, values in planner.source.stream(stored):
            live = target.detach()[box.slices()].cpu().resolve_conj().resolve_neg()
            if not torch.equal(_bytes(live), _bytes(values.to(live.dtype))):
                raise StateMismatchError(
                    f"A live tensor of shape {list(target.shape)} shares memory with another, but the checkpoint "
                    "has different values for the two. Give each its own memory, with clone()."
                )


def _agree_on_exactness(planner: RestorePlanner, meeting: Meeting) -> None:
    def first(notes: list[str | None]) -> str | None:
        return next((f"on rank {rank}, {note}" for rank, note in enumerate(notes) if note), None)

    note = meeting.decide(None if planner.exact else _some(planner.notes), first)
    if note and planner.exact:
        planner.inexact(note)


def _restore_generators(planner: RestorePlanner, world: World) -> None:
    states = planner.generators
    if states is None:
        planner.inexact("the checkpoint holds no state of the global generators")
    elif planner.rank is None:
        generators.derive(states, world.rank)
        planner.inexact("each rank's global generators start a new, reproducible stream")
    else:
        for note in generators.restore(states):
            planner.inexact(note)
