"""Shards that torch can't see: `mark_sharded` and `stages`."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from support import layouts
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import relight
from relight.distributed import mark_sharded

# The dimension along which each is cut. There are three experts, so one of four ranks has none.
CUTS = {"column": 0, "row": -1, "experts": 0, "tied": 0, "scales": 0}


class Parallel(nn.Module):
    """Megatron's way: plain tensors that are slices. Each gradient depends only on its own element."""

    def __init__(self, group=None, parts=1, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        own = dist.get_rank(group) if parts > 1 else 0

        def piece(name, *shape):
            return torch.randn(shape).tensor_split(parts, CUTS[name])[own].clone()

        def mark(tensor, name):
            return mark_sharded(tensor, CUTS[name], group) if parts > 1 else tensor

        self.column = mark(nn.Parameter(piece("column", 7, 4)), "column")  # Marked first, and then assigned.
        self.row = nn.Parameter(piece("row", 4, 7))
        self.experts = nn.Parameter(piece("experts", 3, 2, 2))
        self.register_buffer("scales", piece("scales", 5))
        for name in ("row", "experts", "scales"):
            mark(getattr(self, name), name)
        self.tied = self.column
        self.norm = nn.BatchNorm1d(2)  # It has loading code of its own.

    def forward(self):
        return sum((weight - 1).square().sum() for weight in self.parameters())


def with_optimizer(model):
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.1)}


def train(state, steps=2):
    for _ in range(steps):
        state["model"]().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def assert_is_part(state, whole, own=0, parts=1):
    def part(name, tensor):
        return tensor.tensor_split(parts, CUTS[name])[own] if name in CUTS and tensor.ndim else tensor

    for name, tensor in state["model"].state_dict().items():
        assert torch.equal(tensor, part(name, whole["model"].state_dict()[name])), name
    for name, weight in state["model"].named_parameters():
        for kind, tensor in whole["optimizer"].state[whole["model"].get_parameter(name)].items():
            assert torch.equal(state["optimizer"].state[weight][kind], part(name, tensor)), (name, kind)


def save_and_reshard(folder):
    warnings.simplefilter("ignore", relight.CheckpointWarning)
    rank, grid = dist.get_rank(), layouts.mesh(data=2, tensor=2)
    whole = train(with_optimizer(Parallel()))
    pair = grid["tensor"].get_group()
    state = train(with_optimizer(copy.deepcopy(Parallel(pair, 2)).double().float()))
    state["model"].tied = state["model"].column
    state["model"]().backward()
    with relight.Checkpointer(folder / "run", state, gradients=True, overlap=True) as checkpointer:
        checkpointer.save(2)

    same = with_optimizer(Parallel(pair, 2, seed=1))
    with relight.Checkpointer(folder / "run", same) as checkpointer:
        assert checkpointer.resume().exact
    assert_is_part(same, whole, rank % 2, 2)
    assert torch.equal(same["model"].row.grad, state["model"].row.grad)

    for broadcast in (False, True):
        with torch.device("meta"):
            finer = with_optimizer(Parallel(None, 4))
        assert relight.restore(same, folder / "run", broadcast=broadcast).exact
        assert not relight.restore(finer, folder / "run", broadcast=broadcast).exact
        assert_is_part(finer, whole, rank, 4)
    assert torch.equal(finer["model"].row.grad, 2 * (finer["model"].row - 1))
    relight.save(finer, folder / "finer")

    with torch.device("meta"):
        model = Parallel(pair, 2)
    model.to_empty(device="cpu")
    model.tied = model.column
    wrapped = with_optimizer(DDP(model, process_group=grid["data"].get_group()))
    relight.restore(wrapped, folder / "finer")
    assert_is_part(wrapped | {"model": model}, whole, rank % 2, 2)
    relight.save(wrapped, folder / "wrapped")

    sharded = fully_shard(Parallel(seed=1), mesh=layouts.mesh(data=4))
    relight.restore({"model": sharded}, folder / "wrapped")
    assert torch.equal(sharded.row.full_tensor(), whole["model"].row)

    flipped = {"model": lambda weights: weights | {"row": weights["column"].T}}
    relight.restore(finer, folder / "run", transform=flipped)
    assert torch.equal(finer["model"].row, whole["model"].column.T.tensor_split(4, 1)[rank])

    loose = {"table": {"rows": mark_sharded(torch.full((rank + 1,), rank), 0)}}
    relight.save(loose, folder / "loose")
    loose["table"]["rows"].zero_()
    assert relight.restore(loose, folder / "loose").exact and loose["table"]["rows"].tolist() == [rank] * (rank + 1)
    check_two_cuts(folder, grid)
    check_idle_experts(folder, pair)
    check_factored_state(folder, grid)
    check_refusals(folder, grid)


