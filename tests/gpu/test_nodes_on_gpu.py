"""Bytes that come from another node go through the pinned buffers to a real GPU."""

import shutil

import pytest
import torch
import torch.distributed as dist

import relight

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs CUDA")


def test_a_replaced_node_fills_its_gpu_from_a_peer(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        torch.manual_seed(rank)
        saved = torch.randn(20_000_000, device="cuda")
        disk = tmp_path / str(rank)
        with relight.Checkpointer(disk, {"own": saved}, each_node=True, copies=2) as checkpointer:
            checkpointer.save(1)
        next_draw = torch.rand(3, device="cuda")
        dist.barrier()
        if rank == 0:
            shutil.rmtree(disk)
        state = {"own": torch.zeros_like(saved)}
        with relight.Checkpointer(disk, state, each_node=True, copies=2) as checkpointer:
            assert checkpointer.resume().exact
        assert torch.equal(state["own"], saved)
        assert torch.equal(torch.rand(3, device="cuda"), next_draw)

    ranks.run(2, job)
