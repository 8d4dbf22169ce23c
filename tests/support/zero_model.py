"""The small run that DeepSpeed's checkpoints in the tests come from. DeepSpeed's own environment imports this too."""

import torch
from torch import nn

SAVED_AT = 3


class Network(nn.Module):
    """It has tied and frozen weights, a buffer, equal shapes, and sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 5)
        self.mix = nn.Conv1d(5, 5, 3, padding=1)
        self.fixed = nn.Linear(5, 5).requires_grad_(False)
        self.first = nn.Linear(5, 5)
        self.second = nn.Linear(5, 5)
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.output = nn.Linear(5, 11, bias=False)
        self.output.weight = self.tokens.weight
        self.register_buffer("shift", torch.rand(5))

    def forward(self, step):
        """Returns the loss of that step's batch, which is the same on every rank."""
        text = torch.randint(11, (2, 7), generator=torch.Generator().manual_seed(step))
        hidden = self.mix(self.tokens(text[:, :-1]).mT).mT
        hidden = self.second(self.first(self.fixed(hidden)).tanh()) * self.gain + self.shift.to(hidden.dtype)
        return nn.functional.cross_entropy(self.output(hidden).float().mT, text[:, 1:])


def run_of(model):
    """Returns the state of a run. The second group's parameters are in the reverse of the model's order."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    vectors = [parameter for parameter in reversed(trained) if parameter.ndim == 1]
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=0.03)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}


def new_run(seed):
    torch.manual_seed(seed)
    return run_of(Network())


def values_of(run):
    """Returns the whole weights and moments of a run, under the keys that `expected.pt` has."""
    values = {f"model/{name}": value for name, value in run["model"].state_dict().items()}
    for name, parameter in run["model"].named_parameters():
        for key, value in run["optimizer"].state.get(parameter, {}).items():
            if key != "step":
                values[f"{key}/{name}"] = value
    return {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in values.items()}
