"""Hugging Face's Trainer on a real GPU."""

import pytest
import torch

import relight

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.usefixtures("quick_trainers"),
]
transformers = pytest.importorskip("transformers")

from support import trainers  # noqa: E402
from support.trainers import Crash, Crashed, Samples, new_trainer, trained  # noqa: E402

quick_trainers = pytest.fixture(trainers.quick_trainers)
ON_GPU = {"use_cpu": False, "dataloader_pin_memory": True}


@pytest.mark.parametrize(
    ("arguments", "options"),
    [({"fp16": True}, {"overlap": True}), ({"bf16": True, "dataloader_num_workers": 1}, {}), ({"lora": True}, {})],
)
def test_a_broken_run_ends_as_stock_trainers_unbroken_one(arguments, options):
    expected = trained(new_trainer("stock", save_strategy="no", **ON_GPU | arguments))
    for step in (2, 4):
        with pytest.raises(Crashed):
            new_trainer("run", options, callbacks=[Crash(step)], **ON_GPU | arguments).train(True)
    assert torch.equal(trained(new_trainer("run", options, **ON_GPU | arguments), True), expected)


def test_stock_trainer_gets_the_gpus_generator_and_the_scaler_back():
    arguments = ON_GPU | {"fp16": True, "data": Samples(augment=False)}
    expected = trained(new_trainer("stock", save_strategy="no", **arguments))
    with pytest.raises(Crashed):
        new_trainer("run", {}, callbacks=[Crash(2)], **arguments).train()
    with pytest.warns(relight.CheckpointWarning):
        relight.convert("run", "back/checkpoint-2", to="trainer")
    assert torch.equal(trained(new_trainer("back", **arguments), True), expected)
