"""An export appears whole or not at all, and replaces nothing unasked."""

import errno
import itertools
import multiprocessing
import os
import signal

import pytest
import torch
from support.converting import FORMATS, NAMES, convert
from support.folders import flip_bit
from support.foreign import assert_same

import relight


def export(source, destination, to, **options):
    return convert(source, destination, to, step=1, epoch=1, **NAMES.get(to, {}), **options)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damage(path):
    flip_bit(path, path.stat().st_size // 2)


def check_replacing(destination, to, ours, weights):
    export(ours, destination, to)
    first = relight.open(destination).read("model")
    with pytest.raises(relight.RunConflictError, match="overwrite=True"):
        export(weights, destination, to)
    intact = weights.read_bytes()
    damage(weights)
    with pytest.raises(relight.CorruptCheckpointError):
        export(weights, destination, to, overwrite=True)
    assert_same(relight.open(destination).read("model"), first)

    weights.write_bytes(intact)
    export(weights, destination, to, overwrite=True)
    assert_same(relight.open(destination).read("model"), torch.load(weights))
    assert "optimizer" not in relight.open(destination).components


@pytest.mark.parametrize("to", FORMATS)
def test_only_a_whole_export_replaces_another_and_only_if_asked(to, ours, weights, tmp_path):
    check_replacing(tmp_path / "new/out", to, ours, weights)
    assert os.listdir(tmp_path / "new") == ["out"]


@pytest.mark.parametrize("to", ["torch", "dcp", "accelerate"])
def test_the_same_holds_in_a_bucket(to, ours, weights, bucket):
    check_replacing(f"{bucket}/out", to, ours, weights)


def export_until(count, *args):
    """Kills this process at its `count`th fsync."""
    calls, sync = itertools.count(1), os.fsync
    os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == count else sync(fd)
    export(*args, overwrite=True)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("to", ["torch", "accelerate"])
def test_a_kill_leaves_the_old_or_the_new(to, ours, weights, tmp_path):
    def parts():
        found = relight.open(tmp_path / "out")
        return "optimizer" in found.components, list(found.read("model"))

    export(weights, tmp_path / "out", to)
    new = parts()
    export(ours, tmp_path / "out", to, overwrite=True)
    seen = [parts()]
    for count in itertools.count(1):
        child = multiprocessing.get_context("fork").Process(
            target=export_until, args=(count, weights, tmp_path / "out", to)
        )
        child.start()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            break
        seen.append(parts())
    assert child.exitcode == 0
    assert [state for state, _ in itertools.groupby(seen)] == [seen[0], new]


@pytest.mark.parametrize("to", FORMATS)
def test_a_full_disk_leaves_nothing(to, ours, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(relight.StorageError, match="space"):
        export(ours, tmp_path / "out", to)
    assert os.listdir(tmp_path) == ["ours"]


@pytest.mark.parametrize("to", ["torch", "dcp"])
def test_what_arrives_meanwhile_is_left_alone(to, weights, tmp_path, monkeypatch):
    theirs, write = tmp_path / ("out" if to == "torch" else "out/theirs"), os.pwrite

    def racing(*args):
        theirs.parent.mkdir(exist_ok=True)
        theirs.write_text("theirs")
        return write(*args)

    monkeypatch.setattr(os, "pwrite", racing)
    with pytest.raises(relight.RunConflictError, match="meanwhile"):
        convert(weights, tmp_path / "out", to)
    assert files_in(tmp_path).keys() == {weights, theirs}
    assert theirs.read_text() == "theirs"


def test_a_file_system_without_hard_links_works(weights, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    convert(weights, tmp_path / "out.pt", "torch")
    assert_same(torch.load(tmp_path / "out.pt"), torch.load(weights))


def test_old_shards_go_and_other_files_stay(weights, tmp_path):
    convert(weights, tmp_path / "out", "safetensors", shard_size=100)
    (tmp_path / "out/tokenizer.json").write_text("{}")
    convert(weights, tmp_path / "out", "safetensors", overwrite=True)
    assert sorted(os.listdir(tmp_path / "out")) == ["model.safetensors", "tokenizer.json"]


def test_the_source_is_never_the_destination(ours, weights, tmp_path):
    (tmp_path / "link").symlink_to(weights)
    convert(weights, f"{tmp_path}/hub/", "safetensors")
    before, inside = files_in(tmp_path), tmp_path / "hub/model.safetensors"
    for source, destination, to in [
        (weights, tmp_path / "link", "torch"),
        (ours, f"{ours}/", "relight"),
        (inside.parent, inside, "safetensors"),
        (inside, inside.parent, "safetensors"),
    ]:
        with pytest.raises(ValueError, match="source"):
            convert(source, destination, to, overwrite=True)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("to", ["torch", "dcp", "safetensors"])
def test_a_run_or_another_format_is_not_overwritten(to, live, ours, weights, tmp_path):
    with relight.Checkpointer(tmp_path / "run", live) as checkpointer:
        checkpointer.save(1)
    before = files_in(tmp_path)
    for destination in (ours, tmp_path / "run"):
        with pytest.raises(relight.RunConflictError):
            convert(weights, destination, to, overwrite=True)
    assert files_in(tmp_path) == before
