"""Live objects that share things with each other, or that load themselves in ways of their own."""

import dataclasses
import enum
import functools

import numpy as np
import pytest
import torch
from support.training import assert_same, assert_same_state, dicts_of, new_state, train, trained_state
from torch import nn
from torch.optim import lr_scheduler

import relight
from relight._state import tensor_targets


@pytest.fixture
def move(tmp_path):
    def move(stored, live, **options):
        relight.save(stored, tmp_path / "c")
        return relight.restore(live, tmp_path / "c", **options)

    return move


@pytest.fixture
def move_by_torch(tmp_path):
    def move(stored, live):
        torch.save(dicts_of(stored), tmp_path / "c.pt")
        return relight.restore(live, tmp_path / "c.pt")

    return move


class Meter:
    def __init__(self, value):
        self.total, self.counts = torch.full((3,), value), np.full(2, value)

    def state_dict(self):
        return {"total": self.total, "counts": self.counts}

    def load_state_dict(self, state):
        self.total.zero_().add_(state["total"])
        self.counts *= 0
        self.counts += state["counts"]


def test_an_object_may_clear_itself_before_it_loads(move):
    live = {"meter": Meter(1.0)}
    assert move({"meter": Meter(5.0)}, live).exact
    assert_same(live["meter"].state_dict(), Meter(5.0).state_dict())


def test_an_object_that_clears_what_was_too_large_to_copy_is_reported(move, monkeypatch):
    monkeypatch.setattr(tensor_targets, "_SPARE", 0)
    restored = move({"meter": Meter(5.0)}, {"meter": Meter(1.0)})
    assert not restored.exact
    assert "meter: its load_state_dict changed" in restored.notes[0]


def test_one_live_object_cant_take_two_stored_states(move):
    model, generator = nn.Linear(2, 2), np.random.default_rng(0)
    with pytest.raises(relight.StateMismatchError, match=r"(?s)Nothing was changed.*ema"):
        move({"model": nn.Linear(2, 2), "ema": nn.Linear(2, 2)}, {"model": model, "ema": model})
    with pytest.raises(relight.StateMismatchError, match="the same object as a"):
        move({"a": np.random.default_rng(1), "b": np.random.default_rng(2)}, {"a": generator, "b": generator})


def test_objects_that_were_in_two_places_come_back(move):
    stored, live = trained_state(), new_state(1)
    for state in (stored, live):
        state |= {"rng": torch.Generator(), "numpy": np.random.RandomState(0)}
    assert move(stored | {"again": list(stored.values())}, live | {"again": list(live.values())}).exact
    assert_same(live["optimizer"].state_dict(), stored["optimizer"].state_dict())


def test_weights_that_began_as_the_models_own_part_from_it(move):
    stored, live = nn.Linear(2, 2), nn.Linear(2, 2)
    best, state = dict(nn.Linear(2, 2).state_dict()), {"best": dict(live.state_dict()), "models": [live]}
    move({"best": best, "models": [stored]}, state)
    assert_same(state["best"], best)
    assert_same(live.state_dict(), stored.state_dict())


def test_views_of_one_buffer_come_back_only_if_their_values_agree(move):
    stored, live = torch.arange(6.0).view(2, 3), torch.zeros(2, 3)
    move({"all": stored, "column": stored[:, 1]}, {"all": live, "column": live[:, 1]})
    assert torch.equal(live, stored)
    with pytest.raises(relight.StateMismatchError, match="shares memory"):
        move({"all": stored, "column": -torch.ones(2)}, {"all": live, "column": live[:, 1]})


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("make", [lambda: nn.LSTM(4, 4), lambda: nn.utils.weight_norm(nn.Linear(4, 4))])
def test_a_module_that_refers_to_its_own_weights_can_be_built_on_meta(move, make):
    stored, inputs = make(), torch.randn(3, 4)
    with torch.device("meta"):
        live = make()
    move({"model": stored}, {"model": live})
    for model in (stored, live):
        model(inputs)[0].sum().backward()
    assert_same([p.grad for p in live.parameters()], [p.grad for p in stored.parameters()])


def test_a_modules_own_load_need_not_take_strict(move):
    class Average(nn.Module):
        def __init__(self, updates):
            super().__init__()
            self.updates = updates

        def state_dict(self):
            return {"updates": self.updates}

        def load_state_dict(self, state):
            self.updates = state["updates"]

    live = Average(0)
    move({"ema": Average(7)}, {"ema": live})
    assert live.updates == 7


def test_training_goes_on_after_a_restore_in_inference_mode(move):
    stored, live = trained_state(), new_state(1)
    with torch.inference_mode():
        move(stored, live)
    for state in (stored, live):
        torch.manual_seed(0)
        train(state)
    assert_same_state(live, stored)


def test_a_model_made_in_inference_mode_is_restored_outside_it(move):
    stored = trained_state()["model"]
    with torch.inference_mode():
        live = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    move({"model": stored}, {"model": live})
    assert_same(live.state_dict(), stored.state_dict())


