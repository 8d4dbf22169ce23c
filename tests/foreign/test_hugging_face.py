"""The folders of transformers, PEFT and diffusers, against the real libraries."""

import copy
import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from support.hub_models import SETTINGS, assert_same_folders, assert_same_tensors, build, export, scrambled

import relight

TOKENS = torch.arange(8).view(2, 4)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_folder_restores_into_the_class_that_wrote_it(tmp_path, name):
    model = build(name)
    model.save_pretrained(tmp_path, max_shard_size=2000)
    with torch.device("meta"):
        on_meta = build(name)
    for fresh in (build(name, seed=1), on_meta):
        restored = relight.restore({"model": fresh}, tmp_path)
        assert (restored.missing, restored.unexpected) == ([], [])
        assert_same_tensors(fresh.state_dict(), model.state_dict())
        assert_same_tensors(dict(fresh.named_buffers()), dict(model.named_buffers()))


@pytest.mark.parametrize("name", SETTINGS)
def test_an_export_is_what_save_pretrained_writes(tmp_path, name):
    model = build(name)
    relight.save({"net": model, "seen": 3}, tmp_path / "ours", config=model.config, files={"tokenizer.json": b"{}"})
    assert list(relight.open(tmp_path / "ours").files) == ["tokenizer.json"]
    export(tmp_path / "ours", tmp_path / "out", dtype="bfloat16")
    model.to(torch.bfloat16).save_pretrained(tmp_path / "theirs")
    (tmp_path / "theirs/tokenizer.json").write_text("{}")
    assert_same_folders(tmp_path / "out", tmp_path / "theirs")


def test_the_command_publishes_a_run_without_transformers(tmp_path):
    model = build("MixtralForCausalLM")
    with relight.Checkpointer(tmp_path / "run", {"model": model}, config=model.config) as checkpointer:
        checkpointer.save(1)
    program = "import sys; sys.modules['transformers'] = None; from relight._cli import main; main()"
    words = ["convert", "run", "out", "--to", "safetensors", "--dtype", "bfloat16", "--shard-size", "2KB"]
    subprocess.run([sys.executable, "-c", program, *words], cwd=tmp_path, check=True, capture_output=True)
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert_same_tensors(loaded.state_dict(), model.to(torch.bfloat16).state_dict())


def test_the_keys_are_worked_out_once_and_outlast_an_average_and_a_conversion(tmp_path, monkeypatch):
    from transformers import core_model_loading

    calls = []
    revert = core_model_loading.revert_weight_conversion
    monkeypatch.setattr(
        core_model_loading, "revert_weight_conversion", lambda *given: calls.append(1) or revert(*given)
    )
    model = build("MixtralForCausalLM")
    with relight.Checkpointer(tmp_path / "run", {"model": model}, config=model.config) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
    assert len(calls) == 1
    relight.average(relight.list_checkpoints(tmp_path / "run"), tmp_path / "mean")
    relight.convert(tmp_path / "mean", tmp_path / "renamed", rename={"net": "model"})
    export(tmp_path / "renamed", tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folders(tmp_path / "out", tmp_path / "theirs")


def test_a_second_export_changes_only_the_dtype_of_a_config_that_is_there(tmp_path):
    model = build("GPTNeoXForCausalLM")
    relight.save({"model": model}, tmp_path / "ours", config=model.config)
    export(tmp_path / "ours", tmp_path / "out")
    path = tmp_path / "out/config.json"
    edited = json.loads(path.read_text()) | {"max_position_embeddings": 7}
    path.write_text(json.dumps(edited))
    assert "config.json" in " ".join(export(tmp_path / "ours", tmp_path / "out", dtype="float16", overwrite=True))
    assert json.loads(path.read_text()) == edited | {"dtype": "float16"}


def test_an_export_keeps_the_live_keys_without_a_config_object(tmp_path):
    model = build("MixtralForCausalLM")
    relight.save({"model": model}, tmp_path / "ours", config=model.config.to_dict())
    export(tmp_path / "ours", tmp_path / "out")
    assert_same_tensors(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), model.state_dict())
    fresh = build("MixtralForCausalLM", seed=1)
    relight.restore({"model": fresh}, tmp_path / "out")
    assert_same_tensors(fresh.state_dict(), model.state_dict())


def test_a_transform_that_unties_a_weight_loses_neither_half(tmp_path):
    model = build("LlamaForCausalLM")
    relight.save({"model": model}, tmp_path / "ours", config=model.config)
    untie = {"model": lambda weights: weights | {"lm_head.weight": torch.ones(16, 8)}}
    assert "lm_head.weight" in " ".join(export(tmp_path / "ours", tmp_path / "out", transform=untie))
    assert torch.equal(relight.load(tmp_path / "out")["lm_head.weight"], torch.ones(16, 8))


