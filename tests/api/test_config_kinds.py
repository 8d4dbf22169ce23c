"""`config=` takes the usual kinds of settings, and they come back as plain data."""

import functools
import types

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

import relight


class Settings(msgspec.Struct):
    lr: float = 0.1


class LikeConfigDict:
    def to_dict(self):
        return {"lr": 0.1}


class Registered:
    lr = 0.1


relight.register(Registered, encode=lambda value: {"lr": value.lr}, decode=lambda _: Registered())

RECORDS = {
    "SimpleNamespace": lambda: types.SimpleNamespace(lr=0.1),
    "pydantic": lambda: pytest.importorskip("pydantic").create_model("Settings", lr=(float, 0.1))(),
    "attrs": lambda: pytest.importorskip("attrs").make_class("Settings", ["lr"], slots=True)(0.1),
    "msgspec": Settings,
    "to_dict": LikeConfigDict,
    "registered": Registered,
}


def stored(config, folder):
    """Returns the config as a reader finds it, after making sure that a resume sees no change in it."""
    with relight.Checkpointer(folder, {"step": 1}, config=config) as checkpointer:
        checkpointer.save(1)
    with relight.Checkpointer(folder, {"step": 1}, config=config) as checkpointer:
        assert checkpointer.resume().notes == []
    return relight.open(folder).config


@pytest.mark.parametrize("kind", RECORDS)
def test_record_comes_back_as_a_dict_at_any_depth(tmp_path, kind):
    assert stored(RECORDS[kind](), tmp_path / "top") == {"lr": 0.1}
    assert stored({"inner": [RECORDS[kind]()]}, tmp_path / "inner") == {"inner": [{"lr": 0.1}]}


def test_code_is_stored_by_name_and_no_private_type_shows(tmp_path):
    config = {
        "class": nn.ReLU,
        "functions": [nn.functional.silu, torch.relu, len],
        "partial": functools.partial(nn.LayerNorm, eps=0.5),
        "module": nn.GELU(),
        "dtypes": [np.dtype("<f4"), torch.bfloat16],
    }
    assert stored(config, tmp_path) == {
        "class": "torch.nn.modules.activation.ReLU",
        "functions": ["torch.nn.functional.silu", "torch.relu", "len"],
        "partial": {"function": "torch.nn.modules.normalization.LayerNorm", "args": [], "keywords": {"eps": 0.5}},
        "module": "GELU",
        "dtypes": ["<f4", torch.bfloat16],
    }


def test_transformers_config_is_stored_whole(tmp_path):
    config = stored(pytest.importorskip("transformers").GPT2Config(n_layer=3, mine=5), tmp_path)
    assert (config["model_type"], config["n_layer"], config["mine"]) == ("gpt2", 3, 5)


def test_secret_of_a_pydantic_model_stays_hidden(tmp_path):
    pydantic = pytest.importorskip("pydantic")
    model = pydantic.create_model("Settings", token=(pydantic.SecretStr, ...))(token="hidden")
    assert set(stored(model, tmp_path)["token"]) == {"*"}
