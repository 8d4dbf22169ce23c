"""A rank that raises, dies, is late or never calls: the others learn which, and nothing is published."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support.folders import flip_bit, steps
from support.layouts import assert_equal, build, train, whole
from support.ranks import Died, _loopback_store

import relight
from relight._ranks.rounds import Round
from relight._storage.local import LocalFolder


def own_values(value=0.0):
    return {"own": torch.full((1000,), value + dist.get_rank())}


def full_disk(*_):
    raise relight.StorageError("the disk is full")


@pytest.mark.parametrize("culprit", [0, 2])
def test_error_on_one_rank_is_named_on_the_others_and_the_next_save_works(ranks, tmp_path, culprit):
    def expected(own, cause):
        guilty = dist.get_rank() == culprit
        return pytest.raises(
            own if guilty else relight.RankError, match=cause if guilty else f"rank {culprit}.*{cause}"
        )

    def job():
        guilty = dist.get_rank() == culprit
        for background in (True, False):
            state, folder = own_values(), tmp_path / str(background)
            with relight.Checkpointer(folder, state, background=background, keep=1) as checkpointer:
                checkpointer.save(1)
                checkpointer.wait()
                with pytest.MonkeyPatch.context() as patch, expected(relight.StorageError, "the disk is full"):
                    if guilty:
                        patch.setattr(LocalFolder, "writer", full_disk)
                    checkpointer.save(2)
                    checkpointer.wait()
                state["odd"] = object() if guilty else 1
                with expected(relight.UnsupportedValueError, "odd"):
                    checkpointer.save(3)
                dist.barrier()
                assert [path.name for path in folder.glob("step-*")] == ["step-00000001"]
                del state["odd"]
                checkpointer.save(4)
            assert steps(folder) == [4]

    ranks.run(3, job, time_limit=60)  # far less than the time-out


def test_error_in_the_training_loop_ends_the_others_wait(ranks, tmp_path):
    def job():
        expected = (KeyError, "bad batch") if dist.get_rank() == 1 else (relight.RankError, "rank 1.*bad batch")
        with pytest.raises(expected[0], match=expected[1]), relight.Checkpointer(tmp_path, own_values()) as first:
            first.resume()
            if dist.get_rank() == 1:
                raise KeyError("bad batch")
            first.save(1)
        with relight.Checkpointer(tmp_path, own_values()) as second:
            second.resume()
            second.save(2)

    ranks.run(3, job, time_limit=60)
    assert steps(tmp_path) == [2]


def test_ranks_that_learn_of_a_failed_write_at_different_steps_stay_together(ranks, tmp_path):
    def job():
        rank, write, errors = dist.get_rank(), LocalFolder.writer, 0
        with relight.Checkpointer(tmp_path, own_values(), every=2, timeout=20) as checkpointer:
            checkpointer.save(1)
            checkpointer.wait()
            LocalFolder.writer = full_disk if rank == 0 else lambda *args: time.sleep(0.5) or write(*args)
            assert checkpointer.maybe_save(2)
            time.sleep(0.2)
            for step in range(3, 9):
                try:
                    checkpointer.maybe_save(step)
                except relight.CheckpointError:
                    errors += 1
                    LocalFolder.writer = write
                if step == 3:
                    time.sleep(1)
        assert errors

    ranks.run(2, job)
    assert steps(tmp_path)[-2:] == [6, 8]


@pytest.mark.parametrize("victim", [0, 1])
def test_killed_rank_is_named_and_the_old_checkpoint_stays(ranks, tmp_path, victim):
    def job():
        relight.save(own_values(), tmp_path, step=1)
        if dist.get_rank() == victim:
            LocalFolder.writer = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        relight.save(own_values(10), tmp_path, step=2)

    outcomes = ranks.outcomes(3, job, time_limit=60)
    assert outcomes.pop(victim) == Died(-signal.SIGKILL)
    assert all(isinstance(error, relight.RankError) and f"of rank {victim} has" in str(error) for error in outcomes)
    assert relight.load(tmp_path, rank=2)["own"][0] == 2


def test_loss_of_the_rank_that_hosts_the_store_is_a_rank_error(ranks, tmp_path):
    def job():
        rank, own = dist.get_rank(), _loopback_store()
        dist.broadcast_object_list(port := [own.port])
        dist.destroy_process_group()
        store = dist.TCPStore("127.0.0.1", port[0]) if rank else own
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        relight.save(own_values(), tmp_path, step=1)
        if rank == 0:
            LocalFolder.writer = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        relight.save(own_values(), tmp_path, step=2)

    error = ranks.outcomes(2, job, time_limit=60)[1]
    assert isinstance(error, relight.RankError)
    assert "rank 0" in str(error)
    assert relight.open(tmp_path).step == 1


def test_rank_that_hangs_is_named_after_the_timeout(ranks, tmp_path):
    def job():
        relight.save(own_values(), tmp_path, step=1)
        if dist.get_rank() == 1:
            write = LocalFolder.writer
            LocalFolder.writer = lambda *args: time.sleep(1.5) or write(*args)
        with pytest.raises(relight.RankError, match="no word from rank 1 in 1 s"):
            relight.save(own_values(), tmp_path, step=2, timeout=1)

    ranks.run(2, job)
    assert relight.open(tmp_path).step == 1


def test_kill_while_ranks_look_for_each_other_leaves_the_folder_usable(ranks, tmp_path):
    def job():
        LocalFolder.delete = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        relight.save(own_values(), tmp_path, timeout=1)

    assert ranks.outcomes(2, job)[0] == Died(-signal.SIGKILL)
    relight.save({"x": 1}, tmp_path)
    assert not list(tmp_path.glob("*probe*"))


def test_interrupt_after_a_rank_has_reported_its_files_never_costs_them(ranks, tmp_path):
    def job():
        relight.save(own_values(), tmp_path)
        wait, write = Round.wait_for_outcome, LocalFolder.writer

        def interrupted(this_round):
            wait(this_round)
            raise KeyboardInterrupt

        def arm(*args):
            Round.wait_for_outcome = interrupted
            return write(*args)

        if dist.get_rank() == 1:
            LocalFolder.writer = arm
        relight.save(own_values(10), tmp_path, timeout=2)

    first, second = ranks.outcomes(2, job)
    assert isinstance(second, KeyboardInterrupt)
    assert "rank 1 failed with KeyboardInterrupt" in str(first)
    relight.open(tmp_path).verify()


@pytest.mark.parametrize(("slow", "have_met"), [(0, False), (2, False), (1, True)])
def test_late_rank_fails_that_save_only(ranks, tmp_path, slow, have_met):
    def job():
        gave_up = dist.distributed_c10d._get_default_store()
        with relight.Checkpointer(tmp_path, own_values(), timeout=1.5) as checkpointer:
            if have_met:
                checkpointer.resume()
            if dist.get_rank() == slow:
                gave_up.wait([f"gave up {rank}" for rank in range(3) if rank != slow])
            with pytest.raises(relight.RankError, match=f"rank {slow} "):
                checkpointer.save(1)
            gave_up.set(f"gave up {dist.get_rank()}", "")
            checkpointer.save(2)

    ranks.run(3, job)
    assert steps(tmp_path) == [2]


def test_call_on_one_rank_alone_lists_the_absent_and_the_remedy(ranks, tmp_path):
    def job():
        for _ in range(2):  # before the ranks have ever met, and after
            if dist.get_rank() == 0:
                with pytest.raises(relight.RankError, match=r"rank 1, rank 2 .*collective=False"):
                    relight.save(own_values(), tmp_path / "never", timeout=0.3)
                relight.save(own_values(), tmp_path / "alone", collective=False)
            dist.barrier()
            relight.save(own_values(), tmp_path / "together")
        with pytest.raises(relight.RankError, match="save step 0, but rank 2 came to save step 1"):
            relight.save(own_values(), tmp_path / "never", step=dist.get_rank() // 2)
        state = own_values(5.0)
        relight.restore(state, tmp_path / "alone", collective=False)
        assert state["own"][0] == 0

    ranks.run(3, job)
    assert not (tmp_path / "never").exists()


def test_corruption_found_by_one_rank_makes_all_fall_back(ranks, tmp_path):
    def job():
        for broadcast in (False, True):
            for number, damaged in enumerate(("optimizer-*-2-0.*", "index-*-1.json", "index-*-layout.json")):
                state, folder = build("fsdp2"), tmp_path / f"{broadcast}-{number}"
                with relight.Checkpointer(folder, state) as checkpointer:
                    expected = whole(train(state))
                    checkpointer.save(1)
                    train(state)
                    checkpointer.save(2)
                if dist.get_rank() == 0:
                    flip_bit(next(folder.glob(f"step-*2/{damaged}")), -3)
                with pytest.raises(relight.CorruptCheckpointError):
                    relight.restore(state, folder, broadcast=broadcast)
                with relight.Checkpointer(folder, state) as checkpointer:
                    with pytest.warns(relight.CheckpointWarning, match="corrupt"):
                        assert checkpointer.resume(broadcast=broadcast).step == 1
                    assert_equal(whole(state), expected)
                    checkpointer.save(3)

    ranks.run(3, job)


def test_misfit_on_one_rank_changes_no_rank(ranks, tmp_path):
    def job():
        relight.save(own_values(), tmp_path)
        for broadcast in (False, True):
            state = {"own": torch.full((1000 + dist.get_rank(),), 9.0)}
            with pytest.raises(relight.CheckpointError, match=r"stored \[1000\], live \[1001\]"):
                relight.restore(state, tmp_path, broadcast=broadcast)
            assert state["own"][0] == 9
            with pytest.raises(relight.CheckpointNotFoundError):
                relight.restore(state, tmp_path / "nothing", broadcast=broadcast)

    ranks.run(2, job)
