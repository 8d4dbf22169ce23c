import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import relight

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "error::relight.CheckpointWarning")


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example as a script in this process, which has its slow imports already, and gives what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what `seed_everything` sets is undone
    return run


def test_lightning_example_resumes_exactly(run, tmp_path):
    pytest.importorskip("lightning")
    run("lightning_module.py", tmp_path / "unbroken", 2)
    run("lightning_module.py", tmp_path / "broken", 1)
    assert relight.open(tmp_path / "broken" / "last.ckpt").step == 5  # in mid-epoch
    assert "epoch=1-step=16.ckpt" in run("lightning_module.py", tmp_path / "broken", 2)
    models = [relight.open(tmp_path / name / "last.ckpt").read("model") for name in ("broken", "unbroken")]
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_accelerate_example_resumes_exactly(run, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    try:
        run("accelerate_loop.py", tmp_path / "unbroken", 3)
        run("accelerate_loop.py", tmp_path / "broken", 2)
        shutil.rmtree(tmp_path / "broken" / "step-00000016")  # which leaves step 15, in mid-epoch
        assert "step 24" in run("accelerate_loop.py", tmp_path / "broken", 3)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
    models = [relight.open(tmp_path / name).read("model") for name in ("broken", "unbroken")]
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_finetuning_starts_from_published_weights_and_stores_only_adapters(run, tmp_path):
    pytest.importorskip("transformers")
    try:
        for name in ("config.json", "model.safetensors", "tokenizer.json"):
            pytest.importorskip("huggingface_hub").hf_hub_download("distilbert/distilgpt2", name)
    except Exception as error:  # the hub's client has many kinds, and its HTTP library more
        pytest.skip(f"needs distilbert/distilgpt2 from the Hugging Face hub: {error}")
    unbroken = run("finetune.py", tmp_path / "unbroken", 3).splitlines()
    run("finetune.py", tmp_path / "broken", 1)
    assert run("finetune.py", tmp_path / "broken", 3).splitlines() == unbroken[1:]
    assert float(unbroken[0].split()[-1]) < 7  # random weights give about 11
    assert all(".adapter." in key for key in relight.open(tmp_path / "broken").read("adapters"))
