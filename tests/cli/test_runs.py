"""`ls`, `verify` and `prune`."""

import math
import os
import shutil

import pytest
import safetensors.torch
import torch
from support.commands import relight_json, relight_says
from support.folders import flip_bit, step_folder, steps

import relight
from relight._native import deleter


def data_file(run, number):
    return next(step_folder(run, number).glob("weights-*"))


def everything(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (folder, *folder.rglob("*"))}


def test_ls_gives_steps_paths_sizes_and_metrics_in_commit_order(make_run):
    run = make_run({10: 0.5, 9: math.nan})
    listed = relight_json("ls", run)
    assert [(item["step"], item["path"], item["metrics"], item["newest"]) for item in listed] == [
        (10, str(step_folder(run, 10)), {"loss": 0.5}, False),
        (9, str(step_folder(run, 9)), {"loss": "nan"}, True),
    ]
    assert listed[0]["size"] == sum(
        f.stat().st_size for f in step_folder(run, 10).iterdir() if f.name != "checkpoint.json"
    )
    assert "loss=0.5" in relight_says("ls", run)


def test_ls_marks_what_a_resume_would_pass_over(make_run):
    run = make_run(dict.fromkeys(range(1, 6), 1.0))
    with relight.Checkpointer(run, {"weights": {}, "count": 0}) as checkpointer:
        checkpointer.resume(step=4)
        checkpointer.save(6)
        checkpointer.save(7, only=["count"])
    flip_bit(step_folder(run, 1) / "checkpoint.json", 50)
    data_file(run, 2).unlink()
    os.truncate(data_file(run, 3), 10)
    marks = [
        (item["step"], *(mark for mark in ("corrupt", "set_aside", "newest", "partial") if item[mark]))
        for item in relight_json("ls", run, code=1)
    ]
    assert marks == [
        (1, "corrupt"),
        (2, "corrupt"),
        (3, "corrupt"),
        (4,),
        (5, "set_aside"),
        (6, "newest"),
        (7, "partial"),
    ]
    assert all(mark in relight_says("ls", run, code=1) for mark in ("corrupt", "set aside", "newest", "partial"))


@pytest.mark.parametrize("options", [{"compress": True}, {"incremental": True}])
def test_ls_takes_linked_and_compressed_files_as_whole(tmp_path, options):
    with relight.Checkpointer(tmp_path, {"weights": torch.zeros(1 << 19)}, **options) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
    assert [item["corrupt"] for item in relight_json("ls", tmp_path)] == [False, False]


def test_ls_takes_one_checkpoint_or_a_folder_of_any_format(tmp_path):
    assert relight_json("ls", tmp_path) == []
    for number in (10, 9):
        torch.save({"model": {"w": torch.ones(1)}, "step": number}, tmp_path / f"at-{number}.pt")
    assert [item["step"] for item in relight_json("ls", tmp_path)] == [9, 10]
    relight.save({"w": torch.ones(1)}, tmp_path / "final", step=11)
    assert [item["format"] for item in relight_json("ls", tmp_path)] == ["torch", "torch", "relight"]
    assert "at-9.pt" in relight_says("ls", tmp_path / "at-9.pt")
    assert [item["step"] for item in relight_json("ls", tmp_path / "final")] == [11]


def test_verify_names_each_damaged_file_and_tensor_of_a_run(make_run):
    run = make_run({1: 1.0, 2: 1.0, 3: 1.0, 4: 1.0})
    assert "None of 4" in relight_says("verify", run)
    flip_bit(data_file(run, 1))
    flip_bit(step_folder(run, 3) / "checkpoint.json", 50)
    missing = data_file(run, 4)
    missing.unlink()
    report = relight_json("verify", run, code=1)["checkpoints"]
    assert [item["ok"] for item in report] == [False, True, False, False]
    assert report[0]["damage"][0]["file"] == str(data_file(run, 1))
    text = relight_says("verify", run, code=1)
    assert all(word in text for word in (data_file(run, 1).name, missing.name, "weights/b", "checkpoint.json"))
    relight_says("verify", step_folder(run, 2))


