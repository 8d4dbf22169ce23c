import errno
import fcntl
import json
import mmap
import os
import shutil

import msgspec
import pytest
import torch
from support.folders import data_file, flip_bit, listing, step_folder, steps, wait_for_threads
from support.training import assert_same, assert_same_state, new_state, trained_state

import relight
from relight import Checkpointer
from relight._native import schema


@pytest.fixture
def saved(tmp_path):
    relight.save(trained_state(), tmp_path / "c", step=2, epoch=1, metrics={"loss": 0.5})
    return tmp_path / "c"


def test_a_copied_folder_opens_by_any_spelling(saved, tmp_path, monkeypatch):
    shutil.move(saved, tmp_path / "moved é")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in ("moved é", "~/moved é/", tmp_path / "moved é" / "checkpoint.json", relight.open("moved é")):
        checkpoint = relight.open(path)
        assert (checkpoint.format, checkpoint.step, checkpoint.epoch, checkpoint.metrics) == (
            "relight",
            2,
            1,
            {"loss": 0.5},
        )
        assert_same(checkpoint.read("model"), trained_state()["model"].state_dict())


@pytest.mark.parametrize("call", [relight.open, relight.load, lambda path: relight.restore({}, path)])
def test_a_missing_path_is_named(tmp_path, call):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(relight.CheckpointNotFoundError, match=path.name) as caught:
            call(path)
        assert isinstance(caught.value, FileNotFoundError)


def test_every_bit_of_a_root_is_checked(saved):
    data = (saved / "checkpoint.json").read_bytes()
    for position in range(len(data)):
        for bit in range(8):
            flipped = bytearray(data)
            flipped[position] ^= 1 << bit
            with pytest.raises(relight.CorruptCheckpointError):
                schema.decode_root(bytes(flipped), "root")


@pytest.mark.parametrize("pattern", ["model-*", "optimizer-*", "index-*"])
@pytest.mark.parametrize(
    "harm",
    [
        lambda path: flip_bit(path, 20),
        flip_bit,
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: os.truncate(path, path.stat().st_size + 1),
        os.unlink,
    ],
    ids=["header", "data", "cut", "grown", "missing"],
)
def test_damage_is_found_and_the_file_is_named(saved, pattern, harm):
    harm(path := next(saved.glob(pattern)))
    for call in (relight.load, lambda p: relight.restore(new_state(), p), lambda p: relight.open(p).verify()):
        with pytest.raises(relight.CorruptCheckpointError, match=path.name):
            call(saved)


def test_only_the_blocks_that_are_read_are_checked_and_verify_names_the_tensor(tmp_path):
    relight.save({"model": {"a": torch.ones(1 << 20), "b": torch.ones(3 << 20)}}, tmp_path / "c")
    flip_bit(data_file(tmp_path / "c"))
    state = {"a": torch.zeros(1 << 20)}
    relight.restore(state, tmp_path / "c", rename={"a": "model/a"})
    assert state["a"].all()
    with pytest.raises(relight.CorruptCheckpointError, match=r"It holds model/b\.$"):
        relight.open(tmp_path / "c").verify()


def test_a_newer_format_or_an_unknown_feature_is_refused(saved):
    root = schema.decode_root((saved / "checkpoint.json").read_bytes(), "root")
    (saved / "checkpoint.json").write_bytes(schema.encode_root(msgspec.structs.replace(root, features=("holograms",))))
    with pytest.raises(relight.UnsupportedFormatError, match=r"holograms.*Upgrade"):
        relight.open(saved)
    (saved / "checkpoint.json").write_text(json.dumps({"format": "relight", "version": 2, "anything": "else"}))
    for call in (relight.open, lambda path: relight.save({}, path)):
        with pytest.raises(relight.UnsupportedFormatError, match=r"version 2.*Upgrade"):
            call(saved)


def test_save_replaces_a_checkpoint_and_keeps_the_users_files(saved):
    (saved / "notes.txt").write_text("mine")
    relight.save({"x": 1}, saved)
    assert relight.load(saved) == {"x": 1}
    assert sorted(name[:5] for name in os.listdir(saved)) == ["check", "index", "notes"]


