"""Objects, modules and optimizers that keep or load their state in ways of their own, and other tools' habits."""

import copy

import numpy as np
import pytest
import torch
from support.zero_model import new_run
from torch import nn, optim

import relight


@pytest.fixture
def move(tmp_path):
    def move(stored, live):
        relight.save(stored, tmp_path / "c")
        return relight.restore(live, tmp_path / "c")

    return move


class Cursor:
    def __init__(self, load, epoch=0, position=0):
        self.load, self.epoch, self.position = load, epoch, position
        self.samples = list(range(20))

    def state_dict(self):
        return {"epoch": self.epoch, "conversion": self.position}

    def load_state_dict(self, state):
        vars(self).update(self.load(state))


class Stream(Cursor):
    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize(
    ("cls", "load", "is_exact"),
    [
        (Stream, lambda state: {}, False),
        (Stream, lambda state: {"epoch": state["epoch"]}, False),
        (Cursor, lambda state: {"epoch": state["epoch"]}, False),
        (Stream, lambda state: {"epoch": state["epoch"], "skip": state["conversion"] * 4}, True),
        (Stream, lambda state: {"pending": copy.deepcopy(state)}, True),
        (Cursor, lambda state: {"pending": state}, True),
    ],
)
def test_ignoring_a_value_is_told_from_keeping_it_for_later(move, cls, load, is_exact):
    assert move({"data": cls(load, 2, 7)}, {"data": cls(load)}).exact == is_exact


@pytest.mark.parametrize("keeps", [True, False])
def test_a_stream_may_keep_its_place_in_memory_that_it_shares_with_workers(move, keeps):
    def load(state):
        if keeps:
            live.skip.fill_(state["conversion"])
        return {}

    live = Stream(load)
    live.skip = torch.zeros(())
    assert move({"data": Stream(None, 0, 7)}, {"data": live}).exact == keeps


def build(make=optim.Adam, cls=nn.Linear):
    torch.manual_seed(0)
    model = cls(3, 2)
    return {"model": model, "optimizer": make(list(model.parameters()), lr=0.1)}


def train(state, set_to_none=True):
    for _ in range(2):
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad(set_to_none)
    return nn.utils.parameters_to_vector(state["model"].parameters())


class Combining(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.parts = [optim.Adam(parameters[:1], lr), optim.RMSprop(parameters[1:], lr)]

    def step(self):
        for part in self.parts:
            part.step()


class Smoothing(optim.SGD):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.averages = {}
        self.scale = np.float64(1)
        self.skipped = [id(parameters[1])]

    def step(self):
        self.scale *= 0.9
        for parameter in self.param_groups[0]["params"]:
            self.averages[parameter] = self.averages.get(parameter, 0) / 2 + parameter.grad
            parameter.grad = None if id(parameter) in self.skipped else self.averages[parameter] * float(self.scale)
        super().step()


@pytest.mark.parametrize("cls", [Combining, Smoothing])
def test_an_optimizer_goes_on_with_what_its_attributes_held(move, cls):
    stored, live = build(cls), build(cls)
    train(stored)
    assert move(stored, live).notes == []
    assert torch.equal(train(live), train(stored))


def test_a_module_that_replaces_its_parameters_under_an_optimizer_is_reported(move):
    class Assigning(nn.Linear):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state, strict, assign=True)

    assert "no longer trains" in move(build(), build(cls=Assigning)).notes[0]


@pytest.mark.parametrize("is_zeroed", [True, False])
def test_stale_gradients_are_reported_if_the_saved_run_had_zeroed_its_own(move, is_zeroed):
    stored, live = build(), build()
    train(stored, set_to_none=False)
    for state in [live] if is_zeroed else [live, stored]:
        state["model"](torch.ones(3)).sum().backward()
    assert move(stored, live).exact != is_zeroed


def test_another_tools_vector_of_one_element_fills_a_scalar(tmp_path):
    torch.save({"model": {"0": torch.tensor([2.5])}}, tmp_path / "old.pt")
    model = nn.ParameterList([torch.tensor(0.0)])
    relight.restore({"model": model}, tmp_path / "old.pt")
    assert torch.equal(model[0], torch.tensor(2.5))


def test_counters_that_the_report_carries_are_not_left_over(tmp_path):
    torch.save({"model": build()["model"].state_dict(), "step": 40, "epoch": 2, "seen": 40}, tmp_path / "old.pt")
    restored = relight.restore({"model": build()["model"]}, tmp_path / "old.pt")
    assert (restored.step, restored.epoch) == (40, 2)
    assert "not carried over: seen" in restored.notes


def test_an_optimizer_may_hold_the_frozen_parameters_that_deepspeed_dropped(request):
    run = new_run(seed=1)
    run["optimizer"].param_groups[0]["params"].insert(0, run["model"].fixed.weight)
    assert relight.restore(run, request.config.rootpath / "tests/foreign/deepspeed-saves/1-fp32-2").missing == []
    assert run["optimizer"].state[run["model"].gain]["step"] == 3


def test_a_hook_that_changes_another_layer_is_reported(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].register_load_state_dict_post_hook(lambda *_: (model[0].bias.data.zero_(), None)[1])
        return {"model": model}

    relight.save(build(), tmp_path)
    restored = relight.restore(build(), tmp_path)
    assert not restored.exact and "0.bias" in restored.notes[0]
