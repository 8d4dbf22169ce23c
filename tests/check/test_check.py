import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import psutil
import pytest
from support.commands import COMMAND, Forked, relight_json, relight_says
from support.ranks import torchrun_command

from relight._cli.check import launch

SCRIPT = """
import os, random, sys, time
import numpy as np, torch, relight
from torch import nn

class Ema:
    def __init__(self, model):
        self.shadow, self.updates, self.began = model[0].weight.detach().clone(), 0, time.time()
    def update(self, model):
        self.updates += 1
        self.shadow.lerp_(model[0].weight.detach(), 1 / self.updates)
    def state_dict(self):
        return {"shadow": self.shadow, "updates": self.updates}
    def load_state_dict(self, state):
        vars(self).update(state)

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(20, 4), torch.randn(20, 1))
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4)
loader = relight.DataLoader(data, batch_size=4, shuffle=True)
ema = Ema(model)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema, "loader": loader}
# set up
with relight.Checkpointer("run", state, every=4) as checkpointer:
    step = checkpointer.resume().step
    while step < 40:
        for x, y in loader:
            # train
            (model(x) - y).square().mean().backward()
            optimizer.step(); optimizer.zero_grad(); scheduler.step(); ema.update(model)
            step += 1
            checkpointer.maybe_save(step)
"""
SAVE = "checkpointer.maybe_save(step)"
LOADER = "relight.DataLoader(data, batch_size=4, shuffle=True)"
PLAIN = LOADER.replace("relight", "torch.utils.data")
NO_COUNTER = {', "updates": self.updates': ""}
STEPS = ("--at", 3, "--steps", 8)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes the script, with some of its text replaced, in a folder that the check must leave as it is."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def write(changes):
        text = SCRIPT
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "train.py").write_text(text)
        return str(tmp_path / "train.py")

    yield write
    assert os.listdir(tmp_path / "work") == []


@pytest.fixture
def check(script, ranks, monkeypatch):
    monkeypatch.setattr(launch, "subprocess", types.SimpleNamespace(Popen=Forked, DEVNULL=None))

    def run(changes, *options, code, how=relight_json):
        return how("check", *options, "--", sys.executable, script(changes), code=code)

    return run


@pytest.fixture
def temporary():
    """The environment of a real command, which has to leave its temporary folder empty and no process behind."""
    with tempfile.TemporaryDirectory() as folder:  # a short name, since it will hold sockets
        yield os.environ | {"TMPDIR": folder}
        assert [path.name for path in Path(folder).iterdir() if not left_by_torch(path)] == []


def left_by_torch(path):
    """Its caches, and a module that torch 2.9 generates on import, which any killed process leaves."""
    return path.name.startswith("torch") or (path / "_remote_module_non_scriptable.py").exists()


def running(path):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if path in (process.info["cmdline"] or ())]


EXACT = {
    "plain": {},
    "a timer": {"every=4": "every='0.01s', keep=1"},
    "never due": {"every=4": "background=False"},
    "a mirror": {"every=4": "every=2, mirror='mirror'"},
    "a call for each micro-batch": {"# train": SAVE},
    "a partial save": {SAVE: f"checkpointer.save(step, only=['model']); {SAVE}"},
    "a wrapped loader": {LOADER: f"relight.resumable({PLAIN})"},
    "torchdata's loader": {
        LOADER: "StatefulDataLoader(data, batch_size=4, shuffle=True)",
        "import nn": "import nn\nfrom torchdata.stateful_dataloader import StatefulDataLoader",
    },
    "all kinds of data": {
        "# set up": "state['data'] = [{'a', 'b'}, {1: float('nan')}, np.ones(2), torch.eye(2).to_sparse(), b'', 2**70]"
    },
    "a harmless draw from an unseeded generator": {"# train": "random.random()"},
    "variables for logging": {"# set up": "seen = 0", "# train": "seen += len(x)"},
    "two Checkpointers": {
        "# set up": "other = relight.Checkpointer('other', {'ema': state.pop('ema')}); other.resume()",
        SAVE: f"{SAVE}; other.maybe_save(step)",
    },
    "a second Checkpointer that seldom saves": {
        "# set up": "best = relight.Checkpointer('best', {'model': model}); best.resume()",
        SAVE: f"step % 2 or best.save(step); {SAVE}",
    },
}


