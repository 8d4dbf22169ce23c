"""`relight average`: chooses checkpoints, and calls `relight.average`."""

from collections.abc import Iterable, Sequence

from relight._api.average import average
from relight._api.checkpoint import Checkpoint, commit_of, open, warn_of_unreadable
from relight._base.errors import CheckpointNotFoundError
from relight._base.text import shorten
from relight._cli import convert, terminal, units
from relight._cli.prune import parse_best, require_metric
from relight._cli.terminal import Exit
from relight._native import parts
from relight._run import retention
from relight._run.run_view import RunView
from relight._storage import Folder, locate


def run(paths: Sequence[str], last: int | None, best: str | None, component: str, as_json: bool) -> Exit:
    *sources, destination = paths
    if last and best:
        raise ValueError("Give either --last or --best, not both.")
    if (last or best) and len(sources) != 1:
        raise ValueError("With --last or --best, name one run and then the folder to write.")
    if last:
        chosen = _last(locate(sources[0]), component, last)
    elif best:
        chosen = _best(locate(sources[0]), component, parse_best(best))
    elif len(sources) > 1:
        chosen = [open(source) for source in sources]
    else:
        raise ValueError("Name several checkpoints and then the folder to write, or a run with --last or --best.")
    for checkpoint in chosen:
        if not as_json:
            terminal.say(f"Taking {checkpoint.path}")
        if checkpoint.format == "relight" and commit_of(checkpoint).root.non_finite:
            terminal.complain("warning", f"{checkpoint.path} has NaN or inf in its parameters, and so may the mean.")
    with convert.naming_flags(["component"]), terminal.reading("Averaging", None):
        converted = average(chosen, destination, component=component)
    return convert.report(converted, as_json)


def _last(run: Folder, component: str, count: int) -> list[Checkpoint]:
    """Returns the checkpoints of the last `count` steps that saved the component, oldest first."""
    checkpoints = _one_for_each_step(_candidates(run, component))
    if len(checkpoints) < count:
        found = units.counted(len(checkpoints), "checkpoint")
        raise CheckpointNotFoundError(f"{run} has {found} of {component!r}, and not {count}.")
    return checkpoints[-count:]


def _best(run: Folder, component: str, policy: retention.Best) -> list[Checkpoint]:
    """Returns the checkpoints of the best steps that saved the component, oldest first."""
    candidates = _candidates(run, component)
    require_metric(run, [commit_of(checkpoint) for checkpoint in candidates], policy.metric)
    checkpoints = _one_for_each_step(checkpoint for checkpoint in candidates if policy.metric in checkpoint.metrics)
    ranked = retention.select_best(checkpoints, policy)
    if len(ranked) < policy.n:
        found = units.counted(len(ranked), "checkpoint")
        raise CheckpointNotFoundError(f"{run} has {found} with the metric {policy.metric!r}, and not {policy.n}.")
    return [checkpoint for checkpoint in checkpoints if checkpoint in ranked]


def _candidates(run: Folder, component: str) -> list[Checkpoint]:
    """Returns the whole and partial checkpoints that have the component and aren't set aside, oldest first."""
    scan = parts.scan(run)
    warn_of_unreadable(scan)
    view = RunView.of([parts.arrived(scan.commits)])
    standing = view.standing(0, partial=False) + view.standing(0, partial=True)
    if not standing:
        raise CheckpointNotFoundError(
            f"There is no run of relight's with a checkpoint at {run}. Check the path. To average another tool's "
            "checkpoints, name each of them in place of --last or --best."
        )
    candidates = [checkpoint for checkpoint in standing if component in checkpoint.components]
    if not candidates:
        known = shorten(sorted({name for checkpoint in standing for name in checkpoint.components}))
        raise ValueError(f"{run} has no component {component!r}; it has {known}. Pass --component.")
    return sorted(candidates, key=lambda checkpoint: commit_of(checkpoint).order())


def _one_for_each_step(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Keeps the later one where a step has both a whole and a partial checkpoint, so that it doesn't count twice."""
    by_step: dict[int | str, Checkpoint] = {}
    for checkpoint in checkpoints:
        by_step[checkpoint.path if checkpoint.step is None else checkpoint.step] = checkpoint
    return list(by_step.values())
