"""`relight.Memory`: where and how often a `Checkpointer` takes snapshots."""

import dataclasses
import numbers
import os
from collections.abc import Sequence

from relight._run.schedule import Rule, Schedule
from relight._storage import Location, urls


@dataclasses.dataclass(frozen=True)
class Memory:
    """Has a `Checkpointer` keep snapshots in the node's memory, so that a crash loses only the last step or two.

    A snapshot outlives the process, but not the node, so it isn't durable. `resume` takes it if it is the newest. The
    folder needs room for twice the state of the node's ranks, and for three times if durable saves are slow.

    Args:
        folder: A folder in memory (a tmpfs) on each node. Several runs may share it.
        every: When `maybe_save` takes a snapshot. It takes what the `Checkpointer`'s `every` does, such as 1 or "3%".

    Example:
        state = {"model": model, "optimizer": optimizer}
        with relight.Checkpointer("runs/safe", state, every="30min", memory=relight.Memory(every=1)) as checkpointer:
            for step in range(checkpointer.resume().step + 1, 11):
                train_on(dataset[step])
                checkpointer.maybe_save(step)
    """

    folder: Location = "/dev/shm"
    every: Rule | Sequence[Rule] = 1

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"Memory takes a folder first, not {self.folder!r}. Did you mean Memory(every=...)?")
        path = os.fspath(self.folder)
        if not path or not isinstance(urls.parse(path), str):
            raise ValueError('Memory needs a folder on the node, such as "/dev/shm", and not a URL or an empty path.')
        if self.every is None:
            raise TypeError("Memory needs an every, such as 1. To take no snapshots, pass memory=None.")
        Schedule(self.every)  # It raises now if a rule is wrong.


def check_copies(copies: object, memory: object, each_node: bool) -> None:
    """Raises unless these arguments of a `Checkpointer` make sense together."""
    if not isinstance(memory, Memory | None):
        raise TypeError(f'memory takes a relight.Memory, as in relight.Memory("/dev/shm", every=1); not {memory!r}')
    if isinstance(copies, bool) or not isinstance(copies, numbers.Integral):
        raise TypeError(f"copies must be a whole number of nodes, not {copies!r}")
    if int(copies) < 1:
        raise ValueError(f"copies counts the node that takes a checkpoint too, so it is at least 1, not {copies}")
    if int(copies) > 1 and memory is None and not each_node:
        raise ValueError(
            f"copies={copies} is for what is kept on nodes, so it needs memory= or each_node=True. For a second copy "
            "of a shared folder, pass mirror=."
        )
