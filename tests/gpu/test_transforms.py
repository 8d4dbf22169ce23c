"""Transforms and marked shards with tensors on a real GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import relight
from relight.distributed import mark_sharded

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs CUDA")


def test_a_transform_fills_a_model_on_the_gpu_in_little_memory(ranks, tmp_path):
    def job():
        weights = {"a": torch.randn(4096, 4096), "b": torch.randn(4096, 4096)}
        rows = torch.randn(8, 4096, device="cuda")

        def change(weights):
            interleaved = weights["a"].view(32, 2, 64, 4096).transpose(1, 2).reshape(4096, 4096)
            return {
                "weight": torch.cat([interleaved, weights["b"].T[::2].half(), rows.cpu()]).to("cuda", torch.bfloat16)
            }

        relight.save({"model": weights}, tmp_path / "saved")
        model = nn.Embedding(4096 + 2048 + 8, 4096, dtype=torch.bfloat16, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        relight.restore({"model": model}, tmp_path / "saved", transform={"model": change})
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256 << 20
        assert torch.equal(model.weight, change(weights)["weight"])

    ranks.run(1, job)


def test_marks_outlast_the_move_to_the_gpu(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        norm = nn.BatchNorm1d(2 + rank)
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            mark_sharded(tensor, 0)
        norm.cuda().running_mean.fill_(rank)
        relight.save({"model": norm}, tmp_path / "saved")
        norm.running_mean.fill_(9)
        assert relight.restore({"model": norm}, tmp_path / "saved").exact
        assert norm.running_mean.tolist() == [rank] * (2 + rank)

    ranks.run(2, job)
    assert relight.load(tmp_path / "saved")["model"]["running_mean"].tolist() == [0, 0, 1, 1, 1]
