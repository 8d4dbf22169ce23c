"""On three or more ranks, DDP's buckets decide the order of a sum. A resume is exact, or says that it isn't."""

import pytest
import torch
import torch.distributed as dist
from support.layouts import Net, assert_equal, train, whole
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import relight

SMALL_BUCKETS = {"bucket_cap_mb": 0.0005}
VARIANTS = [{}, SMALL_BUCKETS, SMALL_BUCKETS | {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}]


def build(seed, hook=None, **options):
    torch.manual_seed(seed)
    model = DDP(Net(), **options)
    if hook:
        model.register_comm_hook(None, hook)
    torch.manual_seed(seed + dist.get_rank())
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


@pytest.mark.parametrize(("size", "variants"), [(3, VARIANTS), (4, VARIANTS[:1])])
def test_resume_has_the_buckets_of_the_unbroken_run(ranks, tmp_path, size, variants):
    def job():
        for options in variants:
            unbroken = whole(train(build(0, **options), 5))
            for stop in (0, 1, 3):
                state = train(build(0, **options), stop)
                relight.save(state, tmp_path)
                assert_equal(whole(train(state, 5 - stop)), unbroken, f"saving disturbed {options}")
                for _ in range(2):  # the second is of a run that was stopped again before it took a step
                    state = build(7, **options)
                    assert relight.restore(state, tmp_path, rng=True).exact
                    relight.save(state, tmp_path)
                assert_equal(whole(train(state, 5 - stop)), unbroken, f"{options} at step {stop}")

    ranks.run(size, job)


def test_buckets_that_cannot_be_replayed_are_reported(ranks, tmp_path):
    def job():
        static = {"static_graph": True}
        for before, after in ((static, static), ({"hook": allreduce_hook},) * 2, ({}, SMALL_BUCKETS)):
            for stop in (1, 3):
                relight.save(train(build(0, **before), stop), tmp_path)
                state = build(7, **after)
                restored = relight.restore(state, tmp_path, rng=True)
                assert not restored.exact, (before, stop)
                assert "find_unused_parameters=True" in restored.notes[0]
                train(state, 3)
        restored = relight.restore({"model": Net(), "optimizer": None}, tmp_path, rng=True, strict=False)
        assert any("DDP" in note for note in restored.notes)

    ranks.run(3, job)


def test_ddp_on_a_subgroup_is_exact(ranks, tmp_path):
    def job():
        group = dist.new_group([1, 2, 3])
        if dist.get_rank() > 0:
            state = train(build(0, process_group=group), 1)
            relight.save(state, tmp_path, group=group)
            expected = train(state, 3)["model"].state_dict()
            state = build(7, process_group=group)
            assert relight.restore(state, tmp_path, rng=True, group=group).exact
            assert_equal(train(state, 3)["model"].state_dict(), expected)

    ranks.run(4, job)


def test_the_module_inside_the_wrapper_is_enough(ranks, tmp_path):
    def job():
        state = train(build(0, **SMALL_BUCKETS), 2)
        relight.save(state | {"model": state["model"].module}, tmp_path)
        unbroken = whole(train(state, 3))
        state = build(7, **SMALL_BUCKETS)
        assert relight.restore(state | {"model": state["model"].module}, tmp_path, rng=True).exact
        assert_equal(whole(train(state, 3)), unbroken)

    ranks.run(3, job)


def test_parameters_that_differ_by_rank_are_refused(ranks, tmp_path):
    def job():
        torch.manual_seed(dist.get_rank())
        relight.save({"model": Net()}, tmp_path)
        with pytest.raises(relight.StateMismatchError, match="DDP needs equal parameters"):
            relight.restore({"model": DDP(Net())}, tmp_path)

    ranks.run(2, job)
