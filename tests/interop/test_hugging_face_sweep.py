"""The wide sweep over transformers' architectures and PEFT's methods, and the models under FSDP."""

import copy
import warnings

import pytest
import torch
import transformers
from support.hub_models import SETTINGS, assert_same_folders, assert_same_tensors, build, export, scrambled
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import configuration_auto, modeling_auto

import relight

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.arange(8).view(2, 4)

# A config is shrunk by giving it those of these settings that it has.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "embed_dim", "projection_dim", "out_hidden_size", "n_embd"], 32),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "d_ff", "ffn_hidden_size", "expert_ffn_hidden_size"], 48),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads", "n_head"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers", "depth", "num_layers"], 2),
    **dict.fromkeys(["head_dim", "q_lora_rank", "kv_lora_rank"], 16),
    **dict.fromkeys(["num_experts_per_tok", "first_k_dense_replace", "n_group", "topk_group"], 1),
    "vocab_size": 64,
    "pad_token_id": 0,
}
MOST_PARAMETERS = 5_000_000
WITHOUT_RULES = ["bart", "bert", "gpt2", "llama", "marian", "t5", "whisper"]  # These tie or leave out weights.


def architectures():
    """A class for each type of model that has conversion rules: the one that generates text, or else the base."""
    tables = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    )
    for model_type in configuration_auto.CONFIG_MAPPING_NAMES:
        names = [table[model_type] for table in tables if isinstance(table.get(model_type), str)]
        has_rules = any(get_checkpoint_conversion_mapping(name) for name in (model_type, *names))
        if names and (has_rules or model_type in WITHOUT_RULES):
            yield names[0]


def shrunk(config):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrunk(value)
        elif name in SMALL and type(value) is int:
            setattr(config, name, SMALL[name])
        elif name.endswith("layer_types") and isinstance(value, list):
            setattr(config, name, [value[0], value[-1]])
    return config


def small_model(name):
    try:
        cls = getattr(transformers, name)
        config = shrunk(cls.config_class())
        with torch.device("meta"):
            size = sum(parameter.numel() for parameter in cls(copy.deepcopy(config)).parameters())
        if size <= MOST_PARAMETERS:
            return cls(config)
    except Exception as error:
        pytest.skip(f"its config doesn't shrink in the usual way: {type(error).__name__}")
    pytest.skip("its config doesn't shrink in the usual way: it stays large")


@pytest.mark.parametrize("name", list(dict.fromkeys(architectures())))
def test_an_architecture_goes_both_ways(tmp_path, name):
    model = scrambled(small_model(name))
    try:
        model.save_pretrained(tmp_path / "theirs")
        type(model).from_pretrained(tmp_path / "theirs")
    except Exception as error:
        pytest.skip(f"transformers itself doesn't save and load it at this size: {type(error).__name__}")
    relight.save({"model": model}, tmp_path / "ours", config=model.config)
    notes = export(tmp_path / "ours", tmp_path / "out")
    assert "live model's keys" not in " ".join(notes)
    assert_same_folders(tmp_path / "out", tmp_path / "theirs")

    saved = copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path / "live keys", save_original_format=False)
    for folder in ("theirs", "live keys"):
        restored = relight.restore({"model": scrambled(model)}, tmp_path / folder)
        assert "couldn't be applied" not in " ".join(restored.notes)
        for key in model._keys_to_ignore_on_save or ():
            saved[key] = model.state_dict()[key]
        assert_same_tensors(model.state_dict(), saved)


ADAPTERS = {
    "LoraConfig": {"r": 2, "target_modules": ["q_proj", "embed_tokens"], "bias": "all"},
    "LoraConfig tokens": {"r": 2, "target_modules": "all-linear", "trainable_token_indices": [1, 3]},
    "AdaLoraConfig": {"target_modules": ["q_proj"], "total_step": 10},
    "IA3Config": {},
    "LoHaConfig": {"r": 2, "target_modules": ["q_proj"]},
    "LoKrConfig": {"r": 2, "target_modules": ["q_proj"]},
    "OFTConfig": {"r": 2, "oft_block_size": 0, "target_modules": ["q_proj"]},
    "VeraConfig": {"r": 2, "target_modules": ["q_proj"]},
    "LNTuningConfig": {},
    "PromptTuningConfig": {"num_virtual_tokens": 2},
    "PrefixTuningConfig": {"num_virtual_tokens": 2},
}


