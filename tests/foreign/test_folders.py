"""Folders that Accelerate, DCP and transformers write, made here by those tools."""

import json
import random

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.foreign import assert_same, save_dcp, states, trained
from torch import nn

import relight


@pytest.fixture
def accelerator():
    import accelerate

    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_accelerate_resumes_with_its_generators(tmp_path, accelerator):
    saved, live = trained(), trained(seed=1, steps=0)
    accelerator.prepare(*saved.values())
    accelerator.save_state(tmp_path)
    wanted = draws()
    relight.restore(live, tmp_path, rng=True)
    assert draws() == wanted
    assert_same(states(live), states(saved))


def test_accelerate_sampler_and_fsdp_folders_are_components(tmp_path):
    from accelerate.data_loader import SeedableRandomSampler

    saved, live = states(trained()), trained(seed=1, steps=0)
    save_dcp({"model": saved["model"]}, tmp_path / "pytorch_model_fsdp_0")
    save_dcp({"optimizer": saved["optimizer"]}, tmp_path / "optimizer_0")
    torch.save(saved["scheduler"], tmp_path / "scheduler.bin")
    torch.save(SeedableRandomSampler(range(9), data_seed=5), tmp_path / "sampler.bin")
    relight.restore(live, tmp_path)
    assert_same(states(live), saved)
    assert relight.open(tmp_path).format == "accelerate"
    assert relight.open(tmp_path).read("sampler").state["initial_seed"] == 5


@pytest.mark.parametrize("name", ["", "/", "/.metadata"])
def test_dcp_of_a_stateful_app_resumes(tmp_path, name):
    saved, live = trained(), trained(seed=1, steps=0)

    class App(dcp.stateful.Stateful):
        def state_dict(self):
            return states(saved)

        def load_state_dict(self, state):
            raise NotImplementedError

    save_dcp({"app": App(), "step": torch.tensor(4)}, tmp_path, thread_count=2)
    assert relight.restore(live, f"{tmp_path}{name}").step == 4
    assert_same(states(live), states(saved))


def test_dcp_values_keep_their_nesting(tmp_path):
    saved = {"a.b": {"c": [torch.ones(2), {"d": b"x"}]}, "pair": (1, torch.zeros(1)), "empty": torch.ones(0, 2)}
    saved["turned"] = torch.randn(300, 200).t()
    save_dcp(saved, tmp_path)
    assert_same(relight.load(tmp_path), saved)


def test_dcp_without_optimizer_state_resumes(tmp_path):
    model = nn.Linear(2, 2)
    save_dcp(states({"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.5)}), tmp_path)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    relight.restore({"model": model, "optimizer": optimizer}, tmp_path)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_lightnings_sharded_folder_resumes(tmp_path):
    saved, live = states(trained()), trained(seed=1, steps=0)
    save_dcp({"model": saved["model"], "optimizer_0": saved["optimizer"]}, tmp_path)
    rest = {"pytorch-lightning_version": "2.6", "global_step": 2, "lr_schedulers": [saved["scheduler"]]}
    torch.save(rest, tmp_path / "meta.pt")
    assert relight.restore(live, tmp_path).step == 2
    assert_same(states(live), saved)


def test_safetensors_brings_back_the_name_that_it_dropped(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    path = tmp_path / "weights.wrong"
    safetensors.torch.save_model(model, str(path))
    assert_same(relight.open(path).read("model"), model.state_dict())
    assert_same(relight.load(path), safetensors.torch.load_file(path))


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.uint16], ids=str)
def test_safetensors_rare_dtypes_load(tmp_path, dtype):
    data = torch.arange(8, dtype=torch.uint8).view(2, 4)
    safetensors.torch.save_file({"w": data.view(dtype)}, tmp_path / "w")
    loaded = relight.load(tmp_path / "w")["w"]
    assert loaded.dtype == dtype
    assert torch.equal(loaded.view(torch.uint8), data)


@pytest.mark.parametrize("name", ["", "pytorch_model.bin.index.json"])
def test_shards_of_torch_files_load(tmp_path, name):
    weights = trained()["model"].state_dict()
    places = {key: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, key in enumerate(weights)}
    for file in set(places.values()):
        torch.save({key: weights[key] for key in weights if places[key] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert relight.open(tmp_path / name).format == "torch"
    assert_same(relight.load(tmp_path / name), weights)


def test_trainer_folder_has_its_config_optimizer_and_step(tmp_path):
    saved, live = states(trained()), trained(seed=1, steps=0)
    safetensors.torch.save_file(saved["model"], tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"width": 5, "limit": Infinity}')
    assert_same(relight.load(tmp_path), saved["model"])
    assert relight.open(tmp_path).config == {"width": 5, "limit": float("inf")}

    for name in ("optimizer", "scheduler"):
        torch.save(saved[name], tmp_path / f"{name}.pt")
    (tmp_path / "trainer_state.json").write_text('{"global_step": 30, "epoch": 1.5}')
    restored = relight.restore(live, tmp_path)
    assert (restored.step, restored.epoch) == (30, 1)
    assert_same(states(live), saved)


def test_object_store_reads_like_a_disk(tmp_path, bucket):
    from relight._storage import locate

    saved = states(trained())
    save_dcp(saved, tmp_path / "dcp")
    torch.save(saved, tmp_path / "dcp" / "file.pt")
    for file in (tmp_path / "dcp").iterdir():
        locate(f"{bucket}/dcp").write(file.name, file.read_bytes())
    assert_same(relight.load(f"{bucket}/dcp/file.pt"), saved)
    assert_same(relight.open(f"{bucket}/dcp").read("optimizer"), saved["optimizer"])


def test_accelerate_folder_with_only_generators_restores_them(tmp_path):
    torch.save({"torch_manual_seed": torch.get_rng_state()}, tmp_path / "random_states_0.pkl")
    wanted = torch.rand(1)
    relight.restore({}, tmp_path, rng=True)
    assert torch.rand(1) == wanted
