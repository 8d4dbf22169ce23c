"""`inspect`, `diff` and `convert`."""

import argparse
import fractions
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from support import foreign
from support.commands import relight_json, relight_says

import relight
from relight._cli import numbers
from relight._source.source import Source


@pytest.fixture
def diff(tmp_path):
    def compare(a, b, *options, code):
        relight.save(a, tmp_path / "a")
        relight.save(b, tmp_path / "b")
        relight_says("diff", tmp_path / "a", tmp_path / "b", *options, code=code)
        return relight_json("diff", tmp_path / "a", tmp_path / "b", *options, code=code)

    return compare


def paths(items):
    return [item["path"] for item in items]


def odd_values():
    nan = torch.tensor([math.nan, math.inf, 1.0])
    return {
        "floats": [nan, nan.bfloat16(), nan.to(torch.float8_e5m2), nan.to(torch.complex128), math.nan],
        "shapes": [torch.empty(0, 3), torch.tensor(True), torch.eye(3).to_sparse(), torch.arange(6).view(2, 3).T],
        "numpy": [np.arange(6.0).reshape(2, 3).T, np.float32(2), np.array(["a", "bc"])],
        "plain": {1: {"x", "y"}, (2, 3): b"z", None: argparse.Namespace(n=10**30), "none": {}},
    }


def test_inspect_shows_the_tree_and_its_labels(tmp_path):
    relight.save(foreign.trained(), tmp_path / "c", step=2, metrics={"loss": 0.25}, config={"net": {"depth": 3}})
    text = relight_says("inspect", tmp_path / "c")
    assert ["0.weight", "float32", "[5,", "3]", "60", "B"] in [line.split() for line in text.splitlines()]
    assert all(word in text for word in ("Adam", "exp_avg", "loss=0.25", "depth", "history"))
    found = relight_json("inspect", tmp_path / "c")
    assert (found["step"], found["config"], found["values"]["scheduler/last_epoch"]) == (2, {"net": {"depth": 3}}, 2)


def test_inspect_takes_a_pattern(tmp_path):
    relight.save(foreign.trained(), tmp_path / "c")
    assert paths(relight_json("inspect", tmp_path / "c", "model/*.bias")["tensors"]) == [
        f"model/{layer}.bias" for layer in range(3)
    ]
    assert paths(relight_json("inspect", tmp_path / "c", "running_v")["tensors"]) == ["model/1.running_var"]
    assert "Nothing" in relight_says("inspect", tmp_path / "c", "absent", code=2)


def test_inspect_counts_tied_tensors_once_and_names_a_pickles_classes(tmp_path):
    tied = torch.ones(10)
    torch.save({"model": {"a.weight": tied, "b.weight": tied}, "ratio": fractions.Fraction(1, 3)}, tmp_path / "c.pt")
    assert relight_json("inspect", tmp_path / "c.pt")["size"] == 40
    text = relight_says("inspect", tmp_path / "c.pt")
    assert "tied to model/a.weight" in text and "fractions.Fraction" in text


