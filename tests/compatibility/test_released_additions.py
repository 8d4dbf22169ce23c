"""What the second release added to format 1, in folders that it wrote and that are never written again.

`write_fixtures` is how they were made. The runs here train on small whole numbers, so that every processor and every
version of torch gets the same bits.
"""

import contextlib
import math
import pathlib
import shutil
import warnings

import pytest
import safetensors.torch
import torch
from support import hub_models
from support.training import assert_same
from torch import nn

import relight

FIXTURES = pathlib.Path(__file__).parent / "format-1-additions"
SIDE_FILES = {"tokenizer/vocab.txt": b"a\nb\n", "empty": b""}
STEPS = 9
STOP = 5  # This is in the middle of the second epoch.


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"inputs": torch.randint(9, (3,)).float() + index}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3))
        self.base = nn.Parameter(torch.arange(3.0), requires_grad=False)

    def forward(self, inputs):
        return {"loss": (self.weight * (inputs + self.base + torch.randint(9, ()))).sum()}


class Counter:
    def __init__(self):
        self.count = 0


class CountingSGD(torch.optim.SGD):
    """Keeps state in an attribute and in an object, where a state dict doesn't look for it."""

    def __init__(self, parameters):
        super().__init__([parameter for parameter in parameters if parameter.requires_grad], lr=0.5, momentum=0.5)
        self.updates = 0

    @torch.no_grad()
    def step(self):
        super().step()
        self.updates += 1
        for parameter in self.param_groups[0]["params"]:
            counter = self.state[parameter].setdefault("counter", Counter())
            counter.count += 2
            parameter += self.updates + counter.count


def new_state():
    model = Model()
    loader = relight.DataLoader(Samples(), 2, shuffle=True)
    return model, {"model": relight.trainable(model), "optimizer": CountingSGD(model.parameters()), "loader": loader}


def train(folder, stop):
    torch.manual_seed(0)
    model, state = new_state()
    with relight.Checkpointer(folder, state, files=SIDE_FILES) as checkpointer:
        restored = checkpointer.resume()
        assert restored.exact
        step = restored.step
        while step < stop:
            for batch in state["loader"]:
                model(**batch)["loss"].backward()
                state["optimizer"].step()
                state["optimizer"].zero_grad()
                step += 1
                if step == stop:
                    checkpointer.save(step)
                    break
    return restored.step, model.weight


def write_run(folder):
    """The run diverges after `STOP`, and is rolled back to there."""
    train(folder, STOP)
    model, state = new_state()
    with warnings.catch_warnings(action="ignore"), relight.Checkpointer(folder, state, files=SIDE_FILES) as run:
        run.resume()
        model.weight.data.fill_(math.nan)
        run.save(STOP + 1)
        run.resume(step=STOP)
        run.save(STOP)
    relight.open(folder).record({"score": 0.5})


def train_with_trainer(folder, resume, **arguments):
    transformers = pytest.importorskip("transformers")
    from support.trainers import forget_accelerator

    model = Model()
    settings = {"max_steps": STEPS, "per_device_train_batch_size": 2, "max_grad_norm": 0, "use_cpu": True}
    args = transformers.TrainingArguments(
        str(folder), lr_scheduler_type="constant", disable_tqdm=True, report_to="none", **settings, **arguments
    )
    optimizer = torch.optim.SGD([model.weight], lr=0.5, momentum=0.5)
    updates = []
    optimizer.register_step_post_hook(lambda *_: updates.append(None))
    with contextlib.ExitStack() as stack:
        stack.callback(forget_accelerator)
        trainer = transformers.Trainer(model, args, train_dataset=Samples(), optimizers=(optimizer, None))
        relight.transformers.attach(trainer).train(resume_from_checkpoint=resume)
    return len(updates), model.weight


def train_with_lightning(folder, resume):
    pl = pytest.importorskip("lightning.pytorch")
    updates = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            updates.append(None)
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD([self.model.weight], lr=0.5, momentum=0.5)

    torch.manual_seed(0)
    module = Module()
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=STOP)
    saver.dirpath = folder  # Its constructor makes the path absolute.
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = relight.lightning.attach(pl.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=[saver], **quiet))
    trainer.fit(module, torch.utils.data.DataLoader(Samples(), 2, shuffle=True), ckpt_path=resume)
    return len(updates), module.model.weight


