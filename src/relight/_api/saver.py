"""The one way to save. `relight.save`, the `Checkpointer`, `convert` and the integrations all end in `Saver.save`."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch.utils.hooks import RemovableHandle

from relight._api.adapter_table import ADAPTERS
from relight._api.costs import Cost, Costs
from relight._api.side_files import SideFiles
from relight._base.memory import collector_paused
from relight._base.parallel import Task
from relight._native.commits import Commit
from relight._native.committer import Destination, Label, commit
from relight._native.file_writer import EarlierFile
from relight._native.partitioner import IncompleteTensorsError
from relight._native.reader import NativeSource
from relight._native.snapshot import ArenaSupplier, Overlap
from relight._native.stager import SaveSettings, Staged, Stager
from relight._ranks.world import Meeting
from relight._source.source import Source
from relight._state import forecast
from relight._state.capture import Captured, EncodingCache, capture
from relight._state.components import capture_run, rehearse
from relight._torch import captured_graphs

logger = logging.getLogger("relight")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SaveRequest:
    """What to save.

    Attributes:
        components: The state, by name.
        label: What the checkpoint will say about the training.
        is_live: Whether this is the state of the training in this process. If so, the global generators and DDP's
            gradient buckets are saved with it. Otherwise it is only data, as in a conversion.
        only: The components of a partial checkpoint, or None for all. It needs `is_live`.
        gradients: Whether to save pending gradients. It needs `is_live`.
        files: The side files. The leader of each node reads them.
        source: The checkpoint to read from, if `components` holds tensors that are still stored.
        arena_for: Supplies the memory for this save's snapshot, in place of the `Saver`'s own. It is called on the
            training thread, after the target's `reserve`.
        later_leaders: Those of a folder that the same snapshot may be written to as well, by `Saver.save_staged`.
        began: When training started to wait for this save, by `time.perf_counter`.
    """

    components: Mapping[str, Any]
    label: Label
    is_live: bool = True
    only: Collection[str] | None = None
    gradients: bool = False
    files: SideFiles | None = None
    source: Source | None = None
    arena_for: ArenaSupplier | None = None
    later_leaders: Sequence[int] | None = None
    began: float = dataclasses.field(default_factory=time.perf_counter)


class SaveTarget(Protocol):
    """Where saves go: a folder of its own, or a run.

    Each `reserve` that returns is followed by exactly one `finish` or `abort`, perhaps on the save thread.
    """

    @property
    def location(self) -> str:
        """Its path or URL. Two saves to one location are never under way at once."""

    def reserve(self, label: Label, meeting: Meeting) -> Destination:
        """Collective. Takes the lock, and chooses the folder, the attempt and the place in the order of commits."""

    def finish(self, published: Commit | None) -> None:
        """The checkpoint is durable. `published` is None on a rank that isn't a leader."""

    def abort(self) -> None:
        """The save has failed."""


class _Write(NamedTuple):
    """A save that has been staged, and has yet to be written."""

    staged: Staged
    label: Label
    target: SaveTarget
    destination: Destination
    meeting: Meeting


class _Queued(NamedTuple):
    """Work behind training, and what it occupies until it is done."""

    task: Task
    location: str
    stager: Stager | None


