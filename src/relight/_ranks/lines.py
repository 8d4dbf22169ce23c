"""Connections between two ranks, made when one of them first needs the other.

Each is a gloo group of two. A group of the whole world would connect every rank to every other, and one dead rank
would break it for all.
"""

import atexit
import contextlib
import datetime
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from relight._base.errors import RankError
from relight._ranks.store_line import StoreLine
from relight._ranks.world import LONGEST_TIMEOUT, Meeting, World
from relight._torch.group_stores import cloned, prefixed

logger = logging.getLogger("relight")

_MESSAGE = 0  # Gloo pairs a send with a receive by such a number.
_NEVER_SENT = 1
_FOR_EVER = datetime.timedelta(seconds=LONGEST_TIMEOUT)
_SECONDS_BETWEEN_CHECKS = 1.0  # of whether the other ends are alive
_SECONDS_TO_END = 10.0
_SECONDS_TO_TRY_GLOO = 5.0  # where the store can stand in for it. Gloo waits up to five times as long.


class GlooLine:
    """One end of a connection. One thread at a time may send and receive, and any thread may hang up.

    Making one blocks until the other end is being made too. `patience` is gloo's timeout for that, in seconds.
    Every failure is a `RankError`.
    """

    def __init__(self, world: World, key: str, peer: int, is_caller: bool, patience: float) -> None:
        self.peer = peer
        self._other_end = int(is_caller)
        self._timeout = datetime.timedelta(seconds=world.timeout)
        limit = datetime.timedelta(seconds=patience)
        with self._reaching():
            store = prefixed(cloned(world.store), key)  # Gloo blocks its connection to the store.
            self._group: Any = dist.ProcessGroupGloo(store, 1 - self._other_end, 2, limit)

    def send(self, data: bytes | memoryview) -> None:
        """A `memoryview` has to be writable, and isn't copied."""
        with self._reaching():
            self._group.send([torch.tensor([len(data)], device="cpu")], self._other_end, _MESSAGE).wait(self._timeout)
            if data:
                memory = bytearray(data) if isinstance(data, bytes) else data
                self._group.send([_tensor_over(memory)], self._other_end, _MESSAGE).wait(self._timeout)

    def receive(self, is_patient: bool = False) -> bytearray:
        """The next message. If `is_patient`, there is no limit to the time until it begins."""
        message = bytearray(self._receive_length(_FOR_EVER if is_patient else self._timeout))
        self._receive_body(memoryview(message))
        return message

    def receive_into(self, buffer: memoryview) -> int:
        """Puts the next message at the front of `buffer`, and returns its length."""
        length = self._receive_length(self._timeout)
        if length > len(buffer):
            self.hang_up()
            raise RankError(f"Rank {self.peer} sent {length} bytes where {len(buffer)} were asked for.")
        self._receive_body(buffer[:length])
        return length

    def hang_up(self) -> None:
        """Makes every call on either end fail, also those that are waiting."""
        with contextlib.suppress(RuntimeError):  # Gloo has no call for this, but closes a connection on a time-out.
            nothing = torch.zeros(1, device="cpu")
            self._group.recv([nothing], self._other_end, _NEVER_SENT).wait(datetime.timedelta(milliseconds=1))

    def _receive_length(self, timeout: datetime.timedelta) -> int:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        with self._reaching():
            self._group.recv([length], self._other_end, _MESSAGE).wait(timeout)
        return int(length)

    def _receive_body(self, buffer: memoryview) -> None:
        if buffer:
            with self._reaching():
                self._group.recv([_tensor_over(buffer)], self._other_end, _MESSAGE).wait(self._timeout)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"The connection to rank {self.peer} has failed. If that rank is alive, set GLOO_SOCKET_IFNAME to "
                f"the interface on which the nodes reach each other. Gloo said: {error}"
            ) from error


Line = GlooLine | StoreLine


