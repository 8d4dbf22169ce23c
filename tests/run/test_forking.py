"""Starting a run from another's checkpoint, and clearing up after a roll-back."""

import pytest
import torch
from support.folders import stamped_run, steps
from support.training import assert_same_state, new_state, trained_state
from torch import nn
from typer.testing import CliRunner

import relight
from relight import Checkpointer
from relight._cli.app import app


def test_a_fork_goes_on_from_its_parents_step_and_then_from_its_own(tmp_path):
    parent = trained_state()
    relight.save(parent, tmp_path / "parent", step=250)
    with Checkpointer(tmp_path / "fork", state := new_state(1), every=100) as checkpointer:
        restored = checkpointer.resume(start_from=tmp_path / "parent")
        assert (restored.step, restored.exact) == (250, True)
        assert_same_state(state, parent)
        assert [step for step in range(251, 320) if checkpointer.maybe_save(step)] == [300]
    with Checkpointer(tmp_path / "fork", new_state(2)) as checkpointer:
        assert checkpointer.resume(start_from=tmp_path / "gone by now").step == 300
    assert [entry.get("parent") for entry in checkpointer.history] == [None, str(tmp_path / "parent"), None]


def test_what_fits_the_parent_is_not_applied_to_the_forks_own_checkpoints(tmp_path):
    torch.save({"model": nn.ModuleDict({"old": nn.Linear(2, 2)}).state_dict(), "step": 7}, tmp_path / "parent.pt")
    options = {"start_from": tmp_path / "parent.pt", "rename": {"model/new.": "model/old."}, "strict": False}

    def new_model(width):
        return nn.ModuleDict({"new": nn.Linear(2, 2), "head": nn.Linear(2, width)})

    with Checkpointer(tmp_path / "fork", {"model": (first := new_model(3))}) as checkpointer:
        with pytest.warns(relight.CheckpointWarning, match="head"):
            assert checkpointer.resume(**options).step == 7
        checkpointer.save(8)
    with Checkpointer(tmp_path / "fork", {"model": (second := new_model(3))}) as checkpointer:
        assert checkpointer.resume(**options).exact
    assert torch.equal(first["new"].weight, second["new"].weight)
    with Checkpointer(tmp_path / "fork", {"model": new_model(4)}) as wider, pytest.raises(relight.StateMismatchError):
        wider.resume(**options)


def test_a_fork_keeps_the_layers_that_its_script_has_frozen(tmp_path):
    relight.save(trained_state(), tmp_path / "parent", step=5)
    model = new_state(1)["model"]
    model[0].requires_grad_(False)
    with Checkpointer(tmp_path / "fork", {"model": model}) as checkpointer:
        assert checkpointer.resume(start_from=tmp_path / "parent").step == 5
    assert not model[0].weight.requires_grad


@pytest.mark.parametrize("broadcast", [False, True])
def test_ranks_fork_together(ranks, tmp_path, broadcast):
    def job():
        with Checkpointer(tmp_path / "parent", {"w": torch.ones(3)}) as checkpointer:
            checkpointer.save(5)
        with Checkpointer(tmp_path / "fork", state := {"w": torch.zeros(3)}) as checkpointer:
            assert checkpointer.resume(start_from=tmp_path / "parent", broadcast=broadcast).step == 5
            checkpointer.save(6)
        return state["w"].tolist()

    assert ranks.run(2, job) == [[1, 1, 1]] * 2
    assert relight.open(tmp_path / "fork").history[-1]["parent"].endswith("step-00000005")


@pytest.mark.parametrize("restored", [100, 150, 200])
def test_a_run_that_was_restored_by_hand_saves_only_when_due(tmp_path, restored):
    with Checkpointer(tmp_path, {}, every=100) as checkpointer:
        checkpointer.resume()
        saved = [step for step in range(restored + 1, restored + 101) if checkpointer.maybe_save(step)]
    assert saved == [restored // 100 * 100 + 100]


def test_prune_removes_what_a_roll_back_left_only_when_asked(tmp_path):
    stamped_run(tmp_path, [1, 2, 30, 40])
    with Checkpointer(tmp_path, {"w": torch.zeros(100)}) as checkpointer:
        checkpointer.resume(step=2)
        checkpointer.save(3)
    for flags, left in ((["--keep", "3"], 5), (["--set-aside", "--dry-run"], 5), (["--set-aside"], 3)):
        assert CliRunner().invoke(app, ["prune", str(tmp_path), *flags]).exit_code == 0
        assert len(steps(tmp_path)) == left
    assert steps(tmp_path) == [1, 2, 3]


def test_maybe_save_outside_a_with_warns_once(tmp_path):
    checkpointer = Checkpointer(tmp_path, {})
    with pytest.warns(relight.CheckpointWarning, match="signals aren't handled") as warned:
        for step in (1, 2):
            checkpointer.maybe_save(step)
        Checkpointer(tmp_path, {}, signals=()).maybe_save(1)
    assert len(warned) == 1 and warned[0].filename == __file__


def test_a_run_in_a_bucket_is_forked_rolled_back_and_cleared(bucket):
    parent = trained_state()
    relight.save(parent, f"{bucket}/parent", step=10)
    fork = f"{bucket}/fork"
    with Checkpointer(fork, state := new_state(1)) as checkpointer:
        assert checkpointer.resume(start_from=f"{bucket}/parent").step == 10
        assert_same_state(state, parent)
        checkpointer.save(11)
        checkpointer.save(20)
        checkpointer.resume(step=11)
        checkpointer.save(12)
    assert sorted(steps(fork)) == [11, 12, 20]
    assert CliRunner().invoke(app, ["prune", fork, "--set-aside"]).exit_code == 0
    assert steps(fork) == [11, 12]
