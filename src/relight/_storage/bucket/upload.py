"""Gathers blocks that come from many threads into equal parts, and uploads those in parallel."""

import contextlib
import threading
import time
from collections.abc import Callable

import numpy as np
import obstore

from relight._base.cores import transfers_for
from relight._base.errors import StorageError
from relight._base.memory import round_up
from relight._storage.bucket.client import Client
from relight._storage.bucket.pool import Pool, UploadPart
from relight._storage.interface import FileWriter
from relight._storage.retry import RenewedCredentialsError

_MOST_PARTS = 10_000  # The limit of S3 and Google Cloud Storage. Azure allows 50,000.
_LARGEST_PART = 4000 << 20  # The limit of Azure. The others allow 5 GiB.
_SMALLEST_PART = 8 << 20  # The stores ask for at least 5 MiB.
_GAP_SECONDS = 5.0  # How long a later block waits for an earlier one before it exceeds the memory budget.


def part_size(size: int) -> int:
    """Returns the size of the parts, in whole MiB, in which every store takes an object of `size` bytes."""
    needed = round_up(size, _MOST_PARTS) // _MOST_PARTS
    return max(_SMALLEST_PART, round_up(needed, 1 << 20))


class Upload(FileWriter):
    """Writes one object, which appears whole when `finish` succeeds.

    Any number of threads may call `write`. Each copies its block into the parts that the block falls in, and then
    hands obstore the parts that are full, which it takes only in order. `Pool.lock` guards the adding and filling of
    parts, and `_sending` lets one thread at a time talk to obstore.

    `stored_size` looks up the size of the object in the store, to tell after a lost reply whether it arrived.
    """

    def __init__(self, client: Client, key: str, path: str, size: int, stored_size: Callable[[], int | None]) -> None:
        self._client = client
        self._key = key
        self._path = path
        self._size = size
        self._stored_size = stored_size
        self._part_size = part_size(size)
        if self._part_size > _LARGEST_PART:
            raise StorageError(f"{path} would have {size} bytes, which is more than a store takes in one object.")
        self._file = obstore.open_writer(
            client.bulk_store, key, buffer_size=self._part_size, max_concurrency=transfers_for(client.latency)
        )
        self._pool = Pool.shared()
        self._parts: dict[int, UploadPart] = {}  # Those that haven't been sent, by number.
        self._next = 0  # The number of the first part that obstore hasn't been given.
        self._ends = [0]  # Where each block ended.
        self._sending = threading.Lock()
        self._stopped: str | None = None  # Why no more can be written, once that is so.
        self._error_class = StorageError

    def write(self, offset: int, data: memoryview) -> None:
        if offset + len(data) > self._size:
            raise ValueError(f"{self._path} was started with at most {self._size} bytes")
        self._ends.append(offset + len(data))
        while data:
            number, start = divmod(offset, self._part_size)
            count = min(len(data), self._part_size - start)
            self._fill(number, start, data[:count])
            self._send_full_parts()
            offset += count
            data = data[count:]

    def finish(self) -> None:
        size = max(self._ends)
        with self._sending:
            self._raise_if_stopped()
            sent = self._next * self._part_size
            unsent = sum(part.filled for part in self._parts.values())
            if sent + unsent != size:
                raise ValueError(f"the parts written to {self._path} leave a gap or overlap")
            whole = self._parts[0].data[:size].data if 0 in self._parts else memoryview(b"")
            if self._parts:
                self._send()
            self._stopped = f"{self._path} is closed."
            try:
                self._client.call("write", self._path, self._file.close, retry=False)
            except StorageError as error:
                if isinstance(error, RenewedCredentialsError) and len(whole) == size:
                    self._send_again(whole)
                    return
                # If only the reply was lost, the retry found the upload gone, and the new object is whole.
                with contextlib.suppress(StorageError):
                    if self._stored_size() == size:
                        return
                raise

    def close(self) -> None:
        self._stopped = self._stopped or f"{self._path} is closed."
        with self._sending:
            while self._parts:
                _, part = self._parts.popitem()
                del part.data  # This gives its memory back to the pool.
            self._pool = Pool()  # A closed writer that someone keeps must not keep the shared memory alive.
            with contextlib.suppress(StorageError):  # The error that led here says more than this one would.
                self._client.call("abort", self._path, self._abort, retry=False)

    def _send_again(self, whole: memoryview) -> None:
        """An object of one part is still in hand when its credentials turn out to have expired."""
        client = self._client
        client.call("write", self._path, lambda: obstore.put(client.bulk_store, self._key, whole, use_multipart=False))

    def _abort(self) -> None:
        if not self._file.closed():
            self._file.__exit__(StorageError, None, None)  # obstore has no other way to abort.

    def _raise_if_stopped(self) -> None:
        if self._stopped:
            raise self._error_class(self._stopped)

    def _fill(self, number: int, start: int, data: memoryview) -> None:
        """Copies `data` into a part, from byte `start` of that part on."""
        part = self._part(number)
        part.data[start : start + len(data)] = np.frombuffer(data, np.uint8)  # NumPy copies without the GIL.
        with Pool.lock:
            part.filled += len(data)

    def _part(self, number: int) -> UploadPart:
        """Returns the part of that number, and waits for room in the budget if it is a new one.

        It polls, since parts are freed on threads of obstore's that mustn't block.
        """
        size = min(self._part_size, self._size - number * self._part_size)
        last_progress = time.monotonic()
        while True:
            self._raise_if_stopped()
            with Pool.lock:
                if number in self._parts:
                    return self._parts[number]
                if self._pool.is_draining:
                    last_progress = time.monotonic()
                    is_stuck = False
                else:
                    # Nothing is freed until a missing block comes. That may be this one. Or its thread has failed,
                    # and the caller is waiting for this thread to return.
                    waited_long = time.monotonic() - last_progress > _GAP_SECONDS
                    is_stuck = number == self._next or waited_long
                part = self._pool.take(size, overdraw=is_stuck)
                if part:
                    return self._parts.setdefault(number, part)
            time.sleep(0.01)

    def _send_full_parts(self) -> None:
        with self._sending:
            while self._next in self._parts and self._parts[self._next].filled == self._part_size:
                self._send()

    def _send(self) -> None:
        """Hands the next part to obstore, which uploads it in the background. The caller holds `_sending`."""
        self._raise_if_stopped()
        part = self._parts.pop(self._next)
        self._next += 1
        part.sent = True
        try:
            self._client.call("write", self._path, lambda: self._file.write(part.data[: part.filled].data), retry=False)
        except BaseException as error:
            if isinstance(error, StorageError):  # Any thread's error may be the one that the caller sees.
                self._error_class = type(error)
            self._stopped = str(error) or f"The upload of {self._path} was interrupted."
            raise
        finally:
            del part.data