class Switchboard:
    """Calls other ranks, and answers their calls, each on a thread of its own. Any thread may use it.

    Every rank makes one between the same two rounds of a meeting, which waits for nobody. It hangs up on a rank
    whose host has died.

    Args:
        name: Tells it from others that are made between those rounds.
        answer: Serves one caller until the line fails.
        calls: How many ranks will call, if that is known. The store is then left alone once they have. If it
            isn't, as in a resume, the lines are brief, and go through the store where gloo can't connect.
    """

    def __init__(self, meeting: Meeting, name: str, answer: Callable[[Line], None], calls: int | None = None) -> None:
        self._world = meeting.world
        self._key = f"{meeting.key}/lines/{meeting.round}/{name}"
        self._answer = answer
        self._calls = calls
        self._has_gloo_failed = False
        self._pid = os.getpid()
        self._is_closed = threading.Event()
        self._lines: list[Line] = []
        self._threads: list[threading.Thread] = []
        # The threads are daemons, or a script that never closes would never end. Yet they must end before Python does.
        atexit.register(self.close)
        self._start(self._operate)

    def call(self, rank: int) -> Line:
        """Makes a new line to `rank`."""
        world = self._world
        with world.reaching_store():
            key = f"{self._key}/{rank}/{world.store.add(f'{self._key}/{rank}', 1)}"
            world.store.set(f"{key}/from", str(world.rank))
            world.watch(rank)
            for waited in world.poll():
                if world.store.check([f"{key}/answered"]):
                    return self._connect(key, rank, is_caller=True)
                if self._is_closed.is_set() or (waited > _SECONDS_BETWEEN_CHECKS and world.has_died(rank)):
                    break
        raise RankError(f"Rank {rank} doesn't answer rank {world.rank}. It has died, or has given up.")

    def close(self) -> None:
        """Hangs up every line, whatever is under way on it."""
        if os.getpid() != self._pid:
            return
        atexit.unregister(self.close)
        self._is_closed.set()
        for line in list(self._lines):
            line.hang_up()
        deadline = time.monotonic() + _SECONDS_TO_END
        for thread in self._threads:  # The first may still add to the list.
            thread.join(max(deadline - time.monotonic(), 0))
        self._lines.clear()

    def _start(self, work: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=work, args=arguments, name="relight-peer", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _connect(self, key: str, peer: int, is_caller: bool) -> Line:
        if self._calls is None:
            line = self._connect_somehow(key, peer, is_caller)
        else:
            line = GlooLine(self._world, key, peer, is_caller, self._world.timeout)
        self._lines.append(line)
        if self._is_closed.is_set():
            line.hang_up()
        return line

    def _connect_somehow(self, key: str, peer: int, is_caller: bool) -> Line:
        """A job whose training doesn't use gloo may have no network for it, and must still be able to resume."""
        through_store = StoreLine(self._world, key, peer)

        def both_say(is_so: bool) -> bool:
            through_store.send(bytes([is_so]))
            return bool(through_store.receive()[0]) and is_so

        self._lines.append(through_store)  # It is hung up if the peer dies meanwhile.
        line: Line = through_store
        if both_say(not self._has_gloo_failed):
            try:
                patience = min(_SECONDS_TO_TRY_GLOO, self._world.timeout / 8)
                line = GlooLine(self._world, key, peer, is_caller, patience)
            except RankError as error:
                self._has_gloo_failed = True
                logger.warning("Reading from other nodes through the process group's store, which is slow. %s", error)
            if not both_say(line is not through_store):
                line = through_store
        with contextlib.suppress(ValueError):
            self._lines.remove(through_store)
        return line

    def _operate(self) -> None:
        answered = 0
        last_call = last_check = time.monotonic()
        while True:
            pause = _SECONDS_BETWEEN_CHECKS
            if answered != self._calls:
                key = f"{self._key}/{self._world.rank}/{answered + 1}"
                with contextlib.suppress(dist.DistError):  # The callers find that out for themselves.
                    if self._world.store.check([f"{key}/from"]):
                        self._start(self._take_call, key)
                        answered += 1
                        last_call = time.monotonic()
                pause = self._world.pause_after(time.monotonic() - last_call)
            if self._is_closed.wait(pause):
                return
            if time.monotonic() - last_check >= _SECONDS_BETWEEN_CHECKS:
                self._hang_up_on_dead()
                last_check = time.monotonic()

    def _take_call(self, key: str) -> None:
        world = self._world
        with contextlib.suppress(RankError), world.reaching_store():
            caller = int(world.store.get(f"{key}/from"))
            world.watch(caller)
            world.store.set(f"{key}/answered", "")
            line = self._connect(key, caller, is_caller=False)
            try:
                self._answer(line)
            finally:
                line.hang_up()

    def _hang_up_on_dead(self) -> None:
        for line in list(self._lines):
            if not self._is_closed.is_set() and self._world.has_died(line.peer):
                line.hang_up()
                with contextlib.suppress(ValueError):  # `close` has just emptied the list.
                    self._lines.remove(line)


def _tensor_over(memory: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)
