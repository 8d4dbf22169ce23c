"""Box geometry against plain slicing, and against real DTensors."""

import itertools
import math
import tempfile
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st
from support.layouts import mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import relight
from relight._base.boxes import Box, boxes_of_range, slabs, tiles
from relight._source.read_scheduler import read_requests
from relight._source.stored_tensors import DataFile, Piece, Request, StoredTensor
from relight._storage import locate
from relight._torch.sharding import local_boxes

shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


def numbered(shape):
    return torch.arange(math.prod(shape), dtype=torch.int32).view(shape)


def elements(shape, boxes):
    return [n for box in boxes for n in numbered(shape)[box.slices()].flatten().tolist()]


@st.composite
def boxes_in(draw, shape):
    spans = [sorted(draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in shape]
    return Box(tuple(a for a, _ in spans), tuple(b - a for a, b in spans))


@st.composite
def grids(draw, shape):
    edges = [sorted(draw(st.sets(st.integers(0, n), max_size=2)) | {0, n}) for n in shape]
    cells = itertools.product(*map(itertools.pairwise, edges))
    return [Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in cells]


@given(shapes, st.data())
def test_overlap_holds_the_common_elements(shape, data):
    a, b = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    common = sorted(set(elements(shape, [a])) & set(elements(shape, [b])))
    assert elements(shape, filter(None, [a.overlap(b)])) == common


@given(shapes, st.data())
def test_range_and_slabs_keep_every_element_in_order(shape, data):
    (start,), (count,) = data.draw(boxes_in((math.prod(shape),)))
    assert elements(shape, boxes_of_range(shape, start, start + count)) == list(range(start, start + count))
    box, limit = data.draw(boxes_in(shape)), data.draw(st.integers(1, 50))
    assert elements(shape, slabs(box, limit)) == elements(shape, [box])
    assert all(slab.numel <= limit for slab in slabs(box, limit))


@given(shapes, st.data())
def test_tiles_means_each_element_once(shape, data):
    parts = data.draw(grids(shape))
    assert tiles(parts, Box.whole(shape))
    # Moving a part keeps the volume right.
    offset = tuple(data.draw(st.integers(0, n - size)) for n, size in zip(shape, parts[0].size, strict=True))
    for others in ([Box(offset, parts[0].size), *parts[1:]], parts[1:], [*parts, data.draw(boxes_in(shape))]):
        assert tiles(others, Box.whole(shape)) == (sorted(elements(shape, others)) == list(range(math.prod(shape))))


@given(shapes.filter(len), st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple), st.data())
def test_any_placement_is_cut_into_boxes_that_cover_the_tensor(shape, sizes, data):
    cuts = tuple((data.draw(st.integers(0, len(shape) - 1)), data.draw(st.integers(1, 3))) for _ in sizes)
    coordinates = itertools.product(*map(range, sizes))
    boxes = [box for at in coordinates for box, _ in local_boxes(shape, sizes, at, cuts)]
    assert sorted(elements(shape, boxes)) == list(range(math.prod(shape)))


class Pieces(StoredTensor):
    def __init__(self, shape, pieces):
        self.dtype, self.shape, self._pieces = torch.int32, shape, pieces

    def boxes(self):
        return [piece.box for piece in self._pieces]

    def pieces(self, box):
        return self._pieces


@given(shapes, st.data())
def test_reading_any_box_from_any_pieces_is_slicing(shape, data):
    values, grid, wanted = numbered(shape), data.draw(grids(shape)), data.draw(boxes_in(shape))
    with tempfile.TemporaryDirectory() as scratch:
        folder = locate(scratch, None)
        folder.read_size = 4096  # with the gap, pieces straddle two reads
        content, places = bytes(data.draw(st.integers(3800, 4096))), []
        for box in grid:
            places.append((box, len(content)))
            content += values[box.slices()].numpy().tobytes()
        Path(scratch, "data").write_bytes(content)
        file = DataFile(folder, "data", len(content))
        stored = Pieces(shape, [Piece(box, file, at) for box, at in places])
        order = data.draw(st.permutations(range(len(shape))))
        target = torch.empty_permuted(wanted.size, order, dtype=data.draw(st.sampled_from([torch.int32, torch.int64])))
        read_requests([Request(stored, wanted, target.fill_(-1))])
    assert torch.equal(target.int(), values[wanted.slices()])


def test_every_placement_of_a_real_dtensor_saves_and_restores(ranks, tmp_path):
    def job():
        from torch.distributed.tensor.placement_types import _StridedShard

        line, grid = mesh(data=4), mesh(a=2, b=2)
        plain = [Replicate(), Shard(0), Shard(1)]
        ways = [(line, [one]) for one in plain] + [(grid, pair) for pair in itertools.product(plain, repeat=2)]
        cases = [(shape, *way) for shape in ((1, 1), (3, 5), (9, 2), (0, 3)) for way in ways]
        strided = [(grid, [_StridedShard(dim, split_factor=2), Shard(dim)]) for dim in (0, 1)]
        strided += [(line, [_StridedShard(0, split_factor=2)]), (grid, [_StridedShard(0, split_factor=2), Shard(1)])]
        cases += [((16, 8), *way) for way in strided]

        def spread(fill):
            return [distribute_tensor(fill(shape), *way, src_data_rank=None) for shape, *way in cases]

        saved, expected = spread(numbered), [numbered(shape) for shape, _, _ in cases]
        relight.save({"x": saved}, tmp_path / "sharded")
        relight.save({"x": expected}, tmp_path / "whole")
        assert all(map(torch.equal, relight.load(tmp_path / "sharded")["x"], expected))
        for name in ("sharded", "whole"):
            live = spread(lambda shape: numbered(shape) * 0 - 1)
            relight.restore({"x": live}, tmp_path / name)
            assert all(torch.equal(a.to_local(), b.to_local()) for a, b in zip(live, saved, strict=True))

    ranks.run(4, job)


def test_fsdp2_over_tensor_parallel_cuts_uneven_rows_as_torch_does(ranks, tmp_path):
    def job():
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        grid = mesh(data=2, tensor=2)
        torch.manual_seed(0)
        layers = torch.nn.ModuleList(torch.nn.Linear(3, rows) for rows in (2, 5, 6, 7, 10, 13))
        expected = {key: value.clone() for key, value in layers.state_dict().items()}
        for layer in layers:
            fully_shard(parallelize_module(layer, grid["tensor"], ColwiseParallel()), mesh=grid["data"])
        relight.save({"model": layers}, tmp_path)
        stored = relight.load(tmp_path)["model"]
        assert all(torch.equal(stored[key], value) for key, value in expected.items())

    ranks.run(4, job)
