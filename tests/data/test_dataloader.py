import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.loading import (
    MANY_WORKERS,
    Augmented,
    assert_resumes_anywhere,
    draws,
    indices,
    noisy_collate,
    rows,
    sample,
    seed_all,
    train,
)
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, Subset, WeightedRandomSampler

import relight

pytestmark = pytest.mark.filterwarnings(MANY_WORKERS)


def shuffled(length=10, batch_size=3, **options):
    return relight.DataLoader(Augmented(length), batch_size, shuffle=True, collate_fn=noisy_collate, **options)


@settings(max_examples=20)
@given(
    length=st.integers(1, 30),
    batch_size=st.integers(1, 9),
    drop_last=st.booleans(),
    workers=st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=4, max_size=4),
    stops=st.lists(st.integers(0, 20), min_size=1, max_size=3),
)
def test_batches_depend_on_neither_workers_nor_resumes(length, batch_size, drop_last, workers, stops):
    options = ({"num_workers": count, "persistent_workers": keep and count > 0} for count, keep in workers)
    unbroken = train(lambda: shuffled(length, batch_size, drop_last=drop_last), epochs=2)
    assert train(lambda: shuffled(length, batch_size, drop_last=drop_last, **next(options)), stops, 2) == unbroken


def test_spawned_workers_give_the_same_batches():
    options = iter([{}, {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}])
    assert train(lambda: shuffled(**next(options)), stops=[2]) == train(shuffled)


def test_resume_at_any_step_loses_and_repeats_no_end_of_epoch():
    steps = assert_resumes_anywhere(shuffled)
    assert [step[1] for step in steps if step[0] == "end"] == [1, 2, 3]


def test_each_epoch_and_seed_has_its_own_order_and_augmentation():
    loader = shuffled(50)
    generator = torch.Generator().manual_seed(5)
    passes = [list(loader), list(loader), list(shuffled(50, seed=1)), list(shuffled(50, generator=generator))]
    assert all(sorted(indices(batches)) == list(range(50)) for batches in passes)
    assert len({tuple(indices(batches)) for batches in passes}) == 4
    assert len(torch.cat([torch.cat(batches) for batches in passes])[:, 1:].unique()) == 4 * 50 * 3


@pytest.mark.parametrize("workers", [0, 2])
def test_training_streams_are_untouched(workers):
    seed_all(3)
    expected = [draws() for _ in range(4)]
    seed_all(3)
    dataset = Augmented(10)
    loader = relight.DataLoader(dataset, 3, sampler=RandomSampler(dataset), num_workers=workers)
    assert [draws() for _ in loader] == expected


def test_resume_reads_no_skipped_sample():
    first, second = shuffled(), shuffled()
    seen = indices([next(iter(first))])
    second.load_state_dict(first.state_dict())
    rest = indices(second)
    assert second.dataset.read == rest
    assert sorted(seen + rest) == list(range(10))


class Lazy:
    """Draws from all global generators as it goes."""

    def __iter__(self):
        return (int(abs(sum(draws())) * 100) % 10 for _ in range(7))


class ByEpoch:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(10), 10))


class Rotating:
    turns = 0

    def __iter__(self):
        self.turns += 1
        return ((index + self.turns) % 10 for index in range(10))


class RotatingWithState(Rotating):
    def state_dict(self):
        return {"turns": self.turns}

    def load_state_dict(self, state):
        self.turns = state["turns"]


class Buckets:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        return iter(np.split(self.generator.permutation(10), [1, 5, 7]))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 3, "sampler": Lazy()},
        lambda: {"batch_size": 3, "sampler": ByEpoch()},
        lambda: {"batch_size": 3, "sampler": RotatingWithState()},
        lambda: {"batch_size": 3, "sampler": WeightedRandomSampler([1] * 10, 8, generator=torch.Generator())},
        lambda: {"batch_size": None, "sampler": RandomSampler(range(6))},
        lambda: {"batch_sampler": BatchSampler(ByEpoch(), 4, drop_last=False)},
        lambda: {"batch_sampler": Buckets()},
    ],
)
def test_custom_samplers_resume_with_or_without_workers(options):
    unbroken = assert_resumes_anywhere(lambda: relight.DataLoader(Augmented(10), **options()))
    orders = [[np.array(step[2])[..., 0].tolist() for step in unbroken if step[0] == epoch] for epoch in range(2)]
    assert orders[0] != orders[1]
    assert train(lambda: relight.DataLoader(Augmented(10), num_workers=1, **options()), [6], 2) == [
        step for step in unbroken if step[0] != 2 and step[:2] != ("end", 3)
    ]


