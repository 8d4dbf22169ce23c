"""An attached Lightning trainer ends bit for bit as Lightning's own unbroken run, however it is interrupted."""

import collections
import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from support.campaigns import noting, report
from support.commands import relight_json
from support.ranks import _loopback_store
from torch.utils.data import DataLoader

import relight

pytest.importorskip("lightning")
from lightning.pytorch.utilities import CombinedLoader
from support import lit
from support.lit import Samples, Stream, are_equal, fit, pl, shuffled, validation, weights

pytestmark = [
    pytest.mark.timeout(3600),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore:::lightning", "error::relight.CheckpointWarning"),
]
only_at_full_size = pytest.mark.skipif(os.environ.get("RELIGHT_TORTURE") != "1", reason="runs under make torture")

PERSISTENT = {"num_workers": 1, "persistent_workers": True}
EVERY_TWO = {"every_n_train_steps": 2, "save_last": True}

SetUp = collections.namedtuple("SetUp", "fit saver attach ranks", defaults=[{}, 1])
KILLED = {
    "every two steps": SetUp({}, EVERY_TWO),
    "every epoch, the best two": SetUp(
        validation() | {"max_epochs": 4}, {"monitor": "val", "save_top_k": 2, "save_last": "link"}
    ),
    "validation in mid-accumulation": SetUp(
        validation() | {"val_check_interval": 1, "accumulate_grad_batches": 2},
        {"save_last": True, "save_on_train_epoch_end": False},
        {"overlap": True},
    ),
    "workers": SetUp(validation(**PERSISTENT) | {"train": lambda: shuffled(num_workers=2)}, EVERY_TWO),
    "a stream and a loader": SetUp(
        {"train": lambda: [shuffled(4), DataLoader(Stream(), 2)]}, EVERY_TWO, {"compress": True}
    ),
    "a bucket as the mirror": SetUp({}, EVERY_TWO, {"mirror": True, "incremental": True}),
    "DDP": SetUp(validation() | {"strategy": "ddp", "train": lambda: shuffled(20)}, EVERY_TWO, {}, 2),
    "DDP with a bucket as the mirror": SetUp(
        {"strategy": "ddp", "train": lambda: shuffled(20)}, EVERY_TWO, {"mirror": True}, 2
    ),
}


def run_rank(rank, set_up, folder, attach, port, progress):
    os.setpgid(0, 0)
    if set_up.ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": set_up.ranks, "MASTER_ADDR": "127.0.0.1"}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_PORT=str(port))
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=set_up.ranks)
    tell = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: rank or progress.send(time.monotonic()))
    callbacks = [tell, pl.callbacks.ModelCheckpoint(folder / "run", **set_up.saver)]
    options = set_up.fit | {"attach": attach, "ckpt_path": "last", "devices": set_up.ranks}
    final = weights(fit(callbacks, **options))
    if rank == 0:
        torch.save(final, folder / "final.pt")


def launch(set_up, folder, attach, rng=None):
    """Forks a job from this process, which has the imports. Returns whether it was killed, as `rng` has it be."""
    context = multiprocessing.get_context("fork")
    store = _loopback_store()
    progress, sender = context.Pipe(duplex=False)
    arguments = (set_up, folder, attach, store.port, sender)
    processes = [context.Process(target=run_rank, args=(rank, *arguments)) for rank in range(set_up.ranks)]
    for process in processes:
        process.start()
    sender.close()
    try:
        if rng is None:
            for process in processes:
                process.join(300)
            return False
        with contextlib.suppress(EOFError):
            times = [progress.recv() for _ in range(rng.randrange(3, 8))]
            time.sleep(rng.uniform(0, times[-1] - times[-3]))
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
    return processes[0].exitcode == -signal.SIGKILL


def final_weights(set_up, folder, attach):
    launch(set_up, folder, attach)
    return torch.load(folder / "final.pt") if (folder / "final.pt").exists() else {}