@pytest.mark.parametrize("name", ["c", "c/model.pt", "c/checkpoint.json", "c/folder/file"])
def test_save_refuses_to_overwrite_anything_else(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(relight.RunConflictError, match="nothing was written"):
        relight.save({"x": 1}, tmp_path / "c")
    assert listing(tmp_path) == {name: b"{}"}


def test_a_users_own_files_in_a_run_are_never_deleted(tmp_path):
    mine = [
        "log.txt",
        "step-00000001/samples.png",
        "step-00000009/model.safetensors",
        "step-best/x",
        "logs/index-1.json",
    ]
    for name in mine:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    with Checkpointer(tmp_path, trained_state(), keep=1) as checkpointer:
        checkpointer.resume()
        for step in (1, 2, 3):
            checkpointer.save(step)
    assert steps(tmp_path) == [3]
    assert sorted(name for name in listing(tmp_path) if not name.startswith("step-00000003")) == sorted(mine)


def test_what_a_killed_save_left_is_no_checkpoint_and_goes_with_the_next(tmp_path):
    with Checkpointer(tmp_path, trained_state()) as checkpointer:
        for step in (10, 20, 30):
            checkpointer.save(step)
    for step in (20, 30):
        (step_folder(tmp_path, step) / "checkpoint.json").unlink()
    shutil.copy(data_file(step_folder(tmp_path, 20)), step_folder(tmp_path, 10))
    with pytest.raises(relight.CheckpointNotFoundError, match="cut short"):
        relight.open(step_folder(tmp_path, 20))
    with Checkpointer(tmp_path, new_state()) as checkpointer:
        assert checkpointer.resume().step == 10
        checkpointer.save(20)
    assert {path.name: len(os.listdir(path)) for path in tmp_path.iterdir()} == {"step-00000010": 4, "step-00000020": 4}


def test_a_checkpoint_pruned_under_a_reader_is_not_called_corrupt(tmp_path):
    with Checkpointer(tmp_path, trained_state(), keep=1, background=False) as checkpointer:
        for following in (2, 2):
            checkpointer.save(following - 1 if not steps(tmp_path) else following)
            opened = relight.open(tmp_path)
            checkpointer.save(following)
            with pytest.raises(relight.CheckpointNotFoundError, match="pruned or replaced"):
                opened.read("model")


def fill_the_disk(patch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(os, "pwrite", full)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("background", [True, False])
def test_full_disk_keeps_previous_checkpoint(tmp_path, monkeypatch, background, step):
    with Checkpointer(tmp_path, trained_state(), keep=1, background=background) as checkpointer:
        checkpointer.save(1)
        checkpointer.wait()
        before = listing(tmp_path)
        with monkeypatch.context() as patch, pytest.raises(relight.StorageError, match=r"No space left.*Free some"):
            fill_the_disk(patch)
            checkpointer.save(step)
            checkpointer.wait()
        assert listing(tmp_path) == before and not step_folder(tmp_path, 2).exists()
        checkpointer.save(3)
    assert steps(tmp_path) == [3]


@pytest.mark.parametrize(
    "call", [lambda c: c.save(2), lambda c: c.maybe_save(1), lambda c: c.best("loss"), lambda c: 0]
)
def test_a_background_error_surfaces_at_the_next_call_or_on_leaving(tmp_path, monkeypatch, call):
    with pytest.raises(relight.StorageError), Checkpointer(tmp_path, {"x": torch.ones(1)}) as checkpointer:
        checkpointer.resume()
        fill_the_disk(monkeypatch)
        checkpointer.save(1)
        wait_for_threads()
        monkeypatch.undo()
        call(checkpointer)
    assert steps(tmp_path) == []


def test_a_system_without_direct_io_huge_pages_or_flock_works(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for module, name in ((os, "O_DIRECT"), (os, "posix_fallocate"), (mmap, "MADV_HUGEPAGE")):
        monkeypatch.delattr(module, name, raising=False)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "link", unsupported)
    stored, live = trained_state(width=200_000), new_state(1, width=200_000)
    with Checkpointer(tmp_path, stored, incremental=True) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
        with pytest.raises(relight.RunConflictError):
            Checkpointer(tmp_path, live).resume()
    with Checkpointer(tmp_path, live) as checkpointer:
        assert checkpointer.resume().step == 2
    assert_same_state(live, stored)


@pytest.mark.parametrize("compress", [False, True])
def test_tensors_that_span_blocks_come_back_whatever_their_strides(tmp_path, compress):
    big = torch.randn(1500, 1100)
    stored = {
        "plain": big,
        "transposed": big.t(),
        "stepped": big[:, ::3].double(),
        "odd": torch.ones(7, dtype=torch.int8),
    }
    relight.save({"x": stored}, tmp_path / "c", compress=compress)
    live = {name: torch.empty(value.shape[::-1], dtype=value.dtype).t() for name, value in stored.items()}
    relight.restore({"x": live}, tmp_path / "c")
    assert_same(live, stored)
    assert_same(relight.load(tmp_path / "c")["x"], stored)


def test_restored_tensors_own_their_memory(saved):
    live = new_state()
    relight.restore(live, saved)
    for path in saved.glob("*.safetensors"):
        path.write_bytes(bytes(path.stat().st_size))
    assert_same_state(live, trained_state())
    for state in live["optimizer"].state.values():
        assert state["exp_avg"].untyped_storage().nbytes() == state["exp_avg"].nbytes
