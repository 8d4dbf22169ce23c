import argparse
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import relight
from relight.dcp import Reader, Writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def trained(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1 + seed)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def assert_same(state, other, names=("model", "optimizer")):
    for name in names:
        torch.testing.assert_close(state[name].state_dict(), other[name].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()], ids=["sync", "async"])
def test_stateful_objects_and_plain_values_come_back(tmp_path, save):
    extra = {"args": argparse.Namespace(lr=1), "log": [1, (2, b"x")], "parts": [torch.ones(2), {"a": None}]}
    saved = trained(0) | {"step": 7, "extra": extra, "empty": torch.ones(0, 2)}
    save(saved, storage_writer=Writer(tmp_path))
    state = trained(1) | {"step": 0, "extra": {"args": None, "log": [], "parts": [torch.zeros(2), {"a": 1}]}}
    dcp.load(state := state | {"empty": torch.ones(0, 2)}, storage_reader=Reader(tmp_path))
    assert_same(state, saved)
    assert state["scheduler"].get_last_lr() == saved["scheduler"].get_last_lr()
    assert (state["step"], state["extra"]["args"], state["extra"]["log"]) == (7, extra["args"], extra["log"])
    assert state["extra"]["parts"][0].tolist() == [1, 1]
    assert state["extra"]["parts"][1] == {"a": None}


def test_result_is_an_ordinary_checkpoint(tmp_path):
    saved = trained(0)
    dcp.save(saved | {"step": 7, "extra": {"a": {"b": (1, 2)}}}, storage_writer=Writer(tmp_path))
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    assert relight.load(tmp_path)["extra"] == {"a": {"b": (1, 2)}}
    state = trained(1)
    assert relight.restore(state, tmp_path).step == 7
    assert_same(state, saved)
    assert state["scheduler"].milestones == saved["scheduler"].milestones


def test_checkpoint_id_names_the_place(tmp_path):
    writer, state = Writer(), {"x": torch.zeros(2)}
    for value in (1.0, 2.0):
        dcp.save({"x": torch.full((2,), value)}, storage_writer=writer, checkpoint_id=tmp_path / str(value))
    dcp.load(state, storage_reader=Reader(tmp_path / "2.0"), checkpoint_id=tmp_path / "1.0")
    assert state["x"].tolist() == [1, 1]
    with pytest.raises(CheckpointException, match="checkpoint_id"):
        dcp.save(state, storage_writer=Writer())


def test_overwriting_keeps_the_old_checkpoint_until_the_new_one_is_whole(tmp_path):
    dcp.save({"x": torch.ones(2), "y": 1}, storage_writer=Writer(tmp_path))
    with pytest.raises(CheckpointException, match="y is a object"):
        dcp.save({"x": torch.zeros(2), "y": object()}, storage_writer=Writer(tmp_path))
    assert relight.load(tmp_path)["x"].tolist() == [1, 1]
    dcp.save({"z": 3}, storage_writer=Writer(tmp_path))
    assert relight.load(tmp_path) == {"z": 3}
    assert not list(tmp_path.glob("x-*"))


def test_damage_is_reported(tmp_path):
    dcp.save({"x": torch.ones(64)}, storage_writer=Writer(tmp_path))
    (file,) = tmp_path.glob("x-*")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(CheckpointException, match="CorruptCheckpointError"):
        dcp.load({"x": torch.ones(64)}, storage_reader=Reader(tmp_path))


