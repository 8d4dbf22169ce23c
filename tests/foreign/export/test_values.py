"""What each kind of value becomes, and what is said about it."""

import argparse
import collections
import dataclasses
import enum
import pickletools
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from support.converting import convert
from support.foreign import assert_same, states, trained
from torch import nn

import relight

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def test_a_torch_export_passes_weights_only_and_resumes(live, ours, tmp_path):
    convert(ours, tmp_path / "out.pt", "torch")
    stored = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)
    assert_same(stored, states(live) | {"step": 2, "epoch": 1})
    assert stored["model"]._metadata["1"] == {"version": 2}
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None


def test_every_kind_of_tensor_reaches_torch(tmp_path):
    dense = torch.arange(-3.0, 3).reshape(2, 3)
    kinds = [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.complex128, torch.int8]
    values = {str(kind): dense.abs().to(kind) for kind in kinds} | {
        "tied": (tied := torch.ones(2)),
        "again": tied,
        "empty": torch.ones(0, 3),
        "scalar": torch.tensor(2),
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "parameter": nn.Parameter(dense),
        "quantized": torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8),
        "by channel": torch.quantize_per_channel(dense, torch.tensor([0.5, 1]), torch.tensor([3, 4]), 0, torch.quint8),
        "plain": [b"", b"\xff", {1}, 2j, torch.Size([2]), torch.float16, collections.Counter("aab")],
    }
    relight.save({"values": values}, tmp_path / "ours")
    assert not convert(tmp_path / "ours", tmp_path / "out.pt", "torch", component="values").notes
    stored = torch.load(tmp_path / "out.pt", weights_only=True)
    assert_same(stored, values)
    assert stored["again"] is stored["tied"]
    assert isinstance(stored["parameter"], nn.Parameter)
    convert(tmp_path / "out.pt", tmp_path / "dcp", "dcp")
    assert_same(relight.load(tmp_path / "dcp"), values)


@pytest.mark.parametrize("to", ["torch", "dcp", "safetensors", "relight"])
def test_tensors_larger_than_a_window_arrive_whole(to, tmp_path):
    big = torch.arange(9_000_000, dtype=torch.int32)
    weights = {
        "odd": torch.ones(3, dtype=torch.uint8),
        "turned": big.view(3000, 3000).T,
        "wide": big[:2_500_000].double(),
    }
    torch.save(weights, tmp_path / "a.pt")
    convert(tmp_path / "a.pt", tmp_path / "out", to)
    assert_same(relight.open(tmp_path / "out").read("model"), weights)


@dataclasses.dataclass
class Progress:
    seen: int


class Colour(enum.Enum):
    RED = "red"


def test_values_that_weights_only_refuses_are_kept_and_named(tmp_path):
    state = {"array": np.arange(3), "args": argparse.Namespace(a=1), "progress": Progress(4)}
    relight.save(state, tmp_path / "ours")
    with pytest.warns(relight.CheckpointWarning, match=r"progress \(Progress\)"):
        report = relight.convert(tmp_path / "ours", tmp_path / "out.pt", to="torch")
    assert report.notes[-1].endswith("weights_only=False, because of: array, args.")
    stored = torch.load(tmp_path / "out.pt", weights_only=False)
    assert (stored["array"].tolist(), stored["args"], stored["progress"]) == ([0, 1, 2], state["args"], {"seen": 4})


