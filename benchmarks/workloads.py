"""The models that are saved, and the checks on what comes back."""

import os
import shutil
from pathlib import Path

import torch
from torch import nn


class GPT2(nn.Module):
    """The shapes of GPT-2: 124M parameters at 12 layers, and 1.5 GB with AdamW's state."""

    def __init__(self, layers=12, width=768):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50257, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True, norm_first=True)
                for _ in range(layers)
            )
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        hidden = self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        return self.norm(hidden) @ self.tokens.weight.T


def many():
    """With AdamW's state, 6,000 tensors of 1 KiB or less."""
    return nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(1500)))


def mini():
    """GPT-2 at half its depth and half its width: 0.36 GB with AdamW's state."""
    return GPT2(layers=6, width=384)


def build(workload, scale=1, trained=True, device="cpu"):
    """A model and its optimizer. `scale` is the number of copies of the workload in that model."""
    make = {"gpt2": GPT2, "mini": mini, "many": many}[workload]
    with torch.device("meta"):
        model = make() if scale == 1 else nn.ModuleList(make() for _ in range(scale))
    model.to_empty(device=device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        if trained:
            parameter.data.uniform_(-0.03, 0.03)
            moments = {"exp_avg": parameter.data * 1e-3, "exp_avg_sq": parameter.data.square()}
            optimizer.state[parameter] = {"step": torch.tensor(1.0, device=device), **moments}
        else:
            parameter.data.zero_()
    return model, optimizer


def tensors_of(model, optimizer):
    states = (sorted(optimizer.state[parameter].items()) for parameter in model.parameters())
    return [parameter.detach() for parameter in model.parameters()] + [value for state in states for _, value in state]


def settle(device):
    """Waits for the work that training has queued on an accelerator, but not for a copy on a stream of its own."""
    if torch.device(device).type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()


def check_equal(restored, expected):
    if len(restored) != len(expected) or not all(map(_is_equal, restored, expected)):
        raise AssertionError("what was restored isn't what was saved")


def _is_equal(restored, expected):
    return torch.equal(restored.to(expected.device), expected)  # Some peers leave a `step` on the host.


def sync(path, evict=False):
    """Makes a file, or every file in a folder, durable; and drops it from the page cache if asked."""
    for file in (Path(path), *Path(path).rglob("*")):
        if file.is_file():
            with open(file, "rb") as opened:
                os.fsync(opened.fileno())
                if evict:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(path):
    """Deletes a file or a folder, and waits for the disk, so that the next measurement doesn't pay for it."""
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    os.sync()
