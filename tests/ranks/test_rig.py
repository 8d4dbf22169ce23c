"""Other tests can only fail if the rig hands on what happens in a rank."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from support.ranks import Died


def total():
    value = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(value)
    return int(os.environ["RANK"]), value


@pytest.mark.parametrize("n", [1, 4])
def test_results_come_back_by_rank(ranks, n):
    assert ranks.run(n, total) == [(rank, n * (n + 1) // 2) for rank in range(n)]


def test_a_failure_is_raised_with_its_rank_though_the_others_wait(ranks):
    def work():
        assert dist.get_rank() == 0
        dist.barrier()

    with pytest.raises(AssertionError, match="On rank 1 of 2"):
        ranks.run(2, work)


def test_outcomes_tell_results_errors_deaths_and_hangs_apart(ranks):
    ends = [lambda: "done", lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGKILL)]
    done, error, killed = ranks.outcomes(3, lambda: ends[dist.get_rank()]())
    assert (done, type(error), killed) == ("done", ZeroDivisionError, Died(-signal.SIGKILL))
    assert ranks.outcomes(1, time.sleep, 100, time_limit=0.2) == [Died(None)]
