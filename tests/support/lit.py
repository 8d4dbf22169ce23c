"""A Lightning fit in which nearly everything can go wrong in a resume. Victims and ranks can import it from here."""

import importlib
import random

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import relight

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
pl = importlib.import_module("lightning.pytorch")


def sample(index):
    """Augments with each of the global generators."""
    return torch.full((3,), index / 10) + 0.3 * (torch.randn(3) + random.random() + np.random.rand())


class Samples(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(index)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        order = torch.randperm(10).tolist()
        return map(sample, order[worker.id :: worker.num_workers] if worker else order)


def shuffled(count=10, **options):
    return DataLoader(Samples(count), batch_size=2, shuffle=True, **options)


class Steps:
    """Has dropout and batch norm, and schedulers that go by the step, the epoch, and what has been logged."""

    def __init__(self, monitor="train"):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.mean = torchmetrics.MeanMetric()
        self.monitor = monitor

    def loss(self, batch):
        if isinstance(batch, list):
            batch = torch.cat([part for part in batch if part is not None])
        return (self.net(batch.repeat(2, 1) + torch.randn(2 * len(batch), 3, device=batch.device)) - 1).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.mean.update(loss)
        self.log("train", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=2)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.98), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {"scheduler": Follows(optimizer), "monitor": self.monitor, "strict": False},
            {"scheduler": Follows(optimizer), "monitor": "mean"},
        ]


class Follows(torch.optim.lr_scheduler.ReduceLROnPlateau):
    """Any change in what it monitors changes the weights."""

    def step(self, metrics):
        self.optimizer.param_groups[0]["lr"] *= 0.9 + 0.1 / (1 + float(metrics))


class Model(Steps, pl.LightningModule):
    pass


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def fit(
    callbacks=(), *, model=Model, train=shuffled, val=None, ckpt_path=None, attach=None, package=pl, seeded=0, **options
):
    """Returns the trainer. With `attach=False` it is Lightning's alone."""
    seed(seeded + (torch.distributed.get_rank() if torch.distributed.is_initialized() else 0))
    has_saver = any(isinstance(callback, package.callbacks.ModelCheckpoint) for callback in callbacks)
    options = QUIET | {"max_epochs": 3, "enable_checkpointing": has_saver, "devices": 1} | options
    trainer = package.Trainer(callbacks=list(callbacks), **options)
    if attach is not False:
        relight.lightning.attach(trainer, **attach or {})
    trainer.fit(model(), train(), val and val(), ckpt_path=ckpt_path)
    return trainer


def weights(trainer):
    state = trainer.lightning_module.state_dict()
    return {name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in state.items()}


def are_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def keep_all(folder, **options):
    return pl.callbacks.ModelCheckpoint(folder, **{"save_top_k": -1} | options)


def inexact_resumes(folder, savers, others=list, every=1, **options):
    """Fits without relight, then with it, and then from each checkpoint. Returns those that end otherwise."""
    expected = weights(fit(others(), attach=False, **options))
    assert are_equal(weights(fit([*others(), *savers(folder)], **options)), expected), "attach changed the weights"
    paths = sorted(folder.glob("*.ckpt"))[::every]
    assert len(paths) > 1
    wrong = []
    for path in paths:
        resumed = fit([*others(), *savers(folder / path.stem)], ckpt_path=path, seeded=7, **options)
        if not are_equal(weights(resumed), expected):
            wrong.append(path.name)
    return wrong
