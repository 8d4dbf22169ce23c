"""The thread on which checkpoints are copied behind training, to the mirror or between nodes."""

import contextlib
import threading
import warnings
from collections.abc import Callable

from relight._base.errors import CheckpointWarning
from relight._base.parallel import Task


class Worker:
    """Calls `work` on a thread of its own after each `wake`. Wakes that come during one call lead to one more.

    The thread ends whenever there is nothing to do, so it never keeps Python from exiting. Any thread may use it.
    """

    def __init__(self, work: Callable[[], None], name: str) -> None:
        self._work = work
        self._name = name
        self._mutex = threading.Lock()
        self._task: Task | None = None
        self._is_running = False
        self._is_woken = False

    @property
    def is_woken(self) -> bool:
        """Whether another call of `work` will follow, so that the present one may end early."""
        return self._is_woken

    def wake(self) -> None:
        """Returns at once."""
        with self._mutex:
            self._is_woken = True
            if self._is_running:
                return
            task = self._task = Task(self._run, self._name)  # If a Ctrl-C keeps it from starting, `wait` runs it.
            self._is_running = True
        task.start()

    def join(self) -> None:
        """Returns once there is nothing left to do, and leaves any error for `wait`."""
        if self._task:
            self._task.join()

    def wait(self) -> None:
        """Returns once there is nothing left to do, or raises the error that has ended the thread."""
        if self._task:
            self._task.wait()

    def _run(self) -> None:
        try:
            while self._should_go_on():
                self._work()
        except BaseException:
            with self._mutex:
                self._is_running = False
            raise

    def _should_go_on(self) -> bool:
        with self._mutex:
            self._is_running = self._is_woken
            self._is_woken = False
            return self._is_running


def warn_from_worker(message: str) -> None:
    """Warns, and goes on even if a filter has made warnings errors, since nobody on that thread would catch one."""
    with contextlib.suppress(CheckpointWarning):
        warnings.warn(message, CheckpointWarning, stacklevel=2)
