"""What a process keeps about one group's store from one meeting to the next, and the handshake that begins it.

torchrun's store outlives a restart, with the keys of the dead processes still in it. So before their first meeting,
the ranks agree on a *session*: a random prefix for all their keys, which no earlier launch has used.

1. Rank 0 writes its random token under the key `session`.
2. Every rank writes a greeting with its own token under that session. If it has read an earlier launch's session, it
   greets again when the key changes.
3. When all have greeted, rank 0 publishes the greetings together, as the welcome.
4. A rank that finds its own token in the welcome knows that the session belongs to this launch.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from relight._base import processes
from relight._base.errors import RankError
from relight._ranks import pulses
from relight._ranks.wording import describe_absence
from relight._torch.group_stores import Connection, Store, prefixed

# The limits of a pause between two looks at the store, in seconds.
_SHORTEST_PAUSE = 0.0002
_SHORTEST_PAUSE_PER_RANK = 1e-5  # One server answers every rank, so each rank of a large group asks less often.
_LONGEST_PAUSE = 0.1

REQUEST_SIZE = 4 << 20  # bytes. The store's server drops a connection that sends it over 8 MiB in one value.


def set_in_pieces(store: Store, key: str, value: bytes | memoryview) -> None:
    """Sets a key to a value of any length. Until this returns, the key may hold only the start of the value."""
    store.set(key, bytes(value[:REQUEST_SIZE]))
    for start in range(REQUEST_SIZE, len(value), REQUEST_SIZE):
        store.append(key, bytes(value[start : start + REQUEST_SIZE]))


class _Greeting(NamedTuple):
    token: str
    identity: str  # of the process
    host: str


class Channel:
    """This process's access to the store of one group. Every `World` on that group shares it, so that two of them
    never give their meetings the same key.

    Only the thread that calls `World.meet` changes a channel. Any thread may use `store` and `poll`, and watch ranks.

    Attributes:
        store: Our connection to the group's store, under a prefix that keeps our keys apart from torch's. Our threads
            share it, so a call that blocks needs a clone of it.
        rank: This process's rank within the group.
        size: The number of ranks in the group.
        neighbours: The ranks just before and after this one. Watching them reveals a rank that has died long before
            the timeout would.
        missed: The purposes of the meetings that have failed to begin since the ranks last met.
    """

    def __init__(self, connection: Connection, rank: int, size: int, session: str | None = None) -> None:
        self._connection = connection
        self.store = prefixed(connection.store, "relight")
        self.rank = rank
        self.size = size
        self.neighbours = sorted({(rank - 1) % size, (rank + 1) % size} - {rank})
        self.missed: set[str] = set()
        self._session = session
        self._meeting_numbers = itertools.count()
        self._token = secrets.token_hex(8)
        self._greetings: list[_Greeting] = []
        self._listener: pulses.Listener | None = None
        self._watching = threading.Lock()
        self._watched: set[int] = set()
        self._processes: dict[int, str] = {}  # the identities of the watched ranks that can be seen from here
        self._pulses: dict[int, pulses.Watch] = {}  # of the watched ranks on other hosts

    def open_session(self, purpose: str, timeout: float) -> None:
        """Agrees on a session with the other ranks, unless there is one already. `purpose` is for the error."""
        if self._session:
            return
        store = self.store
        if self.rank == 0:
            store.set("session", self._token)
        greeted_session = None
        greeting_keys: list[str] = []
        for _ in self.poll(timeout):
            if not store.check(["session"]):
                continue
            session = store.get("session").decode()
            if session != greeted_session:
                greeted_session = session
                greeting_keys = [f"{session}/hello/{rank}" for rank in range(self.size)]
                store.set(greeting_keys[self.rank], f"{self._token},{processes.identity()},{pulses.host_name()}")
            welcome = self._read_welcome(session, greeting_keys)
            if self._token in welcome:
                self._greetings = [_Greeting(*greeting.split(",")) for greeting in welcome.split()]
                self._session = session
                self._be_watchable()
                return
        absent = [rank for rank, key in enumerate(greeting_keys) if not store.check([key])]
        # If nobody's greeting is missing, then rank 0 hasn't named the session or hasn't sent the welcome.
        raise RankError(describe_absence(absent or [0], purpose, timeout))

    def next_meeting_key(self) -> str:
        """Takes the next meeting's prefix. Ranks that have made the same calls get the same one."""
        return f"{self._session}/{next(self._meeting_numbers)}"

    def poll(self, timeout: float) -> Iterator[float]:
        """Yields the seconds waited so far, at growing intervals, until `timeout` has passed.

        We poll because the store's own blocking `wait` would keep every other thread from using the store.
        """
        began = time.monotonic()
        yield 0
        while (waited := time.monotonic() - began) < timeout:
            time.sleep(self.pause_after(waited))
            yield waited

    def pause_after(self, waited: float) -> float:
        """How many seconds to let pass before the next look at the store."""
        return min(max(waited / 8, _SHORTEST_PAUSE, self.size * _SHORTEST_PAUSE_PER_RANK), _LONGEST_PAUSE)

    def watch(self, rank: int) -> None:
        """Begins to watch a rank that has been to a meeting, unless it is being watched already."""
        with self._watching:
            if rank in self._watched or not self._greetings:
                return
            self._watched.add(rank)
            self._watch_process(rank)
            own_host = self._greetings[self.rank].host
            host = self._greetings[rank].host
            key = f"{self._session}/pulse/{rank}"
            if host != own_host and self.store.check([key]):
                self._pulses[rank] = pulses.Watch(self.store.get(key).decode(), pulses.shares_network(host, own_host))

    def has_ended(self, rank: int) -> bool:
        """Whether a watched rank's process, which could be seen from here, is gone."""
        return rank in self._processes and processes.has_ended(self._processes[rank])

    def has_gone_silent(self, rank: int) -> bool:
        """Whether a watched rank on another host has died, or its host has. A rank that is only busy hasn't."""
        return rank in self._pulses and self._pulses[rank].has_stopped()

    def _read_welcome(self, session: str, greeting_keys: list[str]) -> str:
        """Returns the welcome, or "" if there is none yet. Rank 0 first publishes it, if every rank has greeted."""
        key = f"{session}/welcome"
        if self.rank == 0 and self.store.check(greeting_keys):
            self.store.set(key, b" ".join(self.store.multi_get(greeting_keys)))
        if not self.store.check([key]):
            return ""
        return str(self.store.get(key).decode())

    def _be_watchable(self) -> None:
        for rank in self.neighbours:
            self._watch_process(rank)
        if len({greeting.host for greeting in self._greetings}) > 1:
            self._listener = pulses.Listener()
            if self._listener.address:
                self.store.set(f"{self._session}/pulse/{self.rank}", self._listener.address)

    def _watch_process(self, rank: int) -> None:
        identity = self._greetings[rank].identity
        if processes.is_running_here(identity):
            self._processes[rank] = identity
