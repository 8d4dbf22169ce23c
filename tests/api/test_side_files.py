"""`files=` and `Checkpoint.files`."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from support.commands import relight_json, relight_says
from support.folders import data_file, flip_bit, listing, steps

import relight
from relight._api import side_files

FILES = {"code/train.py": b"print(1)\n", "empty": b"", "tokenizer.json": bytes(range(256))}


def state():
    return {"model": {"weight": torch.arange(3.0)}}


def write(folder, files=FILES):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def published(folder, files=FILES):
    safetensors.torch.save_file(state()["model"], write(folder, files) / "model.safetensors")
    return folder


def convert(*paths, **options):
    with pytest.warns(relight.CheckpointWarning):
        return " ".join(relight.convert(*paths, **options).notes)


@pytest.mark.parametrize("compress", [False, True])
def test_a_folder_bytes_and_paths_all_come_back(tmp_path, compress):
    folder = write(tmp_path / "assets")
    mixed = {"code": folder / "code", "empty": bytearray(), "tokenizer.json": str(folder / "tokenizer.json")}
    for files in (folder, FILES, mixed):
        relight.save(state(), tmp_path / "saved", files=files, compress=compress)
        checkpoint = relight.open(tmp_path / "saved")
        assert checkpoint.files == FILES
        assert checkpoint.components == list(relight.load(checkpoint)) == ["model"]


def test_inspect_lists_them(tmp_path):
    relight.save(state(), tmp_path, files=FILES)
    assert relight_json("inspect", tmp_path)["files"] == {name: len(content) for name, content in FILES.items()}
    assert "code/train.py" in relight_says("inspect", tmp_path)


def test_the_root_shows_nothing_new_to_the_last_release(tmp_path):
    relight.save(state(), tmp_path, files=FILES)
    root = json.loads((tmp_path / "checkpoint.json").read_text())
    assert (root["features"], list(root["components"])) == ([], ["model", "__generators__"])


def test_damage_to_a_side_file_is_found_and_spares_the_state(tmp_path):
    relight.save(state(), tmp_path, files=FILES)
    flip_bit(data_file(tmp_path, "__files__"))
    checkpoint = relight.open(tmp_path)
    assert "tokenizer.json" in checkpoint.files
    with pytest.raises(relight.CorruptCheckpointError):
        checkpoint.files["tokenizer.json"]
    with pytest.raises(relight.CorruptCheckpointError, match=r"tokenizer\.json"):
        checkpoint.verify()
    relight.restore(state(), tmp_path)


def test_a_run_takes_the_files_as_they_are_at_each_save_and_mirrors_and_prunes_them(tmp_path):
    folder = write(tmp_path / "project")
    run, mirror = folder / "run", tmp_path / "mirror"
    with relight.Checkpointer(run, state(), files=folder, keep=2, mirror=mirror) as checkpointer:
        for step in (1, 2, 3):
            (folder / "empty").write_text(str(step))
            checkpointer.save(step)
    assert steps(run) == [2, 3]
    assert len(list(run.rglob("__files__*"))) == 2
    assert relight.open(run / "step-00000002").files == FILES | {"empty": b"2"}
    shutil.rmtree(run)
    assert relight.open(mirror).files == FILES | {"empty": b"3"}
    with relight.Checkpointer(run, state(), mirror=mirror) as checkpointer:
        assert checkpointer.resume().exact


def test_a_run_with_snapshots_in_memory_has_them_too(tmp_path):
    memory = relight.Memory(tmp_path / "memory")
    with relight.Checkpointer(tmp_path / "run", state(), files=FILES, every=2, memory=memory) as checkpointer:
        checkpointer.resume()
        for step in (1, 2, 3):
            checkpointer.maybe_save(step)
    assert relight.open(tmp_path / "run").files == FILES


def test_an_unchanged_file_is_read_once(tmp_path, monkeypatch):
    reads = []
    read = side_files._read
    monkeypatch.setattr(side_files, "_LONGEST_TICK", -1)
    monkeypatch.setattr(side_files, "_read", lambda file: reads.append(file) or read(file))
    with relight.Checkpointer(tmp_path / "run", state(), files=write(tmp_path / "assets")) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
    assert len(reads) == len(FILES)


def test_a_run_goes_on_saving_when_its_files_have_gone(tmp_path):
    with relight.Checkpointer(tmp_path / "run", state(), files=write(tmp_path / "assets")) as checkpointer:
        shutil.rmtree(tmp_path / "assets")
        with pytest.warns(relight.CheckpointWarning, match="last side files"):
            checkpointer.save(1)
    assert relight.open(tmp_path / "run").files == FILES


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "a//b", "", ".", "a\\b", "C:x", "a\0", "a/", "x" * 256, 3])
def test_a_name_that_could_lead_outside_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="relative name"):
        relight.save(state(), tmp_path / "saved", files={name: b""})
    assert os.listdir(tmp_path) == []


def test_bad_files_are_refused_before_anything_is_written(tmp_path):
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(1 << 36)
    (write(tmp_path / "linked") / "secret").symlink_to(tmp_path / "huge")
    refusals = [
        ({"huge": tmp_path / "huge"}, ValueError, "256 MiB"),
        ({"a": b"", "a/b": b""}, ValueError, "both a file and"),
        ({"notes": "some text"}, FileNotFoundError, "encode"),
        ({"a": 3}, TypeError, "bytes or a path"),
        (["a"], TypeError, "a folder, or a dict"),
        (tmp_path / "absent", FileNotFoundError, "no local folder"),
        (tmp_path / "linked", ValueError, "leads outside"),
    ]
    for files, error, words in refusals:
        with pytest.raises(error, match=words):
            relight.save(state(), tmp_path / "saved", files=files)
        with pytest.raises(error, match=words):
            relight.Checkpointer(tmp_path / "saved", state(), files=files)
        assert not (tmp_path / "saved").exists()


def test_a_forged_name_is_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(side_files, "_check_names", lambda files: None)
    relight.save(state(), tmp_path / "forged", files={"../escaped": b"x"})
    with pytest.raises(relight.CorruptCheckpointError, match="escaped"):
        relight.convert(tmp_path / "forged", f"{tmp_path}/out/", to="safetensors")
    assert os.listdir(tmp_path) == ["forged"]


def test_ranks_store_the_files_once_on_each_node(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        relight.save(state(), tmp_path / "shared", files=FILES if rank == 0 else tmp_path / "absent")
        with relight.Checkpointer(tmp_path / f"node{rank // 2}", state(), files=FILES, each_node=True) as checkpointer:
            checkpointer.save(1)
        assert relight.restore(state(), tmp_path / "shared", rng=True).exact
        with relight.Checkpointer(
            tmp_path / f"peer{rank}", state(), files=FILES, each_node=True, copies=2
        ) as checkpointer:
            checkpointer.save(1)

    ranks.run(3, job)
    assert all(relight.open(tmp_path / f"peer{rank}").files == FILES for rank in range(3))
    for name in ("shared", "node0", "node1"):
        assert relight.open(tmp_path / name).files == FILES
        assert len(list((tmp_path / name).rglob("__files__*"))) == 1


@pytest.mark.filterwarnings("ignore::relight.CheckpointWarning")
@pytest.mark.parametrize("to", ["relight", "safetensors", "dcp", "accelerate"])
def test_every_folder_format_carries_them_both_ways(tmp_path, to):
    relight.convert(published(tmp_path / "theirs"), f"{tmp_path}/middle/", to=to)
    assert relight.open(tmp_path / "middle").files == FILES
    relight.convert(tmp_path / "middle", f"{tmp_path}/back/", to="safetensors")
    assert listing(tmp_path / "back").keys() == {*FILES, "model.safetensors"}
    assert FILES.items() <= listing(tmp_path / "back").items()


@pytest.mark.filterwarnings("ignore::relight.CheckpointWarning")
def test_they_go_through_a_bucket(tmp_path, bucket):
    relight.convert(published(tmp_path / "theirs"), f"{bucket}/out/", to="safetensors")
    relight.convert(tmp_path / "theirs", f"{bucket}/out/", to="safetensors", overwrite=True)
    relight.convert(f"{bucket}/out", f"{bucket}/ours")
    assert relight.open(f"{bucket}/ours").files == FILES


def test_an_average_has_the_last_ones_files(tmp_path):
    relight.save(state(), tmp_path / "a")
    relight.save(state(), tmp_path / "b", files=FILES)
    relight.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean")
    assert relight.open(tmp_path / "mean").files == FILES


def test_a_single_file_names_what_it_leaves(tmp_path):
    assert "tokenizer.json" in convert(published(tmp_path / "theirs"), tmp_path / "out.pt", to="torch")


def test_what_a_folder_cannot_pass_on_is_named(tmp_path):
    others = {"pytorch_model.bin": b"stale", "onnx/model.onnx": b"stale", "checkpoint-5/optimizer.pt": b""}
    folder = published(tmp_path / "theirs", FILES | others)
    write(tmp_path, {"private/key": b"secret"})
    (folder / "vocab.txt").symlink_to(tmp_path / "private/key")
    (folder / "outside").symlink_to(tmp_path / "private")
    (folder / "code/circle").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    with open(folder / "huge", "wb") as huge:
        huge.truncate(1 << 36)
    notes = convert(folder, tmp_path / "ours")
    assert relight.open(tmp_path / "ours").files == FILES
    for name in ("pytorch_model.bin", "model.onnx", "checkpoint-5", "vocab.txt", "outside", "circle", "pipe", "huge"):
        assert name in notes


def test_the_links_of_the_hugging_face_cache_are_followed(tmp_path):
    snapshot = published(tmp_path / "snapshots/abc", {"README.md": b""})
    write(tmp_path, {"blobs/123": b"words"})
    (snapshot / "vocab.txt").symlink_to("../../blobs/123")
    assert relight.open(snapshot).files["vocab.txt"] == b"words"


def test_a_side_file_never_takes_the_place_of_the_checkpoint(tmp_path):
    clashing = ["Model.safetensors", "checkpoint.json", "model.safetensors.index.json/x", "optimizer.pt", ".metadata"]
    relight.save(state(), tmp_path / "ours", files=dict.fromkeys(clashing, b"x"))
    notes = convert(tmp_path / "ours", f"{tmp_path}/out/", to="safetensors")
    assert all(name in notes for name in clashing)
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


def test_an_export_replaces_the_users_files_only_if_asked_and_never_through_a_link(tmp_path):
    relight.save(state(), tmp_path / "ours", files=FILES)
    out = write(tmp_path / "out", {"tokenizer.json": b"mine"})
    (tmp_path / "elsewhere").mkdir()
    (out / "code").symlink_to(tmp_path / "elsewhere")
    assert "code/train.py, tokenizer.json" in convert(tmp_path / "ours", out, to="safetensors")
    assert (out / "tokenizer.json").read_bytes() == b"mine"
    convert(tmp_path / "ours", out, to="safetensors", overwrite=True)
    assert (out / "tokenizer.json").read_bytes() == FILES["tokenizer.json"]
    assert os.listdir(tmp_path / "elsewhere") == []
