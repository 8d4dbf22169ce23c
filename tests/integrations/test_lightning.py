import argparse
import dataclasses
import errno
import os
import pickle
import shutil
import threading
import traceback

import pytest
import torch
from support.folders import before_publishing
from torch import nn
from torch.utils.data import DataLoader

import relight
from relight.lightning import CheckpointIO, load_from_checkpoint

L = pytest.importorskip("lightning")
ModelCheckpoint = L.pytorch.callbacks.ModelCheckpoint
pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "ignore:::pytorch_lightning", "error::relight.CheckpointWarning"
)

SCORES = [5.0, 3.0, 4.0, 1.0, 2.0]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Steps:
    def training_step(self, batch, index):
        self.log("score", SCORES[self.current_epoch])
        return self.net(batch).square().mean()

    def test_step(self, batch, index):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Model(Steps, L.LightningModule):
    def __init__(self, width=2, settings=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Linear(3, width)


def data():
    return DataLoader(torch.arange(24.0).view(8, 3), 4)


def fit(epochs, *callbacks, ckpt_path=None, model=None, ours=True, **options):
    torch.manual_seed(0 if ckpt_path is None else 1)
    options = QUIET | {"plugins": [CheckpointIO()] if ours else None} | options
    trainer = L.Trainer(max_epochs=epochs, callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **options)
    trainer.fit(model or Model(), data(), ckpt_path=ckpt_path)
    return trainer


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


class Disk:
    """Holds back or fails the publishing of roots whose path has some text in it."""

    def __init__(self, monkeypatch):
        self.held = self.failing = None
        self.released, replace = threading.Event(), os.replace

        def publish(source, target):
            if self.held and self.held in str(target):
                assert self.released.wait(60)
            if self.failing and self.failing in str(target):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            replace(source, target)

        monkeypatch.setattr(os, "replace", publish)


@pytest.fixture
def disk(monkeypatch):
    disk = Disk(monkeypatch)
    yield disk
    disk.released.set()


def at_start_of(epoch, action):
    return L.pytorch.callbacks.LambdaCallback(on_train_epoch_start=lambda t, _: t.current_epoch == epoch and action())


@pytest.mark.parametrize("filename", [None, "best"])
@pytest.mark.parametrize("last", [True, "link"])
def test_model_checkpoint_keeps_what_it_would_have(tmp_path, last, filename):
    kept = []
    for ours in (False, True):
        folder = tmp_path / str(ours)
        trainer = fit(5, ModelCheckpoint(folder, filename, "score", save_top_k=2, save_last=last), ours=ours)
        kept.append({name: relight.open(folder / name).step for name in names(folder)})
    assert kept[0] == kept[1]
    assert (folder / "last.ckpt").is_symlink() == (last == "link")
    best = relight.open(trainer.checkpoint_callback.best_model_path)
    assert (best.format, best.step, best.epoch, best.metrics) == ("relight", 8, 4, {"score": 1.0})
    trainer.test(dataloaders=data(), ckpt_path="best", verbose=False)
    assert torch.equal(trainer.model.net.weight, best.read("model")["net.weight"])


@pytest.mark.parametrize("first", ["ours", "Lightning's"])
@pytest.mark.parametrize("by_name", [True, False])
def test_resumed_fit_equals_the_unbroken_one(tmp_path, first, by_name):
    fit(2, ModelCheckpoint(tmp_path, save_last=True), ours=first == "ours")
    resumed = fit(4, ModelCheckpoint(tmp_path, save_last=True), ckpt_path="last" if by_name else tmp_path / "last.ckpt")
    assert_same_weights(resumed.model, fit(4).model)
    assert names(tmp_path) == ["epoch=3-step=8.ckpt", "last.ckpt"]
    assert (relight.open(tmp_path / "last.ckpt").format, relight.open(tmp_path / "last.ckpt").step) == ("relight", 8)


def test_converted_checkpoint_resumes(tmp_path):
    fit(2, ours=False).save_checkpoint(tmp_path / "old.ckpt")
    relight.convert(tmp_path / "old.ckpt", tmp_path / "new.ckpt")
    assert_same_weights(fit(4, ckpt_path=tmp_path / "new.ckpt").model, fit(4).model)


def test_compiled_child_has_bare_names_for_relight_and_its_own_for_lightning(tmp_path):
    def compiled():
        model = Model(4)
        model.net = torch.compile(model.net, backend="eager")
        return model

    trainer = fit(1, model=compiled())
    trainer.save_checkpoint(tmp_path / "ours.ckpt")
    assert list(relight.open(tmp_path / "ours.ckpt").read("model")) == ["net.weight", "net.bias"]
    with pytest.warns(relight.CheckpointWarning, match="Converting"):
        relight.convert(tmp_path / "ours.ckpt", tmp_path / "theirs.ckpt", to="lightning")
    assert torch.load(tmp_path / "theirs.ckpt")["hparams_name"] == "kwargs"
    for name in ("ours", "theirs"):
        resumed = fit(1, model=compiled(), ckpt_path=tmp_path / f"{name}.ckpt", ours=name == "ours")
        assert_same_weights(resumed.model, trainer.model)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_plugin_knows_model_checkpoint_by_the_names_of_lightning_s_frames(tmp_path, monkeypatch, package):
    pl = pytest.importorskip(package)

    class Module(Steps, pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 2)

    def note_writer(folder):
        stack = [frame.f_code for frame, _ in traceback.walk_stack(None)]
        callers = [code.co_qualname for code in stack if "lightning" in os.path.dirname(code.co_filename)]
        writers.append((threading.current_thread(), callers[:5]))

    writers = []
    before_publishing(monkeypatch, note_writer)
    callback = pl.callbacks.ModelCheckpoint(tmp_path, save_last=True)
    pl.Trainer(max_epochs=1, callbacks=[callback], plugins=[CheckpointIO()], **QUIET).fit(Module(), data())
    assert len(writers) == 2
    for thread, callers in writers:
        assert thread is not threading.main_thread(), (
            f"ModelCheckpoint's save held up training under {package} {pl.__version__}. `_is_scheduled` in "
            "relight/lightning.py expects `ModelCheckpoint._save_checkpoint` to reach the plugin through frames named "
            f"`save_checkpoint` only. Lightning has renamed one or put another between. Innermost first: {callers}"
        )


def test_training_goes_on_and_the_old_checkpoint_stays_while_the_new_one_is_written(tmp_path, disk):
    def look():
        try:
            assert relight.open(tmp_path / "epoch=0-step=2.ckpt").step == 2
            assert not (tmp_path / "epoch=1-step=4.ckpt" / "checkpoint.json").exists()
        finally:
            disk.released.set()

    disk.held, plugin = "epoch=1", CheckpointIO()
    fit(3, ModelCheckpoint(tmp_path, save_top_k=1), at_start_of(1, plugin.wait), at_start_of(2, look), plugins=[plugin])
    assert names(tmp_path) == ["epoch=2-step=6.ckpt"]


def test_removing_a_checkpoint_that_is_still_being_written_does_not_hold_up_training(tmp_path, disk):
    disk.held = "epoch=0"
    fit(3, ModelCheckpoint(tmp_path, save_top_k=1), at_start_of(2, disk.released.set))
    assert names(tmp_path) == ["epoch=2-step=6.ckpt"]


def test_snapshot_is_of_the_step_that_was_saved(tmp_path, disk):
    disk.held = "epoch=0"
    fit(3, ModelCheckpoint(tmp_path, save_top_k=-1), at_start_of(2, disk.released.set))
    relight.restore({"model": (model := Model())}, tmp_path / "epoch=0-step=2.ckpt")
    assert_same_weights(model, fit(1).model)


@pytest.mark.parametrize("epochs", [2, 4], ids=["the last save", "an earlier one"])
def test_failed_save_is_raised_and_removes_nothing(tmp_path, disk, epochs):
    disk.failing = "epoch=1"
    with pytest.raises(relight.StorageError, match="space"):
        fit(epochs, ModelCheckpoint(tmp_path))
    relight.open(tmp_path / "epoch=0-step=2.ckpt").verify()
    assert "epoch=1-step=4.ckpt" not in names(tmp_path)


def test_failed_save_over_an_old_file_leaves_it(tmp_path, disk):
    fit(1, ours=False).save_checkpoint(tmp_path / "it.ckpt")
    disk.failing = "it."
    with pytest.raises(relight.StorageError):
        fit(2).save_checkpoint(tmp_path / "it.ckpt")
    assert names(tmp_path) == ["it.ckpt"]
    assert torch.load(tmp_path / "it.ckpt")["global_step"] == 2


def test_saving_at_a_link_leaves_what_it_points_to(tmp_path):
    fit(1, ModelCheckpoint(tmp_path, save_last="link"))
    fit(2).save_checkpoint(tmp_path / "last.ckpt")
    assert [relight.open(tmp_path / name).step for name in names(tmp_path)] == [2, 4]


def test_link_to_a_save_that_was_cut_short_resumes_from_the_one_before(tmp_path, disk):
    def copy_as_a_kill_leaves_it():
        (tmp_path / "killed").mkdir()
        for entry in os.scandir(tmp_path / "run"):
            if entry.is_symlink():
                os.symlink(os.readlink(entry), tmp_path / "killed" / entry.name)
            else:
                # Of the folder that is being written, any part may be there but the root.
                shutil.copytree(entry, tmp_path / "killed" / entry.name, ignore=shutil.ignore_patterns("*-pending"))
        disk.released.set()

    disk.held, plugin = "epoch=1", CheckpointIO()
    callbacks = at_start_of(1, plugin.wait), at_start_of(2, copy_as_a_kill_leaves_it)
    fit(3, ModelCheckpoint(tmp_path / "run", save_last="link"), *callbacks, plugins=[plugin])
    with pytest.warns(relight.CheckpointWarning, match="Taking .*epoch=0"):
        resumed = fit(3, ModelCheckpoint(tmp_path / "killed", save_last="link"), ckpt_path="last")
    assert_same_weights(resumed.model, fit(3).model)


def test_save_that_a_script_asks_for_is_an_ordinary_checkpoint_on_return(tmp_path):
    trainer = fit(2)
    trainer.save_checkpoint(tmp_path / "it.ckpt")
    checkpoint = relight.open(tmp_path / "it.ckpt")
    assert (checkpoint.step, checkpoint.epoch, checkpoint.config) == (4, 2, {"width": 2, "settings": None})
    (optimizer,), (scheduler,) = (model := Model()).configure_optimizers()
    relight.restore({"model": model, "optimizer": optimizer, "scheduler": scheduler}, checkpoint)
    assert_same_weights(model, trainer.model)
    torch.testing.assert_close(optimizer.state_dict(), trainer.optimizers[0].state_dict(), rtol=0, atol=0)
    assert scheduler.last_epoch == 2


@pytest.mark.parametrize("weights_only", [False, True])
def test_lightning_gets_back_the_dict_that_it_gave(tmp_path, weights_only):
    class Hooked(Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def on_save_checkpoint(self, checkpoint):
            checkpoint |= {"model": "mine", "optimizer": 1, "user_scheduler_1": 2, "scaler": None}
            self.given = dict(checkpoint)

    trainer = fit(1, model=Hooked())
    trainer.save_checkpoint(tmp_path, weights_only=weights_only)
    loaded, given = CheckpointIO().load_checkpoint(tmp_path, weights_only=True), trainer.model.given
    torch.testing.assert_close(loaded.pop("state_dict"), given.pop("state_dict"), rtol=0, atol=0)
    assert loaded == given


def test_hyperparameters_keep_their_kinds(tmp_path):
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"a": 1, "b": {"c": "${a}"}})
    settings = [argparse.Namespace(a=1), L.fabric.utilities.AttributeDict(a=2), config.b]
    trainer = fit(1, model=Model(4, settings))
    trainer.save_checkpoint(tmp_path)
    model = load_from_checkpoint(Model, tmp_path)
    assert_same_weights(model, trainer.model)
    assert [(type(each), each) for each in model.hparams.settings] == [(type(each), each) for each in settings]
    assert relight.open(tmp_path).config == {"width": 4, "settings": [{"a": 1}, {"a": 2}, {"c": 1}]}


