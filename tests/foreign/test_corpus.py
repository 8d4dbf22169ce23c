"""Checkpoints that the real tools wrote, against the values that those tools held."""

import collections
import hashlib
import json
from pathlib import Path

import pytest
import torch
from support.foreign import tensors_in

import relight

CASES = sorted(path.parent.name for path in Path(__file__).resolve().parents[3].glob("shared/corpus/*/expected.json"))


@pytest.fixture(params=CASES or ["none"])
def case(request, shared):
    folder = shared / "corpus" / request.param
    expected = json.loads((folder / "expected.json").read_text())
    return folder / expected["path"], expected


def digest(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
    return hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()


def test_format_step_and_epoch_are_the_tools(case):
    path, expected = case
    checkpoint = relight.open(path)
    assert [checkpoint.format, checkpoint.step, checkpoint.epoch] == [expected[k] for k in ("format", "step", "epoch")]
    checkpoint.verify()
    for name in checkpoint.components:
        checkpoint.read(name)


def test_load_gives_every_tensor(case):
    path, expected = case
    found = [(str(t.dtype).removeprefix("torch."), list(t.shape), digest(t)) for t in tensors_in(relight.load(path))]
    wanted = [(t["dtype"].removeprefix("torch."), t["shape"], t["sha256"]) for t in expected["tensors"]]
    assert collections.Counter(map(repr, found)) == collections.Counter(map(repr, wanted))


def test_restore_fills_live_objects(case):
    path, expected = case
    if expected["model"] is None:
        stored = relight.open(path)
        assert "model" in stored.components or expected["format"] == "torch"
        return
    model = eval(expected["model"], vars(torch.nn).copy())
    for kept, tied in expected["tied"]:
        owner, _, name = tied.rpartition(".")
        setattr(model.get_submodule(owner), name, model.get_parameter(kept))
    state = {"model": model}
    if expected["optimizer"]:
        state["optimizer"] = eval(expected["optimizer"], {**vars(torch.optim), "params": model.parameters()})
    if expected["scheduler"]:
        state["scheduler"] = eval(expected["scheduler"], {**vars(torch.optim.lr_scheduler), **state})

    restored = relight.restore(state, path)

    assert (restored.step, restored.epoch) == (expected["step"] or 0, expected["epoch"] or 0)
    assert {name: digest(tensor) for name, tensor in model.state_dict().items()} == expected["restored"]["model"]
    if optimizer := state.get("optimizer"):
        moments = {
            f"{index}.{key}": digest(value)
            for index, parameter in enumerate(model.parameters())
            for key, value in optimizer.state[parameter].items()
            if isinstance(value, torch.Tensor)
        }
        assert moments == expected["restored"]["optimizer"]
        assert optimizer.param_groups[0]["lr"] == expected["restored"]["lr"]
    if scheduler := state.get("scheduler"):
        assert scheduler.last_epoch > 0
        assert scheduler.get_last_lr()[0] == expected["restored"]["lr"]


def test_fairseq_settings_are_plain_data(shared):
    checkpoint = relight.open(shared / "corpus/fairseq-omegaconf/checkpoint_last.pt")
    assert checkpoint.config["common"]["log_interval"] == 1
    assert checkpoint.config["optimization"]["lr"] == [pytest.approx(0.01, abs=0.02)]
    assert checkpoint.history[-1]["optimizer_name"] == "FairseqAdamax"
    assert relight.open(shared / "corpus/fairseq-0.10-args/checkpoint_last.pt").config.arch == "transformer_lm"
    with_ema = relight.open(shared / "corpus/fairseq-mid-epoch-ema/checkpoint_2_6.pt")
    assert with_ema.read("ema").keys() == with_ema.read("model").keys()
    assert with_ema.read("extra")["train_iterator"]["iterations_in_epoch"] == 2
