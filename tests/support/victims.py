"""What the processes of the fault campaigns do. They can import it from here, and not from a test."""

import contextlib
import itertools
import os
import random
import signal
import time

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import relight
from support.killing import note
from support.stamped import new_state, restamp, stamp_of


@contextlib.contextmanager
def _victim(journal):
    """Gives a state, and a function that writes in the journal for rank 0."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    state = new_state(mesh=init_device_mesh("cpu", (dist.get_world_size(),)) if dist.is_initialized() else None)
    if dist.is_initialized():
        dist.barrier()
    note(journal, "here")
    with contextlib.suppress(relight.RankError):
        yield state, lambda *words: rank or note(journal, *words)
    while True:
        signal.pause()


def train(journal, place, first, options):
    """Resumes, and then saves the stamps from `first` on: under a new step, or over the last."""
    rng = random.Random(first)
    with _victim(journal) as (state, say):

        def committed(checkpoint):
            say("durable", checkpoint.metrics["stamp"])
            say("doing", "pruning")

        checkpointer = relight.Checkpointer(place, state, on_commit=committed, **options)
        say("begin", "resuming")
        step = checkpointer.resume().step
        say("resumed", stamp_of(state))
        for stamp in itertools.count(first):
            restamp(state, stamp)
            is_new = not step or rng.random() < 0.6
            step += is_new
            say("begin", "saving" if is_new else "overwriting")
            checkpointer.save(step, metrics={"stamp": stamp})
            checkpointer.wait()
            if rng.random() < 0.2:
                say("doing", "recording")
                checkpointer.record(step, {"loss": 1.0})


def train_with_snapshots(journal, place, options):
    """Resumes, and goes on step by step. The stamp is the step."""
    with _victim(journal) as (state, say):
        checkpointer = relight.Checkpointer(
            place, state, on_commit=lambda checkpoint: say("durable", checkpoint.step), signals=(), **options
        )
        say("begin", "resuming")
        first = checkpointer.resume().step
        assert stamp_of(state) == first
        say("resumed", first)
        for step in itertools.count(first + 1):
            checkpointer.wait_snapshot()
            restamp(state, step)
            say("finished", step)
            say("begin", "stepping")
            checkpointer.maybe_save(step)


def overwrite(journal, place, first, options):
    with _victim(journal) as (state, say):
        for stamp in itertools.count(first):
            restamp(state, stamp)
            say("begin", "overwriting")
            relight.save(state, place, **options)
            say("durable", stamp)


def save_many(place, saves, one_folder):
    state = new_state(width=100)
    with relight.Checkpointer(place, state, keep=1) as checkpointer:
        for stamp in range(1, saves + 1):
            restamp(state, stamp)
            if one_folder:
                relight.save(state, place, metrics={"stamp": stamp})
            else:
                checkpointer.save(stamp * 2 // 3, metrics={"stamp": stamp})


def race(place, writer, one_folder, barrier, results):
    """Saves between two meetings at the barrier. The result is the stamp, or None if it was refused."""
    rng = random.Random(writer)
    for stamp in itertools.count(writer, 2):
        state = new_state(stamp, width=100)
        barrier.wait()
        time.sleep(rng.choice([0, rng.uniform(0, 0.02)]))
        try:
            if one_folder:
                relight.save(state, place)
            else:
                with relight.Checkpointer(place, state, keep=2) as checkpointer:
                    step = checkpointer.resume().step
                    restamp(state, stamp)
                    checkpointer.save(step + 1)
            results.put(stamp)
        except relight.RunConflictError:
            results.put(None)
        barrier.wait()


def train_with_workers(place, pipe):
    """One worker comes and goes. Sends the id of another, which stays."""
    with relight.Checkpointer(place, new_state(1), signals=None) as checkpointer:
        checkpointer.save(1)
        checkpointer.wait()
        loader = DataLoader([0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: os.getpid())
        list(loader)
        batches = iter(loader)
        pipe.send(next(batches))
        signal.pause()
