"""A restore from start to end: check everything, agree with the other ranks, read, and only then apply."""

import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch

from relight._base.errors import CheckpointError, CorruptCheckpointError, StateMismatchError
from relight._base.memory import collector_paused
from relight._base.text import shorten
from relight._ranks.host_links import linked
from relight._ranks.world import Meeting, World
from relight._source.source import Source
from relight._state import restore_notes, tie_checks
from relight._state.adapter_interface import AdapterTable
from relight._state.component_graph import ComponentGraph, reshard_modules
from relight._state.findings import Findings
from relight._state.pretrained.buffers import fill_buffers, plan_buffers
from relight._state.pretrained.restoring import translated
from relight._state.report import Restored
from relight._state.restore_options import RestoreOptions
from relight._state.restore_planner import RestorePlan, RestorePlanner
from relight._state.stored_state import StoredState
from relight._state.transforms import checks
from relight._state.transforms.source import TransformedSource
from relight._torch import ddp, devices, generators, marks

T = TypeVar("T")

PARTLY_LOADED = "The live state is partly loaded: restore again before using it."


class _Prepared(NamedTuple):
    """What one rank knows once it has opened the checkpoint and planned the restore."""

    stored: StoredState
    plan: RestorePlan
    findings: Findings
    generator_states: dict[str, Any] | None  # None if they weren't asked for, or the checkpoint has none.
    left_over: list[str]  # The stored components that weren't asked for, where that is worth a note.
    real_tensors: checks.RealTensors  # Those that a transform mixes into replicas.


@collector_paused()
def restore(
    state: MutableMapping[str, Any],
    adapters: AdapterTable,
    open_source: Callable[[], Source],
    options: RestoreOptions,
    meeting: Meeting,
) -> Restored:
    """Fills `state` from the checkpoint that `open_source` opens. Every rank of `meeting` has to call it.

    No value changes on any rank until all have found that the checkpoint fits. An error after that point ends in
    `PARTLY_LOADED`. If any rank finds corruption, every rank raises `CorruptCheckpointError`, and `meeting` can go on
    to try another checkpoint.
    """
    world = meeting.world
    with devices.inference_mode(False):  # Training couldn't update a tensor that was made in inference mode.
        prepared = _sharing_corruption(meeting, lambda: _prepare(state, adapters, open_source(), options, world))
    source = prepared.stored.source
    plan = prepared.plan
    findings = prepared.findings

    _agree_to_go_on(prepared, options.strict, meeting)
    _restore_buckets(plan, world, findings)
    ddp.forget_wrappers()
    try:
        _sharing_corruption(meeting, lambda: _read(source, plan, meeting))
        _apply(plan, state)
    except CheckpointError as error:
        error.args = (f"{error} {PARTLY_LOADED}",)
        raise
    except Exception as error:  # A component's own `load_state_dict` refused.
        raise StateMismatchError(
            f"Restoring {source.path} failed with {type(error).__name__}: {error}\n{PARTLY_LOADED}"
        ) from error

    if options.rng:
        _restore_generators(prepared, world)
    elif not source.can_resume_exactly:
        findings.inexact(f"the global generators were not restored from this {source.format} checkpoint")
    _agree_on_exactness(findings, meeting)
    return findings.report()


def _prepare(
    state: Mapping[str, Any], adapters: AdapterTable, source: Source, options: RestoreOptions, world: World
) -> _Prepared:
    """Plans this rank's part of the restore, and gathers everything that there is to say about it."""
    graph = ComponentGraph(state)
    reshard_modules(graph)
    stored = StoredState(source, world, options.rename)
    findings = Findings(source)
    real_tensors = []
    try:
        if options.transform or marks.in_use():  # A marked tensor takes a slice, which only such a source can read.
            live = checks.live_optimizers(state, graph, stored.renames)
            source = TransformedSource(source, options.transform or {}, stored.rank, is_for_restore=True, live=live)
            stored = StoredState(source, world, options.rename)
        if (translation := translated(stored, graph, findings)) is not source:
            stored = StoredState(translation, world, options.rename)
        buffers = plan_buffers(graph, findings)
        plan = RestorePlanner(state, graph, stored, adapters, options, findings).plan()
        plan = plan._replace(last_steps=[functools.partial(fill_buffers, buffers, plan.targets), *plan.last_steps])
        if isinstance(source, TransformedSource):
            checks.report(source, graph, findings)
            real_tensors = checks.real_tensors(source, graph, stored.renames) if world.size > 1 else []
        tie_checks.report_unequal_ties(stored.source, plan.targets, findings)
        restore_notes.advise_on_missing_components(state, stored, findings)
        restore_notes.note_circumstances(stored, plan.targets.requests, world, findings)
        left_over = []
        # Restoring only some components of one of our own checkpoints is a deliberate choice, and needs no note.
        if options.resuming or not source.can_resume_exactly:
            left_over = restore_notes.left_over_components(state, stored)
        generator_states = None
        if options.rng:
            # With another number of ranks, each derives its generators from rank 0's.
            generator_states = source.generators(0 if stored.rank is None else stored.rank)
    finally:
        source.finish()
    return _Prepared(stored, plan, findings, generator_states, left_over, real_tensors)


