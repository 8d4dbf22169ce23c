"""More of Trainer's set-ups, subclasses and models than `make test` has time for."""

import gc
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.commands import relight_says

import relight

transformers = pytest.importorskip("transformers")

from support import trainers  # noqa: E402
from support.trainers import Crash, Crashed, Noise, Samples, new_trainer, trained, weights  # noqa: E402

pytestmark = pytest.mark.usefixtures("quick_trainers")
quick_trainers = pytest.fixture(trainers.quick_trainers)


def hub_stream():
    import datasets

    rows = datasets.Dataset.from_list([trainers.sample(index, augment=False) for index in range(16)])
    return rows.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=4).with_format("torch")


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return relight.DataLoader(self.train_dataset, batch_size=2, shuffle=True, seed=1)


class TorchLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, batch_size=2, shuffle=True)


class ShortEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2


class Pause(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3


class Masking(transformers.Trainer):
    def __init__(self, *arguments, **options):
        tokenizer = trainers.new_tokenizer()
        tokenizer.mask_token = "w2"
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=3)
        super().__init__(*arguments, data_collator=collator, **options)


class Reseeded(Samples):
    def __init__(self):
        super().__init__(augment=False)
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.generator = torch.Generator().manual_seed(epoch)

    def __getitem__(self, index):
        return super().__getitem__(index) | {"labels": torch.randint(16, (6,), generator=self.generator)}


EVALUATION = {"eval_strategy": "steps", "eval_steps": 2}
PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
SETUPS = {
    "an unseeded sampler": lambda: {"accelerator_config": {"use_seedable_sampler": False}},
    "grouped by length": lambda: {"train_sampling_strategy": "group_by_length", "data": Samples(augment=False)},
    "a shuffled stream of datasets": lambda: {"data": hub_stream()},
    "that stream, with workers": lambda: {"data": hub_stream(), "dataloader_num_workers": 2},
    "a stream, with persistent workers": lambda: {"data": hub_stream(), **PERSISTENT},
    "persistent workers": lambda: PERSISTENT,
    "persistent workers that evaluate": lambda: PERSISTENT | EVALUATION,
    "a seeded collator, which evaluates too": lambda: {"cls": Masking, **EVALUATION},
    "a dataset that seeds itself for each epoch": lambda: {"data": Reseeded()},
    "relight's loader": lambda: {"cls": OwnLoader},
    "torch's loader": lambda: {"cls": TorchLoader},
    "an epoch that a callback ends": lambda: {"more": [ShortEpochs()]},
    "by epochs": lambda: {"max_steps": -1, "num_train_epochs": 2.5, "dataloader_drop_last": True},
    "bf16 and NEFTune": lambda: {"bf16": True, "neftune_noise_alpha": 5, "optim": "adafactor"},
    "a plateau": lambda: {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "mode": "max"},
        "metric_for_best_model": "loss",
        "eval_strategy": "steps",
        "eval_steps": 1,
    },
}


@pytest.mark.parametrize("name", SETUPS)
def test_a_broken_run_ends_as_stock_trainers_unbroken_one(name):
    def make(folder, attach, *callbacks):
        arguments = dict(SETUPS[name]())
        return new_trainer(folder, attach, callbacks=[Noise(), *arguments.pop("more", ()), *callbacks], **arguments)

    expected = trained(make("stock", None))
    for step in (1, 2, 4, 7):
        with pytest.raises(Crashed):
            make("run", {}, Crash(step)).train(True)
    assert torch.equal(trained(make("run", {}), True), expected)


@pytest.mark.parametrize("arguments", [{"dataloader_num_workers": 1}, {"data": trainers.Stream()}])
def test_a_collators_generator_that_cannot_be_restored_is_reported(arguments):
    arguments = arguments | {"lr_scheduler_type": "constant"}
    new_trainer("run", {}, cls=Masking, max_steps=1, **arguments).train()
    with pytest.warns(relight.CheckpointWarning, match="not exactly.*generator"):
        new_trainer("run", {}, cls=Masking, max_steps=2, **arguments).train(True)


def test_a_trainer_may_run_on_another_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(new_trainer("run", {}, max_steps=1).train).result()
    assert relight.open("run").step == 1


