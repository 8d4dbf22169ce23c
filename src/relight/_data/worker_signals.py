"""Keeps workers alive through a preemption signal, which schedulers send to the whole process group.

A protected worker ignores SIGTERM whoever sends it, so it gets two other ways to end: its parent's `terminate()`
sends a different signal, and it leaves by itself when the parent is gone.

With the `forkserver` start method, workers take the server for their parent and end with it. So ours come from a server
of our own, in which the signals are blocked. The usual server is left alone, since its other children need them.
"""

import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

from torch.utils.data import DataLoader

_PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# This signal ends a protected worker. No scheduler or terminal sends it.
_EXIT_SIGNAL = signal.SIGVTALRM
# How long a worker has to obey that signal before it is killed.
_GRACE_SECONDS = 2.0
# How often a worker looks whether its parent is still there.
_WATCH_SECONDS = 0.25


@contextmanager
def protecting_workers(loader: DataLoader[Any]) -> Iterator[None]:
    """Makes the workers that `loader` starts inside the block ignore preemption signals."""
    earlier_children = set(multiprocessing.active_children())
    worker_init_fn = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_protect_this_worker, worker_init_fn)
    try:
        with _using_own_fork_server():
            yield
    finally:
        loader.worker_init_fn = worker_init_fn
        started: set[Any] = set(multiprocessing.active_children()) - earlier_children
        for worker in started:
            # Torch's shutdown and multiprocessing's exit hook both end in this call, and then wait for the worker.
            worker._popen.terminate = functools.partial(_end_worker, worker.pid, worker.sentinel)


@contextmanager
def holding_signals(loader: DataLoader[Any]) -> Iterator[None]:
    """Blocks preemption signals in this thread while `loader` starts its workers.

    The workers inherit the mask, which covers them until they have set their own handlers.
    """
    context = loader.multiprocessing_context or multiprocessing
    if context.get_start_method() != "fork":
        _start_resource_tracker()
    with _blocking_signals():
        yield


@contextmanager
def _blocking_signals() -> Iterator[None]:
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PREEMPTION_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def _start_resource_tracker() -> None:
    """Starts multiprocessing's helper so that it too outlives the signals. By itself it only ignores SIGTERM."""
    # Starting it unblocks SIGTERM in this thread, so it has a block of its own.
    with _blocking_signals():
        multiprocessing.resource_tracker.ensure_running()


@contextmanager
def _using_own_fork_server() -> Iterator[None]:
    """Has our server fork the processes that this thread starts by the `forkserver` method inside the block."""
    module: Any = multiprocessing.forkserver
    usual = module.connect_to_new_process
    thread = threading.get_ident()

    def connect(descriptors: list[int]) -> Any:
        if threading.get_ident() != thread:
            return usual(descriptors)
        server = _fork_server(os.getpid())
        # Every worker needs torch, and would otherwise take seconds to import it.
        server.set_forkserver_preload([*module._forkserver._preload_modules, "torch.utils.data"])
        _start_resource_tracker()
        # This starts the server if need be. It keeps the mask for good, and each worker inherits it.
        with _blocking_signals():
            return server.connect_to_new_process(descriptors)

    module.connect_to_new_process = connect
    try:
        yield
    finally:
        module.connect_to_new_process = usual


@functools.cache
def _fork_server(pid: int) -> multiprocessing.forkserver.ForkServer:
    """Returns the server of the process `pid`. A forked process can't use its parent's."""
    return multiprocessing.forkserver.ForkServer()


def _protect_this_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Runs in each new worker, before the `worker_init_fn` that it stands in for."""
    for number in _PREEMPTION_SIGNALS:
        # Unlike SIG_IGN, a handler isn't inherited by programs that the dataset runs.
        signal.signal(number, lambda *_: None)
        # A system call that the signal interrupts is restarted, so that a read in C code doesn't fail.
        signal.siginterrupt(number, False)
    signal.signal(_EXIT_SIGNAL, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PREEMPTION_SIGNALS)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _exit_with_parent(parent_pid: int) -> None:
    """Runs on a thread of its own in a worker, and ends the worker once its parent is gone."""
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive() and os.getppid() == parent_pid:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _end_worker(pid: int, sentinel: int) -> None:
    """Takes the place of a protected worker's `terminate()`. It asks the worker to exit, and kills it if it stays."""
    with suppress(ProcessLookupError):
        if not _ends_within(sentinel, 0.0):
            os.kill(pid, _EXIT_SIGNAL)
        if not _ends_within(sentinel, _GRACE_SECONDS):
            os.kill(pid, signal.SIGKILL)


def _ends_within(sentinel: int, seconds: float) -> bool:
    return bool(wait([sentinel], seconds))
