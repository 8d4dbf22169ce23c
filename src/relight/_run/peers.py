"""Gives each part of what is kept on nodes a copy on other nodes. This is the mechanism behind `copies=`."""

import warnings
from collections.abc import Callable, Sequence

import msgspec

from relight._base.errors import CheckpointNotFoundError, CheckpointWarning, RankError
from relight._native import checked_reads, commits, coverage, schema
from relight._native.commits import Commit
from relight._native.copier import copy_file
from relight._native.peer_files import PeerFiles
from relight._native.schema import Chunk, File
from relight._ranks.world import Meeting, group_ranks
from relight._run.sites import path_within
from relight._storage import FileWriter, Folder

# Starts the data file with that name and size.
NewFile = Callable[[str, int], FileWriter]


def parts_to_copy(leaders: Sequence[int], copies: int, rank: int) -> list[int]:
    """The ranks whose parts `rank` keeps a copy of. A node copies the nodes before it, and its ranks share the work."""
    nodes = group_ranks(leaders)
    position = next(number for number, node in enumerate(nodes) if node[0] == leaders[rank])
    own_node = nodes[position]
    senders = [nodes[position - distance] for distance in range(1, min(copies, len(nodes)))]
    return [writer for node in senders for writer in node[own_node.index(rank) :: len(own_node)]]


def usable_copies(copies: int, leaders: Sequence[int], where: object, warns: bool) -> int:
    """How many copies these nodes can hold."""
    nodes = len(set(leaders))
    if copies > nodes and warns:
        message = (
            f"copies={copies} needs as many nodes, but {where} is on only {nodes}. So fewer copies are kept, and the "
            f"run survives fewer lost nodes. Add nodes, or lower `copies` to avoid this warning."
        )
        warnings.warn(message, CheckpointWarning, stacklevel=1)
    return min(copies, nodes)


class Peers:
    """One rank's connections to the ranks whose parts it copies, and to those that copy its own.

    Making one is collective, and holds a round of `meeting`. One thread at a time may call `copy`. Other threads
    serve the peers meanwhile, so a peer that is slow or dead holds up only those that copy from it.

    Args:
        folder: The folder on each node below which its checkpoints are. A checkpoint has one path on all nodes.
        leaders: For each rank, the first that sees the same `folder`.
        copies: How many nodes are to hold each byte. It is at least 2, and at most what `usable_copies` allows.
    """

    def __init__(self, meeting: Meeting, folder: Folder, leaders: Sequence[int], copies: int) -> None:
        rank = meeting.world.rank
        self._folder = folder
        self._writers = parts_to_copy(leaders, copies, rank)
        self._own_node = frozenset(other for other, leader in enumerate(leaders) if leader == leaders[rank])
        self._travels: dict[tuple[int, bytes], bool] = {}  # by a file's writer and chunks
        self._layout: schema.Reference | None = None  # the one for which that holds
        self._files = PeerFiles(meeting, "copies", [folder], calls=copies - 1)
        try:
            with meeting:
                self._sources = {writer: self._files.folder(writer, 0) for writer in self._writers}
                meeting.barrier()
        except BaseException:
            self._files.close()
            raise

    def copy(self, into: Folder, attempt: str, new_file: NewFile | None = None) -> None:
        """Copies this rank's share of other nodes' parts into this node's folder of a checkpoint, beside its own.

        Every node has to have published its root. All that is written has `attempt` in its name, and every block is
        checked. The checkpoint has all of its copies once this has returned on every rank.

        Args:
            new_file: Starts each data file in place of `into.writer`, as to reuse memory.

        Raises:
            RankError: A peer has died, or hasn't answered within the timeout.
            CheckpointNotFoundError: A peer no longer has the checkpoint.
        """
        for writer, source in self._sources.items():
            for name in path_within(self._folder, into):
                source = source.child(name)
            theirs = commits.read_commit(source)
            if theirs.root.attempt != attempt:
                raise CheckpointNotFoundError(f"{source} has been replaced on the node of rank {writer}.")
            self._copy_part(theirs, writer, into, new_file or into.writer)

    def thank(self) -> None:
        """Tells the peers that this rank is done with one more checkpoint, whether or not it could copy it."""
        for writer in self._writers:
            try:
                self._files.thank(writer)
            except RankError:
                continue

    def wait_for_thanks(self, count: int) -> None:
        """Waits until the ranks that copy this one's part are done with that many checkpoints, or have gone."""
        self._files.wait_for_thanks(count)

    def close(self) -> None:
        """Cuts off what is under way. Any thread may call it."""
        self._files.close()

    def _copy_part(self, theirs: Commit, writer: int, into: Folder, new_file: NewFile) -> None:
        attempt = theirs.root.attempt
        index = checked_reads.index_bytes(theirs, writer)
        files = schema.parse(index, schema.Index, theirs.folder.location).files
        wanted = self._files_that_travel(Commit(into, theirs.root, theirs.data), writer, files)
        note = schema.PeerCopy(frozenset(file.name for file in wanted), theirs.data.decode())
        # The note goes first, so that no file is taken for this node's own. The index goes last, and means "whole".
        into.write(schema.peer_name(attempt, writer), msgspec.json.encode(note))
        for file in wanted:
            copy_file(theirs, file, new_file, theirs.folder.threads)
        into.sync()
        into.overwrite(schema.index_name(attempt, writer), index)
        into.sync()

    def _files_that_travel(self, here: Commit, writer: int, files: list[File]) -> list[File]:
        """Those with values that this node doesn't hold itself. The answer is kept, as it rarely changes."""
        if here.root.layout != self._layout:
            self._travels = {}
            self._layout = here.root.layout
        if unknown := [file for file in files if (writer, bytes(file.chunks)) not in self._travels]:
            layout = checked_reads.read_layout(here)
            for file in unknown:
                chunks = schema.parse(file.chunks, list[Chunk], file.name)
                is_held = coverage.holds_all(layout, chunks, writer, self._own_node)
                self._travels[writer, bytes(file.chunks)] = not is_held
        return [file for file in files if self._travels[writer, bytes(file.chunks)]]
