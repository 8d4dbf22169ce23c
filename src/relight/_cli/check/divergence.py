"""Finds the steps and the paths at which two runs of a script first differ."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from relight._check.protocol import Sighting
from relight._cli.check.trace import Trace
from relight._cli.patterns import matches

GENERATORS = "global generators"


@dataclasses.dataclass
class Divergence:
    """The first step at which one component differs, and where. `--json` prints the fields under these names."""

    component: str
    step: int
    ranks: list[int]
    paths: list[str]


class _SameStep(NamedTuple):
    """What two runs reported for one `Checkpointer` at one step."""

    rank: int
    a: Sighting
    b: Sighting


def differing_paths(a: Sighting, b: Sighting, ignore: Sequence[str]) -> list[str]:
    """Returns the paths whose values differ or that only one side has, except those that fit a pattern in `ignore`."""
    if a.paths == b.paths and a.digests == b.digests:
        return []
    left = a.values()
    right = b.values()
    differing = [path for path in left | right if left.get(path) != right.get(path)]
    return [path for path in differing if not any(matches(pattern, path) for pattern in ignore)]


def differing_generators(a: Sighting, b: Sighting) -> list[str]:
    """Returns the names of the global generators that both sides have, but in different states."""
    return [name for name, digest in a.generators.items() if name in b.generators and b.generators[name] != digest]


def unseeded_generators(a: Trace, b: Trace) -> set[str]:
    """Returns the global generators that differ between two fresh runs, which matters only if the state shows it."""
    return {name for both in _common_steps(a, b) for name in differing_generators(both.a, both.b)}


def find_divergences(a: Trace, b: Trace, ignore: Sequence[str], unseeded: Collection[str]) -> list[Divergence]:
    """Returns a divergence for each component that differs between two runs, with the earliest first.

    The global generators count as one more component, apart from the `unseeded` ones, which are bound to differ.
    """
    found: dict[str, Divergence] = {}
    for both in sorted(_common_steps(a, b), key=lambda both: both.a.step):
        step = both.a.step
        generators = [f"{GENERATORS}/{name}" for name in differing_generators(both.a, both.b) if name not in unseeded]
        by_component: dict[str, list[str]] = {}
        for path in differing_paths(both.a, both.b, ignore) + generators:
            component, _, _ = path.partition("/")
            by_component.setdefault(component, []).append(path)
        for component, paths in by_component.items():
            divergence = found.setdefault(component, Divergence(component, step, ranks=[], paths=[]))
            if divergence.step == step:
                divergence.ranks = sorted({*divergence.ranks, both.rank})
                divergence.paths = list(dict.fromkeys(divergence.paths + paths))
    return list(found.values())


def _common_steps(a: Trace, b: Trace) -> Iterator[_SameStep]:
    for owner in sorted(a.tracks.keys() & b.tracks.keys()):
        steps_of_b = b.tracks[owner].steps
        for step, sighting in a.tracks[owner].steps.items():
            if step in steps_of_b:
                yield _SameStep(owner.rank, sighting, steps_of_b[step])
