import functools

import pytest
import torch
from support.loading import (
    Augmented,
    CountingStream,
    OffsetStream,
    ShuffledStream,
    Stream,
    assert_resumes_anywhere,
    indices,
    noisy_collate,
    report_of_resuming,
    rows,
    train,
)

import relight


@pytest.mark.parametrize("dataset", [ShuffledStream, OffsetStream, CountingStream])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 3, "num_workers": 2, "persistent_workers": True},
    ],
)
def test_iterable_dataset_resumes_at_every_step(dataset, options):
    assert_resumes_anywhere(lambda: relight.DataLoader(dataset(9), collate_fn=noisy_collate, **options), epochs=2)


def test_persistent_workers_change_nothing_and_leave_the_training_streams_alone():
    def run(dataset, **options):
        return train(lambda: relight.DataLoader(dataset(9), 3, **options), stops=[2], epochs=2)

    assert run(Stream) == run(Stream, num_workers=1) == run(OffsetStream, num_workers=1, persistent_workers=True)
    assert [step[-1] for step in run(Stream)] == [step[-1] for step in run(Augmented)]


@pytest.mark.parametrize(("dataset", "read", "logged"), [(OffsetStream, range(3, 9), False), (Stream, range(9), True)])
def test_only_a_dataset_without_state_is_replayed_and_that_is_logged(dataset, read, logged, caplog):
    first, second = relight.DataLoader(dataset(9), 3), relight.DataLoader(dataset(9), 3)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert indices(second) == list(range(3, 9))
    assert second.dataset.read == list(read)
    assert ("Replaying 1 batches of Stream" in caplog.text) == logged


def test_other_number_of_workers_is_refused():
    state = relight.DataLoader(Stream(9), num_workers=2).state_dict()
    with pytest.raises(relight.StateMismatchError, match="num_workers was 2 and is now 1"):
        relight.DataLoader(Stream(9), num_workers=1).load_state_dict(state)


def test_pass_shorter_than_a_batch_still_carries_its_state_over():
    assert_resumes_anywhere(lambda: relight.DataLoader(CountingStream(2), 3))


def test_state_that_an_abandoned_pass_left_unclear_is_reported():
    def build():
        return relight.DataLoader(CountingStream(30), 2, num_workers=2, persistent_workers=True)

    loader = build()
    next(iter(loader))
    exact = [report_of_resuming(loader, build()).exact for _ in zip(range(3), loader, strict=False)]
    assert exact == [False, True, True]


def refuse_batch_from(first, samples):
    if samples[0][0] == first:
        raise KeyError("bad batch")
    return torch.stack(samples)


def test_replay_passes_a_bad_batch_that_the_loop_had_passed():
    collate = functools.partial(refuse_batch_from, 2)
    loader, resumed = (relight.DataLoader(Stream(10), 2, collate_fn=collate) for _ in range(2))
    batches = iter(loader)
    next(batches)
    with pytest.raises(KeyError):
        next(batches)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(batches)


@pytest.mark.parametrize("dataset", [Stream(20), Augmented(20)], ids=["stream", "map-style"])
def test_worker_whose_last_batch_failed_is_reported_until_it_gives_another(dataset):
    def build():
        collate = functools.partial(refuse_batch_from, 0)
        return relight.resumable(torch.utils.data.DataLoader(dataset, 2, num_workers=2, collate_fn=collate))

    loader = build()
    batches = iter(loader)
    with pytest.raises(KeyError):
        next(batches)
    exact = [report_of_resuming(loader, build()).exact for _ in zip(range(2), batches, strict=False)]
    assert exact == [False, True]
