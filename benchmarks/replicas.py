"""DDP with AdamW on 2 gloo ranks: a save's stall with and without `overlap`, and what a resume reads from the disk."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

import relight
from benchmarks import report
from benchmarks.ranks import WIDTH, launch
from benchmarks.workloads import check_equal, sync, tensors_of

ROUNDS = 7


def build(layers, trained):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": nn.parallel.DistributedDataParallel(model), "optimizer": optimizer}
    for _ in range(2 * trained):  # DDP regroups its gradients in the second step.
        state["model"](torch.randn(2, 1, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return state


def of_all_ranks(value, reduction):
    dist.all_reduce(total := torch.tensor(value, dtype=torch.float64), reduction)
    return total.item()


def stall(state, folder, overlap):
    """The median of how long the slower rank waits, once the arena is warm."""
    seconds = []
    with relight.Checkpointer(folder, state, keep=1, overlap=overlap) as checkpointer:
        for step in range(1 + ROUNDS):
            dist.barrier()
            began = time.perf_counter()
            checkpointer.save(step)
            own = time.perf_counter() - began
            checkpointer.wait()
            seconds.append(of_all_ranks(own, dist.ReduceOp.MAX))
    return statistics.median(seconds[1:])


def resume(state, folder):
    """The seconds that a cold resume takes, and the bytes that all ranks fetch from the disk, in bytes stored."""
    sync(folder, evict=True)
    dist.barrier()
    before = psutil.Process().io_counters().read_bytes
    began = time.perf_counter()
    with relight.Checkpointer(folder, state) as checkpointer:
        path = Path(checkpointer.resume().path)
    seconds = of_all_ranks(time.perf_counter() - began, dist.ReduceOp.MAX)
    read = of_all_ranks(psutil.Process().io_counters().read_bytes - before, dist.ReduceOp.SUM)
    return seconds, read / sum(file.stat().st_size for file in path.iterdir())


def measure(folder, layers):
    state = build(layers, trained=True)
    figures = {
        "stall, s": stall(state, folder / "plain", overlap=False),
        "stall with overlap, s": stall(state, folder / "overlap", overlap=True),
    }
    figures["stall with overlap, in stalls without"] = figures["stall with overlap, s"] / figures["stall, s"]
    fresh = build(layers, trained=False)
    figures["resume, s"], figures["bytes read, in bytes stored"] = resume(fresh, folder / "overlap")
    check_equal(tensors_of(*fresh.values()), tensors_of(*state.values()))
    if dist.get_rank() == 0:
        (folder / "figures.json").write_text(json.dumps(figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="85 MB of state each")
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as scratch:
        launch(2, measure, Path(scratch), layers)
        figures = json.loads(Path(scratch, "figures.json").read_text())
    for name, value in figures.items():
        print(f"{name:40}{value:8.4f}")
    report.record("replicas", {"layers": layers, **figures})


if __name__ == "__main__":
    main()
