"""`relight average`: chooses checkpoints, and calls `relight.average`."""

from collections.abc import Sequence

from relight._api.average import average
from relight._api.checkpoint import Checkpoint, open
from relight._base.errors import CheckpointNotFoundError
from relight._cli import convert, terminal
from relight._cli.prune import parse_best
from relight._cli.terminal import Exit
from relight._native import parts
from relight._run import retention
from relight._run.run_view import RunView
from relight._storage import locate


def run(paths: Sequence[str], last: int | None, best: str | None, component: str, as_json: bool) -> Exit:
    *sources, destination = paths
    if last and best:
        raise ValueError("Give either --last or --best, not both.")
    if (last or best) and len(sources) != 1:
        raise ValueError("With --last or --best, name one run and then the folder to write.")
    if not (last or best) and len(sources) < 2:
        raise ValueError("Name several checkpoints and then the folder to write, or a run with --last or --best.")
    chosen = _choose(sources[0], last, best) if last or best else [open(source) for source in sources]
    if not as_json:
        for checkpoint in chosen:
            terminal.say(f"Taking {checkpoint.path}")
    try:
        with terminal.reading("Averaging", None):
            converted = average(chosen, destination, component=component)
    except Exception as error:
        error.args = (str(error).replace("Pass component=", "Pass --component"),)
        raise
    return convert.report(converted, as_json)


def _choose(run: str, last: int | None, best: str | None) -> list[Checkpoint]:
    """The chosen checkpoints of a run, oldest first. Those that are set aside or partial don't count."""
    checkpoints = RunView.of([parts.arrived(parts.scan(locate(run)).commits)]).standing(0, partial=False)
    if best:
        policy = parse_best(best)
        wanted = policy.n
        ranked = retention.rank(checkpoints, policy)
        chosen = [checkpoint for checkpoint in checkpoints if checkpoint in ranked]
        kind = f"checkpoints with the metric {policy.metric!r}"
    else:
        wanted = last or 0
        chosen = checkpoints[-wanted:]
        kind = "checkpoints"
    if len(chosen) < wanted:
        raise CheckpointNotFoundError(f"{run} has {len(chosen)} whole {kind}, and not {wanted}.")
    return chosen
