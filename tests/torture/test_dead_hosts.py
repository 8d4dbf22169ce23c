"""A host that falls silent is noticed long before the timeout, and one that is only busy is not taken for dead."""

import ctypes
import json
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support import hosts
from support.campaigns import report

import relight

pytestmark = [
    pytest.mark.skipif(os.environ.get("RELIGHT_TORTURE") != "1", reason="waits for real time-outs: make torture"),
    pytest.mark.timeout(300),
]
LONGER_THAN_ANY_SUSPICION = 15  # seconds


def job(rank, master, folder, victim, fate):
    dist.init_process_group("gloo", init_method=f"tcp://{master}:29500", rank=rank, world_size=3)
    state = {"w": torch.full((1000,), float(rank))}
    began = time.monotonic()
    try:
        with relight.Checkpointer(folder / str(rank), state, each_node=True, copies=2) as checkpointer:
            checkpointer.save(1)
            checkpointer.wait()
            dist.barrier()
            began = time.monotonic()
            if rank == victim and fate == "busy":
                ctypes.PyDLL(None).sleep(LONGER_THAN_ANY_SUSPICION)  # It holds the GIL.
            elif rank == victim:
                (folder / "stopping").touch()
                os.kill(os.getpid(), signal.SIGSTOP)
            checkpointer.save(2)
        outcome = "saved"
    except relight.RankError as error:
        outcome = str(error)
    (folder / f"outcome-{rank}").write_text(json.dumps([outcome, time.monotonic() - began]))
    time.sleep(300)  # Rank 0 has the store.


@pytest.mark.parametrize(("victim", "fate"), [(2, "unplugged"), (0, "unplugged"), (1, "busy")])
def test_the_others_notice_a_dead_host_and_wait_for_a_busy_one(ranks, tmp_path, victim, fate):
    if reason := hosts.why_not():
        pytest.skip(reason)
    with hosts.network(3) as (_, machines):
        for rank, host in enumerate(machines):
            host.start(job, rank, machines[0].address, tmp_path, victim, fate, log=tmp_path / "log")
        if fate == "unplugged":
            wait_for([tmp_path / "stopping"], tmp_path)
            machines[victim].unplug()
        files = [tmp_path / f"outcome-{rank}" for rank in range(3) if rank != victim]
        wait_for(files, tmp_path)
    for outcome, seconds in (json.loads(file.read_text()) for file in files):
        expected = (
            "saved" if fate == "busy" else ("can no longer be reached", "lost the process group's store")[not victim]
        )
        assert expected in outcome
        report(f"host {victim} {fate}", {"seconds until another rank had left": round(seconds)})


def wait_for(files, folder):
    deadline = time.monotonic() + 120  # a fifth of the timeout
    while not all(file.exists() for file in files):
        assert time.monotonic() < deadline, (folder / "log").read_text()
        time.sleep(0.05)
    time.sleep(0.1)
