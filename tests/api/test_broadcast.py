"""Other tools' files into sharded state, and `broadcast=True`, where only rank 0 can see the file."""

import argparse
import datetime
import fractions

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_model
from support.layouts import assert_equal, build, mesh, train, whole
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import Shard, distribute_tensor

import relight
from relight._ranks.byte_pipe import BytePipe


def only_on_first(path):
    return path if dist.get_rank() == 0 else path.with_name("nowhere")


def test_other_tools_files_fill_every_layout(ranks, tmp_path):
    state = train(build("plain"), 2)
    expected = whole(state)
    torch.save({name: part.state_dict() for name, part in state.items()}, tmp_path / "by-position.pt")
    save_model(state["model"], tmp_path / "model.safetensors")
    relight.save(state, tmp_path / "ours")

    def job():
        sharded = build("fsdp2")
        relight.restore(sharded, tmp_path / "ours")
        dcp.save(dict(zip(sharded, get_state_dict(*sharded.values()), strict=True)), checkpoint_id=tmp_path / "dcp")
        for layout in ("zero", "fsdp2", "tp", "fsdp1_orig", "fsdp1"):
            for name in ("by-position.pt", "dcp", "ours"):
                for path, broadcast in ((tmp_path / name, False), (only_on_first(tmp_path / name), True)):
                    live = build(layout, seed=7)
                    relight.restore(live, path, broadcast=broadcast)
                    assert_equal(whole(live), expected, f"{name} into {layout}")
        live = build("fsdp2", device="meta")
        relight.restore({"model": live["model"]}, only_on_first(tmp_path / "model.safetensors"), broadcast=True)
        assert_equal(whole(live), state["model"].state_dict())

    ranks.run(2, job)


def test_broadcast_carries_values_that_are_not_tensors(ranks, tmp_path):
    extra = {
        "args": argparse.Namespace(lr=0.1, tags={"a"}),
        "array": np.arange(6, dtype=">i2").reshape(2, 3),
        "numbers": (np.float32(1.5), 1 << 80, 2j, b"\xff", datetime.timedelta(1)),
        "sparse": torch.eye(3).to_sparse(),
        "odd": [torch.ones(0), torch.tensor(3, dtype=torch.bfloat16), torch.ones(2, 3).T, torch.float16],
    }
    torch.save({"extra": extra, "step": 12, "code": fractions.Fraction(1, 2)}, tmp_path / "file.pt")
    relight.save({"extra": extra}, tmp_path / "ours", step=12, config={"scale": np.float32(2)})

    def job():
        for name in ("file.pt", "ours"):
            state = {"extra": {}}
            assert relight.restore(state, only_on_first(tmp_path / name), broadcast=True).step == 12
            assert repr(state["extra"]) == repr(extra)
        with pytest.raises(relight.StateMismatchError, match="Fraction"):
            relight.restore({"code": None}, only_on_first(tmp_path / "file.pt"), broadcast=True)

    ranks.run(2, job)


def test_broadcast_sends_a_rank_only_its_part_and_a_slab_at_a_time(ranks, tmp_path):
    values = torch.arange(24 << 20, dtype=torch.int32).view(-1, 1024)
    with relight.Checkpointer(tmp_path / "run", {"x": values}) as checkpointer:
        checkpointer.save(1)

    def job():
        sizes, receive = [], BytePipe.receive

        def counted(pipe):
            sizes.append(len(data := receive(pipe)))
            return data

        BytePipe.receive = counted
        wanted = torch.arange(24 << 20, dtype=torch.int32).view(-1, 1024)
        state = {"x": distribute_tensor(torch.zeros_like(wanted), mesh(data=2), [Shard(1)], src_data_rank=None)}
        with relight.Checkpointer(only_on_first(tmp_path / "run"), state) as checkpointer:
            assert checkpointer.resume(broadcast=True).step == 1
        assert torch.equal(state["x"].to_local(), wanted.chunk(2, 1)[dist.get_rank()])
        return sizes

    sizes = ranks.run(2, job)[1]
    assert sum(sizes) >> 20 == 48
    assert max(sizes) <= 32 << 20


def test_broadcast_gives_what_reading_gives_for_every_real_file(ranks, shared):
    from relight._api.broadcast import broadcast_source
    from relight._api.checkpoint import find, source_of

    paths = []
    for path in sorted((shared / "corpus").glob("*/*")):
        try:
            paths += [path] * bool(relight.open(path).components)
        except relight.CheckpointError:
            continue

    def job():
        from relight._ranks.world import World
        from relight._state.values import materialize

        for path in paths:
            direct = source_of(find(path))
            with World().meet("compare") as meeting:
                remote = broadcast_source(lambda direct=direct: direct, meeting)
                found = [
                    [repr(materialize(source, source.tree(name))) for name in source.components]
                    + [repr(source.generators(0)), repr(source.config), source.step]
                    for source in (direct, remote)
                ]
                remote.finish()
            assert found[0] == found[1], path

    assert paths
    ranks.run(2, job)
