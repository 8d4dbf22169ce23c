import errno
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
from support.blocks import MIB, noise, read_blocks, write_blocks

from relight import CheckpointNotFoundError, StorageError
from relight._storage import local_files, locate, system_calls


@pytest.fixture
def folder(tmp_path):
    return locate(tmp_path)


@pytest.fixture
def fail(monkeypatch):
    """Makes the first calls of a function of `os` fail, and gives the list of its calls."""

    def install(function, code, times, after_doing_it=False):
        real, calls = getattr(os, function), []

        def faulty(*args, **kwargs):
            calls.append(args)
            if len(calls) > times:
                return real(*args, **kwargs)
            if after_doing_it:
                real(*args, **kwargs)
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(os, function, faulty)
        return calls

    return install


@pytest.mark.parametrize(
    ("function", "code"),
    [
        *[("pwrite", code) for code in (errno.EIO, errno.EAGAIN, errno.EINTR, errno.ETIMEDOUT)],
        *[("preadv", code) for code in (errno.EIO, errno.ESTALE)],
        *[(function, errno.ESTALE) for function in ("open", "stat", "listdir", "mkdir")],
        *[(function, errno.EBUSY) for function in ("replace", "unlink")],
    ],
)
def test_a_passing_error_is_outlasted(folder, fail, function, code):
    generator = random.getstate()
    calls = fail(function, code, times=2)
    step = folder.child("step")
    step.create()
    step.write("data", b"content")
    step.publish("root", b"whole", None)
    assert step.read("data", 100) == b"content"
    step.delete(["data"])
    assert list(step.entries()) == ["root"]
    assert len(calls) > 2
    assert random.getstate() == generator


def test_an_error_that_stays_is_raised_and_leaves_no_file(folder, fail, monkeypatch):
    monkeypatch.setattr(system_calls, "_PATIENCE", 0.1)
    fail("pwrite", errno.EIO, times=10**9)
    with pytest.raises(StorageError, match="Input/output error"):
        folder.write("data", b"content")
    assert folder.entries() == {}


@pytest.mark.parametrize(("function", "code"), [("fsync", errno.EIO), ("pwrite", errno.ENOSPC)])
def test_a_failed_fsync_or_a_full_disk_is_final(folder, fail, function, code):
    calls = fail(function, code, times=1)
    with pytest.raises(StorageError, match=os.strerror(code)):
        folder.write("data", b"content")
    assert len(calls) == 1
    assert folder.entries() == {}


def test_a_rename_whose_reply_is_lost_still_commits(folder, fail):
    fail("replace", errno.ETIMEDOUT, times=1, after_doing_it=True)
    folder.publish("root", b"whole", None)
    assert folder.read("root", 100) == b"whole"


@pytest.mark.parametrize("replaced", [False, True])
def test_a_file_that_another_host_removed_is_missing_not_damaged(folder, fail, replaced):
    folder.write("data", b"content")
    with folder.reader("data") as reader:
        folder.delete(["data"])
        if replaced:
            folder.write("data", b"CONTENT")
        fail("preadv", errno.ESTALE, times=1)
        with pytest.raises(CheckpointNotFoundError):
            reader.read(0, 7)


def test_nothing_is_written_twice_where_space_cannot_be_reserved(tmp_path):
    def count_writes():
        return int(re.search(r"syscw: (\d+)", Path("/proc/thread-self/io").read_text())[1])

    if subprocess.run(["mount", "-t", "ramfs", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount ramfs, which has no fallocate(2)")
    try:
        before = count_writes()
        locate(tmp_path).write("data", bytes(MIB))
        assert count_writes() - before == 1
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.fixture
def sequential(monkeypatch):
    """The disk refuses any write that isn't at the end of its file."""
    pwrite = os.pwrite

    def append_only(fd, data, offset):
        if offset != os.fstat(fd).st_size:
            raise OSError(errno.ESPIPE, os.strerror(errno.ESPIPE))
        return pwrite(fd, data, offset)

    monkeypatch.setattr(os, "pwrite", append_only)
    monkeypatch.setattr(local_files, "can_preallocate", lambda fd: False)


def test_a_mounted_bucket_gets_its_parts_in_order(folder, sequential, monkeypatch):
    monkeypatch.setattr(local_files, "is_on_fuse", lambda fd: True)
    data = noise(9 * MIB)
    write_blocks(folder, "data", data)
    assert read_blocks(folder, "data") == data

    monkeypatch.setattr(local_files, "_TURN_SECONDS", 0.01)
    with folder.writer("late", 6) as writer:
        writer.write(4, memoryview(b"ef"))
        writer.write(2, memoryview(b"cd"))
        with pytest.raises(ValueError, match="gap"):
            writer.finish()
        writer.write(0, memoryview(b"ab"))
        writer.finish()
    assert folder.read("late", 10) == b"abcdef"


def test_any_other_disk_that_cannot_seek_points_to_the_url(folder, sequential):
    with folder.writer("data", 4) as writer, pytest.raises(StorageError, match="s3://"):
        writer.write(2, memoryview(b"cd"))