def check_two_cuts(folder, grid):
    whole = torch.arange(15.0).view(3, 5)
    row, column = grid.get_coordinate()
    piece = whole.tensor_split(2, 0)[row].tensor_split(2, 1)[column].clone()
    for _ in range(2):
        mark_sharded(mark_sharded(piece, 0, grid["data"]), 1, grid["tensor"])
    relight.save({"experts": piece}, folder / "grid")
    assert torch.equal(relight.load(folder / "grid")["experts"], whole)


def check_idle_experts(folder, pair):
    """No token has reached the experts of rank 1, so it has neither a gradient nor optimizer state for them."""

    def backward(state):
        state["model"]().backward()
        if dist.get_rank() == 1:
            state["model"].experts.grad = None

    state, resumed = with_optimizer(Parallel(pair, 2)), with_optimizer(Parallel(pair, 2, seed=1))
    backward(state)
    state["optimizer"].step()
    backward(state)
    with relight.Checkpointer(folder / "idle", state, gradients=True, overlap=True) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
    with relight.Checkpointer(folder / "idle", resumed) as checkpointer:
        assert checkpointer.resume().exact
    assert (resumed["model"].experts.grad is None) == (dist.get_rank() == 1)
    for each in (state, resumed):
        train(each)
    torch.testing.assert_close(resumed["model"].state_dict(), state["model"].state_dict(), rtol=0, atol=0)

    finer = with_optimizer(Parallel(None, 4))
    relight.restore({"model": finer["model"]}, folder / "idle")
    with pytest.raises(relight.StateMismatchError, match="optimizer/state/experts"):
        relight.restore(finer, folder / "idle")


def check_factored_state(folder, grid):
    """With the same number of ranks and the same shapes, a rank may still hold another piece than it saved."""

    def build(group):
        layer = nn.Linear(2, 2, bias=False)
        mark_sharded(layer.weight, 0, group)
        return {"model": layer, "optimizer": torch.optim.Adafactor(layer.parameters())}

    state = build(grid["tensor"])
    state["model"].weight.data.fill_(1)
    state["model"].weight.grad = torch.full((2, 2), 1.0 + grid["tensor"].get_local_rank())
    state["optimizer"].step()
    relight.save(state, folder / "factored")
    assert not relight.restore(build(grid["tensor"]), folder / "factored").missing
    missing = relight.restore(build(grid["data"]), folder / "factored", strict=False).missing
    assert bool(missing) == (dist.get_rank() in (1, 2))


def check_refusals(folder, grid):
    with pytest.raises(ValueError, match="doesn't make one tensor"):
        mark_sharded(torch.zeros(2, dist.get_rank() + 1), 0)

    def marked():
        layer = nn.Linear(4, 2)
        mark_sharded(layer.weight, 0, grid["tensor"])
        return layer

    relight.save({"model": nn.Linear(4, 2)}, folder / "half")
    with pytest.raises(relight.StateMismatchError, match=r"model/weight +stored \[2, 4\], live \[4, 4\]"):
        relight.restore({"model": marked()}, folder / "half")
    resized = marked()
    resized.weight = nn.Parameter(torch.zeros(3, 4))
    with warnings.catch_warnings(action="ignore"):
        flat = FSDP(marked(), process_group=grid["data"].get_group(), device_id=torch.device("cpu"))
    for model in (resized, fully_shard(marked(), mesh=grid["data"]), flat):
        with pytest.raises(relight.UnsupportedValueError, match=r"model/weight .*marked as sharded"):
            relight.save({"model": model}, folder / "refused")


def test_marked_tensors_are_stored_once_and_whole_and_reshard(ranks, tmp_path):
    ranks.run(4, save_and_reshard, tmp_path)
    whole = train(with_optimizer(Parallel()))
    for name in ("run", "finer", "wrapped"):
        alone = with_optimizer(Parallel(seed=1))
        relight.restore(alone, tmp_path / name)
        assert_is_part(alone, whole)
    assert relight.load(tmp_path / "loose")["table"]["rows"].tolist() == [0, 1, 1, 2, 2, 2, 3, 3, 3, 3]

    stored = sum(
        file.read_bytes().count(whole["model"].column[0].detach().numpy().tobytes())
        for file in (tmp_path / "wrapped").iterdir()
    )
    assert stored == 1
    with pytest.warns(relight.CheckpointWarning, match="Tied"):
        relight.convert(tmp_path / "run", tmp_path / "export", to="safetensors", component="model")
    assert torch.equal(relight.load(tmp_path / "export")["row"], whole["model"].row)


