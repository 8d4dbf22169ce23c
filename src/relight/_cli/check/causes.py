"""Suggests why two runs diverged. These are leads, not proof: the verdict never rests on them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from relight._check.protocol import Attribute, Sighting
from relight._cli.check.divergence import differing_generators, differing_paths
from relight._cli.check.trace import Trace, Track

_SEEDERS = {"python": "random.seed", "numpy": "numpy.random.seed"}
_MAX_CAUSES = 6
_MAX_NAMES = 4


class _Loss(NamedTuple):
    """An attribute or a variable that both fresh runs agree on at the stop, and that the resume doesn't bring back."""

    path: str
    before: Attribute  # at the stop
    after: Attribute | None  # as `resume()` returned
    lasts: bool  # whether it still differs a step later


class _Cause(NamedTuple):
    text: str
    is_likely: bool = True  # The others are shown only if there is no likely one.


def of_unrepeatable(unbroken: Trace, stopped: Trace, stop: int, ignore: Sequence[str]) -> list[str]:
    """Suggests why two fresh runs differ. It always has something to say."""
    causes: list[str] = []
    for a, b in _tracks(unbroken, stopped):
        if a.start and b.start:
            causes += _differences_at_start(a.start, b.start, ignore)
        if stop in a.steps and stop in b.steps:
            causes += _generators_without_seed(a, b, stop)
    return _few(causes) or [
        "The state may depend on the clock, on the order of a set or of a folder's files, on a generator without a "
        "seed, or on kernels that aren't deterministic (see torch.use_deterministic_algorithms). Leave out a value "
        "that is meant to differ with --ignore."
    ]


def of_lost_state(
    unbroken: Trace, stopped: Trace, resumed: Trace, stop: int, unseeded: Collection[str], ignore: Sequence[str]
) -> list[str]:
    """Suggests why the resumed run differs from the unbroken one. It always has something to say."""
    causes: list[_Cause] = []
    for unbroken_track, stopped_track, resumed_track in _tracks(unbroken, stopped, resumed):
        if stop in stopped_track.steps:
            causes += _causes_in_track(unbroken_track, stopped_track, resumed_track, stop, unseeded, ignore)
    likely = [cause for cause in causes if cause.is_likely]
    texts = _few([cause.text for cause in likely or causes])
    if not likely:
        texts.append(
            "Something that the loop depends on may be outside the state, or be set again after resume(). Code that "
            "follows maybe_save() or save() within a step is skipped by a resume, so call them last."
        )
    return texts


def of_later_trouble(unbroken: Trace, stopped: Trace, resumed: Trace, stop: int) -> list[str]:
    """Describes what an exact resume has lost all the same, and what may change the state in a longer run."""
    losses = []
    for unbroken_track, stopped_track, resumed_track in _tracks(unbroken, stopped, resumed):
        losses += _losses(unbroken_track, stopped_track, resumed_track, stop)
    return _few([_explain(loss) for loss in losses if _is_telling(loss)])


def _tracks(*traces: Trace) -> Iterator[list[Track]]:
    """Yields, for each `Checkpointer` that all the runs have, its track in each run."""
    for owner in sorted(traces[0].tracks):
        if all(owner in trace.tracks for trace in traces):
            yield [trace.tracks[owner] for trace in traces]


def _differences_at_start(a: Sighting, b: Sighting, ignore: Sequence[str]) -> Iterator[str]:
    paths = differing_paths(a, b, ignore)
    if paths:
        yield f"{paths[0]} differs before the first step."
        if "torch" in differing_generators(a, b):
            yield _seed_advice("torch")


def _generators_without_seed(a: Track, b: Track, stop: int) -> Iterator[str]:
    for name in differing_generators(a.steps[stop], b.steps[stop]):
        # Torch's generator initialises the weights, so it matters even if training never draws from it.
        if name == "torch" or _draws_from(a, name):
            yield _seed_advice(name)
    others = _attributes(b.steps[stop])
    for path, attribute in _attributes(a.steps[stop]).items():
        if attribute.kind == "generator" and path in others and others[path] != attribute:
            yield f"{path} is a generator ({attribute.shown}) that differs from run to run. Give it a seed."