class Saver:
    """Takes one save after another from live state to a durable commit.

    With `settings.snapshot`, `save` returns once the state has been copied, and a save thread does the writing. Work
    in the background runs in the order in which it was asked for. Its errors are raised by `wait`, or by the first
    call that comes after it has all ended.

    The training thread calls every method, and owns the queue, the stagers and the cache. The thread that is writing
    replaces `_costs` and `_earlier`, each in one assignment. Code that a target runs on that thread may call `wait`,
    which then returns at once. Any thread may call `wait_snapshot` and `join`.

    Args:
        snapshots: How many snapshots may be in memory at once. A further one is made only when the others are busy,
            and without `overlap`, since its copy would have to wait for their writes.
    """

    def __init__(self, settings: SaveSettings, snapshots: int = 1) -> None:
        self._settings = settings
        spare_settings = dataclasses.replace(settings, overlap=False)
        self._stagers = [Stager(settings), *(Stager(spare_settings) for _ in range(snapshots - 1))]
        self._last_step: int | None = None
        self._cache = EncodingCache()
        self._queue: list[_Queued] = []
        self._overlap: Overlap | None = None
        self._pid = os.getpid()
        self._step_hook: RemovableHandle | None = None
        self._costs = Costs()
        self._earlier: list[EarlierFile] = []
        self._finishing_thread: int | None = None
        self._wants_preparing = settings.snapshot
        self._other_bytes = 0  # What the last rehearsal found in the components that `prepare` leaves alone.

    @property
    def costs(self) -> Costs:
        """What the finished saves have cost this rank."""
        return self._costs

    @property
    def is_idle(self) -> bool:
        """Whether everything that was queued has been waited for."""
        return not self._queue

    @property
    def is_writing(self) -> bool:
        """Whether some queued work has yet to end."""
        queue = self._queue
        return bool(queue) and not queue[-1].task.done

    @property
    def has_result(self) -> bool:
        """Whether the queued work has ended, so that `wait` would return or raise at once."""
        return bool(self._queue) and self._queue[-1].task.done

    @property
    def is_inside_save(self) -> bool:
        """Whether the caller was itself called by a target's `finish`, as `on_commit` is."""
        return self._finishing_thread == threading.get_ident()

    def rehearse(self, components: Mapping[str, Any]) -> None:
        """Raises now what a save of `components` would raise hours later."""
        captured = rehearse(components, ADAPTERS)
        self._other_bytes = forecast.size_outside(captured, forecast.passive_components(components))

    def prepare(
        self, components: Mapping[str, Any], world_size: int, has_stepped: bool, meeting: Meeting | None = None
    ) -> None:
        """Does ahead of the first save what would make it stall longer than later ones. Every rank calls it alike.

        It does nothing after a save, or after a call that came once training `has_stepped`, when the state is complete.
        With a `meeting`, which is of no more use afterwards, the ranks also agree on who will write what.
        """
        if meeting and not meeting.decide(self._wants_preparing, all):
            meeting = None
        if not self._wants_preparing:
            return
        self._wants_preparing = not has_stepped
        if self._settings.overlap:
            self._hook_steps()
        # If an error matters, the save will raise it.
        with collector_paused(), contextlib.suppress(Exception), meeting or contextlib.nullcontext():
            captured = rehearse(forecast.passive_components(components), ADAPTERS, self._cache)
            self._stagers[0].prepare(captured, self._other_bytes, world_size, meeting)

    def save(self, request: SaveRequest, target: SaveTarget, meeting: Meeting) -> Staged:
        """Collective. Saves `request` to `target`. `meeting` belongs to this save from here on."""
        self._wants_preparing = False
        with collector_paused(), meeting:
            stager = self._free_stager(target.location, self._usable_stagers(request.label, meeting))
            captured = self._capture(request, meeting)
            destination = target.reserve(request.label, meeting)
            try:
                try:
                    staged = _stage(captured, request, stager, destination, meeting)
                except IncompleteTensorsError as error:  # A rank may lack optimizer state for a marked parameter.
                    captured = self._capture(request, meeting, error.tensors)
                    staged = _stage(captured, request, stager, destination, meeting)
                write = _Write(staged, request.label, target, destination, meeting)
                if staged.is_snapshot:
                    task = self._queue_write(write, stager, request.began)
                else:
                    self.wait()
            except BaseException:
                target.abort()
                raise
            del captured  # Its thousands of small objects are cheaper to free before the collector runs again.
        if staged.is_snapshot:
            task.start()
            self._pid = os.getpid()
            self._overlap = staged.overlap or self._overlap
        else:
            self._write(write, lambda: time.perf_counter() - request.began)
        return staged

    def save_staged(
        self,
        get_staged: Callable[[], Staged],
        request: SaveRequest,
        target: SaveTarget,
        destination: Destination,
        meeting: Meeting,
    ) -> None:
        """Collective. Writes a snapshot that another `Saver` has taken, in the background.

        This one must be idle, and the caller has reserved `destination`. The save thread calls `get_staged`.
        """
        stall = time.perf_counter() - request.began

        def work() -> None:
            with _failure_logged(destination):
                try:
                    with meeting:
                        staged = get_staged()._replace(compress=self._settings.compress)
                except BaseException:
                    target.abort()
                    raise
                self._write(_Write(staged, request.label, target, destination, meeting), lambda: stall)

        self._enqueue(work, target.location, None).start()

    def after_saves(self, location: str, action: Callable[[], None]) -> None:
        """Runs `action` on `location` once every earlier save is durable, and not at all if one of them fails."""
        if self.has_result:
            self.wait()
        if self.is_idle:
            action()
            return
        previous = self._queue[-1].task

        def work() -> None:
            previous.wait()
            action()

        self._enqueue(work, location, None).start()

    def link_to(self, source: Source, rank: int) -> None:
        """Lets the next incremental save link to the files of a checkpoint that has just been restored."""
        if self._settings.incremental and isinstance(source, NativeSource):
            self._earlier = [EarlierFile(source.commit.folder, file) for file in source.files_of(rank)]

    def wait_snapshot(self) -> None:
        """Returns once the last save has copied everything, including what `overlap` put off."""
        overlap = self._overlap
        if overlap and os.getpid() == self._pid:  # A forked child has no save thread to wait for.
            overlap.wait()

    def join(self) -> None:
        """Returns once the work that is queued has ended, and leaves its error for `wait`."""
        queue = self._queue
        if queue and not self.is_inside_save:
            queue[-1].task.join()

    def wait(self) -> None:
        """Returns once all queued work is done, or raises its error."""
        if self.is_idle or self.is_inside_save:
            return
        last = self._queue[-1].task  # Each task waits for the one before it, and passes its error on.
        try:
            last.wait()
        finally:
            if last.done:  # It isn't after a Ctrl-C.
                self._queue = []
                self._overlap = None

    def release(self) -> None:
        """Gives up the snapshots' memory. A later save allocates it again."""
        hook, self._step_hook = self._step_hook, None
        if hook:
            hook.remove()
        for stager in self._stagers:
            stager.release()

    def _usable_stagers(self, label: Label, meeting: Meeting) -> list[Stager]:
        """Ranks must all take the same one, as it remembers what they agreed. So they can't go by which is free."""
        repeats_step, self._last_step = label.step == self._last_step, label.step
        if meeting.world.size == 1:
            return self._stagers
        return [self._stagers[-1 if repeats_step else 0]]

    def _free_stager(self, location: str, stagers: list[Stager]) -> Stager:
        """The first stager that no queued write reads from. It waits if there is none, or if `location` is busy."""
        while unfinished := [queued for queued in self._queue if not queued.task.done]:
            free = [stager for stager in stagers if all(queued.stager is not stager for queued in unfinished)]
            if free and all(queued.location != location for queued in unfinished):
                return free[0]
            unfinished[0].task.join()
        self.wait()
        return stagers[0]

    def _capture(self, request: SaveRequest, meeting: Meeting, incomplete: Collection[str] = ()) -> Captured:
        if not request.is_live:
            return capture(request.components, ADAPTERS)
        return capture_run(
            request.components, ADAPTERS, meeting.world, request.only, request.gradients, self._cache, incomplete
        )

    def _hook_steps(self) -> None:
        if not self._step_hook:
            self._step_hook = captured_graphs.before_each_step(self.wait_snapshot)

    def _queue_write(self, write: _Write, stager: Stager, began: float) -> Task:
        if write.staged.overlap:
            self._hook_steps()
        previous = self._queue[-1].task if self._queue else None
        stall = time.perf_counter() - began

        def work() -> None:
            try:
                if previous:
                    previous.wait()
            finally:  # A save doesn't depend on the one before it.
                with _failure_logged(write.destination):
                    self._write(write, lambda: stall)

        return self._enqueue(work, write.target.location, stager)

    def _enqueue(self, work: Callable[[], None], location: str, stager: Stager | None) -> Task:
        """Queues a task, which the caller starts. If a Ctrl-C comes in between, `wait` runs it."""
        task = Task(work, "relight-save")
        unfinished = [queued for queued in self._queue if not queued.task.done]
        self._queue = [*unfinished, _Queued(task, location, stager)]
        return task

    def _write(self, write: _Write, stall: Callable[[], float]) -> None:
        staged, label, target, destination, meeting = write
        started = time.perf_counter()
        try:
            with meeting:
                staged = staged.settled()
            published, written = commit(staged, label, destination, meeting, self._earlier)
        except BaseException:
            target.abort()
            raise
        with meeting:
            try:
                cost = Cost(stall(), time.perf_counter() - started, written.size)
                self._costs = self._costs.plus(cost)
                is_durable = self._settings.is_durable
                level = logging.INFO if is_durable else logging.DEBUG
                logger.log(level, "Saved %s: stalled %.3f s, wrote for %.3f s, %d bytes", destination.folder, *cost)
                if self._settings.incremental and is_durable and not label.partial:
                    self._earlier = [EarlierFile(destination.folder, file) for file in written.files]
            finally:
                self._finish(target, published)
            meeting.barrier()

    def _finish(self, target: SaveTarget, published: Commit | None) -> None:
        self._finishing_thread = threading.get_ident()
        try:
            target.finish(published)
        finally:
            self._finishing_thread = None


def _stage(captured: Captured, request: SaveRequest, stager: Stager, to: Destination, meeting: Meeting) -> Staged:
    if request.files and meeting.world.rank in to.leaders:
        captured = request.files.added_to(captured, is_required=meeting.world.rank == 0)
    return stager.stage(captured, meeting, to.leaders, request.source, request.arena_for, request.later_leaders)


@contextlib.contextmanager
def _failure_logged(destination: Destination) -> Iterator[None]:
    """For work behind training. The next call raises its error, but there may be none."""
    try:
        yield
    except BaseException as error:
        logger.error("Saving %s failed: %s", destination.folder, error)
        raise
