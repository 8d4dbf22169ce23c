"""SIGKILL at random moments with a snapshot at every step: at most two steps are lost, and memory doesn't pile up."""

import collections
import functools
import random

import pytest
from support import victims
from support.campaigns import noting, report
from support.killing import Killer, alone
from support.snapshots import bytes_in
from support.stamped import WIDTH, stamps_in

import relight

pytestmark = pytest.mark.timeout(3600)

SLOT = 2 * WIDTH * 4 * 1.1  # bytes: two large tensors, and a little for the rest
CAMPAIGNS = {
    "one process": (150, 1, {}),
    "one process, overlapped and incremental": (75, 1, {"overlap": True, "incremental": True}),
    "two ranks on one node": (75, 2, {}),
}


@pytest.mark.filterwarnings("ignore:Resumed .* but not exactly", "ignore:.*kill in a run.s first save")
@pytest.mark.parametrize("name", CAMPAIGNS)
def test_a_kill_loses_two_steps_at_most(tmp_path, scale, ranks, name):
    kills, n, options = CAMPAIGNS[name]
    run, memory = tmp_path / "run", tmp_path / "memory"
    options = options | {"memory": relight.Memory(memory), "every": 5, "keep": 1}
    launch = alone if n == 1 else functools.partial(ranks.outcomes, n)
    killer, counts = Killer(tmp_path / "journal", random.Random(name)), collections.Counter()
    reached = floor = 0
    for life in range(scale(kills)):
        with noting(f"kill {life}"):
            start = functools.partial(launch, victims.train_with_snapshots, killer.journal, run, options)
            for event, value in killer.kill(start, n, spare=life % 12):
                if event == "resumed":
                    counts[f"lost {max(reached - int(value), 0)}"] += 1
                    assert int(value) >= max(reached - 2, floor)
                    reached = floor = int(value)
                elif event == "finished":
                    reached = int(value)
                elif event == "durable":
                    floor = int(value)
            assert stamps_in(run) == [checkpoint.step for checkpoint in relight.list_checkpoints(run)]
            assert bytes_in(memory) < 3 * SLOT + 100_000 * n
    report(f"{scale(kills)} kills with snapshots, {name}", counts | {"steps": reached})

    with relight.Checkpointer(run, {"stamp": 0}, **options) as checkpointer:
        checkpointer.resume()
    assert not list(memory.iterdir())
