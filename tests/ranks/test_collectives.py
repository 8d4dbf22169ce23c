import collections
import dataclasses
import os
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.rnn import pack_sequence

from relight import distributed
from relight._ranks.collectives import carrier

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [torch.bool, torch.int16, torch.uint64, torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.complex64]


@dataclasses.dataclass(frozen=True)
class Batch:
    inputs: object
    split: str = "validation"


class Encoding(collections.UserDict):
    pass


def nest(x):
    return {
        "list": [x, (x, None)],
        "named": Pair(x, 3),
        7: collections.OrderedDict(b=x, a=collections.defaultdict(list, x=x)),
        "others": [Encoding(x=x), types.MappingProxyType({"x": x}), Batch(x), torch.return_types.max((x, x)), [], {}],
    }


def outline(tree):
    """Types, keys and values, as something that `==` compares."""
    if isinstance(tree, torch.Tensor):
        return tree.device.type, tree.dtype, tree.shape, None if tree.is_meta else tree.tolist()
    if hasattr(tree, "items"):
        return type(tree).__name__, getattr(tree, "default_factory", None), outline(list(tree.items()))
    if isinstance(tree, list | tuple):
        return type(tree).__name__, [outline(item) for item in tree]
    return ("Batch", outline(vars(tree))) if isinstance(tree, Batch) else tree


def draws():
    return random.random(), random.gauss(), np.random.rand(), np.random.randn(), torch.rand(1).item()


def rows_of(rank):
    return torch.arange([2, 0, 5][rank] * 3).view(-1, 3) + 100 * rank


@pytest.mark.parametrize("n", [1, 3])
def test_gather_joins_uneven_rows_in_rank_order_and_keeps_containers(ranks, n):
    results = ranks.run(n, lambda: outline(distributed.gather(nest(rows_of(dist.get_rank())))))
    assert results == [outline(nest(torch.cat([rows_of(rank) for rank in range(n)])))] * n


def awkward_tensors(rank):
    values = torch.arange(12.0).view(3, 4) + rank
    return [
        *(values[: rank + 1].to(dtype) for dtype in DTYPES),
        values.t(),
        values[:, 1],
        values[1, 2],
        values[1, 2].expand(rank + 1),
        values[:0],
        values[:, :0],
        (values * 1j).conj(),
        values.clone().requires_grad_() * 2,
    ]


def assert_joined(gathered, n):
    for result, *parts in zip(gathered, *map(awkward_tensors, range(n)), strict=True):
        assert outline(result) == outline(torch.cat([torch.atleast_1d(part) for part in parts]))
        assert not result.requires_grad


def test_gather_takes_any_dtype_strides_and_0d_tensors(ranks):
    ranks.run(2, lambda: assert_joined(distributed.gather(awkward_tensors(dist.get_rank())), 2))
    assert_joined(distributed.gather(awkward_tensors(0)), 1)


def test_gather_matches_mappings_by_key_not_by_order(ranks):
    def work():
        items = [("a", torch.tensor(1)), ("b", torch.tensor(2))][:: -1 if dist.get_rank() else 1]
        return [(key, value.tolist()) for key, value in distributed.gather(dict(items)).items()]

    assert ranks.run(2, work) == [[("a", [1, 1]), ("b", [2, 2])], [("b", [2, 2]), ("a", [1, 1])]]


def test_trees_that_differ_raise_on_every_rank_and_the_group_goes_on(ranks):
    def work():
        x = torch.zeros(2, 3)
        for ours, theirs, error, message in [
            ({"x": x}, {"x": x.half()}, ValueError, r"tree\['x'\].*float32.*rank 0.*float16.*rank 1"),
            (x, x.t(), ValueError, r"shape \[3\] on rank 0.*shape \[2\] on rank 1"),
            ([x], [x, x], ValueError, r"tree\[1\]: it is absent on rank 0"),
            ([x, 0.5], [x, 0.25], ValueError, "0.5 on rank 0, and 0.25 on rank 1"),
            ([x], [x.numpy()], TypeError, r"tree\[0\] on rank 1 is of type ndarray"),
            (x.to_sparse(), x, TypeError, "rank 0 is a sparse"),
        ]:
            with pytest.raises(error, match=message):
                distributed.gather(theirs if dist.get_rank() else ours)
        return distributed.gather(torch.tensor(dist.get_rank())).tolist()

    assert ranks.run(2, work) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("backends", "kind", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda"),
        ("cuda:nccl", "cuda", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda", "cuda"),
        ("cpu:gloo,cuda:gloo", "cuda", "cpu"),
        ("cpu:gloo,cuda:gloo", "mps", "cpu"),
        ("xpu:xccl", "cpu", "xpu"),
    ],
)
def test_tensors_travel_on_a_device_that_the_group_serves(backends, kind, expected):
    assert carrier(backends, kind) == expected


