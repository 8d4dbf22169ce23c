"""Turns the signals that ask a job to stop into a flag."""

import os
import signal
import threading
import warnings
from collections.abc import Iterable
from typing import Any

from relight._base.errors import CheckpointWarning


class Signals:
    """Owns the handlers between `install` and `uninstall`. Python runs them on the main thread, between bytecodes.

    Attributes:
        numbers: The signals to handle.
        pending: The first signal that has come and hasn't been answered, or 0.
    """

    def __init__(self, numbers: Iterable[int] | None) -> None:
        if isinstance(numbers, int):
            numbers = [numbers]
        self.numbers = [signal.Signals(number) for number in dict.fromkeys(numbers or ())]
        if {signal.SIGKILL, signal.SIGSTOP} & set(self.numbers):
            raise ValueError("SIGKILL and SIGSTOP can't be handled")
        self.pending = 0
        self._owes_warning = bool(self.numbers)
        self._earlier_handlers: dict[int, Any] = {}
        self._pid = os.getpid()

    def warn_if_unhandled(self) -> None:
        """Warns, once, if the signals were never installed."""
        if self._owes_warning:
            self._owes_warning = False
            message = (
                "This Checkpointer is used outside a `with`, so signals aren't handled and a preemption won't save. "
                "Use `with relight.Checkpointer(...) as checkpointer:`, or pass signals=()."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=3)

    def install(self) -> None:
        self._owes_warning = False
        if threading.current_thread() is threading.main_thread():
            self._pid = os.getpid()
            for number in self.numbers:
                self._earlier_handlers.setdefault(number, signal.signal(number, self._handle))
        elif self.numbers:
            message = (
                "Only the main thread can handle signals, so this Checkpointer won't save on one. Pass signals=()."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=3)

    def uninstall(self) -> int:
        """Puts the earlier handlers back. Returns the signal that nothing has answered, or 0."""
        earlier, self._earlier_handlers = self._earlier_handlers, {}
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        pending, self.pending = self.pending, 0
        return pending

    def clear(self) -> None:
        """The pending signal has been answered."""
        self.pending = 0

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            # A forked child. Its parent still has to be able to terminate it.
            if number == signal.SIGTERM:
                self.uninstall()
                signal.raise_signal(number)
            return
        self.pending = self.pending or number
        # The same signal may have killed a plain loader's workers, for which torch's handler would raise in mid-save.
        on_child = signal.getsignal(signal.SIGCHLD)
        if getattr(on_child, "__module__", "").startswith("torch."):
            self._earlier_handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
