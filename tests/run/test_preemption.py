"""Real signals, sent to a real process group whose loader has live workers."""

import multiprocessing
import os
import signal
import threading

import pytest
import torch
from support.folders import before_publishing, held_writes, step_folder, steps
from support.training import assert_same, new_state

import relight
from relight import Checkpointer

STEPS = 12


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.randn(4) + index


def job(directory, signals=(), moment="step", plain_loader=False, **options):
    """Trains to the end, unless the signals that it sends to its own group at step 5 stop it."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    state = new_state()
    kind = torch.utils.data.DataLoader if plain_loader else relight.DataLoader
    loader = kind(Noisy(), batch_size=2, shuffle=True, num_workers=2, multiprocessing_context="fork")
    state |= {} if plain_loader else {"loader": loader}

    def send():
        for number in signals:
            os.killpg(0, number)
        if plain_loader:
            for worker in multiprocessing.active_children():
                worker.join(1)

    # Unless they first come during the write of step 4, the signals come again during that of the last save.
    disturbed = step_folder(directory, 4 if moment == "write" else 5)
    before_publishing(pytest.MonkeyPatch(), lambda folder: folder == disturbed and send())
    with Checkpointer(directory, state, every=4, **options) as checkpointer:
        step = checkpointer.resume().step
        while step < STEPS:
            for batch in loader:
                state["model"](batch).square().mean().backward()
                if step == 4:
                    send() if moment == "step" else checkpointer.wait()
                state["optimizer"].step()
                state["optimizer"].zero_grad()
                step += 1
                checkpointer.maybe_save(step)
                if step == STEPS:
                    break


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    ranks.run(1, job, directory)
    return relight.load(directory)


@pytest.mark.parametrize(
    ("signals", "moment"),
    [
        ([signal.SIGTERM], "step"),
        ([signal.SIGUSR1], "step"),
        ([signal.SIGTERM] * 3, "step"),
        ([signal.SIGTERM], "write"),
    ],
)
def test_a_signal_saves_at_the_next_boundary_and_the_run_resumes_exactly(ranks, tmp_path, unbroken, signals, moment):
    (outcome,) = ranks.outcomes(1, job, tmp_path, signals, moment)
    assert isinstance(outcome, relight.Preempted) and outcome.code == 128 + signals[0]
    assert steps(tmp_path) == [4, 5]
    ranks.run(1, job, tmp_path)
    assert_same(relight.load(tmp_path), unbroken)


def test_the_last_save_completes_though_the_signal_kills_a_plain_loaders_workers(ranks, tmp_path):
    (outcome,) = ranks.outcomes(1, job, tmp_path, [signal.SIGTERM], plain_loader=True)
    assert isinstance(outcome, relight.Preempted) and steps(tmp_path) == [4, 5]


def test_preemption_waits_for_the_mirror(ranks, tmp_path):
    ranks.outcomes(1, job, tmp_path / "run", [signal.SIGTERM], mirror=tmp_path / "far")
    assert steps(tmp_path / "far") == [4, 5]


def test_ctrl_c_ends_the_pending_write_and_saves_no_half_done_step(ranks, tmp_path):
    (outcome,) = ranks.outcomes(1, job, tmp_path, [signal.SIGINT])
    assert isinstance(outcome, KeyboardInterrupt) and steps(tmp_path) == [4]


@pytest.fixture
def heard():
    """The signals that reached the handler which was there before."""
    heard = []
    earlier = signal.signal(signal.SIGUSR1, lambda number, frame: heard.append(number))
    yield heard
    signal.signal(signal.SIGUSR1, earlier)


def test_a_signal_that_is_still_pending_is_passed_on_after_the_last_write(tmp_path, heard, monkeypatch):
    earlier = signal.getsignal(signal.SIGTERM)
    with Checkpointer(tmp_path, {"x": 1}) as checkpointer, held_writes(monkeypatch):
        checkpointer.save(1)
        assert not checkpointer.stop_requested()
        signal.raise_signal(signal.SIGUSR1)
        assert checkpointer.stop_requested() and not checkpointer.maybe_save(1) and not heard
    assert heard == [signal.SIGUSR1] and steps(tmp_path) == [1]
    assert signal.getsignal(signal.SIGTERM) is earlier


def test_a_partial_save_becomes_a_whole_one_when_it_is_the_last(tmp_path, heard):
    with pytest.raises(SystemExit), Checkpointer(tmp_path, {"x": 1, "y": 2}) as checkpointer:
        signal.raise_signal(signal.SIGUSR1)
        checkpointer.save(1, only=["x"])
    assert relight.load(tmp_path) == {"x": 1, "y": 2} and not heard


def test_outside_the_main_thread_it_saves_and_says_that_it_cant_hear_signals(tmp_path):
    def work():
        with Checkpointer(tmp_path, {"x": 1}) as checkpointer:
            checkpointer.save(1)

    with pytest.warns(relight.CheckpointWarning, match="main thread"):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert steps(tmp_path) == [1]