def _causes_in_track(
    unbroken: Track, stopped: Track, resumed: Track, stop: int, unseeded: Collection[str], ignore: Sequence[str]
) -> Iterator[_Cause]:
    """Yields the possible reasons why one `Checkpointer` on one rank didn't resume exactly."""
    if resumed.start is None:
        yield _Cause(f"The Checkpointer of {resumed.opened.directory} never calls resume().")
        return
    at_stop = stopped.steps[stop]
    for note in resumed.start.notes:
        yield _Cause(note)
    yield from _repeated_updates(unbroken.first_after(stop), resumed.first_after(stop))
    paths = differing_paths(at_stop, resumed.start, ignore)
    if paths:
        yield _Cause(f"{paths[0]} is saved, but has another value after resume(). Look at load_state_dict().")
    for loss in _losses(unbroken, stopped, resumed, stop):
        yield _Cause(_explain(loss), is_likely=_is_telling(loss))
    yield from _plain_loaders(at_stop)
    yield from _prefetched_batches(unbroken, stopped, resumed, stop)
    if at_stop.has_gradients and not at_stop.updates:
        yield _Cause(
            f"Gradients were pending at step {stop}, in which no optimizer stepped. Count optimizer updates as "
            "steps, or pass gradients=True to the Checkpointer."
        )
    for name in sorted(unseeded):
        if _draws_from(unbroken, name):
            yield _Cause(_seed_advice(name), is_likely=False)


def _repeated_updates(unbroken: Sighting | None, resumed: Sighting | None) -> Iterator[_Cause]:
    """Finds a step count that is off by one, from each run's first sighting after the stop."""
    if unbroken and resumed and 0 < unbroken.updates < resumed.updates:
        yield _Cause(
            f"The resumed run makes {resumed.updates} optimizer updates on its way to step {resumed.step}, and the "
            f"unbroken one {unbroken.updates}. A step counts finished updates: in `for step in range(...)`, pass "
            "step + 1."
        )


def _plain_loaders(at_stop: Sighting) -> Iterator[_Cause]:
    attributes = _attributes(at_stop)
    # If the state has a resumable loader, a plain one is probably for validation.
    has_loader = any(attribute.kind == "loader" and attribute.in_state for attribute in attributes.values())
    for path, attribute in attributes.items():
        if attribute.kind == "plain loader":
            text = (
                f"{path} is a plain torch DataLoader, which starts its epoch again after a resume. Use "
                "relight.DataLoader or relight.resumable, and put it in the state."
            )
            yield _Cause(text, is_likely=not has_loader)


def _prefetched_batches(unbroken: Track, stopped: Track, resumed: Track, stop: int) -> Iterator[_Cause]:
    """Names the variables that may hold a batch which was fetched before the stop, for the step after it."""
    at_stop = _attributes(stopped.steps[stop])
    after_resume = _attributes(resumed.start)
    later = _attributes(unbroken.first_after(stop))
    lost = [
        path
        for path, attribute in at_stop.items()
        if attribute.may_be_batch and not attribute.in_state and after_resume.get(path) != attribute
    ]
    # The surest sign is that the unbroken run hands the value on to another variable, as in `batch = next_batch`.
    handed_on = {attribute.digest for path, attribute in later.items() if attribute != at_stop.get(path)}
    sure = [path for path in lost if at_stop[path].digest and at_stop[path].digest in handed_on]
    loader = _loader_that_runs_ahead(unbroken, stopped, resumed, stop)
    # Any loop has its current batch in a variable, so the others are named only for a reason.
    set_before_the_loop = [path for path in lost if path in after_resume]
    resumed_later = _attributes(resumed.first_after(stop))
    comes_out_otherwise = [path for path in lost if later.get(path) != resumed_later.get(path)]
    suspects = sure or set_before_the_loop or comes_out_otherwise
    advice = "Put it in the state, and fetch the first one only in a new run."
    if suspects:
        names = ", ".join(suspects[:_MAX_NAMES])
        text = f"A batch that is fetched ahead of its step is lost in a resume, and {names} may hold one. {advice}"
        yield _Cause(text, is_likely=bool(sure or loader))
    if loader:
        yield _Cause(f"{loader} is at another batch a step after the resume, as if the script had read one ahead.")


