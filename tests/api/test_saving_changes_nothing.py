"""Saving only looks at the state: what the user holds stays the same objects, with the same values."""

import pytest
import torch
from support.loading import draws, seed_all
from support.training import assert_same_state, trained_state

import relight


def through_a_checkpointer(**options):
    def save(state, folder):
        with relight.Checkpointer(folder, state, **options) as checkpointer:
            checkpointer.save(1)

    return save


SAVES = {
    "save": relight.save,
    "background": through_a_checkpointer(),
    "overlapped": through_a_checkpointer(overlap=True),
    "streamed": through_a_checkpointer(background=False, compress=True),
}


def identities(state):
    """What would show that an object, its class or its memory had been swapped for another."""
    moments = [value for values in state["optimizer"].state.values() for value in values.values()]
    tensors = [*state["model"].parameters(), *state["model"].buffers(), *moments]
    objects = [*state.values(), *state["model"].modules(), *tensors]
    return [(id(each), type(each)) for each in objects], [tensor.data_ptr() for tensor in tensors]


@pytest.mark.parametrize("how", SAVES)
def test_saving_swaps_no_object_and_draws_no_random_number(tmp_path, how):
    state = trained_state()
    loader = relight.DataLoader(torch.arange(8), 2, shuffle=True)
    everything = state | {"loader": loader}
    before = identities(everything)
    seed_all(0)
    expected = draws()
    seed_all(0)
    SAVES[how](everything, tmp_path)
    assert draws() == expected
    assert identities(everything) == before
    assert (loader.epoch, loader.position) == (0, 0)
    assert_same_state(state, trained_state())
