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
    callbacks=(),
    *,
    model=Model,
    train=shuffled,
    val=None,
    data=None,
    ckpt_path=None,
    attach=None,
    package=pl,
    seeded=0,
    **options,
):
    """Returns the trainer. With `attach=False` it is Lightning's alone."""
    seed(seeded + (torch.distributed.get_rank() if torch.distributed.is_initialized() else 0))
    if callable(options.get("strategy")):
        options["strategy"] = options["strategy"]()
    has_saver = any(isinstance(callback, package.callbacks.Checkpoint) for callback in callbacks)
    options = QUIET | {"max_epochs": 3, "enable_checkpointing": has_saver, "devices": 1} | options
    trainer = package.Trainer(callbacks=list(callbacks), **options)
    if attach is not False:
        relight.lightning.attach(trainer, **attach or {})
    trainer.fit(model(), train and train(), val and val(), datamodule=data and data(), ckpt_path=ckpt_path)
    return trainer


def weights(trainer):
    state = trainer.strategy.model.state_dict()
    return {name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in state.items()}


def are_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def keep_all(folder, **options):
    return pl.callbacks.ModelCheckpoint(folder, **{"save_top_k": -1} | options)


def inexact_resumes(folder, savers, others=list, every=1, **options):
    """Fits without relight, then with it, and then from each checkpoint. Returns those that end otherwise."""
    expected = weights(fit(others(), **options | {"attach": False}))
    assert are_equal(weights(fit([*others(), *savers(folder)], **options)), expected), "attach changed the weights"
    paths = sorted(folder.glob("*.ckpt"))[::every]
    assert len(paths) > 1
    wrong = []
    for path in paths:
        resumed = fit([*others(), *savers(folder / path.stem)], ckpt_path=path, seeded=7, **options)
        if not are_equal(weights(resumed), expected):
            wrong.append(path.name)
    return wrong


def validation(**options):
    """The options of a fit that validates, and whose weights depend on the result."""
    return {"val": lambda: DataLoader(Samples(6), 2, **options), "model": lambda: Model("val")}


class SavesEverywhere(pl.Callback):
    """Saves in every hook from which a resume is exact, once it has a folder."""

    def __init__(self, folder=None):
        self.folder = folder

    def save(self, trainer, hook):
        if self.folder and not trainer.sanity_checking:
            batches = trainer.fit_loop.epoch_loop.batch_progress.total.ready
            trainer.save_checkpoint(self.folder / f"{batches:02}-{trainer.current_epoch}-{hook}.ckpt")


_HOOKS = "train_start train_epoch_start train_batch_end validation_start validation_end train_epoch_end train_end"
for _hook in _HOOKS.split():
    setattr(SavesEverywhere, f"on_{_hook}", lambda self, trainer, *_, hook=_hook: self.save(trainer, hook))


def everywhere(top):
    """A `savers` for `inexact_resumes`."""
    return lambda folder: [SavesEverywhere(folder if folder == top else None)]


class Sharded(Model):
    def configure_model(self):
        if hasattr(self.trainer.strategy, "_device_mesh"):
            from torch.distributed.fsdp import fully_shard

            self.net[1] = nn.LayerNorm(8)
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def sharded_strategy(kind, whole):
    """`whole` is the setting under which Lightning itself would write one file."""
    if kind == "model parallel":
        world = torch.distributed.get_world_size()
        return pl.strategies.ModelParallelStrategy(world, 1, save_distributed_checkpoint=not whole)

    class OnAnyDevice(pl.strategies.FSDPStrategy):
        """Lightning refuses its own class on a CPU, where torch's FSDP has to be given the device."""

        def _setup_model(self, model):
            options = {"device_id": self.root_device, "use_orig_params": True}
            return torch.distributed.fsdp.FullyShardedDataParallel(model, **options)

    return OnAnyDevice(state_dict_type="full" if whole else "sharded")
