"""Datasets that show every random draw, and a training loop that can be stopped at any step and resumed."""

import copy
import random
import tempfile

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import relight

# Torch's warning about more workers than cores says nothing about these tests.
MANY_WORKERS = "ignore:This DataLoader will create"


def draws():
    return [torch.rand(()).item(), random.gauss(0, 1), np.random.randn()]


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def sample(index):
    return torch.tensor([index, *draws()], dtype=torch.float64)


def noisy_collate(samples):
    return torch.stack(samples) + torch.tensor([0, *draws()])


def indices(batches):
    return [int(row[0]) for batch in batches for row in batch]


def rows(batches):
    return [batch.tolist() for batch in batches]


class Augmented:
    def __init__(self, length):
        self.length = length
        self.read = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return sample(index)


class Stream(IterableDataset):
    """Workers get parts of very different lengths, so some end long before others."""

    def __init__(self, length):
        self.length = length
        self.read = []

    def part(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return [index for index in range(self.length) if index * index % 7 % workers == worker]

    def __iter__(self):
        for index in self.part():
            self.read.append(index)
            yield sample(index)


class ShuffledStream(Stream):
    """Its order depends on every draw so far, as that of a shuffle buffer does."""

    def __iter__(self):
        left = self.part()
        while left:
            yield sample(left.pop(int(torch.randint(len(left), ()))))


class OffsetStream(Stream):
    """A loaded offset applies to the next pass, and the state stays at the end when a pass is over."""

    start = offset = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for offset, index in enumerate(self.part()[start:], start + 1):
            self.offset = offset
            self.read.append(index)
            yield sample(index)

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.start = self.offset = state["offset"]


class CountingStream(Stream):
    """Rewinds itself at its end, and shifts its values by the passes that this copy of it has made."""

    def __init__(self, length):
        super().__init__(length)
        self.place = {"offset": 0, "passes": 0}

    def __iter__(self):
        for index in self.part()[self.place["offset"] :]:
            self.place["offset"] += 1
            yield sample(index + 1000 * self.place["passes"])
        self.place = {"offset": 0, "passes": self.place["passes"] + 1}

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = state


def steps(loader, epochs, before_pass=None):
    """What a training loop sees: each batch with the loop's own draws, and the end of each epoch."""
    while loader.epoch < epochs:
        if before_pass:
            before_pass(loader)
        for batch in loader:
            yield loader.epoch, loader.position, batch.tolist(), draws()
        yield "end", loader.epoch, draws()


def train(build, stops=(), epochs=3, before_pass=None):
    """All the steps of a run that starts again, with a new loader, after each number of steps in `stops`."""
    seed_all(1)
    loader, seen = build(), []
    loader.state_dict()
    for stop in sorted(stops):
        run = steps(loader, epochs, before_pass)
        while len(seen) < stop and (step := next(run, None)):
            seen.append(step)
        state, generators = loader.state_dict(), (torch.get_rng_state(), random.getstate(), np.random.get_state())
        # A background save writes the state while training goes on.
        frozen = copy.deepcopy(state)
        next(run, None)
        assert state == frozen
        run.close()
        seed_all(99)
        loader = build()
        loader.state_dict()
        loader.load_state_dict(state)
        torch.set_rng_state(generators[0])
        random.setstate(generators[1])
        np.random.set_state(generators[2])
    return seen + list(steps(loader, epochs, before_pass))


def report_of_resuming(loader, into):
    """Saves `loader` where it stands, and returns what restoring that into another loader reports."""
    with tempfile.TemporaryDirectory() as folder:
        relight.save({"loader": loader}, folder)
        return relight.restore({"loader": into}, folder, rng=True)


def assert_resumes_anywhere(build, epochs=3, before_pass=None):
    """Stops after every single step, and then only now and then, since a resume can also hide a fault."""
    unbroken = train(build, (), epochs, before_pass)
    for stride in (1, 3):
        assert train(build, range(0, len(unbroken), stride), epochs, before_pass) == unbroken
    return unbroken
