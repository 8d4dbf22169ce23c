"""The examples in the manual and in docstrings, and the names that they may use without defining them."""

import re

import torch

import relight


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def what_examples_assume():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)

    def train_on(batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "dataset": list(torch.randn(40, 4))}
    return {"relight": relight, "torch": torch, "train_on": train_on, **objects}
