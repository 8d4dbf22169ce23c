"""`relight.lightning.attach`. More set-ups, and real kills, are in tests/torture/test_lightning.py."""

import os
import pickle
import shutil
import signal
import threading

import pytest
import torch
from support.folders import before_publishing

import relight

pytest.importorskip("lightning")
from support import lit
from support.lit import are_equal, fit, keep_all, pl, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:::lightning", "error::relight.CheckpointWarning")


@pytest.fixture(scope="module")
def unbroken():
    """The weights that Lightning alone gives for the default fit."""
    return weights(fit(attach=False))


def saver(folder, **options):
    return pl.callbacks.ModelCheckpoint(folder, **{"every_n_train_steps": 2, "save_last": True} | options)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def at_batch(number, action, hook="on_train_batch_end"):
    def call(trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == number:
            action(trainer)

    return pl.callbacks.LambdaCallback(**{hook: call})


def crash(_):
    raise ZeroDivisionError


def crashed_fit(*callbacks, at=7, **options):
    with pytest.raises(ZeroDivisionError):
        fit([at_batch(at, crash), *callbacks], **options)


def test_resume_from_any_hook_is_exact_with_validation_and_accumulation(tmp_path):
    options = lit.validation() | {"val_check_interval": 3, "accumulate_grad_batches": 2, "max_epochs": 2}
    assert lit.inexact_resumes(tmp_path, lit.everywhere(tmp_path), every=2, **options) == []


def test_resume_is_exact_with_a_stream_beside_a_loader_that_cycles(tmp_path):
    def train():
        return [lit.shuffled(4), torch.utils.data.DataLoader(lit.Stream(), 2)]

    assert lit.inexact_resumes(tmp_path, lambda f: [keep_all(f, every_n_train_steps=5)], train=train) == []


def test_resume_is_exact_with_persistent_workers(tmp_path):
    workers = {"num_workers": 1, "persistent_workers": True}
    options = lit.validation(**workers) | {"train": lambda: lit.shuffled(6, **workers), "max_epochs": 2}
    assert lit.inexact_resumes(tmp_path, lambda f: [keep_all(f, every_n_train_steps=2)], every=2, **options) == []


def test_resume_is_exact_with_a_validation_sampler_that_has_a_generator(tmp_path):
    def val():
        sampler = torch.utils.data.RandomSampler(range(6), generator=torch.Generator().manual_seed(3))
        return torch.utils.data.DataLoader(lit.Samples(6), 2, sampler=sampler)

    options = lit.validation() | {"val": val, "train": lambda: lit.shuffled(4)}
    assert lit.inexact_resumes(tmp_path, lambda folder: [keep_all(folder)], every=2, **options) == []


class Hooked(lit.Model):
    """Changes its weights in the hooks that come after `ModelCheckpoint`'s, and keeps things that it doesn't save."""

    def __init__(self):
        super().__init__()
        self.losses = []

    def on_train_epoch_start(self):
        self.noise = torch.rand(())
        self.net[0].bias.data *= 0.9
        if self.current_epoch == 1:
            self.net[0].weight.requires_grad = False

    def training_step(self, batch, index):
        self.losses.append(super().training_step(batch * self.noise, index))
        return self.losses[-1]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[3].bias.data += 0.01 * (outputs["loss"] + batch.mean())

    def on_train_epoch_end(self):
        self.net[3].bias.data += 0.01 * torch.stack(self.losses).mean().detach()
        self.losses.clear()


def test_each_hook_counts_once_across_a_resume(tmp_path):
    savers = lambda folder: [keep_all(folder, every_n_train_steps=4, filename="{step:02}")]  # noqa: E731
    assert lit.inexact_resumes(tmp_path, savers, model=Hooked, train=lambda: lit.shuffled(12)) == []


@pytest.mark.parametrize("stop", ["max_steps", "should_stop"])
def test_fit_that_was_stopped_in_mid_epoch_goes_on_as_the_longer_one(tmp_path, stop):
    options = lit.validation() | {"max_epochs": 2}
    if stop == "max_steps":
        fit([saver(tmp_path, every_n_train_steps=None)], max_steps=7, **options)
    else:
        stopper = at_batch(7, lambda trainer: setattr(trainer, "should_stop", True))
        fit([stopper], **options).save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit([saver(tmp_path)], ckpt_path="last", seeded=7, **options)
    assert are_equal(weights(resumed), weights(fit(attach=False, **options)))


def test_script_may_log_otherwise_after_a_resume(tmp_path):
    class Louder(lit.Model):
        def log(self, *arguments, **options):
            super().log(*arguments, **options, prog_bar=True)

    crashed_fit(saver(tmp_path), at=3)
    assert fit([saver(tmp_path)], ckpt_path="last", model=Louder, max_epochs=1).global_step == 5


def test_fit_that_stopped_early_stays_stopped(tmp_path):
    def run():
        stopping = pl.callbacks.EarlyStopping("train", min_delta=100, patience=1)
        return fit([stopping, saver(tmp_path, every_n_train_steps=None)], ckpt_path="last", max_epochs=5)

    first, second = run(), run()
    assert first.global_step == second.global_step == 10
    assert are_equal(weights(first), weights(second))


def test_sigterm_with_save_on_exception_resumes_exactly(tmp_path, unbroken):
    terminate = at_batch(7, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        fit([terminate, saver(tmp_path, save_on_exception=True)])
    assert relight.open(tmp_path / "last.ckpt").step == 7
    assert are_equal(weights(fit([saver(tmp_path)], ckpt_path="last", seeded=7)), unbroken)


def test_resume_that_cannot_be_exact_says_why(tmp_path):
    def resume(path, why, **options):
        with pytest.warns(relight.CheckpointWarning, match=f"not exactly.*{why}"):
            assert fit(ckpt_path=tmp_path / path, max_epochs=2, **options).current_epoch == 2

    fit([saver(tmp_path / "theirs")], attach=False, max_epochs=1)
    resume("theirs/last.ckpt", "neither the generators")
    with pytest.raises(ZeroDivisionError):
        fit([at_batch(4, crash, "on_before_backward"), saver(tmp_path, save_on_exception=True, save_top_k=-1)])
    resume("last.ckpt", "middle of a step")
    resume("epoch=0-step=2.ckpt", "batch_size was 2", train=lambda: torch.utils.data.DataLoader(lit.Samples(10), 5))


@pytest.mark.parametrize("last", [True, "link", None])
def test_last_passes_over_a_save_that_a_kill_cut_short(tmp_path, unbroken, last):
    crashed_fit(saver(tmp_path, save_last=last, save_top_k=-1))
    (tmp_path / "epoch=1-step=6.ckpt" / "checkpoint.json").unlink()
    (tmp_path / "last.ckpt" / "checkpoint.json").unlink(missing_ok=True)
    resumed = fit([saver(tmp_path, save_last=last, save_top_k=-1)], ckpt_path="last", seeded=7)
    assert resumed.ckpt_path.endswith("step=4.ckpt")
    assert are_equal(weights(resumed), unbroken)
    if last is not True:
        assert not [name for name in names(tmp_path) if "-v1" in name]


def test_last_with_only_weights_serves_a_validation_and_no_fit(tmp_path):
    saved = weights(fit([saver(tmp_path, save_weights_only=True)], max_steps=2))
    trainer = relight.lightning.attach(pl.Trainer(callbacks=[saver(tmp_path)], **lit.QUIET))
    trainer.validate(lit.Model(), lit.shuffled(), ckpt_path="last", verbose=False)
    assert are_equal(weights(trainer), saved)
    with pytest.raises(KeyError, match="save_weights_only"):
        fit([saver(tmp_path)], ckpt_path="last")


def test_last_passes_over_damage_with_a_warning(tmp_path, unbroken):
    crashed_fit(saver(tmp_path))
    file = next((tmp_path / "last.ckpt").glob("model-*"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.warns(relight.CheckpointWarning, match="Taking .*step=6"):
        assert are_equal(weights(fit([saver(tmp_path)], ckpt_path="last", seeded=7)), unbroken)


def test_run_goes_on_from_the_mirror_when_its_disk_is_lost(tmp_path, unbroken):
    run, mirror, steps = tmp_path / "run", tmp_path / "mirror", []
    options = {"mirror": mirror, "incremental": True, "overlap": True, "on_commit": lambda it: steps.append(it.step)}
    crashed_fit(saver(run), attach=options)
    assert steps == [2, 2, 4, 4, 6, 6]
    assert names(mirror) == names(run) == ["epoch=1-step=6.ckpt", "last.ckpt"]
    shutil.rmtree(run)
    with pytest.raises(relight.RunConflictError, match='ckpt_path="last"'):
        fit([saver(run)], attach=options)
    assert are_equal(weights(fit([saver(run)], ckpt_path="last", attach=options, seeded=7)), unbroken)
    assert names(mirror) == names(run) == ["epoch=2-step=14.ckpt", "last.ckpt"]
    relight.open(mirror / "last.ckpt").verify()


def test_mirror_keeps_the_old_checkpoint_until_it_has_the_new_one(tmp_path, monkeypatch):
    def fail_later_copies(folder):
        if "/mirror/" in str(folder) and "step=2" not in str(folder):
            raise relight.StorageError("The mirror is full.")

    def wait_for_mirror(trainer):
        trainer.strategy.checkpoint_io.teardown()

    before_publishing(monkeypatch, fail_later_copies)
    callbacks = [at_batch(3, wait_for_mirror), saver(tmp_path / "run", save_last=False)]
    with pytest.warns(relight.CheckpointWarning, match="full"), pytest.raises(relight.StorageError, match="behind"):
        fit(callbacks, attach={"mirror": tmp_path / "mirror"}, max_epochs=1)
    assert relight.open(tmp_path / "mirror" / "epoch=0-step=2.ckpt").step == 2
    assert names(tmp_path / "run") == ["epoch=0-step=4.ckpt"]


@pytest.mark.parametrize("background", [True, False])
def test_background_decides_who_writes(tmp_path, monkeypatch, background):
    writers = set()
    before_publishing(monkeypatch, lambda _: writers.add(threading.current_thread() is threading.main_thread()))
    fit([saver(tmp_path)], attach={"background": background, "compress": True}, max_steps=2)
    assert writers == {not background}
    assert list((tmp_path / "last.ckpt").glob("model-*.compressed"))


def test_converted_checkpoint_resumes_without_relight_and_exactly_with_it(tmp_path, unbroken):
    fit([saver(tmp_path, every_n_train_steps=None)], max_epochs=1)
    with pytest.warns(relight.CheckpointWarning, match="generators"):
        relight.convert(tmp_path / "last.ckpt", tmp_path / "theirs.pt", to="lightning")
    assert fit(ckpt_path=tmp_path / "theirs.pt", attach=False, max_epochs=2).global_step == 10
    assert are_equal(weights(fit(ckpt_path=tmp_path / "theirs.pt", seeded=7)), unbroken)


def test_pytorch_lightning_resumes_exactly(tmp_path, unbroken):
    package = pytest.importorskip("pytorch_lightning")

    class Other(lit.Steps, package.LightningModule):
        pass

    def run(**options):
        keep = package.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=3)
        return fit([keep], model=Other, package=package, ckpt_path="last", **options)

    run(max_steps=7)
    assert are_equal(weights(run(seeded=7)), unbroken)


def test_slurm_s_signal_saves_between_two_batches(tmp_path, monkeypatch, unbroken):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text("#!/bin/sh\n")
    scontrol.chmod(0o755)
    slurm = {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    for name, value in (slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    warn = at_batch(4, lambda _: signal.raise_signal(signal.SIGUSR1), "on_before_backward")
    crashed_fit(warn, default_root_dir=tmp_path)
    resumed = fit(default_root_dir=tmp_path, seeded=7)
    assert resumed.ckpt_path.endswith("hpc_ckpt_1.ckpt")
    assert are_equal(weights(resumed), unbroken)


def test_attach_refuses_what_it_cannot_honour():
    class Elsewhere(pl.strategies.SingleDeviceStrategy):
        def save_checkpoint(self, *arguments, **options):
            pass

    class Own(relight.lightning.CheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            pass

    attach, trainer = relight.lightning.attach, pl.Trainer(**lit.QUIET)
    for name in ("memory", "copies"):
        with pytest.raises(ValueError, match=name):
            attach(trainer, **{name: 2})
    with pytest.raises(TypeError, match="keep"):
        attach(trainer, keep=2)
    with pytest.raises(TypeError, match="Trainer"):
        attach(lit.Model())
    with pytest.raises(relight.UnsupportedValueError, match="Elsewhere"):
        attach(pl.Trainer(strategy=Elsewhere(), **lit.QUIET))
    for plugin in (Own(), pl.plugins.AsyncCheckpointIO(Own())):
        with pytest.raises(ValueError, match="Own would never be called"):
            attach(pl.Trainer(plugins=[plugin], **lit.QUIET))
    assert attach(trainer) is trainer
    assert isinstance(pickle.loads(pickle.dumps(trainer)).strategy.checkpoint_io, relight.lightning.CheckpointIO)
    with pytest.raises(ValueError, match="already"):
        attach(trainer)
    older = pl.Trainer(**lit.QUIET)
    del older.fit_loop.epoch_loop.val_loop._module_mode
    with pytest.raises(relight.UnsupportedValueError, match="_module_mode"):
        attach(older)


def test_two_ranks_resume_exactly_under_ddp_and_sharded(ranks, tmp_path):
    def run():
        options = {"devices": 2, "max_epochs": 2, "train": lambda: lit.shuffled(12)}
        ddp = lit.validation() | {"strategy": "ddp", "accumulate_grad_batches": 2, "val_check_interval": 1}
        savers = lambda folder: [keep_all(folder, filename="{step}", save_on_train_epoch_end=False)]  # noqa: E731
        assert lit.inexact_resumes(tmp_path / "ddp", savers, every=2, **options | ddp) == []

        def under_ddp_with_plugin(**more):
            best = pl.callbacks.ModelCheckpoint(tmp_path / "ddp-plugin", monitor="train", save_last=True)
            plugins = [relight.lightning.CheckpointIO()]
            return fit([best], attach=False, plugins=plugins, strategy="ddp", **options | more)

        saved = weights(under_ddp_with_plugin(max_epochs=1))["net.0.weight"]
        loaded = under_ddp_with_plugin(max_epochs=1, ckpt_path="last", seeded=7)
        assert torch.equal(weights(loaded)["net.0.weight"], saved)
        loaded.validate(dataloaders=lit.shuffled(), ckpt_path="best", verbose=False)

        options |= {"model": lit.Sharded, "strategy": lambda: lit.sharded_strategy("model parallel", whole=True)}
        savers = lambda folder: [keep_all(folder, every_n_train_steps=2)]  # noqa: E731
        assert lit.inexact_resumes(tmp_path / "sharded", savers, every=2, **options) == []

        def with_plugin(**more):
            plugins = [relight.lightning.CheckpointIO()]
            return fit([saver(tmp_path / "plugin")], attach=False, plugins=plugins, **options | more)

        theirs = {"strategy": lambda: lit.sharded_strategy("model parallel", whole=False), "max_steps": 2}
        fit([saver(tmp_path / "plugin")], attach=False, **options | theirs)
        saved = weights(with_plugin(max_steps=4, ckpt_path="last"))
        assert are_equal(weights(with_plugin(max_steps=4, ckpt_path="last", seeded=7)), saved)

    ranks.run(2, run)
    assert names(tmp_path / "ddp-plugin") == ["epoch=0-step=3.ckpt", "last.ckpt"]
    assert names(tmp_path / "plugin") == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert len(list((tmp_path / "plugin" / "last.ckpt").glob("model-*"))) == 2
    with pytest.warns(relight.CheckpointWarning, match="not exactly.*2 ranks"):
        assert fit(ckpt_path=tmp_path / "ddp" / "step=1.ckpt", max_epochs=2).current_epoch == 2
