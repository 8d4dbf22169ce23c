"""A generator's state that is out of range never reaches a live generator."""

import contextlib
import random
import struct

import numpy as np
import pytest
import torch

import relight


@contextlib.contextmanager
def skipped_if_numpy_refuses():
    try:
        yield
    except ValueError:
        pytest.skip("This NumPy checks the range itself, so the bad state can't be made.")


def numpy_with(generator, change):
    state = generator.state
    change(state)
    with skipped_if_numpy_refuses():
        generator.state = state
    return np.random.Generator(generator)


def torch_state_past_its_words():
    data = bytearray(torch.Generator().get_state().numpy().tobytes())
    struct.pack_into("=iiQ", data, 8, 600, 1, 600)
    return torch.frombuffer(data, dtype=torch.uint8)


def python_of_zeros():
    generator = random.Random()
    generator.setstate((3, (0,) * 625, None))
    return generator


def twister_at(position):
    generator = np.random.RandomState(0)
    with skipped_if_numpy_refuses():
        generator.set_state(("MT19937", generator.get_state()[1], position))
    return generator


BAD = {
    "RandomState": (lambda: twister_at(10**8), np.random.RandomState),
    "MT19937": (
        lambda: numpy_with(np.random.MT19937(), lambda state: state["state"].update(pos=-5)),
        lambda: np.random.Generator(np.random.MT19937()),
    ),
    "Philox": (
        lambda: numpy_with(np.random.Philox(), lambda state: state.update(buffer_pos=-(10**8))),
        lambda: np.random.Generator(np.random.Philox()),
    ),
    "PCG64": (
        lambda: numpy_with(np.random.PCG64(), lambda state: state["state"].update(inc=0)),
        np.random.default_rng,
    ),
    "torch": (torch_state_past_its_words, torch.Generator),
    "torch, too short": (lambda: torch.zeros(3, dtype=torch.uint8), torch.Generator),
    "python": (python_of_zeros, random.Random),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_state_of_a_component_is_refused_before_anything_changes(tmp_path, kind):
    bad, fresh = BAD[kind]
    relight.save({"weight": torch.ones(1), "generator": bad()}, tmp_path)
    state = {"weight": torch.zeros(1), "generator": fresh()}
    with pytest.raises(relight.StateMismatchError, match=r"generator +its state is not valid"):
        relight.restore(state, tmp_path)
    assert state["weight"].item() == 0


def test_bad_state_of_a_global_generator_is_reported_and_not_taken(tmp_path):
    try:
        np.random.set_state(twister_at(10**8).get_state())
        relight.save({"step": 1}, tmp_path)
    finally:
        np.random.seed(3)
    restored = relight.restore({"step": 0}, tmp_path, rng=True)
    assert not restored.exact
    assert "position is 100000000" in restored.notes[0]
    assert np.random.rand() == np.random.RandomState(3).rand()


def test_bad_state_inside_a_loader_is_refused(tmp_path):
    def build(generator):
        sampler = torch.utils.data.SequentialSampler(range(4))
        sampler.generator = generator
        return {"loader": relight.resumable(torch.utils.data.DataLoader(range(4), sampler=sampler))}

    relight.save(build(twister_at(10**8)), tmp_path)
    with pytest.raises(relight.StateMismatchError, match="position is 100000000"):
        relight.restore(build(np.random.RandomState()), tmp_path)


@pytest.mark.parametrize("draws", [0, 1, 623, 624, 625])
def test_every_true_position_is_accepted(tmp_path, draws):
    def build():
        return {"torch": torch.Generator(), "numpy": np.random.RandomState(), "philox": np.random.Philox()}

    old, new = build(), build()
    for _ in range(draws):
        torch.rand((), generator=old["torch"]), old["numpy"].bytes(4), old["philox"].random_raw()
    relight.save(old, tmp_path)
    assert relight.restore(new, tmp_path).exact
    assert torch.equal(old["torch"].get_state(), new["torch"].get_state())
    assert (old["numpy"].rand(), old["philox"].random_raw()) == (new["numpy"].rand(), new["philox"].random_raw())
