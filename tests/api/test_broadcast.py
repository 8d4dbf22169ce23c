"""Other tools' files into sharded state, and `broadcast=True`, where only rank 0 can see the file."""

import argparse
import contextlib
import datetime
import fractions
import math
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_model
from support.layouts import assert_equal, build, mesh, train, whole
from support.loading import draws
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
            assert relight.restore(state, only_on_first(tmp_path / name), broadcast=True, timeout=math.inf).step == 12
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

    with pytest.warns(relight.CheckpointWarning, match="restored on 2"):
        sizes = ranks.run(2, job)[1]
    assert sum(sizes) >> 20 == 48
    assert max(sizes) <= 32 << 20


def restored_from(path, state, broadcast):
    """Everything that a restore gives, as text, or the kind of error that refuses it."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    try:
        restored = relight.restore(state, path, strict=False, rng=True, broadcast=broadcast)
    except relight.CheckpointError as error:
        return type(error)
    return repr([state, restored, draws()])


@pytest.mark.slow
def test_broadcast_gives_what_reading_gives_for_real_files(ranks, shared, scale):
    paths = sorted((shared / "corpus").glob("*/*"))
    components = {}
    for path in random.Random(0).sample(paths, min(len(paths), scale(10 * len(paths)))):
        with contextlib.suppress(relight.CheckpointError):
            components[path] = relight.open(path).components

    def job():
        compared = 0
        for path, names in components.items():
            for name in names:
                direct = restored_from(path, {name: None}, broadcast=False)
                assert restored_from(only_on_first(path), {name: None}, broadcast=True) == direct, (path, name)
                compared += isinstance(direct, str)
        return compared

    assert min(ranks.run(2, job)) > len(components) > 0
