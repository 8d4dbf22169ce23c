"""A key prefix in a bucket, as a folder."""

import contextlib
import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import obstore
from obstore.exceptions import GenericError

from relight._base.errors import CheckpointNotFoundError, CheckpointWarning, RunConflictError, StorageError
from relight._base.parallel import run_each
from relight._storage.bucket.client import Client, RefusedError, RequestError
from relight._storage.bucket.download import Download
from relight._storage.bucket.failures import Kind
from relight._storage.bucket.lock import BucketLock
from relight._storage.bucket.upload import Upload
from relight._storage.interface import Entry, FileReader, FileWriter, Folder, Lock

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

_LARGEST_COPY = 5 * 10**9  # S3 copies no more bytes than this in one request.
_FOLDER = Entry(is_folder=True, size=0)


class _Fetched(NamedTuple):
    """The start of an object and its version. They come from one request, so they belong together."""

    content: bytes
    meta: "ObjectMeta"


class BucketFolder(Folder):
    """The objects whose keys start with one prefix. Any thread may use it.

    Folders come into being with their files and each write is durable by itself, so there is nothing to create or sync.
    """

    read_size = 8 << 20

    def __init__(self, client: Client, key: str) -> None:
        self._client = client
        self._key = key
        self.location = f"{client.url.root}/{key}".rstrip("/")
        self.name = key.rpartition("/")[2]

    @property
    def latency(self) -> float:
        return self._client.latency

    def identity_of(self, name: str) -> str:
        return self.path_of(name)

    def child(self, name: str) -> "BucketFolder":
        return BucketFolder(self._client, self._at(name))

    def parent(self) -> "BucketFolder":
        return BucketFolder(self._client, self._key.rpartition("/")[0])

    def entries(self) -> dict[str, Entry]:
        client = self._client
        try:
            listing = client.call("list", self.location, lambda: obstore.list_with_delimiter(client.store, self._key))
        except RefusedError:
            if self._is_file():
                return {}
            raise
        found = {meta["path"]: Entry(False, meta["size"]) for meta in listing["objects"]}
        found |= dict.fromkeys(listing["common_prefixes"], _FOLDER)
        # Consoles mark a folder with an empty object of its own name.
        entries = {key.rpartition("/")[2]: entry for key, entry in found.items() if key != self._key}
        for name in self._empty_remains({name for name, entry in entries.items() if entry.is_folder}):
            del entries[name]
        return entries

    def stat(self, name: str) -> Entry | None:
        try:
            return self._stat(name)
        except RefusedError:
            if self._is_file():
                return None
            raise

    def _stat(self, name: str) -> Entry | None:
        meta = self._head(name)
        # With a hierarchical namespace, Azure shows a folder as an empty object.
        may_be_folder = meta is None or meta["size"] == 0
        is_whole_bucket = not self._at(name)
        if may_be_folder and (self._has_keys_under(name) or is_whole_bucket):
            return _FOLDER
        return Entry(False, meta["size"]) if meta else None

    def reader(self, name: str) -> FileReader:
        meta = self._head(name)
        if meta is None:
            raise self._not_found(name)
        return Download(self._client, self.path_of(name), meta)

    def read(self, name: str, limit: int) -> bytes:
        found = self._get(name, limit)
        if found is None:
            raise self._not_found(name)
        return found.content

    def writer(self, name: str, size: int) -> FileWriter:
        if self._head(name):
            raise StorageError(f"Could not write {self.path_of(name)}: it exists. Delete it, or use another name.")
        return Upload(self._client, self._at(name), self.path_of(name), size, lambda: self._size_of(name))

    def overwriter(self, name: str, size: int) -> FileWriter:
        # No size is looked up after a lost reply, because an object of the right size may well be the old one.
        return Upload(self._client, self._at(name), self.path_of(name), size, lambda: None)

    def create(self) -> None:
        pass

    def sync(self) -> None:
        pass

    def publish(self, name: str, data: bytes, replacing: bytes | None) -> None:
        found = self._get(name, len(replacing or b"") + 1)  # One byte more shows whether the object is longer.
        content = found.content if found else None
        meta = found.meta if found else None
        if content != replacing or not self._put_if_unchanged(name, data, meta):
            raise RunConflictError(f"Another process wrote {self.path_of(name)}. Give each run its own folder.")

    def link(self, name: str, source: Folder, source_name: str) -> bool:
        client = self._client
        if not (isinstance(source, BucketFolder) and source._client.reaches_same_bucket(client)):
            return False
        size = source._size_of(source_name)
        if size is None or size > _LARGEST_COPY or self._head(name):
            return False

        def copy() -> None:
            obstore.copy(client.bulk_store, source._at(source_name), self._at(name))

        with contextlib.suppress(StorageError):  # The size of the result tells whether it worked.
            client.call("copy to", self.path_of(name), copy, retry=False)
        # Azure may accept a copy and make it later. Until then the object is empty, and the source is needed.
        copied = self._size_of(name)
        if copied not in (size, None):
            self.delete([name])
        return copied == size

    def delete(self, names: Iterable[str]) -> None:
        # One request each: obstore gives up on a batch at the first key that is gone already.
        run_each(lambda name, _: self._delete(name), list(names), self.threads)

    def delete_if_empty(self) -> None:
        self._client.emptied.setdefault(self.parent()._key, set()).add(self.name)
        # Of the folders that outlive their files, obstore can delete only those of Azure's hierarchical namespace.
        if self._client.url.cloud == "azure" and self._key:
            with contextlib.suppress(StorageError):
                if self._is_real_folder() and not self.entries():
                    self.parent()._delete(self.name)

    def lock(self, yields_after: float = math.inf) -> Lock:
        return BucketLock(self, f"{self._client.url.bucket}/{self._key}", yields_after)

    def _at(self, name: str) -> str:
        """Returns the key of an entry."""
        return f"{self._key}/{name}".strip("/")

    def _empty_remains(self, folders: set[str]) -> set[str]:
        """Returns those of the listed `folders` that we couldn't delete, and that are still empty.

        Otherwise a run would look into each one that it has ever pruned. Here one listing settles them all.
        """
        client = self._client
        emptied = client.emptied.get(self._key, set())
        emptied.intersection_update(folders)
        remains = emptied.copy()
        if not remains:
            return remains

        def list_paths() -> list[str]:
            return [meta["path"] for page in obstore.list(client.store, self._key) for meta in page]

        for path in client.call("list", self.location, list_paths):
            name, slash, _ = path.removeprefix(self._key).lstrip("/").partition("/")
            if slash:
                remains.discard(name)
                emptied.discard(name)
        return remains

    def _is_file(self) -> bool:
        """Whether this location is itself an object. Then nothing is in it, which needs no right to list to know."""
        with contextlib.suppress(StorageError):
            return bool(self.parent()._size_of(self.name))
        return False

    def _is_real_folder(self) -> bool:
        """Whether Azure has an entry for the folder itself, which only its metadata tells from an empty file."""
        client = self._client

        def look() -> bool:
            reply = obstore.get(client.store, self._key, options={"head": True})
            return reply.attributes.get("hdi_isfolder") == "true"

        with contextlib.suppress(RequestError):
            return client.call("look at", self.location, look, Kind.MISSING)
        return False

    def _delete(self, name: str) -> None:
        client = self._client
        key = self._at(name)
        with contextlib.suppress(RequestError):
            client.call("delete", self.path_of(name), lambda: obstore.delete(client.store, key), Kind.MISSING)

    def _head(self, name: str) -> "ObjectMeta | None":
        """Returns an object's metadata, or None if it or the whole bucket is missing: the reply doesn't say which."""
        client = self._client
        key = self._at(name)
        with contextlib.suppress(RequestError):
            if key:
                return client.call("look at", self.path_of(name), lambda: obstore.head(client.store, key), Kind.MISSING)
        return None

    def _size_of(self, name: str) -> int | None:
        meta = self._head(name)
        return meta["size"] if meta else None

    def _get(self, name: str, limit: int) -> _Fetched | None:
        """Fetches the first `limit` bytes of an object, or returns None if it is missing."""
        key = self._at(name)

        def get() -> _Fetched:
            store = self._client.store
            try:
                reply = obstore.get(store, key, options={"range": (0, max(limit, 1024))})
            except GenericError as error:
                if "status code: 416" not in str(error):  # An empty object has no range to give.
                    raise
                reply = obstore.get(store, key)
            meta = reply.meta  # Taking the bytes uses the reply up.
            return _Fetched(bytes(reply.bytes())[:limit], meta)

        with contextlib.suppress(RequestError):
            if key:
                return self._client.call("read", self.path_of(name), get, Kind.MISSING)
        return None

    def _put_if_unchanged(self, name: str, data: bytes, seen: "ObjectMeta | None") -> bool:
        """Writes an object, or returns False if another writer has changed it since it was `seen`."""
        client = self._client
        try:
            self._put(name, data, _condition(seen, client))
        except RequestError as error:
            if error.failure.kind is Kind.UNSUPPORTED:
                self._do_without_conditions(error.failure.cause)
                return self._put_if_unchanged(name, data, seen)
            found = self._get(name, len(data) + 1)
            if found and found.content == data:  # When a reply is lost, the change that the retry meets is our own.
                return True
            is_unchanged = seen and found and found.meta["e_tag"] == seen["e_tag"]
            return bool(is_unchanged) and self._put_with_bare_tag(name, data, seen)
        return True

    def _put_with_bare_tag(self, name: str, data: bytes, seen: "ObjectMeta | None") -> bool:
        """Ceph's gateway compares `If-Match` with a tag that has no quotes, so the standard form never matches."""
        if self._client.url.cloud != "aws" or seen is None:
            return False
        try:
            self._put(name, data, {"e_tag": str(seen["e_tag"]).strip('"')})
        except RequestError:
            return self._has_content(name, data)
        self._client.quotes_tags = False
        return True

    def _do_without_conditions(self, cause: str) -> None:
        self._client.has_conditional_writes = False
        warnings.warn(
            f"{self._client.url.root} has no conditional writes ({cause}), so relight looks before it writes "
            "instead. That can miss a second job which writes to the same folder at the same moment: run only one. "
            "Pass storage_options={'conditional_put': 'disabled'} to accept this without a warning.",
            CheckpointWarning,
            stacklevel=2,
        )

    def _put(self, name: str, data: bytes, mode: "PutMode") -> None:
        """Writes a small object. Raises `RequestError` if the store turns down the condition in `mode`."""
        client = self._client
        handled = () if mode == "overwrite" else (Kind.CHANGED, Kind.UNSUPPORTED)

        def put() -> None:
            obstore.put(client.store, self._at(name), data, mode=mode, use_multipart=False)

        try:
            client.call("publish", self.path_of(name), put, *handled)
        except StorageError:
            # The write may have arrived although no reply did.
            with contextlib.suppress(StorageError):
                if self._has_content(name, data):
                    return
            raise

    def _has_content(self, name: str, data: bytes) -> bool:
        found = self._get(name, len(data) + 1)
        return found is not None and found.content == data

    def _has_keys_under(self, name: str) -> bool:
        client = self._client
        key = self._at(name)
        return client.call("look at", self.path_of(name), lambda: any(obstore.list(client.store, key, chunk_size=1)))

    def _not_found(self, name: str) -> CheckpointNotFoundError:
        # Only a listing that succeeds proves that the 404 was about the key, not the bucket or the endpoint.
        if self._has_keys_under(name):
            return CheckpointNotFoundError(f"{self.path_of(name)} is a folder, not a file.")
        return CheckpointNotFoundError(f"There is no file {self.path_of(name)}.")


def _condition(meta: "ObjectMeta | None", client: Client) -> "PutMode":
    """Returns the mode for a write that succeeds only if the object is still as it was seen, or still absent."""
    if not client.has_conditional_writes:
        return "overwrite"
    if meta is None:
        return "create"
    if not client.quotes_tags:
        return {"e_tag": str(meta["e_tag"]).strip('"')}
    if meta["version"]:  # Google Cloud Storage goes by version, and the others by tag.
        return {"e_tag": meta["e_tag"], "version": meta["version"]}
    return {"e_tag": meta["e_tag"]}
