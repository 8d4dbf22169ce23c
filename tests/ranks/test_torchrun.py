"""One whole story under the real launcher, with the example that the docs point to."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from support.layouts import assert_equal
from support.ranks import torchrun

import relight

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "fsdp2.py")

# Runs the example. In the job's first life, rank 1 is killed in the 14th update.
UNLUCKY = f"""
import itertools, os, runpy, signal
from torch.optim.optimizer import register_optimizer_step_pre_hook

if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    steps = itertools.count(1)
    register_optimizer_step_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 14 else None)
runpy.run_path({EXAMPLE!r}, run_name="__main__")
"""


def example(directory, epochs):
    dist.destroy_process_group()  # the example makes its own, on the fixture's store
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    sys.argv = [EXAMPLE, str(directory), "--epochs", str(epochs)]
    runpy.run_path(EXAMPLE, run_name="__main__")


@pytest.mark.slow
def test_job_that_loses_a_worker_restarts_and_ends_as_an_unbroken_one(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script, broken, unbroken = tmp_path / "unlucky.py", tmp_path / "broken", tmp_path / "unbroken"
    script.write_text(UNLUCKY)
    torchrun(script, broken, "--epochs", 2, options=["--max-restarts=1", "--monitor-interval=0.1"])
    ranks.run(2, example, unbroken, 2)
    assert [start["step"] for start in relight.open(broken).history] in ([0, 8], [0, 12])
    assert relight.open(broken).step == 20
    assert_equal(relight.open(broken).read("model"), relight.open(unbroken).read("model"))

    with pytest.warns(relight.CheckpointWarning, match="restored on 3"):
        ranks.run(3, example, broken, 3)
    assert (relight.open(broken).step, relight.open(broken).history[-1]["world_size"]) == (30, 3)