def test_endless_sampler_resumes():
    class Endless:
        def __iter__(self):
            while True:
                yield random.randrange(10)

    first, second = (relight.DataLoader(Augmented(10), 2, sampler=Endless()) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert torch.equal(next(iter(second)), next(batches))


@pytest.mark.parametrize(
    "make", [relight.DataLoader, lambda *a, **k: relight.resumable(torch.utils.data.DataLoader(*a, **k))]
)
def test_sampler_with_hidden_state_is_reported(make):
    with pytest.warns(relight.CheckpointWarning, match="another order"):
        train(lambda: make(Augmented(10), 3, sampler=Rotating()), stops=[7])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"sampler": DistributedSampler(range(4), 2, 0)}, ValueError, "DistributedSampler"),
        ({"batch_sampler": BatchSampler(DistributedSampler(range(4), 2, 0), 2, False)}, ValueError, "by itself"),
        ({"sampler": type("Sharded", (list,), {"num_replicas": 2})()}, ValueError, "by itself"),
        ({"batch_size": 1, "global_batch_size": 2}, ValueError, "only one"),
        ({"global_batch_size": 0}, ValueError, "positive"),
        ({"batch_size": 0}, ValueError, "positive"),
        ({"shuffle": True, "sampler": [0]}, ValueError, "mutually exclusive"),
        ({"num_workers": 1, "in_order": False}, ValueError, "timing"),
        ({"seed": 0.5}, TypeError, "integer"),
        ({"group": "dp"}, TypeError, "process group"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        relight.DataLoader(Augmented(4), **options)


class Batched(Augmented):
    def __init__(self, length, fetch):
        super().__init__(length)
        self.fetch = fetch

    def __getitems__(self, keys):
        self.read.append(keys)
        return [self.fetch(key) for key in keys]


def test_dataset_that_reads_whole_batches_gets_one_call_for_each():
    dataset = Batched(5, int)
    assert rows(relight.DataLoader(Subset(dataset, [4, 3, 2]), 2)) == dataset.read == [[4, 3], [2]]


@pytest.mark.parametrize("dataset", [Batched(8, sample), Subset(Augmented(8), range(8))])
def test_batched_reads_are_still_seeded_for_each_sample(dataset):
    expected = torch.cat(list(relight.DataLoader(Augmented(8), 2)))
    assert torch.equal(torch.cat(list(relight.DataLoader(dataset, 3))), expected)


def test_persistent_workers_are_told_the_epoch():
    class Curriculum(Augmented):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch

    loader = relight.DataLoader(Curriculum(2), num_workers=2, persistent_workers=True)
    assert rows(loader) + rows(loader) == [[0], [0], [1], [1]]


def test_state_of_another_setup_is_refused_with_the_difference():
    state = shuffled(10).state_dict()
    with pytest.raises(relight.StateMismatchError, match="length was 10 and is now 11"):
        shuffled(11).load_state_dict(state)
    with pytest.raises(relight.StateMismatchError, match="shuffled and is now sequential"):
        relight.DataLoader(Augmented(10), 3).load_state_dict(state)
    with pytest.raises(relight.StateMismatchError, match="another tool"):
        shuffled().load_state_dict({"_num_yielded": 3})


def test_stored_seed_wins():
    resumed = shuffled(seed=2)
    resumed.load_state_dict(shuffled(seed=1).state_dict())
    assert rows(resumed) == rows(shuffled(seed=1))
