"""Has the ranks of a host read only once what several of them want, such as the replicas of DDP.

The ranks tell each other which windows of which files they want. One of those that want a window reads it, checks it
and sends it to the others. What a rank doesn't get this way, for whatever reason, it reads by itself afterwards.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch

from relight._base import progress
from relight._base.parallel import Task
from relight._ranks.host_links import HostLinks
from relight._source.read_planner import Read
from relight._torch.transfers import PinnedRing

Placer = Callable[[Read, memoryview], None]  # Makes the copies of a read, from a buffer that has its bytes.

_MOST_BUFFERS = 8  # A thread takes one only when its neighbour has begun to send, so they can't all be stuck.


class Want(NamedTuple):
    """The bytes that a rank wants of one window."""

    content: str  # The same for all ranks that would read the same bytes from the file.
    window: int
    start: int
    stop: int


class Errand(NamedTuple):
    """A window that one rank reads for several. `wants` has the position of the window in each one's list."""

    reader: int
    start: int
    stop: int
    wants: dict[int, int]


def assign_errands(wants: Mapping[int, Sequence[Want]]) -> list[Errand]:
    """Gives each window that several ranks want to the one of them that has least to read so far."""
    by_window: dict[tuple[str, int], dict[int, int]] = collections.defaultdict(dict)
    for rank, own in wants.items():
        for position, want in enumerate(own):
            by_window[want.content, want.window].setdefault(rank, position)
    load = dict.fromkeys(wants, 0)
    errands = []
    for positions in by_window.values():
        if len(positions) > 1:
            start = min(wants[rank][position].start for rank, position in positions.items())
            stop = max(wants[rank][position].stop for rank, position in positions.items())
            reader = min(positions, key=load.__getitem__)
            load[reader] += stop - start
            errands.append(Errand(reader, start, stop, positions))
    return errands


class SharedReads:
    """This rank's side of the sharing of one list of reads. Every rank of the host makes one at the same point.

    The reading threads call `pass_on`, and a thread for each neighbour receives. Everything else is for the caller.

    Attributes:
        errands: The reads that this rank makes for itself and others. Each covers what all of them want.
    """

    def __init__(self, reads: Sequence[Read], links: HostLinks) -> None:
        self._links = links
        contents = {file: file.content_name() for file in dict.fromkeys(read.file for read in reads)}
        self._private = [read for read in reads if contents[read.file] is None]
        self._reads = [read for read in reads if contents[read.file] is not None]
        self._wants = self._exchange([_want(read, contents[read.file] or "") for read in self._reads])
        self._done: set[int] = set()  # These are positions in `_reads`.
        self._expected: collections.Counter[int] = collections.Counter()  # How many reads each neighbour will send.
        self._errand_of: dict[int, Errand] = {}  # It goes by the `id` of a read in `errands`.
        self.errands: list[Read] = []
        for errand in assign_errands(self._wants):
            position = errand.wants.get(links.rank)
            if position is not None and errand.reader == links.rank:
                self.errands.append(self._reads[position]._replace(start=errand.start, stop=errand.stop))
                self._errand_of[id(self.errands[-1])] = errand
            elif position is not None:
                self._expected[errand.reader] += 1

    def pass_on(self, read: Read, buffer: memoryview) -> None:
        """Sends the bytes of one of the `errands`, which have been checked, to the ranks that want them."""
        links = self._links
        wants = self._errand_of[id(read)].wants
        self._done.add(wants[links.rank])
        with self._going_on_without_links():
            for rank, position in wants.items():
                if rank != links.rank:
                    want = self._wants[rank][position]
                    links.send(rank, position, buffer[want.start - read.start : want.stop - read.start])

    @contextlib.contextmanager
    def receiving(self, place: Placer, devices: Collection[torch.device]) -> Iterator[None]:
        """Takes what the neighbours send while the block runs, and then waits for the rest."""
        if not self._expected:
            with self._closing_on_error():
                yield
            return
        longest = max(read.stop - read.start for read in self._reads)
        with PinnedRing(min(len(self._expected), _MOST_BUFFERS), longest, devices) as ring:
            tasks = [Task(functools.partial(self._receive, rank, place, ring), "relight-io") for rank in self._expected]
            try:
                with self._closing_on_error():
                    for task in tasks:
                        task.start()
                    yield
                    for task in tasks:
                        task.wait()
            finally:
                for task in tasks:
                    task.join()

    def unread(self) -> list[Read]:
        """The reads that are left for this rank to make alone."""
        return self._private + [read for position, read in enumerate(self._reads) if position not in self._done]

    def _exchange(self, own: list[Want]) -> dict[int, list[Want]]:
        with self._closing_on_error(), self._going_on_without_links():
            messages = self._links.exchange(msgspec.msgpack.encode(own))
            return {rank: msgspec.msgpack.decode(message, type=list[Want]) for rank, message in messages.items()}
        return {}

    def _receive(self, rank: int, place: Placer, ring: PinnedRing) -> None:
        with self._closing_on_error(), self._going_on_without_links():
            for _ in range(self._expected[rank]):
                position = self._links.receive_number(rank)
                read = self._reads[position]
                with ring.buffer() as buffer:
                    self._links.receive_into(rank, buffer[: read.stop - read.start])
                    read.file.note(read.start, read.stop, buffer)
                    place(read, buffer)
                self._done.add(position)
                progress.advance(read.stop - read.start)

    @contextlib.contextmanager
    def _going_on_without_links(self) -> Iterator[None]:
        """If a link fails, this rank goes on alone."""
        try:
            yield
        except OSError:
            self._links.close()

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """If this rank fails, its neighbours must not wait for it."""
        try:
            yield
        except BaseException:
            self._links.close()
            raise


def _want(read: Read, content: str) -> Want:
    return Want(content, read.start // read.file.window, read.start, read.stop)
