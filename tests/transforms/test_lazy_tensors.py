"""Whatever is done to lazy tensors gives what torch gives on real ones, for any box and any target."""

import copy
import math
import random

import msgspec
import pytest
import torch

import relight
from relight._base.boxes import Box
from relight._source import derived_tensors, lazy_tensors
from relight._source.derived_tensors import DerivedTensor, fill_derived
from relight._source.recipes import Recipe, Stored
from relight._source.stored_tensors import Request


def record(function, weights):
    """The recipes of what a transform makes of tensors like `weights`."""
    stand_ins = {
        key: lazy_tensors.lazy(Stored(tuple(like.shape), str(like.dtype).removeprefix("torch."), key))
        for key, like in weights.items()
    }
    return {key: lazy_tensors.recipe_of(tensor) for key, tensor in function(stand_ins).items()}


def some_shape(rng, count):
    shape = []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([d for d in range(1, count + 1) if count % d == 0] or [2]))
        count //= shape[-1]
    return [*shape, count]


def some_index(rng, shape):
    def item(length):
        if length and rng.random() < 0.25:
            return rng.randrange(-length, length)
        start, stop = rng.choice([None, None, 1, -2, -length]), rng.choice([None, None, -1, length + 3])
        return slice(start, stop, rng.choice([None, None, 2, 3]))

    index = [item(length) for length in shape]
    if index and rng.random() < 0.3:
        index[: rng.randrange(len(index))] = [...]
    index.insert(rng.randrange(len(index) + 1), None) if rng.random() < 0.2 else None
    return tuple(index)


def some_operation(rng, shape):
    """A function of two tensors of this shape."""
    ndim = len(shape)
    new_shape, index = some_shape(rng, math.prod(shape)), some_index(rng, shape)
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float64, torch.float32])
    real, new_dim = torch.randn(shape), rng.randrange(-ndim - 1, ndim + 1)
    choices = [
        lambda a, b: a.reshape(new_shape),
        lambda a, b: torch.reshape(a, (*new_shape[:-1], -1)) if a.numel() else a,
        lambda a, b: a.contiguous().view(*new_shape),
        lambda a, b: a[index],
        lambda a, b: a.to(dtype),
        lambda a, b: torch.stack([a, real, b], dim=new_dim),
        lambda a, b: a.unsqueeze(new_dim).clone(),
    ]
    if ndim and math.prod(shape):
        dim, other = rng.randrange(-ndim, ndim), rng.randrange(-ndim, ndim)
        order, count, pick = rng.sample(range(ndim), ndim), rng.randint(1, 3), rng.choice([0, -1])
        choices += [
            lambda a, b: torch.cat([a, b], dim),
            lambda a, b: torch.cat((real, a.narrow(dim, 0, 1)), dim=dim),
            lambda a, b: a.split(count, dim)[pick],
            lambda a, b: torch.split(a, [1, shape[dim] - 1], dim=dim)[pick],
            lambda a, b: torch.chunk(a, count, dim)[pick],
            lambda a, b: a.unbind(dim)[pick],
            lambda a, b: torch.transpose(a, dim, other),
            lambda a, b: a.permute(*order),
            lambda a, b: a.permute(order).flatten(),
            lambda a, b: a.T if ndim == 2 else a.movedim(dim, other),
        ]
    return rng.choice(choices)


def some_box(rng, shape):
    offset = [rng.choice([0, rng.randrange(length or 1)]) for length in shape]
    room = [length - start for length, start in zip(shape, offset, strict=True)]
    return Box(tuple(offset), tuple(rng.choice([most, rng.randint(min(1, most), most)]) for most in room))


class InMemory:
    """Stands in for a source, and counts what it is asked for."""

    def __init__(self):
        self.elements = self.requests = 0

    def fill(self, requests):
        for stored, box, target in requests:
            target.copy_(stored[box.slices()])
            self.elements += box.numel
            self.requests += 1


def read(recipe, weights, box=None, target=None):
    source, box = InMemory(), box or Box.whole(recipe.shape)
    tensor = DerivedTensor(recipe, weights)
    target = torch.empty(box.size, dtype=tensor.dtype) if target is None else target
    fill_derived([Request(tensor, box, target)], source.fill)
    return target, source