def test_an_epoch_that_persistent_workers_may_never_have_heard_of_is_reported():
    arguments = {"data": trainers.Stream(), "save_strategy": "epoch", **PERSISTENT}
    with pytest.raises(Crashed):
        new_trainer("run", {}, callbacks=[Crash(5)], **arguments).train()
    with pytest.warns(relight.CheckpointWarning, match="persistent workers"):
        new_trainer("run", {}, **arguments).train(True)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_run_that_a_callback_has_paused_goes_on_in_mid_epoch(strategy):
    expected = trained(new_trainer("stock", save_strategy="no"))
    new_trainer("run", {}, callbacks=[Pause()], save_strategy=strategy).train()
    assert torch.equal(trained(new_trainer("run", {}, save_strategy=strategy), True), expected)


@pytest.mark.parametrize("lora", [False, True])
def test_trls_trainer_resumes_exactly(lora):
    trl = pytest.importorskip("trl")
    import datasets
    import peft

    def make(folder, *callbacks):
        trainers.forget_accelerator()
        texts = datasets.Dataset.from_dict({"text": [f"w{n + 1} w3 w{15 - n} w2" for n in range(14)]})
        adapters = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM") if lora else None
        return trl.SFTTrainer(
            trainers.new_model(),
            trl.SFTConfig(folder, **trainers.ARGUMENTS | {"max_steps": 6, "bf16": False}),
            train_dataset=texts,
            processing_class=trainers.new_tokenizer(),
            peft_config=adapters,
            callbacks=list(callbacks),
        )

    expected = trained(make("stock"))
    with pytest.raises(Crashed):
        relight.transformers.attach(make("run", Crash(3))).train(True)
    assert torch.equal(trained(relight.transformers.attach(make("run")), True), expected)
    assert "README.md" in os.listdir("run")  # which its own `_save_checkpoint` writes


@pytest.mark.parametrize("options", [{"compress": True}, {"incremental": True}, {"background": False}])
def test_every_way_to_write_resumes_exactly_also_with_a_model_that_is_no_pretrained_one(options):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = trainers.new_model()

        def forward(self, input_ids, labels):
            return self.inner(input_ids, labels=labels)

    expected = trained(new_trainer("stock", model=Plain(), save_strategy="no"))
    with pytest.raises(Crashed):
        new_trainer("run", options, model=Plain(), callbacks=[Crash(3)]).train()
    assert torch.equal(trained(new_trainer("run", options, model=Plain()), True), expected)


def test_a_batch_size_that_trainer_has_found_is_used_again():
    class Tight(transformers.Trainer):
        def training_step(self, model, inputs, *more):
            if len(inputs["labels"]) > 2:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *more)

    arguments = {"cls": Tight, "auto_find_batch_size": True, "per_device_train_batch_size": 3}
    arguments |= {"data": Samples(augment=False), "max_steps": 5}
    expected = trained(new_trainer("stock", **arguments))
    with pytest.raises(Crashed):
        new_trainer("run", {}, callbacks=[Crash(2)], **arguments).train(True)
    assert torch.equal(trained(new_trainer("run", {}, **arguments), True), expected)


def test_save_only_model_resumes_the_weights_and_says_so():
    with pytest.raises(Crashed):
        new_trainer("run", {}, callbacks=[Crash(2)], save_only_model=True).train()
    with pytest.warns(relight.CheckpointWarning, match="save_only_model"):
        assert new_trainer("run", {}, max_steps=3).train(True).global_step == 3


def test_one_trainer_goes_on_after_its_own_failure_and_a_damaged_checkpoint():
    expected = trained(new_trainer("stock", save_strategy="no"))
    crash = Crash(3)
    trainer = new_trainer("run", {}, callbacks=[crash])
    with pytest.raises(Crashed):
        trainer.train()
    crash.step = None
    (damaged,) = Path("run/checkpoint-3").glob("optimizer-*")
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    with pytest.warns(relight.CheckpointWarning, match="corrupt"):
        assert torch.equal(trained(trainer, True), expected)


