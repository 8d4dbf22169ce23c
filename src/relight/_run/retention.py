"""Which checkpoints to keep: the policies, and the pure function that applies them."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

from relight._api.checkpoint import Checkpoint, commit_of
from relight._native.commits import Commit
from relight._run.run_view import ANYWHERE, RunView


def _require_positive(value: Any, name: str) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


@dataclasses.dataclass(frozen=True)
class Last:
    """A policy for `keep=` that keeps the newest checkpoints, by the order of their commits.

    Args:
        n: How many to keep. `keep=3` is short for `keep=Last(3)`.

    Example:
        checkpointer = relight.Checkpointer("runs/last", {"model": model}, keep=relight.Last(3))
    """

    n: int

    def __post_init__(self) -> None:
        _require_positive(self.n, "the number to keep")


@dataclasses.dataclass(frozen=True)
class Best:
    """A policy for `keep=` that keeps the best checkpoints by a metric. The earlier wins a tie, and NaN never wins.

    Args:
        metric: The name of a metric that is given to `save` or `record`.
        mode: "min" if lower is better, or "max" if higher is.
        n: How many to keep.

    Example:
        keep = [relight.Last(2), relight.Best("accuracy", "max")]
        checkpointer = relight.Checkpointer("runs/best", {"model": model}, keep=keep)
    """

    metric: str
    mode: Literal["min", "max"] = "min"
    n: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str):
            raise TypeError(f"metric must be a name, not {self.metric!r}")
        if self.mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {self.mode!r}')
        _require_positive(self.n, "n")


@dataclasses.dataclass(frozen=True)
class Every:
    """A policy for `keep=` that keeps milestones for good.

    Args:
        steps: A checkpoint is kept if its step is a multiple of this.

    Example:
        keep = [relight.Last(2), relight.Every(10_000)]
        checkpointer = relight.Checkpointer("runs/milestones", {"model": model}, every=1000, keep=keep)
    """

    steps: int

    def __post_init__(self) -> None:
        _require_positive(self.steps, "steps")


Policy = Last | Best | Every | Callable[[Checkpoint], bool]
Keep = int | Policy | Sequence[int | Policy] | None


def policies_of(keep: Keep) -> list[Policy] | None:
    """Checks the user's `keep`, and gives it as a list of policies. None means that everything is kept."""
    if keep is None:
        return None
    given: list[Any] = list(keep) if isinstance(keep, list | tuple) else [keep]
    if not given:
        raise ValueError("keep is an empty list; pass None to keep all, or 1 to keep the newest")
    policies = [Last(policy) if isinstance(policy, int) else policy for policy in given]
    for policy in policies:
        if isinstance(policy, type) or not (isinstance(policy, Last | Best | Every) or callable(policy)):
            raise TypeError(f"keep takes a number, Last, Best, Every, a function or a list of those; not {policy!r}")
    return policies


class Verdict(NamedTuple):
    """What the policies let go, oldest first, and the checkpoints whose being kept is the reason for that."""

    unwanted: list[Commit]
    witnesses: list[Commit]


def judge(view: RunView, place: int, policies: Sequence[Policy] | None, ignored: Collection[str] = ()) -> Verdict:
    """Applies the policies to what one place holds. The newest checkpoint and the newest healthy one always stay.

    Partial checkpoints are judged among themselves, so that none displaces a whole one. Those whose paths are
    `ignored` are neither counted nor let go.
    """
    if policies is None:
        return Verdict([], [])
    unwanted: list[Checkpoint] = []
    witnesses: list[Checkpoint] = []
    for partial in (False, True):
        checkpoints = view.standing(place, partial)
        if ignored:
            checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.path not in ignored]
        going = _not_kept_for_their_own_sake(checkpoints, policies)
        if going:
            kept = _newest_and_best(checkpoints, policies)
            if view.incomplete:  # One that can't be restored is no reason to let another go.
                complete = [each for each in checkpoints if commit_of(each).root.attempt not in view.incomplete]
                kept += _newest_and_best(complete, policies)
            kept = list(dict.fromkeys(kept))
            if going := [checkpoint for checkpoint in going if checkpoint not in kept]:
                unwanted += going
                witnesses += kept
    return Verdict(sorted(map(commit_of, unwanted), key=Commit.order), list(map(commit_of, witnesses)))


def _newest_and_best(checkpoints: list[Checkpoint], policies: Sequence[Policy]) -> list[Checkpoint]:
    """Those that are kept for how they compare with the others: the newest, the newest healthy one, and the best."""
    kept = [*checkpoints[-1:], *filter(None, [newest_healthy(checkpoints)])]
    for policy in policies:
        if isinstance(policy, Best):
            kept += select_best(checkpoints, policy)
    return kept


def _not_kept_for_their_own_sake(checkpoints: list[Checkpoint], policies: Sequence[Policy]) -> list[Checkpoint]:
    """Those that only a ranking could still save. Each policy narrows the list, which in a long run soon is short."""
    last = max((policy.n for policy in policies if isinstance(policy, Last)), default=1)
    going = checkpoints[:-last]
    for policy in policies:
        if isinstance(policy, Every):
            going = [checkpoint for checkpoint in going if checkpoint.step is None or checkpoint.step % policy.steps]
        elif callable(policy):
            going = list(itertools.filterfalse(policy, going))
    return going


def newest(view: RunView, place: int) -> Commit | None:
    """The whole checkpoint that a resume would take."""
    checkpoints = view.standing(place, partial=False)
    return commit_of(checkpoints[-1]) if checkpoints else None


def newest_healthy(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    return next(filter(_is_healthy, reversed(checkpoints)), None)


def best(view: RunView, policy: Best) -> Checkpoint | None:
    """The checkpoint that `policy` ranks first, among the standing ones in all places."""
    checkpoints = view.standing(ANYWHERE, partial=False) + view.standing(ANYWHERE, partial=True)
    checkpoints.sort(key=lambda checkpoint: commit_of(checkpoint).order())
    return next(iter(select_best(checkpoints, policy)), None)


def select_best(checkpoints: Sequence[Checkpoint], policy: Best) -> list[Checkpoint]:
    """Those that `policy` keeps, the best first. One with non-finite parameters comes after every healthy one."""
    sign = 1 if policy.mode == "min" else -1
    values = [checkpoint.metrics.get(policy.metric, math.nan) for checkpoint in checkpoints]
    # A heap, because this runs after every save, on what may be thousands of checkpoints.
    # The comparison with itself leaves out NaN.
    ranking = [(sign * value, position) for position, value in enumerate(values) if value == value]
    heapq.heapify(ranking)
    healthy: list[Checkpoint] = []
    diverged: list[Checkpoint] = []
    while ranking and len(healthy) < policy.n:
        _, position = heapq.heappop(ranking)
        group = healthy if _is_healthy(checkpoints[position]) else diverged
        group.append(checkpoints[position])
    return [*healthy, *diverged][: policy.n]


def _is_healthy(checkpoint: Checkpoint) -> bool:
    return not commit_of(checkpoint).root.non_finite
