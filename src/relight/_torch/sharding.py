"""Works out which boxes of a DTensor or a `ShardedTensor` this rank holds, without any collective."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from relight._base.boxes import Box, Shape
from relight._base.tree_codec import refuse
from relight._torch.wrappers import torch_bases

_REPLICATED = -1  # This stands in a cut for the tensor's dimension, where a dimension of the mesh shards none.


@dataclasses.dataclass(eq=False, slots=True)
class Sharded:
    """This rank's part of a tensor that several ranks hold between them, whichever library has sharded it.

    Attributes:
        dtype: The dtype of the tensor.
        shape: The shape of the whole tensor.
        shards: Each box that this rank holds, with a view of the live memory in the shape of that box. None is empty.
        family: The lowest of the ranks that hold the tensor between them (see `family_of`).
        device: The kind of device that the shards are on, such as "cuda".
        identity: A number that is the same under every name of one tied tensor, for as long as this object lives.
        origin: The object whose `id` is `identity`. Holding it keeps that id from being reused.
    """

    dtype: torch.dtype
    shape: Shape
    shards: list[tuple[Box, torch.Tensor]]
    family: int
    device: str
    identity: int | None = None
    origin: Any = None


class PlacedBox(NamedTuple):
    """A box that a rank holds: where it is in the whole tensor, and where in the rank's local tensor."""

    in_whole: Box
    in_local: Box


class _Stretch(NamedTuple):
    """Consecutive indices along one dimension of the whole tensor."""

    start: int
    length: int


class _Split(NamedTuple):
    """How one dimension of the mesh shards a dimension of the tensor."""

    pieces: int
    own_piece: int
    factor: int  # Above 1, the tensor's dimension is first cut into this many parts, and each of them is sharded.


def is_dtensor(value: Any) -> bool:
    return "DTensor" in torch_bases(type(value))


def as_sharded(value: Any, path: str) -> Sharded | None:
    """Returns this rank's part of a distributed tensor, or None for any other value. `path` is for errors."""
    if isinstance(value, Sharded):
        return value
    if is_dtensor(value):
        return _from_dtensor(value, path)
    if "ShardedTensor" in torch_bases(type(value)):
        return _from_sharded_tensor(value)
    return None


def family_of(group: "dist.ProcessGroup | None") -> int:
    """Returns the number by which a group's ranks are known as a *family*, which is the lowest of their global ranks.

    A family is a set of ranks that are known to hold parts, or copies, of one and the same tensor. Another family,
    such as another stage of a pipeline, may have different values under the same name.
    """
    return min(dist.get_process_group_ranks(group or dist.group.WORLD))


def _from_sharded_tensor(tensor: Any) -> Sharded:
    shards: list[tuple[Box, torch.Tensor]] = []
    device = "cpu"
    for shard in tensor.local_shards():
        if not shard.tensor.numel():
            continue
        if not shards:
            device = shard.tensor.device.type
        box = Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes))
        shards.append((box, shard.tensor.detach()))
    return Sharded(tensor.dtype, tuple(tensor.size()), shards, family_of(tensor._process_group), device)


def _from_dtensor(tensor: Any, path: str) -> Sharded:
    mesh = tensor.device_mesh
    shape = tuple(tensor.shape)
    local = tensor._local_tensor.detach()
    if hasattr(local, "wait"):  # It is the result of a collective that is still running.
        local = local.wait()
    if type(local) is not torch.Tensor:
        refuse(path, f"a DTensor of {type(local).__qualname__}", "Save plain tensors inside DTensors.")
    cuts = _cuts_of(tensor.placements, len(shape), path)
    coordinate = mesh.get_coordinate()
    shards = []
    if coordinate is not None:  # A rank outside the mesh holds nothing.
        placed = local_boxes(shape, tuple(mesh.shape), tuple(coordinate), cuts)
        shards = _views_of(local, placed, path)
    # With FSDP2's CPU offload, the shards aren't where the mesh is.
    device = mesh.device_type if local.is_meta else local.device.type
    return Sharded(tensor.dtype, shape, shards, _lowest_rank(mesh), device, id(tensor), tensor)


def _cuts_of(placements: Sequence[Any], ndim: int, path: str) -> tuple[tuple[int, int], ...]:
    """Returns a DTensor's placements in the form that `local_boxes` takes."""
    cuts = []
    for placement in placements:
        if hasattr(placement, "dim"):
            cuts.append((placement.dim % ndim, int(getattr(placement, "split_factor", 1))))
        elif placement.is_replicate():
            cuts.append((_REPLICATED, 1))
        else:
            refuse(path, f"a DTensor placed as {placement}", "Redistribute it to Shard or Replicate first.")
    return tuple(cuts)


