"""Which checkpoints to keep: the policies, and the pure function that applies them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from relight._api.checkpoint import Checkpoint
from relight._native.commits import Commit, Scan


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

    def _select(self, checkpoints: Sequence[Checkpoint]) -> Sequence[Checkpoint]:
        return checkpoints[-self.n :]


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

    def _select(self, checkpoints: Sequence[Checkpoint]) -> Sequence[Checkpoint]:
        ranked = [c for c in checkpoints if not math.isnan(c.metrics.get(self.metric, math.nan))]
        return sorted(ranked, key=lambda c: c.metrics[self.metric], reverse=self.mode == "max")[: self.n]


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

    def _select(self, checkpoints: Sequence[Checkpoint]) -> Sequence[Checkpoint]:
        return [c for c in checkpoints if c.step is not None and c.step % self.steps == 0]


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


def unwanted(found: Scan, policies: Sequence[Policy] | None) -> list[Commit]:
    """The checkpoints that no policy wants, oldest first. The newest is always wanted.

    Partial checkpoints are judged among themselves, so that none displaces a whole one.
    """
    if policies is None:
        return []
    doomed = []
    for partial in (False, True):
        group = {Checkpoint(commit): commit for commit in found.current if commit.root.partial == partial}
        checkpoints = list(group)
        wanted = set(checkpoints[-1:])
        for policy in policies:
            if callable(policy):
                wanted.update(filter(policy, checkpoints))
            else:
                wanted.update(policy._select(checkpoints))
        doomed += [commit for checkpoint, commit in group.items() if checkpoint not in wanted]
    return sorted(doomed, key=lambda commit: commit.root.sequence)


def best(found: Scan, policy: Best) -> Checkpoint | None:
    """The checkpoint that `policy` ranks first, among those that aren't set aside."""
    return next(iter(policy._select([Checkpoint(commit) for commit in found.current])), None)
