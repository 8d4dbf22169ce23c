"""The other ways in which people call `torch.save` and DCP."""

import pickle
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.converting import convert, through_ours
from support.foreign import assert_same, save_dcp, states, trained
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import relight


def grouped(seed, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    biases, weights = ([getattr(layer, name) for layer in model] for name in ("bias", "weight"))
    optimizer = torch.optim.AdamW([{"params": biases, "lr": 0.5 + seed}, {"params": weights}], lr=0.25 + seed)
    for _ in range(steps):
        model(torch.randn(3, 2)).square().sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("to", [None, "relight", "torch", "lightning", "accelerate"])
def test_flattened_optimizer_resumes(tmp_path, to):
    saved, live, path = grouped(0, 2), grouped(1, 0), tmp_path / "dcp"
    model, flat = get_state_dict(*saved.values(), options=StateDictOptions(flatten_optimizer_state_dict=True))
    save_dcp({"model": model, "optim": flat, "step": 2, "epoch": 0}, path)
    relight.restore(live, convert(path, tmp_path / "out", to).path if to else path)
    assert_same(states(live), states(saved))
    assert_same(relight.load(path)["optim"], flat)


def test_schedulers_and_optimizers_inside_containers_get_their_numbers_back(tmp_path):
    saved, live = states(trained()), trained(seed=1, steps=0)
    save_dcp({"model": saved["model"], "all": [saved["optimizer"]], "by": {"g": saved["scheduler"]}}, tmp_path)
    relight.restore(live, tmp_path, rename={"optimizer": "all/0", "scheduler": "by/g"})
    assert_same(states(live), saved)


def test_file_from_dcp_to_torch_save_resumes(tmp_path):
    saved, live = states(trained()), trained(seed=1, steps=0)
    save_dcp(saved, tmp_path / "dcp")
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "file.pt")
    relight.restore(live, tmp_path / "file.pt")
    assert_same(states(live), saved)


def test_dcp_keys_keep_their_order_whichever_rank_wrote_them(tmp_path):
    saved = trained()["model"].state_dict()
    save_dcp({"model": saved}, tmp_path)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    metadata.state_dict_metadata = dict(reversed(metadata.state_dict_metadata.items()))
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert list(relight.load(tmp_path)["model"]) == list(saved)


@pytest.mark.parametrize("one_file", [True, False])
def test_dcp_serialized_as_safetensors_resumes(tmp_path, one_file):
    saved, live = states(trained()), trained(seed=1, steps=0)
    options = {"serialization_format": SerializationFormat.SAFETENSORS, "single_file_per_rank": one_file}
    save_dcp(saved | {"empty": torch.ones(0, 2)}, tmp_path, **options)
    relight.restore(live, tmp_path)
    relight.open(tmp_path).verify()
    assert_same(states(live), saved)


def test_unconsolidated_shards_are_not_called_damaged(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        dcp.save(
            {"w": torch.ones(2)}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
        )
    with pytest.raises(relight.UnsupportedFormatError, match="consolidate"):
        relight.open(tmp_path)


@pytest.mark.parametrize("wrapper", ["module.", "_orig_mod.module."])
def test_parameter_names_of_a_wrapped_model_place_the_moments(tmp_path, wrapper):
    saved, live = grouped(0, 2)["model"], grouped(1, 0)["model"]
    old = torch.optim.Adam([(wrapper + name, parameter) for name, parameter in saved.named_parameters()])
    old.step()
    torch.save({"model": saved.state_dict(), "optimizer": old.state_dict()}, tmp_path / "file.pt")
    new = torch.optim.Adam([*live[1].parameters(), *live[0].parameters()])
    relight.restore({"model": live, "optimizer": new}, tmp_path / "file.pt")
    assert_same([new.state[p] for p in live.parameters()], [old.state[p] for p in saved.parameters()])


def test_error_shows_the_path_to_a_nested_part(tmp_path):
    saved, live = states(trained()), trained(seed=1, steps=0)
    stored = {"model": saved["model"], "optimizers": [saved["optimizer"]], "trainer": {"rate": saved["scheduler"]}}
    torch.save(stored, tmp_path / "file.pt")
    with pytest.raises(relight.StateMismatchError, match='"optimizer": "optimizers/0", "scheduler": "trainer/rate"'):
        relight.restore(live, tmp_path / "file.pt")


def test_step_and_epoch_are_found_beside_a_nested_model(tmp_path):
    torch.save({"state": states(trained()) | {"step": 3, "epoch": 2}}, tmp_path / "file.pt")
    checkpoint = relight.open(tmp_path / "file.pt")
    assert (checkpoint.step, checkpoint.epoch) == (3, 2)


def test_settings_under_our_names_give_way_to_the_state(tmp_path):
    saved, live = states(trained()), trained(seed=1, steps=0)
    stored = {"model": {"width": 5}, "optimizer": "adam", "scheduler": "steps"}
    stored |= {f"{name}_state": state for name, state in saved.items()}
    torch.save(stored, tmp_path / "file.pt")
    relight.restore(live, tmp_path / "file.pt")
    assert_same(states(live), saved)
    assert relight.open(tmp_path / "file.pt").read("optimizer_stored") == "adam"
    assert_same(torch.load(through_ours(tmp_path / "file.pt", tmp_path / "back.pt", "torch").path), stored)


@pytest.mark.parametrize("to", ["torch", "relight"])
def test_renamed_components_keep_their_own_keys(tmp_path, to):
    model = {"a": torch.ones(1), "b": torch.zeros(1)}
    torch.save({"model": model, "ema": {"module.b": torch.ones(1), "module.a": torch.ones(1)}}, tmp_path / "file.pt")
    swapped = convert(tmp_path / "file.pt", tmp_path / "out", to, rename={"model": "ema", "ema": "model"})
    assert_same(torch.load(convert(swapped.path, tmp_path / "back.pt", "torch").path)["ema"], model)


@pytest.mark.parametrize("to", ["torch", "relight"])
def test_given_step_replaces_the_stored_one_where_it_was(tmp_path, to):
    model = {"w": torch.ones(1)}
    torch.save({"state": {"model": model, "step": 5}}, tmp_path / "file.pt")
    changed = convert(tmp_path / "file.pt", tmp_path / "out", to, step=9)
    back = convert(changed.path, tmp_path / "back.pt", "torch")
    assert_same(torch.load(back.path), {"state": {"model": model, "step": 9}})


def test_sorted_names_of_safetensors_are_not_taken_for_the_optimizers_order(tmp_path):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "za"})
    optimizer = torch.optim.Adam(model.parameters())
    model.a(model.z(torch.randn(3, 2))).sum().backward()
    optimizer.step()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.bin")
    converted = convert(tmp_path, tmp_path / "dcp", "dcp")
    assert "Keyed by position" in converted.notes[0]
    assert_same(relight.open(converted.path).read("optimizer"), optimizer.state_dict())
