"""What a run on several nodes does so that it can lose one: copies on peers, and a step that all mirrors have."""

from collections.abc import Callable, Sequence
from typing import Any

from relight._ranks.world import Meeting
from relight._run import placeholder
from relight._run.common_step import CommonStep, Marks
from relight._run.peer_queue import PeerQueue
from relight._run.peers import Peers, usable_copies
from relight._run.resume_candidates import Start
from relight._storage import Folder


class Spread:
    """Owns the `PeerQueue` and the `CommonStep`s of one start of a run. On one node it has neither.

    It also keeps the placeholder in a folder that has no checkpoint yet. Its `Run` calls it, on every rank.

    Attributes:
        in_mirror: What the nodes' folders in the mirror have in common.
    """

    def __init__(self) -> None:
        self.in_mirror: CommonStep | None = None
        self._queue: PeerQueue | None = None
        self._unsaved_folder: Folder | None = None  # the run's folder, on a leader, until this start's first whole save

    @classmethod
    def begin(
        cls, meeting: Meeting, folder: Folder, leaders: Sequence[int], copies: int, has_mirror: bool, start: Start
    ) -> "Spread":
        """Collective. `leaders` has, for each rank, the first that sees the same `folder`."""
        spread = cls()
        world = meeting.world
        if world.rank in leaders:
            spread._unsaved_folder = folder
            if world.rank in start.newcomers:
                placeholder.leave(folder)
        if has_mirror and any(leaders):
            spread.in_mirror = CommonStep(meeting, "mirror", len(set(leaders)), start.whole_in_mirror)
        copies = usable_copies(copies, leaders, folder, warns=world.rank == 0)
        if copies > 1:
            on_peers = CommonStep(meeting, "peers", world.size, start.whole_on_nodes)
            spread._queue = PeerQueue(Peers(meeting, folder, leaders, copies), on_peers)
        return spread

    @property
    def kept_on_nodes(self) -> frozenset[str]:
        """The attempts that no node may prune from its own folder."""
        return self._queue.common.kept if self._queue else frozenset()

    def choose_marks(self, attempt: str, stays: Callable[[str], bool]) -> list[Marks]:
        """On rank 0, what every rank has to pass to `take_marks` before the whole save `attempt`."""
        return [common.choose(attempt, stays) for common in self._commons()]

    def take_marks(self, chosen: Sequence[Any]) -> None:
        for common, marks in zip(self._commons(), chosen, strict=False):
            common.take(Marks(*marks))

    def committed(self, folder: Folder, attempt: str, is_whole: bool) -> None:
        """Every node has committed a checkpoint."""
        if is_whole:
            for common in self._commons():
                common.committed(attempt)
            if self._unsaved_folder:
                placeholder.remove(self._unsaved_folder)
                self._unsaved_folder = None
        if self._queue:
            self._queue.add(folder, attempt)

    def drain(self) -> None:
        """Waits for the copies that this rank makes, and for those that are made of its part."""
        if self._queue:
            self._queue.drain()

    def settle(self) -> None:
        """Lets go of older checkpoints, if the other nodes finish copying the last one soon."""
        for common in self._commons():
            common.settle()

    def close(self) -> None:
        if self._queue:
            self._queue.close()

    def _commons(self) -> list[CommonStep]:
        commons = [self.in_mirror] if self.in_mirror else []
        if self._queue:
            commons.append(self._queue.common)
        return commons
