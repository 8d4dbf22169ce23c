"""The stall of a run's first save, a few steps after `resume()`, beside that of its later saves.

The first `maybe_save` after `resume()` gets ready for it, so the time that this takes is given too.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time

import torch

import relight
from benchmarks import contestants, report
from benchmarks.workloads import build

STEPS = 5  # before each save
LATER_SAVES = 5
PROCESSES = 3  # A process has only one first save.


def train_step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 1e-3)
    optimizer.step()
    optimizer.zero_grad()


def measure(workload, folder):
    """Begins a run, or goes on with the one in `folder`. The optimizer has no state before `resume()`."""
    model, optimizer = build(workload, trained=False)
    stalls = []
    with relight.Checkpointer(folder, {"model": model, "optimizer": optimizer}, every=STEPS, keep=1) as checkpointer:
        step = checkpointer.resume().step
        while len(stalls) <= LATER_SAVES:
            train_step(model, optimizer)
            step += 1
            began = time.perf_counter()
            has_saved = checkpointer.maybe_save(step)
            seconds = time.perf_counter() - began
            if has_saved:
                stalls.append(seconds)
                checkpointer.wait()
            elif step % STEPS == 1 and not stalls:
                preparing = seconds
    return {"preparing, s": preparing, "first, s": stalls[0], "later, s": statistics.median(stalls[1:])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mini", "many"], help="of mini, many and gpt2")
    figures = {}
    for workload in parser.parse_args().workloads:
        runs = {"new": [], "resumed": []}
        for _ in range(PROCESSES):
            with tempfile.TemporaryDirectory() as folder:
                for found in runs.values():
                    found.append(contestants.in_own_process("benchmarks.first_save", workload, folder))
        for start, found in runs.items():
            row = {name: statistics.median(run[name] for run in found) for name in found[0]}
            row["first, in later ones"] = row["first, s"] / row["later, s"]
            figures[f"{workload}, {start}"] = row
            print(f"{workload + ', ' + start:16}", "  ".join(f"{name} {value:.4f}" for name, value in row.items()))
    report.record("first_save", figures)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[2:]))) if "--measure" in sys.argv else main()
