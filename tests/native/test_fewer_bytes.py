import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.folders import data_file, flip_bit, step_folder
from support.training import assert_same
from torch import nn

import relight
from relight import Checkpointer
from relight._native import compression


def adapted():
    torch.manual_seed(0)
    return nn.ModuleDict({"base": nn.Linear(1000, 1000).requires_grad_(False), "adapter": nn.Linear(10, 10)})


def space(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}.values())


@pytest.mark.parametrize("options", [{}, {"background": False}, {"compress": True}])
def test_frozen_weights_are_linked_across_saves_and_restarts(tmp_path, options):
    run = tmp_path / "run"
    for first in (1, 3):
        model = adapted()
        with Checkpointer(run, {"model": model}, incremental=True, **options) as checkpointer:
            checkpointer.resume()
            for step in (first, first + 1):
                model.adapter.weight.data += 1
                checkpointer.save(step)
    assert checkpointer.stats["total_bytes"] < 0.05 * space(run) < 0.05 * 1.1 * space(step_folder(run, 1))
    shutil.move(step_folder(run, 4), tmp_path / "alone")
    shutil.rmtree(run)
    assert_same(relight.load(tmp_path / "alone")["model"], model.state_dict())


def test_a_change_that_moves_no_version_counter_is_still_written(tmp_path):
    model = adapted()
    with Checkpointer(tmp_path, {"model": model}, incremental=True, keep=1) as checkpointer:
        checkpointer.save(1)
        model.base.weight.numpy()[999, 999] = 5
        checkpointer.save(2)
    assert relight.load(tmp_path)["model"]["base.weight"][999, 999] == 5


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 0.86), (torch.bfloat16, 0.70)])
def test_compression_shrinks_weights_and_loses_nothing(tmp_path, dtype, most):
    weights = (torch.randn(3_000_000) * 0.02).to(dtype)
    relight.save({"model": weights}, tmp_path / "c", compress=True)
    assert data_file(tmp_path / "c").stat().st_size < most * weights.nbytes
    assert torch.equal(relight.load(tmp_path / "c")["model"], weights)
    assert '"features": ["compression"]' in (tmp_path / "c" / "checkpoint.json").read_text()
    flip_bit(data_file(tmp_path / "c"), 1_000_000)
    with pytest.raises(relight.CorruptCheckpointError):
        relight.load(tmp_path / "c")


def test_a_block_that_does_not_shrink_is_stored_raw():
    noise = memoryview(torch.randint(256, (100_000,), dtype=torch.uint8).numpy())
    assert compression.compress(noise, "4r") == (compression.RAW, noise)


@given(st.binary(max_size=40), st.integers(1, 300), st.sampled_from(["1", "2", "4", "8", "2r", "4r"]))
def test_any_block_comes_back(pattern, repeats, planes):
    block = memoryview(pattern * repeats)
    stored_as, packed = compression.compress(block, planes)
    back = memoryview(bytearray(len(block)))
    compression.decompress(memoryview(packed), stored_as, back)
    assert back == block
