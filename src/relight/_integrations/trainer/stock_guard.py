"""Stops a Trainer that lacks `attach` from resuming one of our checkpoints.

Such a Trainer would load the weights, find no `optimizer.pt`, and go on with a new optimizer without a word. Before its
first update, it gives a part of `rng_state.pth` to `random.setstate`, which quotes what it can't use in its error. So
our folders have that file, with a message in the place of the state.

A stand-in for `optimizer.pt` or `trainer_state.json` would fail sooner, but subclasses and callbacks read those in a
run with `attach` too.
"""

import io

import torch

# Trainer reads the first in a single process, and the second on rank 0 of several.
_NAMES = ("rng_state.pth", "rng_state_0.pth")
_MESSAGE = """

This checkpoint was saved by relight, and Trainer alone would go on from it with a new optimizer. Either call
relight.transformers.attach(trainer) before train(), or resume from the folder that this command writes:

    relight convert THIS_CHECKPOINT NEW_FOLDER --to trainer

"""


def files() -> dict[str, bytes]:
    """The plain files that make stock Trainer raise."""
    buffer = io.BytesIO()
    torch.save({"python": (_MESSAGE,)}, buffer)
    return dict.fromkeys(_NAMES, buffer.getvalue())
