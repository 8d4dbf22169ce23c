"""What loaders notice: a replay that differs, a loop that was left, and a dataset of another length."""

import itertools
import random

import pytest
import torch
from support.loading import Augmented, indices, report_of_resuming, rows, seed_all
from torch.utils.data import DataLoader, IterableDataset, Subset

import relight


class Subclass(DataLoader):
    def __iter__(self):
        return super().__iter__()


KINDS = {
    "ours": relight.DataLoader,
    "rebuilt": lambda *args, **options: relight.resumable(DataLoader(*args, **options)),
    "replayed": lambda *args, **options: relight.resumable(Subclass(*args, **options)),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


class Shuffled(IterableDataset):
    """Shuffles by a seed that the loader knows nothing about."""

    def __init__(self, seed, form=int):
        self.seed, self.form = seed, form

    def __iter__(self):
        return map(self.form, random.Random(self.seed).sample(range(20), 20))


def after(loader, count):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    return batches


@pytest.mark.parametrize("workers", [0, 1])
def test_replay_that_gives_other_samples_is_warned_of(make, workers):
    loader, resumed = (make(Shuffled(seed), 2, num_workers=workers) for seed in (0, 1))
    _running = after(loader, 3)
    report_of_resuming(loader, resumed)
    with pytest.warns(relight.CheckpointWarning, match="Shuffled was read again.*other samples"):
        list(resumed)


@pytest.mark.parametrize(
    "form",
    [
        lambda n: torch.full((300, 300), n, dtype=torch.bfloat16).T,
        lambda n: {"image": torch.full((5,), n).numpy(), "sparse": torch.eye(2).to_sparse()},
        lambda n: (None, [f"word {n}"] * 1000),
        lambda n: bytes([n]) * 10_000,
    ],
)
def test_any_usual_kind_of_sample_is_compared(form):
    loader, same, other = (relight.DataLoader(Shuffled(seed, form), 2, collate_fn=list) for seed in (0, 0, 1))
    _running = after(loader, 3)
    same.load_state_dict(loader.state_dict())
    assert len(list(same)) == 7
    other.load_state_dict(loader.state_dict())
    with pytest.warns(relight.CheckpointWarning, match="other samples"):
        iter(other)


def test_data_in_another_folder_is_no_other_data(make):
    def build(folder):
        return make(Shuffled(0, lambda n: {"x": n, "file": f"/{folder}/{n}.jpg", "__url__": folder}), None)

    loader, resumed = build("a"), build("b")
    rest = after(loader, 3)
    resumed.load_state_dict(loader.state_dict())
    assert [sample["x"] for sample in resumed] == [sample["x"] for sample in rest]


def test_state_without_a_digest_replays_quietly_and_gains_one():
    loader, resumed, other = (relight.DataLoader(Shuffled(seed), 2) for seed in (0, 0, 1))
    rest = after(loader, 3)
    state = loader.state_dict()
    del state["workers"]["digests"]
    resumed.load_state_dict(state)
    running = iter(resumed)
    assert torch.equal(next(running), next(rest))
    assert resumed.state_dict() == loader.state_dict() != other.state_dict()


def test_stream_whose_state_dict_takes_arguments_is_replayed(make, tmp_path):
    class NeedsItsLoader(Shuffled):
        def state_dict(self, samples_yielded):
            raise AssertionError

        def load_state_dict(self, state):
            raise AssertionError

    loader, resumed = (make(NeedsItsLoader(0), 2) for _ in range(2))
    rest = after(loader, 3)
    assert report_of_resuming(loader, resumed).exact
    assert rows(resumed) == rows(rest)
    with pytest.raises(relight.UnsupportedValueError, match="Put its loader in the state"):
        relight.save({"stream": NeedsItsLoader(0)}, tmp_path)


def run(folder, build, one_epoch, epochs):
    """Saves after each epoch, and returns all that the run has seen with the notes of its resume."""
    seed_all(1)
    state = {"loaders": build(), "seen": []}
    with relight.Checkpointer(folder, state) as checkpointer:
        restored = checkpointer.resume()
        for epoch in range(restored.step, epochs):
            state["seen"] += one_epoch(*state["loaders"])
            checkpointer.save(epoch + 1)
    return state["seen"], restored.notes


@pytest.mark.parametrize(
    ("lengths", "options"),
    [((4, 10), {}), ((10, 4), {}), ((4, 4), {}), ((4, 20), {"num_workers": 1, "persistent_workers": True})],
)
def test_save_after_zip_resumes_exactly(make, tmp_path, lengths, options):
    def build():
        return [make(Augmented(length), 2, shuffle=True, **options) for length in lengths]

    def one_epoch(*loaders):
        return [rows(pair) for pair in zip(*loaders, strict=False)]

    run(tmp_path / "stopped", build, one_epoch, 1)
    assert run(tmp_path / "stopped", build, one_epoch, 3) == run(tmp_path / "unbroken", build, one_epoch, 3)


def test_save_after_a_zip_of_prepared_loaders_resumes_exactly(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def build():
        loaders = [DataLoader(Augmented(length), 2, shuffle=True) for length in (10, 4)]
        return list(accelerate.Accelerator(cpu=True).prepare(*loaders))

    def one_epoch(*loaders):
        return [rows(pair) for pair in zip(*loaders, strict=False)]

    run(tmp_path / "stopped", build, one_epoch, 1)
    assert run(tmp_path / "stopped", build, one_epoch, 3) == run(tmp_path / "unbroken", build, one_epoch, 3)


def test_save_after_break_is_exact_once_the_habit_is_known_and_reported_before(make, tmp_path):
    def resumed(name, *stops):
        for epochs in stops:
            result = run(tmp_path / name, lambda: [make(Augmented(20), 2, shuffle=True)], two_batches, epochs)
        return result

    def two_batches(loader):
        return rows(itertools.islice(loader, 2))

    assert resumed("late", 2, 3, 4) == resumed("unbroken", 4)
    with pytest.warns(relight.CheckpointWarning, match="seem to end after 2 batches"):
        _, notes = resumed("early", 1, 3)
    assert "set_epoch(loader.epoch + 1)" in notes[0]


def test_run_that_is_stopped_by_break_goes_on_in_its_pass_whatever_other_loaders_did(make):
    loader, cycled, resumed = make(Augmented(10), 2), make(Augmented(2), 2), make(Augmented(10), 2)
    batches, side = iter(loader), iter(cycled)
    next(batches)
    list(side)
    list(cycled)
    del batches
    assert report_of_resuming(loader, resumed).exact
    assert indices(resumed) == list(range(2, 10))


def test_dataset_may_have_another_length_between_epochs_only(make):
    loader, grown = make(range(8), 2, shuffle=True), make(range(12), 2, shuffle=True)
    rest = after(loader, 1)
    with pytest.raises(relight.StateMismatchError, match="length was 8 and is now 12"):
        report_of_resuming(loader, grown)
    list(rest)
    assert "length was 8 and is now 12" in report_of_resuming(loader, grown).notes[0]
    assert (grown.epoch, len(list(grown))) == (1, 6)


class Counted:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]


@pytest.mark.parametrize("kind", ["list", "subset", "stateful"])
def test_dataset_may_be_refilled_by_the_same_restore(make, tmp_path, kind):
    def build(size):
        pool = Counted(size) if kind == "stateful" else list(range(size))
        dataset = Subset(range(100), pool) if kind == "subset" else pool
        return {"loader": make(dataset, 2, shuffle=True), "pool": pool}

    old, new, alone = build(12), build(8), build(8)
    rest = after(old["loader"], 1)
    relight.save(old, tmp_path)
    restored = relight.restore(new, tmp_path, rng=True)
    assert (restored.exact, restored.notes) == (True, [])
    assert rows(new["loader"]) == rows(rest)
    with pytest.raises(relight.StateMismatchError, match="length was 12 and is now 8"):
        relight.restore({"loader": alone["loader"]}, tmp_path)
        iter(alone["loader"])
