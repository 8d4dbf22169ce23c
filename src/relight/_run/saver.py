"""Takes one save after another from live state to a durable commit, in the background if there is a snapshot."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from relight._api.checkpoint import Checkpoint
from relight._base.parallel import Task
from relight._native.committer import Destination, Label, commit
from relight._native.file_writer import Earlier
from relight._native.reader import NativeSource
from relight._native.snapshot import Overlap
from relight._native.stager import SaveSettings, Staged, Stager
from relight._ranks.world import Meeting
from relight._run.costs import Cost, Costs
from relight._run.run import Run
from relight._source.source import Source
from relight._state.capture import Captured, EncodingCache
from relight._storage import Folder

logger = logging.getLogger("relight")


class Job(NamedTuple):
    staged: Staged
    label: Label
    to: Destination
    meeting: Meeting


class Saver:
    def __init__(self, run: Run, settings: SaveSettings, on_commit: Callable[[Checkpoint], object] | None) -> None:
        self._run, self._settings, self._on_commit = run, settings, on_commit
        self._stager = Stager(settings)
        self.memory = EncodingCache()
        self.costs = Costs()
        self.pending: Task | None = None
        self._earlier: list[Earlier] = []
        self._overlap: Overlap | None = None
        self._hook: RemovableHandle | None = None
        self._announcer: int | None = None  # the thread that is inside `on_commit`

    @property
    def is_announcing(self) -> bool:
        """Whether the caller is `on_commit`, and so a part of the pending save."""
        return self._announcer == threading.get_ident()

    def follow(self, source: Source, rank: int) -> None:
        """The next save may link to the files of the checkpoint that the run has resumed from."""
        if self._settings.incremental and isinstance(source, NativeSource):
            self._earlier = [Earlier(source.commit.folder, file) for file in source.files_of(rank)]

    def stage(self, captured: Captured, label: Label, folder: Folder, meeting: Meeting) -> Job:
        nodes = self._run.find_nodes(meeting)
        staged = self._stager.stage(captured, meeting, nodes)
        return Job(staged, label, Destination(folder, nodes, self._run.lock, self._earlier), meeting)

    def start(self, job: Job, began: float) -> None:
        """`began` is when training started to wait."""
        if not self._settings.snapshot:
            self._write(job, lambda: time.perf_counter() - began)
            return
        if job.staged.overlap and not self._hook:
            self._hook = register_optimizer_step_pre_hook(lambda *_: self.wait_snapshot())
        stall = time.perf_counter() - began

        def write() -> None:
            try:
                self._write(job, lambda: stall)
            except BaseException as error:  # the next call raises it, but there may be none
                logger.error("Saving %s failed: %s", job.to.folder, error)
                raise

        self.pending = Task(write, "relight-save")
        self.pending.start()
        self._overlap = job.staged.overlap

    def wait_snapshot(self) -> None:
        if self._overlap:
            self._overlap.wait()

    def wait(self) -> None:
        if self.pending and not self.is_announcing:
            try:
                self.pending.wait()
            finally:
                if self.pending.done:
                    self.pending = self._overlap = None

    def release(self) -> None:
        hook, self._hook = self._hook, None
        if hook:
            hook.remove()
        self._stager.release()

    def _write(self, job: Job, stall: Callable[[], float]) -> None:
        staged, label, to, meeting = job
        started = time.perf_counter()
        try:
            published, written = commit(staged, label, to, meeting)
        except BaseException:
            self._run.needs_sweep = True
            raise
        cost = Cost(stall(), time.perf_counter() - started, written.size)
        self.costs = self.costs.plus(cost)
        logger.info("Saved step %s to %s: stalled %.3f s, wrote for %.3f s, %d bytes", label.step, to.folder, *cost)
        if self._settings.incremental and not label.partial:
            self._earlier = [Earlier(to.folder, file) for file in written.files]
        with meeting:
            if published:
                try:
                    if self._on_commit:
                        self._announcer = threading.get_ident()
                        self._on_commit(Checkpoint(published))
                finally:
                    self._announcer = None
                    self._run.tidy(published)
            meeting.barrier()
