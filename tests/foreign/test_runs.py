"""Other tools' run folders, and the files that Trainer and Megatron put beside the weights."""

import json
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from support.commands import relight_json, relight_says
from support.foreign import assert_same, save_dcp

import relight


def weights_at(step):
    return {"w": torch.full((2,), float(step))}


def dcp_run(run, name="step-{}", steps=(2, 9, 10)):
    for step in steps:
        save_dcp({"model": weights_at(step), "step": step}, run / name.format(step))
    return run


def trainer_checkpoint(run, step, ranks=1):
    """Writes the files in Trainer's order, and returns their paths in that order."""
    folder = run / f"checkpoint-{step}"
    folder.mkdir(parents=True)
    safetensors.torch.save_file(weights_at(step), folder / "model.safetensors")
    generators = ["rng_state.pth"] if ranks == 1 else [f"rng_state_{rank}.pth" for rank in range(ranks)]
    names = ["training_args.bin", "optimizer.pt", "scheduler.pt"]
    for name in names:
        torch.save({}, folder / name)
    for rank, name in enumerate(generators):
        torch.manual_seed(rank)
        states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        torch.save(states, folder / name)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return [folder / name for name in ("model.safetensors", *names, *generators, "trainer_state.json")]


@pytest.mark.parametrize("name", ["step-{}", "iter_{:07d}", "checkpoint-{}", "checkpoint_{}", "global_step{}"])
def test_a_run_opens_as_its_newest_checkpoint(tmp_path, name):
    checkpoint = relight.open(dcp_run(tmp_path, name))
    assert (checkpoint.path, checkpoint.step) == (str(tmp_path / name.format(10)), 10)
    assert_same(checkpoint.read("model"), weights_at(10))


@pytest.mark.parametrize(
    ("pointer", "text"), [("latest", "iter_0000009"), ("latest_checkpointed_iteration.txt", "9\n")]
)
def test_the_tools_own_pointer_decides(tmp_path, pointer, text):
    (dcp_run(tmp_path, "iter_{:07d}") / pointer).write_text(text)
    assert relight.open(tmp_path).step == 9


def test_a_pointer_never_leads_out_of_the_run(tmp_path):
    dcp_run(tmp_path, steps=[50])
    (dcp_run(tmp_path / "run") / "latest").write_text("../step-50")
    with pytest.warns(relight.CheckpointWarning, match="missing"):
        assert relight.open(tmp_path / "run").step == 10


def test_unfinished_checkpoints_are_passed_over_with_a_warning(tmp_path):
    (dcp_run(tmp_path) / "step-10" / ".metadata").unlink()
    (tmp_path / "step-11").mkdir()
    with pytest.warns(relight.CheckpointWarning, match="step-1[01]") as caught:
        assert relight.open(tmp_path).step == 9
    assert len(caught) == 2


def test_a_run_without_a_whole_checkpoint_is_an_error(tmp_path):
    (dcp_run(tmp_path, steps=[2]) / "step-2" / ".metadata").unlink()
    with pytest.raises(relight.CorruptCheckpointError, match="didn't finish"):
        relight.open(tmp_path)


def test_two_series_of_names_are_not_put_in_order(tmp_path):
    dcp_run(dcp_run(tmp_path), "epoch_{}")
    with pytest.raises(relight.UnsupportedFormatError, match="Give the path of the one"):
        relight.open(tmp_path)


@pytest.mark.parametrize("ours", [True, False])
def test_relabelling_a_runs_newest_weights_says_how_to_pick_a_step(tmp_path, ours):
    for step in (4, 10):
        save = relight.save if ours else save_dcp
        save({"model": weights_at(step), "step": step}, tmp_path / "run" / f"step-{step:08d}")
    with pytest.warns(relight.CheckpointWarning, match="newest weights.*step-00000010.*own path"):
        relight.convert(tmp_path / "run", tmp_path / "newest", step=4)
    assert_same(relight.load(tmp_path / "newest")["model"], weights_at(10))
    assert not relight.convert(tmp_path / "run" / "step-00000004", tmp_path / "named", step=5).notes


def test_each_rank_gets_its_generators_from_a_trainers_folder(tmp_path, ranks):
    trainer_checkpoint(tmp_path, 5, ranks=2)
    wanted = [(torch.rand(1, generator=torch.Generator().manual_seed(rank)).item()) for rank in range(2)]
    after = (random.random(), np.random.rand())

    def job():
        relight.restore({"model": weights_at(0)}, tmp_path, rng=True)
        return torch.rand(1).item(), random.random(), np.random.rand()

    assert ranks.run(2, job) == [(draw, *after) for draw in wanted]


def test_a_trainers_checkpoint_that_was_cut_short_anywhere_is_reported_and_passed_over(tmp_path):
    trainer_checkpoint(tmp_path, 5)
    files = trainer_checkpoint(tmp_path, 10)
    relight.open(tmp_path / "checkpoint-10").verify()
    for file in reversed(files[1:]):
        file.unlink()
        checkpoint = relight.open(file.parent)
        assert_same(checkpoint.read("model"), weights_at(10))
        with pytest.raises(relight.CorruptCheckpointError, match=r"cut short.*trainer_state\.json"):
            checkpoint.verify()
        with pytest.warns(relight.CheckpointWarning, match="checkpoint-10 was cut short"):
            assert relight.open(tmp_path).step == 5
    assert "damaged" in relight_says("verify", tmp_path / "checkpoint-10", code=1)


