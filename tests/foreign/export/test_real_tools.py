"""Accelerate, Lightning, DCP and transformers read what we write, and go on as from their own files."""

import random

import lightning
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support.converting import convert, through_ours
from support.foreign import assert_same, save_dcp, states, trained
from support.training import Tally
from torch import nn
from torch.distributed.checkpoint import format_utils
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import relight

pytestmark = pytest.mark.filterwarnings("ignore", "error::relight.CheckpointWarning")


def train(live, steps=3):
    """It draws from every global generator."""
    for _ in range(steps):
        live["optimizer"].zero_grad()
        scale = random.random() + np.random.rand()
        (live["model"](torch.randn(4, 3)).square().sum() * scale).backward()
        live["optimizer"].step()
        live["scheduler"].step()
    return live["model"].state_dict()


@pytest.fixture
def accelerated():
    def prepare(live, *registered):
        accelerator = Accelerator(cpu=True)
        accelerator.register_for_checkpointing(*registered)
        return accelerator, dict(zip(live, accelerator.prepare(*live.values()), strict=True))

    yield prepare
    AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_resumes_after_a_round_trip(accelerated, tmp_path):
    accelerator, live = accelerated(trained(), Tally(7))
    accelerator.step = 3
    accelerator.save_state(tmp_path / "own")
    wanted = train(live)
    assert not through_ours(tmp_path / "own", tmp_path / "back", "accelerate").notes

    accelerator, live = accelerated(trained(seed=1, steps=0), count := Tally(0))
    accelerator.load_state(tmp_path / "back")
    assert_same(train(live), wanted)
    assert (count.seen, accelerator.step) == (7, 3)


def test_accelerate_resumes_a_run_of_ours(accelerated, live, tmp_path):
    names = {"net": "model", "adam": "optimizer", "decay": "scheduler"}
    relight.save({**{name: live[role] for name, role in names.items()}, "count": Tally(7)}, tmp_path / "ours")
    wanted = train(live)
    assert "count" in convert(tmp_path / "ours", tmp_path / "without", "accelerate").notes[0]
    convert(tmp_path / "ours", tmp_path / "out", "accelerate", rename={"custom_0": "count"})

    accelerator, live = accelerated(trained(seed=1, steps=0), count := Tally(0))
    accelerator.load_state(tmp_path / "out")
    assert_same(train(live), wanted)
    assert count.seen == 7


