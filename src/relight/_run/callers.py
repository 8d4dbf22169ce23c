"""Who is calling a `Checkpointer`: the training thread, another thread, `on_commit`, or a forked child."""

import contextlib
import os
import threading
from typing import Any

from relight._api.saver import Saver
from relight._base.errors import RunConflictError


class Callers:
    """Makes calls from several threads take turns, and tells a forked child that the run is its parent's.

    The training thread is whichever last resumed or saved. Until there is one, the `Checkpointer` holds nothing, and
    a child may use it as its own.
    """

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._mutex = threading.RLock()
        self._pid: int | None = None
        self._thread: int | None = None

    @property
    def in_child(self) -> bool:
        """Whether this process was forked while the run was being written. Its copy of everything is then stale."""
        return self._pid is not None and self._pid != os.getpid()

    @property
    def on_second_thread(self) -> bool:
        return self._thread not in (None, threading.get_ident())

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """What to hold during a call. `on_commit` is a part of the pending save, which any other caller waits for."""
        return contextlib.nullcontext() if self._saver.is_inside_save else self._mutex

    def turn_between_saves(self) -> contextlib.AbstractContextManager[Any]:
        """Like `turn`, but a second thread first waits for the pending save, so that it doesn't hold training up."""
        if self.on_second_thread:
            self._saver.join()
        return self.turn()

    def wait_for_save(self) -> None:
        """Returns when the pending save has ended. Its error is left for the training thread to hear."""
        if self.on_second_thread:
            self._saver.join()
        else:
            self._saver.wait()

    def begin_training(self) -> None:
        self._pid = os.getpid()
        self._thread = threading.get_ident()

    def end_training(self) -> None:
        self._pid = None
        self._thread = None

    def refuse_in_child(self, method: str) -> None:
        if self.in_child:
            raise RunConflictError(
                f"This process was forked from the one that writes the run, so it can't call {method}(). To save from "
                "here, use relight.save with a folder of its own."
            )

    def refuse_in_on_commit(self, method: str) -> None:
        if self._saver.is_inside_save:
            raise RunConflictError(f"on_commit runs inside a save, so it can't call {method}(). Call it from the loop.")
