"""The copies of one checkpoint's parts that a reader can reach, and what has turned out to be wrong with them."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Self, TypeVar

from relight._base.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, StorageError
from relight._native import parts
from relight._native.commits import Commit
from relight._native.schema import Share

T = TypeVar("T")

# What another copy may make up for.
UNREADABLE = (CorruptCheckpointError, CheckpointNotFoundError, StorageError)
# The name under which a copy notes a problem with its root, whose file has another name in a peer copy.
ITS_ROOT = ""


class Copy:
    """One root, and the parts that lie beside it. The root is read on first use, since it may be on another node.

    Attributes:
        node: The ranks of the node that wrote the root.
        writers: Those of them whose parts are here.
        problems: What could not be read here, by the name of the file.
    """

    def __init__(self, node: Collection[int], writers: Collection[int], read_root: Callable[[], Commit]) -> None:
        self.node = frozenset(node)
        self.writers = frozenset(writers)
        self.problems: dict[str, CheckpointError] = {}
        self._read_root = read_root
        self._commit: Commit | None = None

    @property
    def is_open(self) -> bool:
        return self._commit is not None

    def commit(self) -> Commit:
        if self._commit is None:
            self._commit = self.attempt(ITS_ROOT, self._read_root)
        return self._commit

    def attempt(self, name: str, read: Callable[[], T]) -> T:
        """Calls `read`, and remembers if the file of that name fails it."""
        try:
            return read()
        except UNREADABLE as error:
            # A copy, since the error's traceback holds buffers, and its message may be added to.
            self.problems.setdefault(name, type(error)(str(error)))
            raise


class CopySet:
    """The copies in the order in which they are asked. Any thread may use it.

    Attributes:
        lost: The ranks whose parts none of the copies has.
        present: All other ranks, in their order.
    """

    def __init__(self, copies: Sequence[Copy], world_size: int) -> None:
        self.lost = parts.lost_ranks(world_size, ((copy.node, copy.writers) for copy in copies))
        lost = set(self.lost)
        self.copies = [copy for copy in copies if lost.isdisjoint(copy.node)]
        self.present = dict.fromkeys(rank for rank in range(world_size) if rank not in lost)
        self._holding: dict[int, list[Copy]] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, commit: Commit) -> Self:
        """The copies that can be reached from a checkpoint that has been found by its path."""
        copies = [_opened(each) for each in parts.copies_of(commit)]
        return cls(copies, commit.root.world_size)

    def problems(self) -> list[CheckpointError]:
        return [problem for copy in self.copies for problem in list(copy.problems.values())]

    def nearest_sound(self) -> str | None:
        """If some copy has failed, the path of the nearest one that was read in its place."""
        if not self.problems():
            return None
        return next((copy.commit().location for copy in self.copies if copy.is_open and not copy.problems), None)

    def with_part_of(self, writer: int) -> Iterator[Copy]:
        return (copy for copy in self.copies if writer in copy.writers)

    def holding(self, share: Share) -> list[Copy]:
        """The copies from nodes that held a box. The layout that `share` is part of must stay alive."""
        if len(self.copies) == 1:
            return self.copies
        with self._lock:
            if id(share) not in self._holding:
                self._holding[id(share)] = [copy for copy in self.copies if not copy.node.isdisjoint(share.ranks)]
            return self._holding[id(share)]

    def first_sound(self, copies: Iterable[Copy], name: str, read: Callable[[Commit], T]) -> T:
        """What `read` makes of the first of `copies` in which the file of that name is sound."""
        problems = []
        for copy in copies:
            problem = copy.problems.get(ITS_ROOT) or copy.problems.get(name)
            try:
                if problem is None or len(self.copies) == 1:
                    commit = copy.commit()
                    return copy.attempt(name, lambda: read(commit))  # noqa: B023 - it is called at once
            except UNREADABLE as error:
                problem = error
            problems.append(problem)
        raise gravest(problems)


def gravest(problems: Sequence[CheckpointError]) -> CheckpointError:
    """The error for when every copy has failed. A copy that couldn't be reached isn't known to be damaged."""
    problem = next((problem for problem in problems if isinstance(problem, StorageError)), problems[0])
    return problem if problem.__traceback__ else type(problem)(str(problem))


def _opened(commit: Commit) -> Copy:
    return Copy(commit.root.indexes, commit.writers, lambda: commit)
