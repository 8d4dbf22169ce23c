"""What several ranks saved with torch's own calls."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.foreign import assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import relight

WHOLE = torch.arange(35.0).view(5, 7)


def spread(values, placement):
    return distribute_tensor(values, init_device_mesh("cpu", (dist.get_world_size(),)), [placement])


def test_dcp_and_torch_files_fill_another_sharding(tmp_path, ranks):
    torch.save({"weights": [WHOLE]}, tmp_path / "file.pt")

    def job():
        dcp.save({"weights": [spread(WHOLE, Shard(0))]}, checkpoint_id=tmp_path / "dcp")
        for name in ("dcp", "file.pt"):
            state = {"weights": [spread(torch.zeros(5, 7), Shard(1))]}
            relight.restore(state, tmp_path / name)
            assert torch.equal(state["weights"][0].full_tensor(), WHOLE)

    ranks.run(2, job)
    assert_same(relight.load(tmp_path / "dcp"), {"weights": [WHOLE]})


def test_one_ranks_shard_is_never_taken_for_the_whole(tmp_path, ranks):
    def job():
        from torch.distributed._shard import sharded_tensor, sharding_spec

        old = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 2)
        saved = {"copied": [spread(WHOLE, Replicate())], "split": [spread(WHOLE, Shard(0))], "old": [old]}
        torch.save(saved, tmp_path / f"{dist.get_rank()}.pt")

    ranks.run(2, job)
    checkpoint = relight.open(tmp_path / "0.pt")
    assert_same(checkpoint.read("copied"), [WHOLE])
    for name in ("split", "old"):
        with pytest.raises(relight.UnsupportedFormatError, match="one rank's shard"):
            checkpoint.read(name)
    assert relight.load(tmp_path / "0.pt")["split"][0].name.endswith("DTensor")
