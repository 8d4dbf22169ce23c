"""Copies a run's checkpoints to a second place, behind training."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence

from relight._base.checksums import BLOCK_SIZE, digest
from relight._base.errors import CheckpointError, CheckpointWarning, RunConflictError, StorageError
from relight._base.memory import allocate
from relight._base.parallel import Task, run_each
from relight._native import checked_reads, commits, schema
from relight._native.commits import Commit
from relight._native.schema import File
from relight._run import retention
from relight._storage import Folder, Lock


class Mirror:
    """Whenever it is free it takes the newest local checkpoint that it lacks. What was pruned by then is skipped."""

    def __init__(self, local: Folder, folder: Folder, policies: Sequence[retention.Policy] | None, links: bool) -> None:
        self.folder, self._local, self._policies, self._links = folder, local, policies, links
        self.sequence = 0  # the newest commit that this run may find there; a later one is another run's
        self.spared = False  # whether pruning has passed over a checkpoint that was being copied
        self._lock: Lock | None = None
        self._done: set[bytes] = set()  # hashes of roots
        self._files: dict[tuple[bytes, ...], tuple[Folder, str]] = {}  # of the last copy, by content
        self._state = threading.Lock()
        self._task: Task | None = None
        self._running = self._nudged = False
        self._copying: str | None = None
        self._error: CheckpointError | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[str | None]:
        """The attempt that is being copied. No other copy starts inside the `with`."""
        with self._state:
            yield self._copying

    def nudge(self) -> None:
        with self._state:
            start, self._running, self._nudged = not self._running, True, True
        if start:
            self._task = Task(self._run, "relight-mirror")
            self._task.start()

    def drain(self) -> None:
        """Waits for it to catch up, and raises if it can't."""
        if self._task:
            self._task.wait()
            if self._error:
                self.nudge()
                self._task.wait()
        if error := self._error:
            self._error = None
            kind = RunConflictError if isinstance(error, RunConflictError) else StorageError
            raise kind(f"The mirror {self.folder} is behind {self._local}, which is whole: {error}") from error

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.close()

    def _run(self) -> None:
        try:
            while self._take_nudge():
                try:
                    self._catch_up()
                    self._error = None
                except CheckpointError as error:
                    self._error = error
                    with contextlib.suppress(CheckpointWarning):  # made an error by a filter; `drain` raises
                        warnings.warn(f"Could not copy to the mirror {self.folder}: {error}", CheckpointWarning, 1)
        except BaseException:
            self._running = False
            raise

    def _take_nudge(self) -> bool:
        with self._state:
            self._running, self._nudged = self._nudged, False
            return self._running

    def _catch_up(self) -> None:
        lock = self._lock or self._claim()
        while commit := self._choose():
            try:
                self._copy(commit, lock)
            except CheckpointError:
                if commit.is_current():  # or else it was replaced, and its successor is next
                    raise
            finally:
                self._copying = None
            self._done.add(digest(commit.data))
            lock.check()
            for old in retention.unwanted(commits.scan(self.folder), self._policies) if self._policies else ():
                commits.remove(old)

    def _claim(self) -> Lock:
        with contextlib.ExitStack() as stack:
            lock = stack.enter_context(self.folder.lock())
            found = commits.scan(self.folder)
            if found.commits and found.commits[-1].root.sequence > self.sequence:
                raise RunConflictError(f"{self.folder} holds checkpoints that this run didn't resume from.")
            commits.sweep(found)
            self._done = {digest(commit.data) for commit in found.commits}
            self._lock = lock
            stack.pop_all()
        return lock

    def _choose(self) -> Commit | None:
        with self._state:
            found = commits.scan(self._local)
            doomed = retention.unwanted(found, self._policies)
            self._done &= {digest(commit.data) for commit in found.commits}
            wanted = [c for c in found.current if c not in doomed and digest(c.data) not in self._done]
            commit = max(wanted, key=lambda c: (not c.root.partial, c.root.sequence), default=None)
            self._copying = commit.root.attempt if commit else None
            return commit

    def _copy(self, commit: Commit, lock: Lock) -> None:
        folder, root = self.folder.child(commit.folder.name), commit.root
        there = commits.find_commit(folder)
        if isinstance(there, Commit) and root.partial and not there.root.partial:
            folder = self.folder.child(schema.step_folder(root.step or 0, beside_whole=True))
            there = commits.find_commit(folder)
        replacing = commits.root_bytes(folder)
        try:
            if not (isinstance(there, Commit) and there.root.attempt == root.attempt):  # else only metrics changed
                commits.abandon(folder, root.attempt)
                folder.create()
                self._copy_contents(commit, folder)
                folder.sync()
            lock.check()
            folder.publish(schema.ROOT, commit.data, replacing)
        except BaseException:
            commits.abandon(folder, root.attempt)
            raise
        self.sequence = max(self.sequence, root.sequence)
        commits.clear(folder, [root.attempt])

    def _copy_contents(self, commit: Commit, folder: Folder) -> None:
        files = {}
        for writer in commit.root.indexes:
            for file in checked_reads.read_index(commit, writer).files:
                content = tuple(extent.digest for extent in checked_reads.extents(file))
                if not (self._links and content in self._files and folder.link(file.name, *self._files[content])):
                    _copy_file(commit, file, folder)
                files[content] = (folder, file.name)
        for index in (*commit.root.indexes, *([None] if commit.root.layout else [])):
            folder.write(schema.index_name(commit.root.attempt, index), checked_reads.index_bytes(commit, index))
        self._files = files


def _copy_file(commit: Commit, file: File, folder: Folder) -> None:
    """Checks each block on the way, so that damage doesn't spread."""
    extents = list(checked_reads.extents(file))
    buffers = [allocate(min(BLOCK_SIZE, file.size)) for _ in range(min(folder.threads, len(extents)))]
    with checked_reads.open_data(commit, file) as reader, folder.writer(file.name, file.stored_size) as writer:

        def copy(extent: checked_reads.Extent, thread: int) -> None:
            writer.write(extent.position, checked_reads.read_extent(commit, file, reader, extent, buffers[thread]))

        run_each(copy, extents, len(buffers))
        writer.finish()
