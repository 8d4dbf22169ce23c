import random
import sys

import numpy as np
import pytest
import torch

from relight._torch import generators


def draws():
    return random.gauss(), random.random(), np.random.randn(), np.random.rand(), torch.randn(1).item()


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64])
def any_bit_generator(request):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(request.param(0))
    yield
    np.random.set_bit_generator(before)


def test_streams_go_on_with_their_cached_gaussians(any_bit_generator):
    generators.seed(0)
    draws()
    states = generators.capture()
    expected = draws(), draws()
    assert generators.restore(states) == []
    assert (draws(), draws()) == expected


def test_capturing_wakes_no_device():
    before = torch.cuda.is_initialized(), torch.xpu.is_initialized(), "torch_xla" in sys.modules
    generators.capture()
    assert (torch.cuda.is_initialized(), torch.xpu.is_initialized(), "torch_xla" in sys.modules) == before


def test_the_libraries_own_states_give_the_same_data():
    draws()
    built = generators.from_library_states(
        python=random.getstate(), numpy=np.random.get_state(), torch=torch.get_rng_state()
    )
    assert built == {name: generators.capture()[name] for name in ("python", "numpy", "torch")}


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_each_generator_that_is_not_restored_is_reported_and_the_rest_are_set():
    state = torch.zeros(16, dtype=torch.uint8)
    absent = generators.from_library_states(cuda=[state], xpu=state, mps=state) | {"quantum": 1, "torch": b"short"}
    python = generators.capture()["python"]
    expected = random.random()
    notes = generators.restore(absent | {"python": python})
    assert [note.split()[1] for note in notes] == ["cuda", "xpu", "mps", "quantum", "torch", "numpy"]
    assert random.random() == expected


def test_derived_streams_are_reproducible_and_differ_by_rank_and_by_checkpoint():
    def derived(states, rank):
        generators.derive(states, rank)
        return draws()

    earlier = generators.capture()
    draws()
    later = generators.capture()
    streams = [derived(states, rank) for states in (earlier, later) for rank in range(4)]
    assert streams[2] == derived(earlier, 2)
    assert all(len(set(column)) == 8 for column in zip(*streams, strict=True))


@pytest.mark.parametrize(
    ("stored", "was_current", "live", "current", "expected"),
    [
        ([3], 3, [1], 1, {3: 1}),
        ([3], 0, [1], 0, {3: 1}),  # `set_device` was never called.
        ([2, 3], 2, [0, 1], 0, {2: 0, 3: 1}),
        ([0, 3], 3, [1], 1, {0: 0, 3: 1}),  # A stray context on device 0.
        ([0, 3], 3, [0], 0, {0: 3, 3: 0}),
        ([0, 1], 0, [], 0, {0: 0, 1: 1}),
        ([0, 1], None, [1], 1, {0: 0, 1: 1}),  # Another tool's list of all devices.
    ],
)
def test_a_generator_follows_its_rank_to_another_device(stored, was_current, live, current, expected):
    assert generators.pair_devices(stored, was_current, live, current) == expected
