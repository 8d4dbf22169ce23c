"""Reports how many bytes have been read, to whoever draws a progress bar. The library itself prints nothing."""

import contextlib
from collections.abc import Callable, Iterator

_listeners: list[Callable[[int], None]] = []


def advance(count: int) -> None:
    """Tells every listener that `count` more bytes have been read. Any thread may call it."""
    for listener in _listeners:
        listener(count)


@contextlib.contextmanager
def listening(listener: Callable[[int], None]) -> Iterator[None]:
    """Passes each count to `listener` inside the block. The reading threads call it, perhaps several at once."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
