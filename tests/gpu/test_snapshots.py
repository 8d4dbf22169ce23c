"""Snapshots in `/dev/shm` of a state that is on a real GPU."""

import tempfile
from pathlib import Path

import pytest
import torch
from support.device_checks import assert_equal, copied, keep_busy, tensors_of, train, training_state
from support.snapshots import crashing

import relight

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = torch.device("cuda", 0)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_run_resumes_exactly_from_pinned_files(tmp_path, caplog, overlap):
    at_four = copied(train(training_state(DEVICE, 0), range(4)))
    unbroken = train(training_state(DEVICE, 0), range(8))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        state = training_state(DEVICE, 0)
        with crashing(tmp_path, state, Path(memory), every=4, overlap=overlap) as checkpointer:
            for step in range(6):
                keep_busy(DEVICE)
                train(state, [step], checkpointer.maybe_save)
        state = training_state(DEVICE, 1)
        with crashing(tmp_path, state, Path(memory)) as checkpointer:
            assert checkpointer.resume().step == 6
            assert_equal(train(state, range(6, 8)), unbroken)
    relight.restore(state, tmp_path)
    assert_equal(tensors_of(state), at_four)
    assert "Could not pin" not in caplog.text