def _loader_that_runs_ahead(unbroken: Track, stopped: Track, resumed: Track, stop: int) -> str | None:
    """Returns the path of a loader that came back as it was, and has moved otherwise by the next step."""
    unbroken_later, resumed_later = unbroken.first_after(stop), resumed.first_after(stop)
    if not (resumed.start and unbroken_later and resumed_later) or unbroken_later.updates != resumed_later.updates:
        return None
    not_restored = differing_paths(stopped.steps[stop], resumed.start, ())
    attributes = _attributes(stopped.steps[stop])
    for path in differing_paths(unbroken_later, resumed_later, ()):
        owner, _, field = path.rpartition("/")
        is_loader = owner in attributes and attributes[owner].kind == "loader"
        if is_loader and field == "position" and path not in not_restored:
            return owner
    return None


def _attributes(sighting: Sighting | None) -> dict[str, Attribute]:
    if sighting is None:
        return {}
    return sighting.attributes or {}


def _losses(unbroken: Track, stopped: Track, resumed: Track, stop: int) -> list[_Loss]:
    """Lists what the resume doesn't bring back. An object that is lost as a whole stands for all that is in it."""
    unbroken_at_stop = _attributes(unbroken.steps.get(stop))
    after_resume = _attributes(resumed.start)
    unbroken_later = _attributes(unbroken.first_after(stop))
    resumed_later = _attributes(resumed.first_after(stop))
    losses: dict[str, _Loss] = {}
    for path, attribute in _attributes(stopped.steps.get(stop)).items():
        is_repeatable = unbroken_at_stop.get(path) == attribute
        is_restored = after_resume.get(path) == attribute
        lasts = unbroken_later.get(path) != resumed_later.get(path)
        may_matter = lasts or attribute.in_state
        if not is_repeatable or is_restored or not may_matter:
            continue
        # A variable that is first set inside the loop, such as the batch or the loss, is an effect and not a cause.
        is_loop_variable = attribute.kind == "value" and not attribute.in_state and path not in after_resume
        is_inside_a_loss = any(path[:end] in losses for end, letter in enumerate(path) if letter in ".[")
        if not (is_loop_variable or is_inside_a_loss):
            losses[path] = _Loss(path, attribute, after_resume.get(path), lasts)
    return list(losses.values())


def _is_telling(loss: _Loss) -> bool:
    """Whether a loss is likely to affect training.

    Most variables of a script are only for logging, and most attributes that recover within a step are caches.
    """
    is_used_in_training = loss.before.in_state or loss.before.kind in ("generator", "component", "loader")
    return loss.lasts and is_used_in_training


def _explain(loss: _Loss) -> str:
    path, before, after, _ = loss
    if after is None:
        change = f"it was {before.shown} at the stop, and is absent after resume()"
    elif after.shown != before.shown:
        change = f"it was {before.shown} at the stop, and is {after.shown} after resume()"
    else:
        change = "it changes in the resume"
    if before.kind == "generator":
        return f"{path} is a generator ({before.shown}) whose state isn't saved. Put it in the state."
    if before.in_state:
        return f"{path} is an attribute that state_dict() omits: {change}."
    if before.kind in ("component", "loader"):
        return f"{path} ({before.shown}) changes in training, but is not in the state. Put it there."
    return f"The variable {path} is not in the state: {change}."


def _draws_from(track: Track, generator: str) -> bool:
    """Whether the state of a global generator changes during the run."""
    states = {sighting.generators.get(generator) for sighting in (track.start, *track.steps.values()) if sighting}
    return len(states) > 1


def _seed_advice(generator: str) -> str:
    seeder = _SEEDERS.get(generator, "torch.manual_seed")
    return f"The global {generator} generator differs from run to run. Call {seeder}() first of all."


def _few(causes: list[str]) -> list[str]:
    """Returns the first few distinct causes. Every rank tends to give the same ones."""
    return list(dict.fromkeys(causes))[:_MAX_CAUSES]
