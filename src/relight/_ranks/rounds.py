"""One round of a meeting, as keys in the store: every rank reports, and one outcome is settled for all.

A round has these keys, under the prefix `<meeting>/<round number>/`:

- `<rank>` holds that rank's message.
- `count` grows by one when a rank has reported, and by one more when it has read a successful outcome.
- `outcome` holds rank 0's reply, or a failure. Any rank may offer a failure, because it had an error, saw a neighbour
  die or ran out of time. The key is written by compare-and-set, so the first offer wins and every rank sees the same.
- `reply` holds a reply that is too long for one request to the store. The outcome then says so.

The keys of a round that succeeded are deleted. Those of a failed round stay, for the ranks that come later to find.
"""

import dataclasses
from typing import Any

import msgspec

from relight._base import errors
from relight._base.errors import CheckpointError
from relight._ranks.channel import REQUEST_SIZE, Channel, set_in_pieces
from relight._ranks.wording import EVERY_RANK_MUST_CALL, describe_absence, name_ranks

_SECONDS_BEFORE_SUSPICION = 2.0  # A rank that has waited this long looks whether its neighbours are alive.
_SECONDS_FOR_READERS = 10  # Rank 0 waits at most this long for the others to read an outcome.


class RoundFailure(msgspec.Struct, array_like=True):
    """Why a round failed, in a form from which every rank can raise the same error."""

    error: str  # The name of a class in `relight._base.errors`.
    message: str
    absent: list[int] = []  # The ranks that never came, and so don't know of this meeting.

    def exception(self) -> CheckpointError:
        error: CheckpointError = getattr(errors, self.error)(self.message)
        return error


class Outcome(msgspec.Struct, array_like=True):
    """How a round ended: with a failure, or else with the reply of rank 0."""

    failure: RoundFailure | None
    reply: Any = None
    is_apart: bool = False  # The real outcome is under the key `reply`. Only the store ever holds such a stand-in.


class Farewell(msgspec.Struct, array_like=True):
    """What a rank leaves in the store when an error between meetings will keep it from the next one."""

    rank: int
    cause: str


