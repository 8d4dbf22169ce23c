"""How ranks agree: rounds of messages through the c10d store, each with a deadline.

The store works whatever the group's back end is and from any thread, and it can say who is absent. The training
group is never used. One process is a world of one, whose rounds are plain calls.
"""

import contextlib
import datetime
import itertools
import secrets
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import msgspec
import torch.distributed as dist

from relight._base import errors, processes
from relight._base.checksums import digest
from relight._base.errors import CheckpointError, RankError
from relight._ranks.wording import EVERY_RANK_MUST_CALL, describe_absence, describe_failure, name_ranks, sendable_text

R = TypeVar("R")
Shared = tuple[type[CheckpointError], ...]

DEFAULT_TIMEOUT = 600.0
_SUSPICION = 2.0  # seconds of waiting, after which a rank looks whether its neighbours are alive


class OutcomeUnknown(RankError):
    """The store went away in a round, which the others may have seen succeed."""


class _Failure(msgspec.Struct, array_like=True):
    error: str  # the class that every rank raises
    message: str
    absent: list[int] = []  # the ranks that never came, and so don't know of this meeting

    def exception(self) -> CheckpointError:
        error: CheckpointError = getattr(errors, self.error)(self.message)
        return error


class _Outcome(msgspec.Struct, array_like=True):
    failure: _Failure | None
    reply: Any = None


class _Channel:
    """The keys of one process group. Every `World` on that group shares it, and so numbers its meetings alike."""

    def __init__(self, store: Any) -> None:
        self.store: Any = prefixed(store, "relight")
        self.session: str | None = None
        self.meetings = itertools.count()
        self.token = secrets.token_hex(8)
        self.neighbours: dict[int, str] = {}  # the processes of the ranks beside this one, if they are on its host
        self.missed: set[str] = set()  # the purposes that came to nothing since the ranks last met


_CHANNELS: "weakref.WeakKeyDictionary[Any, _Channel]" = weakref.WeakKeyDictionary()


def checked_timeout(timeout: float | datetime.timedelta) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if not seconds > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {seconds!r}")
    return seconds


class World:
    """The ranks that save or restore together."""

    def __init__(self, group: Any = None, timeout: float = DEFAULT_TIMEOUT, collective: bool = True) -> None:
        self.rank, self.size, self.timeout = 0, 1, checked_timeout(timeout)
        self.members: Sequence[int] = (0,)  # the ranks' numbers in the default group
        self._farewell: str | None = None  # the key under which a rank says why it left
        if dist.is_available() and dist.is_initialized():
            self.members = (dist.get_rank(),)
            if collective:
                group = group.get_group() if hasattr(group, "get_group") else group or dist.group.WORLD
                if not isinstance(group, dist.ProcessGroup):
                    raise ValueError("group= must be a process group that this rank belongs to")
                self.rank, self.size = group.rank(), group.size()
                self.members = dist.get_process_group_ranks(group)
                if group not in _CHANNELS:
                    _CHANNELS[group] = _Channel(dist.distributed_c10d._get_process_group_store(group))
                self._channel = _CHANNELS[group]

    @classmethod
    def among(cls, members: Sequence[int], session: str, timeout: float) -> Self:
        """Ranks that were told of each other and of a new `session`. Their meetings can't cross any group's."""
        world = cls(timeout=timeout, collective=False)
        if len(members) > 1:
            world.rank, world.size, world.members = members.index(dist.get_rank()), len(members), members
            world._channel = _Channel(dist.distributed_c10d._get_default_store())
            world._channel.session = session
        return world

    def meet(self, purpose: str) -> "Meeting":
        """Returns once every rank has come for the same purpose, such as "save step 5"."""
        if self.size == 1:
            return Meeting(self, purpose, "")
        missed = self._channel.missed
        try:
            meeting = self._join(purpose)
        except RankError:
            missed.add(purpose)
            raise
        missed.clear()
        self._farewell = self._farewell or f"{meeting.key}/farewell"
        return meeting

    def leave(self, error: BaseException | None) -> None:
        """After an error this rank won't come to the next meeting, so the others needn't wait for it."""
        key, self._farewell = self._farewell, None
        if key and isinstance(error, Exception):
            with contextlib.suppress(dist.DistError):
                self.store.compare_set(
                    key, b"", msgspec.msgpack.encode([self.rank, describe_failure(self.rank, error)])
                )

    @property
    def store(self) -> Any:
        return self._channel.store

    @contextlib.contextmanager
    def reaching_store(self) -> Iterator[None]:
        try:
            yield
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            raise OutcomeUnknown(
                f"Rank {self.rank} lost the process group's store: rank 0 or its launcher has died. Restart the job; "
                "it resumes from the last checkpoint."
            ) from error

    def _join(self, purpose: str) -> "Meeting":
        """Goes from one meeting to the next until this rank is in step with the others."""
        channel = self._channel
        with self.reaching_store():
            session = self._session(purpose)
            while True:
                meeting = Meeting(self, purpose, f"{session}/{next(channel.meetings)}")
                try:
                    with meeting:
                        late = meeting.decide([purpose, sorted(channel.missed)], _find_late, shared=(RankError,))
                except RankError:
                    if meeting._went_without(self.rank):
                        continue
                    raise
                if self.rank in late:
                    raise RankError(f"Could not {purpose}: rank {self.rank} came after the others had given up.")
                if not late:
                    return meeting

    def _polling(self, timeout: float | None = None) -> Iterator[float]:
        """Yields the time spent, until it is up. A blocking wait would hold the store against other threads."""
        began, shortest = time.monotonic(), max(0.0002, self.size * 1e-5)  # one server answers every rank
        yield 0
        while (waited := time.monotonic() - began) < (timeout or self.timeout):
            time.sleep(min(max(waited / 8, shortest), 0.1))
            yield waited

    def _session(self, purpose: str) -> str:
        """A prefix that is new to this job. torchrun's store outlives a restart, with the dead job's keys in it."""
        channel, store = self._channel, self.store
        if channel.session:
            return channel.session
        if self.rank == 0:
            store.set("session", channel.token)
        greetings: list[str] = []
        for _ in self._polling():
            if not store.check(["session"]):
                continue
            session = store.get("session").decode()
            if not greetings or not greetings[0].startswith(session):
                greetings = [f"{session}/hello/{rank}" for rank in range(self.size)]
                store.set(greetings[self.rank], f"{channel.token},{processes.identity()}")
            if self.rank == 0 and store.check(greetings):
                store.set(f"{session}/welcome", b" ".join(store.multi_get(greetings)))
            welcome = store.get(f"{session}/welcome").decode() if store.check([f"{session}/welcome"]) else ""
            if channel.token in welcome:
                everyone = [greeting.partition(",")[2] for greeting in welcome.split()]
                beside = {rank: everyone[rank] for rank in ((self.rank - 1) % self.size, (self.rank + 1) % self.size)}
                channel.neighbours = {rank: who for rank, who in beside.items() if processes.is_running_here(who)}
                channel.session = session
                return str(session)
        absent = [rank for rank, key in enumerate(greetings) if not store.check([key])]
        raise RankError(describe_absence(absent or [0], purpose, self.timeout))


