"""Snapshots in memory: their stall, a resume from them, what `every="3%"` costs, and a job's useful time under kills.

Each figure is a ratio to something that is measured in the same run.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import relight
from benchmarks.report import record
from benchmarks.workloads import GPT2, check_equal, tensors_of
from tests.support import minio

ROUNDS = 9
DCP_INTERVALS = (5, 10, 20, 40)  # steps
STRETCHES = 12  # of training, each from one save to the next
# Jobs are forked from a process that has these, so that no contestant's time goes into imports.
PRELOADED = ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "relight._run.checkpointer"]
WIDTHS = {"mini": 384, "tiny": 12}


class Crash(Exception):
    """Ends a `with` so that its snapshots stay."""


def new_state(workload, steps=0):
    with torch.device("meta"):
        model = GPT2(layers=6, width=WIDTHS[workload])
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(0.01)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}
    for _ in range(steps):
        train_step(state)
    return state


def train_step(state):
    tokens = torch.randint(50257, (1, 33))
    torch.nn.functional.cross_entropy(state["model"](tokens[:, :-1])[0], tokens[0, 1:]).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad(set_to_none=False)


def timed(function, *args):
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def stalls(options, disk, shm):
    """Each kind of save takes its turn on an idle machine, as it would after a long step."""
    state = new_state(options.workload, steps=1)
    seconds = {"ordinary": [], "snapshot": []}
    with (
        relight.Checkpointer(disk / "ordinary", state, every=1, keep=1) as ordinary,
        relight.Checkpointer(disk / "snapshot", state, memory=relight.Memory(shm)) as snapshot,
    ):
        for step in range(1, ROUNDS + 3):
            for name, checkpointer in (("ordinary", ordinary), ("snapshot", snapshot)):
                seconds[name].append(timed(checkpointer.maybe_save, step))
                checkpointer.wait()
                while name == "snapshot" and checkpointer.stats["memory_saves"] < step:
                    time.sleep(0.01)
    figures = {name: statistics.median(values[2:]) for name, values in seconds.items()}  # Two warm the slots.
    return figures | {"first snapshot": seconds["snapshot"][0], "ratio": figures["snapshot"] / figures["ordinary"]}


def resumes(options, disk, shm):
    """A new job has a model and an empty optimizer, so one copy of the state has to allocate the optimizer's part."""
    state = new_state(options.workload, steps=1)
    stored = tensors_of(*state.values())

    def copy(fresh):
        parameters = list(fresh["model"].parameters())
        began = time.perf_counter()
        for parameter, value in zip(parameters, stored, strict=False):
            parameter.data.copy_(value)
        moments = [value.clone() for value in stored[len(parameters) :]]
        seconds = time.perf_counter() - began
        check_equal([*parameters, *moments], stored)
        return seconds

    def resume(fresh, place, **more):
        with contextlib.suppress(Crash), relight.Checkpointer(place, fresh, **more) as checkpointer:
            seconds = timed(checkpointer.resume)
            raise Crash
        check_equal(tensors_of(*fresh.values()), stored)
        return seconds

    memory = relight.Memory(shm)
    with minio.running() as server:
        bucket = {"place": server.fresh_url(), "storage_options": server.options}
        with relight.Checkpointer(bucket["place"], state, storage_options=server.options) as checkpointer:
            checkpointer.save(1)
        with contextlib.suppress(Crash), relight.Checkpointer(disk / "run", state, memory=memory) as checkpointer:
            checkpointer.maybe_save(1)
            raise Crash
        ways = {
            "one copy": copy,
            "memory": lambda fresh: resume(fresh, disk / "run", memory=memory),
            "minio": lambda fresh: resume(fresh, **bucket),
        }
        rounds = [{name: way(new_state(options.workload)) for name, way in ways.items()} for _ in range(ROUNDS)]
    figures = {name: statistics.median(each[name] for each in rounds) for name in ways}
    return figures | {f"ratio to {name}": figures["memory"] / figures[name] for name in ("one copy", "minio")}


def shares(options, disk, shm):
    """The share of the time that `every="3%"` takes, end to end, so with what a write takes from the next steps."""
    return {
        "durable": _share(options, disk / "durable", "saves", every="3%", keep=1),
        "memory": _share(options, disk / "memory", "memory_saves", memory=relight.Memory(shm, every="3%")),
    }


