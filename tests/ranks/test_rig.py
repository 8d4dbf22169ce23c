"""Other tests can only fail if the rig hands on what happens in a rank or on a thread."""

import contextlib
import os
import signal
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from support.ranks import Died
from support.warned import background_warnings_raised

from relight import CheckpointWarning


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


def warn_on_a_thread():
    """Warns on a thread that swallows errors, as one does whose result nobody asks for."""

    def work():
        with contextlib.suppress(Exception):
            warnings.warn("unheard", CheckpointWarning, stacklevel=1)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.mark.parametrize("method", ["run", "outcomes"])
def test_a_warning_in_a_rank_fails_the_test(ranks, method):
    with pytest.raises(CheckpointWarning, match="On rank 1: unheard"):
        getattr(ranks, method)(2, lambda: dist.get_rank() == 1 and warn_on_a_thread())


def test_a_warning_on_a_background_thread_fails_the_test():
    with pytest.raises(CheckpointWarning, match="unheard"), background_warnings_raised():
        warn_on_a_thread()


def test_a_warning_that_is_expected_fails_nothing(ranks):
    def expect():
        with pytest.warns(CheckpointWarning, match="unheard"):
            warn_on_a_thread()

    expect()
    ranks.run(1, expect)
    with pytest.warns(CheckpointWarning, match="unheard"):
        ranks.run(1, warn_on_a_thread)
