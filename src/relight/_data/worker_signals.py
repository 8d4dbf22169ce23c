"""Keeps workers alive through a preemption signal, which schedulers send to the whole process group.

A protected worker ignores SIGTERM whoever sends it, so it gets two other ways to end: its parent's `terminate()`
sends a different signal, and it leaves by itself when the parent is gone.
"""

import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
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
    loader.worker_init_fn = partial(_protect_this_worker, worker_init_fn)
    try:
        yield
    finally:
        loader.worker_init_fn = worker_init_fn
        started: set[Any] = set(multiprocessing.active_children()) - earlier_children
        for worker in started:
            # Torch's shutdown and multiprocessing's exit hook both end in this call, and then wait for the worker.
            worker._popen.terminate = partial(_end_worker, worker.pid, worker.sentinel)


@contextmanager
def holding_signals(loader: DataLoader[Any]) -> Iterator[None]:
    """Blocks preemption signals in this thread while `loader` starts its workers.

    The workers inherit the mask, which covers them until they have set their own handlers.
    """
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method()
    if method == "spawn":
        # Starting the resource tracker clears the mask, so it must not happen inside the block.
        multiprocessing.resource_tracker.ensure_running()
    # A fork server would hand the mask on to processes that aren't ours.
    blocked = () if method == "forkserver" else _PREEMPTION_SIGNALS
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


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