@pytest.mark.parametrize("case", EXACT)
def test_a_script_that_resumes_exactly_passes(check, case):
    verdict = check(EXACT[case], *STEPS, code=0)
    assert (verdict["result"], verdict["stopped_at"], verdict["compared_to"]) == ("exact", 3, 8)
    assert verdict["warnings"] == []


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, (), (7, 20)),
        ({}, ("--steps", 10), (5, 10)),
        ({"step < 40": "step < 5"}, (), (3, 5)),
        ({"step < 40": "step < 5"}, ("--at", 2), (2, 5)),
        ({SAVE: "step % 5 or checkpointer.save(step)"}, STEPS, (5, 10)),
        ({SAVE: "step % 9 or checkpointer.save(step)"}, STEPS, (9, 18)),
        ({"step += 1": "step += 2"}, STEPS, (4, 8)),
    ],
)
def test_the_steps_fit_the_script(check, changes, options, expected):
    verdict = check(changes, *options, code=0)
    assert (verdict["stopped_at"], verdict["compared_to"]) == expected


LOSSES = {
    "a counter": (NO_COUNTER, 4, "ema", "ema.updates is an attribute that state_dict() omits: it was 3"),
    "a counter that shows later": (
        NO_COUNTER | {"1 / self.updates": "0.5 if self.updates < 7 else 0.1"},
        7,
        "ema",
        "ema.updates",
    ),
    "a load that drops a key": (
        {"vars(self).update(state)": "self.shadow = state['shadow']"},
        4,
        "ema",
        "took updates",
    ),
    "a plain loader": ({LOADER: PLAIN, ', "loader": loader': ""}, 4, "model", "plain torch DataLoader"),
    "a batch drawn ahead": (
        {"# set up": "ahead = torch.randn(4, 4)", "# train": "x = x + ahead; ahead = torch.randn(4, 4)"},
        4,
        "model",
        "and ahead may hold one",
    ),
    "a batch loaded ahead": (
        {
            "for x, y in loader:": "batches = (b for _ in range(9) for b in loader); ahead = next(batches)\n"
            "        for _ in range(40):",
            "# train": "(x, y), ahead = ahead, next(batches)",
        },
        4,
        "model",
        "and ahead[0], ahead[1] may hold one",
    ),
    "a loader": ({', "loader": loader': ""}, 4, "model", "loader (DataLoader)"),
    "an optimizer": ({'"optimizer": optimizer, ': ""}, 4, "model", "(Adam) changes in training"),
    "a scheduler": ({'"scheduler": scheduler, ': ""}, 4, "optimizer", "scheduler (StepLR)"),
    "a generator": (
        {"# set up": "noise = np.random.default_rng(0)", "# train": "x = x + noise.random()"},
        4,
        "model",
        "noise is a generator",
    ),
    "a buffer": (
        {
            "# set up": "model[0].register_buffer('drift', torch.zeros(4), persistent=False)",
            "# train": "x = x + model[0].drift.add_(1)",
        },
        4,
        "model",
        "model.0.drift",
    ),
    "a variable": ({"# set up": "seen = 0", "# train": "seen += 1; y = y * seen"}, 4, "model", "variable seen"),
    "the step": ({"step = checkpointer.resume().step": "checkpointer.resume(); step = 0"}, 4, "step", "resume().step"),
    "a step that is counted from 0": ({SAVE: "checkpointer.maybe_save(step - 1)"}, 4, "model", "step + 1"),
    "a seed after the resume": ({".resume().step": ".resume().step; torch.manual_seed(1)"}, 4, "model", "resume()"),
    "pending gradients": (
        {"optimizer.step(); optimizer.zero_grad();": "step % 2 and (optimizer.step(), optimizer.zero_grad());"},
        4,
        "model",
        "gradients=True",
    ),
}


@pytest.mark.parametrize("case", LOSSES)
def test_lost_state_is_placed_and_explained(check, case):
    changes, step, component, cause = LOSSES[case]
    verdict = check(changes, *STEPS, code=1)
    assert (verdict["result"], verdict["step"]) == ("loses-state", step)
    assert component in verdict["components"]
    assert cause in verdict["causes"][0]


def test_only_the_components_that_part_are_named(check):
    text = check(NO_COUNTER, *STEPS, code=1, how=relight_says)
    assert "step 4" in text and "ema.updates" in text
    assert not any(word in text for word in ("model", "optimizer", "began", "repeatable"))


def test_a_lost_counter_that_does_not_matter_yet_is_a_warning(check):
    verdict = check(NO_COUNTER | {"1 / self.updates": "0.5 if self.updates < 1000 else 0.1"}, *STEPS, code=0)
    assert [warning.split()[0] for warning in verdict["warnings"]] == ["ema.updates"]


