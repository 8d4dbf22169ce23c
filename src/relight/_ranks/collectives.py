"""The collectives behind `relight.distributed`, on the default process group or among XLA's replicas.

They share the group with training, so only the training thread may call them. Saves and restores use `world.py`.
"""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from relight._torch import xla

_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_HOST = torch.device("cpu")


def rank() -> int:
    """Returns this process's global rank. Under torchrun it is right even before the process group is up."""
    if _group_is_up():
        return dist.get_rank()
    if xla.replicas() > 1:
        return xla.ordinal(local=False)
    return int(os.environ.get("RANK") or 0)


def local_rank() -> int:
    """Returns the rank within this host. Where no launcher says what it is, all ranks are taken to share one host."""
    if xla.replicas() > 1:
        return xla.ordinal(local=True)
    variables = list(_LOCAL_RANK_VARIABLES)
    # Ranks that one Slurm task has spawned all inherit its numbers, which then say nothing about them.
    is_own_slurm_task = _group_is_up() and os.environ.get("SLURM_PROCID") == str(rank())
    if is_own_slurm_task:
        variables.append("SLURM_LOCALID")
    for variable in variables:
        if os.environ.get(variable):
            return int(os.environ[variable])
    return rank()


def carrier(backends: str, kind: str) -> str:
    """Returns the kind of device on which a group can best carry a tensor that lives on a device of `kind`.

    `backends` is the group's configuration, such as "cpu:gloo,cuda:nccl".
    """
    backend_by_kind = dict(pair.split(":", 1) for pair in backends.split(","))
    # Gloo claims to serve CUDA, but only copies through the host itself.
    is_served_directly = backend_by_kind.get(kind, "gloo") != "gloo"
    if is_served_directly:
        return kind
    if "cpu" in backend_by_kind:
        return "cpu"
    return next(iter(backend_by_kind))


def all_gather(data: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    """Returns every rank's flat `data`, whose lengths are `sizes`. The results are on the device that carried them."""
    if not any(sizes):
        return [data] * len(sizes)
    # The back ends want the same length from every rank.
    padding = max(sizes) - len(data)
    if padding:
        data = torch.cat([data, data.new_zeros(padding)])
    return [row[:size] for row, size in zip(_all_gather_rows(data), sizes, strict=True)]


def exchange(message: bytes) -> list[bytes]:
    """Returns every rank's message, in the order of the ranks. It returns only when all have called it."""
    own_size = torch.tensor([len(message)], dtype=torch.int32, device=_HOST)
    sizes = torch.cat(_all_gather_rows(own_size)).tolist()
    buffer = bytearray(message or b"\0")  # `frombuffer` refuses an empty buffer.
    data = torch.frombuffer(buffer, dtype=torch.uint8)[: len(message)]
    return [part.cpu().numpy().tobytes() for part in all_gather(data, sizes)]


def gather_numbers(numbers: Sequence[int], group: "dist.ProcessGroup") -> list[list[int]]:
    """Returns the numbers of every rank of `group`, in its order. All have to pass as many."""
    row = torch.tensor(numbers, dtype=torch.int64, device=_HOST)
    return [gathered.tolist() for gathered in _all_gather_rows(row, group)]


def _group_is_up() -> bool:
    return dist.is_available() and dist.is_initialized()


def _all_gather_rows(row: torch.Tensor, group: "dist.ProcessGroup | None" = None) -> list[torch.Tensor]:
    """Returns every rank's `row`. All of them must have the same length."""
    if not _group_is_up():
        return _all_gather_on_xla(row) if xla.replicas() > 1 else [row]
    kind = carrier(dist.get_backend_config(group), row.device.type)
    if kind == "xla":
        return _all_gather_on_xla(row)
    # A communicator belongs to one device of each rank, whichever device the tensor is on.
    bound_device = getattr(dist.group.WORLD, "bound_device_id", None)
    is_bound = bound_device is not None and bound_device.type == kind
    row = row.to(bound_device if is_bound else kind)
    rows = list(row.new_empty(dist.get_world_size(group), len(row)))
    dist.all_gather(rows, row, group)
    return rows


def _all_gather_on_xla(row: torch.Tensor) -> list[torch.Tensor]:
    return list(xla.all_gather(row).split(len(row)))
