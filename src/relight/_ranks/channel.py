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
import time
from collections.abc import Iterator

from relight._base import processes
from relight._base.errors import RankError
from relight._ranks.wording import describe_absence
from relight._torch.group_stores import Connection, prefixed

# The limits of a pause between two looks at the store, in seconds.
_SHORTEST_PAUSE = 0.0002
_SHORTEST_PAUSE_PER_RANK = 1e-5  # One server answers every rank, so each rank of a large group asks less often.
_LONGEST_PAUSE = 0.1


class Channel:
    """This process's access to the store of one group. Every `World` on that group shares it, so that two of them
    never give their meetings the same key.

    Only the thread that calls `World.meet` changes a channel. Any thread may use `store`, `poll` and `neighbours`.

    Attributes:
        store: Our connection to the group's store, under a prefix that keeps our keys apart from torch's. Our threads
            share it, so a call that blocks needs a clone of it.
        rank: This process's rank within the group.
        size: The number of ranks in the group.
        neighbours: The `processes.identity` of the ranks just before and after this one, if they run on this host.
            Watching them reveals a rank that has died long before the timeout would.
        missed: The purposes of the meetings that have failed to begin since the ranks last met.
    """

    def __init__(self, connection: Connection, rank: int, size: int, session: str | None = None) -> None:
        self._connection = connection
        self.store = prefixed(connection.store, "relight")
        self.rank = rank
        self.size = size
        self.neighbours: dict[int, str] = {}
        self.missed: set[str] = set()
        self._session = session
        self._meeting_numbers = itertools.count()
        self._token = secrets.token_hex(8)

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
                store.set(greeting_keys[self.rank], f"{self._token},{processes.identity()}")
            welcome = self._read_welcome(session, greeting_keys)
            if self._token in welcome:
                self.neighbours = self._find_neighbours(welcome)
                self._session = session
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
        shortest_pause = max(_SHORTEST_PAUSE, self.size * _SHORTEST_PAUSE_PER_RANK)
        yield 0
        while (waited := time.monotonic() - began) < timeout:
            pause = max(waited / 8, shortest_pause)
            time.sleep(min(pause, _LONGEST_PAUSE))
            yield waited

    def _read_welcome(self, session: str, greeting_keys: list[str]) -> str:
        """Returns the welcome, or "" if there is none yet. Rank 0 first publishes it, if every rank has greeted."""
        key = f"{session}/welcome"
        if self.rank == 0 and self.store.check(greeting_keys):
            self.store.set(key, b" ".join(self.store.multi_get(greeting_keys)))
        if not self.store.check([key]):
            return ""
        return str(self.store.get(key).decode())

    def _find_neighbours(self, welcome: str) -> dict[int, str]:
        identities = [greeting.partition(",")[2] for greeting in welcome.split()]
        before = (self.rank - 1) % self.size
        after = (self.rank + 1) % self.size
        return {rank: identities[rank] for rank in (before, after) if processes.is_running_here(identities[rank])}
