"""Makes sure that nodes which copy and prune at their own pace always have a checkpoint in common."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from relight._ranks.world import Meeting

_SECONDS_FOR_OTHERS = 10.0  # How long a run's end waits for other nodes, only so that it can prune a little more.


class Marks(NamedTuple):
    """Two attempts that no node may prune."""

    anchor: str | None  # Every node has copied it.
    goal: str | None  # Every node copies it before any other. It becomes the anchor once they all have.


class CommonStep:
    """One rank's share in the agreement on the `Marks`, for copies to the mirror or to peers.

    Those who copy count their finished copies in the store. Rank 0 looks at the counts at the start of each save, and
    moves the marks. So no rank ever waits for another's copies, and at most two more checkpoints are kept.

    The thread that copies may call `report` and `give_up`, and read the attributes. The `Run` makes all other calls.

    Args:
        name: Tells it from others that are made in the same meeting.
        copiers: How many ranks have to copy a checkpoint.
        anchor: The newest checkpoint that they had in common when the run resumed.
    """

    def __init__(self, meeting: Meeting, name: str, copiers: int, anchor: str | None) -> None:
        self._world = meeting.world
        self._key = f"{meeting.key}/common/{name}"
        self._copiers = copiers
        self._committed_goal: str | None = None  # A goal whose save has failed may be on some nodes only.
        self.marks = Marks(anchor, None)
        self.last: str | None = None  # the newest whole checkpoint of this start

    @property
    def goal(self) -> str | None:
        return self.marks.goal

    @property
    def kept(self) -> frozenset[str]:
        return frozenset(filter(None, self.marks))

    def report(self, attempt: str) -> None:
        """This rank has copied a checkpoint. It says so only once."""
        with contextlib.suppress(dist.DistError):
            self._world.store.add(f"{self._key}/{attempt}", 1)

    def give_up(self, attempt: str) -> None:
        """This rank has failed to copy a checkpoint, so the others should turn to a later one."""
        with contextlib.suppress(dist.DistError):
            self._world.store.set(f"{self._key}/{attempt}/failed", "")

    def choose(self, new: str, stays: Callable[[str], bool]) -> Marks:
        """On rank 0, the marks from the whole save `new` on. `stays` tells if an attempt will outlast that save."""
        anchor, goal = self.marks
        with self._world.reaching_store():
            for attempt in filter(None, dict.fromkeys([self.last, goal])):
                if self._is_common(attempt):
                    return Marks(attempt, new)
            if goal is None or goal != self._committed_goal or not stays(goal) or self._has_failed(goal):
                return Marks(anchor, new)
        return self.marks

    def take(self, marks: Marks) -> None:
        self.marks = marks

    def committed(self, attempt: str) -> None:
        """Every node has committed a whole checkpoint."""
        self.last = attempt
        if attempt == self.goal:
            self._committed_goal = attempt

    def settle(self) -> None:
        """At a run's end, waits a little for the others to copy the last checkpoint. Only that is then marked."""
        last = self.last
        if last is None or self.marks == Marks(last, None):
            return
        world = self._world
        with contextlib.suppress(dist.DistError):
            for _ in world.poll(_SECONDS_FOR_OTHERS):
                if self._is_common(last):
                    self.marks = Marks(last, None)
                    return
                if self._has_failed(last) or world.has_dead_neighbour():
                    return

    def _is_common(self, attempt: str) -> bool:
        return bool(self._world.store.add(f"{self._key}/{attempt}", 0) >= self._copiers)

    def _has_failed(self, attempt: str) -> bool:
        return bool(self._world.store.check([f"{self._key}/{attempt}/failed"]))