@pytest.mark.parametrize(("buffer", "short_row"), [(1 << 20, 1 << 16), (64, 0), (128, 32)])
def test_random_chains_of_operations_equal_torchs(buffer, short_row, monkeypatch, scale):
    monkeypatch.setattr(derived_tensors, "_BUFFER", buffer)
    monkeypatch.setattr(derived_tensors, "_SHORT_ROW", short_row)
    for seed in range(buffer, buffer + scale(10_000)):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        shape = some_shape(rng, rng.choice([1, 12, 24, 36, 60]))
        weights = {"a": torch.randn(shape), "b": torch.randn(shape)}
        operations = []

        def chain(tensors, operations=operations):
            a, b = tensors["a"], tensors["b"]
            for operation in operations:
                a, b = operation(a, b), operation(b, a)
            return {"result": a}

        for _ in range(rng.randint(1, 5)):
            operations.append(some_operation(rng, list(chain(weights)["result"].shape)))
        expected = chain(weights)["result"]
        recipe = record(chain, weights)["result"]
        found, _ = read(recipe, weights)
        assert found.dtype == expected.dtype and torch.equal(found, expected), seed

        box = some_box(rng, expected.shape)
        dtype = rng.choice([expected.dtype, torch.float64])
        backwards = torch.empty(box.size[::-1], dtype=dtype).permute(list(range(expected.ndim))[::-1])
        found, source = read(recipe, weights, box, backwards)
        assert torch.equal(found, expected[box.slices()].to(dtype)), seed
        if not short_row:
            assert source.elements <= box.numel, seed


def test_one_column_of_a_long_tensor_takes_few_requests():
    weights = {"w": torch.arange(200_000.0)}
    recipe = record(lambda w: {"even": w["w"][::2]}, weights)["even"]
    found, source = read(recipe, weights)
    assert torch.equal(found, weights["w"][::2]) and source.requests < 5


def test_no_buffer_holds_a_whole_tensor(monkeypatch):
    monkeypatch.setattr(derived_tensors, "_BUFFER", 1 << 10)
    weights = {"w": torch.randn(64, 64)}

    def interleave(w):
        return {"w": w["w"].half().view(4, 2, 8, 64).transpose(1, 2).reshape(64, 64).float()}

    target, buffers = torch.empty(64, 64), []

    def fill(requests):
        storages = {request.target.untyped_storage().data_ptr(): request.target for request in requests}
        buffers.append(sum(view.untyped_storage().nbytes() for view in storages.values()))
        InMemory().fill(requests)

    recipe = record(interleave, weights)["w"]
    fill_derived([Request(DerivedTensor(recipe, weights), Box.whole((64, 64)), target)], fill)
    assert torch.equal(target, interleave(weights)["w"])
    assert max(buffers) <= 2 << 10


def test_a_lazy_tensor_answers_as_a_real_one_does():
    def look(weights):
        w = weights["w"]
        assert torch.is_tensor(w) and w.is_floating_point() and w.dtype == torch.float32
        assert w.shape == w.size() == (4, 6) and (w.ndim, w.dim(), w.size(-1), w.numel(), len(w)) == (2, 2, 6, 24, 4)
        assert f"{w}" == "<lazy float32[4, 6]>"
        rows = torch.ones(1, 6, dtype=w.dtype, device=w.device)
        kept = copy.deepcopy(weights)["w"].detach().cpu().type_as(rows).to(w).t().to("cpu", torch.float64)
        return {"w": torch.concat([*(row[None] for row in w), rows, torch.empty(0)]), "kept": kept}

    weights = {"w": torch.randn(4, 6)}
    recorded = record(look, weights)
    assert torch.equal(read(recorded["w"], weights)[0], torch.cat([weights["w"], torch.ones(1, 6)]))
    assert torch.equal(read(recorded["kept"], weights)[0], weights["w"].t().double())


def test_any_other_operation_is_an_error_that_names_the_key_and_lists_the_rest(tmp_path):
    relight.save({"model": {"head.weight": torch.randn(4, 4)}}, tmp_path / "saved")
    real = torch.zeros(4, 4)
    refused = [
        lambda w: w * 2,
        lambda w: 2 - w,
        lambda w: real @ w,
        lambda w: w == 0,
        lambda w: w.sum(),
        lambda w: w.mul_(2),
        lambda w: w.numpy(),
        lambda w: bool(w[0, 0]),
        lambda w: w[[0, 1]],
        lambda w: w[torch.arange(2)],
        lambda w: w[True],
        lambda w: w.view(torch.int32),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: real.__setitem__(..., w),
        lambda w: real.copy_(w),
        lambda w: torch.nn.functional.pad(w, (0, 1)),
    ]
    for operation in refused:
        with pytest.raises(relight.StateMismatchError, match=r"(?s)head\.weight.*torch\.cat.*permute"):
            transform = {"model": lambda w, operation=operation: {"w": operation(w["head.weight"])}}
            relight.restore({"model": {}}, tmp_path / "saved", transform=transform)


def test_recipes_can_be_stored_and_forged_ones_are_refused():
    def fuse(w):
        return {"ab": torch.stack([w["a"].T, w["b"].T])[:, ::2].half()}

    weights = {"a": torch.randn(2, 4), "b": torch.randn(2, 4)}
    text = msgspec.json.encode(record(fuse, weights))
    recorded = msgspec.json.decode(text, type=dict[str, Recipe])
    assert torch.equal(read(recorded["ab"], weights)[0], fuse(weights)["ab"])
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(text.replace(b"[2,4]", b"[2,5]", 1), type=dict[str, Recipe])
