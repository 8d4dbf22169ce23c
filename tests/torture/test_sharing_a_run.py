"""Readers under a trainer that prunes, writers that race, forked workers, and the end of the process."""

import collections
import contextlib
import multiprocessing
import subprocess
import sys
import time

import psutil
import pytest
import torch
from support import victims
from support.campaigns import report
from support.killing import started
from support.stamped import debris_in, new_state, stamp_of, stamps_in

import relight

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(params=["disk", "minio"])
def place(request, tmp_path):
    return f"{tmp_path if request.param == 'disk' else request.getfixturevalue('bucket')}/run"


def store_of(place):
    return "minio" if "://" in place else "disk"


def restored(place):
    relight.restore(state := new_state(width=100), place)
    return stamp_of(state)


def verified(place):
    (checkpoint := relight.open(place)).verify()
    return checkpoint.metrics["stamp"]


READS = [restored, verified, lambda place: stamp_of(relight.load(place))]


@pytest.mark.parametrize("one_folder", [False, True], ids=["pruning", "overwriting"])
def test_reader_gets_a_checkpoint_or_not_found(place, scale, one_folder):
    saves, counts, seen = scale({"disk": 500, "minio": 50}[store_of(place)]) + 3, collections.Counter(), 0
    with started(victims.save_many, place, saves, one_folder) as trainer:
        while trainer.is_alive() and not relight.list_checkpoints(place):
            time.sleep(0.01)
        while trainer.is_alive():
            relight.open(place)  # which has only a root to read, so there is always one to give
            try:
                stamp = READS[counts.total() % len(READS)](place)
            except relight.CheckpointNotFoundError:
                counts["not found"] += 1
            else:
                assert stamp >= seen
                seen = stamp
                counts["whole"] += 1
        assert trainer.exitcode == 0
    report(f"reads during {saves} saves, {store_of(place)}, {'overwriting' if one_folder else 'pruning'}", counts)
    assert [read(place) for read in READS] == [saves] * len(READS)


@pytest.mark.parametrize("one_folder", [False, True], ids=["checkpointers", "saves"])
def test_of_two_writers_one_is_refused(place, scale, one_folder):
    rounds, context = scale({"disk": 100, "minio": 50}[store_of(place)]), multiprocessing.get_context("forkserver")
    barrier, results, counts = context.Barrier(3, timeout=100), context.SimpleQueue(), collections.Counter()
    with contextlib.ExitStack() as stack:
        for writer in (1, 2):
            stack.enter_context(started(victims.race, place, writer, one_folder, barrier, results))
        for _ in range(rounds):
            barrier.wait()
            barrier.wait()
            saved = [stamp for stamp in (results.get(), results.get()) if stamp is not None]
            counts[f"{len(saved)} saved"] += 1
            stamps = stamps_in(place)
            assert saved and stamps[-1] in saved and not debris_in(place)
            assert one_folder or set(saved) == set(stamps[-len(saved) :])
    report(f"{rounds} races, {store_of(place)}, {'one folder' if one_folder else 'one run'}", counts)


class Memory(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return psutil.Process().memory_info().rss


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can keep memory from a forked child")
def test_forked_worker_does_not_get_the_snapshot(tmp_path):
    def in_a_worker():
        return next(iter(torch.utils.data.DataLoader(Memory(), num_workers=1, multiprocessing_context="fork"))).item()

    weights = torch.ones(32 << 20)
    with relight.Checkpointer(tmp_path, {"weights": weights}) as checkpointer:
        before = in_a_worker()
        checkpointer.save(1)
        assert in_a_worker() - before < weights.nbytes / 2
    assert torch.equal(relight.load(tmp_path)["weights"], weights)


def test_forked_worker_neither_frees_the_lock_nor_keeps_it(tmp_path):
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    with started(victims.train_with_workers, tmp_path, theirs) as trainer:
        assert ours.poll(100)
        worker = psutil.Process(ours.recv())
        try:
            with pytest.raises(relight.RunConflictError):
                relight.Checkpointer(tmp_path, new_state()).resume()
            worker.suspend()  # or it would soon notice, and leave
            trainer.kill()
            trainer.join()
            with relight.Checkpointer(tmp_path, new_state()) as checkpointer:
                assert checkpointer.resume().step == 1
        finally:
            worker.kill()


AT_EXIT = """
import resource, threading, torch, relight
from relight._storage.local import LocalFolder

def late(*arguments, writer=LocalFolder.writer):
    threading.main_thread().join()
    return writer(*arguments)

LocalFolder.writer = late
resource.setrlimit(resource.RLIMIT_FSIZE, (20 << 20, 20 << 20))
relight.Checkpointer("fits", {"weights": torch.ones(3 << 20)}, mirror="mirror").save(1)
relight.Checkpointer("too-large", {"weights": torch.ones(6 << 20)}).save(1)
"""


def test_pending_write_ends_at_exit_and_an_unread_error_is_shown(tmp_path):
    ended = subprocess.run([sys.executable, "-c", AT_EXIT], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert ended.returncode == 0, ended.stderr
    for place in ("fits", "mirror"):
        assert torch.equal(relight.load(tmp_path / place)["weights"], torch.ones(3 << 20))
    assert "too-large/step-00000001 failed" in ended.stderr and "File too large" in ended.stderr
    assert not relight.list_checkpoints(tmp_path / "too-large")
