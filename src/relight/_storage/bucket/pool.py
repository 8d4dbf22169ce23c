"""The memory that parts wait in while they are uploaded."""

import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from relight._base.memory import allocate

_BUDGET = 128 << 20  # Bytes, for all the uploads of a process together.


class UploadPart:
    """One part of an upload, in memory that is borrowed from the pool.

    obstore doesn't say when it is done with a part, so the pool watches `data`: the memory is free again once both
    the upload and obstore have dropped their references to that array.
    """

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.data: NDArray[np.uint8] = np.frombuffer(memory, np.uint8)
        self.filled = 0  # How many bytes have been copied in.
        self.sent = False  # Whether obstore has been given it.
        self._lent = weakref.ref(self.data)

    @property
    def in_use(self) -> bool:
        return self._lent() is not None


class Pool:
    """Owns the memory of all the uploads that are going on, and keeps it within one budget.

    Only uploads refer to the pool, so it is freed with the last of them. Any thread may use `take` and `is_draining`
    while it holds `lock`.
    """

    lock = threading.Lock()
    _current: "weakref.WeakValueDictionary[None, Pool]" = weakref.WeakValueDictionary()  # noqa: RUF012

    def __init__(self) -> None:
        self._parts: list[UploadPart] = []

    @classmethod
    def shared(cls) -> "Pool":
        """Returns the pool that other uploads are using, or a new one if there are none."""
        with cls.lock:
            return cls._current.setdefault(None, cls())

    @property
    def is_draining(self) -> bool:
        """Whether room will be made without anything more being written."""
        return any(part.sent and part.in_use for part in self._parts)

    def take(self, size: int, overdraw: bool) -> UploadPart | None:
        """Lends at least `size` bytes. Returns None if that would exceed the budget, unless `overdraw` is set."""
        spare = next((part for part in self._parts if not part.in_use and len(part.memory) >= size), None)
        if spare:  # Reusing memory is faster: touching fresh pages costs more than the copy into them.
            self._parts.remove(spare)
            memory = spare.memory
        else:
            self._parts = [part for part in self._parts if part.in_use]
            lent = sum(len(part.memory) for part in self._parts)
            if lent + size > _BUDGET and not overdraw:
                return None
            memory = allocate(size)
        taken = UploadPart(memory)
        self._parts.append(taken)
        return taken
