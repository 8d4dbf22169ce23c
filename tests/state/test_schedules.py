"""Schedules whose settings, or whose optimizer's groups, differ between the saved run and the script that resumes."""

import functools

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import relight

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


class Damped:
    def __init__(self, function, damping=0.9):
        self.function, self.damping, self.factor = function, damping, 1.0

    def __call__(self, step):
        self.factor *= self.damping
        return self.factor * self.function(step)


def linear(step, total):
    return 1 - step / total


SCHEDULES = {
    "step": lambda o, length: lr.StepLR(o, length // 5, 0.1),
    "cosine": lambda o, length: lr.CosineAnnealingLR(o, length, eta_min=0.001),
    "one cycle": lambda o, length: lr.OneCycleLR(o, 3 * o.defaults["lr"], total_steps=length),
    "sequential": lambda o, length: lr.SequentialLR(o, [lr.LinearLR(o), lr.CosineAnnealingLR(o, length)], [3]),
    "partial": lambda o, length: lr.LambdaLR(o, functools.partial(linear, total=length)),
    "callable": lambda o, length: lr.LambdaLR(o, Damped(lambda step: 1 / (1 + step), 1 - 1 / length)),
}


def build(schedule, length=12, rate=0.1, **settings):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    optimizer = optim.AdamW(model.parameters(), rate, **settings)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer, length)}


def advance(state, steps):
    """Returns the rates and betas of each step."""
    seen = []
    for _ in range(steps):
        seen.append([(group["lr"], tuple(group["betas"])) for group in state["optimizer"].param_groups])
        state["model"](torch.ones(2)).sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step(*[1.0] * isinstance(state["scheduler"], lr.ReduceLROnPlateau))
    return seen


def plateau(optimizer, length):
    return lr.ReduceLROnPlateau(optimizer, patience=1)


@pytest.fixture
def resume(tmp_path):
    def resume(stored, live, **options):
        advance(stored, 5)
        relight.save(stored, tmp_path / "c")
        return relight.restore(live, tmp_path / "c", **options)

    return resume


@pytest.mark.parametrize("schedule", [*SCHEDULES.values(), plateau])
def test_live_settings_that_are_unchanged_go_on_exactly(resume, schedule):
    stored, live = build(schedule), build(schedule)
    restored = resume(stored, live, hyperparameters="live")
    assert (restored.exact, restored.notes) == (True, [])
    assert advance(live, 5) == advance(stored, 5)


@pytest.mark.parametrize("change", [{"length": 30}, {"rate": 0.05}])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_changed_setting_takes_effect_at_the_present_point(resume, name, change):
    live = build(SCHEDULES[name], **change)
    assert not resume(build(SCHEDULES[name]), live, hyperparameters="live").exact
    assert advance(live, 5) == advance(build(SCHEDULES[name], **change), 10)[5:]


def test_a_changed_rate_is_reduced_as_far_as_a_plateau_had_reduced_the_stored_one(resume):
    stored, live = build(plateau), build(plateau, rate=0.01)
    assert not resume(stored, live, hyperparameters="live").exact
    assert live["optimizer"].param_groups[0]["lr"] == pytest.approx(stored["optimizer"].param_groups[0]["lr"] / 10)


def test_changing_another_setting_leaves_the_schedule_alone(resume):
    stored, live = build(SCHEDULES["step"]), build(SCHEDULES["step"], weight_decay=0.5)
    assert not resume(stored, live, hyperparameters="live").exact
    assert live["optimizer"].param_groups[0]["weight_decay"] == 0.5
    assert advance(live, 3) == advance(stored, 3)


@pytest.mark.parametrize(
    ("name", "setting"), [("cosine", "T_max"), ("one cycle", "total_steps"), ("sequential", "T_max")]
)
def test_a_stored_setting_that_overrides_a_live_one_is_named(resume, name, setting):
    stored, live = build(SCHEDULES[name]), build(SCHEDULES[name], 30)
    restored = resume(stored, live)
    (note,) = restored.notes
    assert restored.exact and f"{setting}: stored 12, live 30" in note
    assert advance(live, 5) == advance(stored, 5)