def test_a_pickles_classes_are_never_written_back_as_code(tmp_path):
    torch.save({"progress": Progress(torch.ones(2)), "by colour": {Colour.RED: 1}}, tmp_path / "a.pt")
    assert "Progress" in convert(tmp_path / "a.pt", tmp_path / "out.pt", "torch").notes[0]
    stored = torch.load(tmp_path / "out.pt", weights_only=True)
    assert_same(stored["progress"]["state"], {"seen": torch.ones(2)})
    assert list(stored["by colour"]) == [f"{Colour.__module__}.Colour('red')"]
    pickled = zipfile.ZipFile(tmp_path / "out.pt").read("archive/data.pkl")
    assert not [name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL" and "test_" in name]


@pytest.mark.parametrize("value", [torch.ones(2), [{"a.weight": torch.ones(2)}, 3], {}, {1: {2: 3}}])
def test_a_torch_file_comes_back_in_its_own_shape(value, tmp_path):
    torch.save(value, tmp_path / "a.pt")
    convert(convert(tmp_path / "a.pt", tmp_path / "ours").path, tmp_path / "back.pt", "torch")
    assert_same(torch.load(tmp_path / "back.pt"), value)


def test_named_optimizer_state_is_numbered_in_the_order_of_its_groups(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam([{"params": model[n].parameters(), "lr": np.float64(n + 1)} for n in (2, 0, 1)])
    model[1:](torch.randn(3, 2)).square().sum().backward()
    optimizer.step()
    relight.save({"model": model, "optimizer": optimizer}, tmp_path / "ours", epoch=1)
    convert(tmp_path / "ours", tmp_path / "out.pt", "timm")
    assert_same(torch.load(tmp_path / "out.pt", weights_only=True)["optimizer"], optimizer.state_dict())


def test_safetensors_holds_the_model_and_names_the_rest(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.eye(2).to_sparse())
    relight.save({"model": model, "ema": (ema := nn.Linear(1, 1))}, tmp_path / "ours", step=3)
    notes = "\n".join(convert(tmp_path / "ours", tmp_path / "a.safetensors", "safetensors").notes)
    assert all(word in notes for word in ("mask", "1.weight", "ema", "step"))
    assert_same(
        safetensors.torch.load_file(tmp_path / "a.safetensors"), {"0.weight": model[0].weight, "1.bias": model[1].bias}
    )
    assert torch.equal(relight.open(tmp_path / "a.safetensors").read("model")["1.weight"], model[0].weight)
    assert not convert(tmp_path / "ours", tmp_path / "b.safetensors", "safetensors", component="ema").notes
    assert_same(safetensors.torch.load_file(tmp_path / "b.safetensors"), ema.state_dict())


def test_ours_keeps_the_facts_and_the_generators(live, tmp_path):
    relight.save(live, tmp_path / "a", step=2, epoch=1, metrics={"loss": 0.5}, config={"lr": 0.1})
    wanted = torch.rand(3)
    assert not relight.convert(tmp_path / "a", tmp_path / "b", compress=True).notes
    old, new = relight.open(tmp_path / "a"), relight.open(tmp_path / "b")
    assert (new.step, new.epoch, new.metrics, new.config, new.history) == (2, 1, old.metrics, old.config, old.history)
    fresh = trained(seed=1)
    assert relight.restore(fresh, new, rng=True).exact
    assert torch.equal(torch.rand(3), wanted)
    assert_same(states(fresh), states(live))


def test_settings_with_arrays_reach_our_format(tmp_path):
    torch.save({"args": argparse.Namespace(mean=np.array([0.5, 1]))}, tmp_path / "a.pt")
    ours = relight.open(convert(tmp_path / "a.pt", tmp_path / "ours").path)
    assert ours.config.mean == ours.read("args").mean.tolist() == [0.5, 1]


def save_apart(path):
    relight.save({"seen": torch.tensor(torch.distributed.get_rank() + 5)}, path)
    if torch.distributed.get_rank() == 1:  # alone, so a collective call would hang
        return [convert(path, f"{path}.{to}", to).notes[0] for to in ("relight", "torch")]
    return None


def test_what_differed_between_ranks_is_rank_0s(ranks, tmp_path):
    notes = ranks.run(2, save_apart, tmp_path / "ours")[1]
    assert all("rank 0's: seen" in note for note in notes)
    assert [relight.load(tmp_path / f"ours.{to}")["seen"].item() for to in ("relight", "torch")] == [5, 5]


@pytest.mark.parametrize(
    ("to", "options"),
    [("timm", "epoch=.*arch="), ("lightning", "step=.*epoch="), ("fairseq", "criterion_name=.*optimizer_name=")],
)
def test_what_a_format_needs_is_asked_for_by_name(to, options, live, tmp_path):
    torch.save(states(live), tmp_path / "a.pt")
    with pytest.raises(relight.UnsupportedFormatError, match=options):
        convert(tmp_path / "a.pt", tmp_path / "out", to)
    assert not (tmp_path / "out").exists()


def test_a_choice_between_models_is_the_users(tmp_path):
    relight.save({"generator": nn.Linear(1, 2), "critic": (critic := nn.Linear(2, 1))}, tmp_path / "ours", epoch=1)
    with pytest.raises(relight.UnsupportedFormatError, match=r"rename=.*generator.*critic"):
        convert(tmp_path / "ours", tmp_path / "out", "timm")
    convert(tmp_path / "ours", tmp_path / "out", "timm", rename={"model": "critic"})
    assert_same(torch.load(tmp_path / "out")["state_dict"], critic.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"to": "onnx"},
        {"to": "torch", "compress": True},
        {"to": "safetensors", "shard_size": "big"},
        {"to": "safetensors", "shard_size": 0},
        {"component": "absent"},
        {"rename": {"model": "optimizer"}},
        {"rename": ["model"]},
        {"step": -1},
    ],
)
def test_wrong_arguments_are_refused(options, ours, tmp_path):
    with pytest.raises((ValueError, TypeError)):
        relight.convert(ours, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_rename_swaps_the_items_of_a_list(tmp_path):
    first, second = {"w": torch.zeros(2)}, {"w": torch.ones(2)}
    torch.save([first, second], tmp_path / "in.pt")
    convert(tmp_path / "in.pt", tmp_path / "out.pt", "torch", rename={"model": "model_1", "model_1": "model"})
    assert_same(torch.load(tmp_path / "out.pt"), [second, first])


def test_generators_that_trainer_cannot_take_are_noted(tmp_path):
    (tmp_path / "in").mkdir()
    torch.save({"w": torch.ones(2)}, tmp_path / "in/pytorch_model.bin")
    torch.save({"torch_manual_seed": torch.get_rng_state()}, tmp_path / "in/random_states_0.pkl")
    with pytest.warns(relight.CheckpointWarning, match="doesn't record these facts of the run: generators"):
        relight.convert(tmp_path / "in", tmp_path / "out", to="trainer", step=1)


@pytest.mark.parametrize("to", ["torch", "dcp"])
@pytest.mark.parametrize("key", ["state_dict", "app"])
def test_rename_onto_the_files_own_key_for_another_component_is_refused(tmp_path, to, key):
    model, teacher = {"w": torch.zeros(2)}, {"w": torch.ones(2)}
    torch.save({key: model if key == "state_dict" else {"model": model}, "teacher": teacher}, tmp_path / "in.pt")
    with pytest.raises(ValueError, match=f"{key}.*rename"):
        convert(tmp_path / "in.pt", tmp_path / "out", to, rename={key: "teacher"})
    assert not (tmp_path / "out").exists()


def test_a_tools_own_record_is_converted_if_rename_asks_for_it(tmp_path):
    stored = {"state_dict": {"w": torch.ones(2)}, "epoch": 3, "arch": "toy", "metric": 0.5}
    torch.save(stored, tmp_path / "in.pt")
    convert(tmp_path / "in.pt", tmp_path / "out.pt", "torch", rename={"accuracy": "metric"})
    assert torch.load(tmp_path / "out.pt")["accuracy"] == 0.5
