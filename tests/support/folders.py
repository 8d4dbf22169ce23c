"""Looking at a run's files, and harming them."""

import contextlib
import os
import threading
from pathlib import Path

import torch

import relight


def steps(run):
    return [checkpoint.step for checkpoint in relight.list_checkpoints(run)]


def step_folder(run, step):
    return Path(run, f"step-{step:08d}")


def data_file(folder, component="model"):
    return next(Path(folder).glob(f"{component}-*"))


def flip_bit(path, position=-1, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


def listing(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextlib.contextmanager
def held_writes(monkeypatch):
    """No background save starts writing before the `with` ends."""
    gate = threading.Event()
    run = threading.Thread.run

    def run_when_let(thread):
        if thread.name == "relight-save":
            gate.wait()
        run(thread)

    monkeypatch.setattr(threading.Thread, "run", run_when_let)
    try:
        yield
    finally:
        gate.set()


def wait_for_threads():
    """Returns once relight's background threads have ended. Unlike `wait`, it leaves their errors where they are."""
    while running := [thread for thread in threading.enumerate() if thread.name.startswith("relight-")]:
        try:
            running[0].join()
        except RuntimeError:  # It is listed, and hasn't quite started.
            continue


def before_publishing(monkeypatch, action):
    """Calls `action(folder)` on the writing thread, just before a checkpoint on a disk gets its root file."""
    replace = os.replace

    def publish(source, target):
        if Path(target).name == "checkpoint.json":
            action(Path(target).parent)
        replace(source, target)

    monkeypatch.setattr(os, "replace", publish)


def stamped_run(run, numbers, **options):
    """Resumes a run and saves these steps, each with its own number in `w`. A dict gives each step a loss too."""
    state = {"w": torch.zeros(100)}
    with relight.Checkpointer(run, state, signals=(), **options) as checkpointer:
        checkpointer.resume()
        for step in numbers:
            state["w"].fill_(step)
            checkpointer.save(step, metrics={"loss": numbers[step]} if isinstance(numbers, dict) else None)


def stamps(run):
    """The number that each checkpoint of a `stamped_run` really holds."""
    return [int(checkpoint.read("w")[0]) for checkpoint in relight.list_checkpoints(run)]