def _views_of(local: torch.Tensor, placed: list[PlacedBox], path: str) -> list[tuple[Box, torch.Tensor]]:
    """Pairs each box with its part of the local tensor, after checking that the boxes account for all of that."""
    has_expected_size = sum(box.in_whole.numel for box in placed) == local.numel()
    if not has_expected_size or not all(box.in_local.fits(local.shape) for box in placed):
        # There is no advice to give, and an empty string would bring the default one.
        refuse(path, f"a DTensor whose local shape {list(local.shape)} doesn't follow from its placements", " ")
    if len(placed) == 1:
        return [(placed[0].in_whole, local)]
    return [(box.in_whole, local[box.in_local.slices()]) for box in placed]


@functools.lru_cache(maxsize=16)
def _lowest_rank(mesh: Any) -> int:
    return int(mesh.mesh.min())


@functools.lru_cache(maxsize=1024)
def local_boxes(shape: Shape, mesh: Shape, coordinate: Shape, cuts: tuple[tuple[int, int], ...]) -> list[PlacedBox]:
    """Returns the boxes of a DTensor that one rank holds. The list is cached, so don't change it.

    There is usually one box. A strided placement gives several, and a rank whose shard is empty has none.

    Args:
        shape: The shape of the whole tensor.
        mesh: The shape of the device mesh.
        coordinate: The rank's place in the mesh.
        cuts: For each dimension of the mesh, the tensor's dimension that it shards (or -1), and its split factor.
    """
    # Along each dimension, the rank holds some runs of indices, which lie end to end in its local tensor.
    choices_by_dim = []
    for dim, length in enumerate(shape):
        splits = [
            _Split(mesh[mesh_dim], coordinate[mesh_dim], factor)
            for mesh_dim, (sharded_dim, factor) in enumerate(cuts)
            if sharded_dim == dim
        ]
        choices = []
        local_start = 0
        for run in _own_runs(length, splits):
            if run.length:
                choices.append((run, local_start))
            local_start += run.length
        choices_by_dim.append(choices)

    # Every way to choose one run in each dimension is a box.
    placed = []
    for chosen in itertools.product(*choices_by_dim):
        size = tuple(run.length for run, _ in chosen)
        offset = tuple(run.start for run, _ in chosen)
        local_offset = tuple(local_start for _, local_start in chosen)
        placed.append(PlacedBox(Box(offset, size), Box(local_offset, size)))
    return placed


def _own_runs(length: int, splits: list[_Split]) -> list[_Stretch]:
    """Returns the indices that a rank keeps of a dimension after all its splits, in their local order."""
    runs = [_Stretch(0, length)]
    pending = list(splits)
    while pending:
        split = pending.pop(0)
        later_pieces = math.prod(later.pieces for later in pending)
        if split.factor > 1 and split.factor == later_pieces:
            # This is how FSDP2 says that tensor parallelism made the later splits first, and that it came last.
            pending.append(split._replace(factor=1))
            continue
        parts = [_chunk(runs, split.factor, index) for index in range(split.factor)]
        runs = [run for part in parts for run in _chunk(part, split.pieces, split.own_piece)]
    return runs


def _chunk(runs: list[_Stretch], pieces: int, which: int) -> list[_Stretch]:
    """Lays the runs end to end, cuts them into `pieces` as `torch.chunk` would, and returns piece number `which`."""
    total = sum(run.length for run in runs)
    piece_length = (total + pieces - 1) // pieces
    piece_start = which * piece_length
    piece_stop = piece_start + piece_length
    taken = []
    passed = 0
    for run in runs:
        start_in_run = max(piece_start - passed, 0)
        stop_in_run = min(piece_stop - passed, run.length)
        if start_in_run < stop_in_run:
            taken.append(_Stretch(run.start + start_in_run, stop_in_run - start_in_run))
        passed += run.length
    return taken


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the local tensor of a DTensor. Any other tensor is returned as it is."""
    if type(tensor) is torch.Tensor or not is_dtensor(tensor):
        return tensor
    local: torch.Tensor = tensor._local_tensor  # type: ignore[attr-defined]
    return local


def distribute_like(like: Any, local: torch.Tensor, replicate: bool = False) -> torch.Tensor:
    """Makes a DTensor of `local` on the mesh of the DTensor `like`, without any collective.

    It is placed as `like` is. With `replicate=True`, `local` is instead the whole tensor on every rank.
    """
    # These are slow to import, and a program that has a DTensor has already done so.
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    mesh = like.device_mesh
    if replicate:
        spec = DTensorSpec(mesh, (Replicate(),) * mesh.ndim, TensorMeta(local.shape, local.stride(), local.dtype))
    elif local.dtype == like.dtype:
        spec = like._spec
    else:
        spec = DTensorSpec(mesh, like.placements, TensorMeta(like.shape, like.stride(), local.dtype))
    return DTensor(local, spec, requires_grad=False)