def test_verify_checks_other_formats_as_far_as_they_allow(tmp_path):
    weights = {"w": torch.full((1000,), 7.0)}
    torch.save(weights, tmp_path / "a.pt")
    safetensors.torch.save_file(weights, tmp_path / "b.safetensors")
    assert "no checksums" not in relight_says("verify", tmp_path / "a.pt")
    assert "no checksums" in relight_says("verify", tmp_path / "b.safetensors")
    flip_bit(tmp_path / "a.pt", (tmp_path / "a.pt").read_bytes().index(weights["w"].numpy().tobytes()))
    os.truncate(tmp_path / "b.safetensors", 1000)
    assert relight_json("verify", tmp_path / "a.pt", code=1)["checkpoints"][0]["damage"][0]["tensors"]
    relight_says("verify", tmp_path / "b.safetensors", code=1)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (("--keep", 2), [5, 6]),
        (("--keep", 1, "--best", "loss"), [2, 6]),
        (("--best", "loss:max:2"), [1, 5, 6]),
        (("--every", 3), [3, 6]),
    ],
)
def test_prune_keeps_what_any_policy_wants(make_run, options, kept):
    run = make_run({1: 9.0, 2: 0.1, 3: 3.0, 4: 4.0, 5: 8.0, 6: 1.0})
    relight_says("prune", run, *options)
    assert steps(run) == kept


def test_prune_clears_debris_and_a_dry_run_changes_nothing(make_run):
    run = make_run({1: 1.0, 2: 1.0, 3: 1.0})
    (step_folder(run, 3) / "checkpoint.json").unlink()
    shutil.copy(data_file(run, 3), step_folder(run, 2))
    for place in (run, step_folder(run, 1)):
        (place / "notes.txt").write_text("mine")
    before = everything(run)
    planned = relight_json("prune", run, "--keep", 1, "--dry-run")
    assert everything(run) == before
    assert relight_json("prune", run, "--keep", 1) == planned | {"dry_run": False}
    assert planned["removed"] == [str(step_folder(run, 1))] and planned["debris"]
    assert not any(map(os.path.exists, planned["debris"])) and not step_folder(run, 3).exists()
    assert len(list(run.rglob("notes.txt"))) == 2
    relight.open(run).verify()


def test_prune_never_keeps_a_corrupt_checkpoint_in_place_of_a_whole_one(make_run):
    run = make_run({1: 1.0, 2: 1.0, 3: 1.0})
    data_file(run, 3).unlink()
    relight_says("prune", run, "--keep", 1)
    assert steps(run) == [2, 3]


def test_prune_does_not_claim_a_checkpoint_that_a_follower_took_at_the_last_moment(make_run, monkeypatch):
    run = make_run({1: 1.0, 2: 1.0})
    follower = relight.follow(run)
    carry_out = deleter.carry_out

    def follow_first(*arguments):
        next(follower)
        return carry_out(*arguments)

    monkeypatch.setattr(deleter, "carry_out", follow_first)
    outcome = relight_json("prune", run, "--keep", 1)
    follower.close()
    assert (outcome["removed"], len(outcome["kept"]), outcome["size"], steps(run)) == ([], 2, 0, [1, 2])


def test_prune_refuses_a_run_that_is_being_written(make_run):
    run = make_run({1: 1.0, 2: 1.0})
    with relight.Checkpointer(run, {"weights": {}, "count": 0}) as checkpointer:
        checkpointer.resume()
        assert "being written" in relight_says("prune", run, "--keep", 1, code=2)
    assert steps(run) == [1, 2]


def test_prune_refuses_what_looks_like_a_slip(make_run):
    run = make_run({1: 1.0, 2: 1.0})
    for words in ((run,), (run, "--keep", 0), (run, "--best", "los"), (step_folder(run, 1), "--keep", 1)):
        relight_says("prune", *words, code=2)
    assert steps(run) == [1, 2]


def test_the_commands_work_in_a_bucket(make_run, bucket):
    make_run({1: 1.0, 2: 2.0}, bucket)
    assert [(item["step"], item["corrupt"]) for item in relight_json("ls", bucket)] == [(1, False), (2, False)]
    assert "weights" in relight_says("inspect", bucket, "--stats")
    relight_says("verify", bucket)
    relight_says("diff", bucket, f"{bucket}/step-00000001")
    relight_says("prune", bucket, "--keep", 1)
    assert steps(bucket) == [2]