def test_in_one_process_a_mark_does_nothing_but_check_its_arguments():
    weight = nn.Parameter(torch.zeros(2, 3))
    assert mark_sharded(weight, -1) is weight and not vars(weight)
    with pytest.raises(ValueError, match="no dimension 2"):
        mark_sharded(weight, 2)
    with pytest.raises(TypeError, match="not a Linear"):
        mark_sharded(nn.Linear(1, 1), 0)


class Layers(nn.Module):
    def __init__(self, numbers, seed=0):
        super().__init__()
        self.layers = nn.ModuleDict()
        for number in numbers:
            torch.manual_seed(10 * seed + number)
            self.layers[str(number)] = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def forward(self):
        return sum((weight - 1).square().sum() for weight in self.parameters())


def assert_has_layers_of(parts, optimizer, whole):
    for part in parts:
        for name, weight in part.named_parameters():
            expected = whole["model"].get_parameter(name.removeprefix("module."))
            assert torch.equal(weight, expected), name
            assert torch.equal(optimizer.state[weight]["exp_avg"], whole["optimizer"].state[expected]["exp_avg"]), name


def save_interleaved(folder):
    rank, whole = dist.get_rank(), train(with_optimizer(Layers(range(4))))
    alone, _ = dist.new_subgroups(1)
    parts = [Layers([rank]), DDP(Layers([rank + 2]), process_group=alone)]
    state = with_optimizer(relight.stages(parts))
    for _ in range(2):
        sum(part() for part in parts).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    relight.save(state, folder)

    for numbers in ([rank, rank + 2], [2 * rank, 2 * rank + 1]):
        parts = [Layers([number], seed=1) for number in numbers]
        state = with_optimizer(relight.stages(parts))
        restored = relight.restore(state, folder)
        assert restored.exact == (numbers == [rank, rank + 2])
        assert_has_layers_of(parts, state["optimizer"], whole)


def test_interleaved_stages_are_one_model(ranks, tmp_path):
    ranks.run(2, save_interleaved, tmp_path / "saved")
    whole = train(with_optimizer(Layers(range(4))))
    with pytest.warns(relight.CheckpointWarning, match="pipeline stages"):
        relight.convert(tmp_path / "saved", tmp_path / "saved.pt", to="torch")
    for name in ("saved", "saved.pt"):
        alone = with_optimizer(Layers(range(4), seed=1))
        relight.restore(alone, tmp_path / name)
        assert_has_layers_of([alone["model"]], alone["optimizer"], whole)


def test_stages_with_an_optimizer_each_resume_exactly(tmp_path):
    def build(seed):
        parts = [Layers([number], seed) for number in range(2)]
        optimizers = [torch.optim.Adam(part.parameters(), lr=0.1) for part in parts]
        return parts, {"model": relight.stages(parts), "optimizers": optimizers}

    parts, state = build(0)
    for part, optimizer in zip(parts, state["optimizers"], strict=True):
        train({"model": part, "optimizer": optimizer})
    relight.save(state, tmp_path / "saved")
    parts, state = build(1)
    assert relight.restore(state, tmp_path / "saved").exact
    for part, optimizer in zip(parts, state["optimizers"], strict=True):
        assert_has_layers_of([part], optimizer, train(with_optimizer(Layers(range(2)))))


def test_stages_may_share_a_layer_but_not_a_key(tmp_path):
    first, second = Layers([0]), Layers([1])
    second.layers["0"] = first.layers["0"]
    joined = relight.stages([first, second])
    relight.save({"model": joined}, tmp_path / "shared")
    assert list(relight.load(tmp_path / "shared")["model"]) == list(Layers(range(2)).state_dict())

    second.layers["0"] = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"layers\.0\.0\.weight"):
        relight.stages([first, second])
    with pytest.raises(relight.UnsupportedValueError, match=r"layers\.0\.0\.weight"):
        relight.save({"model": joined}, tmp_path / "clashing")
    with pytest.raises(TypeError, match="list of modules"):
        relight.stages(nn.Sequential(first))