def test_accelerate_loads_tied_weights(accelerated, tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    relight.save({"model": (saved := tied())}, tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "out", "accelerate")
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(tied())
    accelerator.load_state(tmp_path / "out")
    assert_same(model.state_dict(), saved.state_dict())


def test_accelerate_gets_each_ranks_generators(shared, tmp_path):
    source = shared / "corpus/accelerate-two-ranks/state"
    convert(source, tmp_path / "out", "accelerate")
    for name in ("random_states_0.pkl", "random_states_1.pkl"):
        found, wanted = (torch.load(folder / name, weights_only=False) for folder in (tmp_path / "out", source))
        assert found["random_state"] == wanted["random_state"]
        assert torch.equal(found["torch_manual_seed"], wanted["torch_manual_seed"])
    assert "the generators" in convert(source, tmp_path / "ours").notes[0]


BATCHES = list(torch.randn(4, 4, 3, generator=torch.Generator().manual_seed(0)))


class Lit(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.save_hyperparameters()
        self.live = trained(seed, steps=0)
        self.net = self.live["model"]

    def training_step(self, batch):
        return self.net(batch).square().sum()

    def configure_optimizers(self):
        return [self.live["optimizer"]], [{"scheduler": self.live["scheduler"], "interval": "step"}]


def fit(module, epochs, path=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, enable_checkpointing="callbacks" in options, **quiet, **options
    )
    trainer.fit(module, torch.utils.data.DataLoader(BATCHES, batch_size=None), ckpt_path=path)
    return trainer


@pytest.mark.parametrize("step", [6, 8])
def test_lightning_resumes_after_a_round_trip(step, tmp_path):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "own", every_n_train_steps=step)
    fit(Lit(0), 2, callbacks=[saver])
    assert not through_ours(tmp_path / "own.ckpt", tmp_path / "back.ckpt", "lightning").notes
    own, back = (fit(Lit(1), 3, tmp_path / name) for name in ("own.ckpt", "back.ckpt"))
    assert back.global_step == own.global_step
    assert_same(back.model.state_dict(), own.model.state_dict())


def test_lightning_resumes_a_run_of_ours(tmp_path):
    live = trained(steps=0)
    for batch in BATCHES * 2:
        live["optimizer"].zero_grad()
        live["model"](batch).square().sum().backward()
        live["optimizer"].step()
        live["scheduler"].step()
    relight.save(live | {"seen": range(3)}, tmp_path / "ours", step=8, epoch=2, config={"seed": 5})
    report = convert(tmp_path / "ours", tmp_path / "out.ckpt", "lightning", prefix="net.")
    assert "seen" in report.notes[0]

    resumed, unbroken = fit(Lit(1), 4, tmp_path / "out.ckpt"), fit(Lit(0), 4)
    assert resumed.global_step == 16
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert Lit.load_from_checkpoint(tmp_path / "out.ckpt").hparams.seed == 5


class Manual(Lit):
    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def test_lightning_keeps_the_step_with_manual_optimization(tmp_path):
    module = Manual(0)
    module.automatic_optimization = False
    live = trained(steps=0)
    relight.save(live, tmp_path / "ours", step=8, epoch=2)
    convert(tmp_path / "ours", tmp_path / "out.ckpt", "lightning", prefix="net.")
    assert fit(module, 3, tmp_path / "out.ckpt").global_step == 12


def test_lightning_gets_back_the_names_of_a_compiled_child(tmp_path):
    weights = {"net._orig_mod.weight": torch.ones(2)}
    stored = {"pytorch-lightning_version": "2.5.0", "state_dict": weights, "global_step": 1, "epoch": 0}
    torch.save(stored, tmp_path / "own.ckpt")
    through_ours(tmp_path / "own.ckpt", tmp_path / "back.ckpt", "lightning")
    assert_same(torch.load(tmp_path / "back.ckpt")["state_dict"], weights)


class App:
    """As in DCP's tutorial."""

    def __init__(self, live, keys=("model", "optim")):
        self.live, self.keys = live, keys

    def state_dict(self):
        named = get_state_dict(self.live["model"], self.live["optimizer"])
        return dict(zip(self.keys, named, strict=True)) | {"scheduler": self.live["scheduler"].state_dict()}

    def load_state_dict(self, state):
        model, optimizer = (state[key] for key in self.keys)
        set_state_dict(self.live["model"], self.live["optimizer"], model_state_dict=model, optim_state_dict=optimizer)
        milestones = self.live["scheduler"].milestones
        for key in [key for key in milestones if isinstance(key, str)]:  # `dcp.load` adds each again, as a string
            del milestones[key]
        self.live["scheduler"].load_state_dict(state["scheduler"])


def test_dcp_resumes_after_a_round_trip(live, tmp_path):
    save_dcp({"app": App(live)}, tmp_path / "own")
    assert not through_ours(tmp_path / "own", tmp_path / "back", "dcp").notes
    dcp.load({"app": App(fresh := trained(seed=1, steps=0))}, checkpoint_id=tmp_path / "back")
    assert_same(states(fresh), states(live))


@pytest.mark.parametrize("through", ["relight", "accelerate"])
def test_dcp_resumes_a_run_of_ours(through, live, ours, tmp_path):
    report = convert(convert(ours, tmp_path / "between", through).path, tmp_path / "out", "dcp")
    assert any("assumption" in note for note in report.notes) == (through == "accelerate")
    app = App(fresh := trained(seed=1, steps=0), ("model", "optimizer"))
    dcp.load(state := app.state_dict(), checkpoint_id=tmp_path / "out")
    app.load_state_dict(state)
    assert_same(states(fresh), states(live))


def load_sharded(path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    tensor = distribute_tensor(torch.zeros(4000), init_device_mesh("cpu", (2,)), [Shard(0)])
    dcp.load({"a": tensor}, checkpoint_id=path)
    return tensor.to_local().tolist()


def test_dcp_loads_an_export_into_shards(weights, ranks, tmp_path):
    convert(weights, tmp_path / "out", "dcp")
    first, second = ranks.run(2, load_sharded, tmp_path / "out")
    assert first + second == list(range(4000))


def test_names_are_not_made_up_for_groups_in_unknown_order(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam([{"params": model[1].parameters()}, {"params": model[0].parameters()}])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt")
    assert "can't be told" in convert(tmp_path / "a.pt", tmp_path / "out", "dcp", optimizer_keys="names").notes[0]
    assert relight.load(tmp_path / "out")["optimizer"]["param_groups"][0]["params"] == [0, 1]


def test_both_ways_agree_with_format_utils(live, tmp_path):
    others = {"step": 2, "log": [{"loss": 0.5}, [torch.ones(0)]], "pair": (1, torch.ones(2)), "betas": [[1], 2]}
    weights = {f"module.{name}": value for name, value in live["model"].state_dict().items()}
    torch.save({"net": weights, "opt": live["optimizer"].state_dict(), **others}, tmp_path / "a.pt")
    format_utils.torch_save_to_dcp(tmp_path / "a.pt", tmp_path / "theirs")
    convert(tmp_path / "a.pt", tmp_path / "ours", "dcp")
    ours, theirs = (dcp.FileSystemReader(tmp_path / name).read_metadata() for name in ("ours", "theirs"))
    assert (ours.state_dict_metadata, ours.planner_data) == (theirs.state_dict_metadata, theirs.planner_data)

    for name in ("ours", "theirs"):
        format_utils.dcp_to_torch_save(tmp_path / name, tmp_path / f"{name}.pt")
    assert_same(torch.load(tmp_path / "ours.pt"), torch.load(tmp_path / "theirs.pt"))
    # format_utils leaves the optimizer's positions as strings, which `load_state_dict` then passes over.
    convert(tmp_path / "theirs", tmp_path / "back.pt", "torch")
    assert_same(torch.load(tmp_path / "back.pt"), torch.load(tmp_path / "a.pt"))


def test_from_pretrained_reads_shards_beside_a_config(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2))
    relight.save({"model": model}, tmp_path / "ours")
    model.config.save_pretrained(tmp_path / "out")
    convert(tmp_path / "ours", tmp_path / "out", "safetensors", shard_size="10KB")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