@pytest.mark.parametrize("method", ADAPTERS)
def test_a_method_of_peft_goes_both_ways(tmp_path, method):
    import peft

    def adapted(seed):
        config = getattr(peft, method.split()[0])(task_type="CAUSAL_LM", **ADAPTERS[method])
        model = peft.get_peft_model(build("LlamaForCausalLM", tie_word_embeddings=False), config)
        torch.manual_seed(seed)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_()
        return model.eval()

    model = adapted(0)
    relight.save({"model": model}, tmp_path / "ours", config=model.peft_config["default"])
    export(tmp_path / "ours", tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folders(tmp_path / "out", tmp_path / "theirs")
    fresh = adapted(1)
    relight.restore({"model": fresh}, tmp_path / "theirs")
    assert torch.equal(fresh(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_that_transformers_added_goes_both_ways(tmp_path):
    import peft

    model, fresh = build("LlamaForCausalLM"), build("LlamaForCausalLM")
    for each in (model, fresh):
        each.add_adapter(
            peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        )
    relight.save({"model": model}, tmp_path / "ours", config=model.config)
    export(tmp_path / "ours", tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_tensors(relight.load(tmp_path / "out"), relight.load(tmp_path / "theirs"))
    relight.restore({"model": fresh}, tmp_path / "theirs")
    assert_same_tensors(fresh.state_dict(), model.state_dict())


def test_the_adapter_of_an_attached_trainer_is_exported_as_peft_writes_it(tmp_path):
    import peft

    import relight.transformers

    model = peft.get_peft_model(build("LlamaForCausalLM"), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    arguments = transformers.TrainingArguments(str(tmp_path / "run"), max_steps=1, use_cpu=True, report_to="none")
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    relight.transformers.attach(transformers.Trainer(model, arguments, train_dataset=rows)).train()
    export(tmp_path / "run", tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_tensors(relight.load(tmp_path / "out/adapter_model.safetensors"), relight.load(tmp_path / "theirs"))
    assert not (tmp_path / "out/config.json").exists()


def test_a_lora_of_diffusers_restores_and_comes_back_with_its_settings(tmp_path):
    import diffusers
    import peft
    import safetensors

    def adapted(seed):
        torch.manual_seed(0)
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
        sizes = {"block_out_channels": [4], "norm_num_groups": 2, "cross_attention_dim": 4, "attention_head_dim": 2}
        unet = diffusers.UNet2DConditionModel(**blocks, **sizes)
        torch.manual_seed(seed)
        unet.add_adapter(peft.LoraConfig(r=2, lora_alpha=5, target_modules=["to_q"], init_lora_weights=False))
        return unet

    def header(folder):
        return safetensors.safe_open(tmp_path / folder / "pytorch_lora_weights.safetensors", "pt").metadata()

    model, fresh = adapted(1), adapted(2)
    model.save_lora_adapter(tmp_path / "theirs")
    relight.restore({"model": fresh}, tmp_path / "theirs")
    assert_same_tensors(fresh.state_dict(), model.state_dict())
    relight.convert(tmp_path / "theirs", tmp_path / "ours")
    export(tmp_path / "ours", tmp_path / "back")
    assert_same_folders(tmp_path / "back", tmp_path / "theirs")
    assert header("back") == header("theirs")


def test_a_pipeline_is_cast_and_loads_again(tmp_path):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = diffusers.UNet2DModel(sample_size=4, norm_num_groups=2, attention_head_dim=2, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "theirs")
    export(tmp_path / "theirs", tmp_path / "out", dtype="bfloat16")
    assert_same_tensors(relight.open(tmp_path / "out").read("unet"), unet.to(torch.bfloat16).state_dict())
    assert isinstance(diffusers.DDPMPipeline.from_pretrained(tmp_path / "out").scheduler, diffusers.DDPMScheduler)


def test_fsdp1_takes_a_folder_and_gives_it_back(ranks, tmp_path):
    name = "MixtralForCausalLM"
    build(name).save_pretrained(tmp_path / "theirs")

    def job():
        from support.layouts import fsdp1

        warnings.simplefilter("ignore")
        inner = build(name, seed=1)
        model = fsdp1(inner)
        relight.restore({"model": model}, tmp_path / "theirs")
        relight.save({"model": model}, tmp_path / "ours", config=inner.config)

    ranks.run(2, job)
    export(tmp_path / "ours", tmp_path / "out")
    assert_same_folders(tmp_path / "out", tmp_path / "theirs")


def test_fsdp2_takes_each_folder_from_meta_and_gives_it_back(ranks, tmp_path):
    for name in SETTINGS:
        build(name).save_pretrained(tmp_path / name / "theirs")

    def job():
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
        from torch.distributed.fsdp import fully_shard

        warnings.simplefilter("ignore")
        for name in SETTINGS:
            for broadcast in (False, True):
                with torch.device("meta"):
                    model = build(name)
                layers = [module for module in model.modules() if type(module).__name__.endswith("Layer")]
                if broadcast:
                    apply_activation_checkpointing(model, check_fn=layers.__contains__)
                for module in (*layers, model):
                    fully_shard(module)
                restored = relight.restore({"model": model}, tmp_path / name / "theirs", broadcast=broadcast)
                assert (restored.missing, restored.unexpected) == ([], [])
                given = torch.ones(1, 3, 4, 4) if name.startswith("ViT") else TOKENS
                with torch.no_grad():
                    assert torch.equal(model.eval()(given).logits, build(name).eval()(given).logits), name
                relight.save({"model": model}, tmp_path / name / "ours", config=model.config)

    ranks.run(3, job)
    for name in SETTINGS:
        export(tmp_path / name / "ours", tmp_path / name / "out")
        assert_same_folders(tmp_path / name / "out", tmp_path / name / "theirs")
