"""Collectives for the training loop, on its own group or XLA's replicas. Saves coordinate apart from these."""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from relight._torch import xla

_LOCAL_RANK_VARIABLES: Sequence[str] = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_HOST = torch.device("cpu")


def _group_is_up() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """Also right under torchrun before the process group is up."""
    if _group_is_up():
        return dist.get_rank()
    return xla.ordinal(local=False) if xla.replicas() > 1 else int(os.environ.get("RANK") or 0)


def local_rank() -> int:
    """The rank within this host. Where no launcher says, all ranks are taken to share one."""
    if xla.replicas() > 1:
        return xla.ordinal(local=True)
    names = _LOCAL_RANK_VARIABLES
    if not _group_is_up() or os.environ.get("SLURM_PROCID") != str(rank()):
        names = names[:-1]  # Ranks that one Slurm task has spawned all inherit its number.
    return next((int(os.environ[name]) for name in names if os.environ.get(name)), rank())


def carrier(backends: str, kind: str) -> str:
    """The kind of device on which a group such as `"cuda:nccl"` carries a tensor that lives on `kind`."""
    table = dict(pair.split(":", 1) for pair in backends.split(","))
    # Gloo claims to serve CUDA, but only copies through the host itself.
    if table.get(kind, "gloo") != "gloo":
        return kind
    return "cpu" if "cpu" in table else next(iter(table))


def all_gather(data: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    """Every rank's flat `data`, whose lengths are `sizes`. The parts are on the device that carried them."""
    if not any(sizes):
        return [data] * len(sizes)
    row = data if len(data) == max(sizes) else torch.cat([data, data.new_zeros(max(sizes) - len(data))])
    return [part[:size] for part, size in zip(_all_gather_rows(row), sizes, strict=True)]


def exchange(message: bytes) -> list[bytes]:
    """Every rank's message, by rank. It returns only when all have called it."""
    sizes = torch.cat(_all_gather_rows(torch.tensor([len(message)], dtype=torch.int32, device=_HOST))).tolist()
    data = torch.frombuffer(bytearray(message or b"\0"), dtype=torch.uint8)[: len(message)]
    return [part.cpu().numpy().tobytes() for part in all_gather(data, sizes)]


def _all_gather_rows(row: torch.Tensor) -> list[torch.Tensor]:
    if not _group_is_up():
        return list(xla.all_gather(row).split(len(row))) if xla.replicas() > 1 else [row]
    kind = carrier(dist.get_backend_config(), row.device.type)
    if kind == "xla":
        return list(xla.all_gather(row).split(len(row)))
    # A communicator belongs to one device of each rank, whichever device the tensor is on.
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    row = row.to(bound if bound is not None and bound.type == kind else kind)
    rows = list(row.new_empty(dist.get_world_size(), len(row)))
    dist.all_gather(rows, row)
    return rows
