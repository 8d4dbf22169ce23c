"""Memory, threads and descriptors stay flat over many saves and restores, with the garbage collector off."""

import gc
import sys
import threading

import psutil
import pytest
import torch
from support.campaigns import report
from support.folders import wait_for_threads
from support.training import new_state, train

import relight

pytestmark = pytest.mark.timeout(3600)

WARM_UP = 30  # caches and free lists fill
MEGABYTES, OBJECTS = 8, 1000  # of growth that is noise, whatever the count of calls


def usage(is_last):
    process = psutil.Process()
    for thread in threading.enumerate():
        if thread.name == "relight-io":  # it has reported its work done, and may not have left yet
            thread.join(10)
    return {
        "kilobytes": process.memory_info().rss >> 10,
        # Only a collection empties the interpreter's free lists. What it finds would have been a leak.
        "objects": gc.collect() * is_last + sys.getallocatedblocks(),
        "threads": threading.active_count(),
        "descriptors": process.num_fds(),
    }


def growth(folder, operation, options, count):
    state = new_state() | {"history": [], "large": torch.ones(100_000)}
    train(state)
    options = options | ({"mirror": folder / "mirror"} if "mirror" in options else {})
    relight.save(state, folder / "one")
    with relight.Checkpointer(folder / "run", state, keep=2, **options) as checkpointer:
        checkpointer.save(0)
        act = {
            "save": lambda step: checkpointer.save(step, metrics={"loss": 1 / step}),
            "relight.save": lambda step: relight.save(state, folder / "one"),
            "restore": lambda step: relight.restore(state, folder / "one"),
            "load": lambda step: relight.load(folder / "one"),
        }[operation]
        gc.disable()
        marks = []
        for step in range(1, WARM_UP + count + 1):
            state["history"][:] = [0.5] * (step % 3)  # so that no plan is good for ever
            act(step)
            if step in (WARM_UP, WARM_UP + count):
                checkpointer.wait()
                wait_for_threads()
                marks.append(usage(is_last=bool(marks)))
    return {name: marks[1][name] - marks[0][name] for name in marks[0]}


CAMPAIGNS = {
    "background saves": (2000, "save", {}),
    "overlapped, incremental, mirrored saves": (300, "save", {"overlap": True, "incremental": True, "mirror": True}),
    "streamed, compressed saves": (300, "save", {"background": False, "compress": True}),
    "calls of relight.save": (300, "relight.save", {}),
    "restores": (500, "restore", {}),
    "loads": (500, "load", {}),
}


@pytest.mark.parametrize("name", CAMPAIGNS)
def test_nothing_grows(tmp_path, scale, ranks, name):
    count, operation, options = CAMPAIGNS[name]
    count = max(scale(count), 100)
    [grown] = ranks.run(1, growth, tmp_path, operation, options, count, time_limit=3000)
    report(f"growth over {count} {name}", grown)
    assert grown["threads"] <= 0 and grown["descriptors"] <= 0
    torchs = 3 * count if operation == "restore" else 0  # `Optimizer.load_state_dict` leaves a recursive closure
    assert grown["kilobytes"] < MEGABYTES << 10 and grown["objects"] < OBJECTS + torchs
