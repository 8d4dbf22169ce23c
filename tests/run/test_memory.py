"""`memory=` in one process: what a resume takes, and which snapshots must never return."""

import os
import shutil
import signal
import threading

import pytest
import torch
from support.snapshots import Crash, bytes_in, crash_at, crashing, steps_in
from support.training import assert_same_state, new_state, train, trained_state

import relight


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def memory(tmp_path):
    return tmp_path / "memory"


def durable_steps(run):
    return [checkpoint.step for checkpoint in relight.list_checkpoints(run)]


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"background": False}, {"compress": True, "incremental": True}], ids=str
)
def test_a_run_that_crashes_goes_on_exactly_from_memory(run, memory, options):
    for last, step in [(0, 2), (2, 4), (4, 7), (7, 9)]:
        restored, state = crash_at(step, run, memory, every=4, **options)
        assert (restored.step, restored.exact, restored.notes) == (last, True, [])
        assert last == 0 or restored.path.startswith(str(memory))  # also where that step is durable too
    assert_same_state(state, trained_state(steps=9))
    assert (durable_steps(run), steps_in(memory)) == ([4, 8], [8, 9])
    relight.restore(state, run)
    assert_same_state(state, trained_state(steps=8))


def test_only_durable_checkpoints_count_as_saves(run, memory):
    committed = []
    state = new_state()
    with crashing(run, state, memory, every=3, keep=1, on_commit=lambda each: committed.append(each.step)) as saver:
        saved = [step for step in range(1, 9) if saver.maybe_save(step, metrics={"loss": 1 / step})]
        with pytest.raises(relight.CheckpointNotFoundError):
            saver.record(8, {"accuracy": 1.0})
        saver.wait()
        assert (saver.best("loss").step, saver.stats["saves"], saver.stats["memory_saves"]) == (6, 2, 8)
    assert saved == committed == [3, 6] and durable_steps(run) == [6]


def test_snapshots_follow_their_own_every_and_every_whole_save(run, memory):
    with crashing(run, new_state(), relight.Memory(memory, every=4)) as checkpointer:
        for step in range(1, 6):
            checkpointer.maybe_save(step)
        checkpointer.save(5)
        checkpointer.save(5)
        checkpointer.save(6, only=["model"])
    assert steps_in(memory) == [5, 5]
    assert crash_at(0, run, memory)[0].step == 5


def test_a_clean_end_and_a_preemption_free_the_memory(run, memory):
    with relight.Checkpointer(run, new_state(), every=2, memory=relight.Memory(memory)) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.maybe_save(step)
    assert (os.listdir(memory), os.listdir(run)) == ([], ["step-00000002"])

    with (
        pytest.raises(relight.Preempted),
        relight.Checkpointer(run, new_state(), memory=relight.Memory(memory)) as checkpointer,
    ):
        checkpointer.maybe_save(checkpointer.resume().step + 1)
        signal.raise_signal(signal.SIGUSR1)
        checkpointer.maybe_save(4)
    assert (os.listdir(memory), durable_steps(run)) == ([], [2, 4])


def test_closing_while_an_exception_passes_leaves_the_snapshots(run, memory):
    checkpointer = relight.Checkpointer(run, new_state(), memory=relight.Memory(memory), signals=())
    with pytest.raises(Crash):
        try:
            checkpointer.maybe_save(1)
            raise Crash
        finally:
            checkpointer.close()
    checkpointer.close()
    assert steps_in(memory) == [1]


def test_a_script_that_does_not_take_the_run_over_leaves_its_snapshots(run, memory):
    crash_at(2, run, memory)
    with relight.Checkpointer(run, new_state(width=3), memory=relight.Memory(memory)) as checkpointer:
        with pytest.raises(relight.RunConflictError, match="resume"):
            checkpointer.maybe_save(1)
        with pytest.raises(relight.StateMismatchError):
            checkpointer.resume()
    assert crash_at(0, run, memory)[0].step == 2


def test_a_slow_durable_save_does_not_stop_snapshots_and_keeps_its_values(run, memory, monkeypatch):
    gate = threading.Event()
    create = relight._storage.local.LocalFolder.create

    def slow_create(folder):
        if folder.name.startswith("step-"):
            assert gate.wait(60)
        create(folder)

    monkeypatch.setattr(relight._storage.local.LocalFolder, "create", slow_create)
    state = {"x": torch.zeros(1 << 18)}
    slots = []
    with crashing(run, state, memory, every=lambda step: step == 3) as checkpointer:
        for step in range(1, 12):
            if step == 9:
                gate.set()
                checkpointer.wait()
            state["x"].fill_(step)
            checkpointer.maybe_save(step)
            checkpointer._saves._snapshots.wait()
            assert steps_in(memory)[-1] == step
            slots.append(bytes_in(memory) >> 20)
    assert slots == [1, 2, 2, 2, 3, 3, 3, 3, 2, 2, 2]
    assert torch.equal(relight.load(run)["x"], torch.full((1 << 18,), 3.0))


def test_a_durable_save_that_a_crash_cut_off_is_made_up_for(run, memory):
    crash_at(5, run, memory)
    crash_at(7, run, memory, every=4)
    crash_at(9, run, memory, every=4)
    assert durable_steps(run) == [6, 8]


def test_a_fork_goes_on_from_its_own_snapshot_and_owes_no_save_from_before_it_began(run, memory, tmp_path):
    crash_at(5, tmp_path / "parent", None, every=5)
    for expected in (5, 6):
        with crashing(run, new_state(), memory, every=4) as checkpointer:
            assert checkpointer.resume(start_from=tmp_path / "parent").step == expected
            assert not checkpointer.maybe_save(expected + 1)


