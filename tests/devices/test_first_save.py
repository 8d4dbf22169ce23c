"""What would make the first save stall longer than later ones is done ahead of it, and behind training."""

import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import simulator
from support.device_checks import assert_equal, copied, tensors_of, train, training_state
from support.training import Tally, trained_state

import relight
from relight._native import agreement, arena_keeper, stager


def let_preparation_end():
    for thread in threading.enumerate():
        if thread.name == "relight-arena":
            thread.join()


def watch(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


@simulator.needed
@pytest.mark.parametrize("world_size", [1, 2])
def test_the_arena_is_touched_and_pinned_once_in_the_background_before_adam_has_state(ranks, tmp_path, world_size):
    def job():
        device = simulator.install(1)
        model = torch.nn.Sequential(*(torch.nn.Linear(8 if n == 0 else 128, 128) for n in range(8))).to(device)
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        state = {"model": wrapper, "optimizer": torch.optim.AdamW(model.parameters())}
        state["own"] = Tally(torch.zeros(50_000, device=device))
        with simulator.counting() as counts, watch(arena_keeper, "touch") as touch:
            with relight.Checkpointer(tmp_path, state) as checkpointer:
                checkpointer.resume()
                let_preparation_end()
                train(state, range(1))
                checkpointer.save(1)
            assert touch.called
        assert counts["pins"] == counts["pins on relight-arena"] == 1
        assert torch.sim.contexts == {1} and not torch.sim.pinned
        size = sum(tensor.nbytes for tensor in tensors_of(state).values()) + state["own"].seen.nbytes
        return len(touch.call_args.args[0]) / (size / dist.get_world_size())

    assert max(ranks.run(world_size, job)) < 1.5


@simulator.needed
def test_an_arena_is_pinned_if_the_model_moves_to_a_device_after_the_resume(ranks, tmp_path):
    def job():
        device = simulator.install()
        model = torch.nn.Linear(64, 64)
        with relight.Checkpointer(tmp_path, {"model": model}) as checkpointer:
            checkpointer.resume()
            let_preparation_end()
            model.to(device)
            with simulator.counting() as counts:
                checkpointer.save(1)
        assert (counts["pins"], counts["blocking copies"]) == (1, 0)

    ranks.run(1, job)


def test_after_a_step_the_first_save_has_nothing_to_allocate_or_lay_out(tmp_path):
    state = training_state(torch.device("cpu"), 0)
    with relight.Checkpointer(tmp_path, state, every=2) as checkpointer:
        checkpointer.resume()
        train(state, range(1), checkpointer.maybe_save)
        let_preparation_end()
        with watch(arena_keeper, "allocate") as allocate, watch(stager, "pack") as pack:
            expected = train(state, range(1, 2), checkpointer.maybe_save)
        assert not allocate.called and not pack.called
    live = training_state(torch.device("cpu"), 1)
    relight.restore(live, tmp_path)
    assert_equal(tensors_of(live), expected)


def test_ranks_that_resume_agree_on_their_files_ahead_of_the_first_save(ranks, tmp_path):
    def job():
        state = training_state(torch.device("cpu"), 0)
        state["model"] = torch.nn.parallel.DistributedDataParallel(state["model"])
        train(state, range(1))
        with relight.Checkpointer(tmp_path, state) as checkpointer:
            checkpointer.save(1)
        for step in (2, 3):
            with relight.Checkpointer(tmp_path, state, overlap=True) as checkpointer:
                with pytest.MonkeyPatch.context() as patch:
                    if (step, dist.get_rank()) == (3, 1):  # The others must not wait for a rank that can't prepare.
                        patch.setattr(stager.Stager, "prepare", lambda *_: 1 / 0)
                    checkpointer.resume()
                expected = copied(train(state, range(1)))
                with watch(stager, "pack") as pack, watch(agreement, "_agree_on_partition") as agree:
                    checkpointer.save(step)
                assert pack.called == agree.called == (step == 3)
            train(state, range(1))
            relight.restore(state, tmp_path)
            assert_equal(tensors_of(state), expected)

    ranks.run(2, job, time_limit=60)


def test_nothing_is_prepared_where_memory_is_short_and_a_save_that_does_not_fit_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(arena_keeper, "available_memory", lambda: 1 << 20)
    with relight.Checkpointer(tmp_path, {"x": torch.ones(5 << 20)}) as checkpointer:
        with watch(arena_keeper, "allocate") as allocate:
            checkpointer.resume()
            with pytest.warns(relight.CheckpointWarning, match="doesn't fit in memory"):
                checkpointer.save(1)
        assert not allocate.called
    assert relight.load(tmp_path)["x"].sum() == 5 << 20


def test_a_child_that_is_forked_before_any_save_makes_an_arena_of_its_own(ranks, tmp_path):
    def job():
        state = trained_state()
        checkpointer = relight.Checkpointer(tmp_path, state, collective=False, signals=())
        checkpointer.maybe_save(1)
        let_preparation_end()
        if not (child := os.fork()):
            checkpointer.save(2)
            checkpointer.close()
            os._exit(0)
        os.waitpid(child, 0)
        return state["model"].state_dict()

    [weights] = ranks.run(1, job)
    from safetensors.torch import load_file

    [file] = tmp_path.glob("*/model*.safetensors")  # Only another tool reads the header, which the fork wipes.
    assert_equal(load_file(file), dict(weights))
