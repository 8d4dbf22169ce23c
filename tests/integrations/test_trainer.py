"""`relight.transformers.attach` on one process. A resume is compared with stock Trainer's unbroken run."""

import gc
import json
import os
import runpy
import shutil
import signal
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from support.commands import relight_json

import relight
from relight._native.copier import Copier

transformers = pytest.importorskip("transformers")

from support import trainers  # noqa: E402
from support.trainers import Crash, Crashed, Noise, Samples, Stream, new_trainer, trained, weights  # noqa: E402

BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "metric_for_best_model": "score"}
pytestmark = pytest.mark.usefixtures("quick_trainers")
quick_trainers = pytest.fixture(trainers.quick_trainers)


def steps_in(folder):
    return sorted(int(name.split("-")[1]) for name in os.listdir(folder) if name.startswith("checkpoint-"))


def crash_after(step, folder, attach, callbacks=(), **arguments):
    with pytest.raises(Crashed):
        new_trainer(folder, attach, callbacks=[*callbacks, Crash(step)], **arguments).train(attach is not None or None)


def scored(folder, attach, **arguments):
    """A trainer whose score is best at step 2."""
    trainer = new_trainer(folder, attach, **BEST | arguments)
    trainer.compute_metrics = lambda _: {"score": -abs(trainer.state.global_step - 2)}
    return trainer


def losses(trainer):
    return [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]


SETUPS = {
    "evaluation": {"eval_strategy": "epoch", "eval_on_start": True},
    "saves at epochs' ends": {"save_strategy": "epoch", "eval_strategy": "epoch"},
    "workers": {"dataloader_num_workers": 1},
    "a stream": {"data": Stream()},
    "lora": {"lora": True},
}


@pytest.mark.parametrize("name", SETUPS)
def test_a_run_that_is_broken_anywhere_ends_as_stock_trainers_unbroken_one(name):
    arguments = SETUPS[name]
    if "lora" in arguments:
        pytest.importorskip("peft")
    stock = new_trainer("stock", callbacks=[Noise()], **arguments | {"save_strategy": "no"})
    expected = trained(stock)
    for step in (2, 4, 7):  # in the first epoch, at its end, and in the second
        crash_after(step, "run", {}, [Noise()], **arguments)
    resumed = new_trainer("run", {}, callbacks=[Noise()], **arguments)
    assert torch.equal(trained(resumed, True), expected)
    assert losses(resumed) == losses(stock)
    assert resumed.state.epoch == stock.state.epoch
    assert torch.equal(trained(new_trainer("run", {}, callbacks=[Noise()], **arguments), True), expected)


def test_a_resume_reads_no_sample_again_that_it_has_trained_on():
    class Counted(Samples):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    crash_after(3, "run", {}, max_steps=4, save_steps=3)
    data = Counted()
    new_trainer("run", {}, data=data, max_steps=4).train(True)
    assert data.reads == 2  # the last of the epoch's 14


def test_callbacks_that_have_a_state_dict_or_draw_in_on_save_go_on_exactly():
    class Average(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.mean = weights(model)

        def on_step_end(self, *_, model, **__):
            self.mean.lerp_(weights(model), 0.5)

        def on_save(self, *_, **__):
            torch.rand(1)

        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state):
            self.mean = state["mean"]

    unbroken, resumed = Average(), Average()
    trained(new_trainer("stock", callbacks=[unbroken], max_steps=3))
    crash_after(2, "run", {}, [Average()], max_steps=3)
    trained(new_trainer("run", {}, callbacks=[resumed], max_steps=3), True)
    assert torch.equal(resumed.mean, unbroken.mean)


def test_what_on_epoch_begin_does_counts_once_when_an_epoch_is_resumed():
    class Shrink(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, model, optimizer, lr_scheduler, **__):
            model.transformer.ln_f.weight.data *= 0.9
            optimizer.param_groups[0]["eps"] *= 10
            lr_scheduler.base_lrs[0] *= 0.5

    expected = trained(new_trainer("stock", callbacks=[Shrink()], max_steps=3, save_strategy="no"))
    crash_after(1, "run", {}, [Shrink()], max_steps=3)
    assert torch.equal(trained(new_trainer("run", {}, callbacks=[Shrink()], max_steps=3), True), expected)


