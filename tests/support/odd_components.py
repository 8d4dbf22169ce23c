"""Optimizers, modules and objects that keep their state in unusual places, or load it in unusual ways."""

import random

import torch
from torch import nn, optim


class Projector:
    """Shaped like GaLore's: a plain object that holds a column-major slice of a matrix."""

    def __init__(self, gradient):
        self.basis = torch.linalg.eigh(gradient @ gradient.T).eigenvectors[:, -2:]
        self.uses = 0
        self.generator = torch.Generator().manual_seed(0)

    def project(self, gradient):
        self.uses += 1
        return self.basis @ (self.basis.T @ gradient) / self.uses * torch.rand(1, generator=self.generator)


class Projecting(optim.Optimizer):
    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.ndim == 2 and parameter.grad is not None:
                    state = self.state[parameter]
                    if not state:
                        state["projector"] = Projector(parameter.grad)
                        state["transposed"] = torch.zeros_like(parameter.T, memory_format=torch.contiguous_format).T
                    state["transposed"].lerp_(state["projector"].project(parameter.grad), 0.5)
                    parameter -= group["lr"] * state["transposed"]


class Wrapping(optim.Optimizer):
    """Shaped like SAM: the moments are in an inner optimizer that shares the groups."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"rho": 0.05})
        self.inner = optim.Adam(self.param_groups, lr)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class Sharing(Wrapping):
    """Shares the inner optimizer's state too, but doesn't share it again after loading."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, lr)
        self.state = self.inner.state


class Counting(optim.SGD):
    """Keeps a counter and a tensor in attributes, which its state dict leaves out."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, lr)
        self.steps = 0
        self.random = random.Random(0)
        self.average = torch.zeros(1)

    def step(self):
        self.steps += 1
        self.average += self.random.random()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad *= self.average / self.steps**2
        super().step()


class Forgetful(optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        for moments in self.state.values():
            moments["exp_avg"].zero_()


class Drifting(nn.Linear):
    """Saves a number that it makes into a tensor on the spot, and never takes it back."""

    offset = 0.0

    def forward(self, inputs):
        self.offset += 0.125
        return super().forward(inputs) + self.offset

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "offset"] = torch.tensor(self.offset)


class DriftingBack(Drifting):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.offset = state.pop(prefix + "offset").item()
        super()._load_from_state_dict(state, prefix, *rest)


def halved_by_a_hook(*sizes):
    layer = nn.Linear(*sizes)
    layer.register_load_state_dict_post_hook(lambda module, _: module.weight.data.mul_(0.5) is None or None)
    return layer


class Scale:
    """Clears its parameter before it copies into it."""

    def __init__(self):
        self.value = nn.Parameter(torch.ones(4))
        self.calls = 0

    def __call__(self):
        self.calls += 1
        self.value.data += 0.25
        return self.value.detach() / self.calls

    def state_dict(self):
        return {"value": self.value, "calls": self.calls}

    def load_state_dict(self, state):
        self.value.data.zero_().add_(state["value"].data)
        self.calls = state["calls"]


class CarelessScale(Scale):
    def load_state_dict(self, state):
        self.value.data.copy_(state["value"])
