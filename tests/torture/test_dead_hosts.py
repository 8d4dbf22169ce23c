"""A host that falls silent is noticed long before the timeout, and one that is only busy is not taken for dead."""

import contextlib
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
LONGER_THAN_ANY_SUSPICION = 32  # seconds
OUTAGE = 13


@contextlib.contextmanager
def running(count, work, folder, *arguments, firewall=False):
    """Starts `work(rank, master, folder, *arguments)` on each of `count` new hosts, and yields those."""
    if reason := hosts.why_not():
        pytest.skip(reason)
    with hosts.network(count) as (_, machines):
        for rank, host in enumerate(machines):
            if firewall:
                host.block_high_ports()
            host.start(work, rank, machines[0].address, folder, *arguments, log=folder / "log")
        yield machines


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


@pytest.mark.parametrize(
    ("victim", "fate", "expected"),
    [
        (2, "unplugged", "can no longer be reached"),
        (0, "unplugged", "lost the process group's store"),
        (1, "busy", "saved"),
    ],
)
def test_the_others_notice_a_dead_host_and_wait_for_a_busy_one(ranks, tmp_path, victim, fate, expected):
    with running(3, job, tmp_path, victim, fate) as machines:
        if fate == "unplugged":
            wait_for([tmp_path / "stopping"], tmp_path)
            machines[victim].unplug()
        files = [tmp_path / f"outcome-{rank}" for rank in range(3) if rank != victim]
        wait_for(files, tmp_path)
    for outcome, seconds in (json.loads(file.read_text()) for file in files):
        assert expected in outcome
        report(f"host {victim} {fate}", {"seconds until another rank had left": round(seconds)})


def job_with_a_slow_rank(rank, master, folder):
    dist.init_process_group("gloo", init_method=f"tcp://{master}:29500", rank=rank, world_size=3)
    with relight.Checkpointer(folder / "run", {"w": torch.ones(3)}) as checkpointer:
        checkpointer.save(1)
        checkpointer.wait()
        if rank == 1:
            (folder / "slow").touch()
            time.sleep(OUTAGE + 3)
        checkpointer.save(2)
    (folder / f"saved-{rank}").touch()
    time.sleep(300)


def test_a_network_that_is_away_for_a_while_ends_no_job(ranks, tmp_path):
    with running(3, job_with_a_slow_rank, tmp_path) as machines:
        wait_for([tmp_path / "slow"], tmp_path)
        machines[0].unplug()  # It has the store, which rank 2 is asking, and it is waiting for the others itself.
        time.sleep(OUTAGE)
        machines[0].plug_in()
        wait_for([tmp_path / f"saved-{rank}" for rank in range(3)], tmp_path)


def job_that_reaches_only_the_store(rank, master, folder):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 - a back end with no network, in NCCL's place

    store = dist.TCPStore(master, 29500, 2, is_master=rank == 0)
    dist.init_process_group("fake", store=store, rank=rank, world_size=2)
    state = {"w": torch.full((1000,), float(rank))}
    with relight.Checkpointer(folder / str(rank), state, each_node=True) as checkpointer:
        checkpointer.save(1)
        time.sleep(6 * rank)
        checkpointer.save(2)
    state["w"].fill_(-1)
    with relight.Checkpointer(folder / str(1 - rank), state, each_node=True) as checkpointer:
        assert checkpointer.resume().exact and state["w"][0] == rank
    (folder / f"resumed-{rank}").touch()
    time.sleep(300)


def test_a_firewall_between_the_hosts_neither_ends_nor_hangs_a_job(ranks, tmp_path):
    with running(2, job_that_reaches_only_the_store, tmp_path, firewall=True):
        wait_for([tmp_path / f"resumed-{rank}" for rank in range(2)], tmp_path)
    assert "through the process group's store" in (tmp_path / "log").read_text()


def wait_for(files, folder):
    deadline = time.monotonic() + 120  # a fifth of the timeout
    while not all(file.exists() for file in files):
        assert time.monotonic() < deadline, (folder / "log").read_text()
        time.sleep(0.05)
    time.sleep(0.1)
