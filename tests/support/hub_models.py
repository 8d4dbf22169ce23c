"""Tiny models of transformers, and the checks that they pass through `save_pretrained`'s files in both directions."""

import json
import warnings

import safetensors.torch
import torch

import relight

_TEXT = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = _TEXT | {"num_key_value_heads": 1}
_IMAGE = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}

SETTINGS = {
    "ViTForImageClassification": _IMAGE | {"image_size": 4, "patch_size": 2},
    "GPTNeoXForCausalLM": _TEXT,
    "LlamaForCausalLM": _GROUPED | {"tie_word_embeddings": True},
    "MixtralForCausalLM": _GROUPED | {"num_local_experts": 11},  # With more than ten, the order of names misleads.
    "Qwen3MoeForCausalLM": _GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4},
}


def build(name, seed=0, like=None, **settings):
    import transformers

    cls = getattr(transformers, name)
    torch.manual_seed(seed)
    return scrambled(cls(cls.config_class(**SETTINGS[like or name] | settings)))


def scrambled(model):
    """Gives every weight values of its own, so that no two can be swapped unnoticed."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.is_meta:
                parameter.uniform_(-0.5, 0.5)
    return model


def assert_same_tensors(found, expected):
    assert sorted(found) == sorted(expected)
    for key, tensor in expected.items():
        assert found[key].dtype == tensor.dtype, key
        assert torch.equal(found[key], tensor), key


def export(source, folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", relight.CheckpointWarning)
        return relight.convert(source, f"{folder}/", to="safetensors", **options).notes


def assert_same_folders(found, expected):
    """The two have the same files, with the same tensors and settings. A model card is no part of the model."""

    def names(folder):
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*") if path.name != "README.md")

    assert names(found) == names(expected)
    for name in names(expected):
        if name.endswith(".safetensors"):
            assert_same_tensors(safetensors.torch.load_file(found / name), safetensors.torch.load_file(expected / name))
        else:
            assert _settings(found / name) == _settings(expected / name), name


def _settings(path):
    settings = json.loads(path.read_text())
    # PEFT keeps these in a set, and writes them in any order.
    if isinstance(settings.get("target_modules"), list):
        settings["target_modules"].sort()
    return settings
