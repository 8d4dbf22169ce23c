"""Keeps relight's warnings from getting lost on a background thread or in a rank's process.

pytest's settings turn a `CheckpointWarning` into an error, which by itself reaches a test only from the main thread.
"""

import contextlib
import threading
import warnings

import pytest

from relight import CheckpointWarning


@contextlib.contextmanager
def background_warnings_raised():
    """On leaving, raises the first warning that became an error on another thread, even if that thread caught it."""
    issued = []

    def remember(warning, *args):
        UserWarning.__init__(warning, *args)
        if threading.current_thread() is not threading.main_thread():
            issued.append(warning)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointWarning, "__init__", remember)
        yield
    for warning in issued:
        # One that a filter ignored, or that `pytest.warns` recorded, was never raised and has no traceback.
        if warning.__traceback__ is not None:
            raise warning


def collect_warnings():
    """Returns a list that gets the text of each warning of ours that this process would print from now on."""
    messages = []
    show = warnings.showwarning

    def collect(message, category, *where):
        if issubclass(category, CheckpointWarning):
            messages.append(str(message))
        else:
            show(message, category, *where)

    warnings.simplefilter("always", CheckpointWarning)
    warnings.showwarning = collect
    return messages