class Meeting:
    """One collective operation. An error inside `with meeting:` becomes a `RankError` on every other rank."""

    def __init__(self, world: World, purpose: str, key: str) -> None:
        self.world, self.purpose, self.key = world, purpose, key
        self.round = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)

    def fail(self, error: BaseException, shared: Shared = ()) -> None:
        """Ends the meeting for every rank. They raise `error` too if it is one of `shared`, or else a `RankError`."""
        if self.world.size == 1:
            return
        if isinstance(error, shared):
            failure = _Failure(
                next(c.__name__ for c in type(error).__mro__ if hasattr(errors, c.__name__)), sendable_text(error)
            )
        else:
            failure = _Failure(
                "RankError", f"Could not {self.purpose}, because {describe_failure(self.world.rank, error)}"
            )
        with contextlib.suppress(OutcomeUnknown), self.world.reaching_store():
            while not self._settle(_Outcome(failure)).failure:  # interrupted in a round that went on to succeed
                self.round += 1

    def decide(self, message: Any, judge: Callable[[list[Any]], R], shared: Shared = ()) -> R:
        """Rank 0 calls `judge` on every rank's message, and all get its reply. Both must survive MessagePack.

        A round succeeds on every rank or on none. If `judge` raises one of `shared`, every rank raises that.
        """
        world = self.world
        if world.size == 1:
            return judge([message])
        with world.reaching_store():
            world.store.set(self._key(world.rank), msgspec.msgpack.encode(message))
            world.store.add(self._key("count"), 1)
            outcome = self._judge(judge, shared) if world.rank == 0 else self._await()
            if outcome.failure:
                raise outcome.failure.exception()
        finished, self.round = self._key(""), self.round + 1
        with contextlib.suppress(dist.DistError):  # rank 0 may have left by now, and the store with it
            self._tidy(finished)
        reply: R = outcome.reply
        return reply

    def decide_on_distinct(
        self, message: bytes, judge: Callable[[list[tuple[list[int], bytes]]], R], shared: Shared = ()
    ) -> R:
        """Like `decide`, for large messages that most ranks have in common: each travels once, with its ranks."""
        groups: list[list[int]] = []

        def choose_speakers(digests: list[bytes]) -> list[int]:
            groups.extend(group_ranks(digests))
            return [ranks[0] for ranks in groups]

        speakers = self.decide(digest(message), choose_speakers)
        mine = message if self.world.rank in speakers else None
        return self.decide(mine, lambda messages: judge([(ranks, messages[ranks[0]]) for ranks in groups]), shared)

    def ask_first(self, answer: Callable[[], R], shared: Shared = (CheckpointError,)) -> R:
        """What `answer` gives, or raises, on rank 0."""
        return self.decide(None, lambda _: answer(), shared)

    def check(self) -> None:
        """Raises if another rank has already failed."""
        if self.world.size > 1:
            with self.world.reaching_store():
                if (outcome := self._outcome()) and outcome.failure:
                    raise outcome.failure.exception()

    def barrier(self) -> None:
        self.decide(None, lambda _: None)

    def _key(self, name: object) -> str:
        return f"{self.key}/{self.round}/{name}"

    def _settle(self, outcome: _Outcome) -> _Outcome:
        """The first outcome that any rank offers is the round's."""
        data = self.world.store.compare_set(self._key("outcome"), b"", msgspec.msgpack.encode(outcome))
        return msgspec.msgpack.decode(data, type=_Outcome)

    def _outcome(self) -> _Outcome | None:
        store, key = self.world.store, self._key("outcome")
        return msgspec.msgpack.decode(store.get(key), type=_Outcome) if store.check([key]) else None

    def _went_without(self, rank: int) -> bool:
        outcome = self._outcome()
        return bool(outcome and outcome.failure and rank in outcome.failure.absent)

    def _await(self) -> _Outcome:
        for waited in self.world._polling():
            if outcome := self._outcome() or self._desertion() or self._death(waited):
                return outcome
        return self._give_up()

    def _judge(self, judge: Callable[[list[Any]], Any], shared: Shared) -> _Outcome:
        world = self.world
        for waited in world._polling():
            if outcome := self._outcome() or self._desertion() or self._death(waited):
                return outcome
            if world.store.add(self._key("count"), 0) == world.size:
                break
        else:
            return self._give_up()
        messages = world.store.multi_get([self._key(rank) for rank in range(world.size)])
        try:
            reply = judge([msgspec.msgpack.decode(message) for message in messages])
        except BaseException as error:
            self.fail(error, shared)
            raise
        return self._settle(_Outcome(None, reply))

    def _desertion(self) -> _Outcome | None:
        store, key = self.world.store, self.world._farewell
        if self.round or not key or not store.check([key]):
            return None
        rank, cause = msgspec.msgpack.decode(store.get(key))
        return self._settle(_Outcome(_Failure("RankError", f"Could not {self.purpose}, because {cause}", [rank])))

    def _death(self, waited: float) -> _Outcome | None:
        neighbours = self.world._channel.neighbours if waited > _SUSPICION else {}
        dead = [rank for rank, process in neighbours.items() if processes.has_ended(process)]
        # A rank that has reported can be done without, unless it is the judge.
        if not (dead := [rank for rank in dead if rank == 0 or self._is_absent(rank)]):
            return None
        message = f"Could not {self.purpose}, because the process of {name_ranks(dead)} has ended."
        if self.round == 0:
            absent = [rank for rank in range(self.world.size) if self._is_absent(rank)]
            message += f" There was no word from {name_ranks(absent or dead)}. {EVERY_RANK_MUST_CALL}"
        return self._settle(_Outcome(_Failure("RankError", message)))

    def _is_absent(self, rank: int) -> bool:
        return not self.world.store.check([self._key(rank)])

    def _give_up(self) -> _Outcome:
        world = self.world
        absent = [rank for rank in range(world.size) if self._is_absent(rank)]
        message = describe_absence(absent or [0], self.purpose, world.timeout)
        return self._settle(_Outcome(_Failure("RankError", message, absent)))

    def _tidy(self, prefix: str) -> None:
        """The last rank to read a round's outcome deletes it."""
        world, store = self.world, self.world.store
        store.delete_key(f"{prefix}{world.rank}")
        if store.add(f"{prefix}count", 1) == 2 * world.size:
            store.delete_key(f"{prefix}count")
            store.delete_key(f"{prefix}outcome")
        elif world.rank == 0:
            # It may host the store, so it doesn't go on, and perhaps exit, before the others have the outcome.
            for _ in world._polling(min(world.timeout, 10)):
                if not store.check([f"{prefix}outcome"]):
                    break


def _find_late(arrivals: list[tuple[str, list[str]]]) -> list[int]:
    """The ranks that came for something that the rest have given up on. Any other disagreement is an error."""
    purposes = [purpose for purpose, _ in arrivals]
    odd = [rank for rank, purpose in enumerate(purposes) if purpose != purposes[0]]
    if not odd:
        return []
    missed = {purpose for _, own in arrivals for purpose in own}
    late = [rank for rank, (purpose, own) in enumerate(arrivals) if purpose in missed and purpose not in own]
    if not late:
        raise RankError(
            f"Rank 0 came to {purposes[0]}, but {name_ranks(odd)} came to {purposes[odd[0]]}. "
            "Every rank must make the same calls, with the same step."
        )
    return late


def prefixed(store: Any, prefix: str) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def group_ranks(values: Sequence[Any]) -> list[list[int]]:
    """The ranks that have each distinct value."""
    groups: dict[Any, list[int]] = {}
    for rank, value in enumerate(values):
        groups.setdefault(value, []).append(rank)
    return list(groups.values())