def test_early_stopping_and_the_best_model_survive_the_loss_of_output_dir():
    def stopping(folder, attach, *more):
        callbacks = [transformers.EarlyStoppingCallback(3), *more]
        return scored(folder, attach, callbacks=callbacks, save_total_limit=2)

    expected = trained(stopping("stock", None))
    with pytest.raises(Crashed):
        stopping("run", {"mirror": "mirror"}, Crash(4)).train()
    shutil.rmtree("run")
    for _ in range(2):  # A run that has stopped early stays stopped.
        resumed = stopping("run", {"mirror": "mirror"})
        assert torch.equal(trained(resumed, True), expected)
        assert resumed.state.global_step == 5
        assert steps_in("run") == steps_in("mirror") == steps_in("stock") == [2, 5]
    assert resumed.state.best_model_checkpoint == "run/checkpoint-2"
    assert relight.open("run").metrics["eval_score"] == -3
    for folder in ("run", "mirror"):
        assert torch.equal(
            weights(transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-2")), expected
        )


def test_a_slow_mirror_gets_the_best_checkpoint_before_any_that_names_it(monkeypatch):
    copied, copy_files = [], Copier.copy_files
    later_save = threading.Event()

    def slowly(copier, commit, *more, **options):
        later_save.wait(0.5 if commit.root.step == 1 else 0)
        copied.append(commit.root.step)
        return copy_files(copier, commit, *more, **options)

    monkeypatch.setattr(Copier, "copy_files", slowly)
    options = {"mirror": "mirror", "on_commit": lambda checkpoint: checkpoint.step == 3 and later_save.set()}
    scored("run", options, max_steps=3).train()
    assert copied.index(2) < copied.index(3)

    shutil.rmtree("run/checkpoint-2")
    with pytest.warns(relight.CheckpointWarning, match="best checkpoint, run/checkpoint-2, is gone"):
        scored("run", {}, max_steps=3).train(True)


@pytest.mark.parametrize("arguments", [{"save_total_limit": 1}, {"save_strategy": "best"}, {"save_only_model": True}])
def test_the_same_checkpoints_are_left_as_by_stock_trainer(arguments):
    expected = trained(scored("stock", None, max_steps=3, **arguments))
    assert torch.equal(trained(scored("run", {}, max_steps=3, **arguments)), expected)
    assert steps_in("run") == steps_in("stock")
    assert ("optimizer" in relight.open("run").components) != ("save_only_model" in arguments)


def test_on_save_sees_a_folder_that_from_pretrained_opens_and_rotation_takes_all_of_it():
    seen = []

    class Reader(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            folder = f"run/checkpoint-{state.global_step}"
            assert torch.equal(weights(transformers.AutoModelForCausalLM.from_pretrained(folder)), weights(model))
            assert transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("w5") == 5
            seen.append(transformers.TrainerState.load_from_json(f"{folder}/trainer_state.json").global_step)
            with open(f"{folder}/samples.txt", "w") as file:
                file.write("added by a callback")

    arguments = {"max_steps": 3, "save_total_limit": 1, "processing_class": trainers.new_tokenizer()}
    trainer = new_trainer("run", {}, callbacks=[Reader()], **arguments)
    trainer.train()
    assert seen == [1, 2, 3]
    assert os.listdir("run") == ["checkpoint-3"]
    assert "tokenizer.json" in relight.open("run").files
    trainer.save_model()
    assert torch.equal(weights(transformers.AutoModelForCausalLM.from_pretrained("run")), weights(trainer.model))
    assert relight.open("run").step == 3


def test_training_goes_on_while_a_checkpoint_is_being_written():
    went_on, waited = threading.Event(), []

    class Later(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                went_on.set()

    options = {"on_commit": lambda _: waited.append(went_on.wait(30)), "overlap": True}
    new_trainer("run", options, callbacks=[Later()], max_steps=4, save_steps=2).train()
    assert waited == [True, True]


def test_a_resume_takes_a_snapshot_and_makes_up_for_a_save_that_only_memory_has(tmp_path):
    arguments = {"max_steps": 6, "save_steps": 4}
    options = {"memory": relight.Memory(tmp_path / "memory")}
    expected = trained(new_trainer("stock", callbacks=[Noise()], **arguments))
    crash_after(3, "run", options, [Noise()], **arguments)
    assert steps_in("run") == []
    crash_after(4, "run", options, [Noise()], **arguments)
    assert [start["step"] for start in relight.open("run").history] == [0, 3]
    shutil.rmtree("run/checkpoint-4")  # as if the kill had come before the commit
    assert torch.equal(trained(new_trainer("run", options, callbacks=[Noise()], **arguments), True), expected)
    assert steps_in("run") == [4, 6]
    assert not list((tmp_path / "memory").rglob("*.safetensors"))


def test_lora_stores_only_the_adapters_and_peft_opens_them():
    peft = pytest.importorskip("peft")
    expected = trained(new_trainer("run", {}, lora=True, max_steps=2))
    assert all("lora_" in key for key in relight.open("run").read("model"))
    assert torch.equal(weights(peft.PeftModel.from_pretrained(trainers.new_model(), "run/checkpoint-2")), expected)


@pytest.mark.parametrize("just_in_time", [False, True])
def test_sigterm_saves_and_exits(just_in_time):
    class Terminate(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

    arguments = {"max_steps": 5, "save_steps": 100}
    expected = trained(new_trainer("stock", **arguments))
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(relight.Preempted) as stop:
            new_trainer("run", {}, callbacks=[Terminate()], enable_jit_checkpoint=just_in_time, **arguments).train()
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert (stop.value.code, steps_in("run")) == (143, [3])
    assert os.path.exists("run/checkpoint-3/config.json")
    assert torch.equal(trained(new_trainer("run", {}, **arguments), True), expected)


def test_a_run_that_stock_trainer_began_goes_on_and_its_folders_rotate():
    arguments = {"data": Samples(augment=False), "max_steps": 6, "save_total_limit": 3}
    expected = trained(new_trainer("stock", **arguments))
    crash_after(2, "run", None, **arguments)
    os.remove("run/checkpoint-2/trainer_state.json")  # as after a kill in mid-save
    trainers.new_model().save_pretrained("run/checkpoint-0")  # the user's own

    crash_after(2, "run", {}, **arguments)
    assert steps_in("run") == [0, 1, 2]
    assert not {"model.safetensors", "optimizer.pt"} & set(os.listdir("run/checkpoint-2"))
    assert torch.equal(trained(new_trainer("run", {}, **arguments), True), expected)
    assert steps_in("run") == [0, 4, 5, 6]


@pytest.mark.parametrize("lora", [False, True])
def test_convert_hands_a_run_back_to_stock_trainer(lora):
    if lora:
        pytest.importorskip("peft")
    arguments = {"data": Samples(augment=False), "max_steps": 5, "lora": lora}
    expected = trained(new_trainer("stock", save_strategy="no", **arguments))
    crash_after(2, "run", {}, processing_class=trainers.new_tokenizer(), **arguments)
    with pytest.warns(relight.CheckpointWarning, match="no place for them: loader"):
        relight.convert("run", "back/checkpoint-2", to="trainer")
    assert "tokenizer.json" in os.listdir("back/checkpoint-2")
    assert torch.equal(trained(new_trainer("back", **arguments), True), expected)


@pytest.mark.parametrize("lora", [False, True])
def test_stock_trainer_cannot_go_on_from_our_folder_with_a_new_optimizer(lora):
    if lora:
        pytest.importorskip("peft")
    new_trainer("run", {"mirror": "mirror"}, max_steps=1, lora=lora).train()
    stock = new_trainer("mirror", max_steps=2, lora=lora)
    with pytest.raises(ValueError, match=r"relight convert .* --to trainer"):
        stock.train(True)
    assert stock.state.global_step == 1
    assert Path("run/checkpoint-1/rng_state_0.pth").exists()  # With several ranks, Trainer reads this one.


def test_the_hub_gets_no_lock_and_only_one_of_our_checkpoints_as_the_last(monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    hub = set()

    def upload(*_, folder_path, path_in_repo=".", ignore_patterns=None, delete_patterns=(), **__):
        there = [str(path.relative_to(path_in_repo)) for path in hub if path.is_relative_to(path_in_repo)]
        for name in filter_repo_objects(there, allow_patterns=delete_patterns):
            hub.remove(Path(path_in_repo, name))
        names = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file()]
        hub.update(Path(path_in_repo, name) for name in filter_repo_objects(names, ignore_patterns=ignore_patterns))
        return types.SimpleNamespace(done=lambda: True)

    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", upload)
    monkeypatch.setattr(transformers.trainer, "upload_folder", upload, raising=False)
    trainer = new_trainer("run", {}, max_steps=2, hub_strategy="checkpoint")
    trainer.args.push_to_hub, trainer.push_in_progress, trainer.hub_model_id = True, None, "no/repository"
    hub.add(Path("last-checkpoint/notes.json"))
    trainer.train()
    assert {path.name for path in hub if path.parent.name} == {*os.listdir("run/checkpoint-2"), "notes.json"}

    monkeypatch.setattr(trainer, "create_model_card", lambda **_: None)
    Path("run/.relight-superseded").touch()
    trainer.push_to_hub()
    top = {path.name for path in hub if not path.parent.name}
    assert top == {"config.json", "generation_config.json", "model.safetensors", "training_args.bin"}


def test_the_command_line_prunes_our_plain_files_and_nothing_of_anyone_elses():
    crash_after(1, "run", None, max_steps=4)
    trainer = new_trainer("run", {}, max_steps=4)
    trainer.train(True)
    relight.save({"model": trainer.model}, "run/checkpoint-100", step=100)
    Path("run/checkpoint-3/notes.txt").write_text("mine")
    (listed,) = Path("run/checkpoint-3").glob("plain-*.json")
    listed.write_text(json.dumps([*json.loads(listed.read_text()), "../checkpoint-1/config.json"]))
    stock = sorted(os.listdir("run/checkpoint-1"))
    assert [checkpoint.step for checkpoint in relight.follow("run", timeout=0)] == [2, 3, 4]
    os.remove("run/checkpoint-2/checkpoint.json")  # as if a kill had cut a save or a prune short

    assert relight_json("prune", "run", "--keep", 1)["removed"] == ["run/checkpoint-3"]
    assert steps_in("run") == [1, 3, 4, 100]
    assert (sorted(os.listdir("run/checkpoint-1")), os.listdir("run/checkpoint-3")) == (stock, ["notes.txt"])
    assert "checkpoint-4" in str(relight_json("verify", "run")) + str(relight_json("ls", "run"))


def test_a_resume_mends_the_plain_files_that_a_kill_in_a_second_save_of_the_step_has_taken():
    expected = trained(new_trainer("run", {}, max_steps=1))
    for name in ("trainer_state.json", "model.safetensors.index.json"):
        os.remove(f"run/checkpoint-1/{name}")
    new_trainer("run", {}, max_steps=1).train(True)
    assert torch.equal(weights(transformers.AutoModelForCausalLM.from_pretrained("run/checkpoint-1")), expected)


def test_the_limit_takes_the_empty_folder_that_a_kill_at_the_end_of_a_prune_has_left():
    with pytest.raises(Crashed):
        new_trainer("run", {}, max_steps=3, save_total_limit=1, callbacks=[Crash(2)]).train()
    os.mkdir("run/checkpoint-1")
    new_trainer("run", {}, max_steps=3, save_total_limit=1).train(True)
    assert os.listdir("run") == ["checkpoint-3"]


def test_a_path_rolls_back_or_forks_and_nothing_else_writes_over_a_run():
    expected = trained(new_trainer("run", {}, max_steps=3))
    with pytest.raises(relight.RunConflictError, match="resume_from_checkpoint=True"):
        new_trainer("run", {}).train()
    assert torch.equal(trained(new_trainer("fork", {}, max_steps=3), "run/checkpoint-1"), expected)
    assert steps_in("fork") == [2, 3]
    with pytest.raises(relight.RunConflictError, match="already holds a run"):
        new_trainer("fork", {}).train("run/checkpoint-1")
    with pytest.raises(relight.CheckpointNotFoundError):
        new_trainer("run", {}).train("run/checkpoint-9")

    with pytest.raises(Crashed):
        new_trainer("run", {}, max_steps=3, callbacks=[Crash(2)]).train("run/checkpoint-1")
    assert relight.open("run").step == 2
    os.mkdir("run/checkpoint-7")
    with pytest.warns(relight.CheckpointWarning, match="cut short"):
        last = transformers.trainer_utils.get_last_checkpoint("run")
        assert torch.equal(trained(new_trainer("run", {}, max_steps=3), last), expected)


@pytest.mark.parametrize(
    "change", [{"per_device_train_batch_size": 3}, {"gradient_accumulation_steps": 3}, {"ignore_data_skip": True}]
)
def test_other_batches_go_on_as_in_stock_trainer_and_say_that_it_is_not_exact(change):
    crash_after(1, "run", {}, max_steps=3)
    trainer = new_trainer("run", {}, max_steps=3, **change)
    with pytest.warns(relight.CheckpointWarning, match="not exactly"):
        assert trainer.train(True).global_step == 3


def test_a_subclass_keeps_its_class_and_what_it_adds_to_a_checkpoint():
    class Mine(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            torch.save({}, f"{output_dir}/head.pt")

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            with open(f"run/checkpoint-{self.state.global_step}/mine.json", "w") as file:
                json.dump(self.state.global_step, file)

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            with open(f"{checkpoint}/mine.json") as file:
                self.loaded = json.load(file)

    crash_after(1, "run", {}, cls=Mine, max_steps=2)
    trainer = new_trainer("run", cls=Mine, max_steps=2)
    assert relight.transformers.attach(trainer) is trainer
    assert isinstance(trainer, Mine) and type(trainer).__name__ == "Mine"
    trainer.train(True)
    assert trainer.loaded == 1
    assert {"head.pt", "mine.json", "model.safetensors", "checkpoint.json"} <= set(os.listdir("run/checkpoint-2"))


def test_a_subclass_that_saves_by_itself_is_reported():
    class Mine(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            transformers.Trainer._save_checkpoint(self, model, trial)

    with pytest.warns(relight.CheckpointWarning, match="aren't relight's"):
        new_trainer("run", {}, cls=Mine, max_steps=1).train()


def test_ddp_resumes_exactly_and_then_goes_on_as_one_process(ranks, tmp_path):
    arguments = {"data": Samples(count=20), "max_steps": 4, "eval_strategy": "epoch", "save_total_limit": 2}

    def job():
        gc.freeze()
        return trainers.broken_and_unbroken(tmp_path, (1, 3), **arguments)

    for resumed, expected in ranks.run(2, job):
        assert torch.equal(resumed, expected)
    assert steps_in("run") == [3, 4]
    assert torch.equal(weights(transformers.AutoModelForCausalLM.from_pretrained("run/checkpoint-4")), expected)

    alone = new_trainer("run", {}, callbacks=[Noise()], **arguments | {"max_steps": 5})
    with pytest.warns(relight.CheckpointWarning, match="not exactly"):
        assert alone.train(True).global_step == 5
    assert alone.state.log_history[0]["step"] == 3


def test_the_example_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["hf_trainer.py", "run", "10"])
    ends = []
    for _ in range(2):
        trainers.forget_accelerator()
        runpy.run_path(str(Path(__file__).parents[2] / "examples/hf_trainer.py"), run_name="__main__")
        assert "Finished at step 10" in capsys.readouterr().out
        ends.append(relight.open("run").read("model"))
        assert len(relight.open("run").history) == len(ends)
        shutil.rmtree("run/checkpoint-10")
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_what_attach_cannot_do_is_refused_at_once(monkeypatch):
    trainer = new_trainer("run")
    with pytest.raises(TypeError, match="own settings say when to save"):
        relight.transformers.attach(trainer, every=5)
    with pytest.raises(TypeError, match=r"takes a transformers\.Trainer"):
        relight.transformers.attach(trainer.model)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="pass the bucket as mirror="):
        patch.setattr(trainer.args, "output_dir", "s3://bucket/run")
        relight.transformers.attach(trainer)
    with monkeypatch.context() as patch, pytest.raises(relight.UnsupportedValueError, match="DeepSpeed"):
        patch.setattr(trainer, "is_deepspeed_enabled", True)
        relight.transformers.attach(trainer)
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(relight.UnsupportedValueError, match="lacks _run_epoch"):
        relight.transformers.attach(trainer)
    assert type(trainer) is transformers.Trainer
