"""What is due, what is newest and when to stop: the ranks agree on it, and no step waits for another rank."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support.layouts import assert_equal, build, train, whole

import relight


def store():
    return dist.distributed_c10d._get_default_store()


@pytest.mark.parametrize("receiver", [0, 2])
def test_signal_to_one_rank_stops_all_at_one_step(ranks, tmp_path, receiver):
    def job():
        state = build("ddp")
        with pytest.raises(relight.Preempted) as stopped, relight.Checkpointer(tmp_path, state) as checkpointer:
            for step in range(1, 20):
                train(state)
                if step == 3 and dist.get_rank() == receiver:
                    time.sleep(0.1)  # so that the others have passed this step
                    os.kill(os.getpid(), signal.SIGTERM)
                checkpointer.maybe_save(step)
        return step, stopped.value.code, whole(state)

    results = ranks.run(3, job)
    (saved,) = relight.list_checkpoints(tmp_path)
    assert saved.step in (3, 4)
    assert {result[:2] for result in results} == {(saved.step, 128 + signal.SIGTERM)}
    state = build("plain")
    relight.restore(state, tmp_path)
    assert_equal(whole(state), results[0][2])


def test_stop_requested_is_the_same_everywhere(ranks, tmp_path):
    def job():
        with pytest.raises(relight.Preempted), relight.Checkpointer(tmp_path, {"x": 1}) as checkpointer:
            assert not checkpointer.stop_requested()
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            assert checkpointer.stop_requested()
            checkpointer.maybe_save(5)

    ranks.run(2, job)
    assert relight.open(tmp_path).step == 5


def test_steps_do_not_wait_for_a_slow_rank(ranks, tmp_path):
    def job():
        with relight.Checkpointer(tmp_path, {"x": 1}, every="1h", timeout=10) as checkpointer:
            checkpointer.resume()
            if dist.get_rank() == 0:
                store().wait(["rank 1 is done"])
            assert not any(checkpointer.maybe_save(step) for step in range(1, 50))
            store().set(f"rank {dist.get_rank()} is done", "")

    ranks.run(2, job)


def test_timers_and_functions_fall_due_at_the_same_steps(ranks, tmp_path):
    def job():
        rank, found = dist.get_rank(), []
        for every in ("0.03s", lambda step: step % 10 == 0, lambda step: step % 7 == rank):
            with relight.Checkpointer(tmp_path / str(len(found)), {"x": 1}, every=every, keep=1) as checkpointer:
                found.append([])
                for step in range(1, 41):
                    time.sleep(0.002 * ((step + rank) % 3))
                    found[-1] += [step] * checkpointer.maybe_save(step)
        return found

    first, *others = ranks.run(3, job)
    assert others == [first, first]
    assert first[0]
    assert first[1] == [10, 20, 30, 40]


def test_store_does_not_grow_with_saves(ranks, tmp_path):
    def job():
        state, counts = {"own": torch.full((4,), dist.get_rank())}, []
        with relight.Checkpointer(tmp_path / "run", state, every=[2, "1h"], keep=1) as checkpointer:
            checkpointer.resume()
            for step in range(1, 9):
                checkpointer.maybe_save(step)
                relight.save(state, tmp_path / "one")
                relight.restore(state, tmp_path / "one")
                checkpointer.wait()
                dist.barrier()
                counts.append(store().num_keys())
                dist.barrier()
        return counts

    counts = ranks.run(2, job)[0]
    assert counts[-1] == counts[1]


def test_groups_save_side_by_side(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        own, folder, state = groups[rank % 2], tmp_path / str(rank % 2), {"own": torch.tensor([rank]), "rank": rank}
        with pytest.raises(ValueError, match="belongs"):
            relight.save(state, folder, group=groups[1 - rank % 2])
        with relight.Checkpointer(folder, state, group=own, every=1) as checkpointer:
            for step in range(1, 3 + rank % 2):
                checkpointer.maybe_save(step)
        state = {"own": torch.tensor([9]), "rank": 9}
        assert relight.restore(state, folder, group=own).step == 2 + rank % 2
        assert (state["own"].item(), state["rank"]) == (rank, rank)

    ranks.run(4, job)


def test_restarted_job_ignores_what_the_last_left_in_the_store(ranks, tmp_path):
    def job():
        from relight._ranks import world

        for first in (0, 1):
            relight.save({"x": first}, tmp_path)
            with pytest.raises(relight.UnsupportedValueError):
                relight.save({"x": object()}, tmp_path)
            dist.barrier()
            world._CHANNELS.clear()  # as in new processes under torchrun, whose store goes on
            time.sleep(0.1 * (dist.get_rank() != first))
        relight.save({"x": 2}, tmp_path)

    ranks.run(2, job)
    assert relight.load(tmp_path) == {"x": 2}


def test_group_may_be_made_anew_and_on_a_file_store(ranks, tmp_path):
    def job():
        rank, state = dist.get_rank(), {"rank": dist.get_rank()}
        relight.save(state, tmp_path / "one")
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        with relight.Checkpointer(tmp_path / "run", state, every=[2, "1h"]) as checkpointer:
            assert [checkpointer.maybe_save(step) for step in (1, 2, 3, 4)] == [False, True, False, True]
            state["rank"] = None
            assert checkpointer.resume(broadcast=True).step == 4
        assert state == {"rank": rank}

    ranks.run(2, job)
