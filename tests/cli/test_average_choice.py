"""Which checkpoints of a run `relight average` takes."""

import math

import pytest
import torch
from support.commands import relight_says

import relight


def test_model_only_checkpoints_count_and_each_step_counts_once(tmp_path):
    state = {"model": torch.zeros(1), "count": 0}
    saves = [(1, 0.5, None), (2, 0.1, ["model"]), (4, 0.2, None), (4, 0.2, ["model"]), (8, 0.0, ["count"])]
    with relight.Checkpointer(tmp_path / "run", state) as checkpointer:
        for step, loss, only in saves:
            state["model"].fill_(step)
            checkpointer.save(step, metrics={"loss": loss}, only=only)
    for name, flags in {"best": ("--best", "loss:min:2"), "last": ("--last", 2)}.items():
        relight_says("average", tmp_path / "run", tmp_path / name, *flags)
        assert relight.load(tmp_path / name)["model"] == 3


def test_a_checkpoint_with_nan_is_not_taken_without_a_word(tmp_path):
    model = torch.nn.Linear(1, 1)
    model.weight.data.fill_(math.nan)
    with (
        pytest.warns(relight.CheckpointWarning, match="non-finite"),
        relight.Checkpointer(tmp_path / "run", {"model": model}) as checkpointer,
    ):
        checkpointer.save(1)
    assert "NaN" in relight_says("average", tmp_path / "run", tmp_path / "mean", "--last", 1)


def test_a_slip_is_answered_with_what_to_do(make_run, tmp_path):
    run = make_run({1: 1.0, 2: 2.0})
    assert "Check the path" in relight_says("average", tmp_path / "typo", tmp_path / "mean", "--last", 2, code=2)
    weights = ("average", run, tmp_path / "mean", "--component", "weights")
    assert "they have loss" in relight_says(*weights, "--best", "los:min:2", code=2)
    assert "as in loss:min:3" in relight_says(*weights, "--best", "loss:min:0", code=2)
    assert "--component" in relight_says("average", run, tmp_path / "mean", "--last", 2, code=2)