def test_a_save_outlives_rules_that_fail_and_the_export_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.core_model_loading.revert_weight_conversion", None)
    model = build("GPTNeoXForCausalLM")
    relight.save({"model": model}, tmp_path / "ours", config=model.config)
    assert "live model's keys" in " ".join(export(tmp_path / "ours", tmp_path / "out"))
    assert_same_tensors(relight.load(tmp_path / "out"), model.state_dict())


def test_a_base_model_and_one_with_a_head_take_each_others_folders(tmp_path):
    model = build("MixtralForCausalLM")
    model.save_pretrained(tmp_path / "with_head")
    base = build("MixtralModel", seed=1, like="MixtralForCausalLM")
    assert relight.restore({"model": base}, tmp_path / "with_head", strict=False).unexpected == ["model/lm_head.weight"]
    base.save_pretrained(tmp_path / "base")
    fresh = build("MixtralForCausalLM", seed=2)
    assert relight.restore({"model": fresh}, tmp_path / "base", strict=False).missing == ["model/lm_head.weight"]
    assert_same_tensors(fresh.model.state_dict(), model.model.state_dict())


def test_a_lost_expert_is_an_error_and_changes_nothing(tmp_path):
    build("MixtralForCausalLM").save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    fresh = build("MixtralForCausalLM", seed=1)
    for lost in ("experts.3.", "experts.3.w1"):
        kept = {key: tensor for key, tensor in weights.items() if lost not in key}
        safetensors.torch.save_file(kept, tmp_path / "damaged.safetensors")
        with pytest.raises(relight.StateMismatchError, match="gate_up_proj"):
            relight.restore({"model": fresh}, tmp_path / "damaged.safetensors")
    assert_same_tensors(fresh.state_dict(), build("MixtralForCausalLM", seed=1).state_dict())


def test_the_users_rename_and_transform_go_by_the_names_on_disk(tmp_path):
    model = build("ViTForImageClassification")
    model.save_pretrained(tmp_path)
    fresh = build("ViTForImageClassification", seed=1)

    def move_head(weights):
        return {key.replace("classifier.", "head."): tensor for key, tensor in weights.items()}

    relight.restore(
        {"model": fresh}, tmp_path, transform={"model": move_head}, rename={"model/classifier.": "model/head."}
    )
    assert_same_tensors(fresh.state_dict(), model.state_dict())


def trained_folder(name, folder):
    """A folder as Trainer writes it, whose optimizer goes by position and by the live model's layout."""
    model = build(name)
    optimizer = torch.optim.Adam(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return optimizer


def test_an_optimizer_beside_the_weights_keeps_its_live_layout(tmp_path):
    saved = trained_folder("MixtralForCausalLM", tmp_path)
    fresh = build("MixtralForCausalLM", seed=1)
    optimizer = torch.optim.Adam(fresh.parameters())
    relight.restore({"model": fresh, "optimizer": optimizer}, tmp_path)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["GPTNeoXForCausalLM", "MixtralForCausalLM"])
def test_an_optimizer_follows_a_transform_of_weights_that_have_other_names_on_disk(tmp_path, name):
    def reverse_tokens(weights):
        return {key: torch.cat(w.split(1)[::-1]) if w.shape == (16, 8) else w for key, w in weights.items()}

    saved = trained_folder(name, tmp_path)
    fresh = build(name, seed=1)
    optimizer = torch.optim.Adam(fresh.parameters())
    relight.restore({"model": fresh, "optimizer": optimizer}, tmp_path, transform={"model": reverse_tokens})
    moments = [
        {at: state["exp_avg"] for at, state in each.state_dict()["state"].items()} for each in (optimizer, saved)
    ]
    assert_same_tensors(moments[0], reverse_tokens(moments[1]))


def test_an_optimizer_that_cannot_follow_moved_experts_is_refused(tmp_path):
    def swap_experts(weights):
        first, second = (f"model.layers.0.block_sparse_moe.experts.{number}.w2.weight" for number in (0, 1))
        return weights | {first: weights[second], second: weights[first]}

    trained_folder("MixtralForCausalLM", tmp_path)
    fresh = build("MixtralForCausalLM", seed=1)
    state = {"model": fresh, "optimizer": torch.optim.Adam(fresh.parameters())}
    with pytest.raises(relight.StateMismatchError, match="can't follow the transform"):
        relight.restore(state, tmp_path, transform={"model": swap_experts})


