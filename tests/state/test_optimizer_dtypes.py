"""What becomes of optimizer state when the weights are cast."""

import pytest
import torch
from support.training import assert_same_state, dicts_of
from torch import nn, optim

import relight

pytestmark = pytest.mark.filterwarnings("ignore:Converting")


class WideMomentum(optim.Optimizer):
    """Keeps float32 state whatever the dtype of its parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros(parameter.shape))
            parameter.data.sub_(momentum.lerp_(parameter.grad.float(), 0.1))


def build(cls, dtype):
    model = nn.Linear(3, 2).to(dtype)
    return {"model": model, "optimizer": cls(model.parameters())}


def stepped(state):
    sum(weight.float().square().sum() for weight in state["model"].parameters()).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def state_of_weight(state):
    return state["optimizer"].state[state["model"].weight]


def to_bfloat16(weights):
    return {key: weight.bfloat16() for key, weight in weights.items()}


@pytest.mark.parametrize("cls", [optim.Adam, optim.Adafactor, optim.ASGD])
@pytest.mark.parametrize("way", ["relight", "torch", "transform", "not strict"])
def test_training_goes_on_after_a_cast_and_the_report_tells_of_it(cls, way, tmp_path):
    stored, live = stepped(build(cls, torch.float32)), build(cls, torch.bfloat16)
    relight.save(stored, tmp_path / "saved")
    if way == "transform":
        restored = relight.restore(live, tmp_path / "saved", transform={"model": to_bfloat16})
    elif way == "not strict":
        restored = relight.restore(live, tmp_path / "saved", strict=False)
    else:
        relight.convert(tmp_path / "saved", tmp_path / "cast", to=way, dtype="bfloat16")
        restored = relight.restore(live, tmp_path / "cast")
    assert not restored.exact and any("optimizer" in note and "cast" in note for note in restored.notes)
    expected = {name: value.bfloat16() if value.ndim else value for name, value in state_of_weight(stored).items()}
    torch.testing.assert_close(state_of_weight(live), expected, rtol=0, atol=0)
    stepped(live)


@pytest.mark.parametrize("as_saved", [dict, dicts_of])
def test_state_that_is_wider_on_purpose_resumes_exactly(as_saved, tmp_path):
    stored, live = stepped(build(WideMomentum, torch.bfloat16)), build(WideMomentum, torch.bfloat16)
    relight.save(as_saved(stored), tmp_path)
    restored = relight.restore(live, tmp_path)
    assert restored.exact and not restored.notes
    assert_same_state(stepped(live), stepped(stored))


def test_an_unknown_optimizer_keeps_its_state_after_a_conversion_and_the_report_says_so(tmp_path):
    stored, live = stepped(build(WideMomentum, torch.float32)), build(WideMomentum, torch.bfloat16)
    relight.save(stored, tmp_path / "saved")
    relight.convert(tmp_path / "saved", tmp_path / "cast", dtype="bfloat16")
    assert "stays float32" in str(relight.restore(live, tmp_path / "cast").notes)
    torch.testing.assert_close(state_of_weight(live), state_of_weight(stored), rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a newer torch")
def test_state_in_the_dtype_of_the_gradients_is_not_cast(tmp_path):
    stored, live = stepped(build(optim.Adam, torch.float32)), build(optim.Adam, torch.bfloat16)
    for parameter in live["model"].parameters():
        parameter.grad_dtype = torch.float32
    relight.save(stored, tmp_path)
    relight.restore(live, tmp_path, strict=False)
    assert state_of_weight(stepped(live))["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("cls", [optim.Adam, type("OwnStep", (optim.Adam,), {"step": lambda s: optim.Adam.step(s)})])
def test_state_follows_a_cast_where_the_optimizer_comes_before_its_model(cls, tmp_path):
    stored, live = stepped(build(cls, torch.float32)), build(cls, torch.bfloat16)
    relight.save({"agent": dict(reversed(stored.items()))}, tmp_path)
    relight.restore({"agent": live}, tmp_path, strict=False)
    assert state_of_weight(stepped(live))["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize("as_saved", [dict, dicts_of])
def test_wide_state_that_a_script_gives_one_of_torchs_optimizers_resumes_exactly(as_saved, tmp_path):
    def with_wide_momentum():
        state = build(lambda parameters: optim.SGD(parameters, momentum=0.9), torch.bfloat16)
        for parameter in state["model"].parameters():
            state["optimizer"].state[parameter]["momentum_buffer"] = torch.zeros(parameter.shape)
        return state

    stored, live = stepped(stepped(with_wide_momentum())), with_wide_momentum()
    relight.save(as_saved(stored), tmp_path)
    assert relight.restore(live, tmp_path).exact
    assert_same_state(stepped(live), stepped(stored))


def test_an_optimizer_that_is_restored_without_its_cast_model_gets_a_note(tmp_path):
    relight.save(stepped(build(optim.Adam, torch.float32)), tmp_path)
    optimizer = build(optim.Adam, torch.bfloat16)["optimizer"]
    assert "stays float32" in str(relight.restore({"optimizer": optimizer}, tmp_path).notes)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a newer torch")
def test_pending_gradients_come_back_in_a_dtype_of_their_own(tmp_path):
    stored, live = build(optim.Adam, torch.bfloat16), build(optim.Adam, torch.bfloat16)
    for state in (stored, live):
        state["model"].weight.grad_dtype = torch.float32
    stored["model"].weight.square().sum().backward()
    relight.save(stored, tmp_path, gradients=True)
    assert relight.restore(live, tmp_path).exact
    torch.testing.assert_close(live["model"].weight.grad, stored["model"].weight.grad, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
def test_a_loss_in_the_state_is_not_asked_for_its_gradient(tmp_path):
    state = build(optim.Adam, torch.float32)
    relight.save(state | {"loss": state["model"].weight.sum()}, tmp_path, gradients=True)
