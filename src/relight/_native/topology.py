"""Finds out which ranks see the same folder, by leaving files in it. Host names wouldn't tell."""

import contextlib
import time

from relight._base.errors import StorageError
from relight._native import schema
from relight._ranks.wording import name_ranks
from relight._ranks.world import Meeting
from relight._storage import Folder

_PATIENCE = 5.0  # seconds, for a network file system to show another host's new file


def find_leaders(folder: Folder, meeting: Meeting, each_node: bool) -> list[int]:
    """Collective. For each rank, its leader: the first rank that sees the same folder under that path.

    Unless `each_node` is set, it is an error if the ranks don't all see one folder.
    """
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
        leader = world.rank
        if each_node:
            seen = folder.entries()
            leader = next((rank for rank, probe in enumerate(probes) if probe in seen), world.rank)
        elif _appears(folder, probes[0], min(_PATIENCE, world.timeout / 2)):
            leader = 0
        leaders = meeting.decide(leader, lambda answers: _judge(answers, folder, each_node), (StorageError,))
        return leaders or [0] * world.size
    finally:
        if writes:
            with contextlib.suppress(StorageError):
                folder.delete([probes[world.rank]])


def _judge(leaders: list[int], folder: Folder, each_node: bool) -> list[int] | None:
    """Checks the ranks' answers. The usual case of one folder for all is None, which keeps the reply small."""
    apart = [rank for rank, leader in enumerate(leaders) if leader != 0]
    if not apart:
        return None
    if not each_node:
        raise StorageError(
            f"{folder} isn't one folder for all ranks: what rank 0 writes there is not seen by {name_ranks(apart)}. "
            "Use a shared file system or an object store, or give a Checkpointer each_node=True."
        )
    if any(leaders[leader] != leader for leader in leaders):
        raise StorageError(f"The ranks disagree on who shares {folder}. Give each node a folder on its own disk.")
    return leaders


def _appears(folder: Folder, name: str, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not folder.stat(name):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
        folder.parent().entries()  # a listing makes NFS forget that a name was absent
        folder.entries()
    return True