def _agree_to_go_on(prepared: _Prepared, strict: bool, meeting: Meeting) -> None:
    """Raises, before anything has changed on any rank, unless the checkpoint fits well enough on all of them."""
    findings = prepared.findings
    findings.narrow_unexpected(_common_to_all_ranks(findings.unexpected, meeting))
    left_over = _common_to_all_ranks(prepared.left_over, meeting)
    if left_over:
        findings.inexact(f"not carried over: {shorten(left_over)}")
    findings.raise_unless_acceptable(strict)
    unequal = meeting.decide(prepared.real_tensors, checks.unequal_replicas)  # It is also the barrier that this needs.
    if unequal:
        raise StateMismatchError(
            f"The transform gave the ranks different real tensors for {shorten(unequal)}, of which they hold replicas. "
            "Nothing was changed. Draw random values from a torch.Generator that has the same seed on every rank."
        )
    findings.accept_problems()


def _common_to_all_ranks(paths: Sequence[str], meeting: Meeting) -> list[str]:
    """The sorted paths that every rank passed. What one pipeline stage leaves of a checkpoint, another may take."""

    def intersect(groups: list[tuple[list[int], bytes]]) -> list[str]:
        path_sets = [set(msgspec.msgpack.decode(message)) for _, message in groups]
        return sorted(set.intersection(*path_sets))

    if meeting.world.size == 1:
        return sorted(paths)
    return meeting.decide_on_distinct(msgspec.msgpack.encode(sorted(paths)), intersect)


def _restore_buckets(plan: RestorePlan, world: World, findings: Findings) -> None:
    for path, wrapper, buckets in plan.buckets:
        has_them = ddp.regroup(wrapper, buckets, world.members)
        if not has_them:
            findings.inexact(
                f"{path}: DDP could not be given the gradient buckets that it had, so its first step sums in another "
                "order. With find_unused_parameters=True it never changes them"
            )


def _read(source: Source, plan: RestorePlan, meeting: Meeting) -> None:
    """Reads every tensor into its target. From here on, the live state has changed."""
    devices.mark_changed(plan.targets.claimed_tensors)
    try:
        with linked(meeting) as links:
            source.share_reads(links)
            source.fill(plan.targets.requests)
        if plan.may_overlap:
            tie_checks.check_overlapping_targets(source, plan.targets)
    finally:
        source.finish()


def _apply(plan: RestorePlan, state: MutableMapping[str, Any]) -> None:
    """Loads each component, and puts a new value into `state` where the live one couldn't hold the stored one."""
    # A tensor that was made in inference mode can be changed only in that mode.
    has_inference_tensors = any(map(torch.Tensor.is_inference, plan.targets.claimed_tensors))
    with devices.inference_mode(has_inference_tensors):
        for name, thunk in plan.components.items():
            value = thunk()
            if name in state and state[name] is not value:
                state[name] = value
        for step in plan.last_steps:
            step()


def _restore_generators(prepared: _Prepared, world: World) -> None:
    findings = prepared.findings
    if prepared.generator_states is None:
        findings.inexact("the checkpoint holds no state of the global generators")
    elif prepared.stored.rank is None:
        generators.derive(prepared.generator_states, world.rank)
        findings.inexact("each rank's global generators start a new, reproducible stream")
    else:
        for note in generators.restore(prepared.generator_states):
            findings.inexact(note)


def _agree_on_exactness(findings: Findings, meeting: Meeting) -> None:
    """Makes the restore inexact on every rank if it is on any."""

    def first_reason(reasons: list[str | None]) -> str | None:
        for rank, reason in enumerate(reasons):
            if reason:
                return f"on rank {rank}, {reason}"
        return None

    own_reason = findings.why_inexact()
    reason = meeting.decide(own_reason, first_reason)
    if reason and own_reason is None:
        findings.inexact(reason)


def _sharing_corruption(meeting: Meeting, work: Callable[[], T]) -> T:
    """Does `work` on this rank. If it raises `CorruptCheckpointError` on any rank, that is raised on all."""

    def first_damage(problems: list[str | None]) -> str | None:
        for rank, problem in enumerate(problems):
            if problem:
                return f"{problem} (Found by rank {rank}.)"
        return None

    try:
        result = work()
    except CorruptCheckpointError as error:
        meeting.decide(str(error), first_damage)
        raise
    damage_elsewhere = meeting.decide(None, first_damage)
    if damage_elsewhere:
        raise CorruptCheckpointError(damage_elsewhere)
    return result