def test_crashes_do_not_put_a_timed_save_off_for_ever(run, memory, monkeypatch):
    crash_at(2, run, memory, every="1h")
    later = relight._run.memory.snapshots.time.time() + 3601
    monkeypatch.setattr("time.time", lambda: later)
    crash_at(4, run, memory, every="1h")
    assert durable_steps(run) == [3]


def test_a_damaged_snapshot_is_passed_over_for_the_one_before(run, memory):
    crash_at(5, run, memory, every=2)
    [file] = memory.glob("*/step-00000005/model-*")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.warns(relight.CheckpointWarning, match="corrupt"):
        restored, state = crash_at(6, run, memory)
    assert restored.step == 4
    assert_same_state(state, trained_state(steps=6))


def test_without_the_memory_the_run_goes_back_to_its_checkpoint_and_says_why(run, memory):
    crash_at(5, run, memory, every=3)
    shutil.rmtree(memory)
    restored, _ = crash_at(0, run, memory)
    assert restored.step == 3 and restored.exact and "No snapshot" in restored.notes[0]


@pytest.mark.parametrize("every", [None, 2])
def test_a_deleted_run_does_not_return_and_its_memory_is_freed(run, memory, every):
    crash_at(5, run, memory, every=every)
    shutil.rmtree(run)
    assert crash_at(1, run, memory)[0].step == 0
    assert steps_in(memory) == [1]


def test_emptying_the_run_as_a_shell_does_starts_it_afresh(run, memory):
    crash_at(5, run, memory)
    for path in run.glob("[!.]*"):
        path.unlink()
    assert crash_at(0, run, memory)[0].step == 0


@pytest.mark.parametrize(("deleted", "expected"), [("step-00000004", 2), ("step-*", 0), ("step-00000002", 5)])
def test_deleting_the_newest_checkpoint_rolls_the_snapshots_back_too(run, memory, deleted, expected):
    crash_at(5, run, memory, every=2)
    for folder in run.glob(deleted):
        shutil.rmtree(folder)
    assert [crash_at(0, run, memory)[0].step for _ in range(2)] == [expected] * 2


def test_a_copy_of_the_run_has_no_claim_on_its_snapshots(run, memory, tmp_path):
    crash_at(5, run, memory, every=3)
    shutil.copytree(run, tmp_path / "copy")
    assert crash_at(4, tmp_path / "copy", memory)[0].step == 3
    assert crash_at(0, run, memory)[0].step == 5


def test_a_run_that_went_on_without_the_memory_leaves_it_behind(run, memory, tmp_path):
    crash_at(9, run, memory, every=6)
    crash_at(7, run, None, every=7)
    assert crash_at(12, run, memory)[0].step == 7
    assert crash_at(8, run, tmp_path / "other node")[0].step == 7
    assert crash_at(0, run, memory)[0].step == 7


def test_a_roll_back_lasts_as_long_as_its_snapshot(run, memory):
    crash_at(7, run, memory, every=2)
    crash_at(3, run, memory, roll_back=2)
    assert [crash_at(0, run, memory)[0].step for _ in range(2)] == [3, 3]
    shutil.rmtree(memory)
    assert crash_at(0, run, memory)[0].step == 6


def test_what_was_rolled_back_does_not_return_from_memory(run, memory):
    crash_at(7, run, memory, every=3)
    crash_at(0, run, memory, roll_back=3)
    assert crash_at(0, run, memory)[0].step == 6


def test_a_live_job_can_roll_back_to_a_snapshot_or_a_checkpoint(run, memory):
    state = new_state()
    with crashing(run, state, memory, every=2) as checkpointer:
        for back_to, last in [(None, 6), (5, 7), (2, 3)]:
            for step in range(checkpointer.resume(step=back_to).step + 1, last + 1):
                train(state)
                checkpointer.maybe_save(step)
        with pytest.raises(relight.CheckpointNotFoundError):
            checkpointer.resume(step=7)
        train(state)
        checkpointer.maybe_save(4)
    assert steps_in(memory) == [3, 4]
    assert_same_state(crash_at(0, run, memory)[1], trained_state(steps=4))


def test_a_run_in_a_bucket_resumes_from_memory(bucket, memory):
    crash_at(3, bucket, memory, every=2)
    restored, state = crash_at(4, bucket, memory, every=2)
    assert restored.step == 3 and durable_steps(bucket) == [2, 4]
    assert_same_state(state, trained_state(steps=4))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: relight.Memory(5), TypeError, "every="),
        (lambda: relight.Memory("s3://bucket/x"), ValueError, "URL"),
        (lambda: relight.Memory(every="soon"), ValueError, "3%"),
        (lambda: relight.Checkpointer("run", {}, memory="/dev/shm"), TypeError, "relight.Memory"),
        (lambda: relight.Checkpointer("run", {}, copies=2), ValueError, "memory= or each_node"),
        (lambda: relight.Checkpointer("run", {}, each_node=True, copies=0), ValueError, "at least 1"),
        (lambda: relight.Checkpointer("run", {}, each_node=True, copies=True), TypeError, "whole number"),
    ],
)
def test_wrong_arguments_are_refused_at_once(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_more_copies_than_nodes_gives_a_warning(run, memory):
    with pytest.warns(relight.CheckpointWarning, match="copies=2"):
        crash_at(1, run, memory, copies=2)
    assert steps_in(memory) == [1]
