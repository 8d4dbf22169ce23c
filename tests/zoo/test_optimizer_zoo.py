"""Resumes every optimizer of four libraries that runs on a CPU. `make test-optimizers` installs them and runs this.

Wherever torch's own reload is exact, ours is, and says so. Wherever ours isn't, it says that. Only a `torch.save` file
that pickles an optimizer's own objects may be refused.
"""

import importlib
import inspect
import os
import random

import numpy as np
import pytest
import torch
from torch import nn

import relight

if os.environ.get("RELIGHT_ZOO") != "1":
    pytest.skip("needs the libraries that `make test-optimizers` installs", allow_module_level=True)

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for kernels online.

pytestmark = pytest.mark.filterwarnings("ignore")

LIBRARIES = ("pytorch_optimizer", "torchao.optim", "bitsandbytes.optim", "schedulefree")
STEPS_BEFORE = 7
STEPS_AFTER = 7
LOW_RANK = {"rank": 4, "update_proj_gap": 5, "scale": 1.0, "projection_type": "std"}


def optimizer_classes():
    classes = {}
    for library in LIBRARIES:
        for name, cls in inspect.getmembers(importlib.import_module(library), inspect.isclass):
            if issubclass(cls, torch.optim.Optimizer) and cls.__module__.startswith(library):
                classes[f"{library.partition('.')[0]}.{name}"] = cls
    return classes


def low_rank_groups(model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    return [{"params": matrices, "use_muon": True, **LOW_RANK}, {"params": vectors, "use_muon": False}]


# Each optimizer is tried in every one of these ways that it accepts.
RECIPES = {
    "plain": lambda cls, model: cls(model.parameters(), lr=1e-3),
    "low rank": lambda cls, model: cls(low_rank_groups(model), lr=1e-3),
    "of a model": lambda cls, model: cls(model),
    "around an optimizer": lambda cls, model: cls(torch.optim.AdamW(model.parameters())),
    "around a class": lambda cls, model: cls(model.parameters(), torch.optim.AdamW, lr=1e-3),
    "of a model around a class": lambda cls, model: cls(model, model.parameters(), torch.optim.AdamW, lr=1e-3),
}
CLASSES = optimizer_classes()


def build(cls, recipe, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    # Low-bit optimizers pack only tensors of 4,096 elements or more.
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8))
    optimizer = RECIPES[recipe](cls, model)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return {"model": model, "optimizer": optimizer}


def train(state, steps):
    model, optimizer = state["model"], state["optimizer"]
    needs_second_derivatives = type(optimizer).__name__ in ("AdaHessian", "SophiaH")
    for _ in range(steps):
        batch = torch.randn(16, 64)

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = (model(batch) - batch[:, :8]).square().mean()
            with torch.enable_grad():
                loss.backward(create_graph=needs_second_derivatives)
            return loss

        closure()
        optimizer.step(torch.enable_grad()(closure))
    optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def runs(cls, recipe):
    try:
        return bool(train(build(cls, recipe, 0), 2).isfinite().all())
    except Exception:
        return False


def generator_states():
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def go_on(state, generators):
    torch.set_rng_state(generators[0])
    random.setstate(generators[1])
    np.random.set_state(generators[2])
    return train(state, STEPS_AFTER)


def torch_is_exact(cls, recipe, file, generators, expected):
    state = build(cls, recipe, 0)
    try:
        for name, stored in torch.load(file, weights_only=False).items():
            state[name].load_state_dict(stored)
        return torch.equal(go_on(state, generators), expected)
    except Exception:
        return False


@pytest.mark.parametrize("source", ["relight", "torch.save"])
@pytest.mark.parametrize("name", CLASSES)
def test_a_resume_is_exact_wherever_torchs_own_is(tmp_path, name, source):
    cls = CLASSES[name]
    with torch.compiler.set_stance("force_eager"):
        recipes = [recipe for recipe in RECIPES if runs(cls, recipe)]
        if not recipes:
            pytest.skip("doesn't run on a CPU in any of the recipes")
        for recipe in recipes:
            check(cls, recipe, source, tmp_path / recipe)


def check(cls, recipe, source, folder):
    folder.mkdir()
    unbroken = build(cls, recipe, 0)
    train(unbroken, STEPS_BEFORE)
    file = folder / "state.pt"
    try:
        torch.save({name: component.state_dict() for name, component in unbroken.items()}, file)
    except Exception:
        if source == "torch.save":
            return  # torch can't save it at all.
    if source == "relight":
        relight.save(unbroken, folder / "ours")
    generators = generator_states()
    expected = go_on(unbroken, generators)

    resumed = build(cls, recipe, 0)
    if source == "relight":
        restored = relight.restore(resumed, folder / "ours", rng=True)
        is_same = torch.equal(go_on(resumed, generators), expected)
        assert is_same or not restored.exact, f"{recipe}: called exact, but went on differently"
        if is_same and restored.exact:
            return
        assert not torch_is_exact(cls, recipe, file, generators, expected), f"{recipe}: {is_same=}, {restored.notes}"
    elif torch_is_exact(cls, recipe, file, generators, expected):
        try:
            relight.restore(resumed, file)
        except relight.StateMismatchError as error:
            if "stored a pickled" in str(error):
                return
            raise
        assert torch.equal(go_on(resumed, generators), expected), recipe