def test_planner_that_changes_tensors_is_obeyed_and_a_cast_is_told(tmp_path):
    class Halving(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return super().resolve_data(item).half()

    dcp.save({"x": torch.ones(2)}, storage_writer=Writer(tmp_path), planner=Halving())
    assert relight.load(tmp_path)["x"].dtype == torch.half
    with pytest.warns(relight.CheckpointWarning, match="cast"):
        dcp.load(state := {"x": torch.zeros(2)}, storage_reader=Reader(tmp_path))
    assert state["x"].tolist() == [1, 1]


WRITERS = {
    "relight": lambda model, path: relight.save({"model": model}, path),
    "run": lambda model, path: relight.save({"model": model}, path / "step-00000003"),
    "torch": lambda model, path: torch.save({"state_dict": model.state_dict()}, path),
    "safetensors": lambda model, path: save_file(model.state_dict(), path),
    "dcp": lambda model, path: dcp.save({"model": model}, checkpoint_id=path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_reader_takes_any_format(tmp_path, kind):
    saved, state = trained(0), {"model": trained(1)["model"]}
    WRITERS[kind](saved["model"], tmp_path / "it")
    dcp.load(state, storage_reader=Reader(tmp_path / "it"))
    assert_same(state, saved, ["model"])


def test_reader_answers_to_the_other_tool_s_own_keys(tmp_path):
    torch.save({"net_state": {"a.w": torch.ones(2)}, "iteration": 4}, tmp_path / "it")
    dcp.load(state := {"net_state": {"a.w": torch.zeros(2)}, "iteration": 0}, storage_reader=Reader(tmp_path / "it"))
    assert (state["net_state"]["a.w"].tolist(), state["iteration"]) == ([1, 1], 4)


def test_optimizer_saved_by_relight_loads_by_parameter_name(tmp_path):
    saved, live = trained(0), trained(1)
    relight.save(saved, tmp_path)
    state = dict(zip(("model", "optimizer"), get_state_dict(live["model"], live["optimizer"]), strict=True))
    dcp.load(state, storage_reader=Reader(tmp_path))
    set_state_dict(
        live["model"], live["optimizer"], model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_same(live, saved)


WHOLE = {"rows": torch.arange(35.0).view(7, 5), "thin": torch.arange(4.0).view(1, 4), "same": torch.arange(3.0)}


def spread(scale, dimension):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    placements = {"rows": Shard(dimension), "thin": Shard(dimension), "same": Replicate()}
    return {"model": {key: distribute_tensor(WHOLE[key] * scale, mesh, [placements[key]]) for key in WHOLE}}


def test_dtensors_are_resharded(ranks, tmp_path):
    def save():
        planner = lambda: dcp.DefaultSavePlanner(enable_plan_caching=True)  # noqa: E731
        for scale in (3, 2):
            dcp.save(spread(scale, 0) | {"step": scale}, storage_writer=Writer(tmp_path / "a"), planner=planner())
        state = spread(1, 0) | {"step": 1}
        future = dcp.async_save(state, storage_writer=Writer(tmp_path / "b"), process_group=dist.new_group())
        state["model"]["rows"].zero_()
        relight.save({"meanwhile": 1}, tmp_path / "c")
        future.result()

    def load():
        dcp.load(state := spread(0, 1) | {"step": 0}, storage_reader=Reader(tmp_path / "b"))
        return {key: tensor.full_tensor() for key, tensor in state["model"].items()}, state["step"]

    ranks.run(2, save)
    doubled = {"model": {k: 2 * v for k, v in WHOLE.items()}, "step": 2}
    torch.testing.assert_close(relight.load(tmp_path / "a"), doubled, rtol=0, atol=0)
    for loaded in ranks.run(3, load):
        torch.testing.assert_close(loaded, (WHOLE, 1), rtol=0, atol=0)


def test_ranks_may_hold_different_keys_and_values(ranks, tmp_path):
    def run():
        def state(value):
            return {"model": {f"layer{rank}": torch.full((2,), value)}, "seed": value, "own": torch.tensor(value)}

        rank = dist.get_rank()
        dcp.save(state(rank + 1.0), storage_writer=Writer(tmp_path))
        dcp.load(loaded := state(0.0), storage_reader=Reader(tmp_path))
        torch.testing.assert_close(loaded, state(rank + 1.0), rtol=0, atol=0)

    ranks.run(2, run)
    assert relight.open(tmp_path).read("model").keys() == {"layer0", "layer1"}
    with pytest.warns(relight.CheckpointWarning, match="differed"):
        dcp.load(state := {"model": {"layer1": torch.zeros(2)}, "seed": 0}, storage_reader=Reader(tmp_path))
    assert (state["model"]["layer1"].tolist(), state["seed"]) == ([2, 2], 1)


def test_some_of_the_ranks_can_save(ranks, tmp_path):
    def run():
        pair = dist.new_group([0, 2])
        if dist.get_rank() == 1:
            dcp.save({"who": "one"}, storage_writer=Writer(tmp_path / "one"), no_dist=True)
        else:
            dcp.save({"who": "pair"}, storage_writer=Writer(tmp_path / "pair"), process_group=pair)

    ranks.run(3, run)
    assert [relight.load(tmp_path / name)["who"] for name in ("one", "pair")] == ["one", "pair"]


def test_one_rank_s_failure_stops_all_and_publishes_nothing(ranks, tmp_path):
    def run():
        with pytest.raises(CheckpointException, match="can't be stored"):
            dcp.save({"x": object() if dist.get_rank() else 1}, storage_writer=Writer(tmp_path / "it"))

    ranks.run(2, run)
    assert not (tmp_path / "it").exists()


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_buffers_come_back_with_their_positions(tmp_path, writer):
    buffer = io.BytesIO()
    buffer.write(b"abc")
    dcp.save({"log": buffer, "several": [io.BytesIO(b"de"), 1]}, storage_writer=writer(tmp_path))
    state = {"log": io.BytesIO(), "several": []}
    dcp.load(state, storage_reader=Reader(tmp_path))
    assert (state["log"].getvalue(), state["log"].tell(), state["several"][0].read()) == (b"abc", 3, b"de")


def test_without_overwrite_a_checkpoint_is_kept(tmp_path):
    dcp.save({"step": 1}, storage_writer=Writer(tmp_path, overwrite=False))
    with pytest.raises(CheckpointException, match="already exists"):
        dcp.save({"step": 2}, storage_writer=Writer(tmp_path, overwrite=False))
    assert relight.open(tmp_path).step == 1


def test_storage_meta_tells_saves_and_loads_apart(tmp_path):
    writer, reader = Writer(), Reader(tmp_path)
    first, second = (dcp.save({"step": 1}, storage_writer=writer, checkpoint_id=tmp_path) for _ in range(2))
    found = reader.read_metadata().storage_meta
    assert first.storage_meta.save_id != second.storage_meta.save_id == writer.save_id == found.save_id
    assert found.checkpoint_id == writer.storage_meta().checkpoint_id == tmp_path
    assert found.load_id == reader.load_id != Reader(tmp_path).load_id
