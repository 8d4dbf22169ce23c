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
    """Copies checkpoints from the run's folder to the mirror's, on a thread of its own, and prunes the mirror.

    Whenever that thread is free, it takes the newest local checkpoint that the mirror lacks. One that has been pruned
    by then is skipped.

    Its `Run` calls the public methods. `_mutex` guards what both sides use: `_is_running`, `_is_woken`, `_copying` and
    `_newest_expected`. The rest belongs to the mirror's thread, and the `Run` reaches it only after `drain` has
    waited for that thread.
    """

    def __init__(self, local: Folder, folder: Folder, policies: Sequence[retention.Policy] | None, links: bool) -> None:
        self._local = local
        self._folder = folder
        self._policies = policies
        self._links = links
        self._task: Task | None = None

        self._mutex = threading.Lock()
        self._is_running = False
        self._is_woken = False
        self._copying: str | None = None  # an attempt
        self._newest_expected = 0  # a sequence number

        self._lock: Lock | None = None
        self._copied_roots: set[bytes] = set()  # by their hashes, so that one with new metrics is copied again
        self._files: dict[tuple[bytes, ...], tuple[Folder, str]] = {}  # those of the last copy, by content
        self._error: CheckpointError | None = None

    def expect_up_to(self, sequence: int) -> None:
        """Says how far this run has come. A later commit in the mirror is another run's, and is never touched."""
        with self._mutex:
            self._newest_expected = sequence

    @contextlib.contextmanager
    def paused(self) -> Iterator[str | None]:
        """Keeps another copy from starting inside the `with`. It yields the attempt that is being copied, if any."""
        with self._mutex:
            yield self._copying

    def wake(self) -> None:
        """Has the mirror's thread look for checkpoints to copy, and returns at once."""
        with self._mutex:
            was_running = self._is_running
            self._is_running = True
            self._is_woken = True
        if not was_running:
            self._task = Task(self._run, "relight-mirror")
            self._task.start()

    def drain(self) -> None:
        """Waits for the mirror to catch up. After a failure it tries once more, and then raises."""
        if self._task:
            self._task.wait()
            if self._error:
                self.wake()
                self._task.wait()
        if error := self._error:
            self._error = None
            kind = RunConflictError if isinstance(error, RunConflictError) else StorageError
            raise kind(f"The mirror {self._folder} is behind {self._local}, which is whole: {error}") from error

    def close(self) -> None:
        """Gives up the mirror's lock."""
        lock, self._lock = self._lock, None
        if lock:
            lock.close()

    def _run(self) -> None:
        try:
            while self._should_go_on():
                try:
                    self._catch_up()
                    self._error = None
                except CheckpointError as error:
                    self._error = error
                    with contextlib.suppress(CheckpointWarning):  # A filter may make it an error, which `drain` raises.
                        warnings.warn(f"Could not copy to the mirror {self._folder}: {error}", CheckpointWarning, 1)
        except BaseException:
            with self._mutex:
                self._is_running = False
            raise

    def _should_go_on(self) -> bool:
        with self._mutex:
            self._is_running = self._is_woken
            self._is_woken = False
            return self._is_running

    def _catch_up(self) -> None:
        lock = self._lock or self._claim()
        while commit := self._choose():
            try:
                self._copy(commit, lock)
            except CheckpointError:
                if commit.is_current():  # Otherwise it was replaced, and its successor is next.
                    raise
            finally:
                with self._mutex:
                    self._copying = None
            self._copied_roots.add(digest(commit.data))
            lock.check()
            if self._policies:
                for old in retention.unwanted(commits.scan(self._folder), self._policies):
                    commits.remove(old)

    def _claim(self) -> Lock:
        """Locks the mirror, makes sure that it is this run's, and clears its debris."""
        with contextlib.ExitStack() as stack:
            lock = stack.enter_context(self._folder.lock())
            found = commits.scan(self._folder)
            if found.commits and found.commits[-1].root.sequence > self._newest_expected:
                raise RunConflictError(f"{self._folder} holds checkpoints that this run didn't resume from.")
            commits.sweep(found)
            self._copied_roots = {digest(commit.data) for commit in found.commits}
            self._lock = lock
            stack.pop_all()
        return lock

    def _choose(self) -> Commit | None:
        """The next checkpoint to copy: the newest that is wanted and missing, and whole ones before partial ones."""
        with self._mutex:
            found = commits.scan(self._local)
            doomed = retention.unwanted(found, self._policies)
            self._copied_roots &= {digest(commit.data) for commit in found.commits}
            wanted = [c for c in found.current if c not in doomed and digest(c.data) not in self._copied_roots]
            commit = max(wanted, key=lambda c: (not c.root.partial, c.root.sequence), default=None)
            self._copying = commit.root.attempt if commit else None
            return commit

    def _copy(self, commit: Commit, lock: Lock) -> None:
        root = commit.root
        folder = self._folder.child(commit.folder.name)
        there = commits.find_commit(folder)
        if isinstance(there, Commit) and root.partial and not there.root.partial:
            folder = self._folder.child(schema.step_folder(root.step or 0, beside_whole=True))
            there = commits.find_commit(folder)
        replacing = commits.root_bytes(folder)
        try:
            only_metrics_changed = isinstance(there, Commit) and there.root.attempt == root.attempt
            if not only_metrics_changed:
                commits.abandon(folder, root.attempt)
                folder.create()
                self._copy_contents(commit, folder)
                folder.sync()
            lock.check()
            folder.publish(schema.ROOT, commit.data, replacing)
        except BaseException:
            commits.abandon(folder, root.attempt)
            raise
        with self._mutex:
            self._newest_expected = max(self._newest_expected, root.sequence)
        commits.clear(folder, [root.attempt])

    def _copy_contents(self, commit: Commit, folder: Folder) -> None:
        files = {}
        for writer in commit.root.indexes:
            for file in checked_reads.read_index(commit, writer).files:
                content = tuple(extent.digest for extent in checked_reads.extents(file))
                is_linked = self._links and content in self._files and folder.link(file.name, *self._files[content])
                if not is_linked:
                    _copy_file(commit, file, folder)
                files[content] = (folder, file.name)
        indexes: list[int | None] = list(commit.root.indexes)
        if commit.root.layout:
            indexes.append(None)
        for index in indexes:
            folder.write(schema.index_name(commit.root.attempt, index), checked_reads.index_bytes(commit, index))
        self._files = files


def _copy_file(commit: Commit, file: File, folder: Folder) -> None:
    """Copies one data file. Each block is checked on the way, so that damage doesn't spread."""
    extents = list(checked_reads.extents(file))
    buffers = [allocate(min(BLOCK_SIZE, file.size)) for _ in range(min(folder.threads, len(extents)))]
    with checked_reads.open_data(commit, file) as reader, folder.writer(file.name, file.stored_size) as writer:

        def copy(extent: checked_reads.Extent, thread: int) -> None:
            writer.write(extent.position, checked_reads.read_extent(commit, file, reader, extent, buffers[thread]))

        run_each(copy, extents, len(buffers))
        writer.finish()
