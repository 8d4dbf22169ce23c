"""Sends bulk bytes from rank 0 to the other ranks, for which the store would be too slow."""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from relight._base.errors import RankError
from relight._ranks.world import Meeting
from relight._torch.group_stores import cloned, prefixed

_TAG = 0  # Gloo pairs a send with a receive by this number. We have only one kind of message.
_FAILED = -1  # Rank 0 sends this in place of a length.


class BytePipe:
    """A connection from rank 0 to each other rank of a meeting. It belongs to the thread that has the meeting.

    It owns a gloo group, so it works whatever the training group's back end is. Every rank has to make its pipe
    between the same two rounds of the meeting, and making one waits for the others.
    """

    def __init__(self, meeting: Meeting) -> None:
        world = meeting.world
        self._meeting = meeting
        timeout = datetime.timedelta(seconds=world.timeout)
        with self._reaching("another rank"):
            # Gloo blocks its connection to the store until the other ranks have come.
            store = prefixed(cloned(world.store), f"{meeting.key}/pipe/{meeting.round}")
            self._group: Any = dist.ProcessGroupGloo(store, world.rank, world.size, timeout)

    def send(self, data: torch.Tensor | None, rank: int) -> None:
        """Sends a flat `uint8` tensor from rank 0 to `rank`. None tells that rank that the meeting has failed."""
        length = _FAILED if data is None else len(data)
        with self._reaching(f"rank {rank}"):
            self._group.send([torch.tensor([length], device="cpu")], rank, _TAG).wait()
            if data is not None:
                self._group.send([data], rank, _TAG).wait()

    def receive(self) -> torch.Tensor:
        """Returns the next tensor that rank 0 sends to this rank. Raises the meeting's error if rank 0 has failed."""
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        with self._reaching("rank 0"):
            self._group.recv([length], 0, _TAG).wait()
            if int(length) != _FAILED:
                data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
                self._group.recv([data], 0, _TAG).wait()
                return data
        self._meeting.check()
        raise RankError(f"Could not {self._meeting.purpose}, because rank 0 failed.")

    @contextlib.contextmanager
    def _reaching(self, whom: str) -> Iterator[None]:
        """Turns gloo's errors inside the block into a `RankError` that names the other end."""
        try:
            yield
        except RuntimeError as error:
            raise RankError(f"Could not {self._meeting.purpose}: lost the connection to {whom} ({error}).") from error