def test_send_to_device_keeps_containers_and_leaves_the_original_alone():
    x = torch.ones(2)
    tree = nest(x)
    assert outline(distributed.send_to_device(tree, "meta")) == outline(nest(x.to("meta")))
    assert outline(tree) == outline(nest(x))


def test_send_to_device_lets_a_packed_sequence_keep_its_sizes_on_the_host():
    [packed] = distributed.send_to_device([pack_sequence([torch.ones(2)])], "meta")
    assert packed.data.is_meta and packed.batch_sizes.is_cpu


def test_set_seed_repeats_every_stream_and_can_part_the_ranks(ranks):
    def seeded(seed, **options):
        distributed.set_seed(seed, **options)
        return draws()

    same, own = zip(*ranks.run(2, lambda: (seeded(5), seeded(5, per_rank=True))), strict=True)
    assert same == (seeded(5), seeded(np.int64(5)))
    assert own == (seeded(5, per_rank=True), seeded(6))
    assert not set(own[0]) & set(own[1])
    assert seeded(2**40) == seeded(2**40)


@pytest.mark.parametrize(
    ("seed", "error"), [(-1, ValueError), (2**64, ValueError), (1.5, TypeError), (None, TypeError)]
)
def test_a_wrong_seed_is_refused(seed, error):
    with pytest.raises(error):
        distributed.set_seed(seed)


def test_synchronize_rng_continues_rank_0s_streams_everywhere(ranks):
    def work(synchronize):
        distributed.set_seed(1, per_rank=True)
        draws()  # Leaves a cached gaussian in `random` and NumPy.
        synchronize()
        return draws()

    unbroken = work(lambda: None)
    assert ranks.run(3, work, distributed.synchronize_rng) == [unbroken] * 3
    assert work(distributed.synchronize_rng) == unbroken


def test_wait_for_everyone_waits_for_a_late_rank(ranks, tmp_path):
    def work():
        if dist.get_rank() == 1:
            time.sleep(0.3)
            (tmp_path / "late").touch()
        distributed.wait_for_everyone()
        return (tmp_path / "late").exists()

    assert ranks.run(3, work) == [True] * 3
    distributed.wait_for_everyone()


def test_there_is_one_main_process_and_one_on_each_host(ranks):
    def work():
        rank = dist.get_rank()
        os.environ["LOCAL_RANK"] = str(rank % 2)
        main, local = distributed.is_main_process(), distributed.is_main_process(local=True)
        del os.environ["LOCAL_RANK"]
        os.environ.update(SLURM_PROCID="0", SLURM_LOCALID="0")
        spawned = distributed.is_main_process(local=True)
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank % 2))
        return main, local, spawned, distributed.is_main_process(local=True)

    assert ranks.run(3, work) == [(True,) * 4, (False,) * 4, (False, True, False, True)]
    assert distributed.is_main_process() and distributed.is_main_process(local=True)


def test_the_launchers_rank_counts_before_the_group_is_up(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert not distributed.is_main_process() and distributed.is_main_process(local=True)


def test_unwrap_model_peels_wrappers_but_not_a_child_called_module(ranks):
    def work():
        model = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)})
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(checkpoint_wrapper(model)), backend="eager")
        return distributed.unwrap_model(wrapped) is model and distributed.unwrap_model(model) is model

    assert ranks.run(1, work) == [True]
