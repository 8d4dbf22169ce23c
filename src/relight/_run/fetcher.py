"""Opens a checkpoint whose parts may be in any place of any node."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Self

from relight._base.errors import CheckpointNotFoundError
from relight._native import commits, schema
from relight._native.commits import Commit
from relight._native.copy_set import Copy, CopySet
from relight._native.peer_files import PeerFiles
from relight._ranks.world import Meeting
from relight._run.resume_candidates import Candidate, Portion, RootLocation
from relight._run.sites import Site
from relight._storage import Folder


class Fetcher:
    """Serves this node's places to the other ranks for the length of a resume, and reads from theirs.

    Every rank makes one between the same two rounds of the meeting. None may leave the `with` until a round has shown
    that the others have finished reading.
    """

    def __init__(self, sites: Sequence[Site], meeting: Meeting) -> None:
        self._sites = sites
        self._rank = meeting.world.rank
        self._files: PeerFiles | None = None
        if any(any(site.leaders) for site in sites):
            self._files = PeerFiles(meeting, "resume", [site.folder for site in sites])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._files:
            self._files.close()

    def copies_of(self, candidate: Candidate) -> CopySet:
        """The copies of its parts, nearest first. None of them has been read yet."""
        everyone = range(candidate.world_size)
        copies = [
            Copy(
                portion.node or everyone,
                portion.writers or everyone,
                functools.partial(self._read_root, portion, candidate.attempt),
            )
            for portion in nearest_first(candidate.portions, self._sites, self._rank)
        ]
        return CopySet(copies, candidate.world_size)

    def _read_root(self, portion: Portion, attempt: str) -> Commit:
        location = portion.location
        site = self._sites[location.place]
        if site.leaders[self._rank] == location.leader:
            return _read_below(site.folder, location, attempt)
        if site.may_be_shared:
            with contextlib.suppress(CheckpointNotFoundError):
                commit = _read_below(site.folder, location, attempt)
                # On a disk of this node's own, that path may lead to other ranks' parts of the same checkpoint.
                if not portion.node or set(commit.root.indexes) == set(portion.node):
                    return commit
        assert self._files
        node = [rank for rank, leader in enumerate(site.leaders) if leader == location.leader]
        return _read_below(self._files.folder(node[self._rank % len(node)], location.place), location, attempt)


def nearest_first(portions: Sequence[Portion], sites: Sequence[Site], rank: int) -> list[Portion]:
    """A nearer place comes first, and in a place the rank's own node. Nodes spread their reading over the others."""

    def distance(portion: Portion) -> tuple[int, bool, bool, bool, int]:
        location = portion.location
        leaders = sites[location.place].leaders
        is_elsewhere = location.leader != leaders[rank]
        is_peer_copy = schema.peer_of(location.name) is not None
        lacks_own_part = bool(portion.writers) and rank not in portion.writers
        nodes_on = (location.leader - leaders[rank]) % len(leaders)
        return location.place, is_elsewhere, is_peer_copy, lacks_own_part, nodes_on

    return sorted(portions, key=distance)


def _read_below(folder: Folder, location: RootLocation, attempt: str) -> Commit:
    for name in location.path:
        folder = folder.child(name)
    commit = commits.read_commit(folder, location.name)
    if commit.root.attempt != attempt:
        raise CheckpointNotFoundError(f"{folder} was replaced while the run was resuming from it.")
    return commit
