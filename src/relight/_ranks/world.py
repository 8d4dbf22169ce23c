"""How ranks agree: the world, its meetings, and their rounds.

- A *world* is the set of ranks that save or restore together.
- A *meeting* is one operation of a world, such as "save step 5". Every rank must come to it for the same purpose, and
  an error on one rank ends it on all.
- A *round* is one exchange within a meeting. Every rank sends a message, rank 0 turns the messages into one reply,
  and every rank gets that reply. A round succeeds on every rank or on none, and it has a deadline.

    with world.meet("save step 5") as meeting:    # Round 0: the ranks arrive.
        size = write_my_files()                   # An error here becomes a RankError on the other ranks.
        total = meeting.decide(size, sum)         # Round 1: rank 0 adds up the sizes, and every rank gets the sum.

Rounds go through the process group's key-value store, never through its collectives. The store works whatever the
group's back end is, it can be used from a background thread while training runs collectives, and it can say which
rank is absent. A single process is a world of one, whose rounds are plain function calls.
"""

import contextlib
import datetime
import numbers
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import torch.distributed as dist

from relight._base import errors
from relight._base.checksums import digest
from relight._base.errors import CheckpointError, RankError
from relight._ranks.channel import Channel
from relight._ranks.rounds import Farewell, Outcome, Round, RoundFailure
from relight._ranks.wording import describe_failure, name_ranks, sendable_text
from relight._torch import group_stores

R = TypeVar("R")
# The classes of error that every rank raises as they are. Any other error reaches the other ranks as a `RankError`.
SharedErrors = tuple[type[CheckpointError], ...]

DEFAULT_TIMEOUT = 600.0  # seconds
LONGEST_TIMEOUT = 10 * 365 * 86400.0  # It stands for infinity, which neither gloo nor a `timedelta` can take.

_CHANNELS: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


class OutcomeUnknown(RankError):
    """The store was lost during a round. The other ranks may have seen that round succeed, so don't undo its work."""


def checked_timeout(timeout: float | datetime.timedelta) -> float:
    """Returns a user's `timeout=` in seconds. Raises unless it is a positive number or `timedelta`."""
    if not isinstance(timeout, numbers.Real | datetime.timedelta):
        raise TypeError(f"timeout must be a number of seconds, or math.inf for no limit; not {timeout!r}")
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else float(timeout)
    if not seconds > 0:  # Unlike `<= 0`, this refuses NaN too.
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return min(seconds, LONGEST_TIMEOUT)


