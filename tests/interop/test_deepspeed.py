"""From the real DeepSpeed to a plain run, and back."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.foreign import assert_same
from support.zero_model import SAVED_AT, new_run, values_of

import relight

LIBRARIES = os.environ.get("RELIGHT_DEEPSPEED", Path(__file__).resolve().parents[2] / ".envs" / "deepspeed")
FLOAT32 = ["0-fp32-2", "1-fp32-2", "2-fp32-2", "3-fp32-2", "3-fp32-2-subgroups"]
MIXED = ["0-bf16-2", "0-fp16-2-flat", "1-bf16-2-fp32grads", "1-bf16-3-shuffled", "2-bf16-3-shuffled", "2-fp16-2"]
MIXED += ["3-bf16-3", "3-fp16-2", "3-bf16-1"]
INCOMPLETE = ["2-bf16-2-elastic", "3-bf16-2-unfrozen"]


def train_with_deepspeed(*words):
    command = [sys.executable, Path(__file__).with_name("train_with_deepspeed.py"), *words]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(LIBRARIES)}, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    train_with_deepspeed(folder, *FLOAT32, *MIXED, *INCOMPLETE)
    return folder


def train(run, steps):
    for step in steps:
        run["model"](step).backward()
        run["optimizer"].step()
        run["optimizer"].zero_grad()
        run["scheduler"].step()


@pytest.mark.parametrize("case", FLOAT32 + MIXED)
def test_a_plain_run_gets_what_deepspeed_had(saves, case):
    run = new_run(seed=1)
    relight.restore(run, saves / case)
    assert_same(values_of(run), torch.load(saves / case / "expected.pt"))


@pytest.mark.parametrize("case", FLOAT32)
def test_a_plain_run_goes_on_as_deepspeed_did(saves, case):
    run = new_run(seed=1)
    relight.restore(run, saves / case)
    train(run, range(SAVED_AT, SAVED_AT + 2))
    assert_same(values_of(run), torch.load(saves / case / "later.pt"))


def test_an_elastic_save_has_its_moments_though_not_its_settings(saves):
    expected = torch.load(saves / "2-bf16-2-elastic" / "expected.pt")
    state = relight.open(saves / "2-bf16-2-elastic").read("optimizer")["state"]
    moments = {f"exp_avg/{name}": entry["exp_avg"] for name, entry in state.items()}
    assert_same(moments, {key: value for key, value in expected.items() if key.startswith("exp_avg/")})


def test_frozen_weights_that_were_left_out_are_missing(saves):
    restored = relight.restore({"model": relight.trainable(new_run(seed=1)["model"])}, saves / "3-bf16-2-unfrozen")
    assert not restored.missing
    assert "fixed.weight" not in relight.open(saves / "3-bf16-2-unfrozen").read("model")


def test_deepspeed_trains_on_from_an_export(saves, tmp_path):
    relight.convert(saves / "3-bf16-3", tmp_path / "weights.pt", to="torch", component="model")
    train_with_deepspeed(tmp_path, "--weights", tmp_path / "weights.pt", "2-fp32-2")
    run = new_run(seed=1)
    relight.restore({"model": run["model"]}, saves / "3-bf16-3")
    train(run, range(SAVED_AT))
    assert_same(values_of(run), torch.load(tmp_path / "2-fp32-2" / "expected.pt"))
