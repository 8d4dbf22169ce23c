"""The commit: every rank writes its files and its index, and only then is the root published."""

import collections
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from relight._base.checksums import digest
from relight._base.errors import RunConflictError, StorageError
from relight._native import commits, deleter, partitioner, plain_files, schema
from relight._native.commits import Commit
from relight._native.file_packer import PackedFile
from relight._native.file_writer import EarlierFile, Written, write_files
from relight._native.ledger import Ledger
from relight._native.lineage import Lineage
from relight._native.schema import Holders, Index, Reference, Root
from relight._native.stager import Staged
from relight._ranks.world import Meeting, OutcomeUnknown
from relight._source.metadata import FILES, Origin
from relight._storage import Folder

_NAMED_PARAMETERS = 3  # A root names only the first few that are non-finite.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Label:
    """What a checkpoint says about the training that it comes from. It ends up in the root.

    Attributes:
        plain_files: Gives the files to put beside the checkpoint for other tools. Each leader calls it just before it
            publishes the root. In a run, such a checkpoint's folder is named as Hugging Face's Trainer names it.
    """

    step: int | None = None
    epoch: int | None = None
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    config: bytes = b"null"  # already encoded as JSON
    history: Sequence[Mapping[str, Any]] = ()
    partial: bool = False
    origin: Origin | None = None
    plain_files: Callable[[Commit], Mapping[str, bytes]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Destination:
    """A folder that has been reserved for one save, and that save's place among the others.

    Attributes:
        leaders: For each rank, the first rank that sees the same folder. A leader holds the lock and publishes.
        ledger: What holds the lock that guards the folder, on a leader. It is None on the other ranks.
        attempt: The random name that marks every file of this save.
        sequence: The position of this save in the order of commits.
        lineage: What belongs to the run, and what it has left behind.
        inherited_metrics: Those of the checkpoint that this one replaces. The label's own take precedence.
    """

    folder: Folder
    leaders: Sequence[int]
    ledger: Ledger | None
    attempt: str
    sequence: int
    lineage: Lineage = dataclasses.field(default_factory=Lineage)
    inherited_metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def spans_nodes(self) -> bool:
        """Whether the ranks write into more than one folder."""
        return len(set(self.leaders)) > 1


class Receipt(NamedTuple):
    """A rank's word that its files are durable."""

    index_size: int
    index_digest: str
    total_size: int  # of the index and the data files
    non_finite: Sequence[str] = ()  # some of the parameters in them that hold NaN or infinity


class Receipts(NamedTuple):
    """What a leader needs to know of all ranks to publish a root."""

    by_rank: Sequence[Receipt]
    alike: Mapping[str, Holders] = {}  # as in the root


def commit(
    staged: Staged, label: Label, to: Destination, meeting: Meeting, earlier: Sequence[EarlierFile] = ()
) -> tuple[Commit | None, Written]:
    """Writes this rank's part of a checkpoint, and returns when the whole of it is durable on every node.

    Only a rank that published a root gets a `Commit`. Data files that equal one of `earlier` are linked to it.
    """
    rank = meeting.world.rank
    first_round = meeting.round
    try:
        with meeting:
            written, receipt = _write_own_files(staged, to, meeting, earlier)
            receipts = _exchange_receipts(receipt, staged, to, meeting)
    except OutcomeUnknown:
        raise  # A leader may have every receipt and be about to publish, so the files must stay.
    except BaseException:
        if meeting.round == first_round:  # Once that round has succeeded, the same holds.
            deleter.withdraw(to.folder, to.attempt, rank)
        raise

    published = None
    with meeting:
        if to.ledger:
            try:
                published = publish_root(staged, label, to, receipts, rank)
            except BaseException:
                deleter.withdraw(to.folder, to.attempt)
                raise
        meeting.barrier()
    return published, written


def encode_index(trees: Mapping[str, bytes], files: list[schema.File]) -> bytes:
    """One rank's index, from the encoded trees that it stores and the data files that it wrote."""
    return msgspec.json.encode(Index({name: msgspec.Raw(tree) for name, tree in trees.items()}, files))


def publish_root(staged: Staged, label: Label, to: Destination, receipts: Receipts, rank: int) -> Commit:
    """Makes the files in this leader's folder a checkpoint."""
    ledger = to.ledger
    assert ledger
    folder = to.folder
    layout = None
    if staged.layout:
        layout = msgspec.json.encode(staged.layout)
        folder.write(schema.index_name(to.attempt, None), layout)
    if to.spans_nodes:
        commits.keep_replaced_root(folder)
    root = _make_root(staged, label, to, receipts, rank, layout)
    if label.plain_files:
        ledger.check()
        plain_files.write(folder, to.attempt, label.plain_files(Commit(folder, root, schema.encode_root(root))))
    folder.sync()

    def check() -> None:
        ledger.check()
        if ledger.was_retaken and commits.size_of_files(folder, root.attempt) != root.size:
            raise RunConflictError(f"Another process deleted files of {folder} while they were being written.")

    # The root goes last: readers take it to mean "whole".
    return commits.publish_as_owner(folder, root, check)


def _write_own_files(
    staged: Staged, to: Destination, meeting: Meeting, earlier: Sequence[EarlierFile]
) -> tuple[Written, Receipt]:
    rank = meeting.world.rank
    folder = to.folder
    try:
        with staged.copying() as payload:
            folder.create()
            named_files = _name_files(staged, to.attempt, rank)
            written = write_files(folder, named_files, payload, staged.health, staged.compress, earlier)
        index = encode_index(staged.trees, written.files)
        folder.write(schema.index_name(to.attempt, rank), index)
        if not to.ledger:  # A leader syncs the folder just before it publishes.
            folder.sync()
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            meeting.check()  # A rank that failed first has cleared the folder away, and its error is the real one.
        raise
    if staged.overlap:
        staged.overlap.check()

    total_size = len(index) + sum(file.stored_size for file in written.files)
    receipt = Receipt(len(index), digest(index).hex(), total_size, written.non_finite[:_NAMED_PARAMETERS])
    return written._replace(size=written.size + len(index)), receipt


def _name_files(staged: Staged, attempt: str, rank: int) -> dict[str, PackedFile]:
    """Numbers the files whose names would otherwise be the same, also on a file system that ignores case."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for file in staged.files:
        first_name = schema.data_name(file.component, attempt, rank, 0, staged.compress).lower()
        named[schema.data_name(file.component, attempt, rank, counts[first_name], staged.compress)] = file
        counts[first_name] += 1
    return named


def _exchange_receipts(receipt: Receipt, staged: Staged, to: Destination, meeting: Meeting) -> Receipts:
    """Gives each leader the receipts of all ranks."""
    if not to.spans_nodes:  # Rank 0 is the only leader, and the reply can stay small.
        seen_by_first: list[Any] = []
        meeting.decide(receipt, seen_by_first.extend)
        return Receipts([Receipt(*sent) for sent in seen_by_first])

    def collect(messages: list[Any]) -> Receipts:
        alike = alike_trees(staged.holders, [stored for _, stored in messages], [0] * len(messages))
        return Receipts([sent for sent, _ in messages], alike)

    everyones, alike = meeting.decide((receipt, {name: digest(tree) for name, tree in staged.trees.items()}), collect)
    return Receipts([Receipt(*sent) for sent in everyones] if to.ledger else [], alike)


def alike_trees(
    holders: Mapping[str, Holders], stored: Sequence[Mapping[str, bytes]], leaders: Sequence[int]
) -> dict[str, Holders]:
    """Who would store each tree in the folders of these `leaders`, from the hashes of those that each stores."""
    digests: list[dict[str, bytes]] = [{} for _ in stored]
    for rank, own in enumerate(digests):
        for name, held_by in holders.items():
            if (holder := partitioner.holder_for(held_by, rank)) is not None:
                own[name] = stored[holder][name]
    return partitioner.choose_holders(digests, leaders)


def _make_root(
    staged: Staged, label: Label, to: Destination, receipts: Receipts, rank: int, layout: bytes | None
) -> Root:
    own = {writer: receipt for writer, receipt in enumerate(receipts.by_rank) if to.leaders[writer] == rank}
    non_finite = sorted({name for receipt in receipts.by_rank for name in receipt.non_finite})
    return Root(
        features=(schema.COMPRESSION,) if staged.compress else (),
        attempt=to.attempt,
        sequence=to.sequence,
        time=time.time(),
        step=label.step,
        epoch=label.epoch,
        partial=label.partial,
        metrics=commits.stored_metrics({**to.inherited_metrics, **label.metrics}),
        size=sum(receipt.total_size for receipt in own.values()) + len(layout or b""),
        world_size=len(to.leaders),
        components={name: holders for name, holders in staged.holders.items() if name != FILES},
        indexes={writer: Reference(each.index_size, each.index_digest) for writer, each in own.items()},
        layout=schema.reference(layout) if layout else None,
        set_aside=tuple(sorted(to.lineage.set_aside)),
        start=to.lineage.start,
        ancestors=to.lineage.ancestors,
        non_finite=tuple(non_finite[:_NAMED_PARAMETERS]),
        config=msgspec.Raw(label.config),
        history=[dict(entry) for entry in label.history],
        origin=label.origin,
        alike={name: holders for name, holders in receipts.alike.items() if name != FILES},
    )
