import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.loading import (
    MANY_WORKERS,
    Augmented,
    CountingStream,
    OffsetStream,
    ShuffledStream,
    Stream,
    assert_resumes_anywhere,
    draws,
    indices,
    noisy_collate,
    report_of_resuming,
    seed_all,
    train,
)
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler, get_worker_info

import relight

pytestmark = pytest.mark.filterwarnings(MANY_WORKERS)


def bare(build, epochs=3, before_pass=None):
    """The steps that `train` reports, from the loader by itself."""
    seed_all(1)
    loader, seen = build(), []
    for epoch in range(epochs):
        if before_pass:
            before_pass(loader, epoch)
        seen += [(epoch, position, batch.tolist(), draws()) for position, batch in enumerate(loader, 1)]
        seen.append(("end", epoch + 1, draws()))
    return seen


@settings(max_examples=25)
@given(
    dataset=st.sampled_from([Augmented, Stream, ShuffledStream, OffsetStream, CountingStream]),
    length=st.integers(1, 24),
    batch_size=st.integers(1, 4),
    drop_last=st.booleans(),
    workers=st.integers(0, 3),
    persistent=st.booleans(),
    stops=st.lists(st.integers(0, 16), min_size=1, max_size=3),
)
def test_stream_is_the_bare_loaders_across_resumes(dataset, length, batch_size, drop_last, workers, persistent, stops):
    def build():
        options = {"num_workers": workers, "persistent_workers": persistent and workers > 0, "drop_last": drop_last}
        return DataLoader(dataset(length), batch_size, dataset is Augmented, collate_fn=noisy_collate, **options)

    assert train(lambda: relight.resumable(build()), stops, epochs=2) == bare(build, epochs=2)


class Eager:
    def __iter__(self):
        return iter(torch.randperm(4).tolist())


class Lazy:
    def __iter__(self):
        return (int(torch.randint(9, ())) for _ in range(14))


class Seeded(Augmented):
    def __getitem__(self, index):
        return super().__getitem__(get_worker_info().seed % 1000)


def own(seed=7):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(Augmented(9), 2, shuffle=True),
        lambda: DataLoader(Augmented(9), 2, shuffle=True, generator=own()),
        lambda: DataLoader(Augmented(9), 4, shuffle=True, generator=own(), num_workers=1),
        lambda: DataLoader(Seeded(9), 3, shuffle=True, num_workers=2, persistent_workers=True),
        lambda: DataLoader(Augmented(9), 2, sampler=SubsetRandomSampler(range(7), own())),
        lambda: DataLoader(Augmented(9), None, sampler=Eager()),
        lambda: DataLoader(Augmented(9), None, sampler=Eager(), num_workers=1, persistent_workers=True),
        lambda: DataLoader(Augmented(9), 3, sampler=Lazy(), num_workers=1),
        lambda: DataLoader(torch.utils.data.Subset(Augmented(9), [5, 1, 3]), 2),
        lambda: DataLoader(ShuffledStream(9), 2),
        lambda: DataLoader(OffsetStream(4), None),
    ],
)
def test_loaders_resume_at_every_step(build):
    assert assert_resumes_anywhere(lambda: relight.resumable(build()), epochs=2) == bare(build, epochs=2)


def test_spawned_workers_resume():
    methods = iter(["fork", "spawn"])

    def build(method="fork"):
        return DataLoader(Augmented(9), 2, True, num_workers=1, persistent_workers=True, multiprocessing_context=method)

    assert train(lambda: relight.resumable(build(next(methods))), stops=[8]) == bare(build)


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("kind", [DataLoader, Subclass])
@pytest.mark.parametrize("taken", [0, 1])
def test_persistent_workers_resume_after_an_abandoned_pass(kind, taken):
    def build():
        return relight.resumable(kind(Augmented(20), 2, num_workers=2, persistent_workers=True))

    loader, resumed = build(), build()
    next(iter(loader))
    loader.set_epoch(1)
    batches = loader
    if taken:
        next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    if taken:
        iter(resumed)
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))


def test_persistent_workers_that_cannot_be_reached_are_reported():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def build():
        return relight.resumable(stateful.StatefulDataLoader(Augmented(4), num_workers=1, persistent_workers=True))

    loader = build()
    assert report_of_resuming(loader, build()).exact
    list(loader)
    assert "persistent workers" in report_of_resuming(loader, build()).notes[0]


@pytest.mark.parametrize(
    "tell", [lambda loader: loader.set_epoch(loader.epoch), lambda loader: loader.sampler.set_epoch(loader.epoch)]
)
def test_distributed_sampler_follows_set_epoch(tell):
    def build():
        return DataLoader(Augmented(12), 2, sampler=DistributedSampler(range(12), 2, 1))

    expected = bare(build, before_pass=lambda loader, epoch: loader.sampler.set_epoch(epoch))
    assert assert_resumes_anywhere(lambda: relight.resumable(build()), before_pass=tell) == expected


def test_resume_reads_no_skipped_sample():
    first, second = (relight.resumable(DataLoader(Augmented(9), 2, shuffle=True)) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert indices(second) == indices(batches) == second.dataset.read


def test_any_iterable_is_replayed(caplog):
    class Batches:
        def __iter__(self):
            return (torch.rand(2) + index for index in torch.randperm(4))

    assert assert_resumes_anywhere(lambda: relight.resumable(Batches())) == bare(Batches)
    assert "Replaying 3 batches of Batches" in caplog.text


@pytest.mark.parametrize(
    ("build", "exact"),
    [
        (lambda: DataLoader(ShuffledStream(100)), False),
        (lambda: DataLoader(Augmented(9), 32, sampler=RandomSampler(range(9), True, 3200, own())), True),
    ],
)
def test_long_pass_is_reported_only_if_it_cannot_be_replayed(build, exact):
    loader = relight.resumable(build())
    for _ in zip(range(90), loader, strict=False):
        draws()
    assert report_of_resuming(loader, relight.resumable(build())).exact == exact


def test_other_workers_or_batch_size_are_refused():
    state = relight.resumable(DataLoader(Augmented(9), 2, num_workers=2)).state_dict()
    with pytest.raises(
        relight.StateMismatchError, match="num_workers was 2 and is now 0, batch_size was 2 and is now 3"
    ):
        relight.resumable(DataLoader(Augmented(9), 3)).load_state_dict(state)
    with pytest.raises(relight.StateMismatchError, match=r"resumable.* is now a relight\.DataLoader"):
        relight.DataLoader(Augmented(9), 2).load_state_dict(state)


def test_only_re_iterables_are_wrapped_and_only_once():
    for wrong in (iter([1]), 3):
        with pytest.raises(TypeError, match="many times"):
            relight.resumable(wrong)
    with pytest.raises(ValueError, match="timing"):
        relight.resumable(DataLoader(Augmented(9), num_workers=1, in_order=False))
    loader = relight.resumable([1, 2])
    assert relight.resumable(loader) is loader
