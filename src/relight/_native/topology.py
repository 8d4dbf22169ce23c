"""Finds out which ranks see the same folder, by leaving files in it. Host names wouldn't tell."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from relight._base import errors
from relight._base.errors import CheckpointError, StorageError
from relight._native import schema
from relight._ranks.wording import name_ranks, sendable_text
from relight._ranks.world import Meeting, public_class_name
from relight._storage import Folder

R = TypeVar("R")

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


def on_leaders(
    meeting: Meeting, leaders: Sequence[int] | None, work: Callable[[], Any], judge: Callable[[dict[int, Any]], R]
) -> R:
    """Collective. Runs `work` on each leader, and `judge` on their results. A leader's error is raised on every rank.

    With None for `leaders`, rank 0 is the only one.
    """
    rank = meeting.world.rank
    if meeting.world.size == 1:
        return judge({0: work()})
    message = None
    if rank == (leaders[rank] if leaders else 0):
        try:
            message = [None, work()]
        except CheckpointError as error:
            message = [public_class_name(error), f"{sendable_text(error)} (On rank {rank}.)"]

    def collect(messages: list[Any]) -> R:
        results = {}
        for leader, sent in enumerate(messages):
            if sent:
                error_class, result = sent
                if error_class:
                    raise getattr(errors, error_class)(result)
                results[leader] = result
        return judge(results)

    return meeting.decide(message, collect, (CheckpointError,))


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