class Configured(Steps, L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.net = nn.Linear(3, config.net.width)


def test_omegaconf_as_all_the_hyperparameters(tmp_path):
    config = pytest.importorskip("omegaconf").OmegaConf.create({"net": {"width": 4}})
    fit(1, model=Configured(config)).save_checkpoint(tmp_path)
    assert load_from_checkpoint(Configured, tmp_path).hparams == config


@dataclasses.dataclass
class Settings:
    depth: int = 1


@pytest.mark.parametrize("code", [nn.GELU, nn.ReLU(), torch.relu, Settings()])
def test_code_among_hyperparameters_is_asked_for_again(tmp_path, code):
    fit(1, model=Model(settings=code)).save_checkpoint(tmp_path)
    assert fit(2, ckpt_path=tmp_path).global_step == 4
    with pytest.raises(relight.StateMismatchError, match="settings"):
        load_from_checkpoint(Model, tmp_path)
    assert load_from_checkpoint(Model, tmp_path, settings=3).hparams.settings == 3


def test_removing_leaves_a_user_s_file(tmp_path):
    plugin = pickle.loads(pickle.dumps(CheckpointIO()))
    plugin.save_checkpoint(nn.Sequential(nn.Linear(1, 1)).state_dict(), tmp_path)
    assert list(plugin.load_checkpoint(tmp_path)) == ["0.weight", "0.bias"]
    (tmp_path / "notes.txt").write_text("mine")
    plugin.remove_checkpoint(tmp_path)
    assert names(tmp_path) == ["notes.txt"]
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(tmp_path / "absent.ckpt")


def test_fabric_saves_and_loads(tmp_path):
    fabric, model, other = L.Fabric(accelerator="cpu", plugins=CheckpointIO()), nn.Linear(2, 2), nn.Linear(2, 2)
    fabric.save(tmp_path, {"model": model, "step": 3})
    assert fabric.load(tmp_path, {"model": other}) == {"step": 3}
    assert_same_weights(model, other)


def test_pytorch_lightning_takes_the_plugin(tmp_path):
    pl = pytest.importorskip("pytorch_lightning")

    class Other(Steps, pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 2)

    pl.Trainer(max_epochs=1, default_root_dir=tmp_path, plugins=[CheckpointIO()], **QUIET).fit(Other(), data())
    assert relight.open(tmp_path / "checkpoints" / "epoch=0-step=2.ckpt").format == "relight"