def test_ranks_resume_from_a_peers_memory_and_from_folders_of_their_own(ranks, tmp_path):
    def job():
        gc.freeze()
        rank = torch.distributed.get_rank()
        arguments = {"data": Samples(count=20), "max_steps": 5, "save_steps": 4}
        expected = trained(new_trainer(tmp_path / "stock", **arguments))

        options = {"memory": relight.Memory(tmp_path / f"memory-{rank}"), "copies": 2}
        with pytest.raises(Crashed):
            new_trainer(tmp_path / "run", options, callbacks=[Crash(2)], **arguments).train(True)
        torch.distributed.barrier()
        if rank == 0:
            shutil.rmtree(tmp_path / "memory-0")
        from_memory = trained(new_trainer(tmp_path / "run", options, callbacks=[Crash(0)], **arguments), True)

        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        own = tmp_path / f"node-{rank}"
        with pytest.raises(Crashed):
            new_trainer(own, {}, callbacks=[Crash(4)], save_on_each_node=True, **arguments).train(True)
        from_node = trained(new_trainer(own, {}, callbacks=[Crash(0)], save_on_each_node=True, **arguments), True)
        opened = weights(transformers.AutoModelForCausalLM.from_pretrained(own / "checkpoint-5"))
        return [torch.equal(each, expected) for each in (from_memory, from_node, opened)]

    assert ranks.run(2, job, time_limit=280) == [[True] * 3] * 2


SCRIPT = """
import transformers
from support.trainers import Noise, new_trainer

class Forgetful(transformers.TrainerCallback):
    count = 0
    on_pre_optimizer_step = Noise.on_pre_optimizer_step

arguments = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1}
new_trainer("run", {"mirror": "mirror"}, callbacks=[CALLBACK()], **arguments).train(resume_from_checkpoint=True)
"""


@pytest.mark.parametrize(("callback", "code"), [("Noise", 0), ("Forgetful", 1)])
def test_relight_check_tells_a_callback_that_saves_its_state_from_one_that_does_not(callback, code, monkeypatch):
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    Path("train.py").write_text(SCRIPT.replace("CALLBACK", callback))
    relight_says("check", "--at", 4, "--steps", 8, "--", sys.executable, "train.py", code=code)
    assert (os.listdir("run"), os.path.exists("mirror")) == ([], False)


TEXT = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
SEQ2SEQ = {"vocab_size": 16, "d_model": 8, "decoder_start_token_id": 0}
MODELS = {
    "LlamaForCausalLM": TEXT | {"tie_word_embeddings": True},
    "GPTNeoXForCausalLM": TEXT,
    "MixtralForCausalLM": TEXT | {"num_key_value_heads": 1, "num_local_experts": 3},
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": SEQ2SEQ | {"d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
    "BartForConditionalGeneration": SEQ2SEQ
    | {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 1, "decoder_attention_heads": 1},
}


@pytest.mark.parametrize("name", MODELS)
def test_from_pretrained_opens_a_checkpoint_of_any_architecture(name):
    cls = getattr(transformers, name)
    expected = trained(new_trainer("run", {}, model=cls(cls.config_class(**MODELS[name])), max_steps=1))
    assert torch.equal(weights(cls.from_pretrained("run/checkpoint-1")), expected)


def test_the_hub_gets_finished_files_under_their_usual_names(monkeypatch):
    uploads = []

    class Done:
        def done(self):
            return True

    def upload(_, *, folder_path, **__):
        uploads.append(set(os.listdir(folder_path)))
        return Done()

    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", upload)
    monkeypatch.setattr(transformers.trainer, "upload_folder", lambda **given: upload(None, **given), raising=False)
    trainer = new_trainer("run", {}, max_steps=2, hub_strategy="checkpoint")
    trainer.args.push_to_hub, trainer.push_in_progress = True, None  # No repository is made.
    trainer.train()
    *_, top, checkpoint = uploads
    assert len(uploads) == 4
    assert {name for name in top if "safetensors" in name} == {"model.safetensors"}
    assert {"checkpoint.json", "trainer_state.json", "model.safetensors"} <= checkpoint


def test_ddp_and_fsdp_resume_exactly_with_adapters_too(ranks, tmp_path):
    def job():
        gc.freeze()
        outcomes = {}
        for name, arguments in {
            "DDP, workers": {"dataloader_num_workers": 1, "eval_strategy": "epoch"},
            "DDP, unseeded": {"accelerator_config": {"use_seedable_sampler": False}},
            "DDP, a stream": {"data": trainers.Stream()},
            "DDP, LoRA": {"lora": True},
            "FSDP": {"cls": trainers.ShardedOnCpu},
            "FSDP, LoRA": {"cls": trainers.ShardedOnCpu, "lora": True},
        }.items():
            arguments = {"data": Samples(count=20), "max_steps": 5} | arguments
            outcomes[name] = torch.equal(*trainers.broken_and_unbroken(tmp_path / name, (1, 3), **arguments))
        return outcomes

    for outcomes in ranks.run(2, job, time_limit=280):
        assert all(outcomes.values()), outcomes
