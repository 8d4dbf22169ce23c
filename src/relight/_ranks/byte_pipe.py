"""Bulk bytes from rank 0 to the others, over a gloo group of our own, whatever the training group's back end is."""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from relight._base.errors import RankError
from relight._ranks.world import Meeting, prefixed


class BytePipe:
    """Every rank of the meeting has to make one."""

    def __init__(self, meeting: Meeting) -> None:
        world = meeting.world
        self._meeting = meeting
        store = prefixed(world.store, f"{meeting.key}/pipe/{meeting.round}")
        with self._reaching("another rank"):
            self._group: Any = dist.ProcessGroupGloo(
                store, world.rank, world.size, datetime.timedelta(seconds=world.timeout)
            )

    def send(self, data: torch.Tensor | None, rank: int) -> None:
        """None says that the meeting has failed."""
        with self._reaching(f"rank {rank}"):
            self._group.send([torch.tensor([-1 if data is None else len(data)], device="cpu")], rank, 0).wait()
            if data is not None:
                self._group.send([data], rank, 0).wait()

    def receive(self) -> torch.Tensor:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        with self._reaching("rank 0"):
            self._group.recv([size], 0, 0).wait()
            if size >= 0:
                data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
                self._group.recv([data], 0, 0).wait()
                return data
        self._meeting.check()
        raise RankError(f"Could not {self._meeting.purpose}, because rank 0 failed.")

    @contextlib.contextmanager
    def _reaching(self, whom: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(f"Could not {self._meeting.purpose}: lost the connection to {whom} ({error}).") from error
