import collections
import os
from pathlib import Path

import pytest
import torch
from support.accelerated import losses_after_resume
from support.loading import seed_all
from support.training import Tally
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import relight

accelerate = pytest.importorskip("accelerate")


class Noisy:
    def __init__(self, noise=0.1):
        self.noise = noise

    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.full((3,), index / 21) + (self.noise * torch.randn(3) if self.noise else 0)


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.full((3,), index / 21) for index in range(21))


class Encoding(collections.UserDict):
    """As a tokenizer's batch is."""

    @property
    def inputs(self):
        return self["inputs"]


def encode(samples):
    return Encoding({"inputs": torch.stack(samples)})


@pytest.fixture(autouse=True)
def _forget_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


class Job:
    """A script as Accelerate's users write it, with two models, accumulation and a registered object."""

    def __init__(self, seed, dataset=None, config=None, **options):
        accelerate.state.GradientState._reset_state()
        seed_all(seed)
        config = accelerate.DataLoaderConfiguration(**config or {})
        self.accelerator = accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=2, dataloader_config=config
        )
        body, head = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3)), nn.Linear(8, 1)
        optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()], 0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        loader = DataLoader(dataset or Noisy(), 2, shuffle=not isinstance(dataset, Stream), **options)
        prepared = accelerator.prepare(body, head, optimizer, scheduler, loader)
        self.body, self.head, self.optimizer, self.scheduler, self.loader = prepared
        self.counter = Tally(0)
        accelerator.register_for_checkpointing(self.counter)
        seed_all(seed + accelerator.process_index)

    def state(self):
        return relight.accelerate.state(self.accelerator)

    def train(self, first_epoch=0, after_batch=lambda seen: None, epochs=2):
        losses = []
        for epoch in range(first_epoch, epochs):
            self.loader.set_epoch(epoch)
            for batch in self.loader:
                with self.accelerator.accumulate(self.body, self.head):
                    loss = self.head(self.body(getattr(batch, "inputs", batch))).square().mean()
                    self.accelerator.backward(loss)
                    self.optimizer.step()
                    self.scheduler.step()
                    self.optimizer.zero_grad()
                losses.append(loss.item())
                self.counter.seen += 1
                after_batch(self.counter.seen)
        return [*losses, self.counter.seen, [p.tolist() for p in self.body.parameters()]]


def check_resumes(folder, stops, early, exact=True, **options):
    """Each stop is the first save of a run, and the resumed run is stopped and resumed once more."""
    job = Job(0, **options)
    if job.loader.use_stateful_dataloader:  # the one kind whose order state() changes
        job.state()
    unbroken = job.train()

    def saving(job, at):
        return lambda seen: seen == at and relight.save(job.state(), folder / str(at))

    for stop in stops:
        job = Job(0, **options)
        if early:
            job.state()
        assert job.train(after_batch=saving(job, stop)) == unbroken
        for at in range(stop, min(stop + 2, unbroken[-2] + 1)):
            # Another seed: whatever the resumed run depends on has to come from the checkpoint.
            job = Job(7, **options)
            restored = relight.restore(job.state(), folder / str(at), rng=True)
            assert job.train(restored.epoch, saving(job, stop + 1)) == unbroken[at:], (stop, at)
            assert restored.exact or not exact, restored.notes


@pytest.mark.parametrize("early", [True, False], ids=["state made before the loop", "state made at the save"])
@pytest.mark.parametrize(
    "options",
    [{}, {"collate_fn": encode}, {"config": {"use_seedable_sampler": True}}],
    ids=["shuffled", "mapping batches", "seedable"],
)
def test_resume_in_mid_epoch_is_exact(tmp_path, early, options):
    check_resumes(tmp_path, [3, 9, 10, 14], early, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 1, "persistent_workers": True},
        {"dataset": Stream()},
        {"config": {"dispatch_batches": True}},
        {"config": {"use_stateful_dataloader": True}},
    ],
    ids=["workers", "persistent", "stream", "dispatched", "stateful"],
)
def test_other_kinds_of_loader_resume_exactly(tmp_path, options):
    check_resumes(tmp_path, [3, 14], early=True, **options)


@pytest.mark.parametrize("options", [{"dataset": Noisy(0), "num_workers": 2}, {"dataset": Stream()}])
def test_loader_first_seen_at_a_save_goes_on_and_says_what_may_differ(tmp_path, options):
    check_resumes(tmp_path, [2, 9], early=False, exact=False, **options)
    restored = relight.restore(Job(0, **options).state(), tmp_path / "2", rng=True)
    assert not restored.exact
    assert "before the loop" in restored.notes[0]


def test_resume_on_three_processes_is_exact(ranks, tmp_path):
    ranks.run(3, check_resumes, tmp_path, [2], True)


def test_prepared_objects_are_components(tmp_path):
    def state(job):
        names = ("body", "head", "optimizer", "scheduler", "loader", "counter")
        return {name: getattr(job, name) for name in names}

    job = Job(0)
    unbroken = job.train(after_batch=lambda seen: seen == 15 and relight.save(state(job), tmp_path))
    job = Job(1)
    restored = relight.restore(state(job), tmp_path, rng=True)
    assert restored.epoch == 1
    assert job.train(restored.epoch) == unbroken[15:]
    assert isinstance(job.loader, DataLoader)


