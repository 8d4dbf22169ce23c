import pytest
import torch
from support.foreign import trained

import relight


@pytest.fixture
def live():
    return trained()


@pytest.fixture
def ours(live, tmp_path):
    """A checkpoint of `live` at step 2 of epoch 1."""
    relight.save(live, tmp_path / "ours", step=2, epoch=1)
    return tmp_path / "ours"


@pytest.fixture
def weights(tmp_path):
    """A bare state dict in a `torch.save` file."""
    torch.save({"a": torch.arange(4000.0), "b": torch.ones(3)}, tmp_path / "weights.pt")
    return tmp_path / "weights.pt"
