"""What the commit protocol relies on, checked on each back end."""

import signal
import subprocess
import sys
import threading

import pytest
from support.blocks import MIB, noise, read_blocks, write_blocks

from relight import CheckpointNotFoundError, RunConflictError, StorageError
from relight._base.parallel import run_each
from relight._storage import Entry, locate


@pytest.mark.parametrize("size", [0, 1, 4097, 8 * MIB, 17 * MIB + 3])
def test_a_file_comes_back_as_written(folder, size):
    write_blocks(folder, "data", noise(size))
    assert folder.stat("data") == Entry(False, size)
    assert read_blocks(folder, "data") == noise(size)
    assert folder.read("data", 10) == noise(size)[:10]


@pytest.mark.parametrize("size", [100, 9 * MIB + 5])
def test_a_file_may_be_smaller_than_announced_and_come_in_odd_blocks(folder, size):
    write_blocks(folder, "data", noise(size), block=700_001, at_most=20 * MIB)
    assert read_blocks(folder, "data") == noise(size)


def test_a_late_first_block_lands_in_its_place(folder):
    data = memoryview(noise(10 * MIB))
    with folder.writer("data", len(data)) as writer:
        writer.write(MIB, data[MIB:])
        writer.write(0, data[:MIB])
        writer.finish()
    assert read_blocks(folder, "data") == data


def test_a_read_stops_at_the_end_of_the_file(folder):
    folder.write("data", b"0123456789")
    buffer = memoryview(bytearray(8))
    with folder.reader("data") as reader:
        assert (reader.read_into(6, buffer), buffer[:4]) == (4, b"6789")
        assert [reader.read_into(offset, buffer) for offset in (10, 50)] == [0, 0]
        assert reader.read(2, 3) == b"234"


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_an_abandoned_file_leaves_nothing(folder, size):
    with folder.writer("data", 2 * size) as writer:
        writer.write(0, memoryview(bytes(size)))
    assert folder.entries() == {}


def test_a_writer_never_overwrites(folder):
    folder.write("data", b"first")
    with pytest.raises(StorageError, match="exists"):
        folder.write("data", b"second")
    assert folder.read("data", 100) == b"first"


def test_what_is_missing_is_reported_as_missing(folder):
    assert folder.stat("absent") is None
    assert folder.child("absent").entries() == {}
    with pytest.raises(CheckpointNotFoundError, match="absent"):
        folder.reader("absent")
    with pytest.raises(CheckpointNotFoundError, match="absent"):
        folder.read("absent", 10)


def test_a_listing_has_one_level_and_tells_folders_from_files(folder):
    for name in ("step-1", "step-10"):
        folder.child(name).create()
        folder.child(name).write(f"in-{name}", b"abc")
    folder.write("notes", b"12345")
    assert {name: entry.is_folder for name, entry in folder.entries().items()} == {
        "step-1": True, "step-10": True, "notes": False,
    }  # fmt: skip
    assert folder.child("step-1").entries() == {"in-step-1": Entry(False, 3)}
    assert folder.child("notes").entries() == {}
    assert folder.stat("step-1").is_folder
    assert folder.stat("step") is None
    with pytest.raises(CheckpointNotFoundError):
        folder.reader("step-1")


@pytest.mark.parametrize("name", ["a b", "lr=0.1,wd=0+x", "100%25", "é#[1]"])
def test_names_are_taken_literally(place, name):
    inner = locate(f"{place}/{name}/")
    inner.create()
    inner.write(name, b"x")
    assert (inner.name, inner.parent().location) == (name, place)
    assert list(locate(place).entries()) == list(inner.entries()) == [name]
    assert inner.read(name, 5) == b"x"
    inner.delete([name])
    assert inner.entries() == {}


def test_deleting_passes_over_what_is_gone(folder):
    for name in "abc":
        folder.write(name, b"x")
    folder.delete(iter(["a", "gone", "c"]))
    folder.delete([])
    folder.delete_if_empty()
    assert list(folder.entries()) == ["b"]