def test_a_function_with_other_bound_settings_is_not_called_exact(resume):
    restored = resume(build(SCHEDULES["partial"]), build(SCHEDULES["partial"], 30))
    assert not restored.exact and "total: stored 12, live 30" in restored.notes[0]


@pytest.mark.parametrize("source", ["ours", "torch"])
def test_another_class_inside_a_scheduler_is_refused(tmp_path, source):
    stored = build(SCHEDULES["sequential"])
    relight.save(stored, tmp_path / "ours")
    torch.save({name: part.state_dict() for name, part in stored.items()}, tmp_path / "torch")
    live = build(lambda o, _: lr.SequentialLR(o, [lr.LinearLR(o), lr.ExponentialLR(o, 0.5)], [3]))
    with pytest.raises(relight.StateMismatchError, match="ExponentialLR"):
        relight.restore(live, tmp_path / source)


def over_weight_only(state):
    optimizer = optim.AdamW([state["model"].weight], 0.1)
    return state | {"optimizer": optimizer, "scheduler": lr.LambdaLR(optimizer, lambda step: 0.9**step)}


def add_bias(state):
    state["optimizer"].add_param_group({"params": [state["model"].bias], "lr": 0.02, "initial_lr": 0.02})
    state["scheduler"].base_lrs.append(0.02)
    state["scheduler"].lr_lambdas.append(state["scheduler"].lr_lambdas[0])


@pytest.mark.parametrize("side", ["stored", "live"])
def test_a_group_added_in_mid_run_comes_back_with_its_schedule(resume, side):
    stored, live = (over_weight_only(build(plateau)) for _ in range(2))
    advance(stored, 2)
    add_bias(stored)
    assert resume(stored, live, hyperparameters=side).exact
    assert advance(live, 3) == advance(stored, 3)
    assert torch.equal(live["model"].bias, stored["model"].bias)


def test_a_scheduler_keeps_a_group_that_only_the_live_optimizer_has(resume):
    stored, live = (over_weight_only(build(plateau)) for _ in range(2))
    add_bias(live)
    resume(stored, live, strict=False)
    assert advance(live, 2)[1][1][0] == 0.02 * 0.9**6


def test_config_lists_and_functions_may_be_at_any_depth(resume):
    def make():
        config = OmegaConf.create({"betas": [0.8, 0.9], "milestones": [3]})
        state = build(lambda o, _: lr.SequentialLR(o, [lr.LinearLR(o), lr.ConstantLR(o)], config.milestones))
        state["optimizer"].param_groups[0].update(betas=config.betas, clips={"of": [lambda x: x, 2]})
        return state

    stored, live = make(), make()
    clip = live["optimizer"].param_groups[0]["clips"]["of"][0]
    restored = resume(stored, live)
    assert (restored.exact, restored.notes) == (True, [])
    assert live["optimizer"].param_groups[0]["clips"] == {"of": [clip, 2]}
    assert advance(live, 3) == advance(stored, 3)


def test_notes_show_numpy_settings_as_numbers(tmp_path):
    def swept(value):
        return build(lambda optimizer, _: lr.StepLR(optimizer, 3, np.float64(value)), eps=np.float64(value))

    relight.save(swept(0.125), tmp_path)
    notes = relight.restore(swept(0.25), tmp_path).notes
    assert len(notes) == 2 and all("0.125" in note and "Node" not in note for note in notes)


def test_groups_with_equal_numpy_settings_may_be_joined(tmp_path):
    model = nn.Linear(2, 2)
    apart = optim.SGD([{"params": [each], "lr": np.float64(0.5)} for each in model.parameters()])
    joined = optim.SGD(model.parameters())
    relight.save({"model": model, "optimizer": apart}, tmp_path)
    relight.restore({"model": model, "optimizer": joined}, tmp_path)
    assert joined.param_groups[0]["lr"] == 0.5


def test_a_live_optimizer_may_have_given_up_its_rate(tmp_path):
    model = nn.Linear(2, 2)
    relight.save({"optimizer": optim.Optimizer(model.parameters(), {"lr": 0.1})}, tmp_path)
    live = optim.Optimizer(model.parameters(), {"lr": None})
    assert not relight.restore({"optimizer": live}, tmp_path, hyperparameters="live").exact
    assert live.param_groups[0]["lr"] is None
