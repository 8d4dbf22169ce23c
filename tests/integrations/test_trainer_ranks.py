"""`relight.transformers.attach` on real ranks."""

import os

import pytest
import torch

import relight

transformers = pytest.importorskip("transformers")

from support import trainers  # noqa: E402
from support.trainers import Crash, Crashed, Noise, Samples, Stream, new_trainer, trained, weights  # noqa: E402


def broken_and_unbroken(folder, steps, **arguments):
    expected = trained(new_trainer(folder / "stock", callbacks=[Noise()], save_strategy="no", **arguments))
    for step in steps:
        with pytest.raises(Crashed):
            new_trainer(folder / "run", {}, callbacks=[Noise(), Crash(step)], **arguments).train(True)
    return trained(new_trainer(folder / "run", {}, callbacks=[Noise()], **arguments), True), expected


def test_ddp_resumes_exactly_and_then_on_one_process(ranks, tmp_path):
    arguments = {"data": Samples(count=20), "max_steps": 5, "eval_strategy": "epoch", "save_total_limit": 2}

    def job():
        from_samples = broken_and_unbroken(tmp_path, (1, 3), **arguments)
        return from_samples, broken_and_unbroken(tmp_path / "stream", (3,), data=Stream(), max_steps=5)

    results = ranks.run(2, job)
    for on_rank in results:
        assert all(torch.equal(*pair) for pair in on_rank)
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-4", "checkpoint-5"]
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/checkpoint-5")
    assert torch.equal(weights(saved), results[0][0][0])

    alone = new_trainer(tmp_path / "run", {}, callbacks=[Noise()], **arguments | {"max_steps": 6})
    with pytest.warns(relight.CheckpointWarning, match="not exactly"):
        assert alone.train(True).global_step == 6
    assert alone.state.log_history[0]["step"] == 3
    trainers.forget_accelerator()