def _share(options, folder, counter, **settings):
    """The steps that no write overlaps give the time that all steps would have taken, in each stretch by itself."""
    state = new_state(options.workload, steps=3)
    stretches = [[]]
    with relight.Checkpointer(folder, state, **settings) as checkpointer:
        for step in itertools.count(1):
            began = time.perf_counter()
            train_step(state)
            checkpointer.maybe_save(step)
            stretches[-1].append(time.perf_counter() - began)
            if checkpointer.stats[counter] == len(stretches):
                stretches.append([])
            if len(stretches) > STRETCHES + 3:
                break
    # A stretch ends as its write does. The first ones pay for setting memory up.
    measured = stretches[3:-1]
    without_saves = sum(statistics.mean(steps[: len(steps) // 2 + 1]) * len(steps) for steps in measured)
    return 1 - without_saves / sum(map(sum, measured))


def useful_shares(options, disk, shm):
    """Every contestant gets the same kills. Its useful share is its steps, over those of a job with neither."""
    rng = random.Random(0)
    lives = [rng.expovariate(1) for _ in range(options.kills)]
    lives = [life * options.seconds / sum(lives) for life in lives]
    jobs = {
        'relight, Memory(every="3%")': (_relight_job, relight.Memory(shm, every="3%")),
        "relight, Memory(every=1)": (_relight_job, relight.Memory(shm, every=1)),
        "relight, Memory(every=5)": (_relight_job, relight.Memory(shm, every=5)),
        **{f"DCP async_save, every {steps}": (_dcp_job, steps) for steps in DCP_INTERVALS},
    }
    ideal = _steps_kept(options, (_plain_job, None), disk, [options.seconds])
    figures = {}
    for number, (name, job) in enumerate(jobs.items()):
        figures[name] = _steps_kept(options, job, disk / str(number), lives) / ideal
        shutil.rmtree(disk / str(number), ignore_errors=True)
        for left in shm.iterdir():
            shutil.rmtree(left)
    return figures


def _steps_kept(options, job, folder, lives):
    """Runs the job for each of the `lives`, in seconds, and kills it. Returns the step that the last one reached."""
    function, setting = job
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    warm_up = context.Process()
    warm_up.start()
    warm_up.join()
    reached = context.RawValue("q", 0)
    for seconds in lives:
        process = context.Process(target=function, args=(options.workload, folder, setting, reached))
        process.start()
        process.join(seconds)
        assert process.is_alive(), "the job ended by itself"
        process.kill()
        process.join()
    return reached.value


def _plain_job(workload, folder, setting, reached):
    state = new_state(workload)
    for step in itertools.count(1):
        train_step(state)
        reached.value = step


def _relight_job(workload, folder, memory, reached):
    state = new_state(workload)
    with relight.Checkpointer(folder, state, every="30min", memory=memory) as checkpointer:
        reached.value = checkpointer.resume().step
        for step in itertools.count(reached.value + 1):
            train_step(state)
            reached.value = step
            checkpointer.maybe_save(step)


def _dcp_job(workload, folder, interval, reached):
    warnings.simplefilter("ignore")
    state = new_state(workload)
    model, optimizer = state.values()

    def named():
        return dict(zip(state, get_state_dict(model, optimizer), strict=True))

    def whole_steps():
        return sorted(int(path.parent.name) for path in folder.glob("*/.metadata"))

    def prune(_):
        for step in whole_steps()[:-1]:
            os.unlink(folder / str(step) / ".metadata")
            shutil.rmtree(folder / str(step))

    reached.value = max(whole_steps(), default=0)
    if reached.value:
        loaded = named()
        dcp.load(loaded, checkpoint_id=folder / str(reached.value), no_dist=True)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    pending = None
    for step in itertools.count(reached.value + 1):
        train_step(state)
        reached.value = step
        if step % interval == 0:
            if pending:
                pending.result()
            writer = dcp.FileSystemWriter(folder / str(step), thread_count=2)
            pending = dcp.async_save(named(), storage_writer=writer, no_dist=True)
            pending.add_done_callback(prune)


PARTS = {"stall": stalls, "resume": resumes, "share": shares, "failures": useful_shares}
TARGETS = {
    "stall": "the ratio is at most 1.2",
    "resume": "at most 2 of one copy, and 0.33 of MinIO",
    "share": "between 0.015 and 0.045",
    "failures": "the share of the time that went into steps which were kept",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--workload", choices=WIDTHS, default="mini", help="tiny only checks that this runs")
    parser.add_argument("--seconds", type=float, default=60, help="how long each job runs under failures")
    parser.add_argument("--kills", type=int, default=5)
    options = parser.parse_args()
    figures = {}
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as disk, tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
            figures[part] = PARTS[part](options, Path(disk), Path(shm))
        print(f"{part} ({TARGETS[part]})")
        for name, value in figures[part].items():
            print(f"  {name:32}{value:9.3f}")
    if options.workload == "mini" and not options.parts:
        record("snapshots", figures)


if __name__ == "__main__":
    main()
