"""The ranks' store: training can't block it, it takes messages of any size, and a large world seldom asks it."""

import contextlib
import random
import threading
import types

import pytest
import torch
import torch.distributed as dist

import relight
from relight._ranks import votes
from relight._ranks.world import World
from relight._storage.local import LocalFolder


def test_a_save_ends_while_another_rank_is_in_new_group(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        in_new_group = threading.Event()
        if rank == 1:
            write = LocalFolder.writer
            LocalFolder.writer = lambda *args, **options: in_new_group.wait() and write(*args, **options)
        with relight.Checkpointer(tmp_path, {"own": torch.full((9,), rank)}, timeout=20) as checkpointer:
            checkpointer.save(1)
            if rank == 0:
                checkpointer.wait()  # This needs the save thread of rank 1, whose training thread waits for us.
            threading.Timer(0.2, in_new_group.set).start()
            dist.new_group([0, 1])

    ranks.run(2, job)
    assert relight.open(tmp_path).step == 1


def test_messages_replies_and_errors_may_be_of_any_size(ranks):
    def job():
        world = World(timeout=20)
        messages = [random.Random(rank).randbytes(9 << 20) for rank in range(2)]
        with world.meet("talk") as meeting:
            assert meeting.decide(messages[world.rank], list) == messages
        dist.barrier()
        meeting_keys = [f"{meeting.key}/1/{name}" for name in ("0", "1", "reply", "outcome")]
        assert not any(world.store.check([key]) for key in meeting_keys)

        expected = relight.RankError if world.rank == 0 else ValueError
        with pytest.raises(expected, match="xxx"), world.meet("fail") as meeting:
            if world.rank == 1:
                raise ValueError("x" * (9 << 20))
            meeting.barrier()
        world.meet("go on")

    ranks.run(2, job)


class Voters:
    """A few ranks of a world of `size`, which take steps of a tenth of a second in a random order."""

    def __init__(self, size, monkeypatch, **options):
        self.store = dist.HashStore()
        self.requests = 0
        self.now = 0.0
        monkeypatch.setattr(votes, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        world = types.SimpleNamespace(size=size, store=self, reaching_store=contextlib.nullcontext)
        self.votes = [votes.StepVote(world, "key", **options) for _ in range(5)]

    def compare_set(self, *args):
        self.requests += 1
        return self.store.compare_set(*args)

    def run(self, seed, steps, signal_at=None):
        """Returns the step at which each rank saved, and the furthest step of any rank when the last one was told."""
        order = random.Random(seed)
        reached = [0] * len(self.votes)
        saved = {}
        furthest = None
        while running := [rank for rank, step in enumerate(reached) if rank not in saved and step < steps]:
            rank = order.choice(running)
            reached[rank] += 1
            self.now = reached[rank] / 10
            wish = rank == 4 and signal_at is not None and reached[rank] >= signal_at
            if wish and furthest is None:
                furthest = max(reached)
            if self.votes[rank].vote(wish):
                saved[rank] = reached[rank]
        return saved, furthest


@pytest.mark.parametrize(("size", "options", "delay"), [(64, {}, 1), (1000, {"every_call": True}, 1), (1000, {}, 10)])
def test_a_signal_is_answered_soon_and_at_one_step(monkeypatch, size, options, delay):
    for seed in range(100):
        saved, furthest = Voters(size, monkeypatch, **options).run(seed, steps=200, signal_at=1 + seed % 40)
        assert len(saved) == 5 and len(set(saved.values())) == 1
        assert furthest <= saved[0] <= furthest + delay


def test_a_thousand_ranks_do_not_vote_at_every_step(monkeypatch):
    voters = Voters(1000, monkeypatch)
    assert voters.run(0, steps=500)[0] == {}
    assert voters.requests < 5 * 500 / 7