def test_publishing_replaces_only_what_was_last_seen(folder):
    with pytest.raises(RunConflictError):
        folder.publish("root", b"one", b"never there")
    folder.publish("root", b"", None)
    folder.publish("root", b"one", b"")
    folder.publish("root", b"two", b"one")
    for stale in (None, b"one", b"tw", b"twofold"):
        with pytest.raises(RunConflictError):
            folder.publish("root", b"three", stale)
    assert folder.read("root", 100) == b"two"
    assert list(folder.entries()) == ["root"]


def test_a_link_outlives_its_source(folder, request):
    old, new = folder.child("old"), locate(folder.path_of("new"))
    old.create()
    new.create()
    old.write("a", b"content")
    linked = new.link("b", old, "a")
    old.delete(["a"])
    assert linked == ("plain_disk" not in request.node.name)
    assert {name: new.read(name, 100) for name in new.entries()} == ({"b": b"content"} if linked else {})
    assert not new.link("c", old, "a")


def test_nothing_is_linked_between_a_disk_and_a_bucket(disk, bucket):
    local, remote = locate(disk), locate(bucket)
    for folder in (local, remote):
        folder.create()
        folder.write("a", b"x")
    assert not local.link("b", remote, "a")
    assert not remote.link("b", local, "a")


def test_a_lock_refuses_a_second_writer_until_closed(place):
    with locate(place).lock() as lock:
        with pytest.raises(RunConflictError, match="being written by process"):
            locate(place).lock()
        lock.check()
    assert locate(place).entries() == {}
    locate(place).lock().close()


def test_a_live_process_keeps_its_lock_and_a_dead_one_does_not(place):
    script = "import sys; from relight._storage import locate; lock = locate(sys.argv[1]).lock(); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", script, place], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline()
        with pytest.raises(RunConflictError, match=f"process {holder.pid} "):
            locate(place).lock()
        holder.send_signal(signal.SIGKILL)
    with locate(place).lock() as lock:
        lock.check()


@pytest.mark.parametrize("place", ["plain_disk", "bucket", "container"], indirect=True)
def test_a_writer_on_another_host_takes_over_and_the_old_one_is_fenced(place, monkeypatch):
    old = locate(place).lock()
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    with locate(place).lock() as new:
        with pytest.raises(RunConflictError, match=r"taken over by process \d+ on elsewhere"):
            old.check()
        old.close()
        new.check()


@pytest.mark.parametrize("place", ["bucket", "container"], indirect=True)
@pytest.mark.parametrize("before", [None, b"old"])
def test_of_writers_that_publish_at_once_exactly_one_wins(folder, before):
    if before:
        folder.publish("root", before, None)
    start = threading.Barrier(6)

    def publish(content, _):
        start.wait()
        try:
            folder.publish("root", content, before)
        except RunConflictError:
            return None
        return content

    winners = filter(None, run_each(publish, [b"writer %d" % number for number in range(6)], 6))
    assert list(winners) == [folder.read("root", 100)]


def test_a_write_finishes_on_a_thread_while_the_interpreter_exits_and_workers_fork(place):
    script = """
import atexit, os, sys, threading
from relight._storage import locate

def save():
    with folder.writer("data", 20 << 20) as writer:
        for offset in range(0, 20 << 20, 4 << 20):
            writer.write(offset, memoryview(b"x" * (4 << 20)))
            if not os.fork():
                lock.close()
                os._exit(0)
            os.wait()
        writer.finish()
    lock.check()
    print(list(folder.entries()).count(".relight-lock"))

folder = locate(sys.argv[1])
lock = folder.lock()
threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()
atexit.register(folder.write, "last", b"words")
"""
    done = subprocess.run([sys.executable, "-Wignore", "-c", script, place], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
    assert read_blocks(locate(place), "data") == b"x" * (20 * MIB)
    assert locate(place).read("last", 10) == b"words"
