"""The memory that parts wait in while they are uploaded."""

import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from relight._base.memory import allocate

_BUDGET = 128 << 20


class UploadPart:
    """Borrowed memory. It goes back once `data` is dropped, here and by obstore, which says nothing when it's done."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.data: NDArray[np.uint8] = np.frombuffer(memory, np.uint8)
        self.filled = 0
        self.sent = False
        self._lent = weakref.ref(self.data)

    @property
    def in_use(self) -> bool:
        return self._lent() is not None


class Pool:
    """One budget for all the uploads that are going on, freed after the last. Hold `lock` to use it."""

    lock = threading.Lock()
    _current: "weakref.WeakValueDictionary[None, Pool]" = weakref.WeakValueDictionary()  # noqa: RUF012

    def __init__(self) -> None:
        self._parts: list[UploadPart] = []

    @classmethod
    def shared(cls) -> "Pool":
        with cls.lock:
            return cls._current.setdefault(None, cls())

    @property
    def is_draining(self) -> bool:
        """Whether room will be made without anything more being written."""
        return any(part.sent and part.in_use for part in self._parts)

    def take(self, size: int, overdraw: bool) -> UploadPart | None:
        spare = next((part for part in self._parts if not part.in_use and len(part.memory) >= size), None)
        if spare:  # fresh pages cost more than the copy into them
            self._parts.remove(spare)
        else:
            self._parts = [part for part in self._parts if part.in_use]
            if not overdraw and size + sum(len(part.memory) for part in self._parts) > _BUDGET:
                return None
        self._parts.append(UploadPart(spare.memory if spare else allocate(size)))
        return self._parts[-1]
