"""Calls that come after a failure, from inside a save, or in the middle of Ctrl-C."""

import threading

import pytest
import torch
from support.folders import held_writes, steps

import relight
from relight._base.parallel import run_each


def test_a_resume_that_failed_gives_no_right_to_save_over_the_run(tmp_path):
    with relight.Checkpointer(tmp_path, {"weights": torch.ones(2)}) as checkpointer:
        checkpointer.save(500)
    with relight.Checkpointer(tmp_path, {"weights": torch.ones(3)}, keep=1) as checkpointer:
        with pytest.raises(relight.StateMismatchError):
            checkpointer.resume()
        with pytest.raises(relight.RunConflictError):
            checkpointer.save(0)
    assert steps(tmp_path) == [500]


@pytest.mark.timeout(60)
def test_on_commit_may_record_and_rank(tmp_path):
    best = []

    def evaluate(checkpoint):
        checkpointer.record(checkpoint.step, {"loss": abs(checkpoint.step - 2)})
        best.append(checkpointer.best("loss").step)

    with relight.Checkpointer(tmp_path, {"n": 0}, keep=relight.Best("loss"), on_commit=evaluate) as checkpointer:
        for step in (1, 2, 3, 4):
            checkpointer.save(step)
    assert (best, steps(tmp_path)) == ([1, 2, 2, 2], [2, 4])


@pytest.mark.timeout(60)
@pytest.mark.parametrize("background", [True, False])
def test_on_commit_may_not_start_another_save(tmp_path, background):
    checkpointer = relight.Checkpointer(tmp_path, {}, background=background, on_commit=lambda _: checkpointer.save(9))
    with pytest.raises(relight.RunConflictError, match="on_commit"), checkpointer:
        checkpointer.save(1)
    assert steps(tmp_path) == [1]


def interrupt_start(monkeypatch, name, started=True, then=lambda: None):
    """Ctrl-C arrives inside the next `start` of a thread of that name."""
    start, left = threading.Thread.start, [name]

    def interrupted(thread):
        if thread.name not in left:
            return start(thread)
        left.clear()
        if started:
            start(thread)
        then()
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)


@pytest.mark.parametrize("started", [True, False])
def test_ctrl_c_while_a_write_is_starting_leaves_it_pending(tmp_path, monkeypatch, started):
    with relight.Checkpointer(tmp_path, {"weights": torch.ones(2)}) as checkpointer:
        interrupt_start(monkeypatch, "relight-save", started)
        with held_writes(monkeypatch), pytest.raises(KeyboardInterrupt):
            checkpointer.save(1)
        checkpointer.wait()
        assert steps(tmp_path) == [1]


def test_no_work_outlives_ctrl_c_while_threads_are_starting(monkeypatch):
    begun, ended = threading.Event(), []

    def work(item, _):
        begun.set()
        threading.Event().wait(0.1)
        ended.append(item)

    interrupt_start(monkeypatch, "relight-io", then=begun.wait)
    with pytest.raises(KeyboardInterrupt):
        run_each(work, range(100), 2)
    assert 0 < len(ended) < 100
