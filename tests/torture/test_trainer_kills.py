"""SIGKILLs at random moments in runs of Hugging Face's Trainer, with relight and without."""

import collections
import contextlib
import gc
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.campaigns import report

import relight

pytestmark = pytest.mark.skipif(os.environ.get("RELIGHT_TORTURE") != "1", reason="runs under `make torture`")
transformers = pytest.importorskip("transformers")

from support import trainers  # noqa: E402

RUNS = 10  # for each set-up
KILLS = 2  # in each run
STEPS = 16
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
# Each has Trainer's arguments, the options of `attach`, and a number of ranks.
SETUPS = {
    "no augmentation": ({"data": trainers.Samples(augment=False), "save_total_limit": 1}, {}, 1),
    "workers and augmentation": ({"dataloader_num_workers": 2, "eval_strategy": "epoch"}, {"overlap": True}, 1),
    "a stream": ({"data": trainers.Stream()}, {"incremental": True}, 1),
    "LoRA, with a bucket": ({"lora": True}, {"mirror": True}, 1),
    "the best model, with a bucket": (BEST, {"mirror": True}, 1),
    "DDP on two ranks": ({"data": trainers.Samples(count=20)}, {}, 2),
}


class Ticks(transformers.TrainerCallback):
    def __init__(self, pipe):
        self.pipe = pipe

    def on_step_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            os.write(self.pipe, b".")


def train(folder, arguments, options, pipe, may_end):
    """What a job script does. Stock Trainer raises if it is told to resume and has no checkpoint."""
    arguments = {"max_steps": STEPS, "save_steps": 2, "save_total_limit": 2} | arguments
    trainer = trainers.new_trainer(folder / "run", options, callbacks=[Ticks(pipe)], **arguments)
    (folder / "run").mkdir(exist_ok=True)  # Trainer makes it only on rank 0, which may come last.
    resume = options is not None or transformers.trainer_utils.get_last_checkpoint(folder / "run")
    weights = trainers.trained(trainer, resume)
    if not may_end:
        os.write(pipe, b"." * STEPS)
        signal.pause()
    if trainer.is_world_process_zero():
        torch.save(weights, folder / "weights.pt")


def fork_rank(rank, ranks, rendezvous, *job):
    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        gc.freeze()  # Trainer collects garbage, which would copy every page of the parent.
        multiprocessing.set_start_method("fork", force=True)
        transformers.logging.disable_progress_bar()
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Resumed .* not exactly|The resume is not exact|Passed over")
        if ranks > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            os.environ.update({name: str(value) for name, value in place.items()})
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # Accelerate wants them, and connects to none.
            dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=ranks)
        train(*job)
        os._exit(0)
    except BaseException:
        with (job[0] / "error").open("a") as errors:  # A rank that fails makes the others fail too.
            traceback.print_exc(file=errors)
    finally:
        os._exit(1)


def launch(folder, arguments, options, ranks, rng=None):
    """Runs the job, in forks of this warm process. With `rng` it is killed. Returns whether it met no error."""
    folder.mkdir(exist_ok=True)
    rendezvous = folder / f"rendezvous-{time.monotonic_ns()}"
    reading, writing = os.pipe()
    sys.stdout.flush()
    job = (folder, arguments, options, writing, rng is None)
    pids = [fork_rank(rank, ranks, rendezvous, *job) for rank in range(ranks)]
    os.close(writing)
    if rng:
        began = []
        for _ in range(rng.randrange(2, STEPS // KILLS + 1)):
            os.read(reading, 1)
            began.append(time.monotonic())
        time.sleep(rng.uniform(0, 2 * (began[-1] - began[0]) / (len(began) - 1)))
        for pid in rng.sample(pids, ranks):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    os.close(reading)
    return -signal.SIGKILL in codes if rng else not any(codes)


def require_finished_files(run):
    for checkpoint in relight.list_checkpoints(run):
        folder = Path(checkpoint.path)
        assert json.loads((folder / "trainer_state.json").read_text())["global_step"] == checkpoint.step
        if not (folder / "adapter_model.safetensors").exists():
            index = json.loads((folder / "model.safetensors.index.json").read_text())
            assert all((folder / name).exists() for name in ["config.json", *index["weight_map"].values()])


def outcome(folder, arguments, options, ranks, rng, unbroken):
    for _ in range(KILLS):
        if not launch(folder, arguments, options, ranks, rng):
            return "could not resume"
        if options is not None:
            require_finished_files(folder / "run")
            if "mirror" in options and rng.random() < 0.5:
                shutil.rmtree(folder / "run")
    if not launch(folder, arguments, options, ranks):
        return "could not resume"
    is_equal = torch.equal(torch.load(folder / "weights.pt"), torch.load(unbroken / "weights.pt"))
    return "exact" if is_equal else "ended differently"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", SETUPS)
def test_a_killed_run_ends_as_stock_trainers_unbroken_one(name, tmp_path, request):
    arguments, options, ranks = SETUPS[name]
    if "lora" in arguments:
        pytest.importorskip("peft")
    trainers.new_model()  # The forks then have its imports.
    bucket = request.getfixturevalue("bucket") if "mirror" in options else None
    unbroken = tmp_path / "unbroken"
    assert launch(unbroken, arguments, None, ranks), (unbroken / "error").read_text()

    rng = random.Random(name)
    stock = collections.Counter()
    for run in range(RUNS):
        folder = tmp_path / f"ours-{run}"
        own_options = options | ({"mirror": f"{bucket}/{run}"} if bucket else {})
        result = outcome(folder, arguments, own_options, ranks, rng, unbroken)
        assert result == "exact", [path.read_text() for path in folder.glob("error")]
        assert sorted(os.listdir(folder / "run")) == sorted(os.listdir(unbroken / "run"))
        stock[outcome(tmp_path / f"stock-{run}", arguments, None, ranks, rng, unbroken)] += 1
    report(f"Trainer, {name}, {KILLS} kills in each run: relight exact {RUNS}; stock", stock)
