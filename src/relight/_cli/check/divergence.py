"""Where two runs part."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from relight._check.protocol import Sighting
from relight._cli.check.trace import Trace
from relight._cli.patterns import matches

GENERATORS = "global generators"


@dataclasses.dataclass
class Divergence:
    """The first step at which one component differs."""

    component: str
    step: int
    ranks: list[int]
    paths: list[str]


def differing_paths(a: Sighting, b: Sighting, ignore: Sequence[str]) -> list[str]:
    if (a.paths, a.digests) == (b.paths, b.digests):
        return []
    left, right = a.values(), b.values()
    return [
        path
        for path in left | right
        if left.get(path) != right.get(path) and not any(matches(pattern, path) for pattern in ignore)
    ]


def differing_generators(a: Sighting, b: Sighting) -> list[str]:
    return [name for name, digest in a.generators.items() if b.generators.get(name, digest) != digest]


def pairs(a: Trace, b: Trace) -> Iterator[tuple[int, Sighting, Sighting]]:
    """The sightings that both runs have, each with its rank."""
    for owner in sorted(a.tracks.keys() & b.tracks.keys()):
        theirs = b.tracks[owner].steps
        yield from ((owner.rank, ours, theirs[step]) for step, ours in a.tracks[owner].steps.items() if step in theirs)


def unseeded(a: Trace, b: Trace) -> set[str]:
    """The global generators that differ between two fresh starts. That matters only if the state shows it."""
    return {name for _, ours, theirs in pairs(a, b) for name in differing_generators(ours, theirs)}


def partings(a: Trace, b: Trace, ignore: Sequence[str], unseeded: Collection[str]) -> list[Divergence]:
    """Earliest first."""
    found: dict[str, Divergence] = {}
    for rank, ours, theirs in sorted(pairs(a, b), key=lambda pair: pair[1].step):
        generators = [f"{GENERATORS}/{name}" for name in differing_generators(ours, theirs) if name not in unseeded]
        by_component: dict[str, list[str]] = {}
        for path in differing_paths(ours, theirs, ignore) + generators:
            by_component.setdefault(path.partition("/")[0], []).append(path)
        for component, paths in by_component.items():
            parting = found.setdefault(component, Divergence(component, ours.step, [], []))
            if parting.step == ours.step:
                parting.ranks = sorted({*parting.ranks, rank})
                parting.paths = list(dict.fromkeys(parting.paths + paths))
    return list(found.values())
