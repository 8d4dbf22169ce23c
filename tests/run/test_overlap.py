import threading

import pytest
import torch
from support.folders import held_writes, steps
from support.training import assert_same, new_state, trained_state
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import relight
from relight import Checkpointer


def checkpoints_of_training(directory, overlap, monkeypatch):
    model = new_state(width=64)["model"]
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    optimizers = [
        torch.optim.AdamW(model[:2].parameters(), fused=True),
        torch.optim.SGD(model[2:].parameters(), 0.1, momentum=0.9),
    ]
    with Checkpointer(
        directory, {"model": model, "ema": ema, "optimizers": optimizers}, overlap=overlap
    ) as checkpointer:
        for step in range(1, 6):
            # The copy starts only after the forward and backward passes, which change BatchNorm's buffers.
            with monkeypatch.context() as patch, held_writes(patch):
                checkpointer.save(step)
                ema.update_parameters(model)
                model(torch.randn(6, 4)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            checkpointer.wait()
    return [relight.load(checkpoint) for checkpoint in relight.list_checkpoints(directory)]


def test_overlapped_checkpoints_equal_eager_ones(tmp_path, monkeypatch):
    eager = checkpoints_of_training(tmp_path / "eager", False, monkeypatch)
    assert len(eager) == 5
    assert_same(checkpoints_of_training(tmp_path / "overlapped", True, monkeypatch), eager)
    assert not _global_optimizer_pre_hooks


def test_an_optimizers_step_waits_for_the_copy(tmp_path, monkeypatch):
    state = trained_state()
    before = state["model"][0].weight.clone()
    state["model"](torch.randn(3, 4)).sum().backward()
    stepping = threading.Thread(target=state["optimizer"].step)
    with Checkpointer(tmp_path, state, overlap=True) as checkpointer:
        with held_writes(monkeypatch):
            checkpointer.save(1)
            stepping.start()
            stepping.join(0.2)
            assert stepping.is_alive()
        stepping.join()
    assert torch.equal(relight.load(tmp_path)["model"]["0.weight"], before)
    assert not torch.equal(state["model"][0].weight, before)


def test_a_change_during_the_copy_fails_that_save_and_wait_snapshot_prevents_it(tmp_path, monkeypatch):
    state = trained_state()
    weight = state["model"][0].weight
    with Checkpointer(tmp_path, state, overlap=True) as checkpointer, torch.no_grad():
        with held_writes(monkeypatch):
            checkpointer.save(1)
            weight.fill_(1)
        with pytest.raises(relight.CheckpointError, match="wait_snapshot"):
            checkpointer.wait()
        checkpointer.save(2)
        checkpointer.wait_snapshot()
        weight.fill_(2)
    assert steps(tmp_path) == [2]
    assert (relight.load(tmp_path)["model"]["0.weight"] == 1).all()
