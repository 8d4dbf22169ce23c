"""Which boxes of a distributed tensor this rank holds."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import torch
import torch.distributed as dist

from relight._base.boxes import Box, Shape
from relight._base.tree_codec import refuse
from relight._torch.wrappers import torch_bases

Runs = list[tuple[int, int]]  # (start, length) along one dimension, in local order


@dataclasses.dataclass(eq=False, slots=True)
class Sharded:
    """This rank's part of a tensor. Each view is of the live memory, in its box's shape; none is empty."""

    dtype: torch.dtype
    shape: Shape
    shards: list[tuple[Box, torch.Tensor]]
    family: int  # the lowest of the ranks that hold the tensor between them
    device: str
    identity: int | None = None  # the same for the names of one tied tensor, while this object lives
    origin: Any = None  # keeps what `identity` is the `id` of alive


def is_dtensor(value: Any) -> bool:
    return "DTensor" in torch_bases(type(value))


def as_sharded(value: Any, path: str) -> Sharded | None:
    if isinstance(value, Sharded):
        return value
    if is_dtensor(value):
        return _from_dtensor(value, path)
    if "ShardedTensor" in torch_bases(type(value)):
        shards = [
            (Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes)), shard.tensor.detach())
            for shard in value.local_shards()
            if shard.tensor.numel()
        ]
        device = shards[0][1].device.type if shards else "cpu"
        return Sharded(value.dtype, tuple(value.size()), shards, family_of(value._process_group), device)
    return None


def family_of(group: Any) -> int:
    return min(dist.get_process_group_ranks(group or dist.group.WORLD))


def _from_dtensor(tensor: Any, path: str) -> Sharded:
    mesh, shape, local = tensor.device_mesh, tuple(tensor.shape), tensor._local_tensor.detach()
    if hasattr(local, "wait"):  # the result of a collective that is still running
        local = local.wait()
    if type(local) is not torch.Tensor:
        refuse(path, f"a DTensor of {type(local).__qualname__}", "Save plain tensors inside DTensors.")
    cuts = []
    for placement in tensor.placements:
        if hasattr(placement, "dim"):
            cuts.append((placement.dim % len(shape), int(getattr(placement, "split_factor", 1))))
        elif placement.is_replicate():
            cuts.append((-1, 1))
        else:
            refuse(path, f"a DTensor placed as {placement}", "Redistribute it to Shard or Replicate first.")
    coordinate, shards = mesh.get_coordinate(), []
    if coordinate is not None:
        placed = local_boxes(shape, tuple(mesh.shape), tuple(coordinate), tuple(cuts))
        if sum(box.numel for box, _ in placed) != local.numel() or not all(at.fits(local.shape) for _, at in placed):
            refuse(path, f"a DTensor whose local shape {list(local.shape)} doesn't follow from its placements", " ")
        shards = [(box, local if len(placed) == 1 else local[at.slices()]) for box, at in placed]
    return Sharded(tensor.dtype, shape, shards, _lowest_rank(mesh), mesh.device_type, id(tensor), tensor)


@functools.lru_cache(maxsize=16)
def _lowest_rank(mesh: Any) -> int:
    return int(mesh.mesh.min())


@functools.lru_cache(maxsize=1024)
def local_boxes(
    shape: Shape, mesh: Shape, coordinate: Shape, cuts: tuple[tuple[int, int], ...]
) -> list[tuple[Box, Box]]:
    """Each global box that a rank holds, with its place in the local tensor.

    `cuts` has, for each dimension of the mesh, the tensor's dimension that it shards (or -1) and its split factor.
    """
    per_dim = []
    for dim, length in enumerate(shape):
        runs = [(0, length)]
        steps = [(mesh[m], coordinate[m], factor) for m, (cut, factor) in enumerate(cuts) if cut == dim]
        while steps:
            count, which, factor = steps.pop(0)
            if factor > 1 and factor == math.prod(later for later, _, _ in steps):
                steps.append((count, which, 1))  # how FSDP2 says that tensor parallelism cut first
            else:
                runs = [run for part in range(factor) for run in _chunk(_chunk(runs, factor, part), count, which)]
        starts = itertools.accumulate((size for _, size in runs), initial=0)
        per_dim.append([(start, at, size) for (start, size), at in zip(runs, starts, strict=False) if size])
    placed = []
    for corner in itertools.product(*per_dim):
        offset, at, size = (tuple(run[field] for run in corner) for field in range(3))
        placed.append((Box(offset, size), Box(at, size)))
    return placed


def _chunk(runs: Runs, count: int, which: int) -> Runs:
    """What `torch.chunk` gives piece `which` of the runs laid end to end."""
    size = -(-sum(length for _, length in runs) // count)
    first, last, taken = which * size, (which + 1) * size, []
    for start, length in runs:
        if max(first, 0) < min(last, length):
            taken.append((start + max(first, 0), min(last, length) - max(first, 0)))
        first, last = first - length, last - length
    return taken


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is torch.Tensor or not is_dtensor(tensor):
        return tensor
    local: torch.Tensor = tensor._local_tensor  # type: ignore[attr-defined]
    return local


def distribute_like(like: Any, local: torch.Tensor, replicate: bool = False) -> torch.Tensor:
    """A DTensor on the mesh of `like`: placed as it is, or whole on every rank. No collective runs."""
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
