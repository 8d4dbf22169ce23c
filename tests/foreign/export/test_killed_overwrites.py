"""An overwrite that is killed at any point leaves the old export or the new, and its debris doesn't pile up."""

import itertools
import multiprocessing
import os
import signal
import time

import obstore
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.converting import convert

import relight
from relight._base import processes
from relight._storage import locate

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

WHOLE = {"to": "safetensors"}
SHARDS = {"to": "safetensors", "shard_size": 100}
DCP = {"to": "dcp"}
CHANGES = {
    "dcp": (DCP, DCP),
    "whole": (WHOLE, WHOLE),
    "shards": (SHARDS, SHARDS),
    "whole to shards": (WHOLE, SHARDS),
    "shards to whole": (SHARDS, WHOLE),
}


@pytest.fixture
def export(tmp_path):
    """Exports two tensors that are both full of `value`."""

    def export(value, destination, options, overwrite=True):
        source = tmp_path / f"sources/{value}.pt"
        source.parent.mkdir(exist_ok=True)
        torch.save({"model": {name: torch.full((50,), float(value)) for name in "ab"}}, source)
        convert(source, destination, overwrite=overwrite, **options)

    return export


def value_in(destination):
    weights = relight.open(destination).read("model")
    (value,) = torch.cat([weights["a"], weights["b"]]).unique().tolist()
    return value


def is_killed(work, count, calls=("fsync", "link", "rename", "replace", "unlink")):
    """Runs `work` in a process that is killed before the `count`th of these calls, and tells whether it was."""

    def victim():
        counter = itertools.count(1)

        def deadly(call):
            return lambda *args, **kwargs: (
                os.kill(os.getpid(), signal.SIGKILL) if next(counter) == count else call(*args, **kwargs)
            )

        for name in calls:
            setattr(os, name, deadly(getattr(os, name)))
        work()

    child = multiprocessing.get_context("fork").Process(target=victim)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return bool(child.exitcode)


def is_cut_off(work, count):
    """Lets `work` start `count - 1` changes to the bucket and no more, which to the bucket is the same as a kill."""
    counter = itertools.count(1)

    def cut(call):
        def maybe(*args, **kwargs):
            if next(counter) >= count:
                raise KeyboardInterrupt
            return call(*args, **kwargs)

        return maybe

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open_writer", "put", "delete"):
            patch.setattr(obstore, name, cut(getattr(obstore, name)))
        try:
            work()
        except KeyboardInterrupt:
            return True
    return False


def check_every_moment(export, destination, old, new, is_stopped):
    export(0, destination, new)
    clean = len(locate(destination).entries())
    for count in itertools.count(1):
        export(1, destination, old)
        was_stopped = is_stopped(lambda: export(2, destination, new), count)
        survivor = value_in(destination)
        assert survivor in (1, 2)
        # The second kill meets the debris of the first.
        is_stopped(lambda: export(3, destination, new), count)
        assert value_in(destination) in (survivor, 3)
        if not was_stopped:
            break
    assert count > 1
    export(4, destination, new)
    assert value_in(destination) == 4
    assert len(locate(destination).entries()) == clean


@pytest.mark.parametrize("change", CHANGES)
def test_a_bucket_has_the_old_or_the_new(change, export, bucket):
    check_every_moment(export, f"{bucket}/out/", *CHANGES[change], is_cut_off)


@pytest.mark.parametrize("change", ["dcp", "shards to whole"])
def test_a_folder_with_other_files_has_the_old_or_the_new(change, export, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    check_every_moment(export, tmp_path / "out", *CHANGES[change], is_killed)
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


def test_unused_files_do_not_pile_up_in_a_bucket(export, bucket):
    export(1, bucket, SHARDS)
    for _ in range(4):
        assert is_cut_off(lambda: export(2, bucket, SHARDS), 3)
        assert len(locate(bucket).entries()) <= 5
    assert value_in(bucket) == 1


@pytest.mark.filterwarnings("ignore:.*single process")
def test_dcp_itself_reads_a_data_file_of_another_name(export, tmp_path):
    export(1, tmp_path / "out", DCP)
    (tmp_path / "out/notes.txt").touch()
    export(2, tmp_path / "out", DCP)
    assert sorted(os.listdir(tmp_path / "out")) == [".metadata", "__0_1.distcp", "notes.txt"]
    state = {"model": {"a": torch.zeros(50)}}
    dcp.load(state, checkpoint_id=tmp_path / "out")
    assert torch.equal(state["model"]["a"], torch.full((50,), 2.0))


@pytest.mark.parametrize("to", ["torch", "dcp", "accelerate"])
def test_staging_folders_do_not_pile_up(to, export, tmp_path):
    out = tmp_path / "exports/out"
    export(1, out, {"to": to})
    for _ in range(3):
        assert is_killed(lambda: export(2, out, {"to": to}), 1, ["pwrite"])
        assert len(os.listdir(out.parent)) == 2
    export(3, out, {"to": to})
    assert os.listdir(out.parent) == ["out"]


def test_an_export_that_is_under_way_keeps_its_staging_folder(export, tmp_path, monkeypatch):
    out, write = tmp_path / "exports/out.pt", os.pwrite

    def overtaken(*args):
        monkeypatch.setattr(os, "pwrite", write)
        export(2, out, {"to": "torch"})
        return write(*args)

    monkeypatch.setattr(os, "pwrite", overtaken)
    export(1, out, {"to": "torch"})
    assert value_in(out) == 1


def test_another_hosts_staging_folder_goes_once_it_has_been_idle(export, tmp_path, monkeypatch):
    out = tmp_path / "exports/out"
    with monkeypatch.context() as patch:
        patch.setattr(processes, "identity", lambda: "7:7:0123-abcd")
        assert is_killed(lambda: export(1, out, DCP), 1, ["pwrite"])
    export(2, out, DCP)
    assert len(os.listdir(out.parent)) == 2
    for path in out.parent.rglob("*"):
        os.utime(path, (time.time() - 3600,) * 2)
    export(3, out, DCP)
    assert os.listdir(out.parent) == ["out"]


@pytest.mark.parametrize("to", ["dcp", "accelerate", "safetensors"])
def test_desktop_litter_neither_blocks_an_export_nor_is_deleted(to, export, tmp_path):
    out = tmp_path / "out"
    (out / ".ipynb_checkpoints").mkdir(parents=True)
    (out / ".DS_Store").write_text("icons")
    export(1, out, {"to": to}, overwrite=False)
    export(2, out, {"to": to})
    assert value_in(out) == 2
    assert {".DS_Store", ".ipynb_checkpoints"} < set(os.listdir(out))
