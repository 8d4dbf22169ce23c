"""The commit: every rank writes its files and its index, and only then is the root published."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from relight._base.checksums import digest
from relight._base.errors import StorageError
from relight._native import commits, schema
from relight._native.commits import Commit
from relight._native.file_writer import Earlier, Written, write_files
from relight._native.schema import Index, Reference, Root
from relight._native.stager import Staged
from relight._ranks.world import Meeting, OutcomeUnknown
from relight._source.metadata import Origin
from relight._storage import Folder, Lock


@dataclasses.dataclass(frozen=True, kw_only=True)
class Label:
    """What the root says, besides where things are."""

    attempt: str
    sequence: int
    step: int | None
    epoch: int | None
    metrics: Mapping[str, float]
    config: bytes
    history: list[dict[str, Any]]
    partial: bool = False
    set_aside: tuple[str, ...] = ()
    origin: Origin | None = None


class Destination(NamedTuple):
    folder: Folder
    nodes: Sequence[int]  # for each rank, the first that shares its folder: that one holds the lock, and publishes
    lock: Lock | None
    earlier: Sequence[Earlier] = ()


def commit(staged: Staged, label: Label, to: Destination, meeting: Meeting) -> tuple[Commit | None, Written]:
    """Returns when the checkpoint is durable on every node. The `Commit` goes to the ranks that published one."""
    rank, several = meeting.world.rank, len(set(to.nodes)) > 1
    receipts: list[Any] = []

    def collect(messages: list[Any]) -> list[Any] | None:
        receipts.extend(messages)
        return messages if several else None

    before = meeting.round
    try:
        with meeting:
            written, receipt = _write(staged, label.attempt, to, meeting)
            shared = meeting.decide(receipt, collect)
    except OutcomeUnknown:
        raise  # the root may be on its way, so the files stay
    except BaseException:
        if meeting.round == before:  # otherwise the receipts are in, and the root may be on its way
            commits.abandon(to.folder, label.attempt, rank)
        raise
    published = None
    with meeting:
        if to.lock:
            try:
                published = _publish(staged, label, to, _own(shared or receipts, to.nodes, rank), several)
            except BaseException:
                commits.abandon(to.folder, label.attempt)
                raise
        meeting.barrier()
    return published, written


def _write(staged: Staged, attempt: str, to: Destination, meeting: Meeting) -> tuple[Written, list[Any]]:
    rank, folder = meeting.world.rank, to.folder
    if staged.overlap:
        staged.overlap.run()
    numbers: dict[str, int] = {}
    packed = {}
    for file in staged.files:
        first = schema.data_name(file.component, attempt, rank, 0, staged.compress)
        numbers[first.lower()] = number = numbers.get(first.lower(), -1) + 1  # some file systems ignore case
        packed[schema.data_name(file.component, attempt, rank, number, staged.compress)] = file
    try:
        folder.create()
        written = write_files(folder, packed, staged.payload, staged.compress, to.earlier)
        index = encode_index(staged.trees, written.files)
        folder.write(schema.index_name(attempt, rank), index)
        if not to.lock:  # whoever publishes syncs then
            folder.sync()
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):  # a rank that failed first has cleared the folder away
            meeting.check()
        raise
    if staged.overlap:
        staged.overlap.check()
    size = len(index) + sum(file.stored_size for file in written.files)
    return written._replace(size=written.size + len(index)), [len(index), digest(index).hex(), size]


def encode_index(trees: Mapping[str, bytes], files: list[schema.File]) -> bytes:
    return msgspec.json.encode(Index({name: msgspec.Raw(tree) for name, tree in trees.items()}, files))


def _own(receipts: list[Any], nodes: Sequence[int], rank: int) -> dict[int, Any]:
    return {writer: receipt for writer, receipt in enumerate(receipts) if nodes[writer] == rank}


def make_root(staged: Staged, label: Label, receipts: Mapping[int, Any], world_size: int, layout: bytes | None) -> Root:
    return Root(
        features=(schema.COMPRESSION,) if staged.compress else (),
        attempt=label.attempt,
        sequence=label.sequence,
        time=time.time(),
        step=label.step,
        epoch=label.epoch,
        partial=label.partial,
        metrics=commits.stored_metrics(label.metrics),
        size=sum(size for _, _, size in receipts.values()) + len(layout or b""),
        world_size=world_size,
        components=staged.holders,
        indexes={writer: Reference(size, digest) for writer, (size, digest, _) in receipts.items()},
        layout=schema.reference(layout) if layout else None,
        set_aside=label.set_aside,
        config=msgspec.Raw(label.config),
        history=label.history,
        origin=label.origin,
    )


def _publish(staged: Staged, label: Label, to: Destination, receipts: Mapping[int, Any], several: bool) -> Commit:
    folder, layout = to.folder, msgspec.json.encode(staged.layout) if staged.layout else None
    assert to.lock
    if layout:
        folder.write(schema.index_name(label.attempt, None), layout)
    replacing = commits.root_bytes(folder)
    if several and isinstance(old := commits.find_commit(folder), Commit):
        # Nodes can't replace their roots at one instant. Until all have, the old one is what they have in common.
        folder.delete([schema.replaced_name(old.root.attempt)])
        folder.write(schema.replaced_name(old.root.attempt), old.data)
    root = make_root(staged, label, receipts, len(to.nodes), layout)
    folder.sync()
    to.lock.check()
    # The root goes last: readers take it to mean "whole".
    return commits.publish(folder, root, replacing)
