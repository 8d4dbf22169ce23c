"""The folders of PEFT and diffusers, which have file names of their own."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from support.foreign import assert_same

import relight

WEIGHTS = {"conv.weight": torch.arange(4.0)}


def write_model(folder, name, weights=WEIGHTS):
    folder.mkdir(exist_ok=True)
    save = torch.save if name.endswith(".bin") else safetensors.torch.save_file
    save(weights, folder / name)
    (folder / "config.json").write_text(json.dumps({"_class_name": folder.name}))


@pytest.fixture
def pipeline(tmp_path):
    parts = {name: ["diffusers", "Some"] for name in ("unet", "text_encoder", "scheduler")}
    index = {"_class_name": "Pipeline", "safety_checker": [None, None], "requires_safety_checker": False, **parts}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    write_model(tmp_path / "unet", "diffusion_pytorch_model.safetensors")
    write_model(tmp_path / "text_encoder", "model.safetensors", {"w": torch.ones(1)})
    (tmp_path / "scheduler").mkdir()
    (tmp_path / "scheduler" / "scheduler_config.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize(
    "name",
    [
        "adapter_model.safetensors",
        "adapter_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.fp16.safetensors",
        "diffusion_pytorch_model.non_ema.bin",
        "pytorch_lora_weights.safetensors",
    ],
)
def test_a_folder_opens_under_its_librarys_file_name(tmp_path, name):
    write_model(tmp_path, name)
    assert_same(relight.open(tmp_path).read("model"), WEIGHTS)


def test_the_shards_of_a_variant_open(tmp_path):
    shard = "diffusion_pytorch_model.fp16-00001-of-00001.safetensors"
    write_model(tmp_path, shard)
    index = {"weight_map": dict.fromkeys(WEIGHTS, shard)}
    (tmp_path / "diffusion_pytorch_model.safetensors.index.fp16.json").write_text(json.dumps(index))
    assert_same(relight.load(tmp_path), WEIGHTS)


def test_no_choice_is_made_between_variants(tmp_path):
    write_model(tmp_path, "diffusion_pytorch_model.fp16.safetensors")
    write_model(tmp_path, "diffusion_pytorch_model.non_ema.safetensors")
    with pytest.raises(relight.UnsupportedFormatError, match=r"fp16.*non_ema"):
        relight.open(tmp_path)


def test_a_pipeline_opens_as_its_parts(pipeline):
    checkpoint = relight.open(pipeline)
    assert (checkpoint.format, checkpoint.components) == ("safetensors", ["unet", "text_encoder"])
    assert checkpoint.config["unet"] == {"_class_name": "unet"}
    assert_same(relight.load(pipeline), {"unet": WEIGHTS, "text_encoder": {"w": torch.ones(1)}})
    checkpoint.verify()


def test_a_pipeline_that_lacks_a_part_is_reported(pipeline):
    shutil.rmtree(pipeline / "text_encoder")
    assert_same(relight.open(pipeline).read("unet"), WEIGHTS)
    with pytest.raises(relight.CorruptCheckpointError, match="text_encoder"):
        relight.open(pipeline).verify()


def test_a_setting_that_is_a_list_is_not_taken_for_a_missing_part(pipeline):
    index = json.loads((pipeline / "model_index.json").read_text())
    (pipeline / "model_index.json").write_text(json.dumps(index | {"layers": [2, 5], "tasks": ["a", "b", "c"]}))
    relight.open(pipeline).verify()