class World:
    """The ranks that save or restore together, as one of them sees it. Making a world waits for no other rank.

    Ranks find each other by counting the meetings on their group. So every rank must call `meet` in the same order,
    and only one thread at a time may call `meet` or `leave` among all the worlds of a group. That is normally the
    training thread. Any thread may read the attributes, and use `store`.

    Args:
        group: A process group, a one-dimensional `DeviceMesh`, or None for the default group.
        timeout: How many seconds a rank waits for the others in one round.
        collective: If False, this process is a world of one, even inside a process group.

    Attributes:
        rank: This process's rank within the world.
        size: The number of ranks in the world.
        members: For each rank of the world, its rank in the default group.
        timeout: The timeout in seconds.
    """

    _channel: Channel  # A world of one may have none.

    def __init__(self, group: Any = None, timeout: float = DEFAULT_TIMEOUT, collective: bool = True) -> None:
        self.rank = 0
        self.size = 1
        self.members: Sequence[int] = (0,)
        self.timeout = checked_timeout(timeout)
        self._farewell_key: str | None = None
        if not (dist.is_available() and dist.is_initialized()):
            return
        if not collective:
            self.members = (dist.get_rank(),)
            return
        process_group = as_process_group(group)
        self.rank = process_group.rank()
        self.size = process_group.size()
        self.members = dist.get_process_group_ranks(process_group)
        if self.size == 1:
            return
        if process_group not in _CHANNELS:
            with self.reaching_store():
                _CHANNELS[process_group] = Channel(group_stores.of_group(process_group), self.rank, self.size)
        self._channel = _CHANNELS[process_group]

    @classmethod
    def among(cls, members: Sequence[int], session: str, timeout: float) -> Self:
        """Makes a world of ranks that have already been told of each other, and of a new `session`.

        `members` are ranks of the default group. The world has a channel of its own, so a background thread may
        call `meet` on it without upsetting the count of any group's meetings.
        """
        world = cls(timeout=timeout, collective=False)
        if len(members) > 1:
            world.rank = members.index(dist.get_rank())
            world.size = len(members)
            world.members = members
            with world.reaching_store():
                world._channel = Channel(group_stores.of_default_group(), world.rank, world.size, session)
        return world

    def meet(self, purpose: str) -> "Meeting":
        """Begins a meeting, and returns it once every rank has come for the same purpose.

        `purpose` completes the sentence "Could not ...", as "save step 5" does. Raises `RankError` if a rank
        doesn't come in time, or comes for something else.
        """
        if self.size == 1:
            return Meeting(self, purpose, key="")
        try:
            meeting = self._join(purpose)
        except RankError:
            self._channel.missed.add(purpose)
            raise
        self._channel.missed.clear()
        with contextlib.suppress(dist.DistError):  # If the store is lost, the next round says so.
            for rank in self._channel.neighbours:
                self.watch(rank)
        if not self._farewell_key:
            # The key of the world's first meeting is known to every rank, and belongs to no other world.
            self._farewell_key = f"{meeting.key}/farewell"
        return meeting

    def leave(self, error: BaseException | None) -> None:
        """Stops using the world. If `error` is the reason, the other ranks get it in place of a timeout when they
        come to the next meeting."""
        key = self._farewell_key
        self._farewell_key = None
        if key and isinstance(error, Exception):
            farewell = Farewell(self.rank, describe_failure(self.rank, error))
            with contextlib.suppress(dist.DistError):
                self.store.compare_set(key, b"", msgspec.msgpack.encode(farewell))

    @property
    def store(self) -> group_stores.Store:
        """The store that the ranks share. Don't ask a world of one for it."""
        return self._channel.store

    def poll(self, timeout: float | None = None) -> Iterator[float]:
        """Yields the seconds waited so far, with pauses that spare the store, until the timeout has passed."""
        return self._channel.poll(min(timeout or self.timeout, self.timeout))

    def pause_after(self, waited: float) -> float:
        return self._channel.pause_after(waited)

    def watch(self, rank: int) -> None:
        """Lets `has_died` answer for `rank`. A rank always watches its two neighbours."""
        self._channel.watch(rank)

    def has_died(self, rank: int) -> bool:
        return self._channel.has_ended(rank) or self._channel.has_gone_silent(rank)

    def has_dead_neighbour(self) -> bool:
        return any(map(self.has_died, self._channel.neighbours))

    @contextlib.contextmanager
    def reaching_store(self) -> Iterator[None]:
        """Turns the loss of the store inside the block into `OutcomeUnknown`."""
        try:
            yield
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            raise OutcomeUnknown(
                f"Rank {self.rank} lost the process group's store: rank 0 or its launcher has died. Restart the job; "
                "it resumes from the last checkpoint."
            ) from error

    def _join(self, purpose: str) -> "Meeting":
        """Holds round 0 of one meeting after another, until this rank is in step with the others.

        More than one is needed only after a timeout, which leaves a slow rank behind in the count of meetings.
        """
        channel = self._channel
        with self.reaching_store():
            channel.open_session(purpose, self.timeout)
            while True:
                meeting = Meeting(self, purpose, channel.next_meeting_key())
                arrival = _Arrival(purpose, sorted(channel.missed))
                try:
                    with meeting:
                        late_ranks = meeting.decide(arrival, _find_late_ranks, shared=(RankError,))
                except RankError:
                    if meeting._current_round().ended_without(self.rank):
                        continue  # The others gave up on that meeting before we came. They may be at the next.
                    raise
                if not late_ranks:
                    return meeting
                if self.rank in late_ranks:
                    raise RankError(f"Could not {purpose}: rank {self.rank} came after the others had given up.")
                # The late ranks now give up their old purpose, and can come to the next meeting for ours.


