"""Keeps workers alive through a preemption signal, which schedulers send to the whole process group.

A sheltered worker ignores SIGTERM whoever sends it, so it gets two other ways to end: its parent's `terminate()`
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

_PREEMPTION = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# No scheduler or terminal sends this one.
_DISMISSAL = signal.SIGVTALRM
_GRACE_SECONDS = 2.0
_WATCH_SECONDS = 0.25


@contextmanager
def sheltering(loader: Any) -> Iterator[None]:
    """Shelters the workers that a torch loader starts inside the block."""
    earlier = set(multiprocessing.active_children())
    initialize = loader.worker_init_fn
    loader.worker_init_fn = partial(_take_shelter, initialize)
    try:
        yield
    finally:
        loader.worker_init_fn = initialize
        started: set[Any] = set(multiprocessing.active_children()) - earlier
        for worker in started:
            # Torch's shutdown and multiprocessing's exit hook both end in this call, and then wait for the worker.
            worker._popen.terminate = partial(_dismiss, worker.pid, worker.sentinel)


@contextmanager
def holding_signals(loader: Any) -> Iterator[None]:
    """Workers started inside inherit a mask that covers them until they have taken shelter."""
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method == "spawn":
        # Starting the tracker clears the mask, so it must not happen inside.
        multiprocessing.resource_tracker.ensure_running()
    # A fork server would hand the mask on to processes that aren't ours.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else _PREEMPTION)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _take_shelter(initialize: Callable[[int], None] | None, worker: int) -> None:
    for number in _PREEMPTION:
        # Unlike SIG_IGN, a handler isn't inherited by programs that the dataset runs.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.signal(_DISMISSAL, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PREEMPTION)
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    if initialize is not None:
        initialize(worker)


def _follow_parent(pid: int) -> None:
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive() and os.getppid() == pid:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _dismiss(pid: int, sentinel: int) -> None:
    with suppress(ProcessLookupError):
        for number, patience in ((_DISMISSAL, 0.0), (signal.SIGKILL, _GRACE_SECONDS)):
            if not wait([sentinel], patience):
                os.kill(pid, number)
