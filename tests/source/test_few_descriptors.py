"""What was saved under a low `ulimit -n` can be read in every way under the same limit."""

import contextlib
import os
import resource

import pytest
import torch
from support.converting import convert

import relight

COMPONENTS = 70  # Each has a file, which is large enough to be opened a second time for direct I/O.


def filled(scale):
    return {f"part{number}": {"w": torch.full((66_000,), float(number * scale))} for number in range(COMPONENTS)}


def assert_filled(state):
    for name, part in filled(1).items():
        assert torch.equal(state[name]["w"], part["w"])


@contextlib.contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(("count", "options"), [(120, {"incremental": True}), (24, {"compress": True})])
def test_a_run_is_resumed_verified_loaded_and_converted(count, options, tmp_path):
    with descriptors_left(count):
        with relight.Checkpointer(tmp_path / "run", filled(1), **options) as checkpointer:
            checkpointer.save(1)
        with relight.Checkpointer(tmp_path / "run", live := filled(0), **options) as checkpointer:
            assert checkpointer.resume().step == 1
        assert_filled(live)
        relight.open(tmp_path / "run").verify()
        assert_filled(relight.load(tmp_path / "run"))
        for to in ("relight", "torch"):
            convert(tmp_path / "run", tmp_path / to, to)
            assert_filled(relight.load(tmp_path / to))


def test_many_shards_of_another_format_are_read(tmp_path):
    weights = {name: part["w"] for name, part in filled(1).items()}
    relight.save({"model": weights}, tmp_path / "ours")
    with descriptors_left(24):
        convert(tmp_path / "ours", tmp_path / "hub", "safetensors", shard_size=1)
        relight.open(tmp_path / "hub").verify()
        loaded = relight.load(tmp_path / "hub")
    assert all(torch.equal(loaded[name], weight) for name, weight in weights.items())


def test_a_bucket_is_read(bucket):
    with descriptors_left(120):
        relight.save(filled(1), bucket)
        relight.restore(live := filled(0), bucket)
        relight.open(bucket).verify()
    assert_filled(live)