def test_killed_fits_end_as_the_unbroken_one(tmp_path, request, scale):
    rng = random.Random(0)
    counts = collections.Counter()
    names = list(KILLED)[: scale(80) // 2]
    for name in names:
        set_up = KILLED[name]
        expected = final_weights(set_up, tmp_path / name / "unbroken", attach=False)
        assert expected
        for who in ["relight", "Lightning alone"] if len(names) > 1 else ["relight"]:
            kills = 0
            while kills < scale(80) // len(names):
                folder = tmp_path / name / f"{who}-{counts[f'{who}: fits']}"
                attach = dict(set_up.attach) if who == "relight" else False
                if attach and attach.get("mirror"):
                    attach["mirror"] = f"{request.getfixturevalue('bucket')}/{name}/{folder.name}".replace(" ", "-")
                for _ in range(min(2, scale(80) // len(names) - kills)):
                    kills += launch(set_up, folder, attach, rng)
                    if attach and attach.get("mirror") and rng.random() < 0.5:
                        shutil.rmtree(folder / "run", ignore_errors=True)
                        counts["relight: disks lost"] += 1
                (folder / "final.pt").unlink(missing_ok=True)
                is_exact = are_equal(final_weights(set_up, folder, attach), expected)
                with noting(f"{name}, in {folder}"):
                    assert is_exact or who != "relight"
                counts.update({f"{who}: fits": 1, f"{who}: exact fits": int(is_exact)})
            counts[f"{who}: kills"] += kills
    report("Lightning", counts)


def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(Samples(10), 2, shuffle=True)


class Data(pl.LightningDataModule):
    """Has state of its own, and draws when it makes its loader."""

    def __init__(self):
        super().__init__()
        self.batches = 0

    def train_dataloader(self):
        chosen = torch.randperm(20)[: 8 + self.trainer.current_epoch].tolist()
        return DataLoader(torch.utils.data.Subset(Samples(20), chosen), 2, shuffle=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.batches += 1
        return batch + self.batches / 100

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Manual(lit.Model):
    """Steps after every second batch, also across the end of an epoch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        if self.trainer.fit_loop.total_batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05)


class Fetches(lit.Model):
    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        loss = self.loss(batch)
        self.mean.update(loss)
        self.log("mean", self.mean, on_step=False, on_epoch=True, batch_size=2)
        return loss


class OneCycle(lit.Model):
    """Has Lightning load the data before it restores anything."""

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps), "interval": "step"}
        ]


class Plain(lit.Model):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


RESUMED = {
    "plain": {},
    "validation by steps": validation() | {"val_check_interval": 4, "check_val_every_n_epoch": None, "max_steps": 12},
    "validation every other epoch": validation() | {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0},
    "a stream": validation() | {"train": lambda: DataLoader(Stream(), 2), "val_check_interval": 2},
    "a stream with workers": {"train": lambda: DataLoader(Stream(), 2, num_workers=2), "max_epochs": 2},
    "the longest loader": {"train": lambda: CombinedLoader([shuffled(4), DataLoader(Stream(), 2)], "max_size")},
    "the shortest loader": {"train": lambda: CombinedLoader([shuffled(8), shuffled(12)], "min_size")},
    "a loader of ours": {"train": lambda: relight.DataLoader(Samples(10), 2, shuffle=True)},
    "a loader with a generator": {"train": lambda: shuffled(generator=torch.Generator().manual_seed(3))},
    "a loader with state": {"train": stateful},
    "persistent workers and limits": validation(**PERSISTENT)
    | {"train": lambda: shuffled(16, **PERSISTENT), "limit_train_batches": 3, "limit_val_batches": 2, "max_epochs": 2},
    "a data module that reloads": {
        "train": None,
        "data": Data,
        "reload_dataloaders_every_n_epochs": 2,
        "max_epochs": 4,
    },
    "manual optimization": {"model": Manual},
    "a step that fetches": {"model": Fetches},
    "one cycle": {"model": OneCycle},
    "scheduled accumulation": {"others": lambda: [pl.callbacks.GradientAccumulationScheduler({1: 2})]},
    "averaged weights": validation() | {"others": lambda: [pl.callbacks.EMAWeightAveraging(decay=0.5)]},
    "bfloat16, with a logger and bars": validation()
    | {"precision": "bf16-mixed", "enable_progress_bar": True, "logger": True},
}


@only_at_full_size
@pytest.mark.parametrize("name", RESUMED)
def test_resume_from_every_hook_is_exact(tmp_path, name):
    options = {"default_root_dir": tmp_path, "max_epochs": 2} | RESUMED[name]
    assert lit.inexact_resumes(tmp_path, lit.everywhere(tmp_path), **options) == []


@only_at_full_size
def test_tuner_works_as_before(tmp_path):
    def finder():
        return [pl.callbacks.LearningRateFinder(num_training_steps=15, update_attr=False)]

    options = {"model": Plain, "default_root_dir": tmp_path}
    expected = weights(fit(finder(), attach=False, **options))
    assert are_equal(weights(fit([*finder(), lit.keep_all(tmp_path, every_n_train_steps=6)], **options)), expected)
    assert are_equal(weights(fit(ckpt_path=tmp_path / "epoch=1-step=6.ckpt", seeded=7, **options)), expected)


@only_at_full_size
def test_save_inside_a_validation_that_swapped_the_weights_says_so(tmp_path):
    def callbacks(*more):
        return [pl.callbacks.EMAWeightAveraging(decay=0.5), *more]

    save = pl.callbacks.LambdaCallback(on_validation_batch_end=lambda trainer, *_: trainer.save_checkpoint(tmp_path))
    fit(callbacks(save), max_epochs=1, **validation())
    with pytest.warns(relight.CheckpointWarning, match="validation that was cut short: model"):
        fit(callbacks(), ckpt_path=tmp_path, **validation())


@only_at_full_size
def test_three_ranks_resume_exactly_with_every_strategy(ranks, tmp_path):
    class Zero(lit.Model):
        def configure_optimizers(self):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.05)

    def run():
        def savers(folder):
            return [lit.keep_all(folder, save_last=True, filename="{step}")]

        options = validation() | {"devices": 3, "max_epochs": 2, "train": lambda: shuffled(24)}
        options |= {"accumulate_grad_batches": 2, "val_check_interval": 3, "attach": {"overlap": True}}
        set_ups = {
            "ddp": {"strategy": lambda: pl.strategies.DDPStrategy(bucket_cap_mb=1e-4)},
            "zero": {"strategy": "ddp", "model": Zero},
            "fsdp": {"strategy": lambda: lit.sharded_strategy("fsdp", whole=True), "val_check_interval": 2},
            "model parallel": {"strategy": lambda: lit.sharded_strategy("model parallel", False), "model": lit.Sharded},
        }
        wrong = {}
        for name, more in set_ups.items():
            wrong[name] = lit.inexact_resumes(tmp_path / name, savers, every=2, **options | more)
            fit(**options | more | {"max_epochs": 1}).save_checkpoint(tmp_path / f"{name}.ckpt")
            longer = fit(ckpt_path=tmp_path / f"{name}.ckpt", seeded=7, **options | more)
            assert are_equal(weights(longer), weights(fit(**options | more))), name
        return wrong

    for wrong in ranks.run(3, run, time_limit=600):
        assert not any(wrong.values()), wrong


SCRIPT = """
import sys, torch, relight
sys.path.insert(0, {tests!r})
from support import lit

class Forgetful(lit.Model):
    steps = 0
    def training_step(self, batch, index):
        self.steps += {forgets}
        return self.loss(batch + self.steps)  # Spawned ranks would share the memory of a metric.
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05)

if __name__ == "__main__":
    saver = lit.pl.callbacks.ModelCheckpoint("run", every_n_train_steps=2, save_last=True)
    trainer = lit.fit([saver], model=Forgetful, val=lit.validation()["val"], ckpt_path="last", **{options!r})
    torch.save(lit.weights(trainer), "final.pt")
"""


def script(folder, forgets=0, **options):
    tests = os.path.dirname(os.path.dirname(lit.__file__))
    (folder / "script.py").write_text(SCRIPT.format(tests=tests, forgets=forgets, options=options))
    return folder / "script.py"


@only_at_full_size
@pytest.mark.parametrize("forgets", [0, 1])
def test_check_judges_a_lightning_script(tmp_path, monkeypatch, forgets):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, script(tmp_path, forgets, attach={"mirror": "mirror"})]
    verdict = relight_json("check", "--at", 3, "--steps", 8, "--", *command, code=forgets)
    assert verdict["exact"] == (not forgets), verdict
    assert any("steps" in cause for cause in verdict["causes"]) == bool(forgets), verdict
    assert not verdict["warnings"]
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


@only_at_full_size
def test_trainer_that_starts_its_own_ranks_resumes_exactly(tmp_path):
    def run(folder, **options):
        folder.mkdir(exist_ok=True)
        file = script(folder, strategy="ddp_spawn", devices=2, max_epochs=2, **options)
        subprocess.run([sys.executable, file], cwd=folder, check=True, timeout=600)
        return torch.load(folder / "final.pt")

    run(tmp_path / "broken", max_steps=2)
    assert are_equal(run(tmp_path / "broken"), run(tmp_path / "unbroken"))


@only_at_full_size
@pytest.mark.parametrize("failing", [0, 1])
def test_error_on_one_rank_is_raised_once_rank_0_has_saved_what_it_can(ranks, tmp_path, failing):
    """The other rank is then inside a collective of DDP's, and takes no part in the save."""

    def fail(trainer, *_):
        if trainer.global_rank == failing and trainer.global_step == 3:
            raise ZeroDivisionError

    def fit_on_two(*callbacks):
        saver = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=2, save_last=True, save_on_exception=True)
        options = {"strategy": "ddp", "devices": 2, "train": lambda: shuffled(20), "max_epochs": 1}
        fit([*callbacks, saver], attach={"timeout": 5}, **options)

    with pytest.raises(ZeroDivisionError):
        ranks.run(2, lambda: fit_on_two(pl.callbacks.LambdaCallback(on_before_backward=fail)))
    assert relight.open(tmp_path / "last.ckpt").step == 2
    assert (tmp_path / "epoch=0-step=3.ckpt" / "checkpoint.json").exists() == (failing == 0)