def test_a_folder_named_for_the_time_is_a_warning(check):
    verdict = check({'"run"': "f'run-{time.time()}'"}, *STEPS, code=0)
    assert "name changes" in verdict["warnings"][0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"torch.manual_seed(0)": ""}, "torch.manual_seed"),
        ({"# train": "x = x + random.random()"}, "random.seed"),
        ({"# train": "x = x + np.random.rand()"}, "numpy.random.seed"),
        ({"# set up": "noise = np.random.default_rng()", "# train": "x = x + noise.random()"}, "noise is a generator"),
        ({"# train": "x = x + time.time() % 1"}, "clock"),
    ],
)
def test_a_script_that_is_not_repeatable_is_told_from_one_that_loses_state(check, changes, cause):
    verdict = check(changes, *STEPS, code=1)
    assert (verdict["result"], verdict["step"]) == ("not-repeatable", 1)
    assert cause in " ".join(verdict["causes"])


def test_chance_that_begins_after_the_stop_is_not_taken_for_lost_state(check):
    verdict = check({"# train": "x = x + (step > 4) * random.random()"}, *STEPS, code=1)
    assert (verdict["result"], verdict["step"]) == ("not-repeatable", 6)


def test_a_value_that_is_meant_to_differ_can_be_ignored(check):
    changes = {"# train": "state['elapsed'] = time.time()", "# set up": "state['elapsed'] = 0.0"}
    assert check(changes, *STEPS, code=1)["components"] == ["elapsed"]
    check(changes, *STEPS, "--ignore", "elapsed", code=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"# train": "assert step < 2, 'out of \\x1b[2Jmemory'"}, ["exit code 1", r"out of \x1b[2Jmemory"]),
        ({"# train": "step < 2 or os.kill(os.getpid(), 9)"}, ["killed"]),
        ({".resume().step": ".resume().step; assert not step"}, ["in the resumed run"]),
        ({"step < 40": "step < 5"}, ["ended early", "was 5"]),
        (
            {"# set up": "print('goodbye', flush=True); sys.exit()"},
            ["without making a relight.Checkpointer", "goodbye"],
        ),
        ({SAVE: "pass"}, ["without calling maybe_save()"]),
        ({"checkpointer.resume().step": "0"}, ["doesn't call resume()"]),
    ],
)
def test_a_script_that_cannot_be_checked_says_why(check, changes, words):
    text = check(changes, *STEPS, code=2, how=relight_says)
    assert all(word in text for word in words), text


def test_wrong_usage_is_refused():
    assert "less than" in relight_says("check", "--at", 5, "--steps", 5, "--", "true", code=2)
    assert "Can't run no-such-program" in relight_says("check", "--", "no-such-program", code=2)
    relight_says("check", code=2)


@pytest.mark.slow
def test_a_real_script_with_workers_leaves_nothing_behind(script, temporary):
    path = script({"shuffle=True": "shuffle=True, num_workers=2"})
    command = [*COMMAND, "check", "--at", "3", "--steps", "7", "--", sys.executable, path]
    done = subprocess.run(command, env=temporary, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "is exact" in done.stdout
    assert running(path) == []


@pytest.mark.slow
def test_torchrun_names_the_rank_that_loses_state(script, temporary):
    path = script(
        {
            "torch.manual_seed(0)": "torch.manual_seed(0); torch.distributed.init_process_group('gloo')",
            "# set up": "net = state['model'] = nn.parallel.DistributedDataParallel(model)",
            "model(x)": "net(x)",
            # Rank 0 alone has another, which never comes to the stop: it must not be waited for.
            ".resume().step": ".resume().step; rank = torch.distributed.get_rank()\n"
            "    rank or relight.Checkpointer('best', {}, collective=False).resume()",
            '"updates": self.updates': '**({} if torch.distributed.get_rank() else {"updates": self.updates})',
        }
    )
    command = [*COMMAND, "check", "--json", "--at", "3", "--steps", "6", "--", *torchrun_command(path)]
    done = subprocess.run(command, env=temporary, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert json.loads(done.stdout)["partings"] == [
        {"component": "ema", "step": 4, "ranks": [1], "paths": ["ema/shadow"]}
    ]
    assert running(path) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_script_and_shows_no_traceback(tmp_path, temporary, number):
    marker = tmp_path / "started"
    child = (
        "import os, pathlib, sys, time; os.fork() or (os.setsid(), pathlib.Path(sys.argv[1]).touch()); time.sleep(60)"
    )
    command = [*COMMAND, "check", "--", sys.executable, "-c", child, str(marker)]
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        process = stack.enter_context(subprocess.Popen(command, env=temporary, stderr=subprocess.PIPE))
        while not marker.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", 128 + number)
    assert running(str(marker)) == []
