"""How time and memory grow with the number of tensors, the size of the state, and the length of the run."""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from unittest import mock

import psutil
import torch
import xxhash

import relight
from benchmarks import contestants, report
from benchmarks.workloads import build, sync, tensors_of

GPT2_BYTES = 1.5e9


def fingerprint(tensors):
    """In place of a second copy to compare with, for which there is no room."""
    return [xxhash.xxh3_128_digest(tensor.numpy()) for tensor in tensors]


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(workload, scale):
    state = dict(zip(("model", "optimizer"), build(workload, int(scale)), strict=True))
    tensors = tensors_of(*state.values())
    figures = {"tensors": len(tensors), "gigabytes": sum(tensor.nbytes for tensor in tensors) / 1e9}
    expected, before = fingerprint(tensors), psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as root:
        with relight.Checkpointer(root, state, keep=1) as checkpointer:
            stall, write = min((timed(lambda n=n: checkpointer.save(n)), timed(checkpointer.wait)) for n in range(3))
        extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        del tensors
        state["optimizer"].state.clear()
        for parameter in state["model"].parameters():
            parameter.data.zero_()
        sync(root, evict=True)
        resume = timed(lambda: relight.restore(state, root))
    if fingerprint(tensors_of(*state.values())) != expected:
        raise AssertionError("what was restored isn't what was saved")
    return figures | {"stall": stall, "durable": stall + write, "resume": resume, "extra_gigabytes": extra / 1e9}


def long_run(folder, count):
    """Makes a run of `count` tiny checkpoints, with the even steps from 2 on, and returns its state."""
    state = {"w": torch.zeros(100)}
    with mock.patch.object(os, "fsync", int), relight.Checkpointer(folder, state, background=False) as checkpointer:
        for number in range(1, count + 1):
            checkpointer.save(2 * number, metrics={"loss": 1 / number})
    os.sync()
    return state


def first_mirror(count):
    """The time that a run of `count` checkpoints takes to resume, save and close when it is first given a mirror."""
    with tempfile.TemporaryDirectory() as root:
        state = long_run(f"{root}/run", count)
        began, cpu_began = time.perf_counter(), time.process_time()
        with relight.Checkpointer(f"{root}/run", state, mirror=f"{root}/mirror") as checkpointer:
            checkpointer.save(checkpointer.resume().step + 1)
        figures = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu_began}
        if len(relight.list_checkpoints(f"{root}/mirror")) != count + 1:
            raise AssertionError("the mirror lacks checkpoints")
    return figures


def pruning_save(count):
    """The median time of a durable save that prunes the one before it, in a run that keeps `count` checkpoints."""
    keep = [relight.Last(1), relight.Every(2), relight.Best("loss")]
    seconds, cpu_seconds = [], []
    with tempfile.TemporaryDirectory() as root:
        with relight.Checkpointer(root, long_run(root, count), keep=keep) as checkpointer:
            first = checkpointer.resume().step + 1
            for step in range(first, first + 42, 2):
                began, cpu_began = time.perf_counter(), time.process_time()
                checkpointer.save(step, metrics={"loss": 2.0})
                checkpointer.wait()
                seconds.append(time.perf_counter() - began)
                cpu_seconds.append(time.process_time() - cpu_began)
        if len(relight.list_checkpoints(root)) != count + 1:
            raise AssertionError("the run doesn't hold what its policy keeps")
    return {"seconds": statistics.median(seconds), "cpu_seconds": statistics.median(cpu_seconds)}


def long_runs():
    rows = []
    print(f"{'':14}{'checkpoints':>12}{'seconds':>9}{'of CPU':>9}")
    for work, counts in ((first_mirror, (100, 400)), (pruning_save, (100, 10_000))):
        for count in counts:
            figures = work(count)
            rows.append({"work": work.__name__, "checkpoints": count, **figures})
            print(f"{work.__name__:14}{count:12}{figures['seconds']:9.4f}{figures['cpu_seconds']:9.4f}", flush=True)
    report.record("long_runs", {"rows": rows})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="go on until the state and its snapshot fill the memory")
    parser.add_argument("--long-runs", action="store_true", help="measure only what grows with the length of the run")
    arguments = parser.parse_args()
    long_runs()
    if arguments.long_runs:
        return
    fits = max(1, int((psutil.virtual_memory().available - 2e9) / (2 * GPT2_BYTES)))
    largest = fits if arguments.large else min(fits, 3)
    rows = []
    print(f"{'tensors':>9}{'GB':>9}{'stall':>9}{'durable':>9}{'resume':>9}{'extra GB':>9}")
    for workload, scales in (("many", (1, 3, 10)), ("gpt2", sorted({1, (1 + largest) // 2, largest}))):
        for scale in scales:
            rows.append(contestants.in_own_process("benchmarks.growth", workload, scale))
            count, *rest = rows[-1].values()
            print(f"{count:9}" + "".join(f"{value:9.3f}" for value in rest), flush=True)
    report.record("growth", {"rows": rows})


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[2:]))) if "--measure" in sys.argv else main()
