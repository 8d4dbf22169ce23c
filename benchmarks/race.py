"""Stall, durable save and cold resume, for relight, its peers and the floor."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import contestants, report
from benchmarks.workloads import build, check_equal, settle, sync, tensors_of

WORKLOADS = ["mini", "many", "gpt2"]


def measure(workload, name, device, rounds):
    rounds = int(rounds)
    model, optimizer = build(workload, device=device)
    live, seconds = tensors_of(model, optimizer), {"stall": [], "durable": [], "resume": []}
    with tempfile.TemporaryDirectory() as root:
        contestant = contestants.ALL[name](model, optimizer, Path(root))
        for step in range(1 + rounds):
            torch._foreach_mul_([tensor for tensor in live if tensor.dim()], 1.001)
            settle(device)
            began = time.perf_counter()
            contestant.save(step)
            settle(device)
            stall = time.perf_counter() - began
            contestant.wait()
            if step:  # the first warms the buffers
                seconds["durable"].append(time.perf_counter() - began)
                seconds["stall"].append(stall)
            sync(root, evict=True)  # Otherwise the peers that write through the page cache can fill the host's memory.
            if step < rounds:
                contestant.discard()
        for _ in range(rounds):
            seconds["resume"].append(time_resume(contestant, build(workload, trained=False, device=device), live))
        contestant.close()
    return {figure: statistics.median(values) for figure, values in seconds.items()}


def time_resume(contestant, fresh, expected):
    sync(contestant.root, evict=True)
    settle(contestant.device)
    began = time.perf_counter()
    contestant.resume(*fresh)
    settle(contestant.device)
    seconds = time.perf_counter() - began
    check_equal(tensors_of(*fresh), expected)
    return seconds


def race(workload, names, device, rounds):
    print(f"\n{workload:22}{'stall':>9}{'durable':>9}{'resume':>9}")
    rows = {}
    for name in contestants.installed(names):
        try:
            rows[name] = contestants.in_own_process("benchmarks.race", workload, name, device, rounds)
        except RuntimeError as error:
            if name not in contestants.PEERS:
                raise
            print(f"{name:22}failed: {str(error).splitlines()[-1]}")
            continue
        print(f"{name:22}" + "".join(f"{value:9.4f}" for value in rows[name].values()), flush=True)
    ours = rows["relight"]
    print(f"{'times the floor':22}" + "".join(f"{ours[k] / rows['floor'][k]:9.2f}" for k in ours))
    if peers := [rows[name] for name in rows if name in contestants.PEERS]:
        best = {k: min(peer[k] for peer in peers) for k in ours}
        print(f"{'faster than any peer':22}" + "".join(f"{best[k] / ours[k]:9.2f}" for k in ours))
        print(f"{'  with overlap':22}{best['stall'] / rows['relight, overlap']['stall']:9.2f}")
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="where the state is, such as cuda; a GPU races only gpt2")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, help="5, or 2 on a GPU")
    options = parser.parse_args()
    device = torch.device(options.device)
    on_host = device.type == "cpu"
    if not (on_host or torch.get_device_module(device).is_available()):
        parser.error(f"this machine has no {device.type} device")
    rounds = options.rounds or (5 if on_host else 2)

    figures = {}
    for workload in options.workloads or (WORKLOADS if on_host else ["gpt2"]):
        figures[workload] = race(workload, contestants.ALL, device, rounds)
    if not on_host:
        card = torch.get_device_module(device).get_device_name(device)
        print(f"\nOn {card}, with torch {torch.__version__}, writing to {tempfile.gettempdir()}.")
        report.record(f"race_{device.type}", figures, accelerator=card)
    elif not options.workloads:  # The chart needs them all.
        report.record("race", figures)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[2:]))) if "--measure" in sys.argv else main()
