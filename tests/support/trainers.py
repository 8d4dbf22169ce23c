"""Tiny runs of Hugging Face's Trainer, in which everything that a resume can get wrong changes the weights."""

import gc
import random

import accelerate
import pytest
import torch
import transformers
from transformers.trainer_callback import ExportableState

import relight.transformers

SAMPLES = 14  # With batches of 2 and accumulation over 2, an epoch has 4 updates, of which the last is short.


def sample(index, augment):
    tokens = torch.randint(16, (6,), generator=torch.Generator().manual_seed(index))
    if augment:
        tokens[random.randrange(6)] = torch.randint(16, ())
    return {"input_ids": tokens, "labels": tokens}


class Samples(torch.utils.data.Dataset):
    def __init__(self, augment=True, count=SAMPLES):
        self.augment, self.count = augment, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(range(self.count)[index], self.augment)


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and ends where an update does."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (sample(index + 100 * self.epoch, augment=True) for index in range(16))


class Noise(transformers.TrainerCallback, ExportableState):
    """Makes its state when training begins, and draws random numbers wherever a resume might repeat a call."""

    count = 0

    def on_train_begin(self, *_, **__):
        self.count = 0
        torch.rand(1)

    def on_epoch_begin(self, *_, **__):
        self.count += 10
        torch.rand(1)

    def on_epoch_end(self, *_, **__):
        self.count += 100
        torch.rand(1)

    def on_pre_optimizer_step(self, *_, optimizer, **__):
        self.count += 1
        next(p for p in optimizer.param_groups[0]["params"] if p.grad is not None).grad.add_(self.count * 1e-3)

    def state(self):
        return {"args": {}, "attributes": {"count": self.count}}


class Crashed(Exception):
    pass


class Crash(transformers.TrainerCallback):
    """Fails in the update after `step`."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Crashed


def new_model(lora=False):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        import peft

        adapters = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(model, adapters)
    return model


def new_tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(16)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")


ARGUMENTS = {
    "max_steps": 10,
    "save_steps": 1,
    "logging_steps": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
    "dataloader_pin_memory": False,
}


def new_trainer(
    folder, attach=None, *, model=None, lora=False, data=None, callbacks=(), cls=transformers.Trainer, **arguments
):
    """`attach` has the options of `attach`, or is None for stock Trainer."""
    forget_accelerator()
    parts = {name: arguments.pop(name, None) for name in ("processing_class", "compute_metrics")}
    args = transformers.TrainingArguments(str(folder), **ARGUMENTS | arguments)
    trainer = cls(
        new_model(lora) if model is None else model,
        args,
        train_dataset=Samples() if data is None else data,
        eval_dataset=Samples(augment=False, count=2),
        callbacks=list(callbacks),
        **parts,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer if attach is None else relight.transformers.attach(trainer, **attach)


def forget_accelerator():
    """Accelerate keeps its state in globals, which would outlive a test."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def weights(model):
    whole = (value.full_tensor() if hasattr(value, "full_tensor") else value for value in model.state_dict().values())
    return torch.cat([value.detach().flatten().cpu() for value in whole])


def trained(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    return weights(trainer.model)


class ShardedOnCpu(transformers.Trainer):
    """Accelerate turns FSDP on only for accelerators. All that follows that choice runs on a CPU too."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        state.distributed_type = accelerate.DistributedType.FSDP
        state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
        )
        self.is_fsdp_enabled = True


def broken_and_unbroken(folder, steps, **arguments):
    """The weights of a run that fails after each of `steps`, and those of stock Trainer's unbroken run."""
    expected = trained(new_trainer(folder / "stock", callbacks=[Noise()], save_strategy="no", **arguments))
    for step in steps:
        with pytest.raises(Crashed):
            new_trainer(folder / "run", {}, callbacks=[Noise(), Crash(step)], **arguments).train(True)
    return trained(new_trainer(folder / "run", {}, callbacks=[Noise()], **arguments), True), expected


def quick_trainers(tmp_path, monkeypatch):
    """A fixture. Each `train()` collects garbage, which takes longer than a tiny run unless old objects are frozen."""
    monkeypatch.chdir(tmp_path)
    gc.freeze()
    yield
    gc.unfreeze()
    forget_accelerator()