class Meeting:
    """One operation of a world, made of rounds. `World.meet` begins it.

    Every rank must hold the same rounds in the same order. `decide`, `ask_first` and `barrier` are one round each,
    and `decide_on_distinct` is two.

    An error inside `with meeting:` fails the next round, so that the other ranks raise a `RankError` in place of
    waiting. Leaving the block normally does nothing, so a meeting may be entered again, and need not be closed.

    A meeting belongs to one thread at a time, and may be handed on: a save begins its meeting on the training thread
    and finishes it on the save thread. Each meeting has keys of its own, so different meetings of one world may go
    on in different threads at once.

    Attributes:
        world: The ranks that meet.
        purpose: What the meeting is for, in words that can follow "Could not".
        key: The prefix of the meeting's keys in the store. It is the same on every rank, and no other meeting has it.
        round: The number of rounds that have succeeded, which is also the number of the next. In a world of one it
            stays 0.
    """

    def __init__(self, world: World, purpose: str, key: str) -> None:
        self.world = world
        self.purpose = purpose
        self.key = key
        self.round = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)

    def decide(self, message: Any, judge: Callable[[list[Any]], R], shared: SharedErrors = ()) -> R:
        """Holds one round, and returns its reply on every rank.

        The messages and the reply travel as MessagePack, so a tuple or a struct arrives as a list or a dict. In a
        world of one they are passed as they are.

        Args:
            message: What this rank has to say.
            judge: Makes the reply from all the messages, in the order of the ranks. Only rank 0 calls it.
            shared: If `judge` raises one of these classes, every rank raises it.

        Raises:
            RankError: Another rank failed, died or didn't come in time.
            OutcomeUnknown: The store was lost.
        """
        world = self.world
        if world.size == 1:
            return judge([message])
        this_round = self._current_round()
        with world.reaching_store():
            this_round.report(message)
            outcome = self._judge(judge, shared) if world.rank == 0 else this_round.wait_for_outcome()
            if outcome.failure:
                raise outcome.failure.exception()
        self.round += 1
        with contextlib.suppress(dist.DistError):  # Rank 0 may have left by now, and the store with it.
            this_round.delete_keys()
        reply: R = outcome.reply
        return reply

    def decide_on_distinct(
        self, message: bytes, judge: Callable[[list[tuple[list[int], bytes]]], R], shared: SharedErrors = ()
    ) -> R:
        """Works like `decide`, for large messages that most ranks have in common.

        The ranks compare digests first, so that each distinct message travels only once. `judge` gets a pair for
        each distinct message: the ranks that have it, and the message.
        """
        groups: list[list[int]] = []  # Only rank 0 fills and reads this.

        def choose_senders(digests: list[bytes]) -> list[int]:
            groups.extend(group_ranks(digests))
            return [ranks[0] for ranks in groups]

        def judge_distinct(messages: list[bytes]) -> R:
            return judge([(ranks, messages[ranks[0]]) for ranks in groups])

        senders = self.decide(digest(message), choose_senders)
        own_message = message if self.world.rank in senders else None
        return self.decide(own_message, judge_distinct, shared)

    def ask_first(self, answer: Callable[[], R], shared: SharedErrors = (CheckpointError,)) -> R:
        """Calls `answer` on rank 0 alone. Every rank gets its result, or raises its error if that is in `shared`."""
        return self.decide(None, lambda _: answer(), shared)

    def barrier(self) -> None:
        """Returns once every rank has got this far without an error."""
        self.decide(None, lambda _: None)

    def check(self) -> None:
        """Raises if another rank has already failed the meeting. It is not a round, and waits for nobody."""
        if self.world.size == 1:
            return
        with self.world.reaching_store():
            outcome = self._current_round().outcome()
        if outcome and outcome.failure:
            raise outcome.failure.exception()

    def fail(self, error: BaseException, shared: SharedErrors = ()) -> None:
        """Ends the meeting for the other ranks, which raise `error` if it is in `shared`, or else a `RankError`.

        It raises nothing on this rank. If the meeting has already failed, the earlier failure stands.
        """
        if self.world.size == 1:
            return
        if isinstance(error, shared):
            failure = RoundFailure(public_class_name(error), sendable_text(error))
        else:
            cause = describe_failure(self.world.rank, error)
            failure = RoundFailure("RankError", f"Could not {self.purpose}, because {cause}")
        with contextlib.suppress(OutcomeUnknown), self.world.reaching_store():
            # A rank may be interrupted in a round that goes on to succeed. Its failure then belongs to the next one.
            while not self._current_round().settle(Outcome(failure)).failure:
                self.round += 1

    def _current_round(self) -> Round:
        world = self.world
        return Round(world._channel, self.key, self.round, self.purpose, world.timeout, world._farewell_key)

    def _judge(self, judge: Callable[[list[Any]], Any], shared: SharedErrors) -> Outcome:
        """Plays the part of rank 0 in a round: waits for the messages, and offers the reply."""
        this_round = self._current_round()
        early_outcome = this_round.wait_for_reports()
        if early_outcome:
            return early_outcome
        messages = this_round.messages()
        try:
            reply = judge(messages)
        except BaseException as error:
            self.fail(error, shared)
            raise
        return this_round.settle(Outcome(None, reply))


def group_ranks(values: Sequence[Hashable]) -> list[list[int]]:
    """Given one value for each rank, returns the ranks that have each distinct value."""
    groups: dict[Hashable, list[int]] = {}
    for rank, value in enumerate(values):
        groups.setdefault(value, []).append(rank)
    return list(groups.values())


class _Arrival(NamedTuple):
    """A rank's message in round 0."""

    purpose: str
    missed: list[str]  # The purposes that this rank has given up on since the ranks last met.


def _find_late_ranks(messages: list[Any]) -> list[int]:
    """Judges round 0. Returns the ranks that came for something that others have already given up on.

    Raises `RankError` if the ranks' purposes differ for any other reason.
    """
    arrivals = [_Arrival(*message) for message in messages]
    expected = arrivals[0].purpose
    differing = [rank for rank, arrival in enumerate(arrivals) if arrival.purpose != expected]
    if not differing:
        return []
    missed_by_any = {purpose for arrival in arrivals for purpose in arrival.missed}
    late = [
        rank
        for rank, arrival in enumerate(arrivals)
        if arrival.purpose in missed_by_any and arrival.purpose not in arrival.missed
    ]
    if not late:
        raise RankError(
            f"Rank 0 came to {expected}, but {name_ranks(differing)} came to {arrivals[differing[0]].purpose}. "
            "Every rank must make the same calls, with the same step."
        )
    return late


def as_process_group(group: Any) -> dist.ProcessGroup:
    if hasattr(group, "get_group"):  # It is a `DeviceMesh`.
        group = group.get_group()
    elif not group:
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("group= must be a process group that this rank belongs to")
    return group


def public_class_name(error: BaseException) -> str:
    """Returns the name of the error's nearest class that another rank can look up in `errors`."""
    return next(cls.__name__ for cls in type(error).__mro__ if hasattr(errors, cls.__name__))
