"""Why two runs may have parted. These are leads, not proof: the verdict never rests on them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from relight._check.protocol import Attribute
from relight._cli.check.divergence import differing_generators, differing_paths
from relight._cli.check.trace import Trace, Track

_SEEDERS = {"python": "random.seed", "numpy": "numpy.random.seed"}
_MOST = 6


class _Loss(NamedTuple):
    """Something that both fresh runs agree on at the stop, and that the resume doesn't bring back."""

    path: str
    before: Attribute
    after: Attribute | None
    lasts: bool  # it still differs a step later


def of_unrepeatable(unbroken: Trace, stopped: Trace, stop: int, ignore: Sequence[str]) -> list[str]:
    causes = []
    for a, b in _tracks(unbroken, stopped):
        if a.start and b.start and (paths := differing_paths(a.start, b.start, ignore)):
            causes.append(f"{paths[0]} differs before the first step.")
            if "torch" in differing_generators(a.start, b.start):
                causes.append(_seed_advice("torch"))
        if stop in a.steps and stop in b.steps:
            apart = differing_generators(a.steps[stop], b.steps[stop])
            causes += [_seed_advice(name) for name in apart if _draws_from(a, name) or name == "torch"]
            others = b.steps[stop].attributes or {}
            causes += [
                f"{path} is a generator ({ours.shown}) that differs from run to run. Give it a seed."
                for path, ours in (a.steps[stop].attributes or {}).items()
                if ours.kind == "generator" and others.get(path, ours) != ours
            ]
    return _few(causes) or [
        "The state may depend on the clock, on the order of a set or of a folder's files, on a generator without a "
        "seed, or on kernels that aren't deterministic (see torch.use_deterministic_algorithms). Leave out a value "
        "that is meant to differ with --ignore."
    ]


def of_lost_state(
    unbroken: Trace, stopped: Trace, resumed: Trace, stop: int, unseeded: Collection[str], ignore: Sequence[str]
) -> list[str]:
    likely: list[str] = []
    possible: list[str] = []
    for a, b, c in _tracks(unbroken, stopped, resumed):
        if stop not in b.steps:
            continue
        at_stop = b.steps[stop]
        if c.start is None:
            likely.append(f"The Checkpointer of {c.opened.directory} never calls resume().")
            continue
        likely += c.start.notes
        if (wanted := a.first_after(stop)) and (got := c.first_after(stop)) and 0 < wanted.updates < got.updates:
            likely.append(
                f"The resumed run makes {got.updates} optimizer updates on its way to step {got.step}, and the "
                f"unbroken one {wanted.updates}. A step counts finished updates: in `for step in range(...)`, pass "
                "step + 1."
            )
        if paths := differing_paths(at_stop, c.start, ignore):
            likely.append(f"{paths[0]} is saved, but has another value after resume(). Look at load_state_dict().")
        for loss in _losses(a, b, c, stop):
            (likely if _is_telling(loss) else possible).append(_explain(loss))
        attributes = at_stop.attributes or {}
        has_loader = any(found.kind == "loader" and found.in_state for found in attributes.values())
        (possible if has_loader else likely).extend(
            f"{path} is a plain torch DataLoader, which starts its epoch again after a resume. Use relight.DataLoader "
            "or relight.resumable, and put it in the state."
            for path, found in attributes.items()
            if found.kind == "plain loader"
        )
        if at_stop.has_gradients and not at_stop.updates:
            likely.append(
                f"Gradients were pending at step {stop}, in which no optimizer stepped. Count optimizer updates as "
                "steps, or pass gradients=True to the Checkpointer."
            )
        possible += [_seed_advice(name) for name in sorted(unseeded) if _draws_from(a, name)]
    return _few(likely or possible) or [
        "Something that the loop depends on may be outside the state, or be set again after resume(). Code that "
        "follows maybe_save() or save() within a step is skipped by a resume, so call them last."
    ]


def of_later_trouble(unbroken: Trace, stopped: Trace, resumed: Trace, stop: int) -> list[str]:
    """What was lost without changing the state so far."""
    losses = (loss for a, b, c in _tracks(unbroken, stopped, resumed) for loss in _losses(a, b, c, stop))
    return _few([_explain(loss) for loss in losses if loss.lasts and _is_telling(loss)])


def _tracks(*traces: Trace) -> Iterator[list[Track]]:
    for owner in sorted(traces[0].tracks):
        if all(owner in trace.tracks for trace in traces):
            yield [trace.tracks[owner] for trace in traces]


def _losses(unbroken: Track, stopped: Track, resumed: Track, stop: int) -> list[_Loss]:
    sightings = (
        unbroken.steps.get(stop),
        stopped.steps.get(stop),
        resumed.start,
        unbroken.first_after(stop),
        resumed.first_after(stop),
    )
    twin, before, after, wanted, got = ((sighting and sighting.attributes) or {} for sighting in sightings)
    losses: dict[str, _Loss] = {}
    for path, attribute in before.items():
        lasts = wanted.get(path) != got.get(path)
        if twin.get(path) != attribute or after.get(path) == attribute or not (lasts or attribute.in_state):
            continue
        # A variable that is first set inside the loop, such as the batch or the loss, is an effect and not a cause.
        is_passing = attribute.kind == "value" and not attribute.in_state and path not in after
        is_part = any(path[:end] in losses for end, letter in enumerate(path) if letter in ".[")
        if not (is_passing or is_part):
            losses[path] = _Loss(path, attribute, after.get(path), lasts)
    return list(losses.values())


def _is_telling(loss: _Loss) -> bool:
    """Most variables of a script are for logging, and most attributes that recover in a step are caches."""
    return loss.lasts and (loss.before.in_state or loss.before.kind in ("generator", "component", "loader"))


def _explain(loss: _Loss) -> str:
    path, before, after, _ = loss
    change = "it changes in the resume"
    if after is None or after.shown != before.shown:
        change = f"it was {before.shown} at the stop, and is {after.shown if after else 'absent'} after resume()"
    if before.kind == "generator":
        return f"{path} is a generator ({before.shown}) whose state isn't saved. Put it in the state."
    if before.in_state:
        return f"{path} is an attribute that state_dict() omits: {change}."
    if before.kind in ("component", "loader"):
        return f"{path} ({before.shown}) changes in training, but is not in the state. Put it there."
    return f"The variable {path} is not in the state: {change}."


def _draws_from(track: Track, generator: str) -> bool:
    sightings = filter(None, (track.start, *track.steps.values()))
    return len({sighting.generators.get(generator) for sighting in sightings}) > 1


def _seed_advice(generator: str) -> str:
    seeder = _SEEDERS.get(generator, "torch.manual_seed")
    return f"The global {generator} generator differs from run to run. Call {seeder}() first of all."


def _few(causes: list[str]) -> list[str]:
    return list(dict.fromkeys(causes))[:_MOST]
