"""Loaders in `state`, through real checkpoints."""

import os
import signal

import pytest
import torch
from support.loading import Augmented, CountingStream, ShuffledStream, draws, seed_all
from torch.utils.data import DataLoader, DistributedSampler

import relight


def run(directory, build, stop=None, on_step=None):
    """The steps of two epochs, from the last checkpoint up to `stop`, and the report of the resume."""
    seed_all(1)
    state, seen = {"loader": build(), "epoch": 0}, []
    with relight.Checkpointer(directory, state) as checkpointer:
        restored = checkpointer.resume()
        step = restored.step
        while state["epoch"] < 2:
            if isinstance(state["loader"].sampler, DistributedSampler):
                state["loader"].sampler.set_epoch(state["epoch"])
            for batch in state["loader"]:
                step += 1
                if on_step:
                    on_step(step, seen)
                seen.append((batch.tolist(), draws()))
                checkpointer.maybe_save(step)
                if step == stop:
                    checkpointer.save(step)
                    return seen, restored
            state["epoch"] += 1
    return seen, restored


def stateful(*args, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


BUILDS = {
    "ours": lambda: relight.DataLoader(Augmented(9), 3, shuffle=True, num_workers=2),
    "ours, iterable": lambda: relight.DataLoader(CountingStream(9), 3),
    "resumable": lambda: relight.resumable(DataLoader(Augmented(9), 3, True, num_workers=2, persistent_workers=True)),
    "replayed": lambda: relight.resumable(DataLoader(ShuffledStream(9), 3)),
    "torchdata": lambda: stateful(Augmented(9), 3, shuffle=True),
    "torchdata, set_epoch": lambda: stateful(Augmented(18), 3, sampler=DistributedSampler(range(18), 2, 0)),
}


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("kind", BUILDS)
def test_run_stopped_in_mid_epoch_and_on_a_last_batch_is_exact(tmp_path, kind):
    unbroken, _ = run(tmp_path / "unbroken", BUILDS[kind])
    parts = [run(tmp_path / "stopped", BUILDS[kind], stop) for stop in (1, 3, 5, None)]
    assert [step for seen, _ in parts for step in seen] == unbroken
    assert all(restored.exact for _, restored in parts[1:])


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_torchdata_with_workers_keeps_its_order_and_reports_the_augmentation(tmp_path):
    def build():
        return stateful(range(9), 3, shuffle=True, num_workers=2)

    first, _ = run(tmp_path / "stopped", build, stop=2)
    with pytest.warns(relight.CheckpointWarning, match="not exactly.*augmentation"):
        rest, restored = run(tmp_path / "stopped", build)
    assert first + rest == run(tmp_path / "unbroken", build)[0]
    assert not restored.exact
    assert "augmentation" in " ".join(restored.notes)


def test_plain_loader_is_refused_and_the_message_names_resumable(tmp_path):
    with pytest.raises(relight.UnsupportedValueError, match="resumable"):
        relight.save({"loader": DataLoader(torch.arange(4))}, tmp_path / "saved")


def test_other_dataset_is_refused_before_anything_changes(tmp_path):
    relight.save({"count": 1, "loader": relight.DataLoader(range(4))}, tmp_path / "saved")
    state = {"count": 0, "loader": relight.DataLoader(range(5))}
    with pytest.raises(relight.StateMismatchError, match="length was 4 and is now 5"):
        relight.restore(state, tmp_path / "saved")
    assert state["count"] == 0


@pytest.mark.parametrize("kind", ["ours", "resumable"])
def test_sigterm_to_the_process_group_still_gives_an_exact_last_save(ranks, tmp_path, kind):
    def preempted():
        steps = []

        def preempt(step, seen):
            steps.append(seen)
            if step == 1:
                os.killpg(0, signal.SIGTERM)

        with pytest.raises(relight.Preempted):
            run(tmp_path / "stopped", BUILDS[kind], on_step=preempt)
        return steps[0] + run(tmp_path / "stopped", BUILDS[kind])[0]

    assert ranks.run(1, preempted) == [run(tmp_path / "unbroken", BUILDS[kind])[0]]
