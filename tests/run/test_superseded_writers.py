"""A writer that is frozen at its worst moment, and wakes after another host has taken its run over."""

import contextlib
import fcntl
import os
import socket
import threading
import time

import obstore
import pytest
import torch
from support.folders import stamped_run, stamps, steps

import relight
from relight import Checkpointer
from relight._storage import local_lock


@pytest.fixture(params=["disk", "bucket"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as on a mount whose locks are each host's own
    return str(tmp_path / "run") if request.param == "disk" else request.getfixturevalue("bucket")


@contextlib.contextmanager
def frozen(monkeypatch, work, before):
    """Runs `work` as another host until its first deletion or publication of a path that `before` accepts.

    It yields a function that wakes it and waits for it to end.
    """
    is_frozen, woken = threading.Event(), threading.Event()

    def stop_at(module, name, act, position):
        call = getattr(module, name)

        def paused(*arguments, **keywords):
            if not is_frozen.is_set() and before(act, str(arguments[position])):
                is_frozen.set()
                woken.wait()
            return call(*arguments, **keywords)

        monkeypatch.setattr(module, name, paused)

    for place in ((os, "unlink", "delete", 0), (obstore, "delete", "delete", 1)):
        stop_at(*place)
    for place in ((os, "replace", "publish", 1), (obstore, "put", "publish", 1)):
        stop_at(*place)

    def work_until_superseded():
        with contextlib.suppress(relight.RunConflictError):
            work()

    def wake():
        woken.set()
        thread.join()

    monkeypatch.setattr(socket, "gethostname", lambda: "old-host")
    thread = threading.Thread(target=work_until_superseded)
    thread.start()
    try:
        while not is_frozen.wait(0.01):
            assert thread.is_alive(), "the writer ended without coming to that call"
        monkeypatch.setattr(socket, "gethostname", lambda: "new-host")
        yield wake
    finally:
        wake()


def at(act, ending):
    return lambda found, path: found == act and path.endswith(ending)


def test_a_late_prune_cannot_delete_the_same_step_saved_again(run, monkeypatch):
    keep = [1, relight.Best("loss")]
    stamped_run(run, {1: 0.1, 2: 0.5}, keep=keep)
    pruning_two = at("delete", "step-00000002/checkpoint.json")
    with frozen(monkeypatch, lambda: stamped_run(run, {3: 0.5}, keep=keep, background=False), pruning_two) as wake:
        state = {"w": torch.zeros(100)}
        with Checkpointer(run, state, keep=keep) as checkpointer:
            with pytest.raises(relight.CheckpointNotFoundError, match="step 2"):
                checkpointer.resume(step=2)
            checkpointer.resume(step=1)
        with Checkpointer(run, state, keep=keep) as checkpointer:  # The warning outlives the writer that first had it.
            checkpointer.resume(step=1)
            state["w"].fill_(22)
            checkpointer.save(2)
        wake()
    assert (steps(run), stamps(run)) == ([1, 3, 2], [1, 3, 22])


def test_a_late_overwrite_cannot_replace_a_checkpoint_with_one_whose_files_were_swept(run, monkeypatch):
    def overwrite():
        with Checkpointer(run, state := {"w": torch.zeros(100)}, background=False, signals=()) as checkpointer:
            checkpointer.resume()
            state["w"].fill_(-1)
            checkpointer.save(1)

    stamped_run(run, [1])
    with frozen(monkeypatch, overwrite, at("publish", "checkpoint.json")) as wake:
        stamped_run(run, [2])
        wake()
    assert stamps(run) == [1, 2]


def test_a_late_commit_is_never_the_newest(run, monkeypatch):
    stamped_run(run, [1])
    with frozen(monkeypatch, lambda: stamped_run(run, [9], background=False), at("publish", "checkpoint.json")) as wake:
        state = {"w": torch.zeros(100)}
        with Checkpointer(run, state, keep=2) as checkpointer:
            checkpointer.resume()
            wake()
            state["w"].fill_(2)
            checkpointer.save(2)
    assert stamps(run)[0] == 1 and relight.open(run).step == 2


def test_a_late_close_does_not_cost_the_successor_its_lock(run, monkeypatch):
    with frozen(monkeypatch, lambda: stamped_run(run, [1]), at("delete", ".relight-lock")) as wake:
        checkpointer = Checkpointer(run, {"w": torch.zeros(100)}, keep=2)
        with checkpointer:
            checkpointer.resume()
            checkpointer.save(2)
            checkpointer.wait()
            wake()
            checkpointer.save(3)
    assert steps(run) == [2, 3]


def test_a_writer_stops_although_its_successor_has_come_and_gone(run, monkeypatch):
    with Checkpointer(run, {"w": torch.zeros(100)}, keep=1, background=False) as old:
        old.save(1)
        monkeypatch.setattr(socket, "gethostname", lambda: "new-host")
        stamped_run(run, [5], keep=1)
        with pytest.raises(relight.RunConflictError, match="taken over"):
            old.save(2)
    assert stamps(run) == [5]


def test_the_mirror_is_taken_over_at_the_resume(tmp_path, run, monkeypatch):
    stamped_run(tmp_path / "old", [1], mirror=run)
    old = Checkpointer(tmp_path / "old", {"w": torch.zeros(100)}, mirror=run)
    old.resume()
    monkeypatch.setattr(socket, "gethostname", lambda: "new-host")
    with Checkpointer(tmp_path / "new", {"w": torch.zeros(100)}, mirror=run) as new:
        new.resume()
        with pytest.warns(relight.CheckpointWarning, match="taken over"), pytest.raises(relight.RunConflictError), old:
            old.save(7)
        new.save(2)
    assert steps(run) == [1, 2]


def test_a_crashed_hosts_flock_is_waited_for_and_a_live_neighbours_is_not(tmp_path, monkeypatch):
    crashed = Checkpointer(tmp_path, {})
    crashed.resume()
    pauses = []
    monkeypatch.setattr(time, "sleep", lambda seconds: (pauses.append(seconds), len(pauses) == 3 and crashed.close()))
    with pytest.raises(relight.RunConflictError, match="being written"):
        Checkpointer(tmp_path, {}).resume()
    assert not pauses
    monkeypatch.setattr(socket, "gethostname", lambda: "new-host")
    with monkeypatch.context() as patch, pytest.raises(relight.RunConflictError, match="being written"):
        patch.setattr(local_lock, "_LEASE_SECONDS", 0)
        Checkpointer(tmp_path, {}).resume()
    with Checkpointer(tmp_path, {}) as checkpointer:
        checkpointer.resume()
    assert len(pauses) == 3
