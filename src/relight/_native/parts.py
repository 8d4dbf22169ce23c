"""Finds the parts of a checkpoint that several nodes wrote. Nothing here imports torch.

A *part* is one rank's index and data files. Each node's root lists only the parts of that node's ranks. So a step's
folder on a node is not the whole checkpoint, though it may hold *peer copies* of other nodes' parts. A mirror has a
`node-N` folder for each node.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Sequence

from relight._base.errors import CheckpointNotFoundError, CorruptCheckpointError
from relight._base.parallel import run_each
from relight._native import commits, schema
from relight._native.commits import Commit, Scan
from relight._storage import Folder


def beside(commit: Commit) -> list[Commit]:
    """The other roots in a node's step folder: those that it has replaced, and those of finished peer copies."""
    if commit.root.spans_nodes:
        return roots_in(commit.folder)
    return []


def roots_in(folder: Folder) -> list[Commit]:
    """Like `beside`, for a folder that need not have a root of its own."""
    names = folder.entries()
    found = []
    for name in names:
        attempt = schema.attempt_of(name)
        if attempt is None:
            continue
        writer = schema.peer_of(name)
        # A peer copy's index is written last.
        is_finished_copy = writer is not None and schema.index_name(attempt, writer) in names
        if is_finished_copy or name == schema.replaced_name(attempt):
            with contextlib.suppress(CorruptCheckpointError, CheckpointNotFoundError):
                found.append(commits.read_commit(folder, name))
    return found


def copies_of(commit: Commit) -> list[Commit]:
    """Every root that vouches for parts of this checkpoint and can be reached from it, with `commit` first."""
    if commit.joined_at:
        return [commit, *commit.others]
    return [commit, *(other for other in beside(commit) if _is_peer_copy_of(other, commit))]


def lost_ranks(world_size: int, copies: Iterable[tuple[Collection[int], Collection[int]]]) -> list[int]:
    """The ranks of each node of which some part is missing. Each copy gives its node's ranks, and those that it has."""
    copies = list(copies)
    found = {writer for _, writers in copies for writer in writers}
    present = {rank for node, _ in copies if found.issuperset(node) for rank in node}
    return [rank for rank in range(world_size) if rank not in present]


def is_complete(commit: Commit) -> bool:
    """Whether the part of every rank can be reached from `commit`."""
    if not commit.root.spans_nodes:
        return True
    return not lost_ranks(commit.root.world_size, ((copy.root.indexes, copy.writers) for copy in copies_of(commit)))


def scan(run: Folder) -> Scan:
    """What a reader finds in a run. Unlike `commits.scan`, it joins what the nodes' folders in a mirror hold."""
    top = commits.scan(run)
    if not top.nodes:
        return top
    scans = run_each(lambda folder, _: commits.scan(folder), top.nodes, run.threads)
    # A folder of that name with whole checkpoints in it is another run, which a user has named so.
    found = [commit for each in scans for commit in each.commits if commit.root.spans_nodes]
    if not found:
        return top
    unreadable = [*top.unreadable, *(folder for each in scans for folder in each.unreadable)]
    return Scan.of([*top.commits, *_join(found, run)], unreadable, top.rootless, top.nodes)


def find_step(folder: Folder) -> Commit | None:
    """The checkpoint that `folder` stands for, if it is a step in a mirror that only the nodes' folders have."""
    if schema.step_of(folder.name) is None:
        return None
    run = folder.parent()
    roots = [commits.find_commit(node.child(folder.name)) for node in commits.node_folders(run)]
    joined = _join([root for root in roots if isinstance(root, Commit) and root.root.spans_nodes], run)
    return max(joined, key=lambda commit: (is_complete(commit), commit.order()), default=None)


def arrived(found: Sequence[Commit]) -> list[Commit]:
    """Leaves out the checkpoints that only some nodes have copied to a mirror."""
    return [commit for commit in found if commit.joined_at is None or is_complete(commit)]


def newest(found: Sequence[Commit]) -> Commit:
    """The last of some checkpoints that has arrived, or else the last, whose tensors may all be there even so."""
    return next((commit for commit in reversed(found) if arrived([commit])), found[-1])


def _join(found: Sequence[Commit], run: Folder) -> list[Commit]:
    by_attempt: dict[str, list[Commit]] = {}
    for commit in found:
        by_attempt.setdefault(commit.root.attempt, []).append(commit)
    joined = []
    for attempt, copies in by_attempt.items():
        first = copies[0]
        if sum(len(copy.writers) for copy in copies) < first.root.world_size:
            # A node that lacks it may have replaced it with another save of that step, or have a copy on a peer.
            same_step = [other for other in found if other.root.step == first.root.step]
            copies += [root for other in same_step for root in beside(other) if root.root.attempt == attempt]
        joined.append(dataclasses.replace(first, others=tuple(copies[1:]), joined_at=run.path_of(first.folder.name)))
    return joined


def _is_peer_copy_of(other: Commit, commit: Commit) -> bool:
    return other.files is not None and other.root.attempt == commit.root.attempt