def test_a_resume_loads_what_was_trained_though_it_starts_frozen(tmp_path):
    stored, live = nn.Linear(2, 2), nn.Linear(2, 2)
    live.weight.requires_grad_(False)
    with relight.Checkpointer(tmp_path, {"model": relight.trainable(stored)}) as checkpointer:
        checkpointer.save(1)
    assert "1 stored parameters are frozen" in relight.restore({"model": relight.trainable(live)}, tmp_path).notes[0]
    with relight.Checkpointer(tmp_path, {"model": relight.trainable(live)}) as checkpointer:
        checkpointer.resume()
    assert torch.equal(live.weight, stored.weight)


def test_a_value_that_an_enum_has_lost_is_found_before_anything_changes(move):
    old, new = enum.Enum("Phase", "warm cold"), enum.Enum("Phase", "warm")
    with pytest.raises(relight.StateMismatchError, match=r"(?s)Nothing was changed.*no longer a value of Phase"):
        move({"counts": {old.cold: 1}, "phase": old.cold}, {"counts": {new.warm: 1}, "phase": new.warm})


def test_an_unchanged_frozen_dataclass_keeps_what_it_derived(move):
    @dataclasses.dataclass(frozen=True)
    class Shape:
        sides: tuple

        def __post_init__(self):
            object.__setattr__(self, "area", self.sides[0] * self.sides[1])

    live = {"same": Shape((2, 3.5)), "other": Shape((2, 3))}
    move({"same": Shape((2, 3.5)), "other": Shape((2, 4))}, live)
    assert (live["same"].area, live["other"].sides) == (7, (2, 4))


def test_an_optimizer_inside_a_forwarding_wrapper_gets_its_state(move):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)

    stored, live = trained_state(), new_state(1)
    move(stored | {"optimizer": Wrapper(stored["optimizer"])}, live | {"optimizer": Wrapper(live["optimizer"])})
    assert_same_state(live, stored)


def grouped(*groups):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([{"params": [getattr(model, name) for name in names]} for names in groups], lr=1.0)
    return {"model": model, "optimizer": optimizer, "scheduler": lr_scheduler.StepLR(optimizer, 1, 0.5)}


def test_an_empty_group_gets_its_settings(move):
    stored, live = grouped([], ["weight"]), grouped([], ["weight"])
    stored["optimizer"].step(), stored["scheduler"].step()
    assert move(stored, live).exact
    assert_same_state(live, stored)


def test_scheduled_groups_in_another_order_are_not_called_exact(move):
    restored = move(grouped(["weight"], ["bias"]), grouped(["bias"], ["weight"]))
    assert not restored.exact
    assert "go by position" in restored.notes[0]


def test_named_parameters_in_a_torch_file_are_matched_by_name(move_by_torch):
    def build(order):
        model = nn.ParameterDict({"a": torch.ones(2), "b": torch.ones(2)})
        return {"model": model, "optimizer": torch.optim.Adam(list(model.named_parameters())[::order])}

    stored, live = build(1), build(-1)
    (stored["model"].a - stored["model"].b).sum().backward()
    stored["optimizer"].step()
    move_by_torch(stored, live)
    assert_same(live["optimizer"].state[live["model"].a], stored["optimizer"].state[stored["model"].a])


def test_adams_weight_decay_in_a_torch_file_is_not_taken_for_adamws(move_by_torch):
    parameters = [torch.ones(2, requires_grad=True)]
    stored = {"optimizer": torch.optim.Adam(parameters, weight_decay=0.1)}
    with pytest.raises(relight.StateMismatchError, match=r"stored by Adam.*live AdamW"):
        move_by_torch(stored, {"optimizer": torch.optim.AdamW(parameters)})


def test_a_second_moment_may_be_one_number_in_a_torch_file(move_by_torch):
    parameter = torch.ones(2, requires_grad=True)
    stored, live = ({"optimizer": torch.optim.SGD([parameter])} for _ in range(2))
    stored["optimizer"].state[parameter] = {"exp_avg": torch.ones(2), "exp_avg_sq": torch.tensor(3.0)}
    move_by_torch(stored, live)
    assert_same_state(live, stored)


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.after, self.factor = lr_scheduler.StepLR(optimizer, 2), functools.partial(pow, 0.9)
        super().__init__(optimizer)

    def get_lr(self):
        self.after.step()
        return [rate * self.factor(self.last_epoch) for rate in self.after.get_last_lr()]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("way", ["move", "move_by_torch"])
def test_a_scheduler_may_hold_a_partial_and_another_scheduler(request, way):
    stored, live = new_state(), new_state(1)
    for state in (stored, live):
        state["scheduler"] = WarmUp(state["optimizer"])
    train(stored, 3)
    request.getfixturevalue(way)(stored, live)
    for state in (stored, live):
        torch.manual_seed(0)
        train(state, 3)
    assert_same(live["optimizer"].state_dict(), stored["optimizer"].state_dict())


def test_an_optimizer_over_the_wrong_one_of_two_like_modules_is_refused(move):
    def build(trained):
        models = {"student": nn.Linear(2, 2), "teacher": nn.Linear(2, 2)}
        scale = torch.ones(1, requires_grad=True)
        return models | {"scale": scale, "optimizer": torch.optim.Adam([scale, *models[trained].parameters()])}

    with pytest.raises(relight.StateMismatchError, match="optimizer/state/teacher/weight"):
        move(build("student"), build("teacher"))
    assert move(build("student"), build("teacher"), rename={"student": "teacher", "teacher": "student"}).exact
