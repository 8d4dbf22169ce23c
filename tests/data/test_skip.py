"""`loader.skip`, for every kind of loader."""

import itertools

import pytest
import torch
from support.loading import Augmented, CountingStream, ShuffledStream, indices, rows, seed_all
from torch.utils.data import DataLoader, DistributedSampler

import relight


class Subclass(DataLoader):
    def __iter__(self):
        return super().__iter__()


class EpochStream(torch.utils.data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + 9))


def prepared():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    accelerator.prepare(DataLoader(Augmented(9), 3, shuffle=True))
    return relight.accelerate.state(accelerator)["loader"]


# Each has three batches in an epoch.
BUILDS = {
    "ours": lambda: relight.DataLoader(Augmented(8), 3, shuffle=True),
    "ours, sampler": lambda: relight.DataLoader(Augmented(9), 3, sampler=torch.utils.data.RandomSampler(range(9))),
    "ours, stream": lambda: relight.DataLoader(ShuffledStream(9), 3),
    "ours, stream with state": lambda: relight.DataLoader(CountingStream(9), 3),
    "rebuilt": lambda: relight.resumable(DataLoader(Augmented(9), 3, True)),
    "rebuilt, workers": lambda: relight.resumable(
        DataLoader(Augmented(9), 3, True, num_workers=1, persistent_workers=True)
    ),
    "rebuilt, epochs": lambda: relight.resumable(
        DataLoader(Augmented(18), 3, sampler=DistributedSampler(range(18), 2, 0))
    ),
    "replayed": lambda: relight.resumable(Subclass(Augmented(9), 3, True)),
    "replayed, epochs": lambda: relight.resumable(DataLoader(EpochStream(), 3)),
    "prepared": prepared,
}


def endless(loader):
    while True:
        loader.set_epoch(loader.epoch)
        for batch in loader:
            yield loader.epoch, loader.position, batch.tolist()


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.mark.parametrize("kind", BUILDS)
def test_batches_after_a_skip_are_what_they_would_have_been_also_after_a_resume(kind, tmp_path):
    seed_all(1)
    unbroken = take(endless(BUILDS[kind]()), 12)
    for taken, skipped in [(0, 2), (0, 3), (1, 1), (2, 2), (1, 7)]:
        seed_all(1)
        loader = BUILDS[kind]()
        batches = endless(loader)
        take(batches, taken)
        loader.skip(skipped)
        folder = tmp_path / f"{taken}-{skipped}"
        relight.save({"loader": loader}, folder)
        expected = unbroken[taken + skipped :][:4]
        assert take(batches, 4) == expected
        resumed = BUILDS[kind]()
        restored = relight.restore({"loader": resumed}, folder, rng=True)
        assert (restored.exact, restored.notes) == (True, [])
        assert take(endless(resumed), 4) == expected


def test_map_style_dataset_is_not_read_and_a_stream_only_once():
    loader = relight.DataLoader(Augmented(10), 2)
    loader.skip(13)
    assert (loader.epoch, loader.position, loader.dataset.read) == (2, 3, [])
    stream = relight.DataLoader(CountingStream(6), 2)
    stream.skip(1)
    stream.skip(1)
    assert indices(stream) == [4, 5]


@pytest.mark.parametrize("persistent", [False, True])
def test_skip_inside_a_loop_drops_what_the_workers_had_read_ahead(persistent):
    loader = relight.DataLoader(Augmented(12), 2, num_workers=2, persistent_workers=persistent)
    batches = iter(loader)
    next(batches)
    loader.skip(2)
    assert rows(batches) == rows(relight.DataLoader(Augmented(12), 2))[3:]


def test_skip_refuses_to_go_back_or_to_search_an_empty_loader():
    with pytest.raises(ValueError, match="can't go back"):
        relight.DataLoader(range(4)).skip(-1)
    with pytest.raises(ValueError, match="no batch"):
        relight.DataLoader([]).skip(1)


def test_ranks_stay_in_step_although_one_has_no_sample_in_a_skipped_batch(ranks):
    def work():
        results = []
        for pad in (True, False):
            skipping, plain = (relight.DataLoader(Augmented(9), 2, shuffle=True, pad=pad) for _ in range(2))
            skipping.skip(4)
            plain.set_epoch(1)
            results.append(rows(skipping) == rows(plain)[1:])
        return results

    assert ranks.run(2, work) == [[True, True]] * 2


def test_restart_after_going_back_and_skipping_does_not_meet_the_bad_batches(tmp_path):
    def build():
        loader = relight.DataLoader(range(40), 2)
        return loader, relight.Checkpointer(tmp_path, {"loader": loader}, every=5)

    loader, checkpointer = build()
    with checkpointer:
        for step, _ in enumerate(itertools.islice(loader, 12), 1):
            checkpointer.maybe_save(step)
    loader, checkpointer = build()
    with checkpointer:
        step = checkpointer.resume(step=5).step
        loader.skip(3)
        checkpointer.save(step)
    loader, checkpointer = build()
    with checkpointer:
        assert checkpointer.resume().step == 5
    assert next(iter(loader)).tolist() == [16, 17]


@pytest.mark.parametrize(("count", "expected"), [(1, [0, 2, 3, 0, 1, 2, 3]), (4, [0, 1, 2, 3])])
def test_prepared_loader_skips_in_a_loop_that_began_before_relight_saw_it(count, expected):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    loader, seen = accelerator.prepare(DataLoader(range(4))), []
    for _ in range(2):
        for batch in loader:
            seen.append(batch.item())
            if len(seen) == 1:
                relight.accelerate.state(accelerator)["loader"].skip(count)
    assert seen == expected


def test_wrapped_loaders_and_streams_skip_on_ranks(ranks):
    def work():
        def wrapped():
            return relight.resumable(DataLoader(range(18), 3, sampler=DistributedSampler(range(18))))

        results = []
        for build in (wrapped, BUILDS["ours, stream"]):
            loader = build()
            loader.skip(4)
            results.append(take(endless(loader), 3) == take(endless(build()), 7)[4:])
        return results

    assert ranks.run(2, work) == [[True, True]] * 2


class Buckets:
    """A batch sampler whose epochs differ in length."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2 + self.epoch

    def __iter__(self):
        return iter([[index] for index in range(len(self))])


def test_skip_counts_each_epoch_at_the_length_that_set_epoch_gives_it():
    skipping, plain = (relight.resumable(DataLoader(range(9), batch_sampler=Buckets())) for _ in range(2))
    skipping.skip(6)
    assert take(endless(skipping), 2) == take(endless(plain), 8)[6:]


class CountingStreamWithEpoch(CountingStream):
    def set_epoch(self, epoch):
        pass


@pytest.mark.parametrize("stream", [CountingStream, CountingStreamWithEpoch])
def test_skip_goes_on_through_a_pass_that_a_break_has_left_empty(stream):
    loader = relight.resumable(DataLoader(stream(4), 2))
    take(loader, 2)
    loader.skip(1)
    assert indices(itertools.chain(loader, loader))[:2] == [1002, 1003]


def test_skip_after_a_break_resumes_with_the_draws_of_persistent_workers():
    def build():
        sampler = DistributedSampler(range(12), 1, 0)
        return relight.resumable(DataLoader(Augmented(12), 2, sampler=sampler, num_workers=1, persistent_workers=True))

    loader, resumed = build(), build()
    take(loader, 1)
    loader.skip(1)
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == rows(loader)