def test_statistics_and_distances_are_those_of_the_whole_tensor(tmp_path, diff, monkeypatch):
    monkeypatch.setattr(numbers, "SLAB", 1000)
    monkeypatch.setattr(numbers, "_CHUNK", 30)
    a = torch.randn(50, 40, generator=torch.Generator().manual_seed(0))
    b = a.clone()
    b[7, 3] += 2
    b[49, 39] -= 1
    (changed,) = diff({"w": a}, {"w": b}, code=1)["changed"]
    assert (changed["differing"], changed["elements"]) == (2, 2000)
    assert (changed["max_abs"], changed["relative"]) == pytest.approx((2, float((a - b).norm() / a.norm())))
    a[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    relight.save({"w": a}, tmp_path / "c")
    finite = a[a.isfinite()].double()
    expected = {name: float(getattr(finite, name)()) for name in ("min", "max", "mean", "norm")} | {"nan": 1, "inf": 2}
    assert relight_json("inspect", tmp_path / "c", "--stats")["tensors"][0]["stats"] == pytest.approx(expected)
    assert "1 NaN" in relight_says("inspect", tmp_path / "c", "--stats")


def test_diff_tells_added_removed_and_changed(diff):
    ones = torch.ones(2)
    a = {"same": ones, "gone": 1, "shape": ones, "dtype": ones, "kind": 1, "zero": ones * 0, "nan": ones, "key": {1: 0}}
    b = {"same": ones, "new": 1, "shape": ones[:1], "dtype": ones.half(), "kind": True, "zero": ones * -0.0}
    found = diff({"d": a}, {"d": b | {"nan": ones * math.nan, "key": {"1": 0}}}, code=1)
    assert (paths(found["added"]), paths(found["removed"])) == (["d/new", "d/key/1"], ["d/gone", "d/key/1"])
    assert paths(found["changed"]) == ["d/shape", "d/dtype", "d/kind", "d/zero", "d/nan"]
    assert [item.get("max_abs") for item in found["changed"]] == [None, 0, None, 0, "inf"]
    diff({"d": a}, {"d": b}, "same", code=0)


def test_diff_sees_the_shape_of_a_sparse_tensor(diff):
    wide = torch.cat([torch.eye(2), torch.zeros(2, 1)], 1)
    assert paths(diff({"s": torch.eye(2).to_sparse()}, {"s": wide.to_sparse()}, code=1)["changed"]) == ["s/shape"]


def test_every_kind_of_value_equals_itself_across_formats(tmp_path):
    relight.save(odd_values(), tmp_path / "ours")
    torch.save(odd_values(), tmp_path / "theirs.pt")
    relight_says("diff", tmp_path / "ours", tmp_path / "theirs.pt")
    for path in ("ours", "theirs.pt"):
        relight_says("inspect", tmp_path / path, "--stats")
        relight_json("inspect", tmp_path / path, "--stats")


def test_diff_pairs_optimizer_state_by_name_with_that_by_position(tmp_path):
    live = foreign.trained()
    relight.save(live, tmp_path / "ours")
    torch.save(foreign.states(live), tmp_path / "theirs.pt")
    relight_says("diff", tmp_path / "ours", tmp_path / "theirs.pt")
    live["optimizer"].state[live["model"][2].bias]["exp_avg"][0] += 1
    torch.save(foreign.states(live), tmp_path / "theirs.pt")
    for sides in (("ours", "theirs.pt"), ("theirs.pt", "ours")):
        found = relight_json("diff", *(tmp_path / side for side in sides), code=1)
        assert (paths(found["changed"]), found["added"]) == (["optimizer/state/2.bias/exp_avg"], [])


def test_labels_are_noted_and_generators_compared_on_request(tmp_path):
    for step in (1, 2):
        torch.rand(1)
        relight.save({"w": torch.ones(1)}, tmp_path / str(step), step=step)
    assert relight_json("diff", tmp_path / "1", tmp_path / "2")["notes"] == ["step: 1 -> 2"]
    assert "__generators__/torch" in relight_says("diff", tmp_path / "1", tmp_path / "2", "--generators", code=1)


def test_shards_are_shown_and_every_rank_is_compared(tmp_path, ranks):
    def save():
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        rank = torch.distributed.get_rank()
        weight = distribute_tensor(torch.arange(12.0).view(3, 4), init_device_mesh("cpu", (2,)), [Shard(1)])
        relight.save({"w": weight, "seen": rank}, tmp_path / "a")
        relight.save({"w": weight, "seen": rank * 5}, tmp_path / "b")
        relight.save({"w": weight, "seen": 0}, tmp_path / "c")

    ranks.run(2, save)
    text = relight_says("inspect", tmp_path / "a")
    assert "2 shards on dim 1" in text and "differs by rank" in text
    assert relight_json("inspect", tmp_path / "b", "--rank", 1)["values"] == {"seen": 5}
    for other in "bc":
        assert paths(relight_json("diff", tmp_path / "a", tmp_path / other, code=1)["changed"]) == ["seen (rank 1)"]
    relight.save({"w": torch.arange(12.0).view(3, 4), "seen": 0}, tmp_path / "whole")
    relight_says("diff", tmp_path / "c", tmp_path / "whole")
    relight_says("ls", tmp_path / "a")


def test_diff_and_statistics_hold_only_a_slab_at_a_time(tmp_path, monkeypatch):
    relight.save({"big": torch.ones(300, 100), "small": [torch.ones(200) for _ in range(50)]}, tmp_path / "c")
    sizes, fill = [], Source.fill
    monkeypatch.setattr(numbers, "SLAB", 10_000)
    monkeypatch.setattr(
        Source, "fill", lambda s, asked: (sizes.append(sum(r.target.nbytes for r in asked)), fill(s, asked))
    )
    relight_says("diff", tmp_path / "c", tmp_path / "c")
    relight_says("inspect", tmp_path / "c", "--stats")
    assert max(sizes) <= 10_000 and sum(sizes) == 3 * 160_000


def test_damage_met_while_reading_is_exit_1(make_run):
    run = make_run({1: 1.0})
    path = next(run.rglob("weights-*"))
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert "checksum" in relight_says("inspect", run, "--stats", code=1)
    assert "checksum" in relight_says("diff", run, run, code=1)


@pytest.mark.parametrize("to", ["relight", "torch", "dcp"])
def test_a_converted_checkpoint_does_not_differ(tmp_path, to):
    relight.save(foreign.trained(), tmp_path / "ours", step=2)
    assert relight_json("convert", tmp_path / "ours", tmp_path / "out", "--to", to)["format"] == to
    assert relight.open(tmp_path / "out").format == to
    relight_says("diff", tmp_path / "ours", tmp_path / "out")


def test_convert_takes_its_options_and_speaks_of_them_as_flags(tmp_path):
    live = foreign.trained()
    relight.save({"net": live["model"]}, tmp_path / "ours")
    out = tmp_path / "w.safetensors"
    words = ("convert", tmp_path / "ours", out, "--to", "safetensors", "--rename", "model=net", "--prefix", "x.")
    relight_says(*words)
    assert torch.equal(safetensors.torch.load_file(out)["x.0.weight"], live["model"][0].weight)
    assert "--overwrite" in relight_says(*words, code=2)
    relight_says(*words, "--overwrite")
    assert "--to must be" in relight_says("convert", tmp_path / "ours", out, "--to", "onnx", code=2)
    assert "NEW=STORED" in relight_says(*words, "--rename", "net", code=2)
