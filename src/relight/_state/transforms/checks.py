"""A restore's side of `transform=`: what the live state tells it, what is reported, and what the ranks compare."""

from collections.abc import Mapping
from typing import Any

from relight._base.text import shorten
from relight._source import recipes
from relight._source.byte_ranges import content_digests
from relight._state.adapters.optimizer_slots import slots_of
from relight._state.component_graph import ComponentGraph, contents
from relight._state.findings import Findings
from relight._state.renames import Renames
from relight._state.transforms.optimizer_owners import LiveOptimizer
from relight._state.transforms.source import TransformedSource
from relight._torch import ddp, optimizers
from relight._torch.sharding import as_sharded

# For each weight of which other ranks may hold the same part: its path, which part, and a digest of its real tensors.
RealTensors = list[tuple[str, str, str]]


def live_optimizers(state: Mapping[str, Any], graph: ComponentGraph, renames: Renames) -> dict[str, LiveOptimizer]:
    """Describes each optimizer in the state, by its stored path."""
    position = {identity: number for number, identity in enumerate(graph.names)}
    found = {}
    for path, value in (entry for name, component in state.items() for entry in contents(component, name)):
        if not optimizers.is_optimizer(value):
            continue
        groups = optimizers.unwrap(value).param_groups
        paths: list[list[str]] = [[] for _ in groups]
        for slot in slots_of(groups, graph):
            paths[slot.group].append(renames.stored_path("/".join(slot.names[0])) if slot.names else "")
        orders = [[position[id(tensor)] for tensor in group["params"] if id(tensor) in position] for group in groups]
        found[renames.component(path)] = LiveOptimizer(paths, all(order == sorted(order) for order in orders))
    return found


def report(source: TransformedSource, graph: ComponentGraph, findings: Findings) -> None:
    """Reports what the transforms did. Call it after planning, which rewrites each optimizer that is wanted."""
    for path, moves in source.moves.items():
        if moves.changed:
            findings.inexact(f"the transform of {path} changed {shorten(moves.changed, 4)}")
            findings.advise(f"The stored keys and shapes of {path} are given as they are after its transform.")
        if moves.has_casts and graph.optimizers:
            findings.note(f"{path}: optimizer state that had the dtype of a weight follows that weight's cast")
    for path, clause in source.lost.items():
        findings.unfilled(path, clause)
    for path, problem in source.unmatched.items():
        findings.mismatch(path, problem)
    for assumption in source.assumptions:
        findings.note(assumption)


def real_tensors(source: TransformedSource, graph: ComponentGraph, renames: Renames) -> RealTensors:
    """Describes the real tensors that go into parameters which have to be equal on several ranks."""
    by_path = {f"{path}/{key}": recipe for path, moves in source.moves.items() for key, recipe in moves.after.items()}
    families = {id(tensor): family for anatomy in graph.modules.values() for tensor, family in ddp.replicas(anatomy)}
    found = []
    for (module, key), parameter in graph.parameters():
        path = f"{module}/{key}"
        recipe = by_path.get(renames.stored_path(path))
        given = [leaf.values.copy for leaf in recipes.leaves(recipe) if type(leaf) is recipes.Given] if recipe else []
        if not given:
            continue
        digest = b"".join(content_digests(given)).hex()
        if sharded := as_sharded(parameter, path):
            found += [(path, f"{sharded.family} {box}", digest) for box, _ in sharded.shards]
        elif id(parameter) in families:
            found.append((path, str(families[id(parameter)]), digest))
    return found


def unequal_replicas(by_rank: list[RealTensors]) -> list[str]:
    """The paths of the weights whose replicas would get different values. Each rank runs the transform for itself."""
    digests: dict[tuple[str, str], str] = {}
    unequal = []
    for found in by_rank:
        for path, part, digest in found:
            if digests.setdefault((path, part), digest) != digest:
                unequal.append(path)
    return list(dict.fromkeys(unequal))
