"""An evaluator in another process follows a run, and hands its scores back."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
from support.folders import stamped_run, stamps, steps

import relight
from relight import Best, Checkpointer
from relight._storage.local import LocalFolder


@pytest.fixture(params=["disk", "bucket"])
def run(request, tmp_path):
    return str(tmp_path / "run") if request.param == "disk" else request.getfixturevalue("bucket")


def test_a_slow_follower_gets_every_checkpoint_and_its_scores_decide_the_best(run):
    keep = [1, Best("loss")]
    stamped_run(run, [1], keep=keep)
    seen = []
    for checkpoint in relight.follow(run, timeout=0):
        if checkpoint.step == 1:
            stamped_run(run, range(2, 7), keep=keep)
        seen.append(int(checkpoint.read("w")[0]))
        checkpoint.record({"loss": torch.tensor(abs(checkpoint.step - 3))})
        assert checkpoint.metrics == {"loss": abs(checkpoint.step - 3)}
    stamped_run(run, [7], keep=keep)
    assert (seen, steps(run)) == ([1, 2, 3, 4, 5, 6], [3, 7])


def test_a_follower_holds_ten_ahead_and_warns_of_the_rest(tmp_path):
    stamped_run(tmp_path, [1], keep=1)
    follower = relight.follow(tmp_path, timeout=0)
    assert next(follower).step == 1
    stamped_run(tmp_path, range(2, 16), keep=1)
    assert steps(tmp_path) == [*range(1, 12), 15]
    with pytest.warns(relight.CheckpointWarning, match="Missed 3 of the checkpoints between steps 11 and 15"):
        assert [checkpoint.step for checkpoint in follower] == [*range(2, 12), 15]
    stamped_run(tmp_path, [16], keep=1)
    assert os.listdir(tmp_path) == ["step-00000016"]


def test_newest_skips_ahead_and_holds_only_the_one_in_hand(tmp_path):
    stamped_run(tmp_path, [1, 2])
    follower = relight.follow(tmp_path, newest=True, timeout=0)
    in_hand = next(follower)
    stamped_run(tmp_path, [3, 4, 5], keep=1)
    assert (in_hand.step, steps(tmp_path)) == (2, [2, 5])
    assert [checkpoint.step for checkpoint in follower] == [5]


def test_the_checkpoint_in_hand_can_be_read_after_its_step_is_saved_again(tmp_path):
    stamped_run(tmp_path, [1])
    for checkpoint in relight.follow(tmp_path, timeout=0):
        with Checkpointer(tmp_path, state := {"w": torch.zeros(100)}) as checkpointer:
            checkpointer.resume()
            state["w"].fill_(-1)
            checkpointer.save(1)
        assert checkpoint.read("w")[0] == 1
        with pytest.raises(relight.CheckpointNotFoundError, match="replaced"):
            checkpoint.record({"loss": 0})
        break
    assert (stamps(tmp_path), relight.open(tmp_path).metrics) == ([-1], {})


@pytest.mark.timeout(60)
def test_a_follower_may_start_first_and_record_while_the_run_saves(tmp_path):
    run, seen = tmp_path / "run", []

    def evaluate():
        for checkpoint in relight.follow(run, timeout=30):
            checkpoint.record({"score": -abs(checkpoint.step - 4)})
            seen.append(checkpoint.step)
            if checkpoint.step == 10:
                break

    evaluator = threading.Thread(target=evaluate)
    evaluator.start()
    while not list(run.glob(".relight-holds/" + "?" * 16)):
        time.sleep(0.01)
    options = {"keep": [1, Best("score", "max")], "mirror": tmp_path / "mirror"}
    with Checkpointer(run, {"w": torch.zeros(100)}, **options) as checkpointer:
        checkpointer.resume()
        for step in range(1, 11):
            checkpointer.save(step)
            checkpointer.record(step, {"own": step})
        evaluator.join()
        assert checkpointer.best("score", "max").step == 4
        checkpointer.save(11)
    assert seen == list(range(1, 11))
    for place in (run, tmp_path / "mirror"):
        assert [each.metrics for each in relight.list_checkpoints(place)] == [{"own": 4, "score": 0}, {}]


def test_recorded_metrics_reach_the_mirror_and_outlive_saving_the_step_again(tmp_path):
    with Checkpointer(tmp_path / "run", {}, mirror=tmp_path / "mirror", background=False) as checkpointer:
        checkpointer.save(1)
        relight.open(tmp_path / "run").record({"early": 1})
        checkpointer.save(1)
        relight.open(tmp_path / "run").record({"late": 2})
    assert relight.open(tmp_path / "mirror").metrics == {"early": 1, "late": 2}


def test_processes_that_record_at_once_lose_no_metric(run):
    stamped_run(run, [1])
    threads = [threading.Thread(target=relight.open(run).record, args=({str(n): n},)) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert relight.open(run).metrics == {str(n): n for n in range(6)}


def test_a_dead_followers_hold_ends_at_once_on_the_same_host(tmp_path):
    stamped_run(tmp_path, [1])
    script = "import relight, sys\nfor _ in relight.follow(sys.argv[1]): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=-1, stdout=-1) as follower:
        assert follower.stdout.readline()
        stamped_run(tmp_path, [2], keep=1)
        assert steps(tmp_path) == [1, 2]
        follower.send_signal(signal.SIGKILL)
    stamped_run(tmp_path, [3], keep=1)
    assert os.listdir(tmp_path) == ["step-00000003"]


def test_a_silent_followers_hold_ends_within_minutes_on_another_host(tmp_path, monkeypatch):
    stamped_run(tmp_path, [1])
    with contextlib.closing(relight.follow(tmp_path)) as follower, monkeypatch.context() as patch:
        next(follower)
        patch.setattr(socket, "gethostname", lambda: "elsewhere")
        stamped_run(tmp_path, [2], keep=1)
        assert steps(tmp_path) == [1, 2]
        later = time.time() + 300
        patch.setattr(time, "time", lambda: later)
        stamped_run(tmp_path, [3], keep=1)
    assert steps(tmp_path) == [3]


def test_a_follower_that_cannot_write_holds_nothing(tmp_path, monkeypatch):
    def refuse(*_):
        raise relight.StorageError("read-only")

    stamped_run(tmp_path, [1, 2])
    monkeypatch.setattr(LocalFolder, "create", refuse)
    assert [checkpoint.step for checkpoint in relight.follow(tmp_path, timeout=0.01)] == [1, 2]


def test_a_hold_that_comes_after_the_plan_still_stops_the_prune(tmp_path, monkeypatch):
    def follow_then_write(descriptor, data, offset, pwrite=os.pwrite):
        if b"deleting" in bytes(data) and not followers:
            followers.append(relight.follow(tmp_path, timeout=0))
            assert next(followers[0]).step == 1
        return pwrite(descriptor, data, offset)

    followers = []
    monkeypatch.setattr(os, "pwrite", follow_then_write)
    stamped_run(tmp_path, [1, 2], keep=1)
    assert steps(tmp_path) == [1, 2]
    followers[0].close()
