"""One model with separate projections and with fused ones, and the transforms between the two."""

import torch
from torch import nn

WIDTH = 4


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.names = ["qkv"] if fused else ["q", "k", "v"]
        self.first = nn.Linear(3, WIDTH)
        for name in self.names:
            self.add_module(name, nn.Linear(WIDTH, 3 * WIDTH if fused else WIDTH))
        self.out = nn.Linear(3 * WIDTH, 2)

    def forward(self, x):
        x = self.first(x)
        return self.out(torch.cat([getattr(self, name)(x) for name in self.names], -1).tanh())


def fuse(weights):
    for kind in ("weight", "bias"):
        weights[f"qkv.{kind}"] = torch.cat([weights.pop(f"{name}.{kind}") for name in "qkv"])
    return weights


def split(weights):
    for kind in ("weight", "bias"):
        weights.update(zip([f"{name}.{kind}" for name in "qkv"], weights.pop(f"qkv.{kind}").chunk(3), strict=True))
    return weights


def new_state(fused, optimizer=torch.optim.AdamW, wrap=lambda model: model, seed=0):
    torch.manual_seed(seed)
    model = wrap(Attention(fused))
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.01)}


def train(state, steps=2):
    for _ in range(steps):
        state["model"](torch.randn(5, 3)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def tensors_of(state, kind=None):
    """The weights, or one kind of their optimizer state, by name."""
    if kind is None:
        return dict(state["model"].state_dict())
    return {name: state["optimizer"].state[weight][kind] for name, weight in state["model"].named_parameters()}


def assert_followed(found, saved, transform):
    """The weights and Adam's moments are what `transform` makes of the real ones, and the steps are as they were."""
    for kind in (None, "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(tensors_of(found, kind), transform(tensors_of(saved, kind)), rtol=0, atol=0)
    steps = [{step.item() for step in tensors_of(state, "step").values()} for state in (found, saved)]
    assert steps[0] == steps[1]
