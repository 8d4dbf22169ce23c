"""A connection between two ranks that goes through the store, for hosts between which gloo can't connect."""

import contextlib
import threading

import torch.distributed as dist

from relight._base.errors import RankError
from relight._ranks.channel import set_in_pieces
from relight._ranks.world import World


class StoreLine:
    """Works like a `GlooLine`, but slowly. A message stays in the store until it has been received."""

    def __init__(self, world: World, key: str, peer: int) -> None:
        self.peer = peer
        self._world = world
        self._key = key
        self._sent = 0
        self._received = 0
        self._is_hung_up = threading.Event()

    def send(self, data: bytes | memoryview) -> None:
        store = self._world.store
        key = f"{self._key}/to/{self.peer}/{self._sent}"
        with self._world.reaching_store():
            set_in_pieces(store, key, data)
            store.set(f"{key}/whole", "")
        self._sent += 1

    def receive(self, is_patient: bool = False) -> bytearray:
        store = self._world.store
        key = f"{self._key}/to/{self._world.rank}/{self._received}"
        with self._world.reaching_store():
            while not self._appears(f"{key}/whole"):
                if not is_patient:
                    raise RankError(f"Rank {self.peer} hasn't answered rank {self._world.rank} within the timeout.")
            message = bytearray(store.get(key))
            store.delete_key(key)
            store.delete_key(f"{key}/whole")
        self._received += 1
        return message

    def receive_into(self, buffer: memoryview) -> int:
        message = self.receive()
        buffer[: len(message)] = message
        return len(message)

    def hang_up(self) -> None:
        if not self._is_hung_up.is_set():
            self._is_hung_up.set()
            with contextlib.suppress(dist.DistError):
                self._world.store.set(f"{self._key}/hung-up", "")

    def _appears(self, key: str) -> bool:
        store = self._world.store
        for _ in self._world.poll():
            if store.check([key]):
                return True
            if self._is_hung_up.is_set() or store.check([f"{self._key}/hung-up"]):
                raise RankError(f"The connection to rank {self.peer} has been closed.")
        return False
