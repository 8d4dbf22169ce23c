"""Files that hold one object, or one object's state, in place of a dict of components."""

import argparse
import collections
import fractions
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
from support.commands import relight_says
from support.foreign import assert_same, states, trained
from torch.optim import lr_scheduler

import relight

SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
    "plateau": lr_scheduler.ReduceLROnPlateau,
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(optimizer, 0.5)]),
}


class Learner:
    """It is pickled whole, and its callbacks point back to it, as fastai's do."""

    def __init__(self, **attributes):
        vars(self).update(attributes, callbacks=[argparse.Namespace(learner=self)], rate=0.1)


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_file_of_one_scheduler_restores(tmp_path, kind):
    saved, live = (SCHEDULERS[kind](trained()["optimizer"]) for _ in range(2))
    saved.step(*[1.0] if kind == "plateau" else [])
    torch.save(saved.state_dict(), tmp_path / "file")
    relight.restore({"scheduler": live}, tmp_path / "file")
    assert live.state_dict() == saved.state_dict()


def test_a_file_of_one_scaler_restores(tmp_path):
    torch.save(torch.amp.GradScaler("cpu", init_scale=4.0).state_dict(), tmp_path / "file")
    live = torch.amp.GradScaler("cpu")
    relight.restore({"scaler": live}, tmp_path / "file")
    assert live.get_scale() == 4


@pytest.mark.parametrize("attribute", ["model", "net", "encoder"])
@pytest.mark.parametrize("wrap", [lambda learner: learner, lambda learner: {"learner": learner, "epoch": 1}])
def test_the_model_inside_a_pickled_trainer_restores_and_exports(tmp_path, attribute, wrap):
    saved, live = trained(), trained(seed=1, steps=0)
    learner = Learner(**{attribute: saved["model"]}, opt=saved["optimizer"], sched=saved["scheduler"])
    torch.save(wrap(learner), tmp_path / "file")
    relight.restore(live, tmp_path / "file")
    assert_same(states(live), states(saved))
    with pytest.warns(relight.CheckpointWarning, match="Left out"):
        relight.convert(tmp_path / "file", tmp_path / "out", to="safetensors")
    assert_same(safetensors.torch.load_file(tmp_path / "out"), saved["model"].state_dict())


def test_an_exported_state_dict_still_loads_with_weights_only(tmp_path):
    weights = trained()["model"].state_dict()
    torch.save(weights, tmp_path / "file")
    relight.convert(tmp_path / "file", tmp_path / "out", to="torch")
    assert torch.load(tmp_path / "out", weights_only=True)._metadata == weights._metadata


@pytest.mark.parametrize("text", ["7", "20", "20\n", "1.5", "done"])
def test_a_short_text_is_not_called_damaged(tmp_path, text):
    (tmp_path / "counter.ckpt").write_text(text)
    with pytest.raises(relight.UnsupportedFormatError, match="not a checkpoint"):
        relight.open(tmp_path / "counter.ckpt")


def odd_values():
    return {
        "betas": (np.float64(0.95), 0.99),
        "numbers": [np.float32(1), np.int64(2), np.bool_(True), np.str_("a"), np.complex128(1j), float("nan")],
        "keyed": {np.int64(1): 2, np.float64(0.5): 1, (1, np.float64(2)): 3, None: 4},
        "sets": [{np.float64(1), 2}, frozenset("ab"), collections.deque([np.float64(1)], 3)],
        "arrays": [np.arange(3), np.zeros((0, 2)), np.array(["a"]), np.dtype("f4"), np.array(2.0)],
        "objects": [fractions.Fraction(1, 3), Learner(), len, pathlib.Path("a"), argparse.Namespace(), range(2)],
        "tensors": [torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse(), torch.Size([1]), torch.float16],
        "empty": [(), [], {}, set(), b"", collections.Counter()],
    }


@pytest.mark.parametrize("kind", odd_values())
def test_diff_finds_nothing_between_a_file_and_its_conversion(tmp_path, kind):
    torch.save(states(trained()) | {kind: odd_values()[kind], "step": 3}, tmp_path / "file")
    relight.convert(tmp_path / "file", tmp_path / "ours")
    assert "no difference" in relight_says("diff", tmp_path / "file", tmp_path / "ours").lower()
