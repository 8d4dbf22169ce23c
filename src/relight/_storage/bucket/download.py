"""Ranged reads of one version of an object."""

from typing import TYPE_CHECKING

import numpy as np
import obstore

from relight._base.errors import CheckpointNotFoundError
from relight._storage.bucket.client import Client, RequestError
from relight._storage.bucket.failures import Kind
from relight._storage.interface import FileReader

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta


class Download(FileReader):
    """Reads the version of an object that `meta` describes. It holds nothing open, and any thread may read."""

    def __init__(self, client: Client, path: str, meta: "ObjectMeta") -> None:
        self._client = client
        self._path = path
        self._meta = meta
        self.size = meta["size"]

    def read_into(self, offset: int, buffer: memoryview) -> int:
        wanted = min(len(buffer), self.size - offset)
        if wanted <= 0:
            return 0
        done = 0

        def fetch_rest() -> None:
            """Goes on from where the last attempt broke off."""
            nonlocal done
            if done == wanted:
                return
            options: GetOptions = {"range": (offset + done, offset + wanted)}
            if self._meta["e_tag"]:
                options["if_match"] = self._meta["e_tag"]  # The result is never a mix of two versions.
            target = np.frombuffer(buffer, np.uint8)  # NumPy copies without the GIL.
            reply = obstore.get(self._client.store, self._meta["path"], options=options)
            for chunk in reply.stream(1 << 20):
                target[done : done + len(chunk)] = np.frombuffer(chunk, np.uint8)
                done += len(chunk)

        try:
            self._client.call("read", self._path, fetch_rest, Kind.MISSING, Kind.CHANGED)
        except RequestError:
            raise CheckpointNotFoundError(f"{self._path} was deleted or replaced while being read.") from None
        return done

    def close(self) -> None:
        pass
