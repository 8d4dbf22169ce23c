"""`transform=` into sharded and replicated models."""

import warnings

import pytest
import torch
import torch.distributed as dist
from support import layouts
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import relight
from relight._source import source


def to_old_layout(weights):
    """How an older version of `layouts.Net` had its weights: `up` and `gate` fused, and `down` transposed."""
    for block in ("blocks.a", "blocks.b"):
        for kind in ("weight", "bias"):
            weights[f"{block}.in.{kind}"] = torch.cat(
                [weights.pop(f"{block}.{name}.{kind}") for name in ("gate", "up")]
            )
        weights[f"{block}.down.weight"] = weights[f"{block}.down.weight"].T.reshape(-1)
    return weights


def to_new_layout(weights):
    for block in ("blocks.a", "blocks.b"):
        for kind in ("weight", "bias"):
            gate, up = weights.pop(f"{block}.in.{kind}").split([1, 20])
            weights |= {f"{block}.gate.{kind}": gate, f"{block}.up.{kind}": up}
        weights[f"{block}.down.weight"] = weights[f"{block}.down.weight"].view(20, -1).T
    return weights


def restore_in_every_layout(folder, expected):
    warnings.simplefilter("ignore", relight.CheckpointWarning)
    for layout in ("ddp", "zero", "fsdp2", "tp", "pipeline", "fsdp1", "fsdp1_orig"):
        for name, broadcast in [("old", False), ("old.pt", True)]:
            state = layouts.build(layout, seed=1, device="meta" if layout == "fsdp2" else "cpu")
            relight.restore(state, folder / name, transform={"model": to_new_layout}, broadcast=broadcast)
            layouts.assert_equal(layouts.whole(state), expected, f"{layout} from {name}")

    for broadcast in (False, True):
        state = layouts.train(layouts.build("fsdp2", seed=1))
        before = layouts.whole(state)
        transform = {"model": lambda weights: weights["typo"] if dist.get_rank() else to_new_layout(weights)}
        with pytest.raises(relight.CheckpointError, match="typo"):
            relight.restore(state, folder / "old", transform=transform, broadcast=broadcast)
        layouts.assert_equal(layouts.whole(state), before)

    check_real_tensors(folder)
    check_bytes_read(folder)


def check_real_tensors(folder):
    def new_rows(seed):
        rows = torch.randn(2, 4, generator=torch.Generator().manual_seed(seed))
        return {"model": lambda weights: {"weight": torch.cat([weights["weight"], rows])}}

    relight.save({"model": DDP(nn.Embedding(2, 4))}, folder / "short")
    replicated = {"model": DDP(nn.Embedding(4, 4))}
    with pytest.raises(relight.StateMismatchError, match="different real tensors for model/weight"):
        relight.restore(replicated, folder / "short", transform=new_rows(dist.get_rank()))
    relight.restore(replicated, folder / "short", transform=new_rows(0))
    relight.restore({"model": fully_shard(nn.Embedding(4, 4))}, folder / "short", transform=new_rows(dist.get_rank()))


def check_bytes_read(folder):
    """Of four matrices that are fused into one, each of two ranks reads two."""
    asked = []
    read_requests = source.read_requests

    def counting(requests, links):
        asked.extend(request.box.numel for request in requests)
        return read_requests(requests, links)

    def stack(weights):
        return {"weight": torch.stack(list(weights.values())).transpose(1, 2).reshape(-1, 64).half()}

    torch.manual_seed(0)
    experts = {str(number): torch.randn(64, 32) for number in range(4)}
    relight.save({"model": experts}, folder / "experts")
    model = fully_shard(nn.Embedding(128, 64, dtype=torch.float16))
    source.read_requests = counting
    relight.restore({"model": model}, folder / "experts", transform={"model": stack})
    assert sum(asked) == 2 * 64 * 32
    assert torch.equal(model.weight.full_tensor(), stack(experts)["weight"])


@pytest.mark.filterwarnings("ignore:Converting")
def test_every_layout_takes_a_transform_and_reads_only_its_own_part(ranks, tmp_path):
    state = layouts.train(layouts.build("plain"), 2)
    relight.save(state, tmp_path / "new")
    relight.convert(tmp_path / "new", tmp_path / "old", transform={"model": to_old_layout})
    relight.convert(tmp_path / "old", tmp_path / "old.pt", to="torch")
    ranks.run(2, restore_in_every_layout, tmp_path, layouts.whole(state))