@dataclasses.dataclass(frozen=True)
class Round:
    """One rank's view of one round. All that changes is in the store, so it belongs to no particular thread.

    Attributes:
        channel: The group's store, and this rank's place in the group.
        meeting_key: The prefix of the meeting's keys.
        number: The round's place in its meeting. In round 0 the ranks arrive.
        purpose: What the meeting is for, in words that can follow "Could not".
        timeout: How many seconds this rank waits for the others.
        farewell_key: Where a rank that has left would have put its `Farewell`. It is None before the first meeting.
    """

    channel: Channel
    meeting_key: str
    number: int
    purpose: str
    timeout: float
    farewell_key: str | None

    def report(self, message: Any) -> None:
        set_in_pieces(self.channel.store, self._key(self.channel.rank), msgspec.msgpack.encode(message))
        self.channel.store.add(self._key("count"), 1)

    def wait_for_reports(self) -> Outcome | None:
        """Waits on rank 0 until every rank has reported. Returns the outcome if the round ends first, or else None."""
        for waited in self.channel.poll(self.timeout):
            outcome = self._end_if_due(waited)
            if outcome:
                return outcome
            reported = self.channel.store.add(self._key("count"), 0)
            if reported == self.channel.size:
                return None
        return self._give_up()

    def messages(self) -> list[Any]:
        """Returns every rank's message, in the order of the ranks. All must have reported."""
        keys = [self._key(rank) for rank in range(self.channel.size)]
        return [msgspec.msgpack.decode(message) for message in self.channel.store.multi_get(keys)]

    def wait_for_outcome(self) -> Outcome:
        """Waits until the round has an outcome. If none comes in time, this rank offers a failure."""
        for waited in self.channel.poll(self.timeout):
            outcome = self._end_if_due(waited)
            if outcome:
                return outcome
        return self._give_up()

    def outcome(self) -> Outcome | None:
        """Returns the outcome if it has been settled, without waiting."""
        store = self.channel.store
        key = self._key("outcome")
        if not store.check([key]):
            return None
        return self._read_outcome(store.get(key))

    def settle(self, offer: Outcome) -> Outcome:
        """Offers an outcome, and returns the round's real one, which is the first that any rank offered."""
        encoded = msgspec.msgpack.encode(offer)
        if len(encoded) > REQUEST_SIZE:  # Only a reply can be this long, and only rank 0 offers one.
            set_in_pieces(self.channel.store, self._key("reply"), encoded)
            encoded = msgspec.msgpack.encode(Outcome(None, is_apart=True))
        return self._read_outcome(self.channel.store.compare_set(self._key("outcome"), b"", encoded))

    def ended_without(self, rank: int) -> bool:
        """Whether the others gave up on this round because `rank` hadn't come."""
        outcome = self.outcome()
        if outcome is None or outcome.failure is None:
            return False
        return rank in outcome.failure.absent

    def delete_keys(self) -> None:
        """Deletes this rank's message, once it has read the outcome. The last rank to do so deletes the rest."""
        channel = self.channel
        store = channel.store
        store.delete_key(self._key(channel.rank))
        is_last_reader = store.add(self._key("count"), 1) == 2 * channel.size
        if is_last_reader:
            store.delete_key(self._key("count"))
            store.delete_key(self._key("reply"))
            store.delete_key(self._key("outcome"))
        elif channel.rank == 0:
            # Rank 0 may host the store, so it must not go on, and perhaps exit, before the others have the outcome.
            for _ in channel.poll(min(self.timeout, _SECONDS_FOR_READERS)):
                if not store.check([self._key("outcome")]):
                    break

    def _key(self, name: str | int) -> str:
        return f"{self.meeting_key}/{self.number}/{name}"

    def _read_outcome(self, encoded: bytes) -> Outcome:
        outcome = msgspec.msgpack.decode(encoded, type=Outcome)
        if outcome.is_apart:
            return msgspec.msgpack.decode(self.channel.store.get(self._key("reply")), type=Outcome)
        return outcome

    def _has_reported(self, rank: int) -> bool:
        return bool(self.channel.store.check([self._key(rank)]))

    def _absent_ranks(self) -> list[int]:
        return [rank for rank in range(self.channel.size) if not self._has_reported(rank)]

    def _end_if_due(self, waited: float) -> Outcome | None:
        """Returns the outcome if there is one, and fails the round if it needs a rank that is known to be gone."""
        return self.outcome() or self._fail_if_rank_left() or self._fail_if_neighbour_died(waited)

    def _fail_if_rank_left(self) -> Outcome | None:
        # Only the arrival needs this. A rank that has an error inside a meeting fails the round itself.
        if self.number > 0 or not self.farewell_key:
            return None
        store = self.channel.store
        if not store.check([self.farewell_key]):
            return None
        farewell = msgspec.msgpack.decode(store.get(self.farewell_key), type=Farewell)
        return self._fail(f"Could not {self.purpose}, because {farewell.cause}", absent=[farewell.rank])

    def _fail_if_neighbour_died(self, waited: float) -> Outcome | None:
        if waited <= _SECONDS_BEFORE_SUSPICION:
            return None
        dead = list(filter(self.channel.has_ended, self.channel.neighbours))
        # The round can do without a rank that has reported, except for rank 0, which still has to reply.
        needed = [rank for rank in dead if rank == 0 or not self._has_reported(rank)]
        if not needed:
            return self._fail_if_host_died()
        message = f"Could not {self.purpose}, because the process of {name_ranks(needed)} has ended."
        if self.number == 0:
            # The process may have ended normally, in a script that makes this call on some ranks only.
            message += f" There was no word from {name_ranks(self._absent_ranks() or needed)}. {EVERY_RANK_MUST_CALL}"
        return self._fail(message, absent=[])

    def _fail_if_host_died(self) -> Outcome | None:
        # Even a neighbour that has reported counts. Nobody is left to watch the other ranks of its host.
        silent = list(filter(self.channel.has_gone_silent, self.channel.neighbours))
        if not silent:
            return None
        message = (
            f"Could not {self.purpose}, because {name_ranks(silent)} can no longer be reached: the process has ended, "
            "or its host or the network is down. Restart the job; it resumes from the last checkpoint."
        )
        return self._fail(message, absent=[])

    def _give_up(self) -> Outcome:
        absent = self._absent_ranks()
        # If every rank has reported, then it is the reply of rank 0 that is missing.
        return self._fail(describe_absence(absent or [0], self.purpose, self.timeout), absent)

    def _fail(self, message: str, absent: list[int]) -> Outcome:
        return self.settle(Outcome(RoundFailure("RankError", message, absent)))
