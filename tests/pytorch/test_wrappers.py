"""The states that FSDP and ZeRO can be in when a save or a restore finds them."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.layouts import TOKENS, Net, assert_equal, backward, build, fsdp1, fsdp2, mesh, train, whole
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel as DDP

import relight

BATCH = torch.arange(TOKENS)


def evaluate(state):
    with torch.no_grad():
        return state["model"](BATCH)


def with_optimizer(model, cls=torch.optim.AdamW):
    return {"optimizer": cls([p for p in model.parameters() if p.requires_grad], lr=0.01), "model": model}


def test_evaluation_just_before_changes_neither_a_save_nor_a_restore(ranks, tmp_path):
    def job():
        for layout in ("fsdp2", "fsdp1", "fsdp1_orig"):
            state = train(build(layout), 2)
            outputs = evaluate(state)  # which leaves the root's parameters gathered
            relight.save(dict(reversed(state.items())), tmp_path)
            assert "embedding.weight" in relight.load(tmp_path, rank=0)["optimizer"]["state"]
            later = whole(train(state, 2))
            evaluate(state)
            relight.restore(state, tmp_path, rng=True)
            assert torch.equal(evaluate(state), outputs), layout
            assert_equal(whole(train(state, 2)), later, layout)

    ranks.run(2, job)


def frozen(net):
    net.blocks["a"].requires_grad_(False)
    return net


def hybrid(net):
    groups = mesh(copies=2, data=2)
    return fsdp1(
        net, sharding_strategy=ShardingStrategy.HYBRID_SHARD, process_group=tuple(groups.get_all_groups()[::-1])
    )


def by_columns(parameter):
    return Shard(1) if parameter.ndim == 2 else None


VARIANTS = {
    "fsdp2 in bf16": lambda: with_optimizer(fully_shard(Net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))),
    "fsdp2 by columns": lambda: with_optimizer(fully_shard(Net(), shard_placement_fn=by_columns)),
    "fsdp2, part frozen": lambda: with_optimizer(fsdp2(frozen(Net()))),
    "fsdp2 with SGD": lambda: with_optimizer(fsdp2(Net()), lambda p, lr: torch.optim.SGD(p, lr, momentum=0.9)),
    "fsdp1 in bf16": lambda: with_optimizer(fsdp1(Net(), mixed_precision=MixedPrecision(torch.bfloat16))),
    "fsdp1 hybrid": lambda: with_optimizer(hybrid(Net())),
    "fsdp1, part frozen": lambda: with_optimizer(fsdp1(frozen(Net()), use_orig_params=True)),
    "fsdp1, part ignored": lambda: with_optimizer(fsdp1(net := Net(), ignored_modules=[net.blocks["a"].gate])),
}


def test_variants_resume_exactly(ranks, tmp_path):
    def job():
        for name, make in VARIANTS.items():
            torch.manual_seed(0)
            state = train(make(), 2)
            relight.save(state, tmp_path)
            expected, state = evaluate(train(state, 2)), make()
            assert relight.restore(state, tmp_path, rng=True).exact, name
            assert torch.equal(evaluate(train(state, 2)), expected), name
            relight.restore({"model": Net()}, tmp_path, collective=False)

    ranks.run(4, job)


def test_zero_with_groups_a_scheduler_and_bucket_views(ranks, tmp_path):
    def make():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = DDP(Net())
        first, *rest = model.parameters()
        groups = [{"params": [first], "lr": 0.1}, {"params": rest}]
        optimizer = ZeroRedundancyOptimizer(groups, torch.optim.Adam, parameters_as_bucket_view=True, lr=0.01)
        return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}

    def run(state):
        for _ in range(2):
            train(state)["scheduler"].step()
        return state

    def job():
        relight.save(state := run(make()), tmp_path)
        expected, state = whole(run(state)), make()
        assert relight.restore(state, tmp_path, rng=True).exact
        assert_equal(whole(run(state)), expected)

    ranks.run(3, job)
    assert [group["lr"] for group in relight.load(tmp_path, rank=0)["optimizer"]["param_groups"]] == [0.025, 0.0025]


def test_gradients_that_fsdp_has_not_reduced_are_refused(ranks, tmp_path):
    def job():
        for layout in ("fsdp2", "fsdp1", "fsdp1_orig"):
            state = train(build(layout))
            if layout == "fsdp2":
                state["model"].set_requires_gradient_sync(False)
                backward(state)
            else:
                with state["model"].no_sync():
                    backward(state)
            with pytest.raises(relight.UnsupportedValueError, match="not reduced"):
                relight.save(state, tmp_path, gradients=True)

    ranks.run(2, job)


def test_sharded_average_and_adapter_come_back_on_one_process(ranks, tmp_path):
    def job():
        torch.manual_seed(0)
        net = frozen(Net())
        plain, average = copy.deepcopy(net.state_dict()), fsdp2(copy.deepcopy(net))
        relight.save({"adapter": relight.trainable(fsdp2(net)), "more": [average]}, tmp_path)
        return plain if dist.get_rank() == 0 else None

    expected, stored = ranks.run(3, job)[0], relight.load(tmp_path)
    assert_equal(stored["more"][0], expected)
    assert_equal(stored["adapter"], {key: value for key, value in expected.items() if "blocks.a" not in key})


def test_a_load_hook_that_fsdp1_skips_is_reported(ranks, tmp_path):
    def job():
        relight.save({"model": fsdp1(Net())}, tmp_path)
        net = Net()
        net.register_load_state_dict_post_hook(lambda module, keys: None)
        restored = relight.restore({"model": fsdp1(net)}, tmp_path)
        assert not restored.exact and "under FSDP1" in restored.notes[0]

    ranks.run(2, job)
