"""The files of `memory=`: their reuse, their room, who can see them, and when they are freed."""

import contextlib
import errno
import mmap
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support.commands import relight_json, relight_says
from support.snapshots import bytes_in, crash_at, crashing, steps_in
from support.training import assert_same_state, new_state, trained_state

import relight

MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's leases and /proc")


def snapshot(checkpointer, state, step):
    state["x"].fill_(step)
    checkpointer.maybe_save(step)
    checkpointer.wait()


def file_of(memory, step):
    [file] = memory.glob(f"*/step-{step:08d}/x-*")
    return file


@pytest.fixture
def state():
    return {"x": torch.zeros(MIB // 4)}


@pytest.fixture
def small_memory(tmp_path, monkeypatch):
    """A folder with room for two snapshots of `state` and not for three: a real tmpfs, if one can be mounted."""
    folder = tmp_path / "small"
    folder.mkdir()
    room = MIB * 5 // 2
    mount = ["mount", "-t", "tmpfs", "-o", f"size={room}", "tmpfs", folder]
    if shutil.which("mount") and subprocess.run(mount, capture_output=True, check=False).returncode == 0:
        yield folder
        subprocess.run(["umount", "--lazy", folder], check=True)
        return

    def reserve(fd, offset, size):
        if bytes_in(folder) > room and os.fstat(fd).st_ino in {p.stat().st_ino for p in folder.rglob("*")}:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", reserve, raising=False)
    yield folder


@linux_only
def test_two_files_serve_in_turn_even_while_another_component_grows(tmp_path, state):
    handles = []
    with crashing(tmp_path / "run", state, tmp_path / "memory") as checkpointer, contextlib.ExitStack() as stack:
        for step in range(1, 7):
            state["log"] = torch.zeros(step)
            snapshot(checkpointer, state, step)
            # This keeps an inode's number from being used again, and doesn't count as reading.
            handles.append(os.open(file_of(tmp_path / "memory", step), os.O_PATH))
            stack.callback(os.close, handles[-1])
        assert len({os.fstat(handle).st_ino for handle in handles}) == 2


@linux_only
def test_the_next_job_takes_the_files_over_unless_they_are_being_read_or_no_longer_fit(tmp_path, state):
    memory = tmp_path / "memory"

    def job(*steps, size=MIB // 4):
        with crashing(tmp_path / "run", state, memory) as checkpointer:
            checkpointer.resume()
            state["x"] = torch.zeros(size)
            for step in steps:
                snapshot(checkpointer, state, step)
                assert steps_in(memory)[-2:] == [step - 1, step][step == 1 :]
                assert bytes_in(memory) < 2.1 * MIB

    job(1, 2)
    first, second = (os.open(file_of(memory, step), os.O_PATH) for step in (1, 2))
    with file_of(memory, 2).open("rb") as reader:
        before = reader.read()
        job(3, 4)
        assert os.pread(reader.fileno(), len(before), 0) == before
    assert os.path.samestat(os.fstat(first), file_of(memory, 3).stat())
    assert os.fstat(second).st_nlink == 0
    for handle in (first, second):
        os.close(handle)
    job(5, 6, 7, size=MIB // 5)


@pytest.mark.parametrize("holder", ["descriptor", "mapping", "link"])
def test_reuse_never_changes_a_file_that_someone_else_has(tmp_path, state, holder):
    with crashing(tmp_path / "run", state, tmp_path / "memory") as checkpointer, contextlib.ExitStack() as stack:
        snapshot(checkpointer, state, 1)
        file = file_of(tmp_path / "memory", 1)
        before = file.read_bytes()
        opened = relight.open(file.parent)
        if holder == "link":
            os.link(file, tmp_path / "link")
            read = (tmp_path / "link").read_bytes
        elif holder == "descriptor":
            read = stack.enter_context(file.open("rb")).read
        else:
            with file.open("rb") as reader:
                read = stack.enter_context(mmap.mmap(reader.fileno(), 0, access=mmap.ACCESS_READ)).read
        for step in range(2, 6):
            snapshot(checkpointer, state, step)
        assert read() == before
        with pytest.raises(relight.CheckpointNotFoundError):
            opened.read("x")
    assert torch.equal(relight.load(file_of(tmp_path / "memory", 5).parent)["x"], state["x"])


def test_snapshots_go_on_after_their_files_were_cut_short_or_removed(tmp_path, state):
    memory = tmp_path / "memory"
    with crashing(tmp_path / "run", state, memory) as checkpointer:
        for step in range(1, 8):
            snapshot(checkpointer, state, step)
            if step == 1:
                os.truncate(file_of(memory, 1), 0)
            if step == 4:
                shutil.rmtree(memory)
    with crashing(tmp_path / "run", state, memory) as checkpointer:
        assert checkpointer.resume().step == 7


def test_only_the_user_can_read_the_snapshots_but_checkpoints_are_as_usual(tmp_path):
    crash_at(3, tmp_path / "run", tmp_path / "memory", every=3)
    crash_at(3, tmp_path / "plain", None, every=3)
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "memory").rglob("*")} == {0}
    modes = [{path.stat().st_mode for path in (tmp_path / name).glob("step-*/*")} for name in ("run", "plain")]
    assert modes[0] == modes[1]


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_has_neither_the_mappings_nor_the_descriptors(tmp_path, state):
    memory = str(tmp_path / "memory")

    def what_is_held(_):
        links = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
        return memory in Path("/proc/self/maps").read_text(), any(memory in link for link in links)

    with crashing(tmp_path / "run", state, Path(memory)) as checkpointer:
        snapshot(checkpointer, state, 1)
        loader = torch.utils.data.DataLoader(
            [0], num_workers=1, multiprocessing_context="fork", collate_fn=what_is_held
        )
        assert (what_is_held(None), *loader) == ((True, True), (False, False))
    assert what_is_held(None) == (False, False)


def test_a_full_memory_gives_one_warning_and_durable_saves_go_on(tmp_path, small_memory):
    state = {"x": torch.zeros(MIB)}
    with crashing(tmp_path / "run", state, small_memory, every=3) as checkpointer:
        with pytest.warns(relight.CheckpointWarning, match="no room in .*small.*--shm-size") as warned:
            for step in range(1, 7):
                snapshot(checkpointer, state, step)
        assert len(warned) == 1 and bytes_in(small_memory) < MIB
        assert torch.equal(relight.load(tmp_path / "run")["x"], state["x"])
        state["x"] = torch.zeros(10)
        for step in range(7, 12):
            snapshot(checkpointer, state, step)
    assert steps_in(small_memory) == [10, 11]


def test_a_dead_run_makes_way_only_when_its_room_is_needed_and_a_live_one_never(tmp_path, small_memory, state):
    with crashing(tmp_path / "dead", state, small_memory) as checkpointer:
        snapshot(checkpointer, state, 50)
    with crashing(tmp_path / "live", state, small_memory) as live:
        snapshot(live, state, 1)
        assert steps_in(small_memory) == [1, 50]
        snapshot(live, state, 2)
        with crashing(tmp_path / "late", state, small_memory) as late, pytest.warns(relight.CheckpointWarning):
            snapshot(late, state, 70)
        assert steps_in(small_memory) == [1, 2]


def test_what_deleted_and_long_dead_runs_left_is_freed_and_nothing_else(tmp_path):
    memory = tmp_path / "memory"
    crash_at(1, tmp_path / "old", memory)
    [old] = memory.iterdir()
    crash_at(3, tmp_path / "deleted", memory)
    crash_at(5, tmp_path / "requeued", memory)
    os.utime(old, (time.time() - 8 * 86400,) * 2)
    shutil.rmtree(tmp_path / "deleted")
    (memory / "relight-notes").mkdir()
    crash_at(0, tmp_path / "new", memory)
    assert steps_in(memory) == [4, 5] and (memory / "relight-notes").exists()


def test_ls_shows_the_snapshots_and_convert_saves_one(tmp_path):
    def listed(path):
        return [(each["step"], each["in_memory"], each["newest"]) for each in relight_json("ls", path)]

    run, memory = tmp_path / "run", tmp_path / "memory"
    crash_at(1, run, memory, every=3)
    with pytest.raises(relight.CheckpointNotFoundError):
        relight.open(run)
    relight_says("convert", run, tmp_path / "first")
    assert relight.open(tmp_path / "first").step == 1

    crash_at(5, run, memory, every=3)
    assert listed(run) == [(3, False, False), (4, True, False), (5, True, True)]
    assert listed(memory) == listed(run)[1:]
    assert "in memory" in relight_says("ls", run)
    assert "Step 5 is newer" in relight_says("convert", run, tmp_path / "durable")
    relight_says("convert", memory, tmp_path / "saved")
    state = new_state(1)
    assert relight.restore(state, tmp_path / "saved").step == 5
    assert_same_state(state, trained_state(steps=5))

    crash_at(0, run, memory, roll_back=3)
    assert listed(run) == [(3, False, True)]
