"""Real signals to a real process group with live workers."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support.loading import Augmented, indices

import relight


class Subclass(torch.utils.data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def all_kinds():
    return [
        relight.DataLoader(Augmented(40), 2, num_workers=2),
        relight.resumable(torch.utils.data.DataLoader(Augmented(40), 2, num_workers=2, persistent_workers=True)),
        relight.resumable(Subclass(Augmented(40), 2, num_workers=1)),
    ]


def gone(processes):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            processes = [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
        except psutil.NoSuchProcess:
            continue
        if not processes:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_workers_outlive_a_signal_to_the_process_group(ranks, number):
    def read():
        # A rank leads a process group of its own.
        assert os.getpgrp() == os.getpid()
        seen = []
        for loader in all_kinds():
            signal.signal(number, signal.SIG_DFL)
            batches = iter(loader)
            first = next(batches)
            # Only now, so that the workers haven't inherited it.
            signal.signal(number, lambda *_: None)
            os.killpg(0, number)
            seen.append(indices([first, *batches]))
        return seen

    assert ranks.run(1, read) == [[list(range(40))] * 3]


SCRIPT = """
import multiprocessing, os, signal, sys, time
import relight

class Stuck:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index > 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() if index % 2 else ())
            time.sleep(600)
        return index

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)
    method, workers = sys.argv[1], int(sys.argv[2])
    batches = iter(relight.DataLoader(Stuck(), num_workers=workers, multiprocessing_context=method))
    os.killpg(0, signal.SIGTERM)
    next(batches)
    print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
    sys.stdin.readline()
"""


@pytest.mark.parametrize(
    ("method", "count", "killed"), [("fork", 2, False), ("spawn", 1, True), ("forkserver", 1, True)]
)
def test_workers_survive_a_signal_while_starting_and_end_with_their_parent(tmp_path, method, count, killed):
    script = Path(tmp_path, "script.py")
    script.write_text(SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, script, method, str(count)], start_new_session=True, **pipes) as parent:
        try:
            workers = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
            assert len(workers) == count
            if killed:
                parent.kill()
            parent.communicate(b"\n", timeout=60)
            assert parent.returncode == (-signal.SIGKILL if killed else 0)
            assert gone(workers)
        except BaseException:
            os.killpg(parent.pid, signal.SIGKILL)
            raise


PREEMPTED = """
import multiprocessing, os, signal, sys, time
import relight

multiprocessing.set_start_method("forkserver")
other = multiprocessing.Process(target=time.sleep, args=(600,))
other.start()
loader = relight.DataLoader(range(100), num_workers=1)
with relight.Checkpointer(sys.argv[1], {"loader": loader}) as checkpointer:
    for step, _ in enumerate(loader, 1):
        if step == 1:
            os.killpg(0, signal.SIGUSR1)
            other.join()  # The script's other processes still get the signal.
        if step == 50:
            checkpointer.maybe_save(step)
"""


def test_preemption_is_saved_although_it_ends_the_scripts_fork_server(tmp_path):
    command = [sys.executable, "-c", PREEMPTED, tmp_path]
    done = subprocess.run(command, start_new_session=True, capture_output=True, text=True, timeout=120)
    assert [checkpoint.step for checkpoint in relight.list_checkpoints(tmp_path)] == [50], done.stderr


def test_forked_process_leaves_the_workers_of_a_dropped_loader_alone(ranks):
    def errors_in_a_fork():
        gc.disable()
        cycle = [relight.DataLoader(range(4), num_workers=1, persistent_workers=True)]
        cycle.append(cycle)
        list(cycle[0])
        del cycle
        pid = os.fork()
        if pid == 0:
            errors = []
            sys.unraisablehook = errors.append
            gc.collect()
            os._exit(len(errors))
        return os.waitpid(pid, 0)[1]

    assert ranks.run(1, errors_in_a_fork) == [0]


def test_wrapped_loader_and_signal_mask_are_left_as_they_were():
    inner = Subclass(Augmented(4), num_workers=1)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ()), multiprocessing.active_children()
    list(relight.resumable(inner))
    list(relight.DataLoader(Augmented(4), num_workers=1))
    assert inner.worker_init_fn is None
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == before[0]
    assert set(multiprocessing.active_children()) <= set(before[1])