def test_loader_wrapped_in_resumable_skips_its_batches_once(tmp_path):
    def build():
        job = Job(0)
        job.loader = relight.resumable(job.loader)
        return job

    job = build()
    unbroken = job.train(after_batch=lambda seen: seen == 4 and relight.save(job.state(), tmp_path))
    job = build()
    relight.restore(job.state(), tmp_path, rng=True)
    assert job.train() == unbroken[4:]


def test_checkpointer_resumes_with_an_evaluation_loader_beside(tmp_path):
    def run(seed, stop=None):
        job = Job(seed)
        evaluation, totals = job.accelerator.prepare(DataLoader(Noisy(), 8)), []
        with relight.Checkpointer(tmp_path, state := job.state()) as checkpointer:
            checkpointer.resume()

            def after_batch(seen):
                if seen % 3 == 0:
                    totals.append(sum(batch.sum().item() for batch in evaluation))
                if seen == stop:
                    checkpointer.save(seen)

            return job.train(state["loader"].epoch, after_batch), totals

    (losses, totals), resumed = run(0, stop=15), run(1)
    assert resumed == (losses[15:], totals[5:])


def test_scaler_comes_back(tmp_path):
    job, other = Job(0), Job(1)
    job.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=8)
    other.accelerator.scaler = torch.amp.GradScaler("cpu")
    relight.save(job.state(), tmp_path)
    relight.restore(other.state(), tmp_path)
    assert other.accelerator.scaler.get_scale() == 8


def test_folder_of_save_state_restores_less_its_loader(tmp_path):
    job = Job(0)
    job.train(epochs=1)
    job.accelerator.save_state(tmp_path)
    expected = job.train(1)
    job = Job(1)
    state = job.state()
    del state["loader"]
    relight.restore(state, tmp_path, rng=True)
    assert job.train(1) == expected


def test_state_takes_only_an_accelerator():
    with pytest.raises(TypeError, match="Accelerator"):
        relight.accelerate.state({})


def add_hooks(job, seen, lossy=False):
    """As the scripts of diffusers do, they take a model out of Accelerate's hands."""

    def save(models, weights, folder):
        seen.append((len(models), len(weights)))
        rank = job.accelerator.process_index
        Path(folder, f"notes/{rank}").mkdir(parents=True)
        Path(folder, f"notes/{rank}/empty").touch()
        if rank == 0:
            head = weights.pop()
            torch.save({key: value.half() if lossy else value for key, value in head.items()}, f"{folder}/head.pt")

    def load(models, folder):
        seen.append(sorted(os.listdir(f"{folder}/notes")))
        if job.accelerator.num_processes == len(seen[-1]):
            models.pop().load_state_dict(torch.load(f"{folder}/head.pt"))

    job.accelerator.register_save_state_pre_hook(save)
    job.accelerator.register_load_state_pre_hook(load)
    return job


def test_hooks_are_called_once_and_their_files_come_back(tmp_path):
    seen = []
    with relight.Checkpointer(tmp_path, add_hooks(Job(0), seen).state()) as checkpointer:
        checkpointer.resume()
        checkpointer.save(1)
    assert relight.restore(add_hooks(Job(1), seen).state(), tmp_path, rng=True).exact
    assert seen == [(2, 2), ["0"]]
    assert "head.pt" in relight.restore(Job(1).state(), tmp_path, rng=True).notes[0]


def test_report_says_when_hooks_spoil_a_resume_or_are_left_out(tmp_path):
    relight.save(add_hooks(Job(0), [], lossy=True).state(), tmp_path / "lossy")
    restored = relight.restore(add_hooks(Job(1), []).state(), tmp_path / "lossy", rng=True)
    assert not restored.exact and "model_1/weight" in restored.notes[0]
    relight.save(Job(0).state(), tmp_path / "without")
    assert "not called" in relight.restore(add_hooks(Job(1), []).state(), tmp_path / "without").notes[0]


def test_load_hooks_get_the_folder_that_save_state_wrote(tmp_path):
    saved, seen = add_hooks(Job(0), []), []
    saved.accelerator.save_state(tmp_path)
    job = add_hooks(Job(1), seen)
    relight.restore({name: job.state()[name] for name in ("model", "extra")}, tmp_path)
    assert torch.equal(job.head.weight, saved.head.weight)


def test_resume_on_two_processes_is_exact_with_hooks_and_under_fsdp_too(ranks, tmp_path):
    def run():
        check_resumes(tmp_path / "early", [3], early=True)
        check_resumes(tmp_path / "late", [3, 5], early=False)
        check_resumes(tmp_path / "dispatched", [3], early=True, config={"dispatch_batches": True})

        seen = []
        relight.save(add_hooks(Job(0), seen).state(), tmp_path / "hooks")
        assert relight.restore(add_hooks(Job(1), seen).state(), tmp_path / "hooks", rng=True).exact
        assert seen[-1] == ["0", "1"]
        for version in (1, 2):
            restored, expected, losses = losses_after_resume(tmp_path / "fsdp", version, 3, sync_each_batch=True)
            assert restored.exact and losses == expected, (version, restored.notes)
            restored, _, _ = losses_after_resume(tmp_path / "fsdp", version, 3)
            assert "sync_each_batch" in restored.notes[0]

    ranks.run(2, run)
    seen = []
    state = add_hooks(Job(1), seen).state()
    relight.restore({name: state[name] for name in ("model", "extra")}, tmp_path / "hooks")
    assert seen == [["0", "1"]]