def test_stages_of_a_model_go_by_its_rules(tmp_path):
    def in_stages(model):
        first, last = model, copy.copy(model)
        last._modules = {"lm_head": first._modules.pop("lm_head")}
        return {"model": relight.stages([first, last])}

    model = build("MixtralForCausalLM")
    model.save_pretrained(tmp_path / "theirs")
    state = in_stages(build("MixtralForCausalLM", seed=1))
    relight.restore(state, tmp_path / "theirs")
    relight.save(state, tmp_path / "ours", config=model.config)
    export(tmp_path / "ours", tmp_path / "out")
    assert_same_folders(tmp_path / "out", tmp_path / "theirs")


def test_an_export_has_the_settings_of_its_own_save_and_says_when_a_model_was_wrapped(tmp_path):
    model = build("LlamaForCausalLM")
    state = {"model": model, "wrapped": torch.nn.ModuleDict({"net": model})}
    with relight.Checkpointer(tmp_path / "run", state, config=model.config) as checkpointer:
        checkpointer.save(1)
        model.generation_config.eos_token_id = 7
        checkpointer.save(2)
    export(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == 7
    assert "around net" in " ".join(export(tmp_path / "run", tmp_path / "wrapped", component="wrapped"))


@pytest.mark.filterwarnings("ignore:Converting")
def test_a_name_with_no_ending_is_a_file_unless_dtype_or_files_are_used(tmp_path):
    model = build("LlamaForCausalLM")
    model.save_pretrained(tmp_path / "theirs")
    relight.convert(tmp_path / "theirs", tmp_path / "converted")
    relight.save({"model": model}, tmp_path / "ours", config=model.config)
    relight.save({"model": model}, tmp_path / "with_dict", config=model.config.to_dict())
    relight.save({"model": model}, tmp_path / "with_files", files={"vocab.txt": b""})
    for name in ("theirs", "converted", "ours", "with_dict", "with_files"):
        relight.convert(tmp_path / name, tmp_path / f"{name}-plain", to="safetensors")
        relight.convert(tmp_path / name, tmp_path / f"{name}-cast", to="safetensors", dtype="bfloat16")
        assert (tmp_path / f"{name}-plain").is_dir() == (name == "with_files")
        assert (tmp_path / f"{name}-cast").is_dir()


def lora(seed, adapter_name="default"):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], use_dora=True)
    model = peft.get_peft_model(build("LlamaForCausalLM"), config, adapter_name=adapter_name)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    return model


def test_an_adapter_restores_under_any_name_with_or_without_its_base(tmp_path):
    model = lora(0)
    model.save_pretrained(tmp_path)
    fresh = lora(1)
    assert relight.restore({"model": relight.trainable(fresh)}, tmp_path).missing == []
    assert_same_tensors(fresh.state_dict(), model.state_dict())
    named = lora(2, "other")
    restored = relight.restore({"model": named}, tmp_path)
    assert restored.missing == [] and "PEFT doesn't save" in " ".join(restored.notes)
    assert torch.equal(named(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_is_exported_and_comes_back_as_peft_writes_it(tmp_path):
    model = lora(0)
    relight.save({"model": relight.trainable(model)}, tmp_path / "ours", config=model.config)
    export(tmp_path / "ours", tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folders(tmp_path / "out", tmp_path / "theirs")
    relight.convert(tmp_path / "theirs", tmp_path / "converted")
    export(tmp_path / "converted", tmp_path / "back", shard_size=10)
    assert_same_folders(tmp_path / "back", tmp_path / "theirs")


def unet(seed):
    from diffusers import UNet2DModel

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    return scrambled(UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, attention_head_dim=2, **blocks))


def test_a_diffusers_model_restores_and_is_exported_under_its_own_file_name(tmp_path):
    model = unet(0)
    relight.save({"model": model}, tmp_path / "ours", config=model.config)
    export(tmp_path / "ours", tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folders(tmp_path / "out", tmp_path / "theirs")
    fresh = unet(1)
    relight.restore({"model": fresh}, tmp_path / "theirs")
    assert_same_tensors(fresh.state_dict(), model.state_dict())


def test_a_pipeline_comes_back_whole_or_by_the_part(tmp_path):
    model = unet(0)
    model.save_pretrained(tmp_path / "theirs/unet")
    index = {"_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet2DModel"]}
    (tmp_path / "theirs/model_index.json").write_text(json.dumps(index))
    relight.convert(tmp_path / "theirs", tmp_path / "ours")
    export(tmp_path / "ours", tmp_path / "back")
    assert_same_folders(tmp_path / "back", tmp_path / "theirs")
    export(tmp_path / "ours", tmp_path / "part", component="unet", shard_size=2000)
    assert_same_tensors(type(model).from_pretrained(tmp_path / "part").state_dict(), model.state_dict())
