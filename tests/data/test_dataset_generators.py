"""`resumable` with datasets, transforms and collators that keep generators of their own."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

import relight


class Jitter:
    def __init__(self):
        self.random = random.Random(1)

    def __call__(self, value):
        return value + self.random.random()


class Noisy(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.transform = Jitter()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(index + self.rng.random())


class Collator:
    def __init__(self, is_lazy=False):
        self.generator = None if is_lazy else torch.Generator().manual_seed(2)

    def collate(self, samples):
        self.generator = self.generator or torch.Generator().manual_seed(2)
        return torch.tensor(samples) + torch.rand((), generator=self.generator)


class Unknown(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def new_loader(is_lazy=False, cls=DataLoader, **options):
    dataset = ConcatDataset([Subset(Noisy(), [0, 2]), Noisy()])
    return relight.resumable(cls(dataset, collate_fn=Collator(is_lazy).collate, **options))


@pytest.mark.parametrize("options", [{}, {"cls": Unknown}, {"num_workers": 1, "persistent_workers": True}])
def test_they_go_on_where_they_were(tmp_path, options):
    loader = new_loader(**options)
    list(loader)
    batches = iter(loader)
    next(batches)
    relight.save({"loader": loader}, tmp_path / "saved")
    expected = [*batches, *loader]

    resumed = new_loader(**options)
    assert relight.restore({"loader": resumed}, tmp_path / "saved", rng=True).exact
    assert torch.equal(torch.cat([*resumed, *resumed]), torch.cat(expected))


@pytest.mark.parametrize("workers", [0, 1])
def test_one_that_is_made_at_its_first_use_is_reported(tmp_path, workers):
    loader = new_loader(is_lazy=True, num_workers=workers)
    batches = iter(loader)
    next(batches)
    relight.save({"loader": loader}, tmp_path / "saved")
    report = relight.restore({"loader": new_loader(is_lazy=True, num_workers=workers)}, tmp_path / "saved", rng=True)
    assert not report.exact
    assert "collate_fn.__self__.generator" in str(report.notes)
