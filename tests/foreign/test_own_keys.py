"""Another tool's checkpoint answers to its author's keys as well as to our names."""

import enum

import pytest
import torch
from support.foreign import assert_same, save_dcp, states, trained

import relight

OWN_KEYS = {"model": "net", "optimizer": "optim", "scheduler": "lr_scheduler"}


class Decay(enum.Enum):
    NONE = 0
    COSINE = "cosine"


def under_own_keys(state):
    return {OWN_KEYS[name]: part for name, part in state.items()}


@pytest.mark.parametrize("save", [torch.save, save_dcp])
@pytest.mark.parametrize("spell", [dict, under_own_keys])
def test_either_names_restore(tmp_path, save, spell):
    saved, live = states(trained()), trained(seed=1, steps=0)
    save(under_own_keys(saved), tmp_path / "saved")
    restored = relight.restore(spell(live), tmp_path / "saved")
    assert_same(states(live), saved)
    assert not any("carried over" in note for note in restored.notes)
    assert relight.open(tmp_path / "saved").read("lr_scheduler")["last_epoch"] == 2


def test_the_level_above_the_model_restores_under_its_own_key(tmp_path):
    saved, live = states(trained()), trained(seed=1, steps=0)
    torch.save({"app": saved}, tmp_path / "saved")
    restored = relight.restore({"app": live}, tmp_path / "saved")
    assert_same(states(live), saved)
    assert not any("carried over" in note for note in restored.notes)


def test_weights_at_the_top_level_restore_there_by_broadcast_too(tmp_path, ranks):
    save_dcp({"0.weight": torch.ones(2), "lr_scheduler": {"last_epoch": 2}}, tmp_path)

    def job():
        state = {"0.weight": torch.zeros(2), "lr_scheduler": {"last_epoch": 0}}
        relight.restore(state, tmp_path, broadcast=True)
        return state["0.weight"].tolist(), state["lr_scheduler"]

    assert ranks.run(2, job) == [([1, 1], {"last_epoch": 2})] * 2


def test_an_enum_in_a_group_becomes_a_member_of_the_live_class(tmp_path):
    saved, live = trained(), trained(seed=1, steps=0)
    saved["optimizer"].param_groups[0]["decay"] = Decay.COSINE
    live["optimizer"].param_groups[0]["decay"] = Decay.NONE
    torch.save(states(saved), tmp_path / "saved")
    relight.restore(live, tmp_path / "saved")
    assert live["optimizer"].param_groups[0]["decay"] is Decay.COSINE
