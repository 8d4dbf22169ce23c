"""Runs work on plain threads: one task in the background, or many items side by side.

An executor won't do, because it refuses new work once the interpreter begins to exit, and a last save may still be
running then. Both tools here also expect a `KeyboardInterrupt` between any two statements of the calling thread.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_LONGEST_START = 0.1  # seconds. A start that takes longer may have been interrupted, and never end.


class Task:
    """A piece of work on a thread of its own, which the interpreter waits for when it exits.

    The work runs exactly once. If no thread can be started, it runs on the thread that calls `start` or `wait`.
    Those two are for the task's owner, while any thread may read `done`.
    """

    def __init__(self, work: Callable[[], None], name: str) -> None:
        self._done = threading.Event()  # `Thread.join` alone can't be relied on after a KeyboardInterrupt.
        self._error: BaseException | None = None
        self._unclaimed_work = [work]  # `list.pop` is atomic, so only one thread can take the work from here.
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run_once_started, name=name, daemon=False)

    def start(self) -> None:
        """Starts the work. Store the task first, so that Ctrl-C can't leave work running that nothing refers to."""
        try:
            self._thread.start()
        except RuntimeError:  # The system is out of threads, or Python is shutting down.
            self._run()
        self._started.set()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def join(self) -> None:
        """Returns when the work has ended, and leaves its error for `wait`. Any thread may call it."""
        if not self._started.is_set():
            self._run()  # `start` was interrupted or never called, so no thread may be coming for the work.
        self._done.wait()
        if self._thread.is_alive():
            self._thread.join()

    def wait(self) -> None:
        """Returns when the work has ended. If the work failed, the first call raises its error."""
        self.join()
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None

    def _run_once_started(self) -> None:
        # Work that began at once would keep the GIL, and the cores, from the thread that is still inside `start`.
        self._started.wait(_LONGEST_START)
        self._run()

    def _run(self) -> None:
        try:
            work = self._unclaimed_work.pop()
        except IndexError:  # Another thread has taken it.
            return
        try:
            work()
        except BaseException as error:
            self._error = error
        del work  # Whatever the work holds, such as a snapshot, is freed before anyone hears that it is done.
        self._done.set()


def run_each(work: Callable[[T, int], R], items: Sequence[T], threads: int) -> list[R]:
    """Calls `work(item, thread_number)` for each item on up to `threads` threads, and returns the results in order.

    The calling thread takes part as number 0. The number lets `work` keep a buffer for each thread. Items are started
    in order. After an error no more are started, and the first error is raised. No work outlives the call, even if
    the call is interrupted.
    """
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    queue = enumerate(items)  # The threads share this iterator, so each item goes to one of them.

    # A thread works only while it holds its permit, and the caller ends by taking them all. Unlike `Thread.join`,
    # that also covers a thread whose start was interrupted, and which may or may not be about to run.
    thread_count = max(1, min(threads, len(items)))
    permits = [threading.RLock() for _ in range(thread_count)]

    def drain(number: int) -> None:
        if not permits[number].acquire(blocking=False):
            return
        try:
            for position, item in queue:
                if errors:
                    break
                results[position] = work(item, number)
        except BaseException as error:
            errors.append(error)
        finally:
            permits[number].release()

    try:
        # If the system is out of threads, or Python 3.12 is shutting down, fewer threads will do.
        with contextlib.suppress(RuntimeError):
            for number in range(1, thread_count):
                threading.Thread(target=drain, args=(number,), name="relight-io").start()
        drain(0)
    except KeyboardInterrupt as interrupt:
        errors.insert(0, interrupt)

    # The threads use the caller's buffers, so even an interrupt has to wait until they have ended.
    while True:
        try:
            for permit in permits:
                permit.acquire()
            break
        except KeyboardInterrupt as interrupt:
            errors.insert(0, interrupt)

    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # Otherwise the error's traceback and this frame would keep each other alive.
    return [results[position] for position in range(len(items))]
