"""Finds out which ranks see the same folder, by leaving files in it. Host names wouldn't tell."""

import contextlib
import time

from relight._base.errors import StorageError
from relight._native import schema
from relight._ranks.wording import name_ranks
from relight._ranks.world import Meeting
from relight._storage import Folder

_PATIENCE = 5.0  # seconds, for a network file system to show another host's new file


def find_nodes(folder: Folder, meeting: Meeting, each_node: bool) -> list[int]:
    """For each rank, the first rank that sees its folder."""
    world = meeting.world
    if world.size == 1:
        return [0]
    attempt = meeting.ask_first(schema.new_attempt)
    probes = [schema.probe_name(attempt, rank) for rank in range(world.size)]
    writes = each_node or world.rank == 0
    if writes:
        folder.create()
        folder.write(probes[world.rank], b"")
    try:
        meeting.barrier()
        if each_node:
            seen = folder.entries()
            first = next((rank for rank, probe in enumerate(probes) if probe in seen), world.rank)
        else:
            first = 0 if _appears(folder, probes[0], min(_PATIENCE, world.timeout / 2)) else world.rank

        def judge(nodes: list[int]) -> list[int] | None:
            if not each_node and any(nodes):
                raise StorageError(
                    f"{folder} isn't one folder for all ranks: what rank 0 writes there is not seen by "
                    f"{name_ranks([rank for rank, node in enumerate(nodes) if node])}. Use a shared file system or an "
                    "object store, or give a Checkpointer each_node=True."
                )
            if any(nodes[node] != node for node in nodes):
                raise StorageError(
                    f"The ranks disagree on who shares {folder}. Give each node a folder on its own disk."
                )
            return nodes if any(nodes) else None

        return meeting.decide(first, judge, (StorageError,)) or [0] * world.size
    finally:
        if writes:
            with contextlib.suppress(StorageError):
                folder.delete([probes[world.rank]])


def _appears(folder: Folder, name: str, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not folder.stat(name):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
        folder.parent().entries()  # a listing makes NFS forget that a name was absent
        folder.entries()
    return True