def fsdp_trainer_checkpoint(run, step, is_sharded):
    """Under FSDP, Trainer has Accelerate write the model and the optimizer, and writes the rest itself."""
    folder = trainer_checkpoint(run, step)[0].parent
    (folder / "optimizer.pt").unlink()
    torch.save({"last_epoch": step}, folder / "scheduler.pt")
    optimizer = {"state": {"w": weights_at(step)}, "param_groups": [{"params": ["w"]}]}
    if is_sharded:
        (folder / "model.safetensors").unlink()
        (folder / "training_args.bin").unlink()
        save_dcp({"model": weights_at(step)}, folder / "pytorch_model_fsdp_0")
        save_dcp({"optimizer": optimizer}, folder / "optimizer_0")
    else:
        torch.save(weights_at(step), folder / "pytorch_model_fsdp.bin")
        torch.save(optimizer, folder / "optimizer.bin")
    return folder


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_trainers_checkpoint_under_fsdp_has_its_step_scheduler_and_generators(tmp_path, is_sharded):
    fsdp_trainer_checkpoint(tmp_path, 5, is_sharded)
    wanted = torch.rand(1)
    checkpoint = relight.open(tmp_path)
    assert (checkpoint.step, checkpoint.components) == (5, ["model", "optimizer", "scheduler", "trainer_state"])
    assert checkpoint.read("scheduler") == {"last_epoch": 5}
    relight.restore({"model": weights_at(0)}, tmp_path, rng=True)
    assert torch.rand(1) == wanted


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_trainers_unfinished_checkpoint_under_fsdp_is_passed_over(tmp_path, is_sharded):
    fsdp_trainer_checkpoint(tmp_path, 5, is_sharded)
    (fsdp_trainer_checkpoint(tmp_path, 10, is_sharded) / "trainer_state.json").unlink()
    with pytest.warns(relight.CheckpointWarning, match="checkpoint-10 was cut short"):
        assert_same(relight.open(tmp_path).read("model"), weights_at(5))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_trainers_checkpoint_without_one_ranks_generators_is_reported(tmp_path, rank):
    trainer_checkpoint(tmp_path, 5, ranks=2)
    (tmp_path / "checkpoint-5" / f"rng_state_{rank}.pth").unlink()
    with pytest.raises(relight.CorruptCheckpointError, match=f"no rng_state_{rank}"):
        relight.open(tmp_path / "checkpoint-5").verify()


@pytest.mark.parametrize(("name", "others"), [("final", ["training_args.bin"]), ("checkpoint-5", [])])
def test_a_finished_model_is_not_taken_for_an_unfinished_checkpoint(tmp_path, name, others):
    (tmp_path / name).mkdir()
    safetensors.torch.save_file(weights_at(5), tmp_path / name / "model.safetensors")
    for other in others:
        torch.save({}, tmp_path / name / other)
    assert relight_json("verify", tmp_path / name)["ok"]


def test_megatrons_common_state_is_read(tmp_path):
    save_dcp({"output_layer.weight": torch.ones(2)}, tmp_path)
    common = {"iteration": 3, "args": {"lr": 1}, "opt_param_scheduler": {"num_steps": 24}, "model": {"kind": "gpt"}}
    torch.save(common, tmp_path / "common.pt")
    checkpoint = relight.open(tmp_path)
    assert (checkpoint.step, checkpoint.config) == (3, {"lr": 1})
    assert checkpoint.read("opt_param_scheduler") == {"num_steps": 24}
    assert checkpoint.read("model_common") == {"kind": "gpt"}
    assert_same(checkpoint.read("model"), {"output_layer.weight": torch.ones(2)})


def test_the_real_runs_of_megatron_and_torchtitan_have_their_steps(shared):
    assert relight.open(shared / "samples" / "megatron").step == 3
    assert relight.open(shared / "samples" / "torchtitan").step == 2


def test_ls_lists_every_checkpoint_of_a_run_and_marks_the_newest_whole_one(tmp_path):
    for step in (9, 10, 11):
        last_file = trainer_checkpoint(tmp_path, step)[-1]
    last_file.unlink()
    listed = relight_json("ls", tmp_path, code=1)
    marks = [(item["step"], item["newest"], item["corrupt"]) for item in listed]
    assert marks == [(9, False, False), (10, True, False), (None, False, True)]
    verified = relight_json("verify", tmp_path, code=1)["checkpoints"]
    assert [item["ok"] for item in verified] == [True, True, False]


def test_all_ranks_take_the_checkpoint_that_rank_0_finds_newest(tmp_path, ranks):
    dcp_run(tmp_path / "0", steps=[2])
    dcp_run(tmp_path / "1", steps=[2, 4])  # This rank already sees a save that rank 0 doesn't.

    def job():
        return relight.restore({"model": weights_at(0)}, tmp_path / str(torch.distributed.get_rank())).step

    assert ranks.run(2, job) == [2, 2]
