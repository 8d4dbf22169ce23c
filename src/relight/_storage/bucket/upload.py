"""Gathers blocks that come from many threads into equal parts, and uploads those in parallel."""

import contextlib
import threading
import time
from collections.abc import Callable

import numpy as np
import obstore

from relight._base.errors import StorageError
from relight._base.memory import round_up
from relight._storage.bucket.client import Client
from relight._storage.bucket.pool import Pool, UploadPart
from relight._storage.interface import FileWriter

_MOST_PARTS = 10_000  # on S3 and Google Cloud Storage; Azure allows 50,000
_LARGEST_PART = 4000 << 20  # on Azure; the others allow 5 GiB
_SMALLEST_PART = 8 << 20  # the stores ask for 5 MiB
_PARTS_IN_FLIGHT = 12
_GAP_SECONDS = 5.0


def part_size(size: int) -> int:
    return max(_SMALLEST_PART, round_up(-(-size // _MOST_PARTS), 1 << 20))


class Upload(FileWriter):
    def __init__(self, client: Client, key: str, path: str, size: int, stored_size: Callable[[], int | None]) -> None:
        self._client, self._path, self._size, self._stored_size = client, path, size, stored_size
        self._part_size = part_size(size)
        if self._part_size > _LARGEST_PART:
            raise StorageError(f"{path} would have {size} bytes, which is more than a store takes in one object.")
        self._file = obstore.open_writer(
            client.bulk_store, key, buffer_size=self._part_size, max_concurrency=_PARTS_IN_FLIGHT
        )
        self._pool = Pool.shared()
        self._parts: dict[int, UploadPart] = {}
        self._next = 0  # the first part that obstore hasn't been given
        self._ends = [0]
        self._sending = threading.Lock()
        self._stopped: str | None = None  # why no more can be written

    def write(self, offset: int, data: memoryview) -> None:
        if offset + len(data) > self._size:
            raise ValueError(f"{self._path} was started with at most {self._size} bytes")
        self._ends.append(offset + len(data))
        while data:
            number, start = divmod(offset, self._part_size)
            count = min(len(data), self._part_size - start)
            self._fill(number, start, data[:count])
            with self._sending:
                while self._next in self._parts and self._parts[self._next].filled == self._part_size:
                    self._send()
            offset, data = offset + count, data[count:]

    def finish(self) -> None:
        size = max(self._ends)
        with self._sending:
            self._check()
            if self._next * self._part_size + sum(part.filled for part in self._parts.values()) != size:
                raise ValueError(f"the parts written to {self._path} leave a gap or overlap")
            if self._parts:
                self._send()
            self._stopped = f"{self._path} is closed."
            try:
                self._client.call("write", self._path, self._file.close, retry=False)
            except StorageError:
                # If only the reply was lost, the retry found the upload gone, and the new object is whole.
                with contextlib.suppress(StorageError):
                    if self._stored_size() == size:
                        return
                raise

    def close(self) -> None:
        self._stopped = self._stopped or f"{self._path} is closed."
        with self._sending:
            while self._parts:
                del self._parts.popitem()[1].data
            self._pool = Pool()  # a closed writer that someone keeps must not keep the shared memory
            with contextlib.suppress(StorageError):  # the error that led here says more
                self._client.call("abort", self._path, self._abort, retry=False)

    def _abort(self) -> None:
        if not self._file.closed():
            self._file.__exit__(StorageError, None, None)  # obstore's only way to abort

    def _check(self) -> None:
        if self._stopped:
            raise StorageError(self._stopped)

    def _fill(self, number: int, start: int, data: memoryview) -> None:
        part = self._part(number)
        part.data[start : start + len(data)] = np.frombuffer(data, np.uint8)  # NumPy copies without the GIL
        with Pool.lock:
            part.filled += len(data)

    def _part(self, number: int) -> UploadPart:
        """Waits for room in the budget. It polls, since parts are freed on threads of obstore's that mustn't block."""
        size = min(self._part_size, self._size - number * self._part_size)
        last_progress = time.monotonic()
        while True:
            self._check()
            with Pool.lock:
                if number in self._parts:
                    return self._parts[number]
                if draining := self._pool.is_draining:
                    last_progress = time.monotonic()
                # Otherwise nothing is freed until a missing block comes. Its thread may have failed, and then the
                # caller is waiting for this one to return.
                stuck = not draining and (number == self._next or time.monotonic() - last_progress > _GAP_SECONDS)
                if part := self._pool.take(size, overdraw=stuck):
                    return self._parts.setdefault(number, part)
            time.sleep(0.01)

    def _send(self) -> None:
        self._check()
        part = self._parts.pop(self._next)
        self._next += 1
        part.sent = True
        try:
            self._client.call("write", self._path, lambda: self._file.write(part.data[: part.filled].data), retry=False)
        except BaseException as error:
            self._stopped = str(error) or f"The upload of {self._path} was interrupted."
            raise
        finally:
            del part.data
