"""The checks in `support/device_checks.py`: on this machine's accelerator if it has one, and else on the simulator."""

import pytest
import torch
from support import simulator
from support.device_checks import CHECKS

REAL = torch.accelerator.current_accelerator(check_available=True)


@pytest.mark.skipif(REAL is None, reason="needs a CUDA, XPU or MPS device")
@pytest.mark.parametrize("name", CHECKS)
def test_on_a_real_device(tmp_path, name):
    CHECKS[name](REAL, tmp_path)


@simulator.needed
@pytest.mark.parametrize("name", CHECKS)
def test_on_the_second_simulated_device_which_is_the_only_one_woken(ranks, tmp_path, name):
    def job():
        CHECKS[name](simulator.install(1), tmp_path)
        return torch.sim.contexts

    assert ranks.run(1, job) == [{1}]
