"""The rules for epochs and positions, which hold for every kind of loader."""

import copy
import multiprocessing

import pytest
import torch
from support.loading import Augmented, OffsetStream, Stream, indices

import relight

WHOLE = list(range(10))


class Subclass(torch.utils.data.DataLoader):
    def __iter__(self):
        return super().__iter__()


class Damaged(Augmented):
    def __getitem__(self, index):
        return super().__getitem__(index + 0 // (index - 2))


def shorten(worker):
    torch.utils.data.get_worker_info().dataset.length = 3


KINDS = {
    "ours": relight.DataLoader,
    "rebuilt": lambda *args, **options: relight.resumable(torch.utils.data.DataLoader(*args, **options)),
    "replayed": lambda *args, **options: relight.resumable(Subclass(*args, **options)),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


@pytest.mark.parametrize("dataset", [Augmented, Stream, OffsetStream])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_later_passes_are_whole_after_a_peek_a_break_and_a_resume(make, dataset, options):
    loader = make(dataset(10), 2, **options)
    next(iter(loader))
    assert (loader.epoch, loader.position) == (0, 1)
    seen = []
    for batch in loader:
        seen.append(batch)
        if len(seen) == 3:
            break
    assert (loader.epoch, loader.position) == (1, 3)
    resumed = make(dataset(10), 2, **options)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(indices([*seen, *resumed])) == WHOLE
    assert sorted(indices(resumed)) == sorted(indices(loader)) == WHOLE
    assert (resumed.epoch, resumed.position) == (loader.epoch, loader.position) == (3, 0)


def test_zip_leaves_later_passes_whole(make):
    short, long = make(Augmented(4), 2), make(Augmented(10), 2)
    for _ in range(2):
        assert [indices(pair) for pair in zip(long, short, strict=False)] == [[0, 1, 0, 1], [2, 3, 2, 3]]
    assert indices(long) == WHOLE


@pytest.mark.parametrize("lengths", [(4, 4), (4, 10), (10, 4)])
def test_zip_resumed_on_its_last_batch_goes_on_with_whole_passes(make, lengths):
    loaders, resumed = ([make(Augmented(length), 2) for length in lengths] for _ in range(2))
    pairs = zip(*loaders, strict=False)
    next(pairs), next(pairs)
    for old, new in zip(loaders, resumed, strict=True):
        new.load_state_dict(old.state_dict())
    assert list(pairs) == list(zip(*resumed, strict=False)) == []
    assert [indices(pair) for pair in zip(*resumed, strict=False)] == [[0, 1, 0, 1], [2, 3, 2, 3]]
    list(zip(*loaders, strict=False))
    assert [loader.epoch for loader in resumed] == [loader.epoch for loader in loaders]


def test_unused_iterator_costs_no_epoch_and_no_restored_place(make):
    loader, resumed = make(Augmented(10), 2), make(Augmented(10), 2)
    iter(loader)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)
    assert (resumed.epoch, indices(resumed)) == (0, WHOLE[2:])


def test_set_epoch_keeps_the_place_only_in_the_current_epoch(make):
    loader = make(Augmented(10), 2)
    next(iter(loader))
    state = loader.state_dict()
    for epoch, expected in [(0, WHOLE[2:]), (4, WHOLE)]:
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert indices(loader) == expected
        assert loader.epoch == epoch + 1
    with pytest.raises(ValueError, match="negative"):
        loader.set_epoch(-1)


def test_running_iterator_follows_a_roll_back(make):
    loader = make(Augmented(10), 2, num_workers=1)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    expected = next(batches)
    loader.load_state_dict(state)
    assert torch.equal(next(batches), expected)


def test_abandoned_iterator_raises_and_finished_one_stays_finished(make):
    loader = make(Augmented(10), 2)
    old, new = iter(loader), iter(loader)
    with pytest.raises(RuntimeError, match="abandoned"):
        next(old)
    assert (len(list(new)), list(new), loader.epoch) == (len(loader), [], 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_loop_can_go_on_after_a_bad_sample_and_still_resume(make, workers):
    loader, resumed = (make(Damaged(10), 2, num_workers=workers) for _ in range(2))
    batches = iter(loader)
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert indices(batches) == indices(resumed) == WHOLE[6:]


def test_leaving_a_loop_stops_the_workers(make):
    before = set(multiprocessing.active_children())
    loader = make(Augmented(10), 2, num_workers=2)
    for _ in loader:
        assert len(set(multiprocessing.active_children()) - before) == 2
        break
    assert set(multiprocessing.active_children()) <= before


def test_worker_init_fn_sees_the_users_dataset(make):
    assert indices(make(Stream(10), 2, num_workers=1, worker_init_fn=shorten)) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_pin_memory_and_the_usual_attributes_work(make):
    dataset = Augmented(10)
    loader = make(dataset, 4, pin_memory=True)
    assert (loader.dataset, loader.batch_size, loader.num_workers, len(loader)) == (dataset, 4, 0, 3)
    assert all(batch.is_pinned() == torch.cuda.is_available() for batch in loader)


def test_copy_of_a_loader_has_its_own_place(make):
    loader = make(Augmented(10), 2)
    batches = iter(loader)
    next(batches)
    assert indices(copy.deepcopy(loader)) == WHOLE
    assert indices(batches) == WHOLE[2:]


def test_assigned_attribute_takes_effect_or_is_refused(make):
    loader = make(range(4), 2)
    loader.collate_fn = sum
    assert list(loader) == [1, 5]
    for name in ("batch_size", "num_workers"):
        with pytest.raises(ValueError, match=name):
            setattr(loader, name, 1)
