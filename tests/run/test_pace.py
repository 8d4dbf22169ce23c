"""`every="3%"`, on a clock that the test moves."""

import time

import pytest
import torch

import relight
from relight._run.memory import mapped_file
from relight._run.pace import Pace


def share_lost(stall_at, write, slowdown, step=0.1, steps=20_000):
    """Trains on a made-up clock. Returns the share of the time that went into saves, and the longest gap in steps."""
    now, written_at, saved = 0.0, 0.0, [0]
    pace = Pace(0.03, now)
    for number in range(1, steps + 1):
        now += step * (slowdown if now < written_at else 1)
        pace.note_step(now, None if now < written_at else write)
        if pace.is_due(now):
            assert now >= written_at
            stall = stall_at(len(saved))
            now += stall
            written_at = now + write
            pace.note_save(now, stall)
            saved.append(number)
    return 1 - steps * step / now, max(b - a for a, b in zip(saved, [*saved[1:], steps], strict=True))


@pytest.mark.parametrize(("stall", "write", "slowdown"), [(0.05, 0.01, 1), (0.5, 3, 1), (0.02, 1, 1.5), (0, 1, 1.2)])
def test_saves_cost_the_share_whether_they_stall_or_slow_the_steps(stall, write, slowdown):
    share, _ = share_lost(lambda _: stall, write, slowdown)
    assert 0.027 < share < 0.033


def test_one_long_stall_does_not_leave_the_run_unsaved():
    _, gap = share_lost(lambda save: 60 if save == 9 else 0.05, 0.01, 1)
    assert gap < 70


def test_no_save_is_due_during_a_write():
    share, gap = share_lost(lambda _: 0.001, 30, 1)
    assert share < 0.001 and 300 <= gap <= 302


def test_ranks_save_at_the_same_steps(ranks, tmp_path):
    def job():
        saved = []
        with relight.Checkpointer(tmp_path, {"x": torch.ones(3)}, every="90%", signals=()) as checkpointer:
            step = checkpointer.resume().step
            while len(saved) < 3:
                step += 1
                time.sleep(0.002 * torch.distributed.get_rank())
                torch.distributed.barrier()
                if checkpointer.maybe_save(step):
                    saved.append(step)
        return saved

    first, second = ranks.run(2, job)
    assert first == second == [checkpoint.step for checkpoint in relight.list_checkpoints(tmp_path)]


def test_a_small_share_saves_once_and_then_waits(tmp_path):
    with relight.Checkpointer(tmp_path, {"x": torch.ones(3)}, every=["0.000001 %", 40]) as checkpointer:
        assert [step for step in range(1, 50) if checkpointer.maybe_save(step)] == [1, 40]


def test_the_memory_that_snapshots_allocate_once_does_not_set_their_pace(tmp_path, monkeypatch):
    now = 0.0
    reserve = mapped_file._reserve

    def reserve_slowly(*arguments):
        nonlocal now
        now += 100
        reserve(*arguments)

    monkeypatch.setattr(mapped_file, "_reserve", reserve_slowly)
    monkeypatch.setattr(time, "perf_counter", lambda real=time.perf_counter: real() + now)
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + now)
    memory = relight.Memory(tmp_path / "memory", every="50%")
    with relight.Checkpointer(tmp_path / "run", {"x": torch.ones(3)}, memory=memory) as checkpointer:
        for step in range(1, 4):
            now += 10
            checkpointer.maybe_save(step)
            checkpointer.wait()
        assert checkpointer.stats["memory_saves"] == 3


@pytest.mark.parametrize("every", ["0%", "100%", "-3%", "%", "3%%"])
def test_a_share_that_makes_no_sense_is_refused(tmp_path, every):
    with pytest.raises(ValueError, match="%"):
        relight.Checkpointer(tmp_path, {}, every=every)
