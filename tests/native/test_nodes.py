"""Hosts with no shared disk. Ranks that are given different folders stand for them."""

import shutil

import pytest
import torch
import torch.distributed as dist
from support.folders import steps
from support.layouts import assert_equal, build, train, whole

import relight
from relight._storage.local import LocalFolder


def test_each_node_resumes_from_its_own_folder_at_the_newest_common_step(ranks, tmp_path):
    def job():
        for layout in ("ddp", "zero", "fsdp2", "hsdp"):
            state, folder = build(layout), tmp_path / layout / str(dist.get_rank() // 2)
            with relight.Checkpointer(folder, state, each_node=True, keep=2) as checkpointer:
                for step in (1, 2, 3):
                    expected = whole(train(state))
                    checkpointer.save(step)
            assert steps(folder) == [2, 3]
            dist.barrier()
            if dist.get_rank() == 2:
                shutil.rmtree(folder / "step-00000003")
            state = build(layout, seed=7)
            with relight.Checkpointer(folder, state, each_node=True, keep=1) as checkpointer:
                restored = checkpointer.resume()
                assert (restored.step, restored.exact) == (2, True)
                assert_equal(whole(train(state)), expected, layout)
                checkpointer.save(3)
            assert steps(folder) == [3]
            if layout in ("ddp", "hsdp"):
                alone = build("plain")
                relight.restore(alone, folder, collective=False)
                assert_equal(whole(alone), expected, f"one node of {layout}")

    ranks.run(4, job)
    with pytest.raises(relight.CheckpointNotFoundError, match="one node's folder"):
        relight.load(tmp_path / "fsdp2" / "0", rank=0)


def test_overwrite_that_only_one_node_published_is_not_resumed(ranks, tmp_path):
    def job():
        rank, state = dist.get_rank(), {"x": torch.zeros(3)}

        def refuse(*_):
            raise relight.StorageError("the disk is gone")

        with relight.Checkpointer(tmp_path / str(rank), state, each_node=True, background=False) as checkpointer:
            checkpointer.save(1)
            for _ in range(2):
                state["x"] += 1
                with pytest.MonkeyPatch.context() as patch, pytest.raises(relight.CheckpointError, match="is gone"):
                    if rank == 1:
                        patch.setattr(LocalFolder, "publish", refuse)
                    checkpointer.save(1)
        assert relight.load(tmp_path / str(rank), rank=rank)["x"][0] == (2, 0)[rank]
        with relight.Checkpointer(tmp_path / str(rank), state, each_node=True) as checkpointer:
            assert (checkpointer.resume().step, state["x"][0]) == (1, 0)
            state["x"] += 5
            checkpointer.save(2)
            assert (checkpointer.resume().step, state["x"][0]) == (2, 5)

    ranks.run(2, job)


def test_node_that_lost_its_disk_resumes_from_the_mirror_and_never_starts_afresh(ranks, tmp_path):
    def job():
        folder, state = tmp_path / str(dist.get_rank()), train(build("fsdp2"))
        with relight.Checkpointer(folder, state, each_node=True, mirror=tmp_path / "mirror") as checkpointer:
            checkpointer.save(1)
        expected, state = whole(state), build("fsdp2", seed=7)
        if dist.get_rank() == 1:
            shutil.rmtree(folder)
        with (
            relight.Checkpointer(folder, state, each_node=True) as checkpointer,
            pytest.raises(relight.CheckpointNotFoundError, match="on every node"),
        ):
            checkpointer.resume()
        with relight.Checkpointer(folder, state, each_node=True, mirror=tmp_path / "mirror") as checkpointer:
            assert checkpointer.resume().step == 1
        assert_equal(whole(state), expected)

    ranks.run(2, job)


def test_folders_that_are_not_shared_are_an_error_at_the_first_save(ranks, tmp_path):
    def job():
        folder = tmp_path / str(dist.get_rank())
        with pytest.raises(relight.StorageError, match=r"not seen by rank 1.*each_node=True"):
            relight.save({"x": 1}, folder, timeout=2)
        with relight.Checkpointer(folder, {"x": 1}, timeout=2) as checkpointer:
            checkpointer.resume()
            with pytest.raises(relight.StorageError, match="each_node=True"):
                checkpointer.save(1)

    ranks.run(2, job)
    assert not list(tmp_path.rglob("checkpoint.json"))
