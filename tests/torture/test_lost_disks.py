"""Nodes that copy and prune at their own pace are killed, one loses its disk, and the ranks change places."""

import collections
import itertools
import os
import random
import shutil
import signal
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from support.campaigns import noting, report

import relight
from relight._native.copier import Copier
from relight._run.peers import Peers

pytestmark = [
    pytest.mark.skipif(os.environ.get("RELIGHT_TORTURE") != "1", reason="starts many jobs: make torture"),
    pytest.mark.timeout(1800),
]


KILLS = 30


def life(disks, options, seed, is_first):
    """Resumes, checks the values, and saves until it is killed. Each copy takes a random time."""
    rank = dist.get_rank()
    rng = random.Random(f"{seed} {rank}")
    warnings.simplefilter("ignore")
    state = {"own": torch.zeros(1000), "shared": torch.zeros(1000)}

    def checkpointer():
        return relight.Checkpointer(disks[rank], state, each_node=True, keep=1, signals=(), timeout=60, **options)

    def save(run, step):
        state["own"].fill_(10 * step + rank)
        state["shared"].fill_(step)
        run.save(step)

    with checkpointer() as run:
        restored = run.resume()
        step = restored.step
        if not is_first:
            assert restored.exact and restored.path, restored
            assert (state["own"] == 10 * step + rank).all() and (state["shared"] == step).all()
        save(run, step + 1)  # The end of the `with` gives it all of its copies.
    dist.barrier()
    (disks[0].parent / f"step-{rank}").write_text(f"{step} {step + 1}")

    for owner, name in ((Copier, "copy_files"), (Peers, "copy")):
        copy = getattr(owner, name)
        setattr(owner, name, lambda *arguments, copy=copy: time.sleep(rng.expovariate(20)) or copy(*arguments))
    with checkpointer() as run:
        run.resume()
        threading.Timer(rng.uniform(0, 1), os.kill, (os.getpid(), signal.SIGKILL)).start()
        for later in itertools.count(step + 2):
            save(run, later)
            if random.Random(later).random() < 0.3:
                save(run, later)


@pytest.mark.parametrize("kind", ["copies", "mirror"])
def test_a_lost_disk_never_loses_the_last_step_that_had_its_copies(ranks, tmp_path, kind):
    options = {"copies": {"copies": 2}, "mirror": {"mirror": tmp_path / "mirror"}}[kind]
    rng, counts = random.Random(kind), collections.Counter()
    disks = [tmp_path / f"disk-{number}" for number in range(3)]
    safe_step = 0
    for number in range(KILLS):
        with noting(f"life {number}"):
            for outcome in ranks.outcomes(3, life, disks, options, number, number == 0):
                if isinstance(outcome, BaseException) and not isinstance(outcome, relight.RankError):
                    raise outcome
            resumed, saved = map(int, (tmp_path / "step-0").read_text().split())
            assert resumed >= safe_step
        counts["resumed from a later step" if resumed > safe_step else "resumed from that step"] += 1
        safe_step = saved
        shutil.rmtree(rng.choice(disks))
        rng.shuffle(disks)
    report(f"{KILLS} kills and lost disks, with {kind}", counts)
