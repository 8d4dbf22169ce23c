"""What differs between ranks is kept for each, and what doesn't is written once."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.layouts import assert_equal, build, mesh, train
from support.syscalls import count_reads
from support.training import Tally
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

import relight

MIB = 1 << 20


def draws():
    return random.random(), float(np.random.rand()), torch.rand(()).item()


def test_each_rank_gets_its_own_back(ranks, tmp_path):
    def state_of(n):
        return {
            "tally": Tally(list(range(n))),
            "generator": torch.Generator().manual_seed(n),
            "data": {"same shape": torch.full((3,), n), "own shape": torch.ones(n), n: np.arange(n), "mostly": n > 1},
        }

    def job():
        rank = dist.get_rank()
        relight.distributed.set_seed(0, per_rank=True)
        relight.save(state_of(rank) | ({"first only": "x"} if rank == 0 else {}), tmp_path)
        expected, wanted = draws(), state_of(rank)
        for broadcast in (False, True):
            state = state_of(9) | {"data": {}}
            assert relight.restore(state, tmp_path, rng=True, broadcast=broadcast).exact
            assert draws() == expected
            assert state["tally"].seen == wanted["tally"].seen
            assert state["generator"].initial_seed() == rank
            assert repr(state["data"]) == repr(wanted["data"])

    ranks.run(3, job)
    assert relight.load(tmp_path, rank=2)["tally"] == {"seen": [0, 1]}
    with pytest.warns(relight.CheckpointWarning, match="rank 0's"):
        assert relight.load(tmp_path)["data"]["same shape"].tolist() == [0, 0, 0]


def test_another_world_size_refuses_per_rank_state_and_starts_new_streams(ranks, tmp_path):
    def save():
        rank = dist.get_rank()
        relight.save({"tally": Tally(rank), "own": torch.tensor(rank), "n": rank, "same": Tally(5)}, tmp_path)

    def restore():
        for broadcast in (False, True):
            for name, live in {"tally": Tally(9), "own": torch.tensor(9), "n": 9}.items():
                with pytest.raises(relight.StateMismatchError, match=f"{name} .*differs between the 2 ranks"):
                    relight.restore({name: live}, tmp_path, broadcast=broadcast)
        state, streams = {"same": Tally(0)}, []
        for _ in range(2):
            restored = relight.restore(state, tmp_path, rng=True)
            streams.append(draws())
        assert (restored.exact, state["same"].seen, streams[0]) == (False, 5, streams[1])
        return streams[0]

    ranks.run(2, save)
    assert len({value for stream in ranks.run(3, restore) for value in stream}) == 9


def test_batch_norm_statistics_are_each_ranks_or_else_the_firsts(ranks, tmp_path):
    def net():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def job():
        torch.manual_seed(dist.get_rank())
        model, other = DDP(net()), DDP(net())
        model(torch.randn(8, 4)).sum().backward()
        relight.save({"model": model}, tmp_path)
        assert relight.restore({"model": other}, tmp_path).exact
        assert_equal(other.state_dict(), model.state_dict())
        return model.module.state_dict()

    first, second = ranks.run(2, job)
    assert not torch.equal(first["1.running_mean"], second["1.running_mean"])
    model = net()
    assert any("rank 0's: model/1.running_mean" in note for note in relight.restore({"model": model}, tmp_path).notes)
    assert_equal(model.state_dict(), first)


def test_stages_with_the_same_keys_are_never_merged(ranks, tmp_path):
    def job():
        grid = mesh(stage=2, data=2)

        def stage(seed, sharded, widths):
            torch.manual_seed(seed + grid["stage"].get_local_rank())
            model = nn.Linear(5, widths[grid["stage"].get_local_rank()])
            model = (
                fully_shard(model, mesh=grid["data"]) if sharded else DDP(model, process_group=grid.get_group("data"))
            )
            optimizer = torch.optim.Adam(model.parameters())
            model(torch.randn(2, 5)).square().sum().backward()
            optimizer.step()
            return {"model": model, "optimizer": optimizer}

        def local_values(state):
            found = [t for p in state["model"].parameters() for t in (p, *state["optimizer"].state[p].values())]
            return {n: t.to_local() if isinstance(t, DTensor) else t for n, t in enumerate(found)}

        for variant in ((True, (3, 3)), (True, (3, 7)), (False, (3, 7)), (False, (3, 3))):
            saved, live = stage(0, *variant), stage(10, *variant)
            relight.save(saved, tmp_path)
            assert relight.restore(live, tmp_path).exact
            assert_equal(local_values(live), local_values(saved), variant)

    ranks.run(4, job)
    with pytest.raises(relight.StateMismatchError, match="differs between the 4 ranks"):
        relight.restore({"model": nn.Linear(5, 3)}, tmp_path)


def test_tensors_that_drift_apart_or_change_between_saves_are_noticed(ranks, tmp_path):
    def job():
        rank, state = dist.get_rank(), {"data": {"x": torch.zeros(5000)}}
        changes = [{}, {"x": torch.full((5000,), rank * 1.0)}, {"x": torch.ones(5000)}, {"y": torch.ones(rank)}]
        with relight.Checkpointer(tmp_path, state, incremental=True) as checkpointer:
            for step, change in enumerate([*changes, {"z": torch.ones(2)} if rank else {}]):
                state["data"] |= change
                checkpointer.save(step)
                checkpointer.wait()
                assert_equal(relight.load(tmp_path, rank=rank)["data"], state["data"], step)

    ranks.run(2, job)


def test_another_sharding_of_the_same_size_is_not_called_exact(ranks, tmp_path):
    def job():
        relight.save(train(build("fsdp2")), tmp_path)
        return [relight.restore(build(layout), tmp_path).exact for layout in ("fsdp2", "ddp", "tp")]

    assert ranks.run(2, job) == [[True, False, False]] * 2


def test_tensor_that_the_ranks_do_not_hold_between_them_is_refused(ranks, tmp_path):
    def job():
        line = mesh(data=2)
        half = {"x": distribute_tensor(torch.ones(4), line, [Shard(0)])}
        with pytest.raises(relight.UnsupportedValueError, match="don't hold all of x"):
            relight.save(half, tmp_path / str(dist.get_rank()), collective=False)
        with pytest.raises(relight.UnsupportedValueError, match="Redistribute"):
            relight.save({"x": DTensor.from_local(torch.ones(4), line, [Partial()])}, tmp_path / "b")

    ranks.run(2, job)


def test_writing_is_shared_and_a_rank_reads_only_its_blocks(ranks, tmp_path):
    def job():
        torch.manual_seed(0)
        line = mesh(data=4)
        big, small = torch.rand(64, MIB // 4), [torch.rand(MIB // 4) for _ in range(8)]
        relight.save({"big": big, "small": small}, tmp_path)
        counts = count_reads(pytest.MonkeyPatch())
        state = {"big": distribute_tensor(torch.zeros_like(big), line, [Shard(0)], src_data_rank=None)}
        relight.restore(state, tmp_path)
        assert torch.equal(state["big"].to_local(), big.chunk(4)[dist.get_rank()])
        return sum(counts)

    read = ranks.run(4, job)  # A window that has blocks of two ranks is read by one of them.
    assert 64 * MIB <= sum(read) < 65 * MIB and max(read) < 25 * MIB
    written = [sum(map(os.path.getsize, tmp_path.glob(f"*-{rank}-0.safetensors"))) // MIB for rank in range(4)]
    assert sorted(written) == [2, 3, 3, 64]
