"""`transform=` and `dtype=` on `convert`."""

import pytest
import safetensors.torch
import torch
from support.attention import assert_followed, fuse, new_state, split, tensors_of, train
from support.training import dicts_of, trained_state
from torch import nn
from typer.testing import CliRunner

import relight
from relight._cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore:Converting")


@pytest.mark.parametrize("to", ["relight", "torch", "dcp", "accelerate", "lightning"])
def test_every_format_can_be_transformed_into_and_out_of(to, tmp_path):
    before = train(new_state(fused=False))
    relight.save(before, tmp_path / "saved", step=2, epoch=0)
    relight.convert(tmp_path / "saved", tmp_path / "fused", to=to, transform={"model": fuse})
    after = new_state(fused=True, seed=1)
    relight.restore(after, tmp_path / "fused")
    assert_followed(after, before, fuse)

    relight.convert(tmp_path / "fused", tmp_path / "again", transform={"model": split})
    again = new_state(fused=False, seed=2)
    relight.restore(again, tmp_path / "again")
    assert_followed(again, before, dict)


def test_torch_itself_loads_a_transformed_file_of_a_wrapped_model(tmp_path):
    before = train(new_state(fused=False))
    weights = {f"module.{key}": value for key, value in tensors_of(before).items()}
    torch.save({"net": weights, "opt": before["optimizer"].state_dict()}, tmp_path / "old.pt")
    relight.convert(tmp_path / "old.pt", tmp_path / "new.pt", to="torch", transform={"net": fuse})
    loaded, after = torch.load(tmp_path / "new.pt"), new_state(fused=True, seed=1)
    after["model"].load_state_dict(loaded["net"])
    after["optimizer"].load_state_dict(loaded["opt"])
    assert_followed(after, before, fuse)


def test_a_failed_transform_writes_nothing_and_lost_state_is_noted(tmp_path):
    relight.save(train(new_state(False, torch.optim.Adafactor)), tmp_path / "saved")
    with pytest.raises(relight.StateMismatchError, match=r"qkv\.weight"):
        relight.convert(tmp_path / "saved", tmp_path / "out", transform={"model": split})
    assert not (tmp_path / "out").exists()
    notes = relight.convert(tmp_path / "saved", tmp_path / "out", transform={"model": fuse}).notes
    assert len(notes) == 1 and "optimizer/state/qkv.weight starts anew" in notes[0]


def test_ties_outlast_a_cast_and_a_clone_ends_them(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    relight.save({"model": model}, tmp_path / "saved")
    relight.convert(tmp_path / "saved", tmp_path / "tied", to="safetensors", dtype=torch.float16)
    assert list(safetensors.torch.load_file(tmp_path / "tied")) == ["0.weight"]
    untie = {"model": lambda weights: weights | {"1.weight": weights["0.weight"].clone()}}
    relight.convert(tmp_path / "saved", tmp_path / "apart", to="safetensors", dtype="half", transform=untie)
    apart = safetensors.torch.load_file(tmp_path / "apart")
    assert torch.equal(apart["0.weight"], model[0].weight.half()) and torch.equal(apart["1.weight"], apart["0.weight"])


@pytest.mark.parametrize("save", [relight.save, lambda state, path: torch.save(dicts_of(state), path)])
def test_dtype_casts_only_the_models_floats(save, tmp_path):
    state = trained_state()
    save(state, tmp_path / "saved")
    result = CliRunner().invoke(app, ["convert", str(tmp_path / "saved"), str(tmp_path / "out"), "--dtype", "bfloat16"])
    assert result.exit_code == 0, result.output
    loaded = relight.load(tmp_path / "out")
    torch.testing.assert_close(loaded["model"], state["model"].bfloat16().state_dict(), rtol=0, atol=0)
    assert {entry["exp_avg"].dtype for entry in loaded["optimizer"]["state"].values()} == {torch.float32}


def test_dtype_finds_the_models_inside_a_component(tmp_path):
    relight.save({"nets": {"critics": [nn.Linear(2, 2)], "score": 0.5}, "ema": nn.Linear(2, 2)}, tmp_path / "saved")
    relight.convert(tmp_path / "saved", tmp_path / "out", dtype="float16")
    loaded = relight.load(tmp_path / "out")
    assert loaded["nets"]["critics"][0]["weight"].dtype == loaded["ema"]["weight"].dtype == torch.float16


def test_a_dtype_that_makes_no_sense_is_refused(tmp_path):
    relight.save(trained_state(), tmp_path / "saved")
    for dtype in ("bf16", "int8", "nn", torch.int32):
        with pytest.raises(ValueError, match="dtype must be a floating-point dtype"):
            relight.convert(tmp_path / "saved", tmp_path / "out", dtype=dtype)
    with pytest.raises(ValueError, match="none in optimizer"):
        relight.convert(tmp_path / "saved", tmp_path / "out", dtype="float16", component="optimizer")