def state_with_momentum(dtype):
    model = Model().to(dtype)
    return {"model": model, "optimizer": torch.optim.SGD([model.weight], lr=0.5, momentum=0.5)}


def write_cast(folder):
    """A conversion casts the weights, and records that it has left the momentum as it was."""
    state = state_with_momentum(torch.float32)
    state["model"].weight.grad = torch.arange(3.0)
    state["optimizer"].step()
    relight.save(state, "before-the-cast")
    relight.convert("before-the-cast", folder, dtype=torch.bfloat16)
    shutil.rmtree("before-the-cast")


def write_fixtures(ranks):
    """Call it from an empty folder. The paths are relative because Trainer and Lightning store theirs."""

    def write_nodes(folder):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        rank = torch.distributed.get_rank()
        state = {"shards": distribute_tensor(torch.arange(5.0), init_device_mesh("cpu", (2,)), [Shard(0)]), "own": rank}
        options = {"each_node": True, "copies": 2, "mirror": folder / "node-mirror"}
        with relight.Checkpointer(folder / ("node-with-copies", "lost")[rank], state, **options) as checkpointer:
            checkpointer.save(STOP)

    write_run("run")
    write_cast("cast")
    train_with_trainer("trainer", None, save_steps=STOP)
    shutil.rmtree(f"trainer/checkpoint-{STEPS}")
    train_with_lightning("lightning", None)
    ranks.run(2, write_nodes, pathlib.Path.cwd())
    shutil.rmtree("lost")
    model = hub_models.build("MixtralForCausalLM", num_local_experts=2)
    relight.save({"model": model}, "publishable", config=model.config)
    model.save_pretrained("published")
    shutil.copytree(".", FIXTURES)


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Works in a copy of the fixtures."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copies"))


def test_a_released_run_goes_on_exactly_from_its_roll_back(copies):
    checkpoint = relight.open("run")
    assert (checkpoint.step, checkpoint.metrics, dict(checkpoint.files)) == (STOP, {"score": 0.5}, SIDE_FILES)
    assert relight.load(f"run/step-{STOP + 1:08}")["model"]["weight"].isnan().all()
    _, expected = train("unbroken", STEPS)
    assert_same(train("run", STEPS), (STOP, expected))


def test_a_released_run_of_trainer_goes_on_exactly(copies):
    _, expected = train_with_trainer("unbroken", None, save_strategy="no")
    assert_same(train_with_trainer("trainer", True, save_steps=STOP), (STEPS - STOP, expected))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_a_released_fit_of_lightning_goes_on_exactly(copies):
    _, expected = train_with_lightning("unbroken", None)
    assert_same(train_with_lightning("lightning", f"lightning/step={STOP}.ckpt"), (STEPS - STOP, expected))


@pytest.mark.parametrize("name", ["node-with-copies", "node-mirror"])
def test_released_parts_of_nodes_open_as_one_checkpoint(name):
    relight.open(FIXTURES / name).verify()
    for rank in (0, 1):
        assert_same(relight.load(FIXTURES / name, rank=rank), {"shards": torch.arange(5.0), "own": rank})


def test_a_released_checkpoint_is_exported_as_its_model_would_have_saved_itself(tmp_path):
    hub_models.export(FIXTURES / "publishable", tmp_path)
    found, expected = (
        safetensors.torch.load_file(f"{at}/model.safetensors") for at in (tmp_path, FIXTURES / "published")
    )
    hub_models.assert_same_tensors(found, expected)
    assert (tmp_path / "config.json").exists()


@pytest.mark.filterwarnings("ignore::relight.CheckpointWarning")
def test_a_released_conversion_has_its_momentum_follow_the_cast_weights():
    state = state_with_momentum(torch.bfloat16)
    assert not relight.restore(state, FIXTURES / "cast").exact
    momentum = state["optimizer"].state[state["model"].weight]["momentum_buffer"]
    assert_same(momentum, torch.arange(3, dtype=torch.bfloat16))
